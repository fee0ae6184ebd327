//! Stored state that holds for one boot, since a reboot resets every GPU.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::host::state::{self, Stored};
use crate::host::{Root, boot};

#[derive(Serialize, Deserialize)]
pub struct OfBoot<T> {
    pub boot_id: Option<String>,
    #[serde(flatten)]
    pub value: T,
}

impl<T: Stored> Stored for OfBoot<T> {
    const FILE: &'static str = T::FILE;
    const FORMAT: u32 = T::FORMAT;
}

/// What was kept in this boot. A file that cannot be read counts as absent:
/// the kernel log and the next check say most of it again.
pub fn recall<T: Stored>(root: &Root) -> Option<T> {
    let kept = state::load::<OfBoot<T>>(root).inspect_err(|error| {
        tracing::debug!(error = format!("{error:#}"), "ignoring stored health state")
    });
    kept.ok()?
        .filter(|kept| kept.boot_id == boot::id(root))
        .map(|kept| kept.value)
}

pub fn keep<T: Stored>(root: &Root, value: T) -> Result<()> {
    state::save(
        root,
        &OfBoot {
            boot_id: boot::id(root),
            value,
        },
    )
}

/// As [`keep`], off the runtime's thread. A full disk must not stop the checks.
pub async fn keep_or_warn<T: Stored + Send + 'static>(root: &Root, value: T) {
    let root = root.clone();
    if let Ok(Err(error)) = tokio::task::spawn_blocking(move || keep(&root, value)).await {
        tracing::warn!(error = format!("{error:#}"), "cannot store health state");
    }
}
