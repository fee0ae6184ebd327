//! The agent's own settings: defaults, then files, then a user-data part.
//! `docs/settings.md` is the reference.

pub mod health;
pub mod interruption;
pub mod join;
mod layer;
mod reasons;
mod seconds;

use anyhow::Result;
use serde::{Deserialize, Serialize};

pub use layer::Layer;
pub use seconds::Seconds;

use crate::error::invalid;
use crate::host::Root;
use crate::text;

pub const MAIN_FILE: &str = "/etc/gpu-node-agent/config.toml";
pub const DROP_INS: &str = "/etc/gpu-node-agent/config.d";
const FILE_LIMIT: u64 = 1 << 20;
pub const USER_DATA_TYPE: &str = "application/gpu-node-agent+toml";
/// Where each boot leaves the user-data part for the commands that run later.
pub const USER_DATA_FILE: &str = "/run/gpu-node-agent/user-data.toml";

/// Every key has a default, so that any layer is also valid alone.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub bootstrap: join::Bootstrap,
    pub health: health::Health,
    pub efa: health::Efa,
    pub notices: interruption::Notices,
    pub drain: interruption::Drain,
    pub lifecycle: interruption::Lifecycle,
    pub webhook: interruption::Webhook,
    pub metrics: Metrics,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Metrics {
    /// Where `watch` serves `/metrics` and `/healthz`.
    pub listen: Option<std::net::SocketAddr>,
}

impl Settings {
    /// The files' settings and those that this boot's user data left.
    pub fn load(root: &Root) -> Result<Self> {
        Self::load_with(root, read_layer(root, USER_DATA_FILE)?.as_ref())
    }

    /// The files' settings, with `user_data` over them. Unknown names are warnings.
    pub fn load_with(root: &Root, user_data: Option<&Layer>) -> Result<Self> {
        let drop_ins = root.list(DROP_INS)?.into_iter();
        let drop_ins = drop_ins.filter(|name| name.ends_with(".toml") && !name.starts_with('.'));
        let mut merged = Layer::default();
        for path in std::iter::once(MAIN_FILE.to_owned())
            .chain(drop_ins.map(|name| format!("{DROP_INS}/{name}")))
        {
            if let Some(layer) = read_layer(root, &path)? {
                merged.merge(&layer);
            }
        }
        if let Some(layer) = user_data {
            merged.merge(layer);
        }
        for problem in merged.unknown_names() {
            tracing::warn!(problem, "ignoring an unknown setting");
        }
        merged.settings()
    }
}

fn read_layer(root: &Root, path: &str) -> Result<Option<Layer>> {
    let bytes = root
        .read(path, FILE_LIMIT)
        .map_err(|error| invalid!("{error:#}"))?;
    bytes
        .map(|bytes| Layer::parse(path, 1, &text::tidy(&bytes)))
        .transpose()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn the_reference_gives_every_key_with_its_default() {
        let reference = include_str!("../../../docs/settings.md");
        let (keys, _) = reference.split_once("## Environment").unwrap();
        let documented: BTreeMap<String, String> = keys
            .lines()
            .filter_map(|line| {
                let mut cells = line
                    .strip_prefix("| `")?
                    .split(" | ")
                    .map(|cell| cell.trim_matches('`').to_owned());
                Some((cells.next()?, cells.next()?))
            })
            .collect();

        let mut defaults = BTreeMap::new();
        for (section, values) in serde_json::to_value(Settings::default())
            .unwrap()
            .as_object()
            .unwrap()
        {
            for (key, value) in values.as_object().unwrap() {
                let value = if value.is_null() {
                    "unset".into()
                } else {
                    value.to_string()
                };
                defaults.insert(format!("{section}.{key}"), value);
            }
        }
        assert_eq!(documented, defaults);
    }
}
