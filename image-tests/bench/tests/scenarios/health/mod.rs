//! GPU and EFA faults on a real node.

mod driver;
mod gate;
mod lasting;
mod proof;
mod watch;

use anyhow::{Context, Result, ensure};
use bench::{Bench, Node, NodeSpec};
use k8s_openapi::api::core::v1::{Event, NodeCondition};
use kube::Api;
use nvml_stand_in::Machine;

const OWN: &str = "AcceleratorsHealthy";
const FOR_REPAIR: &str = "AcceleratedHardwareReady";
const JOB: &str =
    "trap 'echo saving; exit 0' TERM; echo training; while true; do sleep 1 & wait $!; done";

/// A node that is still off. `settings` continue its `[health]` table.
async fn node(
    bench: &Bench,
    instance_type: &str,
    machine: &Machine,
    settings: &str,
) -> Result<Node> {
    let node = bench
        .node(NodeSpec {
            machine: machine.clone(),
            ..NodeSpec::of_type(instance_type)
        })
        .await?;
    node.place(
        "/etc/gpu-node-agent/config.d/health.toml",
        format!("[health]\ninterval_seconds = 1\n{settings}"),
    )?;
    // The stand-in notes its callers beside its scenario.
    node.place(
        "/etc/systemd/system/gpu-node-agent-watch.service.d/stand-in.conf",
        "[Service]\nReadWritePaths=/run/bench/hardware\n",
    )?;
    Ok(node)
}

async fn condition(node: &Node, name: &str) -> Result<NodeCondition> {
    let conditions = node
        .object()
        .await?
        .status
        .and_then(|status| status.conditions);
    conditions
        .into_iter()
        .flatten()
        .find(|condition| condition.type_ == name)
        .context("there is no such condition")
}

async fn wait_condition(
    node: &Node,
    name: &str,
    status: &str,
    reason: &str,
) -> Result<NodeCondition> {
    node.wait_for(&format!("{name}={status} for {reason}"), async || {
        let found = condition(node, name).await?;
        ensure!(
            found.status == status && found.reason.as_deref() == Some(reason),
            "it is {found:?}"
        );
        Ok(found)
    })
    .await
}

async fn is_cordoned(node: &Node) -> Result<bool> {
    Ok(node
        .object()
        .await?
        .spec
        .and_then(|spec| spec.unschedulable)
        == Some(true))
}

async fn wait_cordoned(node: &Node, wanted: bool) -> Result<()> {
    node.wait_for(&format!("unschedulable to be {wanted}"), async || {
        ensure!(is_cordoned(node).await? == wanted, "it is not");
        Ok(())
    })
    .await
}

/// The Events with this reason, once there is one.
async fn wait_events(bench: &Bench, node: &Node, reason: &str) -> Result<Vec<Event>> {
    node.wait_for(&format!("an Event for {reason}"), async || {
        let mut events = Api::<Event>::all(bench.client())
            .list(&Default::default())
            .await?
            .items;
        events.retain(|event| event.reason.as_deref() == Some(reason));
        ensure!(!events.is_empty(), "there is none");
        Ok(events)
    })
    .await
}
