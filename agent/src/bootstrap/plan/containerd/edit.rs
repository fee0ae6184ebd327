//! What scripts have done to `config.toml` itself, kept as changes to its settings.
//!
//! In that form an edit outlasts new drop-ins and a change of schema, and a boot
//! hook that makes it on every boot has made it once.

use serde_json::Value as Json;

use super::schema::{self, Prefer};
use super::{CONFIG, imports, text};
use crate::bootstrap::edits::Edits;
use crate::bootstrap::plan::Disk;
use crate::bootstrap::problem::{Place, Problems, Text};
use crate::bootstrap::saved::{ContainerdConfig, digest};
use crate::bootstrap::spec::parse_toml;
use crate::merge::{changes, merge_json};
use crate::text::quoted;

/// The record once the file's latest changes are in it. What a boot finds stays apart
/// until a join has tried it, so that a mistake in it can be dropped alone.
pub fn take_in(disk: &Disk, edits: Edits, problems: &mut Problems) -> ContainerdConfig {
    let combine = |changes: &[&Option<Json>]| {
        let mut changes = changes.iter().copied().flatten();
        let mut all = changes.next()?.clone();
        changes.for_each(|later| merge_json(&mut all, later));
        Some(all)
    };
    let ContainerdConfig { edit, untried, .. } = &disk.written.containerd;
    let (edit, untried) = match edits {
        Edits::Drop => (None, None),
        Edits::SetAside => (edit.clone(), combine(&[untried, &latest(disk, problems)])),
        Edits::Keep => (combine(&[edit, untried, &latest(disk, problems)]), None),
    };
    ContainerdConfig {
        left: None,
        edit,
        untried,
    }
}

/// The changes that are on record, and those that the file has had since.
pub fn each(disk: &Disk) -> impl Iterator<Item = Json> {
    let ContainerdConfig { edit, untried, .. } = disk.written.containerd.clone();
    [edit, untried, latest(disk, &mut Problems::default())]
        .into_iter()
        .flatten()
}

/// An import that was merged in is no longer named in the file, so its owner cannot take it out.
pub fn drop_uninstalled_imports(config: &mut Json, disk: &Disk, problems: &mut Problems) {
    let earlier = disk.written.containerd.edit.iter();
    let mut gone: Vec<_> = earlier
        .flat_map(|edit| imports::patterns(edit, CONFIG))
        .collect();
    gone.retain(|path| !path.contains('*') && disk.imports.get(path).is_none_or(Vec::is_empty));
    let patterns = imports::patterns(config, CONFIG).into_iter();
    let (gone, kept): (Vec<_>, Vec<_>) = patterns.partition(|path| gone.contains(path));
    for path in &gone {
        let message = format!(
            "an earlier edit imports {}, which is gone; going on without",
            quoted(path)
        );
        problems.warning(&Place::named(CONFIG), message);
    }
    if !gone.is_empty() {
        config["imports"] = kept.into();
    }
}

fn latest(disk: &Disk, problems: &mut Problems) -> Option<Json> {
    let found = disk.containerd_config.as_ref()?;
    let left = match (
        &disk.written.containerd.left,
        disk.written.files.get(CONFIG),
    ) {
        (Some(left), _) => left.as_str(),
        // The first release recorded only a digest, so all of an edited file counts as the edit.
        (None, Some(old)) if !old.is_empty() && *old != digest(found) => "",
        (None, _) => return None,
    };
    let Some(edited) = read(found, left) else {
        let place = Place::within(Text::new(CONFIG, found));
        parse_toml(found, &place, problems);
        return None;
    };
    let original = text::parse(left)?;
    // What is in the other schema than our own lines, a script has added.
    let prefer = match schema::of(&original) {
        Some(3..) => Prefer::Schema2,
        _ => Prefer::Schema3,
    };
    changes(
        &schema::upgrade(original, prefer),
        &schema::upgrade(edited, prefer),
    )
}

/// The settings of a file that may be an edit of `original`.
fn read(found: &str, original: &str) -> Option<Json> {
    text::parse(found).or_else(|| text::parse_with_repeats(found, original))
}
