//! What a pod, its owner, and whoever annotates a Node can put before the daemon.

use bench::shell_pod;
use k8s_openapi::api::core::v1::Pod;
use reqwest::Method;

use super::*;
use crate::interruptions::protect;

const ORDER: &str = "gpu-node-agent/gang-order";
const REQUEST: &str = "gpu-node-agent/request";
const TICKET: &str = "gpu-node-agent/health-drain";

pub async fn what_a_program_gets_into_the_kernel_log_is_no_fault(bench: &Bench) -> Result<()> {
    let (node, _daemon) = watched(bench, "log", "").await?;
    node.ordinary_pod("log-job", json!({})).await?;
    // The kernel starts its report of a crash with the program's name, and names its file later.
    let crash = |name: &str, file: &str| {
        let place = "ip 0000000000401106 sp 00007ffc5a3c1e40";
        format!("{name}[7]: segfault at 0 {place} error 6 in {file}[401000+1000]")
    };
    let records = [
        // Whatever a program writes to the device gets a priority of 8 or more.
        (12, "NVRM: Xid (PCI:0000:10:00): 79, written".to_owned()),
        (6, crash("NVRM: GPU ", "fallen off the bus")),
        (6, crash("NVRM: GPU 0:0:0", "fallen off the bus")),
        (6, crash("NVRM: Xid (0:0:", "0): 79, ")),
        (6, crash("efa ", ": Admin queue is closed")),
    ];
    let lines = (1..).zip(records);
    let lines = lines.map(|(number, (priority, text))| format!("{priority},{number},0,-;{text}\n"));
    node.write("dev/kmsg", &String::from_iter(lines))?;
    for code in [13, 31, 32, 43, 45, 68, 69, 94] {
        node.xid(0, code)?;
    }
    node.wait_event("NvidiaXID94Warning", "").await?;
    ensure_undisturbed(&node, "log-job").await?;

    node.xid(0, 79)?;
    node.wait_stopping("log-job").await.map(drop)
}

pub async fn the_metrics_port_serves_two_pages_and_takes_no_orders(bench: &Bench) -> Result<()> {
    let address = bench.listener()?.local_addr()?;
    let (node, _daemon) = watched(bench, "port", &format!("metrics.listen = '{address}'")).await?;
    node.ordinary_pod("port-job", json!({})).await?;
    let ask = async |method, path: &str| {
        let request = reqwest::Client::new().request(method, format!("http://{address}{path}"));
        anyhow::Ok(request.send().await?.status().as_u16())
    };
    for path in ["/metrics", "/healthz"] {
        wait_for(path, async || {
            ensure!(ask(Method::GET, path).await? == 200);
            Ok(())
        })
        .await?;
    }
    for (method, path) in [
        (Method::POST, "/metrics"),
        (Method::PUT, "/healthz"),
        (Method::POST, "/drain"),
        (Method::GET, "/drain"),
        (Method::GET, "/var/lib/kubelet/kubeconfig"),
    ] {
        let status = ask(method.clone(), path).await?;
        ensure!(status == 404, "{method} {path}: {status}");
    }
    ensure_undisturbed(&node, "port-job").await
}

/// Writes an order on the pod `on`, which says that it is for the pod `to`.
async fn write_order(node: &Beside, on: &str, to: &str, deadline: &str) -> Result<()> {
    let uid = &node.pod_object(to).await?["metadata"]["uid"];
    let order = json!({
        "format": 1, "pod": uid, "source": to, "source_uid": uid, "node": node.name,
        "reason": "spot_interruption", "deadline": deadline, "since": in_seconds(0), "stop": false,
    });
    let (pods, patch) = (
        node.bench.pods(),
        annotations(json!({ORDER: order.to_string()})),
    );
    pods.patch(on, &Default::default(), &patch).await?;
    Ok(())
}

