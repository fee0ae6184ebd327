//! A node's disk before its first boot: the AL2023 EKS AMI's shape on a Debian root.
//!
//! The disk is an overlay. Lowest is the cached Debian root; then `layer`, which
//! this module fills; then `upper`, which holds whatever the node itself wrote.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::json;
use stand_ins::Instance;
use tokio::process::Command;

use crate::image::Image;
use crate::pod::BUSYBOX;
use crate::process::run;
use crate::tools::source;

const UNITS: &str = "etc/systemd/system";

/// Units that would reach for the host's kernel, or that only cost time here.
const MASKED: &str = "systemd-repart.service systemd-firstboot.service systemd-sysctl.service
    systemd-modules-load.service systemd-binfmt.service systemd-pstore.service
    systemd-remount-fs.service systemd-random-seed.service systemd-journald-audit.socket
    modprobe@.service console-getty.service getty-static.service e2scrub_reap.service
    networking.service timers.target proc-sys-fs-binfmt_misc.automount sys-kernel-debug.mount
    sys-kernel-tracing.mount sys-kernel-config.mount sys-fs-fuse-connections.mount
    dev-hugepages.mount cloud-init-hotplugd.socket";

/// What the AMI's build enables. Neither kubelet nor containerd is among them.
const ENABLED: &str = "nodeadm-boot-hook nodeadm-config nodeadm-run udev-net-manager@eth0
    cni-cache-reset ebs-initialize-bin@containerd ebs-initialize-bin@kubelet
    nvidia-driver-resolve nvidia-usr-copy@lib64 nvidia-setup nvidia-package-install";

/// The empty folders that it leaves.
const FOLDERS: &str =
    "etc/eks/nodeadm.d etc/kubernetes/manifests var/lib/kubelet var/lib/kubernetes";

/// Its two drivers, of which a node's first boot keeps one.
const DRIVERS: [(&str, &str); 2] = [("lts", "580.95.05"), ("pb", "595.58.03")];

pub(super) struct Layer(pub PathBuf);

impl Layer {
    /// Makes room for a new file. Writing over an old one could write through a hard link.
    fn vacate(&self, path: &str) -> Result<PathBuf> {
        let path = self.0.join(path.trim_start_matches('/'));
        fs::create_dir_all(path.parent().context("not a file's path")?)?;
        if path.symlink_metadata().is_ok() {
            fs::remove_file(&path)?;
        }
        Ok(path)
    }

