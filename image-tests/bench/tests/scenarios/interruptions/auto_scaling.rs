//! Lifecycle hooks, against a stand-in for the group.

use anyhow::Result;
use bench::{Bench, Beside, NodeSpec};
use jiff::{SignedDuration, Timestamp};
use nvml_stand_in::Machine;
use serde_json::json;
use stand_ins::{ALWAYS, Fault};

use super::{protect, wait_log};
use crate::group::{Group, HEARTBEAT, TARGET, wait_calls};

const SETTINGS: &str = "[lifecycle]\nlaunch_hooks = ['launch']\ntermination_hooks = ['leave']\n";

#[tokio::test]
async fn a_termination_is_heartbeaten_and_completed_once_the_node_is_empty() -> Result<()> {
    let bench = Bench::start().await?;
    let node = Beside::new(&bench, "leaving", SETTINGS).await?;
    let group = Group::new(&node.aws, "Terminating", 8);
    node.pod("job", json!({})).await?;
    node.metadata.set(TARGET, "Terminated");
    let watch = node.watch()?;

    node.wait_stopping("job").await?;
    wait_calls(&node.aws, HEARTBEAT, 2).await?;
    assert!(
        !node
            .aws
            .actions()
            .contains(&"CompleteLifecycleAction".into())
    );

    // The metadata service was ahead of the group, which is not waiting yet.
    node.finish("job").await?;
    wait_calls(&node.aws, "CompleteLifecycleAction", 1).await?;
    group.set("Terminating:Wait");
    group
        .wait_completed(&["leave CONTINUE Terminating:Wait"])
        .await?;

    assert!(
        node.aws
            .calls()
            .iter()
            .all(|call| ["", "leave"].contains(&call.param("LifecycleHookName")))
    );
    assert_eq!(
        watch
            .log()
            .matches("received an interruption notice")
            .count(),
        1
    );
    Ok(())
}

#[tokio::test]
async fn a_hook_that_cannot_be_kept_alive_brings_the_deadline_forward() -> Result<()> {
    let bench = Bench::start().await?;
    let node = Beside::new(&bench, "denied", SETTINGS).await?;
    Group::new(&node.aws, "Terminating:Wait", 40);
    node.aws
        .fail(HEARTBEAT, ALWAYS, Fault::Error(403, "AccessDenied"));
    node.pod("blocked", json!({})).await?;
    protect(&bench, "blocked").await?;
    node.metadata.set(TARGET, "Terminated");
    let watch = node.watch()?;

    wait_log(&watch, "allow autoscaling:RecordLifecycleActionHeartbeat").await?;
    let expiry = Timestamp::now() + SignedDuration::from_secs(40);
    let pod = node.wait_stopping("blocked").await?;
    assert!(
        pod["metadata"]["deletionTimestamp"]
            .as_str()
            .unwrap()
            .parse::<Timestamp>()?
            < expiry
    );
    Ok(())
}

#[tokio::test]
async fn a_launch_is_abandoned_for_bad_hardware() -> Result<()> {
    let bench = Bench::start().await?;
    let mut node = Beside::new(&bench, "bad", SETTINGS).await?;
    node.instance = stand_ins::Instance::of_type("g4dn.12xlarge");
    node.metadata.describe(&node.instance);
    Machine::t4(4).without_gpu(2).write(&node.root)?;
    let group = Group::new(&node.aws, "Pending:Wait", 60);
    node.metadata.set(TARGET, "InService");
    let _watch = node.watch()?;
    group.wait_completed(&["launch ABANDON Pending:Wait"]).await
}

#[tokio::test]
async fn a_warming_instance_joins_only_in_service_and_drains_on_its_way_back() -> Result<()> {
    let bench = Bench::start().await?;
    let mut node = bench.node(NodeSpec::default()).await?;
    node.place("/etc/gpu-node-agent/config.d/hooks.toml", SETTINGS)?;
    let group = Group::new(&node.aws, "Warmed:Pending:Wait", 60);
    node.metadata.set(TARGET, "Warmed:Running");
    node.boot(bench.bootstrap_script("")).await?;

    let mut completed = vec!["launch CONTINUE Warmed:Pending:Wait"];
    group.wait_completed(&completed).await?;
    node.wait_cloud_init().await?;
    assert!(node.object().await.is_err());
    assert_eq!(
        node.exec(&["systemctl", "is-active", "kubelet"])
            .await?
            .stdout
            .trim(),
        "inactive"
    );

    group.set("Pending:Wait");
    node.metadata.set(TARGET, "InService");
    completed.push("launch CONTINUE Pending:Wait");
    group.wait_completed(&completed).await?;
    node.run_pod("first").await?;
    bench
        .create_pod(bench::shell_pod(
            "working",
            "trap exit TERM; sleep 999 & wait",
        ))
        .await?;
    bench.wait_pod_running("working").await?;

    group.set("Warmed:Pending:Wait");
    node.metadata.set(TARGET, "Warmed:Running");
    completed.push("leave CONTINUE Warmed:Pending:Wait");
    group.wait_completed(&completed).await?;
    assert!(bench.pods().get_opt("working").await?.is_none());
    assert_eq!(bench.pod_phase("first").await?, "Succeeded");

    group.set("Pending:Wait");
    node.metadata.set(TARGET, "InService");
    completed.push("launch CONTINUE Pending:Wait");
    group.wait_completed(&completed).await?;
    node.run_pod("second").await
}
