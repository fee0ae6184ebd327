//! Taking the node over from nodeadm, and handing it back.
//!
//! Both work on files alone, so they also run in a chroot or under a root folder.
//! Each step is atomic, and a second run finishes an interrupted one.

pub mod appended;
mod files;
mod folders;
mod ordering;

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::Serialize;
use tracing::{info, warn};

use self::files::{Claim, Content, File, SIGNATURE, STOCK};
use crate::host::systemd::{Job, Systemd, WATCH_UNIT};
use crate::host::{BINARY, Root, image, system};

const STOP_TIME_LIMIT: Duration = Duration::from_secs(60);
/// Our scripts are far shorter, and the stock nodeadm is a binary of many megabytes.
const SCRIPT_LIMIT: u64 = 1 << 20;

#[derive(Debug, Serialize)]
pub struct Change {
    pub action: Action,
    pub path: String,
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Write,
    /// Set the stock file aside, then write.
    Replace,
    Restore,
    Remove,
}

/// Returns what it changed; with `dry_run`, what it would change.
pub async fn install(root: &Root, dry_run: bool) -> Result<Vec<Change>> {
    ensure_permitted(root, dry_run)?;
    let made = folders::make(root, dry_run)?;
    let mut changes = Vec::from_iter(made.iter().map(|it| folder_change(Action::Write, it)));
    if !image::holds_this_program(root, BINARY)? {
        if !dry_run {
            image::copy_this_program(root, BINARY)?;
        }
        changes.push(change(Action::Write, BINARY));
    }
    let ordering = ordering::inherit(root)?;
    for (unit, masked) in &ordering.stranded {
        warn!(
            unit,
            "{unit} requires {masked}, which `install` masks, and so cannot start; take that name out of its Requires="
        );
    }
    for path in ordering::installed(root)? {
        if !ordering.drop_ins.contains_key(&path) {
            if !dry_run {
                remove(root, &path)?;
            }
            changes.push(change(Action::Remove, &path));
        }
    }
    let files = files::all(ordering.drop_ins);
    for file in &files {
        let Some(action) = to_install(root, file) else {
            continue;
        };
        if !dry_run {
            if let Action::Replace = action {
                image::duplicate(root, &file.path, &stock_path(file))?;
            }
            write(root, file)?;
        }
        changes.push(change(action, &file.path));
    }
    if !dry_run {
        settle(root, &files).await?;
        info!(changes = changes.len(), "installed");
    }
    Ok(changes)
}

/// The binary stays: a kubelet that is running gets its tokens from it.
pub async fn uninstall(root: &Root, dry_run: bool) -> Result<Vec<Change>> {
    ensure_permitted(root, dry_run)?;
    if !dry_run && let Some(systemd) = running_systemd(root).await? {
        let known = systemd.active_state(WATCH_UNIT).await?.is_some();
        if known {
            systemd.run(Job::Stop, WATCH_UNIT, STOP_TIME_LIMIT).await?;
        }
    }
    let drop_ins = ordering::installed(root)?.into_iter();
    let files = files::all(drop_ins.map(|path| (path, String::new())).collect());
    // Without this, a mask that the operator made would be taken for ours.
    let installed = files
        .iter()
        .any(|file| file.claim == Claim::Ours && present(root, &file.path));
    let mut changes = Vec::new();
    for file in files.iter().rev() {
        let Some(action) = to_uninstall(root, file, installed) else {
            continue;
        };
        match action {
            _ if dry_run => {}
            Action::Restore => image::rename(root, &stock_path(file), &file.path)?,
            _ => remove(root, &file.path)?,
        }
        changes.push(change(action, &file.path));
    }
    let removals = changes
        .iter()
        .filter(|it| matches!(it.action, Action::Remove));
    let emptied = folders::remove(root, removals.map(|it| it.path.clone()).collect(), dry_run)?;
    changes.extend(emptied.iter().map(|it| folder_change(Action::Remove, it)));
    if !dry_run {
        for file in &files {
            root.remove(stock_path(file))?;
        }
        image::remove_empty_folders(root, Path::new(STOCK).parent().unwrap_or(Path::new(STOCK)));
        settle(root, &files).await?;
        info!(
            changes = changes.len(),
            "uninstalled; nodeadm has the node from the next boot on"
        );
    }
    Ok(changes)
}

