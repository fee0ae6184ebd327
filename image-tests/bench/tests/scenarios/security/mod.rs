//! The guards that docs/security.md promises, on the real API server.

mod identities;
mod page;
mod policy;
mod writers;

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bench::{Bench, Beside, Controller, Daemon, agent_binary, repository, run, wait_for};
use futures::FutureExt;
use jiff::Timestamp;
use kube::Api;
use kube::api::Patch;
use serde_json::{Value, json};
use stand_ins::{ALWAYS, Aws, Fault, Instance, Reply};
use tokio::process::Child;

const BOOT: &str = "first";
const GANG: &str = "gpu-node-agent/gang";
const NOTICES: &str = "gpu-node-agent/notices";
const SETTINGS: &str = "gpu-node-agent/settings";

#[tokio::test]
async fn nobody_reaches_further_than_the_model_says() -> Result<()> {
    let bench = &Bench::start().await?;
    let _controller = Controller::start(bench, Command::new(agent_binary()?), &[]).await?;
    macro_rules! named {
        ($($guard:path),+ $(,)?) => {
            [$($guard(bench).map(|it| it.context(stringify!($guard))).boxed_local()),+]
        };
    }
    let outcomes = futures::future::join_all(named![
        writers::what_a_program_gets_into_the_kernel_log_is_no_fault,
        writers::the_metrics_port_serves_two_pages_and_takes_no_orders,
        writers::an_order_that_a_pod_writes_stops_only_itself,
        writers::nothing_on_a_pod_stretches_a_deadline,
        writers::a_newcomer_stops_a_gang_only_within_its_namespace_and_budgets,
        writers::a_written_notice_passes_a_budget_but_brings_no_repair,
        writers::with_relaying_off_no_annotation_stops_a_pod,
        writers::no_relayed_notice_puts_off_the_metadata_services,
        writers::validate_runs_nothing_from_user_data,
        identities::a_node_reaches_no_other_node_nor_a_gang_elsewhere,
        identities::a_node_that_claims_an_instance_takes_no_notice_from_it,
        identities::nodes_that_refuse_a_notice_keep_it_from_no_other,
        identities::the_controller_reads_no_secret_and_starts_no_pod,
    ])
    .await;
    let failures = outcomes.into_iter().filter_map(Result::err);
    let failures = Vec::from_iter(failures.map(|error| format!("{error:#}")));
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

/// A node whose daemon has found it fit, and no notice.
async fn watched(bench: &Bench, name: &str, settings: &str) -> Result<(Beside, Child)> {
    let node = Beside::new(bench, name, settings).await?;
    node.write("dev/kmsg", "")?;
    node.write("proc/sys/kernel/random/boot_id", BOOT)?;
    let daemon = node.start(&["watch"])?;
    node.wait_verdict("AcceleratorsHealthy", "True", "ChecksPassed")
        .await?;
    node.wait_condition("NoNotice", "").await?;
    Ok((node, daemon))
}

/// Gives the daemon time to do what it must not, and sees that it has not.
async fn ensure_undisturbed(node: &Beside, pod: &str) -> Result<()> {
    tokio::time::sleep(Duration::from_secs(4)).await;
    ensure!(!node.is_cordoned().await?, "cordoned:\n{}", node.log());
    let pod = node.pod_object(pod).await?;
    let metadata = &pod["metadata"];
    ensure!(
        metadata["deletionTimestamp"].is_null() && metadata["annotations"].is_null(),
        "{pod}"
    );
    Ok(())
}

fn annotations(annotations: Value) -> Patch<Value> {
    Patch::Merge(json!({"metadata": {"annotations": annotations}}))
}

fn in_seconds(seconds: u64) -> String {
    format!("{:.0}", Timestamp::now() + Duration::from_secs(seconds))
}

/// Sees that the API server has refused the request with 403 and these words.
fn refused<T>(answer: kube::Result<T>, words: &str) -> Result<()> {
    match answer {
        Err(kube::Error::Api(status)) if status.code == 403 && status.message.contains(words) => {
            Ok(())
        }
        Err(error) => anyhow::bail!("not refused with {words:?}, but: {error}"),
        Ok(_) => anyhow::bail!("accepted, and not refused with {words:?}"),
    }
}

/// The path of a kubeconfig for this service account of kube-system.
async fn kubeconfig_of(bench: &Bench, account: &str) -> Result<std::path::PathBuf> {
    let token = bench
        .kubectl(&["create", "token", "-n", "kube-system", account], "")
        .await?;
    let name = format!("{account}-{:08x}.kubeconfig", fastrand::u32(..));
    let path = bench.folder().join(name);
    std::fs::write(&path, bench.kubeconfig(json!({"token": token.trim()})))?;
    Ok(path)
}

/// The relay, with its manifest's rights, and a queue that holds this one event.
async fn relay_of(bench: &Bench, event: &Value) -> Result<(Daemon, Aws)> {
    let manifest = std::fs::read_to_string(repository().join("agent/relay/relay.yaml"))?;
    let (rights, _deployment) = manifest.rsplit_once("\n---\n").context("one object")?;
    bench.apply(rights).await?;

    let messages = json!({"Messages": [{"ReceiptHandle": "one", "Body": event.to_string()}]});
    let queue = Aws::start(&Instance::default());
    queue.on("ReceiveMessage", move |_| Reply::json(&messages));
    queue.on("DeleteMessage", |_| Reply::json(&json!({})));
    // The first poll gets the message, and the others wait as on an empty queue.
    queue.fail("ReceiveMessage", 1, Fault::Delay(Duration::ZERO));
    queue.fail("ReceiveMessage", ALWAYS, Fault::Hang);

    let mut relay = Command::new(agent_binary()?);
    relay
        .args(["relay", "--queue-url", queue.url()])
        .envs(bench::Moto::ENVIRONMENT)
        .env("AWS_ENDPOINT_URL", queue.url())
        .env("GPU_NODE_AGENT_ROOT", bench.folder())
        .env(
            "KUBECONFIG",
            kubeconfig_of(bench, "gpu-node-agent-relay").await?,
        );
    let name = format!("relay-{:08x}", fastrand::u32(..));
    Ok((bench.spawn(&name, &relay)?, queue))
}

/// Runs the relay until it has dealt with one spot notice.
async fn relay_a_notice(bench: &Bench, instance: &str) -> Result<()> {
    let event = json!({
        "source": "aws.ec2",
        "detail-type": "EC2 Spot Instance Interruption Warning",
        "time": Timestamp::now(),
        "detail": {"instance-id": instance},
    });
    let (relay, _queue) = relay_of(bench, &event).await?;
    wait_for("the relay to deliver the notice", async || {
        let log = relay.log();
        ensure!(log.contains("outcome=\"delivered\""), "{log}");
        Ok(())
    })
    .await
}
