//! Scripts and boot hooks that edit what a join has written.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use serde_json::json;
use stand_ins::{ALWAYS, Fault};

use super::again::{config_unit, reboot, run_unit};
use super::effective::{self, Kubelet, containerd_toml};
use super::{bootstrap, g4dn, node_config, refused};
use crate::node::Node;

const CONFIG: &str = "/etc/containerd/config.toml";
const ENVIRONMENT: &str = "/etc/eks/kubelet/environment";

fn append(node: &Node, path: &str, text: &str) {
    node.write(path, format!("{}{text}\n", node.read(path).trim_end()));
}

#[test]
fn hooks_find_the_originals_at_each_boot_and_an_edit_made_once_comes_back() {
    let node = g4dn();
    node.metadata.set_user_data(node_config(""));
    let mut originals = None;
    for boot in 1..=3 {
        node.write("/proc/sys/kernel/random/boot_id", boot.to_string());
        config_unit(&node).exits(0);
        let found = [CONFIG, ENVIRONMENT].map(|path| node.read(path));
        assert_eq!(originals.get_or_insert(found.clone()), &found);
        append(&node, CONFIG, &format!("\n[debug]\nuid = {boot}"));
        append(&node, ENVIRONMENT, " --node-labels=hook=1");
        if boot == 1 {
            append(&node, CONFIG, "\n[metrics]\naddress = ':1338'");
            append(&node, ENVIRONMENT, " --node-labels=once=1");
            fs::set_permissions(node.path(CONFIG), Permissions::from_mode(0o600)).unwrap();
        }
        run_unit(&node).exits(0);
        // Starting the config unit again is no new boot.
        config_unit(&node).exits(0);

        let config = containerd_toml(&node);
        assert_eq!(
            json!([config["debug"]["uid"], config["metrics"]["address"]]),
            json!([boot, ":1338"])
        );
        assert_eq!(node.read(ENVIRONMENT).matches("hook=1").count(), 1);
        assert_eq!(Kubelet::of(&node).labels["once"], "1");
        assert_eq!(
            node.path(CONFIG).metadata().unwrap().permissions().mode() & 0o777,
            0o600
        );
    }
    node.run(&["init"]).exits(0);
    reboot(&node);
    assert_eq!(
        Some([CONFIG, ENVIRONMENT].map(|path| node.read(path))),
        originals
    );
}

#[test]
fn a_hook_that_makes_aws_reachable_may_edit_containerds_file_too() {
    let node = g4dn();
    node.metadata.set_user_data(node_config(""));
    node.aws
        .fail("*", ALWAYS, Fault::Error(403, "UnauthorizedOperation"));
    config_unit(&node).exits(0);
    append(&node, CONFIG, "\n[debug]\nlevel = 'warn'");
    node.aws.clear_faults();
    run_unit(&node).exits(0);
    assert_eq!(containerd_toml(&node)["debug"]["level"], "warn");
}

#[test]
fn a_sound_edit_keeps_its_text_and_a_broken_one_is_named() {
    let node = g4dn();
    bootstrap(&node, &[]).exits(0);
    append(
        &node,
        CONFIG,
        "\n# For the audit.\n[debug]\n  level = 'warn'",
    );
    let edited = node.read(CONFIG);
    run_unit(&node).exits(0);
    assert_eq!(node.read(CONFIG), edited);

    append(&node, CONFIG, "\npassword = hunter2");
    let line = format!("config.toml, line {}", edited.lines().count() + 1);
    refused(&node, &line, || {
        let run = run_unit(&node);
        assert!(!run.stderr.contains("hunter2"));
        run
    });
}

#[test]
fn an_edit_under_the_first_release_outlasts_the_upgrade() {
    let node = g4dn();
    bootstrap(&node, &[]).exits(0);
    let record = "/var/lib/gpu-node-agent/bootstrap-files.json";
    let mut written = effective::read_json(&node, record);
    let state = written["state"].as_object_mut().unwrap();
    state.retain(|key, _| ["files", "kubelet_config", "pinned_host"].contains(&key.as_str()));
    state["files"][CONFIG] = json!("0123456789abcdef".repeat(4));
    node.write(record, written.to_string());
    append(&node, CONFIG, "\n[debug]\nlevel = 'warn'");
    append(&node, ENVIRONMENT, " --node-labels=once=1");
    for _ in 0..2 {
        reboot(&node);
        assert_eq!(containerd_toml(&node)["debug"]["level"], "warn");
        assert_eq!(Kubelet::of(&node).labels["once"], "1");
    }
}

#[test]
fn a_hook_may_append_to_al2s_file_on_every_boot() {
    let (node, path) = (g4dn(), "/etc/eks/containerd/containerd-config.toml");
    node.write(path, "[debug]\nlevel = 'warn'\n");
    bootstrap(&node, &[]).exits(0);
    append(&node, path, "\n[debug]\nlevel = 'warn'");
    reboot(&node);
    assert_eq!(containerd_toml(&node)["debug"]["level"], "warn");
}

#[test]
fn what_no_file_shows_any_more_does_not_keep_the_node_out() {
    let node = g4dn();
    node.write("/etc/eks/containerd-version.txt", "1.7.27");
    bootstrap(&node, &[]).exits(0);
    let kata =
        "[plugins.'io.containerd.grpc.v1.cri'.containerd.runtimes.kata]\nruntime_type = 'a.b.v1'";
    node.write("/opt/kata.toml", kata);
    node.write(
        CONFIG,
        format!(
            "oom_score = -7\nimports = ['/opt/kata.toml']\n{}",
            node.read(CONFIG)
        ),
    );
    reboot(&node);
    assert!(node.read(CONFIG).contains("runtimes.kata"));

    fs::remove_file(node.path("/opt/kata.toml")).unwrap();
    node.write(
        CONFIG,
        node.read(CONFIG)
            .replace("name = \"nvidia\"", "name = \"typo\""),
    );
    fs::remove_dir_all(node.path("/run")).unwrap();
    config_unit(&node).exits(0);
    run_unit(&node)
        .exits(0)
        .says("kata.toml\", which is gone")
        .says("dropping the last boot's edit");
    assert!(!node.read(CONFIG).contains("kata"));
    assert_eq!(containerd_toml(&node)["oom_score"], -7);
    assert_eq!(effective::containerd(&node)["defaultRuntime"], "nvidia");
}

#[test]
fn a_mirror_leaves_al2s_schema_to_edit_and_a_login_is_for_root_alone() {
    let node = g4dn();
    let registry = "plugins.'io.containerd.grpc.v1.cri'.registry";
    let drop_in = format!(
        "[{registry}.mirrors.a]\nendpoint = ['b']\n[{registry}.configs.b.auth]\npassword = 'c'"
    );
    node.write("/etc/containerd/config.d/a.toml", drop_in);
    bootstrap(&node, &[]).exits(0);
    assert!(node.read(CONFIG).contains("\nsandbox_image = "));
    assert_eq!(
        node.path(CONFIG).metadata().unwrap().permissions().mode() & 0o777,
        0o600
    );

    node.write("/etc/eks/containerd-version.txt", "2.2.1");
    bootstrap(&node, &[]).exits(0);
    assert!(!node.read(CONFIG).contains("mirrors"));
    assert!(
        node.read("/etc/containerd/gpu-node-agent/certs.d/a/hosts.toml")
            .contains("https://b")
    );
}
