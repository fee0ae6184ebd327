//! The image's own programs, such as `setup-local-disks`. For a running node only.

use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use nix::mount::{MsFlags, mount};
use tokio::process::Command;

use crate::host::Root;

const SAVED_ARRAYS: &str = "/.aws/mdadm.conf";
const BPF_FOLDER: &str = "/sys/fs/bpf";
/// It copies /var/lib/containerd, which may hold large images.
const DISK_TIME_LIMIT: Duration = Duration::from_secs(1800);

#[derive(Debug, thiserror::Error)]
#[error("{program} ended with {status}: {ending}")]
pub(super) struct Failed {
    program: String,
    pub status: ExitStatus,
    /// The last lines that it printed.
    pub ending: String,
}

/// The program's stdout. Its error holds the end of its stderr.
pub(in crate::host) async fn output(command: &mut Command, time_limit: Duration) -> Result<String> {
    let program = command.as_std().get_program().display().to_string();
    let output = command.stdin(Stdio::null()).kill_on_drop(true).output();
    let output = tokio::time::timeout(time_limit, output)
        .await
        .map_err(|_| anyhow!("{program} did not end within {} s", time_limit.as_secs()))?
        .with_context(|| format!("cannot run {program}"))?;
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    let said = format!("{stdout}{}", String::from_utf8_lossy(&output.stderr));
    let said: Vec<_> = said.lines().collect();
    let ending = said[said.len().saturating_sub(5)..].join("; ");
    let status = output.status;
    ensure!(
        status.success(),
        Failed {
            program,
            status,
            ending
        }
    );
    Ok(stdout)
}

pub async fn set_up_local_disks(root: &Root, arguments: &[String]) -> Result<()> {
    // A stop and start blanks the disks. Older images trust this file instead
    // of looking, and then never build the array again.
    let arrays = root.read_text("/proc/mdstat")?.unwrap_or_default();
    if !arrays.lines().any(|line| line.starts_with("md")) {
        root.remove(SAVED_ARRAYS)?;
    }
    let mut command = Command::new("setup-local-disks");
    let done = output(command.args(arguments), DISK_TIME_LIMIT).await;
    done.map(drop).context("cannot set up the local disks")
}

pub fn mount_bpf(root: &Root) -> Result<()> {
    let mounts = root
        .read("/proc/self/mounts", 64 << 20)?
        .unwrap_or_default();
    let mounts = String::from_utf8_lossy(&mounts);
    if mounts
        .lines()
        .any(|line| line.split(' ').nth(1) == Some(BPF_FOLDER))
    {
        return Ok(());
    }
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    mount(
        Some("bpffs"),
        BPF_FOLDER,
        Some("bpf"),
        flags,
        Some("mode=700"),
    )
    .with_context(|| format!("cannot mount {BPF_FOLDER}"))
}
