//! From a spec and the facts to every file and step. Nothing here does any I/O.

pub mod containerd;
mod facts;
mod kubelet;
mod legacy;
mod reserved;
mod system;

use serde::Serialize;
use serde_json::Value as Json;

pub use facts::{Disk, Facts};
pub use kubelet::{KUBELET_DROP_INS, USER_DROP_IN};
pub use legacy::{LEGACY_CONFIG, seed};
pub use reserved::check_expression;
pub use system::{HOSTS, RESOLVER_CONFIG};

use super::edits::Edits;
use super::problem::Problems;
use super::spec::Spec;
use crate::host::systemd::WATCH_UNIT;
use crate::settings::join::Bootstrap;

/// A unit that must be restarted when a file changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    Resolver,
    Containerd,
    Kubelet,
    Watch,
}

impl Service {
    pub fn unit(self) -> &'static str {
        match self {
            Self::Resolver => "systemd-resolved.service",
            Self::Containerd => "containerd.service",
            Self::Kubelet => "kubelet.service",
            Self::Watch => WATCH_UNIT,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Content {
    #[serde(rename = "content")]
    Text(String),
    Link(String),
}

#[derive(Clone, Debug, Serialize)]
pub struct File {
    pub path: String,
    #[serde(flatten)]
    pub content: Content,
    /// The user writes this file too. Its content allows for that, and it is never removed.
    #[serde(skip)]
    pub shared: bool,
    /// It holds a password.
    #[serde(skip)]
    pub secret: bool,
    #[serde(skip)]
    pub readers: Vec<Service>,
}

impl File {
    fn new(path: impl Into<String>, text: impl Into<String>, readers: &[Service]) -> Self {
        Self {
            path: path.into(),
            content: Content::Text(text.into()),
            shared: false,
            secret: false,
            readers: readers.to_vec(),
        }
    }

    fn json(path: &str, value: &Json, readers: &[Service]) -> Self {
        Self::new(path, format!("{value:#}\n"), readers)
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Plan {
    pub node_name: String,
    pub files: Vec<File>,
    /// What an earlier run wrote and this one does not.
    pub remove: Vec<String>,
    /// The arguments for `setup-local-disks`.
    pub local_disks: Option<Vec<String>>,
    pub mount_bpf: bool,
    #[serde(skip)]
    pub containerd: containerd::Summary,
    /// For [`super::saved::Written`].
    #[serde(skip)]
    pub kubelet_config: Option<Json>,
    #[serde(skip)]
    pub pinned_host: Option<String>,
}

/// Everything that a plan follows from.
pub struct PlanInputs<'a> {
    pub spec: &'a Spec,
    pub facts: &'a Facts,
    pub settings: &'a Bootstrap,
    /// Whether the user's edits since the last run stand, as at a boot.
    pub keep_edits: bool,
    pub edits: Edits,
}

/// The plan is sound only if this adds no error to `problems`.
pub fn make(given: &PlanInputs<'_>, problems: &mut Problems) -> Plan {
    let PlanInputs { spec, facts, .. } = given;
    let mut plan = Plan {
        node_name: facts.node_name.clone(),
        local_disks: spec.instance.local_disks.clone(),
        mount_bpf: spec.instance.mount_bpf,
        kubelet_config: facts.disk.written.kubelet_config.clone(),
        ..Plan::default()
    };
    system::add(given, &mut plan);
    let sources = containerd::Sources {
        spec,
        machine: &facts.machine,
        disk: &facts.disk,
        edits: given.edits,
    };
    containerd::add(&sources, &mut plan, problems);
    kubelet::add(given, &mut plan, problems);
    let planned = |path: &String| plan.files.iter().any(|file| file.path == *path);
    let stale = facts
        .disk
        .written
        .files
        .keys()
        .filter(|path| !planned(path));
    plan.remove = stale.cloned().collect();
    plan
}

/// containerd's files alone, for scripts to edit while the rest cannot be planned yet.
pub fn make_part(sources: &containerd::Sources<'_>, problems: &mut Problems) -> Plan {
    let written = &sources.disk.written;
    let mut plan = Plan {
        kubelet_config: written.kubelet_config.clone(),
        pinned_host: written.pinned_host.clone(),
        ..Plan::default()
    };
    containerd::add(sources, &mut plan, problems);
    plan
}
