//! Existing user data joins a real cluster, and joins again after a reboot.

mod accepted;
mod containerd;
mod mixed;
mod published;

use anyhow::Result;
use bench::{Bench, Node, NodeSpec};
use serde_json::{Value, json};
use stand_ins::{ALWAYS, Fault};

const PAUSE_IMAGE: &str = "localhost/kubernetes/pause:latest";

/// Waits for this boot's join to end, runs a pod, and returns the Node.
async fn joined(node: &Node, pod: &str) -> Result<Value> {
    node.wait_cloud_init().await?;
    node.wait_for("the run unit to succeed", async || {
        let show = "systemctl show --value -p ExecMainCode -p ExecMainStatus gpu-node-agent-run";
        anyhow::ensure!(node.sh(show).await? == "1\n0", "it has not");
        Ok(())
    })
    .await?;
    node.wait_unit("gpu-node-agent-watch", "active").await?;
    node.wait_ready().await?;
    node.run_pod(pod).await?;
    Ok(json!(node.object().await?))
}

/// An ID for each of containerd, kubelet and the watcher, which changes when it restarts.
async fn invocations(node: &Node) -> Result<Vec<String>> {
    let show = "systemctl show --value -p InvocationID containerd kubelet gpu-node-agent-watch";
    Ok(node
        .sh(show)
        .await?
        .split_whitespace()
        .map(str::to_owned)
        .collect())
}

async fn of_kubelet(node: &Node, file: &str) -> Result<Vec<String>> {
    let pid = node.sh("systemctl show --value -p MainPID kubelet").await?;
    let text = node.read(&format!("/proc/{pid}/{file}")).await?;
    Ok(text.split('\0').map(str::to_owned).collect())
}

