//! From a node's first process to its first pod.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use bench::{Bench, Disk, Node, NodeSpec, shell_pod};
use jiff::Timestamp;
use kube::api::DeleteParams;

use crate::median;

const RUNS: usize = 3;

pub struct Boot {
    pub total: Duration,
    /// Until kubelet runs, and with the waits for systemd and containerd.
    pub agent: Duration,
}

pub async fn to_first_pod(bench: &Bench, binary: &Path, user_data: &str) -> Result<Boot> {
    let mut boots = Vec::new();
    for _ in 0..RUNS {
        boots.push(once(bench, binary, user_data).await?);
    }
    Ok(Boot {
        total: median(boots.iter().map(|boot| boot.total)),
        agent: median(boots.iter().map(|boot| boot.agent)),
    })
}

/// A node with this binary installed, not yet booted.
pub async fn node_with(bench: &Bench, binary: &Path) -> Result<Node> {
    let node = bench
        .node(NodeSpec {
            disk: Disk::Stock,
            ..NodeSpec::default()
        })
        .await?;
    node.place("/opt/agent", std::fs::read(binary)?)?;
    node.bake("chmod +x /opt/agent; /opt/agent install >/dev/null")?;
    Ok(node)
}

async fn once(bench: &Bench, binary: &Path, user_data: &str) -> Result<Boot> {
    let mut node = node_with(bench, binary).await?;
    let mut pod = shell_pod("first", "echo ran; sleep 999");
    pod["spec"]["nodeSelector"] = serde_json::json!({"kubernetes.io/hostname": node.name()});
    bench.create_pod(pod).await?;
    node.boot(user_data).await?;
    node.wait_pod_output("first", "ran").await?;
    let ran = Timestamp::now();

    let booted = node
        .journal(&[])
        .await?
        .iter()
        .map(|entry| entry.time)
        .min();
    let mut agent = Duration::ZERO;
    for entry in node.agent_journal().await? {
        let step = entry.field("STEP");
        if matches!(step, "configured" | "started") {
            agent += Duration::from_millis(entry.field("DURATION_MS").parse()?);
        }
        if step == "started" {
            break;
        }
    }
    bench
        .pods()
        .delete("first", &DeleteParams::default().grace_period(0))
        .await?;
    Ok(Boot {
        total: ran
            .duration_since(booted.context("no journal")?)
            .try_into()?,
        agent,
    })
}
