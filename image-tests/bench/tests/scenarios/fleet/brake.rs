//! One bad driver on every node.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bench::{NodeSpec, shell_pod};
use serde_json::json;

use super::*;

const FOR_REPAIR: &str = "AcceleratedHardwareReady";

/// The settings that lead to a webhook, and what it gets.
async fn webhook() -> Result<(String, Arc<Mutex<Vec<Value>>>)> {
    let posts = Arc::new(Mutex::new(Vec::new()));
    let seen = posts.clone();
    let take = axum::routing::post(async move |axum::Json(body): axum::Json<Value>| {
        seen.lock().unwrap().push(body)
    });
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let settings = format!("webhook.url = 'http://{}/'", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, axum::Router::new().route("/", take)).into_future());
    Ok((settings, posts))
}

/// Waits until this many nodes are stopping their job, and returns the others.
async fn wait_drains(nodes: &[Beside], count: usize) -> Result<Vec<&Beside>> {
    wait_for(&format!("{count} drains"), async || {
        let mut spared = Vec::new();
        for node in nodes {
            if !node.is_stopping(&node.name).await? {
                spared.push(node);
            }
        }
        let drains = nodes.len() - spared.len();
        ensure!(drains == count, "there are {drains}");
        Ok(spared)
    })
    .await
}

#[tokio::test]
async fn xid_119_on_ten_nodes_cordons_ten_and_drains_two() -> Result<()> {
    let bench = &Bench::start().await?;
    let (settings, posts) = webhook().await?;
    let (nodes, _daemons) = ten_nodes(bench, &settings).await?;
    let address = bench.listener()?.local_addr()?.to_string();
    let mut replicas = vec![
        controller(bench, &["--metrics-listen", &address]).await?,
        controller(bench, &[]).await?,
    ];
    for node in &nodes {
        node.pod(&node.name, json!({})).await?;
        wait_marked(node).await?;
    }
    for node in &nodes {
        node.xid(0, 119)?;
    }
    let status = wait_health(bench, json!({"evacuating": 2, "waiting": 8})).await?;
    let spared = wait_drains(&nodes, 2).await?;
    for node in &nodes {
        assert!(node.is_cordoned().await?);
    }
    for node in &spared {
        node.wait_event("NodeWaiting", "fleet resume").await?;
        assert_eq!(
            node.condition("AcceleratorsHealthy").await?["status"],
            "False"
        );
        assert_ne!(node.condition(FOR_REPAIR).await?["status"], "False");
        let is_out = |status: &Value| status["phase"] == "quarantined";
        node.wait_status("that it is out of service", is_out)
            .await?;
    }
    assert_eq!(status["nodes"][0]["name"], spared[0].name);
    assert_eq!(status["nodes"][9]["drain"], "draining");
    assert_eq!(status["nodes"][9]["agent"], env!("CARGO_PKG_VERSION"));
    let text = fleet(bench, &["status"], "").await?.stdout_if_ok()?;
    println!("{text}");
    assert!(text.contains("Brake:    ON since") && text.contains("with 8 waiting"));

    replicas[0].wait_log("the brake is on").await?;
    let page = reqwest::get(format!("http://{address}/metrics")).await?;
    let page = page.text().await?;
    for series in ["on 1", "cap 2", "drains 2", "waiting_nodes 8"] {
        assert!(
            page.contains(&format!("\ngpu_node_agent_brake_{series}\n")),
            "{page}"
        );
    }
    wait_for("each post, once", async || {
        let posts = posts.lock().unwrap();
        let count = |kind, action| {
            let is_one = |it: &&Value| it["kind"] == kind && it["action"] == action;
            posts.iter().filter(is_one).count()
        };
        let counts = [("fault", "drain"), ("fault", "wait"), ("brake", "wait")];
        let counts = counts.map(|(kind, action)| count(kind, action));
        ensure!((counts, posts.len()) == ([2, 8, 1], 11), "{posts:?}");
        Ok(())
    })
    .await?;

    // A restart forgets nothing, and a notice never waits.
    replicas = vec![controller(bench, &[]).await?];
    replicas[0].wait_log("the brake is on").await?;
    spared[0].metadata.spot_notice(Duration::from_secs(3600));
    spared[0].wait_stopping(&spared[0].name).await?;
    wait_drains(&nodes, 3).await?;

    let outcome = report(bench, "resume").await?;
    let counts = ["freed", "waiting"].map(|list| outcome[list].as_array().map(Vec::len));
    assert_eq!(counts, [Some(2), Some(6)], "{outcome}");
    let status = wait_health(bench, json!({"evacuating": 4, "waiting": 6})).await?;
    assert_eq!(status["brake"]["on"], true);

    // A controller that is only down keeps its brake.
    replicas.clear();
    let mut stuck = shell_pod("controller", "");
    stuck["metadata"]["labels"] = json!({"app.kubernetes.io/name": "gpu-node-agent-controller"});
    bench.create_pod(stuck).await?;
    let refusal = fleet(bench, &["resume"], "").await?;
    assert_eq!(refusal.code, Some(1));
    assert!(refusal.stderr.contains("default/controller"), "{refusal:?}");
    wait_health(bench, json!({"evacuating": 4, "waiting": 6})).await?;

    bench.kubectl(&["delete", "pod", "controller"], "").await?;
    assert_eq!(report(bench, "resume").await?["controller"], false);
    let status = wait_health(bench, json!({"evacuating": 10})).await?;
    assert_eq!(status["summary"]["marked"], 0);
    wait_drains(&nodes, 10).await.map(drop)
}

#[tokio::test]
async fn a_controller_that_has_lost_its_config_map_has_nodes_wait_until_it_is_back() -> Result<()> {
    let bench = &Bench::start().await?;
    let _controller = controller(bench, &[]).await?;
    let (node, _daemon) = fit_node(bench, "gpu", "").await?;
    wait_marked(&node).await?;
    let revoke = [
        "delete",
        "-n",
        "kube-system",
        "rolebinding",
        "gpu-node-agent-controller",
    ];
    bench.kubectl(&revoke, "").await?;
    node.xid(0, 119)?;
    wait_health(bench, json!({"waiting": 1})).await?;
    Controller::kubeconfig(bench).await?;
    wait_health(bench, json!({"evacuating": 1})).await.map(drop)
}

#[tokio::test]
async fn a_node_that_fails_its_gate_asks_before_it_is_offered_to_repair() -> Result<()> {
    let bench = &Bench::start().await?;
    let _controller = controller(bench, &["--max-health-drains", "1"]).await?;
    let (first, _daemon) = fit_node(bench, "first", "").await?;
    wait_marked(&first).await?;
    first.xid(0, 119)?;
    wait_health(bench, json!({"evacuating": 1})).await?;

    let mut spec = NodeSpec::of_type("g4dn.12xlarge");
    spec.machine = spec.machine.without_gpu(3);
    let mut node = bench.node(spec).await?;
    node.boot(bench.bootstrap_script("")).await?;
    node.wait_entry(&["STEP=health", "STANDING=waiting"])
        .await?;
    let condemned = ["STEP=health", "STANDING=condemned"];
    assert!(node.journal(&condemned).await?.is_empty());

    fleet(bench, &["resume"], "").await?.stdout_if_ok()?;
    node.wait_entry(&condemned).await.map(drop)
}