#[tokio::test]
async fn karpenters_node_config_joins_with_a_scripts_drop_in() -> Result<()> {
    let bench = Bench::start().await?;
    let mut spec = NodeSpec::default();
    spec.instance.hostname = "host.corp.example".into();
    let mut node = bench.node(spec).await?;
    node.place(
        "/usr/bin/setup-local-disks",
        "#!/bin/sh\necho \"$@\" $(ls /.aws) >/run/disks\n",
    )?;
    node.place("/.aws/mdadm.conf", "ARRAY /dev/md/kubernetes\n")?;
    node.place(
        "/etc/systemd/system/kubelet.service.d/order.conf",
        "[Service]\nExecStartPre=/usr/bin/test -e /run/nodeadm/init\n",
    )?;
    let cluster = bench.node_config();
    node.boot(format!(
        r#"MIME-Version: 1.0
Content-Type: multipart/mixed; boundary="//"

--//
Content-Type: text/x-shellscript

#!/bin/bash -e
test -s /etc/eks/kubelet/environment
test ! -e /run/nodeadm/init
systemctl enable --now kubelet
test "$(systemctl is-active kubelet)" = inactive
mkdir -p /etc/eks/nodeadm.d
cat >/etc/eks/nodeadm.d/late.yaml <<END
apiVersion: node.eks.aws/v1alpha1
kind: NodeConfig
spec: {{kubelet: {{flags: [--node-labels=computed=$((6 * 7))]}}}}
END
--//
Content-Type: application/node.eks.aws

{cluster}  instance:
    localStorage: {{strategy: RAID0, disabledMounts: [PodLogs]}}
    environment:
      default: {{EVERYWHERE: '5% of $HOME'}}
      kubelet: {{ODD: "a \"b\" \\ %i\nExecStart=/bin/false"}}
  kubelet:
    config:
      maxPods: 44
      registerWithTaints:
      - {{key: karpenter.sh/unregistered, effect: NoExecute}}
    flags:
    - --node-labels="karpenter.sh/capacity-type=spot,karpenter.sh/nodepool=gpu"
    - --manifest-url-header='x:"a"  $b %c \d ;'"it's"
--//--
"#
    ))
    .await?;

    for pod in ["first-boot", "second-boot"] {
        let object = joined(&node, pod).await?;
        assert_eq!(object["metadata"]["labels"]["karpenter.sh/nodepool"], "gpu");
        assert_eq!(object["metadata"]["labels"]["computed"], "42");
        assert_eq!(
            object["spec"]["taints"][0]["key"],
            "karpenter.sh/unregistered"
        );
        assert_eq!(object["status"]["capacity"]["pods"], "44");
        // The saved array is forgotten when the kernel, here the host's, has none.
        let kept = node
            .sh("grep -qs ^md /proc/mdstat && echo mdadm.conf || true")
            .await?;
        let expected = format!("raid0 --no-bind-pods-logs {kept}");
        assert_eq!(node.sh("cat /run/disks").await?, expected.trim());
        // The script has started and enabled kubelet, which must still wait for the GPU check.
        let checked = node.wait_entry(&["STEP=gpu-check"]).await?.time;
        assert!(
            node.journal(&["--boot", "_SYSTEMD_UNIT=kubelet.service"])
                .await?[0]
                .time
                > checked
        );
        let header = r#"--manifest-url-header=x:"a"  $b %c \d ;it's"#;
        let arguments = of_kubelet(&node, "cmdline").await?;
        assert!(arguments.contains(&header.into()), "{arguments:?}");
        let variables = of_kubelet(&node, "environ").await?;
        for variable in [
            "EVERYWHERE=5% of $HOME",
            "ODD=a \"b\" \\ %i\nExecStart=/bin/false",
        ] {
            assert!(variables.contains(&variable.into()), "{variables:?}");
        }
        if pod == "first-boot" {
            assert_eq!(
                node.aws
                    .actions()
                    .iter()
                    .filter(|action| *action == "DescribeInstances")
                    .count(),
                1
            );
            let before = invocations(&node).await?;
            node.sh("gpu-node-agent init").await?;
            assert_eq!(invocations(&node).await?, before);
            node.reboot().await?;
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_node_config_alone_joins_without_waiting_for_cloud_final() -> Result<()> {
    let bench = Bench::start().await?;
    let mut node = bench.node(NodeSpec::default()).await?;
    node.place(
        "/etc/systemd/system/cloud-final.service.d/stuck.conf",
        "[Service]\nExecStartPre=/bin/sleep infinity\n",
    )?;
    node.boot(bench.node_config()).await?;
    node.wait_ready().await?;
    node.run_pod("early").await?;
    node.wait_unit("cloud-final", "activating").await
}

#[tokio::test]
async fn edits_to_kubelet_config_before_and_after_bootstrap_take_effect() -> Result<()> {
    let bench = Bench::start().await?;
    let spec = NodeSpec {
        containerd: 1,
        ..NodeSpec::default()
    };
    let mut node = bench.node(spec).await?;
    let bootstrap = bench.bootstrap_command("");
    node.boot(format!(
        r#"#!/bin/bash
set -euo pipefail
config=/etc/kubernetes/kubelet/kubelet-config.json
echo "$(jq '.registerWithTaints=[{{key: "before", effect: "NoSchedule"}}]' $config)" >$config
{bootstrap}
jq '. * {{maxPods: 17}}' $config >/tmp/merged.json
mv /tmp/merged.json $config
systemctl daemon-reload
systemctl restart kubelet
"#
    ))
    .await?;

    let object = joined(&node, "first-boot").await?;
    assert_eq!(object["spec"]["taints"][0]["key"], "before");
    assert_eq!(object["status"]["capacity"]["pods"], "17");

    // Only a new Node shows the taints that kubelet registers.
    node.sh("systemctl stop kubelet").await?;
    bench.kubectl(&["delete", "node", node.name()], "").await?;
    node.reboot().await?;
    let object = joined(&node, "second-boot").await?;
    assert_eq!(object["spec"]["taints"][0]["key"], "before");
    assert_eq!(object["status"]["capacity"]["pods"], "17");
    Ok(())
}

#[tokio::test]
async fn a_script_without_a_ca_joins_and_rejoins_while_aws_is_down() -> Result<()> {
    let bench = Bench::start().await?;
    let mut node = bench.node(NodeSpec::default()).await?;
    let call = format!(
        "/etc/eks/bootstrap.sh --kubelet-extra-args '--node-labels=' {}",
        Bench::CLUSTER
    );
    node.boot(format!(
        "#!/bin/bash\nset -o xtrace\nsystemctl stop kubelet\n{call}\n"
    ))
    .await?;
    joined(&node, "first-boot").await?;
    let checks = node.agent_journal().await?;
    assert_eq!(
        checks
            .iter()
            .filter(|entry| entry.field("STEP") == "gpu-check")
            .count(),
        1
    );

    let before = invocations(&node).await?;
    node.sh(&call).await?;
    assert_eq!(invocations(&node).await?, before);

    // A running containerd takes a new configuration, and a lost pause image comes back pinned.
    node.sh(&format!("ctr -n k8s.io images remove --sync {PAUSE_IMAGE}"))
        .await?;
    node.write(
        "/etc/containerd/config.d/debug.toml",
        "[debug]\nlevel = 'warn'\n",
    )
    .await?;
    node.sh(&call).await?;
    let after = invocations(&node).await?;
    assert!(after[0] != before[0] && after[1..] == before[1..]);
    let image = node
        .sh(&format!("ctr -n k8s.io images list name=={PAUSE_IMAGE}"))
        .await?;
    assert!(image.contains("io.cri-containerd.pinned=pinned"), "{image}");

    for action in ["DescribeCluster", "DescribeInstances"] {
        node.aws
            .fail(action, ALWAYS, Fault::Error(403, "AccessDenied"));
    }
    node.reboot().await?;
    joined(&node, "second-boot").await?;
    Ok(())
}

fn mime(parts: &[(&str, String)]) -> String {
    let part = |(kind, body): &(&str, String)| format!("--//\nContent-Type: {kind}\n\n{body}\n");
    let parts: String = parts.iter().map(part).collect();
    format!("MIME-Version: 1.0\nContent-Type: multipart/mixed; boundary=\"//\"\n\n{parts}--//--\n")
}
