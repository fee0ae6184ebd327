//! The files that a configuration imports.
//!
//! containerd 1.7 lets an import replace a plugin's whole section, and containerd 2
//! loses settings when the schemas differ. So imports are left to it only where it
//! would do them justice. They are merged here otherwise.

use std::collections::{BTreeMap, VecDeque};
use std::path::Path;

use serde_json::Value as Json;

use super::text::to_json;
use super::tree::{entry, items, list, take};
use crate::bootstrap::problem::{At, Place, Problems, Text};
use crate::bootstrap::spec::parse_toml;
use crate::merge::merge_json;
use crate::text::quoted;

/// The files that each pattern matches, in order.
pub type Imports = BTreeMap<String, Vec<Text>>;

/// What a document imports, with paths that are relative to its `file` made absolute.
pub fn patterns(document: &Json, file: &str) -> Vec<String> {
    let folder = Path::new(file).parent().unwrap_or(Path::new("/"));
    let patterns = list(document, &["imports"]).map(|pattern| folder.join(pattern));
    patterns.map(|path| path.display().to_string()).collect()
}

/// Every file that `document` imports, in the order in which containerd loads them.
pub fn resolve(
    document: &Json,
    file: &str,
    found: &Imports,
    problems: &mut Problems,
) -> Vec<At<Json>> {
    let mut pending = VecDeque::from(patterns(document, file));
    let (mut loaded, mut documents) = (vec![file], Vec::new());
    while let Some(pattern) = pending.pop_front() {
        let texts = found.get(&pattern).map_or(&[][..], Vec::as_slice);
        if texts.is_empty() && !pattern.contains('*') {
            let message = format!(
                "it imports {}, which does not exist; write that file before the join, or drop the import",
                quoted(&pattern)
            );
            problems.error(&Place::named(file), message);
        }
        for text in texts {
            if loaded.contains(&text.origin.as_str()) {
                continue;
            }
            loaded.push(&text.origin);
            if let Some(table) = parse_toml(&text.body, &Place::within(text.clone()), problems) {
                let mut document = to_json(&table.value);
                pending.extend(patterns(&document, &text.origin));
                take(&mut document, &["imports"]);
                documents.push(At::new(document, &table.place));
            }
        }
    }
    documents
}

/// What containerd itself makes of a file and its imports.
pub fn as_loaded(document: &Json, imported: &[At<Json>], major: u32) -> Json {
    let mut loaded = document.clone();
    for At { value: import, .. } in imported {
        merge_json(&mut loaded, import);
        let replaced: &[&str] = match major {
            ..2 => &["plugins", "proxy_plugins", "stream_processors"],
            _ => &["proxy_plugins", "stream_processors"],
        };
        for table in replaced {
            for (name, section) in items(import, &[table]) {
                entry(&mut loaded, &[table, name]).clone_from(section);
            }
        }
    }
    loaded
}
