//! Settings that change, or break, under a running daemon.

use std::io::Read;

use anyhow::{Context, Result, ensure};
use bench::{Bench, Beside, Gateway, Treatment, wait_for};
use serde_json::Value;

use super::*;
use crate::group::{COMPLETE, Group, TARGET, calls};

const REJECTED: &str = "SettingsRejected";
const NOTIFY: &str = "health.action = 'notify'";
const BAD_VALUE: &str = "metrics.listen = '9092'";

#[tokio::test]
async fn an_operator_can_turn_the_daemon_down_live() -> Result<()> {
    side_by_side!(
        a_bad_file_at_a_restart_leaves_the_last_good_settings,
        a_bad_file_at_the_first_start_stops_no_drain,
        files_are_read_again_while_it_runs,
        a_misshapen_webhook_setting_is_never_shown,
        one_annotation_stands_a_condemned_node_down,
        notify_only_reports_a_fault,
        cordon_evicts_and_repairs_nothing,
        the_annotation_turns_nothing_up,
        a_bad_annotation_leaves_the_last_good_one,
        the_annotation_outlives_a_restart_and_its_node,
        relayed_notices_can_be_ignored,
        settings_says_where_each_value_came_from,
        status_shows_a_manual_drain_and_a_pause,
    )
}

/// Waits until `status` and a Warning both report a problem with these words.
async fn wait_rejected(node: &Beside, words: &str) -> Result<()> {
    node.wait_status("a problem", |status| {
        let problems = status["settings_problems"].as_array();
        problems
            .into_iter()
            .flatten()
            .filter_map(Value::as_str)
            .any(|it| it.contains(words))
    })
    .await?;
    let event = node.wait_event(REJECTED, words).await?;
    ensure!(event["type"] == "Warning", "{event}");
    Ok(())
}

async fn a_bad_file_at_a_restart_leaves_the_last_good_settings(node: &Beside) -> Result<()> {
    node.write(SETTINGS_FILE, "notices.rebalance = 'cordon'")?;
    let job = job(node).await?;
    let mut daemon = watching(node).await?;
    linger().await;
    daemon.kill().await?;

    node.write(SETTINGS_FILE, BAD_VALUE)?;
    let _daemon = node.start(&["watch"])?;
    wait_rejected(node, "config.toml").await?;
    recommend_rebalance(node);
    node.wait_cordoned(true).await?;
    node.metadata.spot_notice(LONG_NOTICE);
    node.wait_stopping(&job).await.map(drop)
}

async fn a_bad_file_at_the_first_start_stops_no_drain(node: &Beside) -> Result<()> {
    node.write("etc/gpu-node-agent/config.d/torn.toml", "[notices")?;
    let job = job(node).await?;
    node.metadata.spot_notice(LONG_NOTICE);
    let _daemon = node.start(&["watch"])?;
    node.wait_stopping(&job).await?;
    wait_rejected(node, "torn.toml").await
}

async fn files_are_read_again_while_it_runs(node: &Beside) -> Result<()> {
    let file = "etc/gpu-node-agent/config.d/rebalance.toml";
    let _daemon = watching(node).await?;
    recommend_rebalance(node);
    node.wait_condition("RebalanceRecommendation", "still in service")
        .await?;
    node.write(file, "notices.rebalance = 'cordon'")?;
    node.wait_cordoned(true).await?;

    node.write(file, "notices.rebalance = 'cordn'")?;
    wait_rejected(node, "rebalance.toml").await?;
    linger().await;
    ensure!(node.is_cordoned().await?, "the last good value was dropped");

    std::fs::remove_file(node.root.join(file))?;
    node.wait_cordoned(false).await?;
    node.wait_status("no problem", |status| {
        status["settings_problems"] == json!([])
    })
    .await
    .map(drop)
}

async fn a_misshapen_webhook_setting_is_never_shown(node: &Beside) -> Result<()> {
    let secret = "T0/B0/unspoken";
    let url = format!("{}/{secret}", node.aws.url());
    node.write(SETTINGS_FILE, &format!("webhook = '{url}'"))?;
    node.write(
        "etc/gpu-node-agent/config.d/list.toml",
        &format!("webhook.url = ['{url}']"),
    )?;
    node.write(
        "etc/gpu-node-agent/config.d/unquoted.toml",
        &format!("webhook.url = {url}"),
    )?;
    let _daemon = watching(node).await?;
    wait_rejected(node, "config.toml").await?;

    let bundle = node.root.with_extension("tar.gz");
    let doctor = ["doctor", "--bundle", bundle.to_str().context("not UTF-8")?];
    let mut shown = Vec::new();
    for command in [
        &doctor[..],
        &["status"],
        &["settings"],
        &["settings", "--output", "json"],
        &["check"],
    ] {
        let output = node.run(command).await?;
        shown.push(output.stdout + &output.stderr);
    }
    let mut archive = Vec::new();
    flate2::read::GzDecoder::new(std::fs::File::open(bundle)?).read_to_end(&mut archive)?;
    shown.push(String::from_utf8_lossy(&archive).into_owned());
    shown.extend([node.log(), json!(node.events(REJECTED).await?).to_string()]);
    let leak = shown
        .iter()
        .flat_map(|text| text.lines())
        .find(|line| line.contains(secret));
    ensure!(leak.is_none(), "{leak:?}");
    Ok(())
}

