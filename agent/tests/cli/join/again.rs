//! The boot's two phases, reboots, new inputs, and runs that are killed.

use std::fs;

use stand_ins::{ALWAYS, Fault, Instance};

use super::effective::{self, Kubelet};
use super::{NODE_CONFIG, SCRIPT, bootstrap, fragment, g4dn, init, mime, node_config, refused};
use crate::node::{AGENT, Node, Run};

const MARKER: &str = "/run/nodeadm/init";
const ENVIRONMENT: &str = "/etc/eks/kubelet/environment";
const SETTINGS: &str = "/run/gpu-node-agent/user-data.toml";
const EVERYTHING: &str = "featureGates: {FastImagePull: true}\n\
    kubelet: {config: {maxPods: 9}, flags: [--node-labels=old=1]}\n\
    instance: {environment: {default: {A: b}, kubelet: {C: d}}, network: {nameservers: [10.0.0.2]}}";

pub fn config_unit(node: &Node) -> Run {
    node.run(&["init", "--resume", "--skip", "run"])
}

pub fn run_unit(node: &Node) -> Run {
    node.run(&["init", "--resume", "--skip", "config"])
}

pub fn reboot(node: &Node) {
    fs::remove_dir_all(node.path("/run")).unwrap();
    config_unit(node).exits(0);
    assert!(!node.path(MARKER).exists());
    run_unit(node).exits(0);
    assert!(node.path(MARKER).exists());
}

#[test]
fn a_script_alone_passes_the_early_phase_and_its_call_outlives_a_reboot() {
    let node = g4dn();
    node.metadata
        .set_user_data("#!/bin/bash\n/etc/eks/bootstrap.sh heron\n");
    config_unit(&node).exits(0);
    node.run(&["init", "--skip", "run"]).exits(0);
    refused(&node, "nothing says which cluster", || run_unit(&node));
    bootstrap(&node, &["--kubelet-extra-args", "--node-labels=a=b"]).exits(0);
    let joined = node.files();
    reboot(&node);
    assert!(node.files() == joined);

    fs::remove_file(node.path(ENVIRONMENT)).unwrap();
    node.run(&["init"]).exits(0);
    assert!(node.files() == joined);
}

#[test]
fn the_run_phase_waits_for_cloud_final_unless_that_has_nothing_to_run() {
    let mask = "/run/systemd/system/gpu-node-agent-run.service.d/after-user-scripts.conf";
    let config = node_config("");
    let with = |part| mime(&[(NODE_CONFIG, &config), part]);
    for (user_data, own_script, waits) in [
        (config.clone(), false, false),
        (with(("application/gpu-node-agent+toml", "")), false, false),
        (config.clone(), true, true),
        (with((SCRIPT, "#!/bin/sh\ntrue")), false, true),
        (format!("#cloud-config\n{config}"), false, true),
        (fragment("kubelet: {flags: [--v=2]}"), false, true),
    ] {
        let node = g4dn();
        if own_script {
            node.write("/var/lib/cloud/scripts/per-boot/own", "#!/bin/sh\n");
        }
        node.metadata.set_user_data(user_data.clone());
        config_unit(&node).exits(0);
        assert_eq!(!node.path(mask).exists(), waits, "{user_data}");
    }
}

#[test]
fn another_instances_inputs_are_ignored() {
    let node = g4dn();
    bootstrap(&node, &[]).exits(0);
    let other = Instance {
        instance_id: "i-0123456789abcdef0".into(),
        ..Instance::default()
    };
    node.metadata.describe(&other);
    node.aws.describe(&other);
    refused(&node, "nothing says which cluster", || run_unit(&node));
    bootstrap(&node, &[]).exits(0);
    assert_eq!(
        Kubelet::of(&node).config["providerID"],
        "aws:///us-west-2a/i-0123456789abcdef0"
    );
}

#[test]
fn new_inputs_replace_the_old_ones_whole() {
    let (node, fresh) = (g4dn(), g4dn());
    init(&node, node_config(EVERYTHING)).exits(0);
    init(&node, node_config("")).exits(0);
    init(&fresh, node_config("")).exits(0);
    assert!(node.files() == fresh.files());

    bootstrap(&node, &["--dns-cluster-ip", "10.0.0.9"]).exits(0);
    bootstrap(
        &node,
        &[
            "--use-max-pods",
            "false",
            "--kubelet-extra-args",
            "--reserved-cpus=0",
        ],
    )
    .exits(0);
    bootstrap(
        &fresh,
        &[
            "--use-max-pods",
            "false",
            "--kubelet-extra-args",
            "--reserved-cpus=0",
        ],
    )
    .exits(0);
    assert!(node.files() == fresh.files());
}

#[test]
fn the_last_call_stands_until_the_user_data_changes() {
    let node = g4dn();
    node.metadata.set_user_data(node_config(EVERYTHING));
    config_unit(&node).exits(0);
    bootstrap(&node, &[]).exits(0);
    reboot(&node);
    assert!(Kubelet::of(&node).labels.is_empty());
    node.metadata
        .set_user_data(node_config("kubelet: {flags: [--node-labels=new=1]}"));
    reboot(&node);
    assert_eq!(Kubelet::of(&node).labels["new"], "1");
}

#[test]
fn a_file_given_to_init_is_not_needed_again() {
    let node = g4dn();
    node.write("/tmp/node.yaml", node_config(EVERYTHING));
    node.run(&[
        "init",
        "-c",
        "file:///tmp/node.yaml",
        "--config-cache",
        "/run/cache.json",
    ])
    .exits(0);
    fs::remove_file(node.path("/tmp/node.yaml")).unwrap();
    reboot(&node);
    assert_eq!(
        node.read("/run/systemd/resolved.conf.d/40-eks.conf"),
        "[Resolve]\nDNS=10.0.0.2\n"
    );
}

