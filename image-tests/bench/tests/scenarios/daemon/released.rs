//! Today's agent on the state files that an earlier release left, as after an upgrade in place.

use anyhow::{Context, Result, ensure};
use bench::{Beside, Gateway, Treatment, repository};
use jiff::{SignedDuration, Timestamp};
use nvml_stand_in::Machine;
use regex_lite::{Captures, Regex};
use serde_json::{Value, json};
use stand_ins::Reply;

use super::*;
use crate::group::{Group, TARGET, calls, wait_calls};

const STATE: &str = "var/lib/gpu-node-agent";
const RUNTIME: &str = "run/gpu-node-agent";
const MISSING_GPU: &str = "NvidiaDeviceCountMismatch";
/// Long enough ago that a time worked out afresh differs from the stored one.
const RECENTLY: SignedDuration = SignedDuration::from_mins(2);

#[tokio::test]
async fn every_released_state_file_is_honoured() -> Result<()> {
    side_by_side!(
        status_reads_the_stored_status,
        a_drain_resumes_with_its_deadline_and_signals_nobody_twice,
        the_stored_pods_are_signalled_without_the_api_server,
        a_pause_holds,
        a_stored_xid_still_condemns_and_is_not_announced_again,
        a_stored_verdict_still_condemns,
        the_gates_finding_keeps_the_node_cordoned,
        the_gates_count_of_gpus_is_still_expected,
        a_fault_after_the_stored_reboot_has_the_instance_replaced,
        a_fault_long_after_the_stored_reboot_gets_another,
        a_reboot_joins_with_the_stored_call,
    )
}

/// Puts a case's files on the node, in the boot that wrote them, as if that was `age` ago.
fn restore(node: &Beside, case: &str, age: SignedDuration) -> Result<()> {
    let folder = repository().join("agent/tests/cases/state").join(case);
    let capture: Value = serde_json::from_slice(&std::fs::read(folder.join("capture.json"))?)?;
    node.write(BOOT_ID, capture["boot_id"].as_str().context("no boot")?)?;
    let offset = Timestamp::now().duration_since(time(&capture["time"])?) - age;
    let times = Regex::new(r"2\d{3}-\d\d-\d\dT[\d:.]+Z")?;
    let shift = |found: &Captures| {
        let time: Timestamp = found[0].parse().expect("a time");
        (time + seconds(offset.as_secs())).to_string()
    };
    for file in [STATE, RUNTIME]
        .iter()
        .flat_map(|part| files(&folder.join(part)))
    {
        let path = file.strip_prefix(&folder)?.to_str().context("not UTF-8")?;
        node.write(
            path,
            &times.replace_all(&std::fs::read_to_string(&file)?, shift),
        )?;
    }
    Ok(())
}

fn stored(node: &Beside, folder: &str, file: &str) -> Result<Value> {
    Ok(serde_json::from_str::<Value>(&node.read(&format!("{folder}/{file}"))?)?["state"].take())
}

fn remove(node: &Beside, folder: &str, file: &str) -> Result<()> {
    Ok(std::fs::remove_file(node.root.join(folder).join(file))?)
}

fn reboot(node: &Beside) -> Result<()> {
    std::fs::remove_dir_all(node.root.join(RUNTIME))?;
    node.write(BOOT_ID, "next")
}

/// Creates the one pod that the stored files name, under the name and UID that it gets here.
async fn revive_trainer(node: &Beside) -> Result<String> {
    let pods = stored(node, RUNTIME, "pods.json")?;
    let mut pods = pods["by_uid"].as_object().into_iter().flatten();
    let (old_uid, old) = pods.next().context("no pod")?;
    let name = trainer(node).await?;
    let new_uid = uid(node, &name).await?;
    for file in files(&node.root.join(RUNTIME)) {
        let text = std::fs::read_to_string(&file)?.replace(old_uid, &new_uid);
        let text = text.replace(&old["namespace"].to_string(), "\"default\"");
        std::fs::write(file, text.replace("trainer", &name))?;
    }
    Ok(name)
}

/// Restores the middle of a scale-in, and returns the pod that holds.
async fn restore_drain(node: &Beside) -> Result<String> {
    restore(node, "drain", RECENTLY)?;
    node.write(SETTINGS_FILE, OUR_HOOK)?;
    Group::new(&node.aws, "Terminating:Wait", 3600);
    node.metadata.set(TARGET, "Terminated");
    revive_trainer(node).await
}

