//! The machine and the image's own tools, as joining needs them.

pub mod containerd;
mod machine;
mod tools;

use std::fs::{File, TryLockError};
use std::net::IpAddr;
use std::os::unix::process::CommandExt;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::time::timeout;

pub use machine::Machine;
pub(super) use tools::output;
pub use tools::{mount_bpf, set_up_local_disks};

use super::Root;

/// Holds off other joins until the result is dropped. The lock is on a folder
/// of the image, so that a refused input leaves no file behind.
pub async fn lock(root: &Root, time_limit: Duration) -> Result<Option<File>> {
    let Ok(folder) = File::open(root.path("/etc/eks")) else {
        return Ok(None);
    };
    let announce = || tracing::info!("waiting for another bootstrap or init to end");
    match super::lock::take(&folder, time_limit, announce).await {
        Ok(()) => Ok(Some(folder)),
        Err(TryLockError::Error(error)) => Err(error).context("cannot lock /etc/eks"),
        Err(TryLockError::WouldBlock) => bail!(
            "another bootstrap or init is still running; see `systemctl status gpu-node-agent-run`"
        ),
    }
}

pub fn is_superuser() -> bool {
    nix::unistd::geteuid().is_root()
}

/// A host's addresses, sorted.
pub async fn resolve(host: &str) -> Result<Vec<IpAddr>> {
    let found = timeout(Duration::from_secs(15), tokio::net::lookup_host((host, 0))).await??;
    let mut addresses: Vec<_> = found.map(|address| address.ip()).collect();
    addresses.sort();
    addresses.dedup();
    Ok(addresses)
}

/// Starts this command afresh with more variables, unless it has them already.
/// The AWS SDK and child processes read the environment, and a process with
/// threads cannot safely change its own.
pub fn adopt_variables<'a>(
    variables: impl IntoIterator<Item = (&'a String, &'a String)>,
) -> Result<()> {
    let missing: Vec<_> = variables
        .into_iter()
        .filter(|(name, value)| std::env::var(name).ok().as_ref() != Some(value))
        .collect();
    if missing.is_empty() {
        return Ok(());
    }
    let mut arguments = std::env::args_os();
    let error = std::process::Command::new(std::env::current_exe()?)
        .arg0(arguments.next().unwrap_or_default())
        .args(arguments)
        .envs(missing)
        .exec();
    Err(error).context("cannot start again with the configured environment")
}
