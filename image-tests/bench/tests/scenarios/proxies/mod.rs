//! The agent takes the routes that kubelet takes, and keeps a proxy's password to itself.

mod like_go;
mod on_a_node;

use std::time::Duration;

use anyhow::{Result, ensure};
use bench::{Bench, Beside, run, wait_for};
use serde_json::{Value, json};
use stand_ins::{Passage, Proxy};

/// As an address holds it, and as the proxy must get it.
const ENCODED: &str = "corp%5Cme:hunter2%40%2F%3A%25";
const DECODED: &str = "corp\\me:hunter2@/:%";

fn guarded(proxy: Proxy) -> Proxy {
    proxy.require(DECODED);
    proxy
}

#[tokio::test]
async fn the_daemon_drains_and_calls_its_webhook_through_a_proxy_with_no_scheme() -> Result<()> {
    let (bench, proxy) = (Bench::start().await?, guarded(Proxy::start()));
    let (sender, mut posts) = tokio::sync::mpsc::unbounded_channel();
    let hook = axum::routing::post(async move |axum::Json(body): axum::Json<Value>| {
        sender.send(body).unwrap();
    });
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let (hook_url, real) = ("http://hooks.example/", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, axum::Router::new().route("/", hook)).into_future());
    proxy.allow(hook_url, &format!("http://{real}"));
    proxy.allow(&bench.endpoint(), &bench.endpoint());

    let node = Beside::new(&bench, "a", &format!("[webhook]\nurl = '{hook_url}'")).await?;
    node.pod("job", json!({})).await?;
    // What the script that called bootstrap.sh had exported, and the daemon's unit lacks.
    let address = format!("{ENCODED}@{}", proxy.address());
    let saved = json!({"format": 1, "state": {"variables": {"http_proxy": address}}});
    let path = "var/lib/gpu-node-agent/bootstrap-inputs.json";
    node.write(path, &saved.to_string())?;
    let mut command = node.command(&["watch", "--log-level", "debug"]);
    command.env("HTTPS_PROXY", &address);
    command.env("NO_PROXY", ".internal, ,");
    let watch = bench.spawn("watch", &command)?;

    node.metadata.spot_notice(Duration::from_secs(120));
    node.wait_stopping("job").await?;
    let post = tokio::time::timeout(bench::PATIENCE, posts.recv()).await?;
    assert_eq!(post.unwrap()["kind"], "spot_interruption");
    assert!(proxy.take().iter().any(|it| it.target.ends_with(":443")));
    assert!(!watch.log().contains("hunter2"));
    Ok(())
}

#[tokio::test]
async fn the_relay_follows_the_nodes_through_a_proxy() -> Result<()> {
    let (bench, proxy) = (Bench::start().await?, guarded(Proxy::start()));
    let node = Beside::new(&bench, "a", "").await?;
    let queue = "https://sqs.us-west-2.amazonaws.com/111122223333/q";
    let mut command = node.command(&["relay", "--queue-url", queue]);
    command
        .env("KUBECONFIG", bench.admin_kubeconfig())
        .env("https_proxy", format!("{ENCODED}@{}", proxy.address()))
        .env("no_proxy", "example.com,");
    let _relay = bench.spawn("relay", &command)?;
    let expected = Passage {
        target: format!("{}:443", bench.endpoint().replace("https://", "")),
        credentials: Some(DECODED.into()),
    };
    wait_for("the relay to ask the proxy", async || {
        ensure!(proxy.take().contains(&expected));
        Ok(())
    })
    .await
}

#[tokio::test]
async fn doctor_names_the_proxy_that_refuses_and_passes_through_one_that_does_not() -> Result<()> {
    let (bench, proxy) = (Bench::start().await?, guarded(Proxy::start()));
    let node = Beside::new(&bench, "a", "").await?;
    let examine = async |address: String| -> Result<Value> {
        let mut command = node.command(&["doctor", "--output", "json"]);
        command.env("HTTPS_PROXY", address);
        let output = run(&mut command.into(), b"").await?;
        assert!(!(output.stderr + &output.stdout).contains("hunter2"));
        let report: Value = serde_json::from_str(&output.stdout)?;
        let links = report["checks"].as_array().unwrap().iter();
        let by_name = |link: &Value| (link["name"].as_str().unwrap().to_owned(), link.clone());
        Ok(links.map(by_name).collect())
    };
    let links = examine(format!("me:hunter2@{}", proxy.address())).await?;
    assert_eq!(links["ca"]["status"], "fail");
    let named = format!("through the proxy http://{}", proxy.address());
    assert!(links["ca"]["message"].to_string().contains(&named));

    proxy.allow(&bench.endpoint(), &bench.endpoint());
    let links = examine(format!("{ENCODED}@{}", proxy.address())).await?;
    let statuses = ["route", "ca", "authentication"].map(|name| &links[name]["status"]);
    assert_eq!(statuses, ["skipped", "pass", "pass"]);
    Ok(())
}