async fn status_reads_the_stored_status(node: &Beside) -> Result<()> {
    for (case, phase) in [
        ("drain", "draining"),
        ("xid", "draining"),
        ("repair", "drained"),
    ] {
        restore(node, case, RECENTLY)?;
        let (stored, shown) = (
            stored(node, RUNTIME, "status.json")?,
            node.report("status").await?,
        );
        ensure!(shown["phase"] == phase, "{case}: {shown}");
        for field in [
            "/summary",
            "/health/standing",
            "/health/reason",
            "/notices/0/kind",
            "/notices/0/deadline",
            "/drain/reason",
            "/drain/started",
            "/drain/deadline",
            "/drain/remaining",
        ] {
            ensure!(
                shown.pointer(field) == stored.pointer(field),
                "{case}, {field}: {shown}"
            );
        }
    }
    Ok(())
}

async fn a_drain_resumes_with_its_deadline_and_signals_nobody_twice(node: &Beside) -> Result<()> {
    let unwarned = holder(node).await?;
    let holder = restore_drain(node).await?;
    let before = stored(node, RUNTIME, "status.json")?["drain"].take();
    let promised = serde_json::from_str::<Value>(&node.read(NOTICE_FILE)?)?["pods"]
        [format!("default/{holder}")]
    .take();
    remove(node, RUNTIME, "status.json")?;
    let _daemon = node.start(&["watch"])?;
    let status = node
        .wait_status("the drain", |status| status["drain"].is_object())
        .await?;
    for field in ["reason", "started", "deadline"] {
        ensure!(
            status["drain"][field] == before[field],
            "{status} after {before}"
        );
    }
    let told = wait_told(node, &holder, Some("asg_terminate")).await?;
    ensure!(
        time(&told["metadata"]["annotations"][DEADLINE])? == time(&promised)?,
        "{told}"
    );

    linger().await;
    let log = node.log();
    ensure!(!log.contains(SIGNALLED) && !log.contains("step=\"notice\""));
    ensure_running(node, &holder).await?;
    ask_for_signal(node, &unwarned).await?;
    node.wait_log(SIGNALLED).await
}

async fn the_stored_pods_are_signalled_without_the_api_server(node: &Beside) -> Result<()> {
    let gateway = Gateway::start(node).await?;
    gateway.treat(Treatment::Refuse(503), |_| true);
    let holder = restore_drain(node).await?;
    remove(node, RUNTIME, "signals.json")?;
    remove(node, RUNTIME, "notice/notice.json")?;
    let _daemon = node.start(&["watch"])?;
    node.wait_log(SIGNALLED).await?;
    wait_until("the notice file to name the pod", || {
        node.read(NOTICE_FILE)
            .is_ok_and(|text| text.contains(&holder))
    })
    .await
}

async fn a_pause_holds(node: &Beside) -> Result<()> {
    restore_drain(node).await?;
    let _daemon = node.start(&["watch"])?;
    node.wait_cordoned(true).await?;
    linger().await;
    let nvml_was_opened = || node.root.join("nvml.json.callers").exists();
    ensure!(!nvml_was_opened(), "a check ran");
    node.run(&["health", "resume"]).await?.stdout_if_ok()?;
    wait_until("a check", nvml_was_opened).await
}

async fn a_stored_xid_still_condemns_and_is_not_announced_again(node: &Beside) -> Result<()> {
    restore(node, "xid", RECENTLY)?;
    Machine::t4(4).write(&node.root)?;
    let holder = revive_trainer(node).await?;
    let started = stored(node, RUNTIME, "status.json")?["drain"]["started"].take();
    remove(node, RUNTIME, "status.json")?;
    let _daemon = node.start(&["watch"])?;
    node.wait_verdict(FOR_REPAIR, "False", "NvidiaXID119Error")
        .await?;
    node.wait_cordoned(true).await?;
    wait_told(node, &holder, Some("NvidiaXID119Error")).await?;
    let status = node
        .wait_status("the drain", |status| status["drain"].is_object())
        .await?;
    ensure!(
        status["drain"]["started"] == started,
        "{status} after {started}"
    );

    // The kernel log goes on from the two records that the ledger has counted.
    node.write("dev/kmsg", "6,1,0,-;one\n6,2,0,-;two\n")?;
    node.xid(0, 13)?;
    node.wait_event("NvidiaXID13Warning", "").await?;
    for reason in ["NvidiaXID119Error", "NvidiaXID31Warning"] {
        ensure!(
            node.events(reason).await?.is_empty(),
            "{reason} was announced again"
        );
    }
    Ok(())
}

