//! What `install` leaves of the stock image's boot order, and how the daemon finds its Node.

use std::time::Duration;

use anyhow::Result;
use bench::{Bench, Beside, Disk, NodeSpec, agent_binary};
use serde_json::json;

#[tokio::test]
async fn units_that_followed_nodeadms_follow_ours_and_see_their_variables() -> Result<()> {
    let bench = Bench::start().await?;
    let spec = NodeSpec {
        disk: Disk::Stock,
        ..NodeSpec::default()
    };
    let mut node = bench.node(spec).await?;
    // The first is ordered as the stock image's nvidia-driver-resolve is.
    let early = "DefaultDependencies=no\nAfter=local-fs.target\nAfter=nodeadm-config.service";
    for (unit, order, sees) in [
        ("chooser", early, "$$TREE"),
        ("helper@", "After=nodeadm-config.service", "$$EVERYWHERE"),
        ("late", "After=nodeadm-run.service", "$(ls /run/nodeadm)"),
    ] {
        let text = format!(
            "[Unit]\n{order}\n[Service]\nType=oneshot\nRemainAfterExit=yes\n\
             ExecStart=/bin/sh -c 'echo {sees} >/run/seen-by-%p'\n[Install]\nWantedBy=multi-user.target\n"
        );
        node.place(&format!("/etc/systemd/system/{unit}.service"), text)?;
    }
    node.place("/usr/bin/gpu-node-agent", std::fs::read(agent_binary()?)?)?;
    node.bake(
        "systemctl --quiet enable chooser helper@a late\n\
         chmod +x /usr/bin/gpu-node-agent && gpu-node-agent install >/dev/null",
    )?;
    // So that a unit which does not wait is sure to come too early.
    let slow = stand_ins::Fault::Delay(Duration::from_secs(1));
    node.metadata.fail("user-data", 1, slow);
    let environment = "{environment: {chooser: {TREE: pb}, default: {EVERYWHERE: here}}}";
    node.boot(format!(
        "{}  instance: {environment}\n",
        bench.node_config()
    ))
    .await?;

    node.wait_unit("multi-user.target", "active").await?;
    let seen = node.sh("cat /run/seen-by-{chooser,helper,late}").await?;
    assert_eq!(seen, "pb\nhere\ninit");
    let order = "systemctl show --value -p Before gpu-node-agent-config";
    assert!(node.sh(order).await?.contains("nvidia-driver-resolve"));
    let analysis =
        "systemd-analyze verify multi-user.target 2>&1 || true; journalctl -b -t systemd";
    let analysis = node.sh(analysis).await?;
    assert_eq!(analysis.lines().find(|it| it.contains("cycle")), None);
    Ok(())
}

#[tokio::test]
async fn with_an_empty_hostname_override_the_daemon_drains_its_own_node() -> Result<()> {
    let bench = Bench::start().await?;
    let node = Beside::new(&bench, "a", "").await?;
    let arguments = "NODEADM_KUBELET_ARGS=--hostname-override=b --hostname-override= --v=2\n";
    node.write("etc/eks/kubelet/environment", arguments)?;
    node.pod("job", json!({})).await?;
    let _watch = node.watch()?;
    node.metadata.spot_notice(Duration::from_secs(120));
    node.wait_stopping("job").await?;
    node.wait_cordoned(true).await?;

    // Kubelet itself goes by the host's name, which the cluster may not accept.
    node.write("proc/sys/kernel/hostname", "A.corp.example\n")?;
    let report = node.run(&["doctor"]).await?.stdout;
    assert!(
        report.contains("kubelet is named a.corp.example"),
        "{report}"
    );
    Ok(())
}
