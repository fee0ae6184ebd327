//! Faults that last or keep coming back, and the evidence of the verdict.

use anyhow::{Context, Result, ensure};
use bench::{Bench, Node};
use nvml_stand_in::{Machine, code};

use super::{
    FOR_REPAIR, OWN, condition, is_cordoned, node, wait_condition, wait_cordoned, wait_events,
};

/// As NVIDIA's does, it needs root and a place to write, and appends gzip members.
const BUG_REPORT: &str = r#"#!/bin/sh
[ "$(id -u)" = 0 ] && [ "$1" = --output-file ] && mktemp || exit 1
echo 'Start of NVIDIA bug report' | gzip -c >>"$2.gz"
echo 'password=hunter2' | gzip -c >>"$2.gz"
"#;

async fn joined(bench: &Bench, instance_type: &str, settings: &str) -> Result<(Node, Machine)> {
    let machine = Machine::of_type(instance_type);
    let mut node = node(bench, instance_type, &machine, settings).await?;
    node.boot(bench.bootstrap_script("")).await?;
    wait_condition(&node, FOR_REPAIR, "True", "NoHardwareFault").await?;
    Ok((node, machine))
}

/// Lets the daemon finish this many more checks.
async fn wait_checks(node: &Node, count: usize) -> Result<()> {
    let callers = node.hardware().join("nvml.json.callers");
    let so_far = || std::fs::read_to_string(&callers).map_or(0, |text| text.lines().count());
    let wanted = so_far() + count + 1;
    node.wait_for("more checks", async || {
        ensure!(so_far() >= wanted, "there have been {}", so_far());
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_lone_gpu_that_no_longer_starts_is_condemned_and_the_bundle_has_the_evidence()
-> Result<()> {
    let bench = Bench::start().await?;
    let (node, mut machine) = joined(&bench, "g5.xlarge", "escalate_after_seconds = 2").await?;
    node.write("/usr/bin/nvidia-bug-report.sh", BUG_REPORT)
        .await?;
    node.sh("chmod +x /usr/bin/nvidia-bug-report.sh").await?;

    node.set_machine(&Machine {
        init_error: Some(code::VERSION_MISMATCH),
        ..machine.clone()
    })?;
    wait_condition(&node, OWN, "False", "DriverVersionMismatch").await?;
    wait_checks(&node, 4).await?;
    assert_eq!(condition(&node, FOR_REPAIR).await?.status, "Unknown");

    machine.gpus[0].hidden = true;
    node.kmsg("4,1,0,-;NVRM: GPU 0000:10:00.0: RmInitAdapter failed! (0x62:0x65:1792)\n")?;
    node.set_machine(&machine)?;
    wait_condition(&node, FOR_REPAIR, "False", "DriverStartedNoGpu").await?;
    node.wait_for("the bug report", async || {
        node.sh("grep -q '\"complete\"' /var/lib/gpu-node-agent/evidence/*/evidence.json")
            .await
    })
    .await?;
    let kept = node
        .sh(
            "gpu-node-agent doctor --bundle /tmp/b.tgz >/dev/null 2>&1 || true
            tar -xzOf /tmp/b.tgz --wildcards 'gpu-node-agent/evidence/*'",
        )
        .await?;
    let serial = machine.gpus[0].serial();
    for part in [
        &serial,
        "RmInitAdapter failed",
        "Start of NVIDIA bug report",
        "password=REDACTED",
    ] {
        assert!(kept.contains(part), "no {part} in {kept}");
    }
    Ok(())
}

#[tokio::test]
async fn only_what_one_gpu_has_alone_escalates_and_a_flapping_gpu_stays_out() -> Result<()> {
    let bench = Bench::start().await?;
    let (node, healthy) = joined(&bench, "p5.48xlarge", "escalate_after_seconds = 2").await?;
    let show = |change: fn(&mut Machine) -> Option<()>| {
        let mut machine = healthy.clone();
        change(&mut machine).context("the machine lacks that")?;
        node.set_machine(&machine)
    };
    let mend = async || {
        node.set_machine(&healthy)?;
        node.sh("gpu-node-agent health clear").await?;
        wait_condition(&node, OWN, "True", "ChecksPassed").await?;
        wait_cordoned(&node, false).await
    };

    // All of them wait for the fabric, one is hot, one is not ours to ask, and one wants less traffic.
    show(|machine| {
        for gpu in &mut machine.gpus {
            gpu.fabric.as_mut()?.state = 2;
        }
        machine.gpus[0].clock_event_reasons = 0x48;
        machine.gpus[1].error = Some(code::NO_PERMISSION);
        machine.gpus[2].recovery_action = Some(3);
        Some(())
    })?;
    wait_cordoned(&node, true).await?;
    wait_checks(&node, 4).await?;
    assert_ne!(condition(&node, FOR_REPAIR).await?.status, "False");

    show(|machine| machine.gpus[2].fabric.as_mut().map(|it| it.state = 2))?;
    wait_condition(&node, FOR_REPAIR, "False", "FabricNotReady").await?;
    show(|machine| {
        machine
            .gpus
            .get_mut(3)
            .map(|it| it.error = Some(code::UNKNOWN))
    })?;
    wait_condition(&node, FOR_REPAIR, "False", "NvmlCallFailed").await?;
    mend().await?;

    let mut noisy = healthy.clone();
    let mut errors = 0;
    node.wait_for("a verdict on growing errors", async || {
        errors += 5000;
        noisy.gpus[1].link_errors = vec![(161, 11, errors)];
        noisy.gpus[0].pcie_replays = Some(errors as u32);
        node.set_machine(&noisy)?;
        let found = condition(&node, FOR_REPAIR).await?;
        let said = found.message.unwrap_or_default();
        ensure!(
            found.status == "False" && said.starts_with("GPU 1") && said.contains("NVLink 11"),
            "{said}"
        );
        Ok(())
    })
    .await?;
    wait_events(&bench, &node, "PcieReplaysGrowing").await?;
    mend().await?;

    for stays_out in [false, false, true] {
        show(|machine| {
            machine
                .gpus
                .get_mut(1)
                .map(|it| it.error = Some(code::GPU_IS_LOST))
        })?;
        wait_cordoned(&node, true).await?;
        node.set_machine(&healthy)?;
        if !stays_out {
            wait_cordoned(&node, false).await?;
        }
    }
    wait_checks(&node, 4).await?;
    assert!(is_cordoned(&node).await?);
    let said = condition(&node, OWN).await?.message.unwrap_or_default();
    assert!(said.contains("keeps coming back"), "{said}");
    mend().await
}
