//! Gives our units the places in the boot order that nodeadm's had.
//!
//! A masked unit never runs, so `After=nodeadm-config.service` no longer holds anything
//! back. Each unit that says so gets a drop-in that says the same of ours. The drop-in is
//! on that unit, not on ours, since only that works for a template.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::files::{self, LOCAL_UNITS, MASKED, OUR_UNITS, STOCK};
use crate::host::Root;
use crate::host::systemd::RUN_UNIT;

const DROP_IN: &str = "gpu-node-agent-order.conf";
/// A file hides those of its name in later folders.
const FOLDERS: [&str; 3] = [LOCAL_UNITS, "/usr/local/lib/systemd/system", OUR_UNITS];
const HEADER: &str = "# Installed by gpu-node-agent, whose units stand in for nodeadm's.\n[Unit]\n";
/// The run unit starts these or waits for them, so they cannot wait for it.
const AWAITED: [&str; 3] = ["containerd.", "kubelet.", "nvidia-"];
/// With one of these on a masked unit, a unit fails to start.
const NEEDS: [&str; 3] = ["Requires", "Requisite", "BindsTo"];

#[derive(Default)]
pub struct Ordering {
    /// Each drop-in's text, by its path.
    pub drop_ins: BTreeMap<String, String>,
    /// The units that need a masked one, each with that one.
    pub stranded: BTreeSet<(String, String)>,
}

pub fn inherit(root: &Root) -> Result<Ordering> {
    let mut known = BTreeSet::new();
    for (unit, text) in files::unit_texts() {
        let said = dependencies(text).into_iter();
        known.extend(said.filter_map(|(key, other)| sequence(unit, &key, &other)));
    }
    let mut ordering = Ordering::default();
    for (unit, text) in unit_texts(root)? {
        for (key, other) in dependencies(&text) {
            let (ours, others) = (successor(&unit), successor(&other));
            if NEEDS.contains(&key.as_str()) && ours.is_none() && others.is_some() {
                ordering.stranded.insert((unit.clone(), other.clone()));
            }
            if ours.or(others).is_none() {
                continue;
            }
            let (unit, other) = (ours.unwrap_or(&unit), others.unwrap_or(&other));
            let Some((first, then)) = sequence(unit, &key, other) else {
                continue;
            };
            let deadlocks = first == RUN_UNIT && AWAITED.iter().any(|it| then.starts_with(it));
            if !deadlocks && known.insert((first, then)) {
                let drop_in = ordering.drop_ins.entry(drop_in_of(unit));
                *drop_in.or_insert_with(|| HEADER.into()) += &format!("{key}={other}\n");
            }
        }
    }
    Ok(ordering)
}

/// The drop-ins that an earlier `install` wrote.
pub fn installed(root: &Root) -> Result<Vec<String>> {
    let names = root.list(OUR_UNITS)?;
    let units = names.iter().filter_map(|name| name.strip_suffix(".d"));
    let paths = units.map(drop_in_of);
    Ok(paths.filter(|path| root.exists(path)).collect())
}

fn drop_in_of(unit: &str) -> String {
    format!("{OUR_UNITS}/{unit}.d/{DROP_IN}")
}

fn successor(unit: &str) -> Option<&'static str> {
    let masked = MASKED.iter().find(|(masked, _)| *masked == unit);
    masked.map(|(_, ours)| *ours)
}

/// The unit that starts first and the one that follows, if `key` orders them.
fn sequence(unit: &str, key: &str, other: &str) -> Option<(String, String)> {
    match key {
        "Before" => Some((unit.to_owned(), other.to_owned())),
        "After" => Some((other.to_owned(), unit.to_owned())),
        _ => None,
    }
}

/// Every unit file and drop-in that counts on the stock image, each with its unit's name.
fn unit_texts(root: &Root) -> Result<Vec<(String, String)>> {
    let mut found = BTreeMap::new();
    for folder in FOLDERS {
        for name in root.list(folder)? {
            let path = format!("{folder}/{name}");
            let Some(unit) = name.strip_suffix(".d") else {
                let stock = format!("{STOCK}{path}");
                // An alias or a mask is a link to a file of another name.
                let is_link = root.read_link(&path).is_some_and(|it| !it.ends_with(&name));
                let path = match (is_link, successor(&name)) {
                    (false, _) => Some(path),
                    (true, None) => None,
                    (true, Some(_)) if root.exists(&stock) => Some(stock),
                    (true, Some(_)) => continue,
                };
                found.entry((name, String::new())).or_insert(path);
                continue;
            };
            for file in root.list(&path).unwrap_or_default() {
                if file.ends_with(".conf") && file != DROP_IN {
                    let path = Some(format!("{path}/{file}"));
                    found.entry((unit.to_owned(), file)).or_insert(path);
                }
            }
        }
    }
    // What cannot be read, such as a `.wants` folder, is no unit file.
    let read = |path: Option<String>| root.read_text(path?).ok()?;
    let texts = found.into_iter();
    Ok(texts
        .filter_map(|((unit, _), path)| Some((unit, read(path)?)))
        .collect())
}

/// Each word of each directive in `[Unit]`, with the directive's key.
fn dependencies(text: &str) -> Vec<(String, String)> {
    let lines = text.lines().map(str::trim);
    let lines: Vec<_> = lines.filter(|line| !line.starts_with(['#', ';'])).collect();
    let (mut in_unit, mut found) = (false, Vec::new());
    for line in lines.join("\n").replace("\\\n", " ").lines() {
        if line.starts_with('[') {
            in_unit = line == "[Unit]";
        } else if let Some((key, words)) = line.split_once('=').filter(|_| in_unit) {
            let words = words.split_whitespace();
            found.extend(words.map(|word| (key.trim().to_owned(), word.to_owned())));
        }
    }
    found
}
