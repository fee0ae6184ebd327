//! Managed node groups, whose user data does not name the cluster.

use serde_json::json;
use stand_ins::{ALWAYS, Fault, Instance};

use super::again::{config_unit, reboot, run_unit};
use super::effective::{self, Kubelet};
use super::{ENDPOINT, SCRIPT, aws, fragment, g4dn, image, init, mime, refused};
use crate::node::{Node, eventually};

const UNLEARNED: &str = "without the node group's labels and taints";

fn member() -> Instance {
    let mut instance = Instance {
        describe_cluster: Some(aws::cluster()),
        ..Instance::default()
    };
    instance.join_node_group("heron", "trainers");
    instance
}

fn with_permission() -> Node {
    image(Instance {
        describe_nodegroup: Some(json!({
            "nodegroupName": "trainers",
            "labels": {"team": "vision", "tier": "a", "kubernetes.io/role": "gpu"},
            "taints": [
                {"key": "gpu", "value": "yes", "effect": "NO_SCHEDULE"},
                {"key": "shared", "effect": "PREFER_NO_SCHEDULE"},
            ],
        })),
        ..member()
    })
}

#[test]
fn empty_user_data_joins_by_the_tags_and_rejoins_without_aws() {
    let node = image(member());
    config_unit(&node)
        .exits(0)
        .says(UNLEARNED)
        .says("allow eks:DescribeNodegroup");
    run_unit(&node).exits(0);
    let kubelet = Kubelet::of(&node);
    let kubeconfig = kubelet.kubeconfig(&node);
    assert_eq!(kubeconfig["clusters"][0]["cluster"]["server"], ENDPOINT);
    assert_eq!(kubeconfig["users"][0]["user"]["exec"]["args"][2], "heron");
    assert_eq!(kubelet.config["clusterDNS"], json!(["10.100.0.10"]));
    assert_eq!(kubelet.labels["eks.amazonaws.com/nodegroup"], "trainers");
    assert_eq!(
        kubelet.labels["eks.amazonaws.com/capacityType"],
        "ON_DEMAND"
    );

    let joined = node.files();
    node.aws
        .fail("*", ALWAYS, Fault::Error(403, "AccessDenied"));
    reboot(&node);
    assert!(node.files() == joined);
}

#[test]
fn the_groups_labels_and_taints_go_beneath_a_partial_node_configs() {
    let node = with_permission();
    let own = "kubelet:\n  flags: [--node-labels=tier=b]\n  config:\n    registerWithTaints:\n    \
               - {key: gpu, value: mine, effect: NoSchedule}\n    - {key: own, effect: NoExecute}";
    let run = init(&node, fragment(own))
        .exits(0)
        .says("kubernetes.io/role");
    assert!(!run.stderr.contains(UNLEARNED));
    let kubelet = Kubelet::of(&node);
    assert_eq!(
        [&kubelet.labels["team"], &kubelet.labels["tier"]],
        ["vision", "b"]
    );
    assert!(!kubelet.labels.contains_key("kubernetes.io/role"));
    assert_eq!(
        kubelet.taints,
        [
            "shared=:PreferNoSchedule",
            "gpu=mine:NoSchedule",
            "own=:NoExecute"
        ]
    );
}

#[test]
fn there_is_no_warning_when_the_user_data_has_both_labels_and_taints() {
    for (flags, warns) in [
        ("--node-labels=a=b", true),
        (
            "--node-labels=a=b --register-with-taints=a:NoSchedule",
            false,
        ),
    ] {
        let run = init(
            &image(member()),
            fragment(&format!("kubelet: {{flags: ['{flags}']}}")),
        );
        assert_eq!(run.exits(0).stderr.contains(UNLEARNED), warns, "{flags}");
    }
}

#[test]
fn the_tags_complete_only_their_own_cluster() {
    let node = image(member());
    refused(&node, "spec.cluster.cidr is missing", || {
        init(&node, fragment("cluster: {name: another}"))
    });
    init(&node, fragment("cluster: {name: heron}")).exits(0);
    assert_eq!(
        Kubelet::of(&node).config["clusterDNS"],
        json!(["10.100.0.10"])
    );
}

#[test]
fn tags_that_come_late_are_waited_for() {
    let node = g4dn();
    config_unit(&node).exits(0);
    std::thread::scope(|scope| {
        let run = scope.spawn(|| run_unit(&node));
        eventually("a second try", || {
            (node.aws.actions().len() > 2).then_some(())
        });
        node.aws.describe(&member());
        run.join().unwrap().exits(0);
    });
    assert_eq!(
        Kubelet::of(&node).labels["eks.amazonaws.com/nodegroup"],
        "trainers"
    );
}

#[test]
fn where_the_tags_cannot_help_the_error_says_why() {
    let node = g4dn();
    refused(&node, "this instance has no eks:cluster-name tag", || {
        run_unit(&node).says("managed node group with a custom AMI")
    });
    let node = image(member());
    node.aws.fail(
        "DescribeInstances",
        1,
        Fault::Error(403, "UnauthorizedOperation"),
    );
    refused(&node, "allow ec2:DescribeInstances", || run_unit(&node));
    node.aws.fail(
        "DescribeCluster",
        1,
        Fault::Error(403, "AccessDeniedException"),
    );
    run_unit(&node)
        .exits(1)
        .says("allow eks:DescribeCluster")
        .says("managed node group");
}

#[test]
fn a_script_from_al2_keeps_its_files_and_hears_that_nothing_calls_bootstrap() {
    let node = image(member());
    let script = "#!/bin/bash\n# Runs before nodeadm init\nsed -i '/^set -o errexit/a USE_MAX_PODS=false' /etc/eks/bootstrap.sh";
    node.metadata.set_user_data(mime(&[(SCRIPT, script)]));
    config_unit(&node)
        .exits(0)
        .says("EKS does not call /etc/eks/bootstrap.sh");
    let legacy = "/etc/kubernetes/kubelet/kubelet-config.json";
    let mut config = effective::read_json(&node, legacy);
    config["registryPullQPS"] = json!(20);
    node.write(legacy, config.to_string());
    node.write("/etc/containerd/config.d/a.toml", "oom_score = -7");
    run_unit(&node).exits(0);
    assert_eq!(Kubelet::of(&node).config["registryPullQPS"], 20);
    assert_eq!(effective::containerd_toml(&node)["oom_score"], -7);
}

#[test]
fn a_failed_call_of_bootstrap_is_not_made_good_without_its_taints() {
    let node = image(member());
    node.metadata.set_user_data(
        "#!/bin/bash\n/etc/eks/bootstrap.sh heron --kubelet-extra-args --register-with-taints=a:Typo\n",
    );
    config_unit(&node).exits(0);
    refused(&node, "no call of bootstrap.sh has succeeded", || {
        run_unit(&node)
    });
    assert!(node.aws.actions().is_empty());
}
