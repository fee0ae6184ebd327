//! The folders that user data written for AL2 writes into without making them.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;

use super::present;
use crate::host::{Root, image};

/// Those that `install` made, one a line. No other is ours to remove.
const RECORD: &str = "/usr/lib/gpu-node-agent/folders";

/// What AL2's provisioners and its bootstrap.sh made or filled, and containerd's registry folders.
const OF_AL2: [&str; 20] = [
    "/etc/cni/net.d",
    "/etc/containerd/certs.d",
    "/etc/containerd/config.d",
    "/etc/docker/certs.d",
    "/etc/eks/containerd",
    "/etc/eks/image-credential-provider",
    "/etc/eks/log-collector-script",
    "/etc/kubernetes/kubelet",
    "/etc/kubernetes/manifests",
    "/etc/kubernetes/pki",
    "/etc/logrotate.d",
    "/etc/modules-load.d",
    "/etc/nerdctl",
    "/etc/sysctl.d",
    "/etc/systemd/system/containerd.service.d",
    "/etc/systemd/system/kubelet.service.d",
    "/opt/cni/bin",
    "/var/lib/kubelet",
    "/var/lib/kubernetes",
    "/var/log/journal",
];

/// Makes the missing ones, and returns them. A folder comes before those in it.
pub fn make(root: &Root, dry_run: bool) -> Result<BTreeSet<String>> {
    let missing: BTreeSet<String> = OF_AL2
        .iter()
        .flat_map(|folder| Path::new(folder).ancestors())
        .filter_map(Path::to_str)
        .filter(|folder| *folder != "/" && !present(root, folder))
        .map(str::to_owned)
        .collect();
    if !dry_run && !missing.is_empty() {
        // The record goes first, so that a killed run leaves no folder that it lacks.
        let all = &recorded(root)? | &missing;
        let lines: String = all.iter().map(|folder| format!("{folder}\n")).collect();
        root.write(RECORD, lines, 0o644)?;
        for folder in &missing {
            image::make_folder(root, folder)?;
        }
    }
    Ok(missing)
}

/// Removes those that we made and that hold nothing once the files in `gone` have gone.
pub fn remove(root: &Root, mut gone: BTreeSet<String>, dry_run: bool) -> Result<Vec<String>> {
    let mut removed = Vec::new();
    for folder in recorded(root)?.into_iter().rev() {
        let metadata = root.entry(&folder).symlink_metadata();
        if !metadata.is_ok_and(|metadata| metadata.is_dir()) {
            continue;
        }
        let mut names = root.list(&folder)?.into_iter();
        if names.all(|name| gone.contains(&format!("{folder}/{name}"))) {
            if !dry_run {
                image::remove_if_empty(root, Path::new(&folder));
            }
            gone.insert(folder.clone());
            removed.push(folder);
        }
    }
    if !dry_run {
        root.remove(RECORD)?;
    }
    Ok(removed)
}

pub fn recorded(root: &Root) -> Result<BTreeSet<String>> {
    let text = root.read_text(RECORD)?.unwrap_or_default();
    Ok(text.lines().map(str::to_owned).collect())
}
