//! The controller, beside the real control plane.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use bench::{Bench, Beside, Controller, repository};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use stand_ins::Reply;
use tokio::time::sleep;

use crate::daemon::{AT_ONCE, Drain, NOTICE, SETTLE, between_polls, node, settled, until_evicted};
use crate::{median, usage};

const GANG: &str = "gpu-node-agent/gang";

async fn for_each(count: usize, work: impl AsyncFn(usize) -> Result<()>) -> Result<()> {
    let numbers = stream::iter(0..count).map(Ok);
    numbers
        .try_for_each_concurrent(AT_ONCE, |number| work(number))
        .await
}

/// From a notice on the node of one pod until its whole gang is being deleted, with two replicas.
pub async fn stop(bench: &Bench, binary: &Path, pods: usize, runs: usize) -> Result<Drain> {
    let peers = node(bench, binary, &format!("peers-{pods}")).await?;
    let start = || Controller::start(bench, Command::new(binary), &[]);
    let replicas = [start().await?, start().await?];
    let (mut agent, mut server_alone) = (Vec::new(), Vec::new());
    for run in 0..runs {
        let first = node(bench, binary, &format!("gang-{pods}-{run}")).await?;
        let create = async |labels: Value| {
            let pod = async |rank| {
                let node = if rank == 0 { &first } else { &peers };
                node.ordinary_pod(
                    &format!("rank-{rank}"),
                    json!({"metadata": {"labels": labels}}),
                )
                .await
            };
            for_each(pods, pod).await
        };
        create(json!({})).await?;
        sleep(SETTLE).await;
        let evict = async |rank| {
            Ok(bench
                .pods()
                .evict(&format!("rank-{rank}"), &Default::default())
                .await
                .map(drop)?)
        };
        server_alone
            .push(until_evicted(bench, pods, async { Ok(()) }, for_each(pods, evict)).await?);

        create(json!({GANG: first.name})).await?;
        let _watch = settled(&first).await?;
        let notice = async {
            first.metadata.spot_notice(NOTICE);
            Ok(())
        };
        agent.push(until_evicted(bench, pods, between_polls(&first, run, runs), notice).await?);
    }
    Ok(Drain {
        agent: median(agent),
        server_alone: median(server_alone),
        peak_memory: usage::peak_memory(&replicas[0].process)?,
    })
}

/// The peak in MiB of a controller with a queue, in a cluster of its own where every pod is in a
/// gang of two. It sees the pods arrive, and then lists them all again.
pub async fn memory(binary: &Path, nodes: usize, pods: usize) -> Result<f64> {
    let bench = &Bench::start().await?;
    let place: Beside = node(bench, binary, "controller").await?;
    place.aws.on("ReceiveMessage", |_| {
        std::thread::sleep(SETTLE);
        Reply::json(&json!({}))
    });
    let name = |number: usize| {
        format!(
            "ip-10-0-{}-{}.us-west-2.compute.internal",
            number / 250,
            number % 250
        )
    };
    let register = async |number| {
        let spec = json!({"providerID": format!("aws:///us-west-2a/i-{number:017x}")});
        let node =
            serde_json::from_value(json!({"metadata": {"name": name(number)}, "spec": spec}))?;
        Ok(bench
            .nodes()
            .create(&Default::default(), &node)
            .await
            .map(drop)?)
    };
    for_each(nodes, register).await?;
    let controller =
        Controller::start(bench, place.command(&[]), &["--queue-url", place.aws.url()]).await?;
    controller.wait_log("relaying notices").await?;

    let example = std::fs::read_to_string(repository().join("docs/examples/torchrun.yaml"))?;
    let job: Value = serde_saphyr::from_str(example.split_once("\n---\n").context("no Job")?.1)?;
    let create = async |number: usize| {
        let mut pod = job["spec"]["template"].clone();
        pod["metadata"]["name"] = json!(format!("pretrain-worker-{number}-x7k2p"));
        pod["metadata"]["labels"][GANG] = json!(format!("{:036}", number / 2));
        pod["spec"]["nodeName"] = json!(name(number % nodes));
        // No kubelet reports, and Kubernetes would evict them for that.
        pod["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
        bench.create_pod(pod).await.map(drop)
    };
    for_each(pods, create).await?;
    bench.restart_api_server().await?;
    controller
        .wait_log(&format!("following the {pods} pods"))
        .await?;
    anyhow::ensure!(
        !controller.log().contains("cannot relay"),
        "{}",
        controller.log()
    );
    usage::peak_memory(&controller.process)
}
