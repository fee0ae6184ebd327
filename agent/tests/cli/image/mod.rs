//! `install` and `uninstall`, on a tree shaped like the stock AMI.

mod package;
mod script;
mod surroundings;

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use stand_ins::Instance;

use crate::node::{AGENT, Node, Run};

const BINARY: &str = "/usr/bin/gpu-node-agent";
const STOCK_NODEADM: &str = "#!/bin/sh\necho \"stock $*\"\n";

fn set_mode(node: &Node, path: &str, mode: u32) {
    fs::set_permissions(node.path(path), fs::Permissions::from_mode(mode)).unwrap();
}

fn mode(node: &Node, path: &str) -> u32 {
    node.path(path).metadata().unwrap().permissions().mode() & 0o7777
}

fn stock() -> Node {
    let node = Node::new(Instance::default());
    for name in ["config", "run", "boot-hook"] {
        let unit = format!("/etc/systemd/system/nodeadm-{name}.service");
        node.write(&unit, format!("[Service]\nExecStart=/{name}\n"));
    }
    node.write("/etc/eks/bootstrap.sh", "#!/bin/sh\nexit 1\n");
    node.write("/usr/bin/nodeadm", STOCK_NODEADM);
    set_mode(&node, "/usr/bin/nodeadm", 0o750);
    node
}

fn changes(node: &Node, arguments: &[&str]) -> Vec<String> {
    let arguments = [arguments, &["--output", "json"]].concat();
    let report = node.run(&arguments).exits(0).json();
    let line = |change: &serde_json::Value| format!("{} {}", change["action"], change["path"]);
    let lines = report["changes"].as_array().unwrap().iter().map(line);
    lines.map(|line| line.replace('"', "")).collect()
}

#[test]
fn install_does_what_its_dry_run_says_and_uninstall_undoes_it() {
    let node = stock();
    let before = node.files();
    let planned = changes(&node, &["install", "--dry-run"]);
    assert_eq!(node.files(), before);
    assert_eq!(
        Vec::from_iter(planned.iter().filter(|change| !change.ends_with('/'))),
        [
            "write /usr/bin/gpu-node-agent",
            "write /usr/lib/systemd/system/gpu-node-agent-config.service",
            "write /etc/systemd/system/multi-user.target.wants/gpu-node-agent-config.service",
            "write /usr/lib/systemd/system/gpu-node-agent-run.service",
            "write /etc/systemd/system/multi-user.target.wants/gpu-node-agent-run.service",
            "write /usr/lib/systemd/system/gpu-node-agent-watch.service",
            "write /usr/lib/systemd/system/gpu-node-agent-run.service.d/after-user-scripts.conf",
            "write /usr/lib/systemd/catalog/gpu-node-agent.catalog",
            "write /etc/kubernetes/kubelet/kubelet-config.json",
            "replace /etc/eks/bootstrap.sh",
            "replace /usr/bin/nodeadm",
            "write /usr/lib/systemd/system/kubelet.service.d/gpu-node-agent.conf",
            "replace /etc/systemd/system/nodeadm-run.service",
            "replace /etc/systemd/system/nodeadm-config.service",
        ]
    );
    assert_eq!(changes(&node, &["install"]), planned);
    let copied = Run::of(node.command_for(node.path(BINARY)).arg("--version"));
    assert!(copied.exits(0).stdout.starts_with("gpu-node-agent "));
    assert_eq!(changes(&node, &["install"]), [""; 0]);

    let planned = changes(&node, &["uninstall", "--dry-run"]);
    assert_eq!(changes(&node, &["uninstall"]), planned);
    fs::remove_file(node.path(BINARY)).unwrap();
    assert_eq!(node.files(), before);
    assert_eq!(mode(&node, "/usr/bin/nodeadm"), 0o750);
    assert!(!node.path("/usr/lib/gpu-node-agent").exists());
    assert_eq!(changes(&node, &["uninstall"]), [""; 0]);
}

