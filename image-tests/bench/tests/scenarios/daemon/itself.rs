//! Dry runs, restarts, and what the daemon must put back or take away.

use anyhow::{Result, ensure};
use bench::{Beside, Gateway, Request, Treatment, wait_for};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use nvml_stand_in::Machine;
use serde_json::json;
use tokio::process::Child;

use super::*;
use crate::group::{Group, TARGET};

#[tokio::test]
async fn the_daemon_leaves_the_node_as_it_should_be() -> Result<()> {
    side_by_side!(
        the_dry_run_flag_changes_nothing,
        the_dry_run_setting_changes_nothing,
        a_dry_run_does_not_disturb_the_real_daemon,
        a_second_daemon_refuses_to_run,
        a_drain_that_ended_across_a_restart_is_cleaned_up,
        a_recreated_node_gets_its_health_back,
        a_recreated_node_keeps_its_manual_cordon,
        a_recreated_node_keeps_its_relayed_notice,
        a_storm_of_xids_crowds_out_no_grave_event,
        a_changed_kubeconfig_is_followed,
        lifting_is_tried_until_it_succeeds,
        commands_by_hand_leave_a_notice_as_it_was_told,
        lifting_the_cordon_calls_off_a_drain_by_hand,
    )
}

/// Asks the daemon to stop, as systemd does, and waits until it has.
async fn stop(mut daemon: Child) -> Result<()> {
    let pid = daemon.id().context("it has ended")?;
    kill(Pid::from_raw(pid.try_into()?), Signal::SIGTERM)?;
    let status = wait_for("the daemon to stop", async || {
        daemon.try_wait()?.context("it runs")
    })
    .await?;
    ensure!(status.success(), "it ended with {status}");
    Ok(())
}

/// Takes a dry run through a launch, a fatal Xid and a scale-in.
async fn rehearse(node: &Beside, arguments: &[&str], settings: &str) -> Result<()> {
    let eager = "health.repair = true\nlifecycle = {launch_hooks = ['launch'], termination_hooks = ['leave']}";
    node.write(SETTINGS_FILE, &format!("{eager}\n{settings}"))?;
    let gateway = Gateway::start(node).await?;
    let group = Group::new(&node.aws, "Pending:Wait", 60);
    node.metadata.set(TARGET, "InService");
    node.patch_status(json!({"conditions": [{"type": "Ready", "status": "True"}]}))
        .await?;
    let (job, trainer) = (job(node).await?, trainer(node).await?);
    let _daemon = node.start(arguments)?;
    node.wait_log("step=\"watching\"").await?;
    linger().await;

    node.xid(0, 79)?;
    node.wait_log("step=\"xid\"").await?;
    linger().await;
    // An empty node is what a repair and a hook wait for.
    for pod in [&job, &trainer] {
        ensure_running(node, pod).await?;
        node.set_phase(pod, "Succeeded").await?;
    }
    linger().await;
    group.set("Terminating:Wait");
    node.metadata.set(TARGET, "Terminated");
    node.wait_log("action=\"drain\" dry_run=true").await?;
    linger().await;

    let mut writes = gateway.requests();
    writes.retain(Request::is_write);
    ensure!(writes.is_empty(), "{writes:?}");
    let actions = node.aws.actions();
    ensure!(
        actions.iter().all(|action| action.starts_with("Describe")),
        "{actions:?}"
    );
    ensure!(!node.log().contains(SIGNALLED) && !node.root.join(NOTICE_FILE).exists());
    Ok(())
}

async fn the_dry_run_flag_changes_nothing(node: &Beside) -> Result<()> {
    rehearse(node, &["watch", "--dry-run"], "").await?;
    for folder in ["run/gpu-node-agent", "var/lib/gpu-node-agent"] {
        let mut written = files(&node.root.join(folder));
        // Every probe takes this one, so that `health pause` can tell when the GPUs are free.
        written.retain(|file| !file.ends_with("nvml-sample.lock"));
        ensure!(written.is_empty(), "it wrote {written:?}");
    }
    Ok(())
}

async fn the_dry_run_setting_changes_nothing(node: &Beside) -> Result<()> {
    rehearse(node, &["watch"], "drain.dry_run = true").await
}

