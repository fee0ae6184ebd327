//! What `install` does for the things around it: AL2's folders, and other people's units.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::symlink;

use super::{changes, mode, stock};
use crate::node::Node;

#[test]
fn the_folders_of_al2_exist_and_uninstall_removes_only_the_empty_ones_that_it_made() {
    let node = stock();
    fs::create_dir_all(node.path("/etc/cni/net.d")).unwrap();
    node.run(&["install"]).exits(0);
    for folder in [
        "/etc/containerd/config.d",
        "/etc/containerd/certs.d",
        "/etc/eks/containerd",
        "/etc/kubernetes/manifests",
        "/etc/kubernetes/pki",
        "/etc/systemd/system/containerd.service.d",
        "/etc/systemd/system/kubelet.service.d",
    ] {
        assert!(node.path(folder).is_dir(), "{folder}");
        assert_eq!(mode(&node, folder), 0o755);
    }
    fs::write(node.path("/etc/containerd/config.d/mine.toml"), "").unwrap();
    fs::remove_dir(node.path("/etc/nerdctl")).unwrap();
    assert_eq!(changes(&node, &["install"]), ["write /etc/nerdctl/"]);

    node.run(&["uninstall"]).exits(0);
    let left = |folder| {
        let entries = fs::read_dir(node.path(folder)).unwrap();
        let mut names = Vec::from_iter(entries.map(|entry| entry.unwrap().file_name()));
        names.sort();
        names
    };
    assert_eq!(left("/"), ["etc", "usr"]);
    assert_eq!(left("/etc"), ["cni", "containerd", "eks", "systemd"]);
    assert_eq!(left("/etc/containerd"), ["config.d"]);
    assert_eq!(left("/etc/cni"), ["net.d"]);
    assert_eq!(left("/usr/lib/systemd/system"), [""; 0]);
}

/// Each unit's added lines.
fn added_order(node: &Node) -> BTreeMap<String, String> {
    let paths = node.files().into_keys();
    let drop_ins = paths.filter_map(|path| {
        let unit = path.strip_suffix(".d/gpu-node-agent-order.conf")?;
        let text = node.read(&path);
        let lines = text.split_once("[Unit]\n").unwrap().1.trim_end();
        Some((unit.rsplit('/').next()?.to_owned(), lines.to_owned()))
    });
    drop_ins.collect()
}

#[test]
fn whatever_is_ordered_on_nodeadms_units_is_ordered_on_ours() {
    let node = stock();
    let (local, vendors) = ("/etc/systemd/system", "/usr/lib/systemd/system");
    let after_config = "After=nodeadm-config.service";
    for (folder, file, lines) in [
        (
            vendors,
            "a.service",
            "After = x.target \\\n# y\n nodeadm-config.service",
        ),
        (
            local,
            "b@.service",
            "Before=nodeadm-config.service nodeadm-run.service",
        ),
        (local, "c.mount.d/order.conf", "After=nodeadm-run.service"),
        (
            local,
            "nodeadm-config.service",
            "Before=cloud-init.service d.service",
        ),
        (
            local,
            "nodeadm-run.service",
            "After=nodeadm-config.service cloud-final.service",
        ),
        (local, "nodeadm-run.service.d/order.conf", "After=e.service"),
        // These get nothing: ours say it already, it does not count, or it would deadlock.
        (local, "nvidia-driver-resolve.service", after_config),
        (
            local,
            "nodeadm-boot-hook.service",
            "Before=nodeadm-config.service",
        ),
        (vendors, "hidden.service", after_config),
        (local, "hidden.service", "#After=nodeadm-config.service"),
        (vendors, "masked.service", after_config),
        (
            local,
            "kubelet.service.d/order.conf",
            "After=nodeadm-run.service",
        ),
        (local, "needy.service", "Requires=nodeadm-run.service"),
    ] {
        node.write(&format!("{folder}/{file}"), format!("[Unit]\n{lines}\n"));
    }
    symlink("/dev/null", node.path("/etc/systemd/system/masked.service")).unwrap();
    let before = node.files();
    node.run(&["install"])
        .exits(0)
        .says("needy.service requires nodeadm-run.service");
    let expected = [
        ("a.service", "After=gpu-node-agent-config.service"),
        (
            "b@.service",
            "Before=gpu-node-agent-config.service\nBefore=gpu-node-agent-run.service",
        ),
        ("c.mount", "After=gpu-node-agent-run.service"),
        ("gpu-node-agent-config.service", "Before=d.service"),
        ("gpu-node-agent-run.service", "After=e.service"),
    ];
    let expected = expected.map(|(unit, lines)| (unit.to_owned(), lines.to_owned()));
    assert_eq!(added_order(&node), expected.into());
    assert_eq!(changes(&node, &["install"]), [""; 0]);

    let unit = "/usr/lib/systemd/system/a.service";
    node.write(unit, "[Unit]\n");
    let stale = format!("remove {unit}.d/gpu-node-agent-order.conf");
    assert_eq!(changes(&node, &["install"]), [stale]);
    node.write(unit, &before[unit]);
    node.run(&["uninstall"]).exits(0);
    fs::remove_file(node.path(super::BINARY)).unwrap();
    assert_eq!(node.files(), before);
}