async fn ensure_not_condemned(node: &Beside) -> Result<()> {
    let condition = node.condition(FOR_REPAIR).await?;
    ensure!(condition["status"] != "False", "{condition}");
    Ok(())
}

async fn one_annotation_stands_a_condemned_node_down(node: &Beside) -> Result<()> {
    let holder = holder(node).await?;
    let _daemon = watching(node).await?;
    node.xid(0, 119)?;
    node.wait_verdict(FOR_REPAIR, "False", "NvidiaXID119Error")
        .await?;
    wait_told(node, &holder, Some("NvidiaXID119Error")).await?;
    node.wait_cordoned(true).await?;

    node.annotate(SETTINGS, Some(NOTIFY)).await?;
    node.wait_cordoned(false).await?;
    wait_for("the verdict to be withdrawn", async || {
        ensure_not_condemned(node).await
    })
    .await?;
    wait_told(node, &holder, None).await?;
    node.wait_verdict(OWN, "False", "NvidiaXID119Error").await?;

    let job = job(node).await?;
    node.metadata.spot_notice(LONG_NOTICE);
    node.wait_stopping(&job).await?;

    node.annotate(SETTINGS, None).await?;
    node.wait_verdict(FOR_REPAIR, "False", "NvidiaXID119Error")
        .await
}

/// Launches a node with a fatal Xid under this action, and sees nothing evicted, repaired or abandoned.
async fn spare(node: &Beside, action: &str) -> Result<tokio::process::Child> {
    let settings = format!(
        "health = {{action = '{action}', repair = true}}\nlifecycle.launch_hooks = ['launch']"
    );
    node.write(SETTINGS_FILE, &settings)?;
    Group::new(&node.aws, "Pending:Wait", 60);
    node.metadata.set(TARGET, "InService");
    let job = job(node).await?;
    node.xid(0, 79)?;
    let daemon = watching(node).await?;
    node.wait_verdict(OWN, "False", "NvidiaXID79Error").await?;
    linger().await;
    ensure_running(node, &job).await?;

    node.set_phase(&job, "Succeeded").await?;
    linger().await;
    ensure_not_condemned(node).await?;
    ensure!(
        calls(&node.aws, MARK_UNHEALTHY) + calls(&node.aws, COMPLETE) == 0,
        "{:?}",
        node.aws.actions()
    );
    Ok(daemon)
}

async fn notify_only_reports_a_fault(node: &Beside) -> Result<()> {
    let _daemon = spare(node, "notify").await?;
    node.wait_event("NodeUnhealthy", "").await?;
    node.wait_status("the fault", |status| {
        status["health"]["standing"] == "faulty"
    })
    .await?;
    ensure!(!node.is_cordoned().await? && node.events("Cordoned").await?.is_empty());
    Ok(())
}

async fn cordon_evicts_and_repairs_nothing(node: &Beside) -> Result<()> {
    let _daemon = spare(node, "cordon").await?;
    node.wait_cordoned(true).await
}

async fn the_annotation_turns_nothing_up(node: &Beside) -> Result<()> {
    node.write(SETTINGS_FILE, NOTIFY)?;
    let _daemon = watching(node).await?;
    node.annotate(
        SETTINGS,
        Some("health.action = 'drain'\nnotices.rebalance = 'drain'"),
    )
    .await?;
    wait_rejected(node, "").await?;
    node.xid(0, 79)?;
    recommend_rebalance(node);
    node.wait_verdict(OWN, "False", "NvidiaXID79Error").await?;
    node.wait_condition("RebalanceRecommendation", "still in service")
        .await?;
    linger().await;
    ensure!(!node.is_cordoned().await?, "the node is cordoned");
    Ok(())
}

/// Starts the daemon on a node with a fatal Xid, and stands it down with the annotation.
async fn stood_down(node: &Beside) -> Result<tokio::process::Child> {
    let daemon = watching(node).await?;
    node.xid(0, 79)?;
    node.wait_cordoned(true).await?;
    node.annotate(SETTINGS, Some(NOTIFY)).await?;
    node.wait_cordoned(false).await?;
    Ok(daemon)
}

async fn a_bad_annotation_leaves_the_last_good_one(node: &Beside) -> Result<()> {
    let _daemon = stood_down(node).await?;
    node.annotate(SETTINGS, Some("health.action = notify"))
        .await?;
    wait_rejected(node, "").await?;
    linger().await;
    ensure!(
        !node.is_cordoned().await?,
        "a typing error condemned the node again"
    );
    node.metadata.spot_notice(LONG_NOTICE);
    wait_drained(node).await
}

