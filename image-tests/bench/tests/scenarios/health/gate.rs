//! A node that fails its check at boot.

use std::io::{Read, Write};

use anyhow::{Context, Result, ensure};
use bench::{Bench, shell_pod};
use futures::{StreamExt, TryStreamExt};
use kube::ResourceExt;
use kube::api::WatchEvent;
use nvml_stand_in::Machine;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::{FOR_REPAIR, JOB, OWN, is_cordoned, node, wait_condition, wait_cordoned, wait_events};

/// Whether each version of the Node so far was cordoned, from its creation on.
pub(super) async fn cordon_history(
    bench: &Bench,
    since: &str,
    node: &bench::Node,
) -> Result<Vec<bool>> {
    let latest = node.object().await?.resource_version();
    let mut changes = bench
        .nodes()
        .watch(&Default::default(), since)
        .await?
        .boxed();
    let mut history = Vec::new();
    loop {
        if let WatchEvent::Added(version) | WatchEvent::Modified(version) =
            changes.try_next().await?.context("the watch ended")?
        {
            history.push(version.spec.as_ref().and_then(|spec| spec.unschedulable) == Some(true));
            if version.resource_version() == latest {
                return Ok(history);
            }
        }
    }
}

#[tokio::test]
async fn three_of_four_gpus_never_run_the_pending_job_until_the_fourth_is_back() -> Result<()> {
    let bench = Bench::start().await?;
    let mut job = shell_pod("job", JOB);
    job["spec"]["tolerations"] = json!([{"key": "nvidia.com/gpu", "operator": "Exists"}]);
    bench.create_pod(job).await?;
    let before = bench
        .nodes()
        .list(&Default::default())
        .await?
        .metadata
        .resource_version
        .context("no version")?;

    let mut node = node(&bench, "g4dn.12xlarge", &Machine::t4(4).without_gpu(2), "").await?;
    let command = bench.bootstrap_command("--kubelet-extra-args '--node-labels=team=ml --register-with-taints=nvidia.com/gpu=true:NoSchedule'");
    node.boot(format!(
        "#!/bin/bash\nuntil [ -e /run/go ]; do sleep 0.1; done\n{command}\n"
    ))
    .await?;

    // With no way to place the cordon, kubelet must not start.
    node.cut_off_api_server().await?;
    node.write("/run/go", "").await?;
    let verdict = node
        .wait_entry(&[
            "STEP=gpu-check",
            "VERDICT=unhealthy",
            "REASON=NvidiaDeviceCountMismatch",
        ])
        .await?;
    assert!(
        verdict
            .field("DETAIL")
            .contains("g4dn.12xlarge has 4 GPUs, the PCI bus shows 3"),
        "{verdict:?}"
    );
    node.wait_entry(&["MESSAGE=cannot cordon the node, so kubelet has to wait"])
        .await?;
    node.wait_unit("kubelet", "inactive").await?;
    node.reconnect_api_server().await?;

    let object = node.wait_ready().await?;
    let spec = object.spec.as_ref().context("no spec")?;
    assert_eq!(
        spec.provider_id,
        Some(format!("aws:///us-west-2a/{}", node.instance.instance_id))
    );
    assert!(
        spec.taints
            .iter()
            .flatten()
            .any(|taint| taint.key == "nvidia.com/gpu")
    );
    assert_eq!(
        [
            &object.labels()["team"],
            &object.labels()["nvidia.com/gpu.present"]
        ],
        ["ml", "true"]
    );
    wait_condition(&node, FOR_REPAIR, "False", "NvidiaDeviceCountMismatch").await?;
    assert_eq!(
        wait_events(&bench, &node, "NodeCondemned").await?[0]
            .type_
            .as_deref(),
        Some("Warning")
    );

    // Nor may a restart while the metadata service is down make three look like enough.
    node.metadata.fail(
        "meta-data/instance-type",
        stand_ins::ALWAYS,
        stand_ins::Fault::Status(500),
    );
    node.sh(
        "rm /var/lib/gpu-node-agent/health-verdict.json; systemctl restart gpu-node-agent-watch",
    )
    .await?;
    let daemon = node
        .sh("systemctl show --value -p MainPID gpu-node-agent-watch")
        .await?;
    node.wait_entry(&[&format!("_PID={daemon}"), "STANDING=condemned"])
        .await?;

    let history = cordon_history(&bench, &before, &node).await?;
    assert!(
        history.len() > 2 && history.iter().all(|&cordoned| cordoned),
        "{history:?}"
    );
    assert_eq!(
        bench
            .pods()
            .get("job")
            .await?
            .spec
            .and_then(|spec| spec.node_name),
        None
    );

    node.set_machine(&Machine::t4(4))?;
    node.wait_pod_output("job", "training").await?;
    wait_condition(&node, FOR_REPAIR, "True", "NoHardwareFault").await?;
    node.wait_for("the labels", async || {
        let labels = node.object().await?.labels().clone();
        let ours = ["gpu-model", "gpu-count", "gpu-memory-mib", "driver-version"]
            .map(|key| labels[&format!("gpu-node-agent/{key}")].as_str());
        ensure!(
            ours == ["T4", "4", "15360", "580.95.05"],
            "they are {ours:?}"
        );
        Ok(())
    })
    .await
}

