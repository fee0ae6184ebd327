//! The daemon beside the real control plane, in a cluster and a cloud that behave as real ones do.
//!
//! A control plane is slow to start, so each test has one and runs several behaviours on it at
//! once. A behaviour is a function that gets a node of its own.

/// Runs the named behaviours side by side, and fails if any of them does.
macro_rules! side_by_side {
    ($($behaviour:ident),+ $(,)?) => {{
        let bench = bench::Bench::start().await?;
        let runs = [$(futures::FutureExt::boxed_local(
            super::on_own_node(&bench, stringify!($behaviour), $behaviour),
        )),+];
        super::all_passed(futures::future::join_all(runs).await)
    }};
}

mod auto_scaling;
mod itself;
mod notices;
mod pods;
mod released;
mod settings;
mod slow_world;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bench::{Bench, Beside, wait_for};
use jiff::{SignedDuration, Timestamp};
use kube::api::Patch;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::process::Child;

const SETTINGS_FILE: &str = "etc/gpu-node-agent/config.toml";
const BOOT_ID: &str = "proc/sys/kernel/random/boot_id";
const NOTICE_FILE: &str = "run/gpu-node-agent/notice/notice.json";
const SETTINGS: &str = "gpu-node-agent/settings";
const REASON: &str = "gpu-node-agent/reason";
const DEADLINE: &str = "gpu-node-agent/deadline";
const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
const OWN: &str = "AcceleratorsHealthy";
const FOR_REPAIR: &str = "AcceleratedHardwareReady";
const MARK_UNHEALTHY: &str = "SetInstanceHealth";
const OUR_HOOK: &str = "[lifecycle]\ntermination_hooks = ['leave']\n";
/// What the log says in place of a signal, below a root folder.
const SIGNALLED: &str = "no process is signalled";
/// A notice so long that no wait lasts until a pod's last moment.
const LONG_NOTICE: Duration = Duration::from_secs(3600);

async fn on_own_node(
    bench: &Bench,
    name: &str,
    behaviour: impl AsyncFnOnce(&Beside) -> Result<()>,
) -> Result<()> {
    let node = format!("node-{}", hex::encode(&Sha256::digest(name)[..4]));
    let node = Beside::new(bench, &node, "").await?;
    node.write("dev/kmsg", "")?;
    node.write(BOOT_ID, "first")?;
    let start = Instant::now();
    let outcome = behaviour(&node).await;
    let word = if outcome.is_ok() { "ok" } else { "FAILED" };
    println!("{name}: {word} after {} s", start.elapsed().as_secs());
    outcome.map_err(|error| {
        anyhow::anyhow!(
            "{name}: {error:#}\nThe log of {}:\n{}",
            node.name,
            node.log()
        )
    })
}

