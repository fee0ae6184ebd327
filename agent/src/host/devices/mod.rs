//! GPUs and EFA devices, as the kernel and NVML show them.

pub mod cuda;
pub mod efa;
pub mod kmsg;
pub mod nvidia;
pub mod nvml;
pub mod pci;
pub mod probe;

use std::path::Path;

use super::Root;

/// A sysfs or procfs value. One that cannot be read is one that this machine lacks.
fn attribute(root: &Root, path: impl AsRef<Path>) -> Option<String> {
    Some(root.read_text(path).ok()??.trim().to_owned())
}

/// The last part of a link's target, which is how sysfs names a relation.
fn link_name(root: &Root, path: impl AsRef<Path>) -> Option<String> {
    Some(root.read_link(path)?.file_name()?.to_str()?.to_owned())
}
