//! A node whose driver is chosen and set up while the gate runs.

use anyhow::{Context, Result};
use bench::{Bench, Node};
use nvml_stand_in::Machine;
use serde_json::Value;

use super::node;

/// Makes `unit` stop short of its work until `/run/UNIT.go` exists.
fn hold(node: &Node, unit: &str) -> Result<()> {
    let wait = format!("until [ -e /run/{unit}.go ]; do sleep 0.1; done");
    node.place(
        &format!("/etc/systemd/system/{unit}.service.d/hold.conf"),
        format!("[Service]\nExecStartPre=/bin/sh -c '{wait}'\n"),
    )
}

/// What `check` says under that name, as `REASON/CLASS: MESSAGE`.
async fn finding(node: &Node, name: &str) -> Result<String> {
    let command = ["gpu-node-agent", "check", "--output", "json"];
    let report: Value = serde_json::from_str(&node.exec(&command).await?.stdout)?;
    let mut checks = report["checks"].as_array().into_iter().flatten();
    let check = checks.find(|check| check["name"] == name);
    let check = check.with_context(|| format!("no {name} in {report}"))?;
    let [reason, class, message] =
        ["reason", "class", "message"].map(|field| check[field].as_str().unwrap_or("none"));
    Ok(format!("{reason}/{class}: {message}"))
}

#[tokio::test]
async fn kubelet_waits_for_a_driver_and_a_fabric_manager_that_appear_late() -> Result<()> {
    let bench = Bench::start().await?;
    // The A100 reports no fabric state, so only the unit tells that CUDA cannot work yet.
    let settings = "wait_seconds = 900\non_failure = 'stay-out'";
    let mut node = node(&bench, "p4d.24xlarge", &Machine::a100(), settings).await?;
    hold(&node, "nvidia-usr-copy@lib64")?;
    hold(&node, "nvidia-setup")?;
    // What the loader finds while the library is being copied.
    node.bake("mkdir -p /usr/lib64; head -c 8192 /opt/nvidia/lts/usr/lib64/libnvidia-ml.so.1 >/usr/lib64/libnvidia-ml.so.1")?;
    node.boot(bench.node_config()).await?;

    node.wait_entry(&["REASON=DriverNotLoaded"]).await?;
    let queued = finding(&node, "driver").await?;
    assert!(queued.starts_with("DriverNotLoaded/transient"), "{queued}");
    assert!(queued.contains("SIGBUS"), "{queued}");

    node.write("/run/nvidia-usr-copy@lib64.go", "").await?;
    node.wait_entry(&["REASON=FabricManagerNotInstalled"])
        .await?;
    let late = finding(&node, "fabric-manager").await?;
    assert!(
        late.starts_with("FabricManagerNotInstalled/transient"),
        "{late}"
    );
    assert!(node.journal(&["STEP=gpu-check"]).await?.is_empty());
    node.wait_unit("kubelet", "inactive").await?;

    node.write("/run/nvidia-setup.go", "").await?;
    node.wait_entry(&["STEP=gpu-check", "VERDICT=healthy"])
        .await?;
    node.wait_ready().await?;
    let since = "systemctl show --value --property ActiveEnterTimestampMonotonic";
    let manager = node.sh(&format!("{since} nvidia-fabricmanager")).await?;
    let kubelet = node.sh(&format!("{since} kubelet")).await?;
    assert!((1..kubelet.parse::<u64>()?).contains(&manager.parse()?));

    // With the setup over, nothing is left that could start it.
    node.sh("systemctl disable --now nvidia-fabricmanager
        rm /usr/lib/systemd/system/nvidia-fabricmanager.service; systemctl daemon-reload")
        .await?;
    let absent = finding(&node, "fabric-manager").await?;
    assert!(
        absent.starts_with("FabricManagerNotInstalled/image"),
        "{absent}"
    );

    // A process outside the unit will do, as in a container.
    node.sh("cp /bin/sleep /usr/bin/nv-fabricmanager
        systemd-run --unit elsewhere --service-type exec /usr/bin/nv-fabricmanager infinity")
        .await?;
    let elsewhere = finding(&node, "fabric-manager").await?;
    assert!(elsewhere.starts_with("Passed/"), "{elsewhere}");
    node.sh("systemctl stop elsewhere").await?;

    let broken = "[Service]\nExecStart=\nExecStart=/bin/false\nRestart=no\n";
    node.write("/run/systemd/system/nvidia-setup.service.d/z.conf", broken)
        .await?;
    node.sh("systemctl daemon-reload; ! systemctl restart nvidia-setup")
        .await?;
    let failed = finding(&node, "fabric-manager").await?;
    assert!(
        failed.starts_with("FabricManagerNotInstalled/image")
            && failed.contains("nvidia-setup.service has failed"),
        "{failed}"
    );
    Ok(())
}
