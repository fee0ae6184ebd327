//! agent/controller/admission-policy.yaml, with everyone who writes to a Node.

use std::path::Path;

use k8s_openapi::api::core::v1::Node;
use kube::api::PatchParams;

use super::*;

/// The remedy that a refusal names.
const ROLE: &str = "gpu-node-agent-annotator";
const KEYS: [&str; 7] = [
    "notices",
    "settings",
    "brake",
    "health-drain",
    "health",
    "request",
    "cordoned-for",
];

async fn kubectl(bench: &Bench, line: &str) -> Result<String> {
    bench.kubectl(&Vec::from_iter(line.split(' ')), "").await
}

async fn grant(bench: &Bench, account: &str, role: &str) -> Result<()> {
    let binding = format!("{account}-{role} --clusterrole={role}");
    let line =
        format!("create clusterrolebinding {binding} --serviceaccount=kube-system:{account}");
    kubectl(bench, &line).await.map(drop)
}

async fn fleet(kubeconfig: &Path, arguments: &[&str]) -> Result<bench::Output> {
    let mut fleet = tokio::process::Command::new(agent_binary()?);
    fleet.arg("fleet").args(arguments);
    run(fleet.env("KUBECONFIG", kubeconfig), b"").await
}

#[tokio::test]
async fn the_policy_refuses_outsiders_and_nobody_else() -> Result<()> {
    let bench = &Bench::start().await?;
    let role = "create clusterrole nodes --verb=* --resource=nodes,nodes/status";
    kubectl(bench, role).await?;
    for (account, role) in [("outsider", "nodes"), ("administrator", "cluster-admin")] {
        kubectl(bench, &format!("create sa -n kube-system {account}")).await?;
        grant(bench, account, role).await?;
    }
    let outsider = kubeconfig_of(bench, "outsider").await?;
    let administrator = kubeconfig_of(bench, "administrator").await?;
    let nodes_of = async |path: &Path| {
        let client = Bench::connect(&std::fs::read_to_string(path)?).await?;
        anyhow::Ok(Api::<Node>::all(client))
    };
    let nodes = nodes_of(&outsider).await?;

    // Without the policy the outsider may write them, and the API server is slow to take it up.
    Beside::new(bench, "probe", "").await?;
    let dry = PatchParams::default().dry_run();
    let note = &annotations(json!({NOTICES: "{}"}));
    wait_for("the outsider's role", async || {
        Ok(nodes.patch("probe", &dry, note).await?)
    })
    .await?;
    let policy = repository().join("agent/controller/admission-policy.yaml");
    bench.apply(&std::fs::read_to_string(policy)?).await?;
    wait_for("the policy to hold", async || {
        refused(nodes.patch("probe", &dry, note).await, ROLE)
    })
    .await?;

    // The controller marks the Node, the daemon asks, the controller answers, the daemon drains.
    let controller = Controller::start(bench, Command::new(agent_binary()?), &[]).await?;
    let (node, _daemon) = watched(bench, "gpu", "").await?;
    let has = async |key: &str, words: &str| {
        let holds = |it: &Value| {
            let value = it["metadata"]["annotations"][format!("gpu-node-agent/{key}")].as_str();
            value.is_some_and(|value| value.contains(words))
        };
        node.wait_object(&format!("{words} in {key}"), holds).await
    };
    node.ordinary_pod("job", json!({})).await?;
    has("brake", "on").await?;
    node.xid(0, 119)?;
    has("health-drain", "allowed").await?;
    has("cordoned-for", "health").await?;
    node.finish("job").await?;
    has("health", "drained").await?;

    an_outsider_is_refused(&nodes).await?;
    let refusal = fleet(&outsider, &["clear", "gpu"]).await?;
    assert!(
        refusal.code == Some(1) && refusal.stderr.contains(ROLE),
        "{refusal:?}"
    );

    let (plain, administered) = (&Default::default(), nodes_of(&administrator).await?);
    for (settings, is_cordoned) in [(Some("health.action = 'notify'"), false), (None, true)] {
        let patch = annotations(json!({SETTINGS: settings}));
        administered.patch("gpu", plain, &patch).await?;
        node.wait_cordoned(is_cordoned).await?;
    }
    grant(bench, "outsider", ROLE).await?;
    wait_for("the granted role", async || {
        Ok(nodes.patch("probe", &dry, note).await?)
    })
    .await?;
    fleet(&outsider, &["clear", "gpu"]).await?.stdout_if_ok()?;
    node.wait_cordoned(false).await?;

    let provider = format!("aws:///us-west-2a/{}", node.instance.instance_id);
    node.patch(json!({"spec": {"providerID": provider}}))
        .await?;
    relay_a_notice(bench, &node.instance.instance_id).await?;
    node.wait_condition("SpotInterruption", "").await?;
    for log in [node.log(), controller.log()] {
        assert!(!log.contains(ROLE), "{log}");
    }
    Ok(())
}

/// `nodes` has every verb on Nodes. `gpu` has some of the annotations, and `probe` is spare.
async fn an_outsider_is_refused(nodes: &Api<Node>) -> Result<()> {
    let plain = &Default::default();
    for key in KEYS.map(|key| format!("gpu-node-agent/{key}")) {
        let patch = &annotations(json!({&key: "written"}));
        refused(nodes.patch("gpu", plain, patch).await, ROLE).context(key.clone())?;
        refused(nodes.patch_status("gpu", plain, patch).await, ROLE).context(key.clone())?;
        let new = json!({"metadata": {"name": "new", "annotations": {&key: "written"}}});
        let new = serde_json::from_value(new)?;
        refused(nodes.create(&Default::default(), &new).await, ROLE).context(key)?;
    }
    for removal in [json!({"gpu-node-agent/brake": null}), Value::Null] {
        refused(nodes.patch("gpu", plain, &annotations(removal)).await, ROLE)?;
    }

    let new = serde_json::from_value(json!({"metadata": {"name": "new"}}))?;
    nodes.create(&Default::default(), &new).await?;
    let own = json!({"team": "research"});
    let patch = Patch::Merge(json!({"metadata": {"labels": own, "annotations": own}}));
    nodes.patch("gpu", plain, &patch).await?;
    let spec = nodes.cordon("probe").await?.spec;
    assert_eq!(spec.and_then(|it| it.unschedulable), Some(true));
    nodes.uncordon("probe").await?;
    Ok(())
}
