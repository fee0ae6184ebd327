//! File access by node path, on the node itself or below a root folder.

use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail};
use atomic_write_file::AtomicWriteFile;
use atomic_write_file::unix::OpenOptionsExt as _;

/// The limit for files that are read as text.
const TEXT_LIMIT: u64 = 1 << 20;
/// As many links as Linux follows in one path.
const LINK_LIMIT: usize = 40;

#[derive(Clone, Debug)]
pub struct Root {
    folder: Option<PathBuf>,
}

impl Root {
    pub fn new(folder: Option<PathBuf>) -> Self {
        Self {
            folder: folder.map(|folder| std::path::absolute(&folder).unwrap_or(folder)),
        }
    }

    /// Whether this is the running node, where units may be started.
    pub fn is_live(&self) -> bool {
        self.folder.is_none()
    }

    pub fn folder(&self) -> Option<&Path> {
        self.folder.as_deref()
    }

    /// Where a node path really is. Below a root folder, links resolve as they
    /// would in a chroot, so that none leads out to the host's own files.
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        let Some(folder) = &self.folder else {
            return path.as_ref().to_owned();
        };
        let mut resolved = folder.clone();
        let mut pending = steps(path.as_ref());
        let mut links = 0;
        while let Some(step) = pending.pop() {
            if step == ".." {
                if resolved != *folder {
                    resolved.pop();
                }
                continue;
            }
            resolved.push(step);
            if links < LINK_LIMIT
                && let Ok(target) = fs::read_link(&resolved)
            {
                links += 1;
                resolved.pop();
                if target.is_absolute() {
                    resolved.clone_from(folder);
                }
                pending.extend(steps(target.strip_prefix(folder).unwrap_or(&target)));
            }
        }
        resolved
    }

    /// As [`Self::path`], but a link in the last place is not followed.
    pub fn entry(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        match (path.parent(), path.file_name()) {
            (Some(parent), Some(name)) => self.path(parent).join(name),
            _ => self.path(path),
        }
    }

    pub fn exists(&self, path: impl AsRef<Path>) -> bool {
        self.path(path).exists()
    }

    /// The file's content, or `None` if there is no such file.
    pub fn read(&self, path: impl AsRef<Path>, limit: u64) -> Result<Option<Vec<u8>>> {
        let path = self.path(path);
        let failed = || format!("cannot read {}", path.display());
        let Some(file) = present(File::open(&path)).with_context(failed)? else {
            return Ok(None);
        };
        let mut content = Vec::new();
        file.take(limit.saturating_add(1))
            .read_to_end(&mut content)
            .with_context(failed)?;
        if content.len() as u64 > limit {
            bail!(
                "{} is larger than the limit of {limit} bytes",
                path.display()
            );
        }
        Ok(Some(content))
    }

    /// Up to 1 MiB of text, or `None` if there is no such file.
    pub fn read_text(&self, path: impl AsRef<Path>) -> Result<Option<String>> {
        let Some(content) = self.read(&path, TEXT_LIMIT)? else {
            return Ok(None);
        };
        match crate::text::decode(&content) {
            (text, false) => Ok(Some(text.into_owned())),
            (_, true) => bail!("{} is not UTF-8 text", self.path(path).display()),
        }
    }

    /// A link's target, or `None` if the path is absent or no link.
    pub fn read_link(&self, path: impl AsRef<Path>) -> Option<PathBuf> {
        fs::read_link(self.entry(path)).ok()
    }

    /// The names in a folder, sorted; none if there is no such folder.
    pub fn list(&self, path: impl AsRef<Path>) -> Result<Vec<String>> {
        let path = self.path(path);
        let failed = || format!("cannot list {}", path.display());
        let mut names = Vec::new();
        for entry in present(fs::read_dir(&path))
            .with_context(failed)?
            .into_iter()
            .flatten()
        {
            names.extend(entry.with_context(failed)?.file_name().into_string());
        }
        names.sort();
        Ok(names)
    }

    /// Replaces the file atomically and durably, and says whether it changed.
    /// A link at the path is replaced, not followed.
    pub fn write(
        &self,
        path: impl AsRef<Path>,
        content: impl AsRef<[u8]>,
        mode: u32,
    ) -> Result<bool> {
        let (path, content) = (self.entry(path), content.as_ref());
        let write = || -> io::Result<bool> {
            prepare(&path)?;
            if holds(&path, content, mode) {
                return Ok(false);
            }
            let mut file = AtomicWriteFile::options()
                .preserve_mode(false)
                .mode(mode)
                .open(&path)?;
            file.set_permissions(Permissions::from_mode(mode))?;
            file.write_all(content)?;
            file.commit()?;
            Ok(true)
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }

    /// Replaces the file atomically, without waiting for a disk. For what a reboot makes meaningless.
    pub fn write_unsynced(
        &self,
        path: impl AsRef<Path>,
        content: impl AsRef<[u8]>,
        mode: u32,
    ) -> Result<()> {
        let path = self.entry(path);
        let write = || -> io::Result<()> {
            prepare(&path)?;
            let suffix: String = std::iter::repeat_with(fastrand::alphanumeric)
                .take(6)
                .collect();
            let temporary = path.with_file_name(temporary_prefix(&path) + &suffix);
            let mut options = File::options();
            let mut file = options
                .write(true)
                .create_new(true)
                .mode(mode)
                .open(&temporary)?;
            file.write_all(content.as_ref())?;
            fs::rename(&temporary, &path)
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }

    /// Opens a file that only its owner can lock, and makes it if need be.
    pub fn lock_file(&self, path: impl AsRef<Path>) -> io::Result<File> {
        let path = self.path(path);
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        File::options()
            .create(true)
            .append(true)
            .mode(0o600)
            .open(path)
    }

    /// Whether a process holds the lock of such a file.
    pub fn is_locked(&self, path: impl AsRef<Path>) -> bool {
        let file = File::open(self.path(path));
        file.is_ok_and(|file| matches!(file.try_lock_shared(), Err(fs::TryLockError::WouldBlock)))
    }

    /// Makes `path` a link to `target` atomically, and says whether it changed.
    pub fn symlink(&self, path: impl AsRef<Path>, target: impl AsRef<Path>) -> Result<bool> {
        let (path, target) = (self.entry(path), target.as_ref());
        let link = || -> io::Result<bool> {
            prepare(&path)?;
            if fs::read_link(&path).is_ok_and(|old| old == target) {
                return Ok(false);
            }
            let temporary = path.with_file_name(format!("{}newlnk", temporary_prefix(&path)));
            std::os::unix::fs::symlink(target, &temporary)?;
            fs::rename(&temporary, &path)?;
            Ok(true)
        };
        link().with_context(|| format!("cannot link {} to {}", path.display(), target.display()))
    }

    /// Removes a file or link, and says whether there was one.
    pub fn remove(&self, path: impl AsRef<Path>) -> Result<bool> {
        let path = self.entry(path);
        let removed = present(fs::remove_file(&path));
        Ok(removed
            .with_context(|| format!("cannot remove {}", path.display()))?
            .is_some())
    }
}

/// A path's components in reverse, ready to be popped.
fn steps(path: &Path) -> Vec<OsString> {
    path.components()
        .filter(|part| matches!(part, Component::Normal(_) | Component::ParentDir))
        .map(|part| part.as_os_str().to_owned())
        .rev()
        .collect()
}

fn present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

fn holds(path: &Path, content: &[u8], mode: u32) -> bool {
    fs::symlink_metadata(path).is_ok_and(|old| {
        old.is_file()
            && old.len() == content.len() as u64
            && old.permissions().mode() & 0o7777 == mode
    }) && fs::read(path).is_ok_and(|old| old == content)
}

/// An atomic write goes through a sibling with this prefix and six more characters.
fn temporary_prefix(path: &Path) -> String {
    format!(
        ".{}.",
        path.file_name().unwrap_or_default().to_string_lossy()
    )
}

/// Makes the file's folder, and clears what a killed writer left in it.
fn prepare(path: &Path) -> io::Result<()> {
    let Some(folder) = path
        .parent()
        .filter(|folder| !folder.as_os_str().is_empty())
    else {
        return Ok(());
    };
    fs::create_dir_all(folder)?;
    let prefix = temporary_prefix(path);
    for entry in fs::read_dir(folder)?.flatten() {
        let name = entry.file_name();
        let suffix = name.to_str().and_then(|name| name.strip_prefix(&prefix));
        if suffix.is_some_and(|suffix| {
            suffix.len() == 6 && suffix.bytes().all(|b| b.is_ascii_alphanumeric())
        }) {
            present(fs::remove_file(entry.path()))?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn root() -> (tempfile::TempDir, Root) {
        let folder = tempfile::tempdir().unwrap();
        let root = Root::new(Some(folder.path().to_owned()));
        (folder, root)
    }

    #[test]
    fn links_and_dots_stay_below_the_root() {
        let (folder, root) = root();
        root.symlink("/var/run", "/run").unwrap();
        root.symlink("/etc/up", "../../../../tmp").unwrap();
        assert_eq!(root.path("/var/run/x"), folder.path().join("run/x"));
        assert_eq!(root.path("/etc/up/x"), folder.path().join("tmp/x"));
        assert_eq!(
            root.path("/../../etc/passwd"),
            folder.path().join("etc/passwd")
        );
    }

    #[test]
    fn a_loop_of_links_is_an_error() {
        let (_folder, root) = root();
        root.symlink("/a", "b").unwrap();
        root.symlink("/b", "a").unwrap();
        assert!(root.read_text("/a").is_err());
    }

    #[test]
    fn a_write_reports_changes_of_content_and_mode() {
        let (_folder, root) = root();
        assert!(root.write("/etc/a", "one", 0o644).unwrap());
        assert!(!root.write("/etc/a", "one", 0o644).unwrap());
        assert!(root.write("/etc/a", "two", 0o644).unwrap());
        assert!(root.write("/etc/a", "two", 0o600).unwrap());
        let mode = root.path("/etc/a").metadata().unwrap().permissions().mode();
        assert_eq!(mode & 0o777, 0o600);
    }

    #[test]
    fn a_write_clears_what_a_killed_one_left() {
        let (_folder, root) = root();
        root.write("/etc/.a.x1Y2z3", "torn", 0o644).unwrap();
        root.write("/etc/.a.swp", "an editor's", 0o644).unwrap();
        root.write("/etc/a", "whole", 0o644).unwrap();
        assert_eq!(root.list("/etc").unwrap(), [".a.swp", "a"]);
    }

    #[test]
    fn a_read_stops_at_its_limit() {
        let (_folder, root) = root();
        root.write("/a", "12345", 0o644).unwrap();
        assert_eq!(root.read("/a", 5).unwrap().unwrap(), b"12345");
        assert!(
            root.read("/a", 4)
                .unwrap_err()
                .to_string()
                .contains("limit of 4 bytes")
        );
        assert_eq!(root.read("/b", 4).unwrap(), None);
    }
}
