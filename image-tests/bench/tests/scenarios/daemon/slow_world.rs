//! Answers that come, but late.

use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use anyhow::{Result, ensure};
use bench::{Bench, Beside, Gateway, Request, Treatment, wait_for};
use serde_json::{Value, json};
use stand_ins::{ALWAYS, Fault};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;

use super::*;

#[tokio::test]
async fn slow_answers_only_slow_a_drain() -> Result<()> {
    side_by_side!(
        a_slow_metadata_service_still_delivers_a_notice,
        slow_pod_lists_hide_no_late_pod,
        a_list_of_several_slow_pages_is_read_to_its_end,
        a_slow_credential_plugin_is_left_to_finish,
        evictions_outwait_a_dead_admission_webhook,
        idle_connections_do_not_stand_before_healthz,
    )
}

async fn a_slow_metadata_service_still_delivers_a_notice(node: &Beside) -> Result<()> {
    let job = job(node).await?;
    let _daemon = watching(node).await?;
    node.metadata
        .fail("*", ALWAYS, Fault::Delay(Duration::from_millis(2500)));
    node.metadata.expire_tokens();
    node.metadata.spot_notice(LONG_NOTICE);
    node.wait_stopping(&job).await.map(drop)
}

async fn slow_pod_lists_hide_no_late_pod(node: &Beside) -> Result<()> {
    let gateway = Gateway::start(node).await?;
    let early = job(node).await?;
    let _daemon = watching(node).await?;
    wait_until("the pods to be watched", || {
        let requests = gateway.requests();
        requests
            .iter()
            .any(|it| it.is_watch && it.path.ends_with("/pods"))
    })
    .await?;
    gateway.treat(
        Treatment::Delay(Duration::from_secs(17)),
        Request::is_pod_list,
    );
    node.metadata.spot_notice(LONG_NOTICE);
    node.wait_stopping(&early).await?;
    let late = pod(node, "late", json!({})).await?;
    node.finish(&early).await?;
    node.finish(&late).await?;
    wait_drained(node).await
}

async fn a_list_of_several_slow_pages_is_read_to_its_end(node: &Beside) -> Result<()> {
    let gateway = Gateway::start(node).await?;
    gateway.treat(
        Treatment::Delay(Duration::from_secs(6)),
        Request::is_pod_list,
    );
    let mut pods = Vec::new();
    for number in 0..110 {
        pods.push(pod(node, &number.to_string(), json!({})).await?);
    }
    node.metadata.spot_notice(LONG_NOTICE);
    let _daemon = node.start(&["watch"])?;
    for pod in &pods {
        node.finish(pod).await?;
    }
    ensure!(!gateway.treated().is_empty(), "no list was slow");
    wait_drained(node).await
}

async fn a_slow_credential_plugin_is_left_to_finish(node: &Beside) -> Result<()> {
    let token = [
        "token",
        "--cluster-name",
        Bench::CLUSTER,
        "--region",
        &node.instance.region,
    ];
    let mut credential: Value = serde_json::from_str(&node.run(&token).await?.stdout_if_ok()?)?;
    credential["status"]["expirationTimestamp"] = json!("EXPIRY");
    node.write("plugin/credential", &credential.to_string())?;
    // Clients renew a token a minute before it expires, so the quick ones serve for five seconds.
    let script = r#"#!/bin/sh
cd "$(dirname "$0")"
life=65
if [ -e slow-runs ]; then echo run >>slow-runs; sleep 20; life=800; fi
sed "s/EXPIRY/$(date -u -d "$life seconds" +%FT%TZ)/" credential
"#;
    node.write("plugin/run", script)?;
    let plugin = node.root.join("plugin/run");
    std::fs::set_permissions(&plugin, PermissionsExt::from_mode(0o755))?;
    let user = json!({"exec": {"apiVersion": credential["apiVersion"], "command": plugin}});
    node.write("var/lib/kubelet/kubeconfig", &node.bench.kubeconfig(user))?;

    let job = job(node).await?;
    let _daemon = watching(node).await?;
    node.write("plugin/slow-runs", "")?;
    sleep(Duration::from_secs(6)).await;
    node.metadata.spot_notice(LONG_NOTICE);
    node.finish(&job).await?;
    wait_drained(node).await?;
    let runs = || {
        node.read("plugin/slow-runs")
            .map_or(0, |runs| runs.lines().count())
    };
    wait_until("the token to be renewed", || runs() > 0).await?;
    ensure!(runs() <= 2, "one renewal ran the plugin {} times", runs());
    Ok(())
}

async fn evictions_outwait_a_dead_admission_webhook(node: &Beside) -> Result<()> {
    let job = job(node).await?;
    // The kernel takes connections for it, and nothing answers them.
    let dead = node.bench.listener()?;
    dead.set_nonblocking(true)?;
    let webhook = json!({
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "ValidatingWebhookConfiguration",
        "metadata": {"name": node.name},
        "webhooks": [{
            "name": "dead.example.com",
            "clientConfig": {"url": format!("https://{}/", dead.local_addr()?)},
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods/eviction"]}],
            "matchConditions": [{"name": "one-pod", "expression": format!("request.name == '{job}'")}],
            "failurePolicy": "Ignore",
            "timeoutSeconds": 10,
            "sideEffects": "None",
            "admissionReviewVersions": ["v1"],
        }],
    });
    node.bench.apply(&webhook.to_string()).await?;
    let _daemon = watching(node).await?;
    linger().await;

    // A fault has no deadline, so only an eviction can stop the pod.
    node.xid(0, 79)?;
    node.wait_stopping(&job).await?;
    ensure!(dead.accept().is_ok(), "the webhook was never asked");
    Ok(())
}

async fn idle_connections_do_not_stand_before_healthz(node: &Beside) -> Result<()> {
    // Nothing else listens on this address, so the port stays free for the daemon.
    let address = TcpListener::bind("127.0.9.2:0").await?.local_addr()?;
    node.write(SETTINGS_FILE, &format!("metrics.listen = '{address}'"))?;
    let _daemon = watching(node).await?;
    let healthz = async || {
        let answer = reqwest::get(format!("http://{address}/healthz")).await?;
        Ok(answer.error_for_status().map(drop)?)
    };
    wait_for("/healthz", healthz).await?;

    let mut idle = Vec::new();
    for _ in 0..24 {
        idle.push(TcpStream::connect(address).await?);
    }
    healthz().await?;
    // A server that answers in turn would have had to time most of them out first.
    let is_open = |stream: &std::net::TcpStream| {
        stream
            .peek(&mut [0])
            .is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    };
    let idle = idle.into_iter().map(TcpStream::into_std);
    let open = idle.filter(|it| it.as_ref().is_ok_and(is_open)).count();
    ensure!(
        open > 12,
        "the answer came when only {open} of 24 were still open"
    );
    Ok(())
}
