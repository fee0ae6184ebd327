//! The one description of a node that both kinds of input become.
//!
//! Inputs are poured into a [`Draft`] in order. Its values are judged only
//! afterwards, since a later input may replace an earlier one's placeholder.

mod cluster;
mod draft;
mod from_call;
mod from_group;
mod from_node_config;
mod kubelet_config;
mod leftover;

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::Value as Json;

pub use cluster::{Cluster, Membership};
use draft::Draft;
pub use draft::parse_toml;
pub use from_call::is_in_private_ecr;
pub use from_group::users_taints;

use super::input::{Inputs, yaml};
use super::problem::{At, Place, Problems};
use crate::kubelet::flags::Flag;

/// The key of `environment` that stands for every service.
pub const EVERY_SERVICE: &str = "default";

#[derive(Clone, Debug, Default)]
pub struct Spec {
    /// Whether AL2's files are honoured, as after a call of bootstrap.sh.
    pub from_script: bool,
    pub cluster: Cluster,
    pub kubelet: Kubelet,
    pub containerd: Containerd,
    pub instance: Instance,
    pub time_limits: TimeLimits,
}

#[derive(Clone, Debug, Default)]
pub struct Kubelet {
    pub config: Option<Json>,
    pub flags: Vec<Flag>,
    pub max_pods_expression: Option<At<String>>,
    pub omit_max_pods: bool,
    pub name_is_instance_id: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Containerd {
    /// Replaces the built-in configuration.
    pub template: Option<At<toml::Table>>,
    /// Merged over either: first the files at the paths that AL2 read, then NodeConfig's TOML.
    pub al2_files: Vec<At<toml::Table>>,
    pub configs: Vec<At<toml::Table>>,
    /// Whether scripts that edit the result will have been written for AL2's.
    pub expects_al2: bool,
    pub base_runtime_spec: Option<Json>,
    pub pause_image: Option<String>,
    pub fast_image_pull: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Instance {
    /// The arguments for the image's `setup-local-disks`.
    pub local_disks: Option<Vec<String>>,
    pub mount_bpf: bool,
    /// Variables by service.
    pub environment: BTreeMap<String, BTreeMap<String, String>>,
    pub name_servers: Vec<String>,
    pub search_domains: Vec<String>,
}

/// How long to keep asking, where the user has said.
#[derive(Clone, Copy, Debug, Default)]
pub struct TimeLimits {
    pub cluster: Option<Duration>,
    pub node_name: Option<Duration>,
    pub metadata: Option<Duration>,
}

/// A spec, and what it still lacks before a node can join with it.
pub struct BuiltSpec {
    pub spec: Spec,
    pub gaps: Problems,
    /// Whether the inputs say anything about the cluster.
    pub names_cluster: bool,
    /// Whether they leave out any of its name, endpoint, CA and range.
    pub lacks_cluster: bool,
}

/// The spec is sound only if this adds no error to `problems` and leaves no gap.
pub fn build(inputs: &Inputs, problems: &mut Problems) -> BuiltSpec {
    let mut draft = Draft::default();
    if let Some(call) = &inputs.call {
        from_call::apply(call, inputs, &mut draft, problems);
    }
    draft.spec.from_script = inputs.honours_al2();
    let containerd = &mut draft.spec.containerd;
    containerd.expects_al2 = inputs.call.is_some() && inputs.node_configs.is_empty();
    for text in &inputs.containerd_drop_ins {
        let file = parse_toml(&text.body, &Place::within(text.clone()), problems);
        containerd.al2_files.extend(file);
    }
    let called = leftover::Called::of(&draft);
    for text in &inputs.node_configs {
        for (index, document) in yaml::parse(text, problems).iter().enumerate() {
            from_node_config::apply(document, index == 0, &mut draft, problems);
        }
    }
    if inputs.call.is_some() {
        called.give_way(&mut draft, problems);
    }
    let group = inputs.group.as_ref();
    let group = group.filter(|group| from_group::name_cluster(group, &mut draft));
    let unreadable = problems.has_errors();
    let mut outcome = draft.finish(problems);
    if let Some(group) = group {
        from_group::register(group, &mut outcome.spec.kubelet, problems);
    }
    if unreadable {
        // What seems to be missing is probably in the input that could not be read.
        outcome.gaps.0.clear();
    }
    outcome
}
