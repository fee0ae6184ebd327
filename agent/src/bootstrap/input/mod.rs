//! Reads what users write, in all its forms. Nothing here judges the values.

pub mod call;
pub mod cloud_config;
pub mod encoding;
pub mod sed;
pub mod shell;
pub mod traced;
pub mod user_data;
pub mod yaml;

use serde::{Deserialize, Serialize};

use super::problem::Text;

/// Everything that one spec is made from, in the order in which it applies.
#[derive(Clone, Debug, Default)]
pub struct Inputs {
    pub group: Option<Group>,
    pub call: Option<call::Call>,
    /// The content of `--containerd-config-file`.
    pub containerd_template: Option<Text>,
    /// TOML files at the paths that AL2 read.
    pub containerd_drop_ins: Vec<Text>,
    pub node_configs: Vec<Text>,
}

/// What EKS would have added to the user data of a managed node group.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Group {
    pub cluster: String,
    /// Each as in `--node-labels`.
    pub labels: Vec<String>,
    /// Each as in `--register-with-taints`.
    pub taints: Vec<String>,
    /// Whether the user data is only scripts, which may have been written for AL2.
    pub scripted: bool,
}

impl Inputs {
    pub fn is_empty(&self) -> bool {
        self.group.is_none() && self.call.is_none() && self.node_configs.is_empty()
    }

    /// Whether the files that scripts edited on AL2 count.
    pub fn honours_al2(&self) -> bool {
        self.call.is_some() || self.group.as_ref().is_some_and(|group| group.scripted)
    }
}
