//! Writes a plan's files. Killed at any point, it leaves each one old or new,
//! and enough of a record for the next run to finish.

use std::collections::BTreeMap;

use anyhow::Result;

use super::edits::{self, Edits};
use super::plan::{Content, File, Plan, Service, containerd};
use super::saved::{Written, digest};
use crate::host::{Root, boot, image, state};

const MODE: u32 = 0o644;

fn digest_of(file: &File) -> String {
    match &file.content {
        Content::Text(text) | Content::Link(text) => digest(text),
    }
}

/// What is to be written, once scripts' edits are allowed for.
#[derive(Default)]
pub struct Pending {
    pub files: Vec<File>,
    set_aside: BTreeMap<String, String>,
}

/// An edit stands for as long as its file would get what it got last time.
pub fn pending(root: &Root, plan: &Plan, written: &Written, edits: Edits) -> Pending {
    let mut pending = Pending::default();
    for file in &plan.files {
        let as_before =
            edits != Edits::Drop && written.files.get(&file.path) == Some(&digest_of(file));
        let found = root.read_text(&file.path).ok().flatten();
        let earlier = written.set_aside.get(&file.path).map(String::as_str);
        match (&file.content, &found) {
            (Content::Text(original), Some(found)) if as_before && hooks_edit(root, file) => {
                let mut text = edits::latest(original, found, earlier);
                if edits == Edits::SetAside && text != original {
                    pending.set_aside.insert(file.path.clone(), text.to_owned());
                    text = original;
                }
                if text != found {
                    let content = Content::Text(text.to_owned());
                    pending.files.push(File {
                        content,
                        ..file.clone()
                    });
                }
            }
            _ if as_before && root.exists(&file.path) => {}
            _ => {
                let recorded = written.files.get(&file.path).filter(|old| !old.is_empty());
                let edited = recorded
                    .zip(found.as_ref())
                    .is_some_and(|(old, found)| earlier.is_some() || *old != digest(found));
                if edited && edits != Edits::Drop && hooks_edit(root, file) && !file.shared {
                    let path = &file.path;
                    tracing::warn!(
                        path,
                        "a script's edit to this file is lost, since the file's inputs have changed"
                    );
                }
                pending.files.push(file.clone());
            }
        }
    }
    pending
}

/// Whether it is a plain file that containerd or kubelet reads. Those of systemd
/// are in use before any hook runs.
fn hooks_edit(root: &Root, file: &File) -> bool {
    let readers = [Service::Containerd, Service::Kubelet];
    file.readers.iter().any(|reader| readers.contains(reader))
        && !file.path.starts_with("/etc/systemd/")
        && root.read_link(&file.path).is_none()
}

/// Returns how many files changed.
pub fn apply(root: &Root, plan: &Plan, written: &Written, edits: Edits) -> Result<usize> {
    let pending = pending(root, plan, written, edits);
    let mut done = Written {
        kubelet_config: plan.kubelet_config.clone(),
        pinned_host: plan.pinned_host.clone(),
        boot_id: boot::id(root),
        containerd: plan.containerd.record.clone(),
        ..written.clone()
    };
    for path in plan.files.iter().map(|file| &file.path).chain(&plan.remove) {
        done.files.remove(path);
        done.set_aside.remove(path);
    }
    let ours = plan.files.iter().filter(|file| !file.shared);
    done.files
        .extend(ours.map(|file| (file.path.clone(), digest_of(file))));
    done.set_aside.extend(pending.set_aside.clone());
    state::save(root, &begun(written, &done, plan))?;

    let mut changed = 0;
    for file in &pending.files {
        changed += usize::from(match &file.content {
            // Its mode and owner are the user's too.
            Content::Text(text)
                if file.shared
                    && root.read_text(&file.path).ok().flatten().as_ref() == Some(text) =>
            {
                false
            }
            Content::Text(text) => {
                // A script that puts a password into a file may also hide the file.
                let kept = image::file_mode(root, &file.path).filter(|_| edits != Edits::Drop);
                let others = if file.secret { 0o077 } else { 0 };
                root.write(&file.path, text, kept.unwrap_or(MODE) & !others)?
            }
            Content::Link(target) => root.symlink(&file.path, target)?,
        });
    }
    for path in &plan.remove {
        changed += usize::from(root.remove(path)?);
    }
    state::save(root, &done)?;
    Ok(changed)
}

/// The record for while the files are being written. A file that no record names
/// would never be removed, and an edit that none holds would be lost.
fn begun(written: &Written, done: &Written, plan: &Plan) -> Written {
    let mut begun = written.clone();
    for (path, digest) in &done.files {
        if written.files.get(path) != Some(digest) {
            begun.files.insert(path.clone(), String::new());
        }
    }
    for path in &plan.remove {
        begun.files.insert(path.clone(), String::new());
    }
    begun.set_aside.extend(done.set_aside.clone());
    begun.containerd.clone_from(&done.containerd);
    if written.containerd.left != done.containerd.left {
        begun.containerd.left = None;
        begun.files.remove(containerd::CONFIG);
    }
    begun
}