fn to_install(root: &Root, file: &File) -> Option<Action> {
    if !present(root, &file.path) {
        return Some(Action::Write);
    }
    match file.claim {
        Claim::Seeded => None,
        Claim::Displaced if !is_ours(root, file) => Some(Action::Replace),
        _ => (!is_current(root, file)).then_some(Action::Write),
    }
}

fn to_uninstall(root: &Root, file: &File, installed: bool) -> Option<Action> {
    let exists = present(root, &file.path);
    match file.claim {
        Claim::Ours => exists.then_some(Action::Remove),
        Claim::Seeded => (installed && is_current(root, file)).then_some(Action::Remove),
        // Someone has put a file of their own there since, such as a newer nodeadm.
        Claim::Displaced if exists && !is_ours(root, file) => None,
        Claim::Displaced if present(root, &stock_path(file)) => Some(Action::Restore),
        Claim::Displaced => (installed && exists).then_some(Action::Remove),
    }
}

fn write(root: &Root, file: &File) -> Result<bool> {
    match &file.content {
        Content::Text(text) => root.write(&file.path, text, 0o644),
        Content::Script(text) => root.write(&file.path, text, 0o755),
        Content::Link(target) => root.symlink(&file.path, target),
    }
}

/// Takes a drop-in's folder along, if that was its last file.
fn remove(root: &Root, path: &str) -> Result<()> {
    root.remove(path)?;
    if let Some((folder, _)) = path.rsplit_once('/')
        && folder.starts_with(files::OUR_UNITS)
        && folder.ends_with(".d")
    {
        image::remove_if_empty(root, Path::new(folder));
    }
    Ok(())
}

fn is_current(root: &Root, file: &File) -> bool {
    let holds = |text: &str, mode| {
        image::file_mode(root, &file.path) == Some(mode)
            && short_text(root, &file.path).is_some_and(|found| found == text)
    };
    match &file.content {
        Content::Text(text) => holds(text, 0o644),
        Content::Script(text) => holds(text, 0o755),
        Content::Link(target) => root.read_link(&file.path) == Some(target.into()),
    }
}

fn is_ours(root: &Root, file: &File) -> bool {
    match file.content {
        Content::Script(_) => short_text(root, &file.path).is_some_and(|t| t.contains(SIGNATURE)),
        _ => is_current(root, file),
    }
}

fn short_text(root: &Root, path: &str) -> Option<String> {
    String::from_utf8(root.read(path, SCRIPT_LIMIT).ok()??).ok()
}

/// Unlike `Root::exists`, this counts a link whose target is missing.
fn present(root: &Root, path: &str) -> bool {
    root.entry(path).symlink_metadata().is_ok()
}

fn stock_path(file: &File) -> String {
    format!("{STOCK}{}", file.path)
}

fn change(action: Action, path: &str) -> Change {
    let path = path.to_owned();
    Change { action, path }
}

fn folder_change(action: Action, folder: &str) -> Change {
    change(action, &format!("{folder}/"))
}

fn ensure_permitted(root: &Root, dry_run: bool) -> Result<()> {
    ensure!(
        dry_run || !root.is_live() || system::is_superuser(),
        "this changes files in /etc and /usr: run it with sudo, or pass --dry-run"
    );
    Ok(())
}

/// Tells SELinux and systemd. A repeated run does so too, since the first may have died before it.
async fn settle(root: &Root, files: &[File]) -> Result<()> {
    // Labelling goes down into a folder, and one in use may hold pods' volumes.
    let folders = folders::recorded(root)?;
    let is_new = |folder: &&String| root.list(folder).is_ok_and(|names| names.is_empty());
    let folders = folders.iter().filter(is_new).map(String::as_str);
    let paths = files.iter().map(|file| file.path.as_str()).chain(folders);
    image::restore_labels(root, paths.chain([BINARY, STOCK])).await?;
    if let Err(error) = image::update_journal_catalog(root).await {
        warn!(
            error = format!("{error:#}"),
            "`journalctl -x` will lack the agent's explanations"
        );
    }
    match running_systemd(root).await? {
        Some(systemd) => systemd.reload().await,
        None => Ok(()),
    }
}

async fn running_systemd(root: &Root) -> Result<Option<Systemd>> {
    // The test of sd_booted(3). It fails in a chroot.
    if root.is_live() && root.exists("/run/systemd/system") {
        Systemd::connect(root).await.map(Some)
    } else {
        Ok(None)
    }
}
