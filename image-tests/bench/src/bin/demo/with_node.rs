//! The story on a real node, told from its journal.

use std::collections::HashSet;

use anyhow::Result;
use bench::{BUSYBOX, Bench, Entry, Node, NodeSpec, is_real_root};
use serde_json::{Value, json};

use crate::{NOTICE, job, progress};

const INSTANCE_TYPE: &str = "g4dn.12xlarge";
const ARGUMENTS: &str = "--kubelet-extra-args '--node-labels=team=research'";
const FOLDER: &str = "/checkpoints";

pub async fn boot(bench: &Bench) -> Result<Node> {
    if is_real_root() {
        progress("Booting a node with 4 GPUs, whose user data calls /etc/eks/bootstrap.sh");
    }
    let mut node = bench.node(NodeSpec::of_type(INSTANCE_TYPE)).await?;
    node.boot(bench.bootstrap_script(ARGUMENTS)).await?;
    Ok(node)
}

pub async fn tell(bench: &Bench, node: &Node) -> Result<()> {
    node.wait_cloud_init().await?;
    node.wait_ready().await?;

    progress("Running a job");
    let folder = &bench.shared_claim("checkpoints").await?;
    bench.apply(&manifest().to_string()).await?;
    job::reach(folder, 30).await?;

    progress("Sending a spot notice");
    node.metadata.spot_notice(NOTICE);
    node.wait_entry(&["STEP=drained"]).await?;
    let before = job::steps(folder).len();

    progress("Booting a second node, where the Job's next pod resumes");
    let mut second = bench.node(NodeSpec::of_type(INSTANCE_TYPE)).await?;
    second.boot(bench.bootstrap_script(ARGUMENTS)).await?;
    let verdict = job::verdict(folder, before).await?;

    let mut journal = node.journal(&[]).await?;
    journal.sort_by_key(|entry| entry.time);
    println!("\nFrom the journal of {}:\n", node.name());
    println!("{:>9}  {:<14}  {:<10}  ENTRY", "BOOT +", "SOURCE", "STEP");
    let mut told = HashSet::new();
    for entry in &journal {
        let Some((step, text)) = describe(entry) else {
            continue;
        };
        // The run unit goes over the join again after cloud-init, and finds it done.
        if step != "job" && !told.insert(step) {
            continue;
        }
        let seconds = entry.time.duration_since(journal[0].time).as_secs_f64();
        let source = entry.field("SYSLOG_IDENTIFIER");
        let text = text.replace(&format!(" NODE={}", node.name()), "");
        println!("{seconds:>7.2} s  {source:<14}  {step:<10}  {text}");
    }
    println!("\n{}", bench.kubectl(&["get", "nodes"], "").await?);
    println!("Real: Kubernetes, containerd, systemd, cloud-init and the agent.");
    println!("Stand-ins: the metadata service, the AWS APIs and the GPUs.");
    println!("\n{verdict}");
    Ok(())
}

/// A Job whose output goes to its node's journal.
fn manifest() -> Value {
    let to_journal = "mkfifo /output; logger -t job </output & exec >/output";
    // The logger ends with the container, and needs a moment for the last lines.
    let script = format!("{to_journal}; trap 'sleep 0.2' EXIT{}", job::SCRIPT);
    let pod = json!({
        "restartPolicy": "Never",
        "nodeSelector": {"team": "research"},
        "containers": [{
            "name": "train",
            "image": BUSYBOX,
            "command": ["sh", "-c", script, "job", FOLDER],
            "volumeMounts": [{"name": "log", "mountPath": "/dev/log"}, {"name": "checkpoints", "mountPath": FOLDER}],
        }],
        "volumes": [
            {"name": "log", "hostPath": {"path": "/run/systemd/journal/dev-log"}},
            {"name": "checkpoints", "persistentVolumeClaim": {"claimName": "checkpoints"}},
        ],
    });
    let uncounted = json!({"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]});
    json!({
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": "train"},
        "spec": {"backoffLimit": 0, "podFailurePolicy": {"rules": [uncounted]}, "template": {"spec": pod}},
    })
}

/// The step and the text of an entry that belongs to the story.
fn describe(entry: &Entry) -> Option<(&str, String)> {
    let (step, message) = (entry.field("STEP"), entry.message());
    let ready = message.contains("just became ready") || message.contains("\"NodeReady\"");
    match entry.field("SYSLOG_IDENTIFIER") {
        "gpu-node-agent" if !step.is_empty() => {
            Some((step, entry.summary().replace(&format!(" STEP={step}"), "")))
        }
        "kubelet" if ready => Some(("ready", "the Node is Ready".to_owned())),
        "job" => Some(("job", message.to_owned())),
        _ => None,
    }
}
