//! Notices and drains: with real pods on a node, and with the agent beside the control plane.

mod auto_scaling;
mod by_hand;
mod notices;
mod relay;
mod spot;

use anyhow::{Result, ensure};
use bench::{Bench, Daemon, wait_for};
use serde_json::json;

/// Gives the running pod `app` a disruption budget that allows nothing.
pub async fn protect(bench: &Bench, app: &str) -> Result<()> {
    let budget = json!({
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"name": app},
        "spec": {"minAvailable": 1, "selector": {"matchLabels": {"app": app}}},
    });
    bench.apply(&budget.to_string()).await?;
    wait_for("the budget to be counted", async || {
        let healthy = ["get", "pdb", app, "-o", "jsonpath={.status.currentHealthy}"];
        ensure!(bench.kubectl(&healthy, "").await? == "1");
        Ok(())
    })
    .await
}

async fn wait_log(daemon: &Daemon, text: &str) -> Result<()> {
    wait_for(&format!("the log to say {text}"), async || {
        daemon.ensure_running()?;
        let log = daemon.log();
        ensure!(log.contains(text), "{log}");
        Ok(())
    })
    .await
}