pub async fn an_order_that_a_pod_writes_stops_only_itself(bench: &Bench) -> Result<()> {
    let (node, _daemon) = watched(bench, "order", "").await?;
    for name in ["order-own", "order-other", "order-neighbour"] {
        node.ordinary_pod(name, json!({})).await?;
    }
    write_order(&node, "order-other", "order-neighbour", &in_seconds(0)).await?;
    write_order(&node, "order-own", "order-own", &in_seconds(0)).await?;
    node.wait_stopping("order-own").await?;
    ensure_undisturbed(&node, "order-neighbour").await
}

pub async fn nothing_on_a_pod_stretches_a_deadline(bench: &Bench) -> Result<()> {
    let (node, _daemon) = watched(bench, "deadline", "").await?;
    let asks =
        json!({"gpu-node-agent/on-notice": "hold", "gpu-node-agent/deadline": in_seconds(86_400)});
    let pod = json!({
        "metadata": {"annotations": asks, "finalizers": ["example.com/keep"]},
        "spec": {"terminationGracePeriodSeconds": 86_400},
    });
    node.ordinary_pod("stayer", pod).await?;
    protect(bench, "stayer").await?;
    write_order(&node, "stayer", "stayer", &in_seconds(86_400)).await?;

    let notice = Duration::from_secs(20);
    node.metadata.spot_notice(notice);
    let deadline = Timestamp::now() + notice;
    let end = node.wait_stopping("stayer").await?["metadata"]["deletionTimestamp"].take();
    let end: Timestamp = serde_json::from_value(end)?;
    ensure!(end <= deadline, "it has until {end}, past {deadline}");
    Ok(())
}

pub async fn a_newcomer_stops_a_gang_only_within_its_namespace_and_budgets(
    bench: &Bench,
) -> Result<()> {
    let (node, _daemon) = watched(bench, "gang", "").await?;
    let member = json!({"metadata": {"labels": {GANG: "run"}}});
    node.ordinary_pod("gang-peer", member.clone()).await?;
    node.ordinary_pod("gang-guarded", member).await?;
    node.ordinary_pod("gang-neighbour", json!({})).await?;
    protect(bench, "gang-guarded").await?;
    let mut pod = shell_pod("newcomer", "");
    pod["metadata"]["labels"][GANG] = json!("run");
    pod["spec"]["schedulerName"] = json!("none");
    let mut abroad = pod.clone();
    abroad["metadata"]["namespace"] = json!("kube-public");
    bench.apply(&abroad.to_string()).await?;

    pod["metadata"]["annotations"] =
        json!({"gpu-node-agent/reason": "manual", "gpu-node-agent/deadline": in_seconds(10)});
    bench.create_pod(pod).await?;
    node.wait_stopping("gang-peer").await?;
    bench
        .wait_pod_event("gang-guarded", "EvictionBlocked")
        .await?;
    ensure_undisturbed(&node, "gang-neighbour").await?;
    ensure!(!node.is_stopping("gang-guarded").await?);
    let abroad = Api::<Pod>::namespaced(bench.client(), "kube-public");
    let abroad = abroad.get("newcomer").await?.metadata;
    ensure!(abroad.annotations.is_none(), "{abroad:?}");
    Ok(())
}

fn notices(entries: Value) -> String {
    json!({"format": 1, "notices": entries}).to_string()
}

/// The annotations of a node that is about to stop, and that the brake has let go for a fault.
fn marching_orders() -> Value {
    let now = Timestamp::now();
    let notice =
        json!({"kind": "state_change", "detail": "stopping", "deadline": now, "issued": now});
    let ticket = json!({"asked": now, "reason": "NvidiaXID79Error", "state": "allowed", "boot": BOOT, "let_go_at": now});
    json!({
        NOTICES: notices(json!([notice])),
        TICKET: ticket.to_string(),
        "gpu-node-agent/health": json!({"standing": "evacuating", "drain": "drained"}).to_string(),
        "gpu-node-agent/cordoned-for": "health,manual",
    })
}

