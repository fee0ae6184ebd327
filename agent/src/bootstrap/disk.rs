//! What earlier runs and the user's scripts have left on the disk.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::input::encoding::{self, SIZE_LIMIT};
use super::plan::containerd::{self, Imports};
use super::plan::{Disk, HOSTS, KUBELET_DROP_INS, LEGACY_CONFIG, USER_DROP_IN};
use super::problem::Text;
use super::spec::Spec;
use crate::error::invalid;
use crate::host::{Root, state};

const MOST_IMPORTS: usize = 256;

impl Disk {
    pub fn read(root: &Root, spec: &Spec) -> Result<Self> {
        let is_foreign =
            |name: &String| name.ends_with(".conf") && !USER_DROP_IN.ends_with(&format!("/{name}"));
        let mut disk = Self {
            written: state::recall(root),
            legacy_config: root.read_text(LEGACY_CONFIG)?,
            hosts: root.read_text(HOSTS)?.unwrap_or_default(),
            foreign_kubelet_drop_ins: root.list(KUBELET_DROP_INS)?.iter().any(is_foreign),
            containerd_config: read_text(root, containerd::CONFIG)?.map(|text| text.body),
            ..Self::default()
        };
        for folder in containerd::REGISTRY_FOLDERS.split(':') {
            disk.has_registry_hosts |= !root.list(folder)?.is_empty();
        }
        disk.imports = read_imports(root, containerd::import_patterns(spec, &disk))?;
        Ok(disk)
    }
}

fn read_imports(root: &Root, patterns: Vec<String>) -> Result<Imports> {
    let (mut imports, mut pending) = (Imports::new(), VecDeque::from(patterns));
    let mut count = 0;
    while let Some(pattern) = pending.pop_front() {
        if imports.contains_key(&pattern) {
            continue;
        }
        let mut files = Vec::new();
        for path in matches(root, &pattern) {
            count += 1;
            if count > MOST_IMPORTS {
                return Err(invalid!(
                    "containerd's configuration imports over {MOST_IMPORTS} files; narrow the pattern {pattern}"
                ));
            }
            files.extend(read_text(root, &path.to_string_lossy())?);
        }
        pending.extend(files.iter().flat_map(containerd::nested_patterns));
        imports.insert(pattern, files);
    }
    Ok(imports)
}

/// To containerd, only a path with a `*` is a pattern.
fn matches(root: &Root, pattern: &str) -> Vec<PathBuf> {
    if !pattern.contains('*') {
        return vec![pattern.into()];
    }
    let mut paths = vec![PathBuf::new()];
    for part in Path::new(pattern).iter().map(|part| part.to_string_lossy()) {
        let glob = glob::Pattern::new(&part.replace("**", "*")).ok();
        let below = |path: &PathBuf| match &glob {
            Some(glob) if part.contains(['*', '?', '[']) => {
                let names = root.list(path).unwrap_or_default().into_iter();
                let names = names.filter(|name| glob.matches(name));
                names.map(|name| path.join(name)).collect()
            }
            _ => vec![path.join(&*part)],
        };
        paths = paths
            .iter()
            .flat_map(below)
            .take(MOST_IMPORTS + 1)
            .collect();
    }
    paths
}

/// A file that the user wrote, so that a failure is the user's to mend.
pub fn read(root: &Root, path: &Path) -> Result<Option<Vec<u8>>> {
    root.read(path, SIZE_LIMIT as u64)
        .map_err(|error| invalid!("{error:#}"))
}

pub fn read_text(root: &Root, path: &str) -> Result<Option<Text>> {
    Ok(read(root, Path::new(path))?.map(|bytes| Text::new(path, encoding::tidy(&bytes))))
}
