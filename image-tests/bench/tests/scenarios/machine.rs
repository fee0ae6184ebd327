//! The bench's own node.

use anyhow::Result;
use bench::{Bench, NodeSpec};

#[tokio::test]
async fn a_reboot_ends_a_command_that_has_been_stopped() -> Result<()> {
    let bench = Bench::start().await?;
    let mut node = bench.node(NodeSpec::default()).await?;
    node.boot(bench.bootstrap_script("")).await?;
    node.wait_cloud_init().await?;
    let stopped = node.exec(&["sh", "-c", "echo $$ >/run/stopped; kill -STOP $$"]);
    let reboot = async {
        let is_stopped = "grep -q '^State:.T' /proc/$(cat /run/stopped)/status";
        node.wait_for("the command to stop", async || node.sh(is_stopped).await)
            .await?;
        node.reboot().await
    };
    tokio::try_join!(stopped, reboot).map(drop)
}
