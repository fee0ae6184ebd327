//! However user data sets a proxy, a node that joins also drains.
//!
//! Only one route to the API server works in each scenario, and it is kubelet's.

use std::time::Duration;

use anyhow::Result;
use bench::{Bench, Node, NodeSpec};
use stand_ins::Proxy;

use super::{ENCODED, guarded};

const DROP_IN: &str = "/etc/systemd/system/kubelet.service.d/proxy.conf";

struct Scene {
    bench: Bench,
    node: Node,
    proxy: Proxy,
    /// The proxy's, with its password.
    url: String,
}

impl Scene {
    /// The proxy refuses the API server, as one outside the VPC does a private endpoint.
    async fn new() -> Result<Self> {
        let bench = Bench::start().await?;
        let proxy = guarded(Proxy::serve(bench.listener()?));
        Ok(Self {
            node: bench.node(NodeSpec::default()).await?,
            url: format!("http://{ENCODED}@{}", proxy.address()),
            bench,
            proxy,
        })
    }

    /// Lets the proxy reach the API server, and returns the command that keeps the node from it.
    fn close_the_direct_route(&self) -> String {
        let endpoint = self.bench.endpoint();
        self.proxy.allow(&endpoint, &endpoint);
        let address = endpoint.replace("https://", "");
        format!("ip route add unreachable {address}")
    }

    async fn boot(&mut self, before: &str, after: &str) -> Result<()> {
        let call = self.bench.bootstrap_command("");
        let script = format!("#!/bin/bash\nset -e\n{before}\n{call}\n{after}\n");
        self.node.boot(script).await
    }

    async fn joins_and_drains(&self) -> Result<()> {
        let node = &self.node;
        node.wait_cloud_init().await?;
        node.wait_ready().await?;
        node.wait_entry(&["STEP=watching"]).await?;
        node.sh("gpu-node-agent doctor").await?;
        node.metadata.spot_notice(Duration::from_secs(120));
        node.wait_entry(&["STEP=cordon"]).await?;
        node.wait_entry(&["STEP=drained"]).await?;
        let everything = "journalctl -t gpu-node-agent -o export; gpu-node-agent status; \
                          gpu-node-agent init --resume --dry-run 2>&1; \
                          gpu-node-agent doctor --bundle /tmp/b.tar.gz 2>&1 || true; \
                          tar -xzOf /tmp/b.tar.gz";
        let printed = node.sh(everything).await?;
        assert_eq!(printed.lines().find(|it| it.contains("hunter2")), None);
        Ok(())
    }
}

#[tokio::test]
async fn a_proxy_that_kubelet_never_got_is_not_used_for_the_cluster() -> Result<()> {
    let mut scene = Scene::new().await?;
    let url = &scene.url;
    let before = format!(
        "printf '%s\\n' HTTPS_PROXY={url} 'export HTTPS_PROXY={url}' >>/etc/environment\n\
         export https_proxy={url}"
    );
    scene.boot(&before, "").await?;
    scene.joins_and_drains().await?;
    assert_eq!(scene.proxy.take(), []);
    let variables = "cat /proc/$(systemctl show --value -p MainPID gpu-node-agent-watch)/environ";
    let variables = scene.node.sh(variables).await?;
    assert!(variables.contains(&format!("HTTPS_PROXY={}", scene.url)));

    // Whatever puts an address into a message, the journal's fields lack its password.
    let call = scene.bench.bootstrap_command(&format!(
        "--dry-run HTTPS_PROXY={0} --ip-family {0}",
        scene.url.replace("http://", "")
    ));
    assert_eq!(scene.node.exec(&["sh", "-c", &call]).await?.code, Some(2));
    let failure = scene.node.wait_entry(&["STEP=failed"]).await?;
    assert!(failure.field("ERROR").contains("REDACTED@"));
    // systemd's own entries about our units count too.
    let entries = scene.node.journal(&[]).await?;
    let values = entries.iter().flat_map(|entry| &entry.fields);
    let mut values = values.filter(|(name, _)| *name != "_CMDLINE");
    assert_eq!(values.find(|(_, value)| value.contains("hunter2")), None);
    Ok(())
}

#[tokio::test]
async fn kubelets_environment_file_is_read_as_systemd_reads_it() -> Result<()> {
    let mut scene = Scene::new().await?;
    // systemd drops the line with `export`, and journals it.
    let before = format!(
        "{}\ncat >>/etc/environment <<'END'\nhttps_proxy=\"{url}\"\nexport HTTPS_PROXY={url}1\nEND\n\
         printf '[Service]\\nEnvironmentFile=/etc/environment\\n' >{DROP_IN}",
        scene.close_the_direct_route(),
        url = scene.url
    );
    scene.boot(&before, "").await?;
    scene.joins_and_drains().await
}

#[tokio::test]
async fn a_drop_in_for_kubelet_alone_is_followed_though_it_comes_after_the_join() -> Result<()> {
    let mut scene = Scene::new().await?;
    let after = format!(
        "until journalctl -t gpu-node-agent -o export | grep -q 'cannot reach the API server'; do sleep 0.2; done\n\
         cat >{DROP_IN} <<'END'\n[Service]\nEnvironment=\"HTTPS_PROXY={}\"\nEND\n\
         systemctl daemon-reload\nsystemctl restart kubelet",
        scene.url.replace('%', "%%")
    );
    scene.boot(&scene.close_the_direct_route(), &after).await?;
    scene.joins_and_drains().await
}

#[tokio::test]
async fn a_node_configs_environment_is_followed_with_kubelets_own_on_top() -> Result<()> {
    let mut scene = Scene::new().await?;
    let hook = format!(
        "#cloud-config\nbootcmd: [{}]",
        scene.close_the_direct_route()
    );
    let user_data = format!(
        "MIME-Version: 1.0\nContent-Type: multipart/mixed; boundary=\"//\"\n\n\
         --//\nContent-Type: text/cloud-config\n\n{hook}\n\
         --//\nContent-Type: application/node.eks.aws\n\n{}  instance:\n    environment:\n      \
         default: {{HTTPS_PROXY: '{}', NO_PROXY: '*'}}\n      \
         kubelet: {{NO_PROXY: '.internal,'}}\n--//--\n",
        scene.bench.node_config(),
        scene.url
    );
    scene.node.boot(user_data).await?;
    scene.joins_and_drains().await
}
