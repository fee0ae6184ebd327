//! How much time a scale-in grants, and when its hook is completed.

use std::time::Duration;

use anyhow::{Result, ensure};
use bench::Beside;
use jiff::Timestamp;
use serde_json::json;
use stand_ins::{ALWAYS, Fault};
use tokio::time::sleep;

use super::*;
use crate::group::{COMPLETE, Group, HEARTBEAT, TARGET, calls, wait_calls};

const COMPLETED: [&str; 1] = ["leave CONTINUE Terminating:Wait"];

#[tokio::test]
async fn a_scale_in_promises_only_the_time_that_it_has() -> Result<()> {
    side_by_side!(
        throttled_heartbeats_end_no_hold,
        with_no_hook_at_all_holds_and_budgets_give_way_at_once,
        a_denied_lookup_ends_holds_and_leaves_budgets_their_time,
        under_anothers_hook_pods_hold_within_its_timeout,
        the_hook_waits_for_volumes_in_use,
        the_hook_waits_for_volumes_only_until_the_deadline,
    )
}

async fn throttled_heartbeats_end_no_hold(node: &Beside) -> Result<()> {
    node.write(SETTINGS_FILE, OUR_HOOK)?;
    Group::new(&node.aws, "Terminating:Wait", 30);
    let holder = holder(node).await?;
    let mut daemon = watching(node).await?;
    node.metadata.set(TARGET, "Terminated");
    wait_calls(&node.aws, HEARTBEAT, 1).await?;
    // From here on, only its heartbeats have kept the hook alive.
    sleep(Duration::from_secs(32)).await;
    daemon.kill().await?;

    node.aws
        .fail(HEARTBEAT, ALWAYS, Fault::Error(400, "Throttling"));
    let before = calls(&node.aws, HEARTBEAT);
    let _daemon = node.start(&["watch"])?;
    wait_calls(&node.aws, HEARTBEAT, before + 1).await?;
    linger().await;
    node.aws.clear_faults();
    ensure_running(node, &holder).await?;

    wait_calls(&node.aws, HEARTBEAT, calls(&node.aws, HEARTBEAT) + 1).await?;
    linger().await;
    ensure!(calls(&node.aws, COMPLETE) == 0, "the hook was completed");
    ensure_running(node, &holder).await
}

async fn with_no_hook_at_all_holds_and_budgets_give_way_at_once(node: &Beside) -> Result<()> {
    Group::with_hooks(&node.aws, "Terminating", &[], 0);
    let (holder, guarded) = (holder(node).await?, guarded(node).await?);
    let _daemon = watching(node).await?;
    node.metadata.set(TARGET, "Terminated");
    node.wait_stopping(&holder).await?;
    node.wait_stopping(&guarded).await.map(drop)
}

async fn a_denied_lookup_ends_holds_and_leaves_budgets_their_time(node: &Beside) -> Result<()> {
    node.aws
        .fail("*", ALWAYS, Fault::Error(403, "AccessDenied"));
    let (holder, guarded) = (holder(node).await?, guarded(node).await?);
    let _daemon = watching(node).await?;
    let noticed = Timestamp::now();
    node.metadata.set(TARGET, "Terminated");
    node.wait_stopping(&holder).await?;

    node.wait_pod(&guarded, "to be given drain.max_seconds", |pod| {
        time(&pod["metadata"]["annotations"][DEADLINE])
            .is_ok_and(|told| told > noticed + seconds(800))
    })
    .await?;
    linger().await;
    ensure_running(node, &guarded).await
}

async fn under_anothers_hook_pods_hold_within_its_timeout(node: &Beside) -> Result<()> {
    Group::with_hooks(&node.aws, "Terminating:Wait", &["theirs"], 400);
    let (holder, guarded) = (holder(node).await?, guarded(node).await?);
    let _daemon = watching(node).await?;
    let noticed = Timestamp::now();
    node.metadata.set(TARGET, "Terminated");
    let granted = noticed + seconds(300)..noticed + seconds(400);
    node.wait_pod(&holder, "to be given the hook's time", |pod| {
        time(&pod["metadata"]["annotations"][DEADLINE]).is_ok_and(|told| granted.contains(&told))
    })
    .await?;

    linger().await;
    ensure_running(node, &holder).await?;
    ensure_running(node, &guarded).await?;
    for call in node.aws.calls() {
        let names_hooks = call
            .params
            .keys()
            .any(|key| key.starts_with("LifecycleHookName"));
        ensure!(!names_hooks, "{call:?}");
    }
    Ok(())
}

/// Scales in a node whose one pod ends, while its volume stays in use.
async fn leave_with_a_volume(node: &Beside) -> Result<()> {
    let volume = "kubernetes.io/csi/ebs.csi.aws.com^vol-0123456789abcdef0";
    node.patch_status(json!({"volumesInUse": [volume]})).await?;
    let job = job(node).await?;
    node.metadata.set(TARGET, "Terminated");
    node.finish(&job).await?;
    linger().await;
    ensure!(calls(&node.aws, COMPLETE) == 0, "the hook did not wait");
    Ok(())
}

async fn the_hook_waits_for_volumes_in_use(node: &Beside) -> Result<()> {
    node.write(SETTINGS_FILE, OUR_HOOK)?;
    let group = Group::new(&node.aws, "Terminating:Wait", 300);
    let _daemon = watching(node).await?;
    leave_with_a_volume(node).await?;
    node.patch_status(json!({"volumesInUse": null})).await?;
    group.wait_completed(&COMPLETED).await
}

async fn the_hook_waits_for_volumes_only_until_the_deadline(node: &Beside) -> Result<()> {
    node.write(
        SETTINGS_FILE,
        &format!("{OUR_HOOK}[drain]\nmax_seconds = 35"),
    )?;
    let group = Group::new(&node.aws, "Terminating:Wait", 300);
    let _daemon = watching(node).await?;
    leave_with_a_volume(node).await?;
    group.wait_completed(&COMPLETED).await
}