async fn the_annotation_outlives_a_restart_and_its_node(node: &Beside) -> Result<()> {
    let gateway = Gateway::start(node).await?;
    let mut daemon = stood_down(node).await?;
    let job = job(node).await?;
    linger().await;
    daemon.kill().await?;

    // It can write, but has only its own copy of the annotation to go by.
    gateway.treat(Treatment::Refuse(503), |request| !request.is_write());
    let _daemon = node.start(&["watch"])?;
    wait_until("a read to be refused", || !gateway.treated().is_empty()).await?;
    linger().await;
    ensure!(!node.is_cordoned().await?, "the restart cordoned the node");
    gateway.pass_all();

    node.register_again().await?;
    node.wait_object("the annotation", |node| {
        node["metadata"]["annotations"][SETTINGS] == NOTIFY
    })
    .await?;
    node.wait_verdict(OWN, "False", "NvidiaXID79Error").await?;
    linger().await;
    ensure!(!node.is_cordoned().await?, "the new Node is cordoned");
    ensure_running(node, &job).await
}

async fn relayed_notices_can_be_ignored(node: &Beside) -> Result<()> {
    node.write(SETTINGS_FILE, "notices.relayed = false")?;
    let job = job(node).await?;
    let _daemon = watching(node).await?;
    relay_notice(node).await?;
    linger().await;
    ensure!(!node.is_cordoned().await?, "the node is cordoned");
    ensure_running(node, &job).await?;

    node.write(SETTINGS_FILE, "")?;
    node.wait_stopping(&job).await.map(drop)
}

async fn settings_says_where_each_value_came_from(node: &Beside) -> Result<()> {
    node.write(
        SETTINGS_FILE,
        "drain = {max_seconds = 700, delay_seconds = 1}",
    )?;
    node.write(
        "etc/gpu-node-agent/config.d/late.toml",
        "drain.delay_seconds = 2",
    )?;
    node.metadata.set_user_data(
        "MIME-Version: 1.0\nContent-Type: multipart/mixed; boundary=\"cut\"\n\n\
         --cut\nContent-Type: application/gpu-node-agent+toml\n\ndrain.margin_seconds = 7\n--cut--\n",
    );
    node.run(&["bootstrap", Bench::CLUSTER])
        .await?
        .stdout_if_ok()?;
    node.annotate(SETTINGS, Some(NOTIFY)).await?;
    let _daemon = watching(node).await?;

    wait_for("each value and its source", async || {
        let report = node.report("settings").await?;
        let settings = report["settings"].as_array().context("no settings")?;
        for (key, value, source) in [
            ("notices.spot", json!("drain"), "default"),
            ("drain.max_seconds", json!(700), SETTINGS_FILE),
            ("drain.delay_seconds", json!(2), "config.d/late.toml"),
            ("drain.margin_seconds", json!(7), "user data"),
            ("health.action", json!("notify"), "Node annotation"),
        ] {
            let found = settings.iter().find(|it| it["key"] == key).context(key)?;
            let from_there = found["source"]
                .as_str()
                .is_some_and(|it| it.ends_with(source));
            ensure!(found["value"] == value && from_there, "{found}");
        }
        ensure!(report["problems"] == json!([]), "{}", report["problems"]);
        Ok(())
    })
    .await?;

    node.write(SETTINGS_FILE, BAD_VALUE)?;
    let problems = node.report("settings").await?["problems"].to_string();
    ensure!(problems.contains("config.toml"), "{problems}");
    Ok(())
}

async fn status_shows_a_manual_drain_and_a_pause(node: &Beside) -> Result<()> {
    let _daemon = watching(node).await?;
    let shows_neither = |status: &Value| {
        ["manual_drain", "health_paused_until"]
            .iter()
            .all(|key| status.get(key) == Some(&Value::Null))
    };
    node.wait_status("neither", shows_neither).await?;

    let before = Timestamp::now() - seconds(2);
    node.run(&["drain"]).await?.stdout_if_ok()?;
    node.run(&["health", "pause", "--seconds", "600"])
        .await?
        .stdout_if_ok()?;
    let after = Timestamp::now() + seconds(2);
    let is_then = |time: Timestamp| before < time && time < after;
    node.wait_status("both", |status| {
        time(&status["manual_drain"]["started"]).is_ok_and(is_then)
            && time(&status["health_paused_until"]).is_ok_and(|until| is_then(until - seconds(600)))
    })
    .await?;

    node.run(&["uncordon"]).await?.stdout_if_ok()?;
    node.run(&["health", "resume"]).await?.stdout_if_ok()?;
    node.wait_status("neither again", shows_neither)
        .await
        .map(drop)
}