pub async fn a_written_notice_passes_a_budget_but_brings_no_repair(bench: &Bench) -> Result<()> {
    let (node, _daemon) = watched(bench, "written", "health.repair = true").await?;
    node.ordinary_pod("written-job", json!({})).await?;
    protect(bench, "written-job").await?;
    node.patch(json!({"metadata": {"annotations": marching_orders()}}))
        .await?;
    node.finish("written-job").await?;
    node.wait_event("Drained", "").await?;

    // A notice that stands would put off a repair.
    let mut rest = marching_orders();
    rest[NOTICES].take();
    node.patch(json!({"metadata": {"annotations": rest}}))
        .await?;
    node.wait_condition("NoNotice", "").await?;
    tokio::time::sleep(Duration::from_secs(4)).await;
    let for_repair = node.condition("AcceleratedHardwareReady").await?;
    ensure!(for_repair["status"] == "True", "{for_repair}");
    let (log, calls) = (node.log(), node.aws.actions());
    ensure!(
        !log.contains("step=\"repair\"") && !calls.iter().any(|it| it == "SetInstanceHealth"),
        "{calls:?}\n{log}"
    );
    Ok(())
}

pub async fn with_relaying_off_no_annotation_stops_a_pod(bench: &Bench) -> Result<()> {
    let (node, _daemon) = watched(bench, "deaf", "notices.relayed = false").await?;
    node.ordinary_pod("deaf-job", json!({})).await?;
    let rehearsal = json!({"id": 1, "action": "rehearse", "step": "running", "at": Timestamp::now(), "boot": BOOT});
    let mut written = marching_orders();
    written[REQUEST] = json!(rehearsal.to_string());
    written[SETTINGS] = json!("notices.relayed = true");
    node.patch(json!({"metadata": {"annotations": written}}))
        .await?;
    node.wait_object("a refusal", |it| {
        let request = it["metadata"]["annotations"][REQUEST].as_str();
        request.is_some_and(|text| text.contains("refused"))
    })
    .await?;
    ensure_undisturbed(&node, "deaf-job").await
}

pub async fn no_relayed_notice_puts_off_the_metadata_services(bench: &Bench) -> Result<()> {
    let (node, _daemon) = watched(bench, "late", "").await?;
    node.pod("late-job", json!({"gpu-node-agent/on-notice": "hold"}))
        .await?;
    node.metadata.spot_notice(Duration::from_secs(3600));
    let stop = |pod: &Value| pod["metadata"]["annotations"]["gpu-node-agent/deadline"].clone();
    let told = node
        .wait_pod("late-job", "to be told", |pod| stop(pod).is_string())
        .await?;
    for withdrawn in [false, true] {
        let notice = json!({
            "kind": "spot_interruption", "detail": "terminate", "deadline": in_seconds(86_400),
            "issued": Timestamp::now(), "withdrawn": withdrawn,
        });
        node.annotate(NOTICES, Some(&notices(json!([notice]))))
            .await?;
        tokio::time::sleep(Duration::from_secs(3)).await;
        let now = stop(&node.pod_object("late-job").await?);
        ensure!(now == stop(&told), "{} became {now}", stop(&told));
        ensure!(node.is_cordoned().await?, "the cordon was lifted");
    }
    Ok(())
}

pub async fn validate_runs_nothing_from_user_data(bench: &Bench) -> Result<()> {
    let (file, trace) = (bench.folder().join("data"), bench.folder().join("trace"));
    let (touch, join) = (
        format!("touch {}", trace.display()),
        bench.bootstrap_command(""),
    );
    for user_data in [
        format!("#!/bin/bash\n{touch}\nA=$({touch})\n: >{trace:?}\n{join}\n"),
        format!(
            "#cloud-config\nbootcmd:\n- {touch}\nruncmd:\n- {join}\nwrite_files:\n- path: {trace:?}\n  content: text\n"
        ),
    ] {
        std::fs::write(&file, &user_data)?;
        let mut validate = tokio::process::Command::new(agent_binary()?);
        run(validate.arg("validate").arg(&file), b"")
            .await?
            .stdout_if_ok()?;
        ensure!(!trace.exists(), "it ran {user_data}");
    }
    Ok(())
}
