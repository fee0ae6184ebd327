//! Pods that come back, serve others, never end, or cannot be read.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bench::{BUSYBOX, Beside, Gateway, Request, Treatment, wait_for};
use jiff::Timestamp;
use kube::api::DeleteParams;
use serde_json::{Value, json};
use stand_ins::Reply;
use tokio::time::sleep;

use super::*;
use crate::group::{Group, TARGET, wait_calls};

const STUCK: &str = "PodStuckTerminating";

#[tokio::test]
async fn a_drain_ends_whatever_its_pods_do() -> Result<()> {
    side_by_side!(
        a_pod_that_tolerates_the_cordon_is_stopped_last_and_once,
        a_template_pinned_to_the_node_is_evicted_at_most_twice,
        pods_that_serve_others_are_stopped_after_them,
        a_pod_that_serves_others_is_still_stopped_before_the_deadline,
        an_ended_pod_that_a_finalizer_keeps_does_not_count,
        a_stuck_pod_holds_up_a_repair_for_only_a_minute,
        a_stuck_pod_holds_up_a_hook_for_only_a_minute,
        a_pod_stuck_before_the_daemon_started_counts_from_its_deletion,
        a_pod_already_terminating_keeps_its_grace_until_the_deadline,
        pods_that_are_hard_to_parse_are_drained_with_the_others,
        big_pods_are_drained_and_little_of_them_is_kept,
        a_passing_refusal_leaves_no_wrong_deadline_on_a_pod,
        a_pod_is_told_the_cause_that_remains,
    )
}

async fn a_pod_that_tolerates_the_cordon_is_stopped_last_and_once(node: &Beside) -> Result<()> {
    let set = named(node, "operator");
    let first = node.tolerating_replica_set(&set).await?;
    let job = job(node).await?;
    let _daemon = watching(node).await?;
    node.metadata.spot_notice(LONG_NOTICE);
    node.wait_stopping(&job).await?;
    linger().await;
    ensure_running(node, &first).await?;

    node.finish(&job).await?;
    node.wait_stopping(&first).await?;
    let replacement = node.wait_replica(&set).await?;
    node.set_phase(&replacement, "Running").await?;
    node.finish(&first).await?;
    wait_drained(node).await?;
    node.wait_event("PodReturned", "").await?;
    linger().await;
    ensure_running(node, &replacement).await
}

async fn a_template_pinned_to_the_node_is_evicted_at_most_twice(node: &Beside) -> Result<()> {
    let set = named(node, "pinned");
    node.replica_set(&set, json!({"nodeName": node.name}))
        .await?;
    let _daemon = watching(node).await?;
    node.metadata.spot_notice(LONG_NOTICE);
    let mut evictions = 0;
    wait_for("the evictions to end, or to be too many", async || {
        evictions += node.finish_all().await?.len();
        if evictions <= 2 {
            ensure!(evictions > 0, "there was none");
            let replacement = node.wait_replica(&set).await?;
            linger().await;
            ensure_running(node, &replacement).await?;
        }
        Ok(())
    })
    .await?;
    ensure!(evictions <= 2, "one replica was evicted {evictions} times");
    wait_drained(node).await
}

/// The spec of a pod that mounts volumes for others, as a FUSE sidecar on the node does.
fn mounting() -> Value {
    let mount = json!({"name": "out", "mountPath": "/out", "mountPropagation": "Bidirectional"});
    json!({"containers": [{
        "name": "main",
        "image": BUSYBOX,
        "securityContext": {"privileged": true},
        "volumeMounts": [mount],
    }]})
}

async fn pods_that_serve_others_are_stopped_after_them(node: &Beside) -> Result<()> {
    let mut servers = Vec::new();
    for (role, spec) in [
        ("mounting", mounting()),
        (
            "critical",
            json!({"priorityClassName": "system-node-critical"}),
        ),
        (
            "ownerless",
            json!({"tolerations": [{"operator": "Exists"}]}),
        ),
    ] {
        servers.push(pod(node, role, json!({"spec": spec})).await?);
    }
    let operator = node
        .tolerating_replica_set(&named(node, "operator"))
        .await?;
    let (job, holder) = (job(node).await?, holder(node).await?);
    let _daemon = watching(node).await?;
    node.metadata.spot_notice(LONG_NOTICE);
    node.finish(&job).await?;
    linger().await;
    for pod in servers.iter().chain([&operator, &holder]) {
        ensure_running(node, pod).await?;
    }

    node.set_phase(&holder, "Succeeded").await?;
    node.wait_stopping(&operator).await?;
    linger().await;
    for server in &servers {
        ensure_running(node, server).await?;
    }

    node.finish(&operator).await?;
    for server in &servers {
        node.finish(server).await?;
    }
    wait_drained(node).await
}

