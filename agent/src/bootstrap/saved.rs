//! What a join remembers, so that the next one converges.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value as Json;
use sha2::{Digest, Sha256};

use super::input::Group;
use super::problem::Text;
use crate::aws::eks::Description;
use crate::aws::instance_types::InstanceType;
use crate::host::state::Stored;

/// The last join's inputs, as they were given. A reboot needs them, since
/// cloud-init runs a script only once.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Saved {
    pub instance_id: String,
    /// The user data's digest at the time, if it could be read.
    pub user_data: Option<String>,
    pub call: Option<BTreeMap<String, String>>,
    pub containerd_template: Option<Text>,
    /// Without the drop-ins, which are read afresh.
    pub node_configs: Vec<Text>,
    /// Settings parts that came in files, not in user data.
    pub settings: Vec<Text>,
    /// What the calling script had exported, such as its proxy.
    pub variables: BTreeMap<String, String>,
    /// The managed node group, if that is what named the cluster.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<Group>,
    pub learned: Learned,
}

impl Stored for Saved {
    const FILE: &'static str = "bootstrap-inputs.json";
}

/// AWS's answers, so that a reboot does not depend on AWS.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Learned {
    pub boot_id: Option<String>,
    pub private_dns_name: Option<String>,
    pub clusters: BTreeMap<String, Description>,
    pub instance_types: BTreeMap<String, InstanceType>,
}

/// What is on this disk because of us. It holds for any instance that boots from the disk.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Written {
    /// The digest of what each file was given; empty while it is being written.
    pub files: BTreeMap<String, String>,
    /// Our share of `kubelet-config.json`, to tell the user's edits from it.
    pub kubelet_config: Option<Json>,
    /// The name that we put into `/etc/hosts`.
    pub pinned_host: Option<String>,
    /// The boot in which the files were last written.
    pub boot_id: Option<String>,
    /// Edited files, while boot hooks see the originals.
    pub set_aside: BTreeMap<String, String>,
    pub containerd: ContainerdConfig,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ContainerdConfig {
    /// `config.toml` as we left it; none while it is being written.
    pub left: Option<String>,
    /// What scripts have changed in it, in the places of schema 3. Null is a removal.
    pub edit: Option<Json>,
    /// Further changes, which the config phase found and no join has tried yet.
    pub untried: Option<Json>,
}

impl Stored for Written {
    const FILE: &'static str = "bootstrap-files.json";
}

pub fn digest(content: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(content))
}