#[test]
fn late_drop_ins_complete_the_user_data_in_order_of_name() {
    let node = g4dn();
    node.metadata.set_user_data(fragment(
        "cluster: {name: early, certificateAuthority: later}",
    ));
    config_unit(&node).exits(2);
    let early = fragment("kubelet: {flags: [--node-labels=a=0]}");
    node.metadata
        .set_user_data(mime(&[(NODE_CONFIG, &early), (SCRIPT, "#!/bin/sh")]));
    config_unit(&node).exits(0);
    node.write(
        "/etc/eks/nodeadm.d/20-b.YML",
        fragment("cluster: {name: ''}\nkubelet: {flags: [--node-labels=a=2]}"),
    );
    node.write(
        "/etc/eks/nodeadm.d/10-a.yaml",
        node_config("kubelet: {flags: [--node-labels=a=1]}"),
    );
    node.write("/etc/eks/nodeadm.d/30-c.yaml.bak", "not YAML: [");
    run_unit(&node).exits(0);
    assert_eq!(Kubelet::of(&node).labels["a"], "2");
    let joined = node.files();
    reboot(&node);
    assert!(node.files() == joined);
}

#[test]
fn edits_between_the_phases_stand_until_init_is_run_by_hand() {
    let node = g4dn();
    node.metadata.set_user_data(node_config(""));
    config_unit(&node).exits(0);
    node.write(
        ENVIRONMENT,
        node.read(ENVIRONMENT)
            .replace('\n', " --node-labels=edited=1\n"),
    );
    run_unit(&node).exits(0);
    reboot(&node);
    assert_eq!(Kubelet::of(&node).labels["edited"], "1");
    node.run(&["init"]).exits(0);
    assert!(Kubelet::of(&node).labels.is_empty());
}

#[test]
fn the_early_phase_leaves_an_aws_failure_to_the_run_phase() {
    let node = g4dn();
    node.metadata.set_user_data(node_config(""));
    node.aws.fail(
        "DescribeInstances",
        ALWAYS,
        Fault::Error(403, "UnauthorizedOperation"),
    );
    config_unit(&node)
        .exits(0)
        .says("trying again after user scripts");
    run_unit(&node).exits(1).says("allow ec2:DescribeInstances");
    node.aws.clear_faults();
    run_unit(&node).exits(0);
    assert_eq!(effective::containerd(&node)["defaultRuntime"], "nvidia");
}

#[test]
fn settings_parts_are_merged_and_left_for_later_commands() {
    let node = g4dn();
    let toml = "application/gpu-node-agent+toml";
    let first = "[bootstrap]\nprefix_delegation = false\n[drain]\nmax_seconds = 77";
    node.metadata.set_user_data(mime(&[
        (toml, first),
        (toml, "bootstrap.prefix_delegation = true"),
        (SCRIPT, "#!/bin/sh"),
    ]));
    bootstrap(&node, &[]).exits(0);
    assert_eq!(Kubelet::of(&node).config["maxPods"], 110);
    reboot(&node);
    assert!(node.read(SETTINGS).contains("max_seconds = 77"));

    let bad = mime(&[
        (toml, "[drain]\nmax_seconds = 'long'"),
        (NODE_CONFIG, &node_config("")),
    ]);
    refused(&node, "user data, part 1, line 8", || init(&node, bad));
    init(&node, node_config("")).exits(0);
    assert!(!node.path(SETTINGS).exists());
}

/// strace kills the agent at its first, second, ... call of each kind that changes a file.
#[test]
fn a_killed_run_leaves_each_file_old_or_new_and_the_next_one_finishes() {
    let node = g4dn();
    init(&node, node_config(EVERYTHING)).exits(0);
    let old = node.files();
    let saved = tempfile::tempdir().unwrap();
    let copy = |from: &std::path::Path, to: &std::path::Path| {
        fs::remove_dir_all(to).unwrap();
        Run::of(node.command_for("cp").arg("-a").args([from, to])).exits(0);
    };
    copy(node.root(), saved.path());
    let arguments = [
        "bootstrap",
        "other",
        "--b64-cluster-ca",
        &super::ca(),
        "--apiserver-endpoint",
        "https://other.example",
    ];
    node.run(&arguments).exits(0);
    let new = node.files();

    for calls in ["/^rename", "/^unlink", "/^symlink", "fchmod", "fsync"] {
        for nth in 1.. {
            copy(saved.path(), node.root());
            let mut strace = node.command_for("strace");
            strace.args([
                "-o/dev/null",
                &format!("-einject={calls}:signal=KILL:when={nth}"),
                AGENT,
            ]);
            let run = Run::of(strace.args(arguments));
            if run.code.is_some() {
                run.exits(0);
                assert!(nth > 1, "the agent makes no {calls} call");
                break;
            }
            let left = node.files();
            for path in old
                .keys()
                .chain(new.keys())
                .filter(|path| !path.ends_with("/bootstrap-files.json"))
            {
                assert!(
                    [old.get(path), new.get(path)].contains(&left.get(path)),
                    "{path} at {calls} {nth}"
                );
            }
            // Once the inputs are saved, a reboot is enough.
            let inputs = "/var/lib/gpu-node-agent/bootstrap-inputs.json";
            if left[inputs] == new[inputs] {
                run_unit(&node)
            } else {
                node.run(&arguments)
            }
            .exits(0);
            assert!(node.files() == new, "after {calls} {nth}");
        }
    }
}
