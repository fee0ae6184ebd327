//! The life of a node that boots from the built disk, behind a proxy and a registry mirror.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bench::{Bench, Disk, Node, NodeSpec, repository, shell_pod};
use serde_json::json;
use stand_ins::Proxy;

use super::downloads::{Downloads, PUBLIC};

const ACCEPTANCE: &str = "/usr/libexec/gpu-node-agent/acceptance";
const NETWORK_CALLS: [&str; 2] = [
    "nodeadm-internal boot-hook",
    "nodeadm-internal udev-net-manager --action add --interface eth0",
];
const NODEADM_CALLS: [&str; 2] = ["nodeadm init --skip config", "nodeadm init --skip run"];

/// What the stock units' programs were asked in this boot.
async fn stock_calls(node: &Node) -> Result<Vec<String>> {
    node.exec(&["systemctl", "is-system-running", "--wait"])
        .await?;
    let calls = node.sh("sort /run/stock-calls").await?;
    Ok(calls.lines().map(str::to_owned).collect())
}

/// No node can reach it, nor can the proxy. Only the mirror has its images.
const UPSTREAM: &str = "registry.example.com";
/// Only the proxy knows this name.
const MIRROR: &str = "mirror.corp.example:5000";
const PASSWORD: &str = "proxy-s3cret";

/// The proxy and the mirror are in the NodeConfig. On every boot, the hook adds a runtime to containerd.
fn user_data(bench: &Bench, proxy: &Proxy) -> String {
    let node_config = bench.node_config();
    let proxy = format!("http://node:{PASSWORD}@{}", proxy.address());
    // A range that holds the API server, and not the stand-ins at the next address.
    let direct = bench.service_cidr().replace("/26", "/31");
    format!(
        r#"MIME-Version: 1.0
Content-Type: multipart/mixed; boundary="PART"

--PART
Content-Type: text/cloud-boothook; charset="us-ascii"

#!/bin/bash
cat >>/etc/containerd/config.toml <<EOF
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.hooked]
runtime_type = "io.containerd.runc.v2"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.hooked.options]
SystemdCgroup = true
EOF
echo hook >>/var/log/boots

--PART
Content-Type: application/node.eks.aws

{node_config}  instance:
    environment:
      default:
        HTTP_PROXY: {proxy}
        HTTPS_PROXY: {proxy}
        NO_PROXY: localhost,.internal,{direct}
  containerd:
    config: |
      [plugins."io.containerd.grpc.v1.cri".registry.mirrors."{UPSTREAM}"]
      endpoint = ["http://{MIRROR}"]

--PART--
"#
    )
}

/// Runs a job whose image has to come through the mirror, in the runtime that the hook added.
async fn start_job(bench: &Bench, node: &Node, mirror: &Downloads, name: &str) -> Result<()> {
    let script = "trap 'echo saved; exit 0' TERM; echo started; sleep 9999 & wait";
    let mut pod = shell_pod(name, script);
    pod["spec"]["runtimeClassName"] = json!("hooked");
    let container = &mut pod["spec"]["containers"][0];
    container["image"] = json!(format!("{UPSTREAM}/{PUBLIC}/{name}:1"));
    container["imagePullPolicy"] = json!("Always");
    bench.create_pod(pod).await?;
    node.wait_pod_output(name, "started").await?;
    bench.wait_pod_running(name).await?;
    let pull = format!("/v2/{PUBLIC}/{name}/manifests/1?ns={UPSTREAM}");
    assert!(mirror.requests().contains(&pull), "{:?}", mirror.requests());
    Ok(())
}

/// `baked` is an image that the build pulled, and `package` the RPM that it installed.
pub async fn live(bench: &Bench, disk: Disk, baked: &str, package: &str) -> Result<()> {
    let mirror = Downloads::serve(bench)?;
    let class = json!({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "hooked"}, "handler": "hooked"});
    bench
        .kubectl(&["create", "--filename=-"], &class.to_string())
        .await?;
    let spec = NodeSpec {
        disk,
        ..NodeSpec::default()
    };
    let mut node = bench.node(spec).await?;
    let proxy = Proxy::serve(bench.listener()?);
    proxy.require(&format!("node:{PASSWORD}"));
    proxy.allow(&format!("http://{MIRROR}"), &mirror.url);
    proxy.allow(node.aws.url(), node.aws.url());
    node.boot(user_data(bench, &proxy)).await?;
    node.wait_ready().await?;
    assert_eq!(stock_calls(&node).await?, NETWORK_CALLS);
    assert_eq!(node.sh("hostname").await?, node.instance.hostname);
    node.sh("test -s /etc/ssh/ssh_host_ed25519_key").await?;
    let chosen = node.sh("cat /opt/nvidia/current/.version").await?;
    assert_eq!(chosen, "580.95.05");

    run_baked(bench, &node, baked).await?;
    start_job(bench, &node, &mirror, "first").await?;
    let live = node.sh(&format!("{ACCEPTANCE} --live")).await?;
    assert!(live.contains("ok      the node has joined"), "{live}");
    assert_unsealed(&node).await?;
    assert_confined(&node).await?;
    bench.kubectl(&["delete", "pod", "first"], "").await?;

    node.reboot().await?;
    node.wait_ready().await?;
    start_job(bench, &node, &mirror, "second").await?;
    node.wait_cloud_init().await?;
    // The second word of each boot is from the build's own per-boot script.
    assert_eq!(
        node.read("/var/log/boots").await?,
        "hook\nbaked\n".repeat(2)
    );

    node.metadata.spot_notice(Duration::from_secs(120));
    node.wait_entry(&["STEP=drained"]).await?;
    assert_eq!(node.pod_output("second"), "started\nsaved\n");
    assert_routes(&node, &proxy, &mirror).await?;
    upgrade_and_uninstall(&node, package).await
}