async fn a_dry_run_does_not_disturb_the_real_daemon(node: &Beside) -> Result<()> {
    let holder = holder(node).await?;
    let _daemon = watching(node).await?;
    let dry_runs = || node.log().matches("step=\"watching\" dry_run=true").count();
    let early = node.start(&["watch", "--dry-run"])?;
    wait_until("the dry run to start", || dry_runs() == 1).await?;
    node.metadata.spot_notice(LONG_NOTICE);
    node.wait_log("action=\"drain\" dry_run=true").await?;
    wait_told(node, &holder, Some("spot_interruption")).await?;
    let before = node
        .wait_status("the drain", |status| status["drain"]["remaining"] == 1)
        .await?;
    stop(early).await?;

    let late = node.start(&["watch", "--dry-run"])?;
    wait_until("the next dry run to start", || dry_runs() == 2).await?;
    linger().await;
    stop(late).await?;

    ensure!(node.report("status").await?["drain"] == before["drain"]);
    ensure!(node.read(NOTICE_FILE)?.contains(&holder) && node.is_cordoned().await?);
    ensure!(node.events("SpotInterruption").await?.len() == 1);
    node.set_phase(&holder, "Succeeded").await?;
    wait_drained(node).await
}

async fn a_second_daemon_refuses_to_run(node: &Beside) -> Result<()> {
    let mut first = watching(node).await?;
    let mut second = node.start(&["watch"])?;
    let status = wait_for("the second to end", async || {
        second.try_wait()?.context("it runs")
    })
    .await?;
    ensure!(status.code() == Some(1), "it ended with {status}");
    ensure!(
        node.log().to_lowercase().contains("another"),
        "it does not say why"
    );
    ensure!(first.try_wait()?.is_none(), "the first has ended");

    // A daemon that is killed leaves nothing in the next one's way.
    first.kill().await?;
    let _third = node.start(&["watch"])?;
    node.metadata.spot_notice(LONG_NOTICE);
    wait_drained(node).await
}

async fn a_drain_that_ended_across_a_restart_is_cleaned_up(node: &Beside) -> Result<()> {
    node.write(SETTINGS_FILE, "notices.rebalance = 'drain'")?;
    let trainer = trainer(node).await?;
    let daemon = watching(node).await?;
    recommend_rebalance(node);
    let signals = || node.log().matches(SIGNALLED).count();
    wait_until("the signal", || signals() == 1).await?;
    wait_told(node, &trainer, Some("rebalance")).await?;
    wait_until("the drain's files", || {
        [NOTICE_FILE, "run/gpu-node-agent/signals.json"]
            .iter()
            .all(|file| node.root.join(file).exists())
    })
    .await?;
    stop(daemon).await?;

    node.write(SETTINGS_FILE, "")?;
    let _daemon = node.start(&["watch"])?;
    node.wait_cordoned(false).await?;
    let pod = wait_told(node, &trainer, None).await?;
    ensure!(pod["metadata"]["annotations"][DEADLINE].is_null());
    wait_until("the notice file to go", || {
        !node.root.join(NOTICE_FILE).exists()
    })
    .await?;

    // Its time is later than the first drain's, which a pod that was still warned would not hear.
    node.metadata.spot_notice(LONG_NOTICE);
    wait_until("the next drain's signal", || signals() == 2).await
}

async fn a_recreated_node_gets_its_health_back(node: &Beside) -> Result<()> {
    let _daemon = watching(node).await?;
    node.xid(0, 79)?;
    let all_is_shown = async || {
        node.wait_cordoned(true).await?;
        node.wait_condition("NoNotice", "").await?;
        node.wait_verdict(OWN, "False", "NvidiaXID79Error").await?;
        node.wait_verdict(FOR_REPAIR, "False", "NvidiaXID79Error")
            .await?;
        node.wait_object("our labels and the cordon's cause", |node| {
            let (labels, annotations) = (
                &node["metadata"]["labels"],
                &node["metadata"]["annotations"],
            );
            labels["nvidia.com/gpu.present"] == "true"
                && labels["gpu-node-agent/gpu-model"] == "T4"
                && labels[EXCLUDED].is_string()
                && annotations["gpu-node-agent/cordoned-for"] == "health"
        })
        .await
    };
    all_is_shown().await?;
    linger().await;
    node.register_again().await?;
    all_is_shown().await
}

async fn a_recreated_node_keeps_its_manual_cordon(node: &Beside) -> Result<()> {
    let _daemon = watching(node).await?;
    node.run(&["drain"]).await?.stdout_if_ok()?;
    node.wait_status("the drain", |status| status["manual_drain"].is_object())
        .await?;
    linger().await;
    node.register_again().await?;
    node.wait_cordoned(true).await?;

    node.run(&["uncordon"]).await?.stdout_if_ok()?;
    linger().await;
    ensure!(!node.is_cordoned().await?, "the cordon came back");
    Ok(())
}

async fn a_recreated_node_keeps_its_relayed_notice(node: &Beside) -> Result<()> {
    let holder = holder(node).await?;
    let _daemon = watching(node).await?;
    relay_notice(node).await?;
    wait_told(node, &holder, Some("capacity_reservation_interruption")).await?;
    node.register_again().await?;
    node.wait_cordoned(true).await?;

    linger().await;
    node.wait_condition("CapacityReservationInterruption", "draining")
        .await?;
    ensure!(node.is_cordoned().await? && node.events("NoticeWithdrawn").await?.is_empty());
    Ok(())
}

