//! What an image build does to the operating system.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};

use super::{Root, system};

/// The running program, even if its file has since been replaced.
const THIS_PROGRAM: &str = "/proc/self/exe";
const TOOL_TIME_LIMIT: Duration = Duration::from_secs(120);
const FILE_LIMIT: u64 = 1 << 30;

/// The permissions of a regular file; `None` for anything else, links included.
pub fn file_mode(root: &Root, path: &str) -> Option<u32> {
    let metadata = root.entry(path).symlink_metadata().ok()?;
    let mode = metadata.permissions().mode() & 0o7777;
    metadata.is_file().then_some(mode)
}

pub fn holds_this_program(root: &Root, path: &str) -> Result<bool> {
    let Ok(there) = root.path(path).metadata() else {
        return Ok(false);
    };
    let this = fs::metadata(THIS_PROGRAM).context("cannot find this program: mount /proc")?;
    if (this.dev(), this.ino()) == (there.dev(), there.ino()) {
        return Ok(true);
    }
    let alike = this.len() == there.len() && there.mode() & 0o7777 == 0o755;
    Ok(alike && root.read(path, FILE_LIMIT)? == Some(this_program()?))
}

pub fn copy_this_program(root: &Root, path: &str) -> Result<()> {
    root.write(path, this_program()?, 0o755).map(drop)
}

fn this_program() -> Result<Vec<u8>> {
    fs::read(THIS_PROGRAM).context("cannot read this program: mount /proc")
}

/// Copies a file with its mode, or a link as a link.
pub fn duplicate(root: &Root, from: &str, to: &str) -> Result<()> {
    if let Some(target) = root.read_link(from) {
        return root.symlink(to, target).map(drop);
    }
    let neither = || format!("{from} is neither a file nor a link; move it away");
    let mode = file_mode(root, from).with_context(neither)?;
    let content = root.read(from, FILE_LIMIT)?.with_context(neither)?;
    root.write(to, content, mode).map(drop)
}

/// Moves a file or link, also between file systems.
pub fn rename(root: &Root, from: &str, to: &str) -> Result<()> {
    duplicate(root, from, to)?;
    root.remove(from).map(drop)
}

pub fn make_folder(root: &Root, path: &str) -> Result<()> {
    let path = root.path(path);
    fs::create_dir_all(&path).with_context(|| format!("cannot make {}", path.display()))
}

/// Removes every folder at or below `path` that holds no file.
pub fn remove_empty_folders(root: &Root, path: &Path) {
    if root.read_link(path).is_some() {
        return;
    }
    for name in root.list(path).unwrap_or_default() {
        remove_empty_folders(root, &path.join(name));
    }
    remove_if_empty(root, path);
}

pub fn remove_if_empty(root: &Root, path: &Path) {
    // This fails for exactly what has to stay.
    let _ = fs::remove_dir(root.entry(path));
}

/// Gives files the SELinux labels that the policy names, which atomic writes do not keep.
/// A system without SELinux's tools has no labels to restore.
pub async fn restore_labels(root: &Root, paths: impl Iterator<Item = &str>) -> Result<()> {
    let paths = paths.filter(|path| Path::new(path).symlink_metadata().is_ok());
    let arguments = ["-R", "--"].into_iter().chain(paths);
    run_if_installed(root, "/usr/sbin/restorecon", arguments)
        .await
        .context("cannot restore SELinux labels; fix the policy and run this again")
}

pub async fn update_journal_catalog(root: &Root) -> Result<()> {
    run_if_installed(root, "/usr/bin/journalctl", ["--update-catalog"]).await
}

/// Does nothing under a root folder, where the host's tools would change the host.
async fn run_if_installed<'a>(
    root: &Root,
    program: &str,
    arguments: impl IntoIterator<Item = &'a str>,
) -> Result<()> {
    if !root.is_live() || !root.exists(program) {
        return Ok(());
    }
    let mut command = tokio::process::Command::new(program);
    let ran = system::output(command.args(arguments), TOOL_TIME_LIMIT);
    ran.await.map(drop)
}