async fn run_baked(bench: &Bench, node: &Node, image: &str) -> Result<()> {
    let mut pod = shell_pod("baked", "");
    pod["spec"]["restartPolicy"] = json!("Never");
    pod["spec"]["containers"][0] =
        json!({"name": "main", "image": image, "imagePullPolicy": "Never"});
    bench.create_pod(pod).await?;
    node.wait_for("the pod from the baked image", async || {
        let printed = bench.kubectl(&["logs", "baked"], "").await?;
        ensure!(printed == "from the baked image\n", "{printed}");
        Ok(())
    })
    .await
}

/// Every pull and the agent's calls to AWS went through the proxy. The API server and the
/// metadata service, which NO_PROXY does not even name, were reached directly.
async fn assert_routes(node: &Node, proxy: &Proxy, mirror: &Downloads) -> Result<()> {
    let targets: Vec<_> = proxy.take().into_iter().map(|seen| seen.target).collect();
    let aws = node.aws.url().trim_start_matches("http://");
    let count = |host: &str| targets.iter().filter(|target| *target == host).count();
    assert_eq!(count(MIRROR), mirror.requests().len());
    assert!(count(aws) > 0, "{targets:?}");
    assert_eq!(
        count(aws),
        node.aws.calls().len(),
        "{:?}",
        node.aws.actions()
    );
    assert_eq!(count(MIRROR) + count(aws), targets.len(), "{targets:?}");
    let logged = format!("{:?}", node.agent_journal().await?);
    assert!(!logged.contains(PASSWORD), "{logged}");
    Ok(())
}

async fn upgrade_and_uninstall(node: &Node, package: &str) -> Result<()> {
    // An upgrade restarts the watcher, and a shutdown stops it only after kubelet.
    let watcher = "systemctl show --value --property MainPID gpu-node-agent-watch";
    let before = node.sh(watcher).await?;
    node.write("/tmp/next.rpm", std::fs::read(package)?).await?;
    node.sh("rpm --upgrade --nodeps --replacepkgs /tmp/next.rpm")
        .await?;
    assert!(![before.as_str(), "0"].contains(&node.sh(watcher).await?.as_str()));
    node.reboot().await?;
    let stopped = node
        .journal(&["--boot=-1", "JOB_TYPE=stop", "JOB_RESULT=done"])
        .await?;
    let units = stopped.iter().map(|entry| entry.field("UNIT"));
    let ours = ["kubelet.service", "gpu-node-agent-watch.service"];
    let order: Vec<_> = units.filter(|unit| ours.contains(unit)).collect();
    assert!(order.ends_with(&ours), "{order:?}");

    node.wait_unit("gpu-node-agent-watch", "active").await?;
    node.sh("gpu-node-agent uninstall").await?;
    node.wait_unit("gpu-node-agent-watch", "inactive").await?;
    node.reboot().await?;
    assert_eq!(
        stock_calls(node).await?,
        [NODEADM_CALLS, NETWORK_CALLS].concat()
    );
    let ours = node
        .journal(&["--boot", "SYSLOG_IDENTIFIER=gpu-node-agent"])
        .await?;
    assert!(ours.is_empty(), "{ours:?}");

    // Erasing the package hands the node back too.
    node.sh("gpu-node-agent install && rpm --erase gpu-node-agent")
        .await?;
    assert_eq!(
        node.sh("systemctl is-enabled nodeadm-run").await?,
        "enabled"
    );
    Ok(())
}

/// The manual gives each unit's score, and no unit may be more exposed than it says.
async fn assert_confined(node: &Node) -> Result<()> {
    let manual = std::fs::read_to_string(repository().join("docs/security.md"))?;
    for unit in ["config", "run", "watch"] {
        let (_, row) = manual
            .split_once(&format!("| `{unit}` | "))
            .context("no score")?;
        let tenths = row[..3].replace('.', "");
        let review = format!("systemd-analyze security --threshold={tenths} gpu-node-agent-{unit}");
        node.sh(&review).await?;
    }
    Ok(())
}

/// A node that has joined holds what a sealed image must not.
async fn assert_unsealed(node: &Node) -> Result<()> {
    let output = node.exec(&[ACCEPTANCE]).await?;
    assert_eq!(output.code, Some(1));
    for left in [
        "machine ID",
        "SSH key",
        "cloud-init state",
        "journal",
        "cluster identity",
        "network state",
        "host name",
    ] {
        let line = format!("FAILED  no {left} is left");
        assert!(output.stdout.contains(&line), "{left}: {}", output.stdout);
    }
    Ok(())
}
