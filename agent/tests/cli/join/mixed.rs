//! A call of bootstrap.sh beside a NodeConfig.

use serde_json::json;
use stand_ins::Fault;

use super::again::{config_unit, reboot, run_unit};
use super::effective::Kubelet;
use super::{ENDPOINT, NODE_CONFIG, SCRIPT, bootstrap, ca, fragment, g4dn, mime, node_config};
use crate::node::Node;

const CALL: (&str, &str) = (SCRIPT, "#!/bin/bash\n/etc/eks/bootstrap.sh heron");
const OWN: &str = "instance: {localStorage: {strategy: RAID0}}\n\
    kubelet:\n  flags: ['--node-labels=pool=new']\n  \
    config: {maxPods: 17, registerWithTaints: [{key: gpu, effect: NoSchedule}]}";
const OLD: [&str; 2] = [
    "--kubelet-extra-args",
    "--max-pods 110 --node-labels=pool=old,called=yes --register-with-taints=old:NoSchedule",
];

#[track_caller]
fn assert_both_count(node: &Node) {
    let kubelet = Kubelet::of(node);
    assert_eq!(
        json!([kubelet.labels, kubelet.taints, kubelet.config["maxPods"]]),
        json!([{"pool": "new", "called": "yes"}, ["gpu:NoSchedule"], 17])
    );
    let plan = node.run(&["init", "--resume", "--dry-run"]).exits(0).stdout;
    assert!(plan.contains("setup-local-disks raid0"), "{plan}");
}

#[test]
fn the_node_config_stands_over_the_call_on_every_boot() {
    // The call completes the second.
    for config in [node_config(OWN), fragment(OWN)] {
        let node = g4dn();
        node.metadata
            .set_user_data(mime(&[CALL, (NODE_CONFIG, &config)]));
        config_unit(&node).exits(0);
        bootstrap(&node, &OLD).exits(0).says("maxPods stands");
        assert_both_count(&node);
        run_unit(&node).exits(0);
        reboot(&node);
        assert_both_count(&node);

        let changed = config.replace("maxPods: 17", "maxPods: 18");
        node.metadata
            .set_user_data(mime(&[CALL, (NODE_CONFIG, &changed)]));
        reboot(&node);
        let kubelet = Kubelet::of(&node);
        assert_eq!(
            json!([kubelet.config["maxPods"], kubelet.labels["called"]]),
            json!([18, "yes"])
        );
    }
}

#[test]
fn so_does_one_that_the_script_gave_to_init() {
    let node = g4dn();
    node.metadata.set_user_data(mime(&[CALL]));
    node.write("/root/node.yaml", node_config(OWN));
    node.run(&["init", "-c", "file:///root/node.yaml"]).exits(0);
    bootstrap(&node, &OLD).exits(0);
    reboot(&node);
    assert_both_count(&node);
}

#[test]
fn a_node_config_that_the_call_could_not_read_counts_from_the_run_phase() {
    let node = g4dn();
    node.metadata
        .set_user_data(mime(&[CALL, (NODE_CONFIG, &node_config(OWN))]));
    node.metadata.fail("user-data", 1, Fault::Status(403));
    bootstrap(&node, &OLD).exits(0).says("cannot look for");
    run_unit(&node).exits(0);
    assert_both_count(&node);
}

#[test]
fn a_call_for_an_earlier_cluster_leaves_nothing_of_that_cluster() {
    let node = g4dn();
    node.metadata
        .set_user_data(mime(&[CALL, (NODE_CONFIG, &node_config(""))]));
    let (ca, old) = (ca(), "--apiserver-endpoint=https://old.example");
    node.run(&[
        "bootstrap",
        "old",
        old,
        "--b64-cluster-ca",
        &ca,
        "--dns-cluster-ip=10.9.0.10",
    ])
    .exits(0)
    .says("and not \"old\"");
    let kubelet = Kubelet::of(&node);
    assert_eq!(
        kubelet.kubeconfig(&node)["clusters"][0]["cluster"]["server"],
        ENDPOINT
    );
    assert_eq!(kubelet.config["clusterDNS"], json!(["172.20.0.10"]));
}

#[test]
fn the_host_name_is_read_as_kubelet_reads_it() {
    let node = g4dn();
    for (flags, name) in [
        (
            "--hostname-override=",
            node.instance.private_dns_name.as_str(),
        ),
        (
            "--hostname-override=a --hostname-override=' '",
            &node.instance.private_dns_name,
        ),
        ("--hostname-override ' Mine '", "mine"),
    ] {
        let arguments = ["--kubelet-extra-args", flags, "--dry-run", "--output=json"];
        assert_eq!(
            bootstrap(&node, &arguments).exits(0).json()["node_name"],
            name
        );
        bootstrap(&node, &arguments[..2]).exits(0);
        let kubelet = Kubelet::of(&node);
        let given = kubelet.flag("hostname-override").unwrap();
        assert_eq!(given.trim().to_lowercase(), name);
    }
}

#[test]
fn an_expression_stands_too_and_an_edit_that_the_call_undoes_is_named() {
    let (node, environment) = (g4dn(), "/etc/eks/kubelet/environment");
    let config = node_config("kubelet: {maxPodsExpression: '50'}");
    node.metadata
        .set_user_data(mime(&[CALL, (NODE_CONFIG, &config)]));
    config_unit(&node).exits(0);
    node.write(
        environment,
        node.read(environment).replace('\n', " --v=4\n"),
    );
    bootstrap(&node, &[&OLD[..], &["--use-max-pods=false"]].concat())
        .exits(0)
        .says("edit to this file is lost");
    assert_eq!(Kubelet::of(&node).config["maxPods"], 50);
}