async fn a_pod_that_serves_others_is_still_stopped_before_the_deadline(
    node: &Beside,
) -> Result<()> {
    let server = pod(node, "mounting", json!({"spec": mounting()})).await?;
    let slow = json!({"spec": {"terminationGracePeriodSeconds": 600}});
    let saver = pod(node, "saver", slow).await?;
    let _daemon = watching(node).await?;
    let deadline = node.metadata.spot_notice(Duration::from_secs(60));
    let saver = gone_by(&node.wait_stopping(&saver).await?)?;
    linger().await;
    ensure_running(node, &server).await?;

    let server = gone_by(&node.wait_stopping(&server).await?)?;
    ensure!(
        saver < server && server <= deadline,
        "the saver goes at {saver} and its server at {server}, for a deadline of {deadline}"
    );
    Ok(())
}

/// A pod with two seconds of grace, which stays listed after its deletion.
async fn kept(node: &Beside) -> Result<String> {
    let more = json!({
        "metadata": {"finalizers": ["example.com/keep"]},
        "spec": {"terminationGracePeriodSeconds": 2},
    });
    pod(node, "kept", more).await
}

async fn an_ended_pod_that_a_finalizer_keeps_does_not_count(node: &Beside) -> Result<()> {
    node.write(SETTINGS_FILE, OUR_HOOK)?;
    let group = Group::new(&node.aws, "Terminating:Wait", 300);
    let kept = kept(node).await?;
    let _daemon = watching(node).await?;
    node.metadata.set(TARGET, "Terminated");
    node.wait_stopping(&kept).await?;
    node.finish_all().await?;
    group
        .wait_completed(&["leave CONTINUE Terminating:Wait"])
        .await?;

    linger().await;
    ensure!(node.is_stopping(&kept).await?);
    ensure!(
        node.events(STUCK).await?.is_empty(),
        "it counted until it was stuck"
    );
    Ok(())
}

/// Waits for `outcome`, which the stuck pod must hold up for about a minute and be reported for.
async fn outlast(
    node: &Beside,
    stuck: &str,
    outcome: impl Future<Output = Result<()>>,
) -> Result<()> {
    let due = gone_by(&node.wait_stopping(stuck).await?)?;
    outcome.await?;
    let waited = Timestamp::now().duration_since(due);
    ensure!(waited > seconds(55), "it counted for only {waited:#}");
    node.wait_event(STUCK, &format!("default/{stuck}"))
        .await
        .map(drop)
}

async fn a_stuck_pod_holds_up_a_repair_for_only_a_minute(node: &Beside) -> Result<()> {
    node.write(SETTINGS_FILE, "health.repair = true")?;
    node.aws.on(MARK_UNHEALTHY, |call| Reply::xml(call, ""));
    let stuck = kept(node).await?;
    let _daemon = watching(node).await?;
    node.xid(0, 79)?;
    outlast(node, &stuck, wait_calls(&node.aws, MARK_UNHEALTHY, 1)).await
}

async fn a_stuck_pod_holds_up_a_hook_for_only_a_minute(node: &Beside) -> Result<()> {
    node.write(SETTINGS_FILE, OUR_HOOK)?;
    let group = Group::new(&node.aws, "Terminating:Wait", 300);
    let stuck = kept(node).await?;
    let _daemon = watching(node).await?;
    node.metadata.set(TARGET, "Terminated");
    let completed = group.wait_completed(&["leave CONTINUE Terminating:Wait"]);
    outlast(node, &stuck, completed).await
}

async fn a_pod_stuck_before_the_daemon_started_counts_from_its_deletion(
    node: &Beside,
) -> Result<()> {
    let stuck = kept(node).await?;
    node.bench
        .pods()
        .delete(&stuck, &DeleteParams::default())
        .await?;
    sleep(Duration::from_secs(45)).await;
    node.metadata.spot_notice(LONG_NOTICE);
    let (_daemon, started) = (node.start(&["watch"])?, Timestamp::now());
    outlast(node, &stuck, wait_drained(node)).await?;
    ensure!(
        Timestamp::now() < started + seconds(60),
        "its minute began with the daemon"
    );
    Ok(())
}

async fn a_pod_already_terminating_keeps_its_grace_until_the_deadline(node: &Beside) -> Result<()> {
    let slow = json!({"spec": {"terminationGracePeriodSeconds": 600}});
    let saver = pod(node, "saver", slow).await?;
    let _daemon = watching(node).await?;
    node.bench
        .pods()
        .delete(&saver, &DeleteParams::default())
        .await?;
    // The API server counts a shorter grace from the first deletion, so this much is at stake.
    sleep(Duration::from_secs(25)).await;
    let deadline = node.metadata.spot_notice(Duration::from_secs(120));
    let in_time = |pod: &Value| gone_by(pod).is_ok_and(|time| time < deadline);
    node.wait_pod(&saver, "to have its grace cut", in_time)
        .await?;

    linger().await;
    let end = gone_by(&node.pod_object(&saver).await?)?;
    ensure!(
        end >= deadline - seconds(10),
        "it goes at {end}, for a deadline of {deadline}"
    );
    Ok(())
}