async fn a_storm_of_xids_crowds_out_no_grave_event(node: &Beside) -> Result<()> {
    Machine::t4(8).write(&node.root)?;
    let job = job(node).await?;
    let _daemon = watching(node).await?;
    node.wait_verdict(OWN, "True", "ChecksPassed").await?;
    for code in [8, 13, 31, 32, 43, 45, 68, 69, 94] {
        (0..8).try_for_each(|gpu| node.xid(gpu, code))?;
    }
    node.xid(7, 79)?;
    node.wait_event("NvidiaXID79Error", "").await?;
    node.wait_event("NodeCondemned", "").await?;
    node.wait_stopping(&job).await.map(drop)
}

async fn a_changed_kubeconfig_is_followed(node: &Beside) -> Result<()> {
    let old = Gateway::start(node).await?;
    let job = job(node).await?;
    let _daemon = watching(node).await?;
    let new = Gateway::start(node).await?;
    wait_until("a request to the new server", || !new.requests().is_empty()).await?;

    node.metadata.spot_notice(LONG_NOTICE);
    node.finish(&job).await?;
    wait_drained(node).await?;
    let evicted_through = |gateway: &Gateway| gateway.requests().iter().any(Request::is_eviction);
    ensure!(evicted_through(&new) && !evicted_through(&old));
    Ok(())
}

async fn lifting_is_tried_until_it_succeeds(node: &Beside) -> Result<()> {
    let gateway = Gateway::start(node).await?;
    let holder = holder(node).await?;
    let _daemon = watching(node).await?;
    let start = soon();
    list_maintenance(node, start, "active");
    wait_told(node, &holder, Some("scheduled_maintenance")).await?;
    node.wait_cordoned(true).await?;

    gateway.treat(Treatment::Refuse(500), Request::is_write);
    list_maintenance(node, start, "canceled");
    for name in [format!("/nodes/{}", node.name), format!("/pods/{holder}")] {
        let is_refused = || gateway.treated().iter().any(|it| it.path.contains(&name));
        wait_until(&format!("a write to {name}"), is_refused).await?;
    }
    linger().await;
    gateway.pass_all();

    node.wait_condition("NoNotice", "").await?;
    node.wait_object("no cordon of ours", |node| {
        let metadata = &node["metadata"];
        node["spec"]["unschedulable"] != true
            && metadata["labels"][EXCLUDED].is_null()
            && metadata["annotations"]["gpu-node-agent/cordoned-for"].is_null()
    })
    .await?;
    let pod = wait_told(node, &holder, None).await?;
    ensure!(pod["metadata"]["annotations"][DEADLINE].is_null());
    Ok(())
}

async fn commands_by_hand_leave_a_notice_as_it_was_told(node: &Beside) -> Result<()> {
    let holder = holder(node).await?;
    let _daemon = watching(node).await?;
    node.metadata.spot_notice(LONG_NOTICE);
    let told = wait_told(node, &holder, Some("spot_interruption")).await?;
    linger().await;
    let file = node.read(NOTICE_FILE)?;

    for command in [&["drain", "--timeout", "3"][..], &["uncordon"]] {
        ensure!(node.run(command).await?.code == Some(1), "{command:?}");
        let pod = node.bench.pods().get(&holder).await?;
        ensure!(
            json!(pod.metadata.annotations) == told["metadata"]["annotations"],
            "{command:?}"
        );
        ensure!(
            node.read(NOTICE_FILE)? == file && node.is_cordoned().await?,
            "{command:?}"
        );
    }
    Ok(())
}

async fn lifting_the_cordon_calls_off_a_drain_by_hand(node: &Beside) -> Result<()> {
    let holder = holder(node).await?;
    let _daemon = watching(node).await?;
    node.run(&["drain", "--timeout", "1"]).await?;
    ensure!(node.report("status").await?["phase"] == "cordoned");

    let mut drain = node.start(&["drain"])?;
    node.wait_status("the drain", |status| status["phase"] == "draining")
        .await?;
    node.patch(json!({"spec": {"unschedulable": null}})).await?;
    let status = wait_for("the drain to end", async || {
        drain.try_wait()?.context("it runs")
    })
    .await?;
    ensure!(status.code() == Some(1), "it ended with {status}");
    wait_told(node, &holder, None).await?;
    node.wait_object("traffic again", |node| {
        node["metadata"]["labels"][EXCLUDED].is_null()
    })
    .await?;
    ensure!(node.report("status").await?["phase"] == "running");
    ensure_running(node, &holder).await
}
