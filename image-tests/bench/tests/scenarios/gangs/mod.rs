//! Gangs on the real API server, and what the owner of a pod on a real node is told.

mod owner;

use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use bench::{Bench, Beside, Controller, agent_binary, shell_pod};
use kube::Api;
use serde_json::{Value, json};

use crate::interruptions::protect;

const GANG: &str = "gpu-node-agent/gang";
const JOB_SET: &str = "jobset.sigs.k8s.io/jobset-uid";

async fn member(node: &Beside, name: &str, key: &str, gang: &str) -> Result<()> {
    let metadata =
        json!({"labels": {key: gang}, "annotations": {"gpu-node-agent/on-notice": "hold"}});
    node.ordinary_pod(name, json!({"metadata": metadata})).await
}

async fn evict(bench: &Bench, name: &str) -> Result<()> {
    Ok(bench
        .pods()
        .evict(name, &Default::default())
        .await
        .map(drop)?)
}

fn is_marked(pod: &Value) -> bool {
    let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|it| it["type"] == "DisruptionTarget" && it["status"] == "True")
}

fn told(pod: &Value) -> [&Value; 2] {
    ["gpu-node-agent/reason", "gpu-node-agent/deadline"]
        .map(|key| &pod["metadata"]["annotations"][key])
}

fn is_untouched(pod: &Value) -> bool {
    let ordered = pod["metadata"]["annotations"]["gpu-node-agent/gang-order"].is_string();
    !ordered
        && !is_marked(pod)
        && told(pod)[0].is_null()
        && pod["metadata"]["deletionTimestamp"].is_null()
}

#[tokio::test]
async fn a_gang_is_told_together_and_a_peers_node_keeps_the_order_alone() -> Result<()> {
    let bench = Bench::start().await?;
    let (going, healthy) = (
        Beside::new(&bench, "going", "").await?,
        Beside::new(&bench, "healthy", "").await?,
    );
    member(&going, "first", GANG, "job").await?;
    member(&healthy, "peer", GANG, "job").await?;
    member(&healthy, "neighbour", GANG, "another").await?;
    let controller = Controller::start(&bench, Command::new(agent_binary()?), &[]).await?;
    let mut peers_daemon = healthy.start(&["watch"])?;

    let mut drain = going.start(&["drain", "--deadline", "600"])?;
    let peer = healthy.wait_pod("peer", "to be told", is_marked).await?;
    assert_eq!(told(&peer), told(&going.pod_object("first").await?));
    assert!(
        bench
            .wait_pod_event("peer", "DrainNotice")
            .await?
            .contains("manual on going, which hit first")
    );
    drain.kill().await?;
    going.run(&["uncordon"]).await?.stdout_if_ok()?;
    for name in ["first", "peer"] {
        healthy
            .wait_pod(name, "to be as it was", is_untouched)
            .await?;
        bench.wait_pod_event(name, "NoticeWithdrawn").await?;
    }

    let _daemon = going.start(&["watch"])?;
    going.metadata.spot_notice(Duration::from_secs(55));
    let peer = healthy
        .wait_pod("peer", "to be told again", is_marked)
        .await?;
    assert_eq!(told(&peer)[0], "spot_interruption");
    drop(controller);
    peers_daemon.kill().await?;
    let _peers_daemon = healthy.start(&["watch"])?;
    let stopping = healthy.wait_stopping("peer").await?;
    let end: jiff::Timestamp =
        serde_json::from_value(stopping["metadata"]["deletionTimestamp"].clone())?;
    let deadline: jiff::Timestamp = serde_json::from_value(told(&peer)[1].clone())?;
    assert!(
        end >= deadline + Duration::from_secs(30),
        "its hold or its grace was cut: {end}"
    );
    assert!(is_marked(&stopping) && is_untouched(&healthy.pod_object("neighbour").await?));
    assert!(!healthy.is_cordoned().await?);
    Ok(())
}

#[tokio::test]
async fn anyones_eviction_stops_a_gang_and_nothing_else() -> Result<()> {
    let bench = Bench::start().await?;
    let node = Beside::new(&bench, "node", "").await?;
    for name in ["first", "peer", "protected"] {
        member(&node, name, JOB_SET, "set").await?;
    }
    member(&node, "deleted", JOB_SET, "other").await?;
    member(&node, "bystander", JOB_SET, "other").await?;
    let mut pod = shell_pod("unscheduled", "");
    pod["metadata"]["labels"][JOB_SET] = json!("set");
    bench.create_pod(pod.clone()).await?;
    pod["metadata"]["namespace"] = json!("kube-public");
    bench.apply(&pod.to_string()).await?;
    protect(&bench, "protected").await?;
    // A queue that cannot be read must not cost the gangs their controller.
    let arguments = ["--gang-label", JOB_SET, "--queue-url", node.aws.url()];
    let start = async || {
        let controller =
            Controller::start(&bench, Command::new(agent_binary()?), &arguments).await?;
        controller
            .wait_log(&format!("have the label {JOB_SET}"))
            .await?;
        controller.wait_log("cannot relay notices").await?;
        anyhow::Ok(controller)
    };
    let replicas = [start().await?, start().await?];

    bench.pods().delete("deleted", &Default::default()).await?;
    evict(&bench, "first").await?;
    member(&node, "replacement", JOB_SET, "set").await?;
    assert!(is_marked(&node.wait_stopping("peer").await?));
    bench.wait_pod_gone("unscheduled").await?;
    assert!(
        bench
            .wait_pod_event("peer", "DrainEviction")
            .await?
            .contains("on node, which hit first")
    );
    assert!(
        bench
            .wait_pod_event("protected", "EvictionBlocked")
            .await?
            .contains("disruption budget protected")
    );

    drop(replicas);
    node.finish_all().await?;
    member(&node, "first", JOB_SET, "set").await?;
    let controller = start().await?;
    controller.wait_log("default/protected is refused").await?;
    assert!(!node.is_stopping("protected").await?);
    bench.kubectl(&["delete", "pdb", "protected"], "").await?;
    node.wait_stopping("protected").await?;

    // A later stop shows that the controller has seen everything before it.
    drop(controller);
    let controller = start().await?;
    for name in ["late-0", "late-1"] {
        member(&node, name, JOB_SET, "late").await?;
    }
    evict(&bench, "late-0").await?;
    node.wait_stopping("late-1").await?;
    let abroad = Api::<k8s_openapi::api::core::v1::Pod>::namespaced(bench.client(), "kube-public");
    assert!(is_untouched(&json!(abroad.get("unscheduled").await?)));
    for name in ["first", "replacement", "bystander"] {
        assert!(
            is_untouched(&node.pod_object(name).await?),
            "{name}: {}",
            controller.log()
        );
    }
    assert!(!controller.log().contains("403"), "{}", controller.log());
    Ok(())
}