/// Pods that the API server accepts and the Rust client does not, so kubectl handles them.
async fn add_odd_pods(node: &Beside, role: &str) -> Result<()> {
    let far = "9999-12-31T23:59:59Z";
    let nested = (0..200).fold(json!({}), |inner, _| json!({"f:x": inner}));
    let managed = |time: &str, fields: Value| {
        json!({"metadata": {"managedFields": [{
            "manager": "test",
            "operation": "Update",
            "apiVersion": "v1",
            "time": time,
            "fieldsType": "FieldsV1",
            "fieldsV1": fields,
        }]}})
    };
    let probed = json!({"type": "Ready", "status": "True", "lastProbeTime": far});
    for (oddity, part, patch) in [
        (
            "probed",
            "status",
            json!({"status": {"conditions": [probed]}}),
        ),
        (
            "managed",
            "",
            managed(far, json!({"f:metadata": {"f:labels": {"f:app": {}}}})),
        ),
        ("nested", "", managed("2020-01-01T00:00:00Z", nested)),
    ] {
        let name = pod(node, &format!("{role}-{oddity}"), json!({})).await?;
        let (part, patch) = (format!("--subresource={part}"), patch.to_string());
        let arguments = [
            "patch",
            "pod",
            &name,
            &part,
            "--type=merge",
            "--patch",
            &patch,
        ];
        node.bench.kubectl(&arguments, "").await?;
        ensure!(node.pod_object(&name).await.is_err(), "{name} is not odd");
    }
    Ok(())
}

async fn pods_that_are_hard_to_parse_are_drained_with_the_others(node: &Beside) -> Result<()> {
    add_odd_pods(node, "listed").await?;
    let _daemon = watching(node).await?;
    add_odd_pods(node, "watched").await?;
    let job = job(node).await?;
    node.metadata.spot_notice(LONG_NOTICE);
    node.wait_stopping(&job).await?;

    let here = format!("--field-selector=spec.nodeName={}", node.name);
    let columns = "--output=custom-columns=NAME:.metadata.name,GONE:.metadata.deletionTimestamp";
    wait_for("the odd pods to be deleted", async || {
        let pods = node
            .bench
            .kubectl(&["get", "pods", &here, columns], "")
            .await?;
        ensure!(!pods.contains("<none>"), "{pods}");
        Ok(())
    })
    .await
}

async fn big_pods_are_drained_and_little_of_them_is_kept(node: &Beside) -> Result<()> {
    let bulk = "x".repeat(200_000);
    let container =
        json!({"name": "main", "image": BUSYBOX, "env": [{"name": "BULK", "value": bulk}]});
    let shapes = [
        json!({"metadata": {"annotations": {"example.com/bulk": bulk}}}),
        json!({"spec": {"containers": [container]}}),
    ];
    let mut pods = Vec::new();
    for (number, shape) in shapes.iter().cycle().take(10).enumerate() {
        pods.push(pod(node, &format!("big-{number}"), shape.clone()).await?);
    }
    let _daemon = watching(node).await?;
    node.metadata.spot_notice(LONG_NOTICE);
    let stored = wait_for("the pod list to be stored", async || {
        let stored = node.read("run/gpu-node-agent/pods.json")?;
        let missing = pods.iter().find(|pod| !stored.contains(*pod));
        ensure!(missing.is_none(), "it lacks {missing:?}");
        Ok(stored)
    })
    .await?;
    ensure!(
        stored.len() < 2000 * pods.len(),
        "it has {} bytes",
        stored.len()
    );
    for pod in &pods {
        node.finish(pod).await?;
    }
    wait_drained(node).await
}

async fn a_passing_refusal_leaves_no_wrong_deadline_on_a_pod(node: &Beside) -> Result<()> {
    let gateway = Gateway::start(node).await?;
    gateway.treat(Treatment::Refuse(503), Request::is_eviction);
    let job = job(node).await?;
    let _daemon = watching(node).await?;
    node.metadata.spot_notice(LONG_NOTICE);
    wait_until("an eviction to be refused", || {
        !gateway.treated().is_empty()
    })
    .await?;
    linger().await;
    gateway.pass_all();

    let stopped = gone_by(&node.wait_stopping(&job).await?)? - seconds(30);
    node.wait_pod(&job, "to name no later time than its SIGTERM", |pod| {
        let told = time(&pod["metadata"]["annotations"][DEADLINE]);
        told.ok().is_none_or(|told| told <= stopped + seconds(5))
    })
    .await
    .map(drop)
}

async fn a_pod_is_told_the_cause_that_remains(node: &Beside) -> Result<()> {
    let guarded = guarded(node).await?;
    let _daemon = watching(node).await?;
    let start = soon();
    list_maintenance(node, start, "active");
    let told = wait_told(node, &guarded, Some("scheduled_maintenance")).await?;
    let last_moment = &told["metadata"]["annotations"][DEADLINE];
    ensure!(time(last_moment).context("its deadline")? < start);
    node.xid(0, 79)?;
    node.wait_verdict(FOR_REPAIR, "False", "NvidiaXID79Error")
        .await?;

    // A GPU fault has no deadline, so nothing will override the budget any more.
    list_maintenance(node, start, "canceled");
    node.wait_pod(&guarded, "to be told of the fault alone", |pod| {
        let annotations = &pod["metadata"]["annotations"];
        annotations[REASON] == "NvidiaXID79Error" && annotations[DEADLINE] != *last_moment
    })
    .await?;
    ensure_running(node, &guarded).await
}
