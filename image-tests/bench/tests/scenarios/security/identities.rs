//! How far a node's identity, and the controller's, reach in the cluster.

use k8s_openapi::api::core::v1::{ConfigMap, Node, Pod};

use super::*;

pub async fn a_node_reaches_no_other_node_nor_a_gang_elsewhere(bench: &Bench) -> Result<()> {
    let (other, _daemon) = watched(bench, "other", "").await?;
    let member = json!({"metadata": {"labels": {GANG: "elsewhere"}}});
    other.ordinary_pod("other-job", member).await?;
    let taken = Beside::new(bench, "taken", "").await?;
    taken.ordinary_pod("taken-job", json!({})).await?;
    let client = Bench::connect(&bench.node_kubeconfig("taken")?).await?;
    let nodes = Api::<Node>::all(client.clone());
    let pods = Api::<Pod>::default_namespaced(client.clone());
    let tally = Api::<ConfigMap>::namespaced(client, "kube-system");

    let (plain, note) = (&Default::default(), &annotations(json!({NOTICES: "{}"})));
    nodes.patch("taken", plain, note).await?;
    refused(nodes.patch("other", plain, note).await, "taken")?;
    refused(nodes.patch_status("other", plain, note).await, "taken")?;
    refused(pods.patch_status("other-job", plain, note).await, "taken")?;
    refused(pods.evict("other-job", &Default::default()).await, "taken")?;
    let tally = tally.patch("gpu-node-agent-brake", plain, note).await;
    refused(tally, "taken")?;

    // Its two ways into a gang would be a label on a pod that it has, and a mirror pod.
    let label = Patch::Merge(json!({"metadata": {"labels": {GANG: "elsewhere"}}}));
    refused(pods.patch_status("taken-job", plain, &label).await, "label")?;
    let uid = &taken.object().await?["metadata"]["uid"];
    let mut mirror = bench::shell_pod("mirror", "");
    mirror["spec"]["nodeName"] = json!("taken");
    mirror["metadata"] = json!({
        "name": "mirror",
        "labels": {GANG: "elsewhere"},
        "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": "taken", "uid": uid, "controller": true}],
        "annotations": {
            "kubernetes.io/config.mirror": "hash",
            "gpu-node-agent/reason": "manual",
            "gpu-node-agent/deadline": in_seconds(600),
        },
    });
    let mirror = serde_json::from_value(mirror)?;
    pods.create(&Default::default(), &mirror).await?;
    let unmask = annotations(json!({"kubernetes.io/config.mirror": null}));
    let unmasked = pods.patch_status("mirror", plain, &unmask).await;
    ensure!(unmasked.is_err(), "the mirror pod became an ordinary one");
    ensure_undisturbed(&other, "other-job").await
}

pub async fn a_node_that_claims_an_instance_takes_no_notice_from_it(bench: &Bench) -> Result<()> {
    let instance = "i-0claimed";
    // Whichever way the relay orders them, the true one is neither first nor last.
    for name in ["claim-a", "claim-true", "claim-z"] {
        let spec = json!({"providerID": format!("aws:///us-west-2a/{instance}")});
        let node = serde_json::from_value(json!({"metadata": {"name": name}, "spec": spec}))?;
        let client = Bench::connect(&bench.node_kubeconfig(name)?).await?;
        let nodes = Api::<Node>::all(client);
        nodes.create(&Default::default(), &node).await?;
    }
    relay_a_notice(bench, instance).await?;
    let written = bench.nodes().get("claim-true").await?.metadata.annotations;
    ensure!(
        written.is_some_and(|it| it.contains_key(NOTICES)),
        "the notice went to another Node"
    );
    Ok(())
}

pub async fn nodes_that_refuse_a_notice_keep_it_from_no_other(bench: &Bench) -> Result<()> {
    // More than the relay writes to at once. All but the last have no room for another annotation.
    let instances = Vec::from_iter((0..=16).map(|number| format!("i-0f{number:02}")));
    let last = &instances[16];
    for name in &instances {
        let filler = "x".repeat(if name == last { 0 } else { (256 << 10) - 100 });
        let metadata = json!({"name": name, "annotations": {"filler": filler}});
        let spec = json!({"providerID": format!("aws:///us-west-2a/{name}")});
        let node = serde_json::from_value(json!({"metadata": metadata, "spec": spec}))?;
        bench.nodes().create(&Default::default(), &node).await?;
    }
    let detail = json!({
        "service": "EC2",
        "eventArn": "arn:aws:health:us-west-2::event/EC2/one",
        "eventTypeCode": "AWS_EC2_PERSISTENT_INSTANCE_RETIREMENT_SCHEDULED",
        "eventTypeCategory": "scheduledChange",
        "startTime": in_seconds(86_400),
    });
    let event = json!({
        "source": "aws.health",
        "detail-type": "AWS Health Event",
        "time": Timestamp::now(),
        "resources": instances,
        "detail": detail,
    });
    let (relay, queue) = relay_of(bench, &event).await?;
    wait_for("the last Node to have its notice", async || {
        let written = bench.nodes().get(last).await?.metadata.annotations;
        let log = relay.log();
        ensure!(written.is_some_and(|it| it.contains_key(NOTICES)), "{log}");
        ensure!(log.contains("Too long"), "no Node has refused: {log}");
        Ok(())
    })
    .await?;
    let is_deleted = queue.actions().iter().any(|it| it == "DeleteMessage");
    ensure!(!is_deleted, "the others will never get theirs");
    Ok(())
}

pub async fn the_controller_reads_no_secret_and_starts_no_pod(bench: &Bench) -> Result<()> {
    for (verb, resource, subresource, wanted) in [
        ("patch", "nodes", "", "true"),
        ("get", "secrets", "", "false"),
        ("list", "secrets", "", "false"),
        ("watch", "secrets", "", "false"),
        ("list", "configmaps", "", "false"),
        ("create", "pods", "", "false"),
        ("patch", "pods", "", "false"),
        ("create", "pods", "exec", "false"),
        ("get", "nodes", "proxy", "false"),
    ] {
        let asked = json!({"namespace": "kube-system", "verb": verb, "resource": resource, "subresource": subresource});
        let review = json!({
            "apiVersion": "authorization.k8s.io/v1",
            "kind": "SubjectAccessReview",
            "spec": {
                "user": "system:serviceaccount:kube-system:gpu-node-agent-controller",
                "groups": ["system:authenticated", "system:serviceaccounts"],
                "resourceAttributes": asked,
            },
        });
        let create = ["create", "-f-", "-o", "jsonpath={.status.allowed}"];
        let allowed = bench.kubectl(&create, &review.to_string()).await?;
        ensure!(allowed == wanted, "{asked}: {allowed}");
    }
    Ok(())
}
