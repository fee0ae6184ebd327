//! What scripts have done to `config.toml` itself, kept as changes to its settings.
//!
//! In that form an edit outlasts new drop-ins and a change of schema, and a boot
//! hook that makes it on every boot has made it once.

use serde_json::Value as Json;

use super::schema::{self, Prefer};
use super::{CONFIG, text};
use crate::bootstrap::disk::Disk;
use crate::bootstrap::problem::{Place, Problems, Text};
use crate::bootstrap::saved::digest;
use crate::bootstrap::spec::parse_toml;
use crate::merge::{changes, merge_json};

/// The changes that are on record, with those that the file has had since.
pub fn so_far(disk: &Disk, problems: &mut Problems) -> Option<Json> {
    let mut all = disk.written.containerd.edit.clone();
    if let Some(latest) = latest(disk, problems) {
        merge_json(all.get_or_insert_default(), &latest);
    }
    all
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
pub fn read(found: &str, original: &str) -> Option<Json> {
    text::parse(found).or_else(|| text::parse_with_repeats(found, original))
}