    /// A file that starts with `#!` is made executable.
    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) -> Result<()> {
        let (path, content) = (self.vacate(path)?, content.as_ref());
        let mode = if content.starts_with(b"#!") {
            0o755
        } else {
            0o644
        };
        fs::write(&path, content)?;
        Ok(fs::set_permissions(path, fs::Permissions::from_mode(mode))?)
    }

    pub fn share(&self, from: &Path, path: &str) -> Result<()> {
        let path = self.vacate(path)?;
        let place = || {
            let from = from.canonicalize()?;
            fs::hard_link(&from, &path).or_else(|_| fs::copy(&from, &path).map(drop))
        };
        place().with_context(|| format!("placing {} in the node", from.display()))
    }

    fn link(&self, path: &str, target: &str) -> Result<()> {
        Ok(symlink(target, self.vacate(path)?)?)
    }

    fn write_tree(&self, from: &Path, path: &str) -> Result<()> {
        for entry in fs::read_dir(from)? {
            let entry = entry?;
            let path = format!("{path}/{}", entry.file_name().display());
            if entry.file_type()?.is_dir() {
                self.write_tree(&entry.path(), &path)?;
            } else {
                self.write(&path, fs::read(entry.path())?)?;
            }
        }
        Ok(())
    }

    /// What every instance of the stock AMI starts with.
    pub async fn stock(&self, tools: &Path, root: &Path, containerd: u8) -> Result<()> {
        self.write_tree(&source("image"), "")?;
        self.write("etc/machine-id", "")?;
        self.write("etc/resolv.conf", "")?;
        for unit in MASKED.split_whitespace() {
            self.link(&format!("{UNITS}/{unit}"), "/dev/null")?;
        }
        for name in ENABLED.split_whitespace() {
            let file = name.split_inclusive('@').next().unwrap_or(name);
            let path = format!("{UNITS}/multi-user.target.wants/{name}.service");
            self.link(&path, &format!("/{UNITS}/{file}.service"))?;
        }
        for folder in FOLDERS.split_whitespace() {
            fs::create_dir_all(self.0.join(folder))?;
        }
        // Debian runs cloud-init earlier, and its last stage later, than Amazon Linux does.
        for (unit, line) in [
            ("cloud-init.service", "Before=sysinit.target\n"),
            ("cloud-final.service", "After=multi-user.target\n"),
        ] {
            let path = format!("usr/lib/systemd/system/{unit}");
            let text = fs::read_to_string(root.join("root").join(&path))?;
            self.write(&path, text.replace(line, ""))?;
        }
        self.link("opt/cni/bin", "/usr/lib/cni")?;

        let runtime = root.join(format!("containerd-{containerd}/usr/bin"));
        for name in ["containerd", "containerd-shim-runc-v2", "ctr"] {
            self.share(&runtime.join(name), &format!("usr/bin/{name}"))?;
        }
        self.share(&tools.join("bin/kubelet"), "usr/lib/bench/kubelet")?;
        self.share(&tools.join("bin/runc"), "usr/lib/bench/runc")?;
        // This runc needs a newer libseccomp than Debian 12's.
        let seccomp = format!(
            "usr/lib/{}-linux-gnu/libseccomp.so.2",
            std::env::consts::ARCH
        );
        self.share(&tools.join("lib/libseccomp.so.2"), &seccomp)?;
        self.drivers()?;
        for (name, folder) in [("containerd", runtime), ("kubelet", tools.join("bin"))] {
            let output = run(Command::new(folder.join(name)).arg("--version"), b"").await?;
            let path = format!("etc/eks/{name}-version.txt");
            self.write(&path, output.stdout_if_ok()?)?;
        }
        self.write("etc/eks/pause.tar", Image::archive(&[pause(root)?])?)
    }

    /// NVIDIA's trees, and the module of a minimal EFA install.
    fn drivers(&self) -> Result<()> {
        let libraries = [
            ("libnvidia-ml", nvml_stand_in::library()),
            ("libcuda", cuda_stand_in::library()),
        ];
        for (name, version) in DRIVERS {
            let tree = format!("opt/nvidia/{name}");
            self.write_tree(&source("image/opt/nvidia/lts"), &tree)?;
            self.write(&format!("{tree}/.version"), format!("{version}\n"))?;
            self.write(&format!("{tree}/.tree-{name}"), "")?;
            for (library, stand_in) in &libraries {
                let (folder, file) = (
                    format!("{tree}/usr/lib64"),
                    format!("{library}.so.{version}"),
                );
                self.share(stand_in, &format!("{folder}/{file}"))?;
                self.link(&format!("{folder}/{library}.so.1"), &file)?;
            }
        }
        // Amazon Linux's loader looks in /usr/lib64, and Debian's does not.
        for (library, _) in libraries {
            self.link(
                &format!("usr/lib/{library}.so.1"),
                &format!("../lib64/{library}.so.1"),
            )?;
        }
        self.write("usr/lib/modules/stand-in/extra/efa.ko", "")
    }

    /// What EC2 and DHCP would give this one instance.
    pub fn identify(&self, instance: &Instance, environment: &[(&str, &str)]) -> Result<()> {
        self.write("etc/hostname", format!("{}\n", instance.hostname))?;
        let mut hosts = format!("127.0.0.1 localhost {}\n", instance.hostname);
        for (name, addresses) in &instance.dns {
            hosts.extend(addresses.iter().map(|ip| format!("{ip} {name}\n")));
        }
        self.write("etc/hosts", hosts)?;

        let pairs = environment.iter().map(|(k, v)| format!("{k}={v}"));
        let pairs: Vec<_> = pairs.collect();
        self.write("etc/environment", pairs.join("\n") + "\n")?;
        let manager = format!("[Manager]\nDefaultEnvironment={}\n", pairs.join(" "));
        self.write("etc/systemd/system.conf.d/bench.conf", manager)
    }

    /// What the VPC CNI's pod would install.
    pub fn network_plugin(&self, pods: &str, reachable: &[String]) -> Result<()> {
        let routes = Vec::from_iter(reachable.iter().map(|range| json!({"dst": range})));
        let ipam = json!({"type": "host-local", "subnet": pods, "routes": routes});
        let plugin = json!({"type": "bridge", "bridge": "cni0", "isGateway": true, "ipam": ipam});
        let config = json!({"cniVersion": "1.0.0", "name": "bench", "plugins": [plugin]});
        self.write("etc/cni/net.d/10-bench.conflist", config.to_string())
    }
}

/// The images that a node's store starts with.
pub(super) fn images(root: &Path) -> Result<Vec<u8>> {
    Image::archive(&[pause(root)?, busybox(root, BUSYBOX, "sh")?])
}

fn pause(root: &Path) -> Result<Image> {
    let script = "trap exit TERM INT; sleep 2147483647 & wait";
    busybox(root, "localhost/kubernetes/pause:latest", script)
}

/// Debian's static busybox finds its own commands without links to them.
fn busybox(root: &Path, name: &str, script: &str) -> Result<Image> {
    let config = json!({"Cmd": ["/bin/sh", "-c", script], "Env": ["PATH=/bin"]});
    let image = Image::new(name, config).copy(root.join("root/bin/busybox"), "bin/busybox")?;
    let links = ["bin/sh", "bin/sleep", "bin/cat", "bin/true"].into_iter();
    Ok(links.fold(image, |image, path| image.link(path, "busybox")))
}
