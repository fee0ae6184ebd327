//! What the agent remembers across restarts: JSON files with a format version.

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::Root;
use crate::retry::{Pace, Retrier};

pub const FOLDER: &str = "/var/lib/gpu-node-agent";
/// For what a reboot makes meaningless. It is in memory, so a full disk cannot touch it.
pub const RUNTIME_FOLDER: &str = "/run/gpu-node-agent";
const MIRROR_INTERVAL: std::time::Duration = std::time::Duration::from_millis(250);
const SIZE_LIMIT: u64 = 8 << 20;

/// A value with a file of its own.
pub trait Stored: Serialize + DeserializeOwned {
    const FOLDER: &'static str = FOLDER;
    const FILE: &'static str;
    /// Raise this, and migrate in [`load`], when older files no longer deserialise.
    const FORMAT: u32 = 1;
}

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    format: u32,
    state: T,
}

fn path<T: Stored>() -> String {
    format!("{}/{}", T::FOLDER, T::FILE)
}

/// The saved value, or `None` if there is none. A damaged file is an error.
pub fn load<T: Stored>(root: &Root) -> Result<Option<T>> {
    let path = path::<T>();
    let Some(content) = root.read(&path, SIZE_LIMIT)? else {
        return Ok(None);
    };
    let damaged = || format!("{path} is damaged");
    let Envelope { format, state } =
        serde_json::from_slice::<Envelope<serde_json::Value>>(&content).with_context(damaged)?;
    if format != T::FORMAT {
        bail!(
            "{path} has format {format}, and this version reads {}; upgrade the agent or remove the file",
            T::FORMAT
        );
    }
    serde_json::from_value(state).with_context(damaged)
}

/// A value as its file has it.
pub struct Encoded {
    path: String,
    content: serde_json::Result<Vec<u8>>,
    is_durable: bool,
}

pub fn encode<T: Stored>(state: &T) -> Encoded {
    Encoded {
        path: path::<T>(),
        content: serde_json::to_vec_pretty(&Envelope {
            format: T::FORMAT,
            state,
        }),
        is_durable: T::FOLDER != RUNTIME_FOLDER,
    }
}

impl Encoded {
    /// Readable by root alone, since saved inputs can hold proxy passwords.
    fn write(self, root: &Root) -> Result<()> {
        match self.is_durable {
            true => root.write(self.path, self.content?, 0o600).map(drop),
            false => root.write_unsynced(self.path, self.content?, 0o600),
        }
    }
}

pub fn save<T: Stored>(root: &Root, state: &T) -> Result<()> {
    encode(state).write(root)
}

pub fn remove<T: Stored>(root: &Root) -> Result<()> {
    root.remove(path::<T>()).map(drop)
}

/// For a daemon, which must go on without its state sooner than stop.
pub fn recall<T: Stored + Default>(root: &Root) -> T {
    let state = load(root).unwrap_or_else(|error| {
        tracing::warn!(error = format!("{error:#}"), "ignoring saved state");
        None
    });
    state.unwrap_or_default()
}

/// The counterpart of [`recall`]: a failure is logged and no more.
pub fn remember<T: Stored>(root: &Root, state: &T) {
    if let Err(error) = save(root, state) {
        tracing::warn!(
            error = format!("{error:#}"),
            "cannot save state; going on without"
        );
    }
}

/// Saves each new value until it is on the disk, off the runtime's thread: the disk may be
/// slow, full or gone. Nothing waits for it. `pick` gives `None` while nothing is to be saved.
pub async fn mirror<V>(
    root: &Root,
    mut values: watch::Receiver<V>,
    mut pick: impl FnMut(&V) -> Option<Encoded>,
) {
    let mut retrier = Retrier::new("save state", Pace::Relaxed);
    loop {
        let value = pick(&values.borrow_and_update());
        if let Some(value) = value {
            let root = root.clone();
            if let Ok(Err(error)) = spawn_blocking(move || value.write(&root)).await {
                retrier.failed(error).await;
                continue;
            }
            retrier.succeeded();
            sleep(MIRROR_INTERVAL).await;
        }
        if values.changed().await.is_err() {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Count(u32);

    impl Stored for Count {
        const FILE: &'static str = "count.json";
    }

    #[test]
    fn saved_state_opens_and_damaged_or_newer_state_is_named() {
        let folder = tempfile::tempdir().unwrap();
        let root = Root::new(Some(folder.path().to_owned()));
        assert_eq!(load::<Count>(&root).unwrap(), None);
        save(&root, &Count(3)).unwrap();
        assert_eq!(load(&root).unwrap(), Some(Count(3)));

        for (content, cause) in [
            ("{\"form", "is damaged"),
            (r#"{"format":2,"state":{}}"#, "has format 2"),
        ] {
            root.write(path::<Count>(), content, 0o600).unwrap();
            let error = load::<Count>(&root).unwrap_err().to_string();
            assert!(
                error.contains("count.json") && error.contains(cause),
                "{error}"
            );
        }
    }
}
