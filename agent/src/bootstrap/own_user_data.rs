//! This instance's user data, and what a join needs to know about it.

use std::time::Duration;

use anyhow::Result;

use super::facts::Instance;
use super::input::encoding::SIZE_LIMIT;
use super::input::user_data::{self, Bare, Parts};
use super::problem::{Place, Problem, Problems, Text};
use super::saved::{self, Saved};
use super::validate;
use crate::host::{Root, cloud_init};

pub struct UserData {
    pub digest: String,
    pub is_empty: bool,
    /// Whether it surely holds nothing for cloud-init.
    pub is_all_ours: bool,
    pub mentions_bootstrap: bool,
    pub calls_bootstrap: bool,
    /// Whether a script calls bootstrap.sh or `init`.
    pub joins_by_script: bool,
    pub node_configs: Vec<Text>,
    pub settings: Vec<Text>,
    /// They count only if its NodeConfig does.
    pub problems: Vec<Problem>,
}

impl UserData {
    pub async fn read(instance: &Instance) -> Result<Self> {
        let bytes = instance.imds.bytes("user-data").await?.unwrap_or_default();
        Ok(Self::unpack(&bytes))
    }

    /// For when the node's inputs come from elsewhere, so that it can do without.
    pub async fn glance(instance: &Instance) -> Option<Self> {
        let imds = instance.imds.with_time_limit(Duration::from_secs(2));
        let bytes = imds.bytes("user-data").await;
        let bytes = bytes.inspect_err(
            |error| tracing::warn!(%error, "cannot look for settings in the user data"),
        );
        Some(Self::unpack(&bytes.ok()?.unwrap_or_default()))
    }

    /// Whether cloud-init may run anything, for the user data or for the image.
    pub fn runs_scripts(&self, root: &Root) -> bool {
        !self.is_all_ours || cloud_init::has_own_work(root).unwrap_or(true)
    }

    pub fn has_changed_since(&self, saved: &Saved) -> bool {
        let then = saved.user_data.as_ref();
        then.is_some_and(|then| *then != self.digest)
    }

    fn unpack(bytes: &[u8]) -> Self {
        let mut problems = Problems::default();
        let parts = if bytes.len() > SIZE_LIMIT {
            problems.error(
                &Place::named("user data"),
                "larger than the limit of 1 MiB; make it smaller",
            );
            Parts::default()
        } else {
            user_data::unpack("user data", bytes, Bare::ByContent, &mut problems)
        };
        let mut lines = parts.foreign.iter().flat_map(|part| part.text.body.lines());
        let mentions_bootstrap = lines.any(|line| {
            line.contains("/etc/eks/bootstrap.sh") && !line.trim_start().starts_with('#')
        });
        let joins = validate::scripted_joins(&parts);
        Self {
            digest: saved::digest(bytes),
            is_empty: bytes.trim_ascii().is_empty(),
            is_all_ours: parts.foreign.is_empty() && problems.0.is_empty(),
            mentions_bootstrap,
            calls_bootstrap: joins.iter().any(|join| join.call.is_some()),
            joins_by_script: !joins.is_empty(),
            node_configs: parts.node_configs,
            settings: parts.settings,
            problems: problems.0,
        }
    }
}