/// Serves a release whose script only writes the record, and gives its settings.
fn efa_mirror(bench: &Bench) -> Result<String> {
    let script = "mkdir -p /opt/amazon; echo '# EFA installer version: 9.1.0' >/opt/amazon/efa_installed_packages";
    let mut builder = tar::Builder::new(flate2::write::GzEncoder::new(
        Vec::new(),
        Default::default(),
    ));
    let mut header = tar::Header::new_gnu();
    header.set_size(script.len() as u64);
    header.set_mode(0o755);
    builder.append_data(
        &mut header,
        "aws-efa-installer/efa_installer.sh",
        script.as_bytes(),
    )?;
    let archive = builder.into_inner()?.finish()?;
    let listener = bench.listener()?;
    let (address, sha256) = (
        listener.local_addr()?,
        hex::encode(Sha256::digest(&archive)),
    );
    std::thread::spawn(move || {
        listener.set_nonblocking(false)?;
        let (mut stream, _) = listener.accept()?;
        let _ = stream.read(&mut [0; 4096])?;
        write!(
            stream,
            "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n",
            archive.len()
        )?;
        stream.write_all(&archive)
    });
    Ok(format!(
        "mirror = 'http://{address}'\nversion = '9.1.0'\nsha256 = '{sha256}'\n"
    ))
}

#[tokio::test]
async fn the_gate_waits_for_the_driver_the_fabric_and_late_efa_devices() -> Result<()> {
    let bench = Bench::start().await?;
    let ready = Machine::h100().with_efas(4);
    let mut machine = Machine {
        driver: None,
        efas: Vec::new(),
        ..ready.clone()
    };
    let settings = format!(
        "wait_seconds = 900\non_failure = 'stay-out'\n[efa]\nexpected_devices = 4\n{}",
        efa_mirror(&bench)?
    );
    let mut node = node(&bench, "p5.48xlarge", &machine, &settings).await?;
    node.place(
        "/etc/systemd/system/nvidia-fabricmanager.service.d/hold.conf",
        "[Unit]\nConditionPathExists=/run/go\n",
    )?;
    node.boot(bench.bootstrap_script("")).await?;

    node.wait_entry(&["REASON=DriverNotLoaded"]).await?;
    machine.driver = ready.driver.clone();
    machine.gpus[5].fabric.as_mut().context("no fabric")?.state = 2;
    node.set_machine(&machine)?;
    node.wait_entry(&["REASON=FabricManagerNotRunning"]).await?;
    node.sh("touch /run/go; systemctl start nvidia-fabricmanager")
        .await?;
    node.wait_entry(&["REASON=EfaDeviceMissing"]).await?;

    machine.efas = ready.efas.clone();
    machine.efas.iter_mut().for_each(|efa| efa.bound = false);
    node.set_machine(&machine)?;
    node.wait_entry(&["MESSAGE=installed EFA", "VERSION=9.1.0"])
        .await?;
    machine.efas = ready.efas.clone();
    node.set_machine(&machine)?;
    node.wait_entry(&["REASON=FabricNotReady"]).await?;
    node.wait_unit("kubelet", "inactive").await?;

    node.set_machine(&ready)?;
    node.wait_entry(&["STEP=gpu-check", "VERDICT=healthy", "EFA_DEVICES=4"])
        .await?;
    node.wait_ready().await?;
    node.run_pod("job").await?;
    wait_condition(&node, OWN, "True", "ChecksPassed").await?;

    machine = ready;
    machine.efas[2]
        .counters
        .insert("rdma_read_wr_err".into(), 7);
    node.set_machine(&machine)?;
    wait_events(&bench, &node, "EfaErrorsGrowing").await?;
    assert!(!is_cordoned(&node).await?);
    assert_eq!(
        node.object().await?.labels()["gpu-node-agent/efa-count"],
        "4"
    );
    // Nothing holds a GPU with MIG open between checks.
    assert!(!node.hardware().join("nvml.json.listeners").exists());
    Ok(())
}

#[tokio::test]
async fn settings_keep_a_failed_node_out_or_let_it_in_and_a_reboot_is_gated_too() -> Result<()> {
    let bench = Bench::start().await?;
    let broken = Machine::t4(4).without_gpu(0);
    let mut node = node(
        &bench,
        "g4dn.12xlarge",
        &broken,
        "condition = 'GpuHardwareReady'",
    )
    .await?;
    let policy = "/etc/gpu-node-agent/config.d/policy.toml";
    node.place(policy, "[health]\non_failure = 'stay-out'")?;
    node.boot(bench.bootstrap_script("")).await?;
    node.wait_unit("cloud-final", "failed").await?;
    node.wait_entry(&["STEP=gpu-check", "VERDICT=unhealthy"])
        .await?;
    node.wait_unit("kubelet", "inactive").await?;
    assert!(bench.nodes().get_opt(node.name()).await?.is_none());

    // The run unit follows cloud-init, and its start of the daemon would cancel a stop.
    node.exec(&["systemctl", "is-system-running", "--wait"])
        .await?;
    node.write(policy, "[health]\non_failure = 'join'").await?;
    node.sh("systemctl stop gpu-node-agent-watch; systemctl restart gpu-node-agent-run")
        .await?;
    wait_condition(&node, OWN, "False", "NvidiaDeviceCountMismatch").await?;
    wait_condition(
        &node,
        "GpuHardwareReady",
        "Unknown",
        "NvidiaDeviceCountMismatch",
    )
    .await?;
    node.wait_ready().await?;
    node.run_pod("job").await?;
    assert!(super::condition(&node, FOR_REPAIR).await.is_err());

    node.write(policy, "").await?;
    node.reboot().await?;
    let cordon = node
        .wait_entry(&["MESSAGE=quarantined the node before kubelet starts"])
        .await?;
    assert!(cordon.time < node.wait_entry(&["STEP=started"]).await?.time);
    wait_cordoned(&node, true).await
}