fn all_passed(outcomes: Vec<Result<()>>) -> Result<()> {
    let failures = outcomes.into_iter().filter_map(Result::err);
    let failures: Vec<String> = failures.map(|error| error.to_string()).collect();
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

/// Starts the daemon, and waits until it has found no notice.
async fn watching(node: &Beside) -> Result<Child> {
    let daemon = node.start(&["watch"])?;
    node.wait_condition("NoNotice", "").await?;
    Ok(daemon)
}

/// Gives the daemon time to do what it must not.
async fn linger() {
    tokio::time::sleep(Duration::from_secs(4)).await;
}

/// A name that no other behaviour on this control plane has.
fn named(node: &Beside, role: &str) -> String {
    format!("{}-{role}", node.name)
}

/// Creates an ordinary pod with `more` merged into it, and returns its name.
async fn pod(node: &Beside, role: &str, more: Value) -> Result<String> {
    let name = named(node, role);
    node.ordinary_pod(&name, more).await?;
    Ok(name)
}

async fn job(node: &Beside) -> Result<String> {
    pod(node, "job", json!({})).await
}

async fn holder(node: &Beside) -> Result<String> {
    let annotations = json!({"gpu-node-agent/on-notice": "hold"});
    pod(
        node,
        "holder",
        json!({"metadata": {"annotations": annotations}}),
    )
    .await
}

/// A pod whose disruption budget allows nothing.
async fn guarded(node: &Beside) -> Result<String> {
    let name = pod(node, "guarded", json!({})).await?;
    crate::interruptions::protect(&node.bench, &name).await?;
    Ok(name)
}

/// A pod that holds and asks for a signal.
async fn trainer(node: &Beside) -> Result<String> {
    let annotations = json!({"gpu-node-agent/on-notice": "hold"});
    let name = pod(
        node,
        "trainer",
        json!({"metadata": {"annotations": annotations}}),
    )
    .await?;
    ask_for_signal(node, &name).await?;
    Ok(name)
}

/// Leaves containerd's record of a container in the pod, and asks for a signal to it.
async fn ask_for_signal(node: &Beside, pod: &str) -> Result<()> {
    let uid = uid(node, pod).await?;
    let spec = json!({"annotations": {
        "io.kubernetes.cri.container-type": "container",
        "io.kubernetes.cri.container-name": "main",
        "io.kubernetes.cri.sandbox-uid": uid,
    }});
    let path = format!("run/containerd/io.containerd.runtime.v2.task/k8s.io/{uid}/config.json");
    node.write(&path, &spec.to_string())?;
    let ask = json!({"metadata": {"annotations": {"gpu-node-agent/signal": "SIGUSR1"}}});
    node.bench
        .pods()
        .patch(pod, &Default::default(), &Patch::Merge(ask))
        .await?;
    Ok(())
}

async fn uid(node: &Beside, pod: &str) -> Result<String> {
    let metadata = node.bench.pods().get(pod).await?.metadata;
    metadata.uid.context("no UID")
}

async fn ensure_running(node: &Beside, pod: &str) -> Result<()> {
    ensure!(!node.is_stopping(pod).await?, "{pod} is being stopped");
    Ok(())
}

/// Waits until the pod's annotation gives this reason, or is absent for `None`.
async fn wait_told(node: &Beside, pod: &str, reason: Option<&str>) -> Result<Value> {
    node.wait_pod(pod, &format!("to be told {reason:?}"), |pod| {
        pod["metadata"]["annotations"][REASON].as_str() == reason
    })
    .await
}

async fn wait_drained(node: &Beside) -> Result<()> {
    node.wait_condition("SpotInterruption", "drained").await
}

/// Waits for a condition that needs no request to check.
async fn wait_until(what: &str, holds: impl Fn() -> bool) -> Result<()> {
    wait_for(what, async || {
        ensure!(holds(), "it has not happened");
        Ok(())
    })
    .await
}

/// Every file below `folder`, which need not exist.
fn files(folder: &Path) -> BTreeSet<PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let below = |path: PathBuf| match path.is_dir() {
        true => files(&path),
        false => [path].into(),
    };
    entries.flat_map(|entry| below(entry.path())).collect()
}

fn time(value: &Value) -> Result<Timestamp> {
    Ok(value.as_str().context("there is no time")?.parse()?)
}

/// The time by which a pod that is being deleted is to be gone.
fn gone_by(pod: &Value) -> Result<Timestamp> {
    time(&pod["metadata"]["deletionTimestamp"])
}

fn seconds(count: i64) -> SignedDuration {
    SignedDuration::from_secs(count)
}

/// A whole second at which maintenance is near enough to drain the node.
fn soon() -> Timestamp {
    Timestamp::from_second(Timestamp::now().as_second() + 1800).expect("a time near now")
}

/// Has the metadata service list a stop at `start`, in this state.
fn list_maintenance(node: &Beside, start: Timestamp, state: &str) {
    let start = start.strftime("%-d %b %Y %H:%M:%S GMT").to_string();
    let events = json!([{"Code": "instance-stop", "State": state, "EventId": "instance-event-1", "NotBefore": start}]);
    node.metadata
        .set("meta-data/events/maintenance/scheduled", events.to_string());
}

fn recommend_rebalance(node: &Beside) {
    let notice = json!({"noticeTime": Timestamp::now().strftime("%FT%TZ").to_string()});
    node.metadata.set(
        "meta-data/events/recommendations/rebalance",
        notice.to_string(),
    );
}

/// Annotates the Node as the relay does when the instance's capacity reservation ends.
async fn relay_notice(node: &Beside) -> Result<()> {
    let notice = json!({
        "kind": "capacity_reservation_interruption",
        "detail": "terminate",
        "deadline": soon(),
        "issued": Timestamp::now(),
    });
    let notices = json!({"format": 1, "notices": [notice]}).to_string();
    node.annotate("gpu-node-agent/notices", Some(&notices))
        .await
}
