//! What the image and the hardware are.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::process::Command;

use super::tools;
use crate::host::Root;
use crate::host::devices::pci::{self, PciDevice};

type Version = (u32, u32, u32);

#[derive(Clone, Debug)]
pub struct Machine {
    /// 34 for Kubernetes 1.34.
    pub kubelet_minor: u32,
    pub containerd_version: Version,
    pub vcpus: u32,
    pub memory_mib: Option<u64>,
    pub nvidia_runtime: bool,
    pub nvidia_device: bool,
}

impl Machine {
    pub const NVIDIA_RUNTIME: &str = "/usr/bin/nvidia-container-runtime";

    pub async fn read(root: &Root) -> Result<Self> {
        let online = root.read_text("/sys/devices/system/cpu/online")?;
        let vcpus = match online.as_deref().and_then(count_cpus) {
            Some(vcpus) => vcpus,
            None => std::thread::available_parallelism()
                .context("cannot count the CPUs")?
                .get() as u32,
        };
        Ok(Self {
            kubelet_minor: version(root, "kubelet").await?.1,
            containerd_version: version(root, "containerd").await?,
            vcpus,
            memory_mib: root
                .read_text("/proc/meminfo")?
                .as_deref()
                .and_then(total_mib),
            nvidia_runtime: root.exists(Self::NVIDIA_RUNTIME),
            nvidia_device: pci::scan(root)?.iter().flatten().any(PciDevice::is_nvidia),
        })
    }
}

/// From the image's file if it has one: starting a large binary from a cold EBS volume takes seconds.
async fn version(root: &Root, program: &str) -> Result<Version> {
    let file = format!("/etc/eks/{program}-version.txt");
    let unknown = || format!("cannot tell {program}'s version; write it to {file}");
    let text = match root.read_text(&file)? {
        Some(text) => text,
        None => {
            let installed =
                Some(root.path(format!("/usr/bin/{program}"))).filter(|path| path.exists());
            let mut command = Command::new(installed.unwrap_or(program.into()));
            let output = tools::output(command.arg("--version"), Duration::from_secs(120));
            output.await.with_context(unknown)?
        }
    };
    parse_version(&text).with_context(unknown)
}

fn parse_version(text: &str) -> Option<Version> {
    let mut runs = text.split(|c: char| !c.is_ascii_digit() && c != '.');
    runs.find_map(|run| {
        let mut numbers = run.split('.').map(str::parse);
        let (major, minor) = (numbers.next()?.ok()?, numbers.next()?.ok()?);
        Some((major, minor, numbers.flatten().next().unwrap_or(0)))
    })
}

/// Counts a list such as `0-3,8`.
fn count_cpus(list: &str) -> Option<u32> {
    let count = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(u32::from(last.parse::<u16>().ok()?.checked_sub(first.parse().ok()?)?) + 1)
    };
    list.trim().split(',').map(count).sum()
}

fn total_mib(meminfo: &str) -> Option<u64> {
    let total = meminfo
        .lines()
        .find_map(|line| line.strip_prefix("MemTotal:"))?;
    Some(total.split_whitespace().next()?.parse::<u64>().ok()? / 1024)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_found_in_what_the_programs_print() {
        assert_eq!(
            parse_version("Kubernetes v1.34.3-eks-0000000\n"),
            Some((1, 34, 3))
        );
        assert_eq!(
            parse_version("containerd github.com/containerd/containerd/v2 2.1.9+unknown"),
            Some((2, 1, 9))
        );
        assert_eq!(parse_version("unknown"), None);
    }

    #[test]
    fn offline_cpus_are_not_counted() {
        assert_eq!(
            ["0\n", "0-3,8,10-11\n", "3-0", ""].map(count_cpus),
            [Some(1), Some(7), None, None]
        );
    }
}
