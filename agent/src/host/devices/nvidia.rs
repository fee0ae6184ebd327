//! NVIDIA's kernel module and fabric manager, as they show without NVML.

pub mod bug_report;

use std::fmt;

use super::attribute;
use crate::host::Root;

#[derive(Clone, Debug, Default)]
pub struct Module {
    pub version: Option<String>,
    pub flavour: Option<Flavour>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flavour {
    Open,
    Proprietary,
}

impl fmt::Display for Flavour {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::Open => "open",
            Self::Proprietary => "proprietary",
        })
    }
}

pub fn module(root: &Root) -> Module {
    let text = attribute(root, "/proc/driver/nvidia/version").unwrap_or_default();
    let banner = text
        .lines()
        .next()
        .filter(|line| line.contains("Kernel Module"));
    let is_release =
        |word: &&str| word.contains('.') && word.chars().all(|c| c == '.' || c.is_ascii_digit());
    Module {
        version: attribute(root, "/sys/module/nvidia/version").or_else(|| {
            banner?
                .split_whitespace()
                .find(is_release)
                .map(str::to_owned)
        }),
        flavour: banner.map(|banner| {
            if banner.contains("Open Kernel") {
                Flavour::Open
            } else {
                Flavour::Proprietary
            }
        }),
    }
}

/// Fabric manager's process, in a container or not. Where it was `last` is looked at first.
pub fn fabric_manager(root: &Root, last: Option<u32>) -> Option<u32> {
    // The kernel keeps 15 bytes of the name.
    let is_it = |pid: &u32| {
        attribute(root, format!("/proc/{pid}/comm"))
            .is_some_and(|name| name.starts_with("nv-fabricmanage"))
    };
    last.filter(is_it).or_else(|| {
        let names = root.list("/proc").ok()?.into_iter();
        names.filter_map(|name| name.parse().ok()).find(is_it)
    })
}