#[test]
fn a_second_install_repairs_ours_and_keeps_the_stock_files_and_the_users_edits() {
    let node = stock();
    let seed = "/etc/kubernetes/kubelet/kubelet-config.json";
    node.run(&["install"]).exits(0);
    let edited = node.read("/etc/eks/bootstrap.sh") + "echo added\n";
    node.write("/etc/eks/bootstrap.sh", edited);
    set_mode(&node, "/usr/bin/nodeadm", 0o777);
    node.write(seed, r#"{"maxPods": 20}"#);
    assert_eq!(
        changes(&node, &["install"]),
        ["write /etc/eks/bootstrap.sh", "write /usr/bin/nodeadm"]
    );
    node.run(&["uninstall"]).exits(0);
    assert_eq!(node.read("/etc/eks/bootstrap.sh"), "#!/bin/sh\nexit 1\n");
    assert_eq!(node.read("/usr/bin/nodeadm"), STOCK_NODEADM);
    assert_eq!(node.read(seed), r#"{"maxPods": 20}"#);
}

#[test]
fn a_newer_nodeadm_is_never_replaced_by_the_older_one() {
    for commands in [&["uninstall"][..], &["install", "uninstall"]] {
        let node = stock();
        node.run(&["install"]).exits(0);
        node.write("/usr/bin/nodeadm", [0x7f, b'E', b'L', b'F', 0xff]);
        for command in commands {
            node.run(&[command]).exits(0);
        }
        assert_eq!(
            fs::read(node.path("/usr/bin/nodeadm")).unwrap(),
            b"\x7fELF\xff"
        );
    }
}

#[test]
fn uninstall_leaves_the_masks_of_an_operator_who_never_installed() {
    let node = stock();
    let unit = node.path("/etc/systemd/system/nodeadm-run.service");
    fs::remove_file(&unit).unwrap();
    symlink("/dev/null", unit).unwrap();
    assert_eq!(changes(&node, &["uninstall"]), [""; 0]);
}

#[test]
fn a_failed_install_leaves_nodeadm_in_charge_and_the_next_one_finishes() {
    let node = stock();
    let obstacle = "/usr/lib/systemd/system/gpu-node-agent-watch.service";
    fs::create_dir_all(node.path(obstacle)).unwrap();
    node.run(&["install"]).exits(1).says(obstacle);
    assert!(
        node.read("/etc/systemd/system/nodeadm-run.service")
            .contains("/run")
    );
    fs::remove_dir(node.path(obstacle)).unwrap();
    assert_eq!(changes(&node, &["install"])[0], format!("write {obstacle}"));
    assert_eq!(changes(&node, &["install"]), [""; 0]);
}

#[test]
fn nodeadm_init_comes_to_us_and_its_other_commands_do_not() {
    let node = stock();
    node.run(&["install"]).exits(0);
    node.write(BINARY, "#!/bin/sh\nprintf '[%s]' \"$@\"\n");
    // The script names paths as they are on a node.
    let script = node.read("/usr/bin/nodeadm");
    let script = script.replace("exec /", &format!("exec {}/", node.root().display()));
    let call = |arguments: &[&str]| {
        let mut bash = Command::new("bash");
        Run::of(bash.args(["-c", &script, "nodeadm"]).args(arguments))
            .exits(0)
            .stdout
    };
    assert_eq!(call(&["init"]), "[init]");
    assert_eq!(
        call(&["-c", "file:///a b", "init", "--skip", "run"]),
        "[init][-c][file:///a b][--skip][run]"
    );
    assert_eq!(call(&["config", "check"]), "stock config check\n");
}

#[test]
fn every_command_has_a_man_page_and_completions() {
    let folder = tempfile::tempdir().unwrap();
    Run::of(Command::new(AGENT).arg("manuals").arg(folder.path())).exits(0);
    let read = |path: &str| fs::read_to_string(folder.path().join("usr/share").join(path)).unwrap();
    let completions = read("bash-completion/completions/gpu-node-agent");
    for command in [
        "bootstrap",
        "init",
        "check",
        "watch",
        "install",
        "efa-install",
    ] {
        assert!(read(&format!("man/man1/gpu-node-agent-{command}.1")).contains(".SH SYNOPSIS"));
        assert!(completions.contains(command.trim_start_matches("efa-")));
    }
}
