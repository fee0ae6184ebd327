//! How soon a pod that holds can read its deadline, on a real node.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use bench::{Bench, Node, shell_pod};
use jiff::Timestamp;
use kube::api::Patch;
use serde_json::json;
use tokio::time::sleep;

use crate::boot;

const PODS: usize = 5;
const ROUNDS: usize = 20;
pub const TRIES: usize = PODS * ROUNDS;
const WAIT: Duration = Duration::from_secs(3);
const DEADLINE: &str = "gpu-node-agent/deadline";
const OWN_FILES: &str = "/run/gpu-node-agent/notice/pods/*.json";
const DOWNWARD: &str = "/var/lib/kubelet/pods/*/volumes/kubernetes.io~downward-api/notice/deadline";

/// In how many tries each way took over a second.
#[derive(Default)]
pub struct Late {
    pub own_file: usize,
    pub downward: usize,
    /// For an annotation that anyone writes once.
    pub downward_alone: usize,
}

/// How many of the files did not have a deadline written within a second of `start`.
async fn late(node: &Node, files: &str, start: Timestamp) -> Result<usize> {
    let limit = start + Duration::from_secs(1);
    let prompt = format!("find -L {files} -size +0 -newermt {start} ! -newermt {limit} || true");
    Ok(PODS - node.sh(&prompt).await?.lines().count())
}

pub async fn run(bench: &Bench, binary: &Path) -> Result<Late> {
    let mut node = boot::node_with(bench, binary).await?;
    node.boot(bench.bootstrap_script("")).await?;
    node.wait_ready().await?;
    let names = Vec::from_iter((0..PODS).map(|number| format!("holding-{number}")));
    for name in &names {
        let mut pod = shell_pod(name, "sleep 9999");
        pod["metadata"]["annotations"] = json!({"gpu-node-agent/on-notice": "hold"});
        let item = json!({"path": "deadline", "fieldRef": {"fieldPath": format!("metadata.annotations['{DEADLINE}']")}});
        let spec = &mut pod["spec"];
        spec["nodeName"] = json!(node.name());
        spec["volumes"] =
            json!([spec["volumes"][0], {"name": "notice", "downwardAPI": {"items": [item]}}]);
        let mounts = &mut spec["containers"][0]["volumeMounts"];
        *mounts = json!([mounts[0], {"name": "notice", "mountPath": "/notice"}]);
        bench.create_pod(pod).await?;
        bench.wait_pod_running(name).await?;
    }

    let mut total = Late::default();
    for _ in 0..ROUNDS {
        let start = Timestamp::now();
        node.sh("(gpu-node-agent drain --deadline 600 </dev/null &>/dev/null &)")
            .await?;
        sleep(WAIT).await;
        total.own_file += late(&node, OWN_FILES, start).await?;
        total.downward += late(&node, DOWNWARD, start).await?;
        node.sh("gpu-node-agent uncordon").await?;
        sleep(WAIT).await;
    }
    for _ in 0..ROUNDS {
        let start = Timestamp::now();
        let patch = Patch::Merge(json!({"metadata": {"annotations": {DEADLINE: start}}}));
        let (pods, parameters) = (bench.pods(), Default::default());
        futures::future::try_join_all(
            names
                .iter()
                .map(|name| pods.patch(name, &parameters, &patch)),
        )
        .await?;
        sleep(WAIT).await;
        total.downward_alone += late(&node, DOWNWARD, start).await?;
    }
    let at_once = kube::api::DeleteParams::default().grace_period(0);
    bench
        .pods()
        .delete_collection(&at_once, &Default::default())
        .await?;
    bench
        .nodes()
        .delete(node.name(), &Default::default())
        .await?;
    Ok(total)
}
