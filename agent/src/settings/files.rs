//! The files that settings come from, as they are on the disk and as they last were when good.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Layer;
use crate::host::Root;
use crate::host::state::Stored;
use crate::text;

pub const MAIN_FILE: &str = "/etc/gpu-node-agent/config.toml";
pub const DROP_INS: &str = "/etc/gpu-node-agent/config.d";
/// Where each boot leaves the user-data part for the commands that run later.
pub const USER_DATA_FILE: &str = "/run/gpu-node-agent/user-data.toml";
const FILE_LIMIT: u64 = 1 << 20;

/// Each file's path, and its text or why that cannot be had. Later ones win.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Files(pub Vec<(String, Result<String, String>)>);

/// By path, the last text that had no bad value.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LastGood(pub(super) BTreeMap<String, String>);

impl Stored for LastGood {
    const FILE: &'static str = "settings-last-good.json";
}

impl Files {
    pub fn read(root: &Root) -> Self {
        let read = |path: String| {
            let bytes = root.read(&path, FILE_LIMIT).transpose()?;
            let text = bytes.map(|bytes| text::tidy(&bytes));
            Some((path, text.map_err(|error| format!("{error:#}"))))
        };
        let mut files = Vec::from_iter(read(MAIN_FILE.into()));
        match root.list(DROP_INS) {
            Ok(mut names) => {
                names.retain(|name| name.ends_with(".toml") && !name.starts_with('.'));
                files.extend(
                    names
                        .iter()
                        .filter_map(|name| read(format!("{DROP_INS}/{name}"))),
                );
            }
            Err(error) => files.push((DROP_INS.into(), Err(format!("{error:#}")))),
        }
        files.extend(read(USER_DATA_FILE.into()));
        Self(files)
    }

    pub(super) fn with_user_data(mut self, layer: Option<&Layer>) -> Self {
        self.0.retain(|(path, _)| path != USER_DATA_FILE);
        self.0
            .extend(layer.map(|layer| (USER_DATA_FILE.into(), Ok(layer.to_string()))));
        self
    }
}
