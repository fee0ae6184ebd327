//! User data of several parts on a whole node: hooks, mirrors, a leftover call, and no cluster at all.

use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use axum::Router;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::IntoResponse;
use bench::{Bench, NodeSpec, https_front, shell_pod};
use serde_json::json;

use super::{joined, mime};

/// `reader:secret`.
const LOGIN: &str = "Basic cmVhZGVyOnNlY3JldA==";

type Asked = Arc<Mutex<Vec<String>>>;

/// An empty registry behind HTTPS and a login, and the paths that it was asked for with that login.
async fn mirror(bench: &Bench) -> Result<(String, Asked)> {
    let asked = Asked::default();
    let log = asked.clone();
    let answer = async move |uri: Uri, headers: HeaderMap| {
        if headers
            .get("authorization")
            .is_none_or(|given| given != LOGIN)
        {
            let challenge = [("www-authenticate", "Basic realm=\"mirror\"")];
            return (StatusCode::UNAUTHORIZED, challenge).into_response();
        }
        log.lock().unwrap().push(uri.path().to_owned());
        StatusCode::NOT_FOUND.into_response()
    };
    let listener = bench.listener()?;
    let url = format!("http://{}", listener.local_addr()?);
    listener.set_nonblocking(true)?;
    let listener = tokio::net::TcpListener::from_std(listener)?;
    tokio::spawn(axum::serve(listener, Router::new().fallback(answer)).into_future());
    Ok((https_front(bench, &url).await?, asked))
}

#[tokio::test]
async fn a_hook_a_mirror_and_a_leftover_call_outlast_a_reboot_on_containerd_1() -> Result<()> {
    outlast_a_reboot(1).await
}

#[tokio::test]
async fn a_hook_a_mirror_and_a_leftover_call_outlast_a_reboot_on_containerd_2() -> Result<()> {
    outlast_a_reboot(2).await
}

async fn outlast_a_reboot(containerd: u8) -> Result<()> {
    let bench = Bench::start().await?;
    let spec = NodeSpec {
        containerd,
        ..NodeSpec::default()
    };
    let mut node = bench.node(spec).await?;
    let (url, asked) = mirror(&bench).await?;
    let (host, call) = (url.replace("https://", ""), bench.bootstrap_command(""));
    let plugin = ["grpc.v1.cri", "cri.v1.runtime"][usize::from(containerd) - 1];
    let hook = format!(
        "#!/bin/bash\ncat >>/etc/containerd/config.toml <<END
[plugins.'io.containerd.{plugin}'.containerd.runtimes.hooked]\nruntime_type = 'a.b.v1'\nEND"
    );
    let registry = "plugins.'io.containerd.grpc.v1.cri'.registry";
    let script = format!(
        "#!/bin/bash -e\ncat >/etc/containerd/config.d/mirror.toml <<END
[{registry}.mirrors.'images.example']\nendpoint = ['{url}']
[{registry}.configs.'{host}'.tls]\nca_file = '/etc/kubernetes/pki/ca.crt'
[{registry}.configs.'{host}'.auth]\nusername = 'reader'\npassword = 'secret'
[plugins.'io.containerd.grpc.v1.cri'.containerd]\ndiscard_unpacked_layers = false\nEND\n{call}"
    );
    let config = bench.node_config() + "  kubelet: {flags: [--node-labels=pool=training]}";
    node.boot(mime(&[
        ("text/cloud-boothook", hook),
        ("text/x-shellscript", script),
        ("application/node.eks.aws", config),
    ]))
    .await?;

    for boot in ["first", "second"] {
        let object = joined(&node, boot).await?;
        assert_eq!(object["metadata"]["labels"]["pool"], "training");
        let config = node.read("/etc/containerd/config.toml").await?;
        assert_eq!(config.matches("hooked]").count(), 1, "{config}");
        let mut pod = shell_pod(&format!("pull-{boot}"), "");
        pod["spec"]["containers"][0]["image"] = json!(format!("images.example/{boot}:1"));
        pod["spec"]["containers"][0]["imagePullPolicy"] = json!("Always");
        bench.create_pod(pod).await?;
        node.wait_for("a pull from the mirror", async || {
            let asked = asked.lock().unwrap();
            ensure!(
                asked.contains(&format!("/v2/{boot}/manifests/1")),
                "{asked:?}"
            );
            Ok(())
        })
        .await?;
        if boot == "first" {
            node.reboot().await?;
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_managed_groups_node_joins_with_no_user_data() -> Result<()> {
    let bench = Bench::start().await?;
    let mut spec = NodeSpec::default();
    spec.instance.join_node_group(Bench::CLUSTER, "trainers");
    spec.instance.describe_nodegroup = Some(json!({
        "nodegroupName": "trainers",
        "labels": {"team": "vision"},
        "taints": [{"key": "gpu", "effect": "NO_SCHEDULE"}],
    }));
    let mut node = bench.node(spec).await?;
    node.boot("").await?;
    let object = joined(&node, "first-boot").await?;
    let labels = &object["metadata"]["labels"];
    assert_eq!(
        [&labels["team"], &labels["eks.amazonaws.com/nodegroup"]],
        ["vision", "trainers"]
    );
    assert_eq!(
        object["spec"]["taints"],
        json!([{"key": "gpu", "effect": "NoSchedule"}])
    );
    node.reboot().await?;
    joined(&node, "second-boot").await.map(drop)
}