/// Starts on the quarantined node without one of its files, and with a driver that gives no verdict.
async fn start_blind(node: &Beside, without: &str) -> Result<tokio::process::Child> {
    restore(node, "quarantine", RECENTLY)?;
    remove(node, STATE, without)?;
    let hung = Machine {
        hang_in: Some("nvmlInit_v2".into()),
        ..Machine::t4(4)
    };
    hung.write(&node.root)?;
    node.start(&["watch"])
}

async fn a_stored_verdict_still_condemns(node: &Beside) -> Result<()> {
    let _daemon = start_blind(node, "health-gate.json").await?;
    node.wait_verdict(FOR_REPAIR, "False", MISSING_GPU).await?;
    node.wait_cordoned(true).await
}

async fn the_gates_finding_keeps_the_node_cordoned(node: &Beside) -> Result<()> {
    let _daemon = start_blind(node, "health-verdict.json").await?;
    node.wait_verdict(OWN, "False", MISSING_GPU).await?;
    node.wait_cordoned(true).await
}

async fn the_gates_count_of_gpus_is_still_expected(node: &Beside) -> Result<()> {
    restore(node, "quarantine", RECENTLY)?;
    remove(node, STATE, "health-verdict.json")?;
    // The metadata service names a type with one GPU, so only the gate knows of a fourth.
    Machine::t4(4).without_gpu(2).write(&node.root)?;
    let _daemon = node.start(&["watch"])?;
    node.wait_verdict(FOR_REPAIR, "False", MISSING_GPU).await?;
    node.wait_cordoned(true).await?;
    linger().await;
    ensure!(node.is_cordoned().await?);

    Machine::t4(4).write(&node.root)?;
    node.wait_cordoned(false).await
}

/// Boots after the stored repair's reboot, and meets the same fault again.
async fn relapse(node: &Beside, age: SignedDuration) -> Result<tokio::process::Child> {
    restore(node, "repair", age)?;
    reboot(node)?;
    node.write(SETTINGS_FILE, "health.repair = true")?;
    node.aws.on(MARK_UNHEALTHY, |call| Reply::xml(call, ""));
    let daemon = watching(node).await?;
    node.wait_verdict(FOR_REPAIR, "True", "NoHardwareFault")
        .await?;
    node.xid(0, 48)?;
    Ok(daemon)
}

async fn a_fault_after_the_stored_reboot_has_the_instance_replaced(node: &Beside) -> Result<()> {
    let _daemon = relapse(node, RECENTLY).await?;
    wait_calls(&node.aws, MARK_UNHEALTHY, 1).await?;
    node.wait_event("RepairByReplacement", "").await?;
    ensure!(node.events("RepairByReboot").await?.is_empty());
    Ok(())
}

async fn a_fault_long_after_the_stored_reboot_gets_another(node: &Beside) -> Result<()> {
    let _daemon = relapse(node, SignedDuration::from_hours(73)).await?;
    node.wait_event("RepairByReboot", "").await?;
    ensure!(calls(&node.aws, MARK_UNHEALTHY) == 0);
    Ok(())
}

async fn a_reboot_joins_with_the_stored_call(node: &Beside) -> Result<()> {
    restore(node, "xid", RECENTLY)?;
    reboot(node)?;
    let inputs = format!("{STATE}/bootstrap-inputs.json");
    let instance = stored(node, STATE, "bootstrap-inputs.json")?["instance_id"].to_string();
    node.write(
        &inputs,
        &node
            .read(&inputs)?
            .replace(&instance, &json!(node.instance.instance_id).to_string()),
    )?;

    remove(node, "var/lib/kubelet", "kubeconfig")?;
    node.run(&["init", "--resume"]).await?.stdout_if_ok()?;
    ensure!(
        node.read("etc/eks/kubelet/environment")?
            .contains("team=vision")
    );
    ensure!(
        node.read("var/lib/kubelet/kubeconfig")?
            .contains("heron.eks.example")
    );
    Ok(())
}
