//! Moves settings between containerd's schemas, so that files of any schema can be merged.
//!
//! containerd converts too, but not a mixture: it drops one side without a word.

use serde_json::Value as Json;

use super::tree::{entry, get, items, take};
use crate::merge::merge_json;

/// Schema 2 has one CRI plugin, and schema 3 moves most of it into two more.
pub const CRI: &str = "io.containerd.grpc.v1.cri";
pub const RUNTIME: &str = "io.containerd.cri.v1.runtime";
pub const IMAGES: &str = "io.containerd.cri.v1.images";

/// Each place in [`CRI`], and the place in [`IMAGES`] that it moves to.
const TO_IMAGES: [(&[&str], &[&str]); 10] = [
    (&["sandbox_image"], &["pinned_images", "sandbox"]),
    (&["registry"], &["registry"]),
    (&["image_decryption"], &["image_decryption"]),
    (
        &["image_pull_progress_timeout"],
        &["image_pull_progress_timeout"],
    ),
    (&["image_pull_with_sync_fs"], &["image_pull_with_sync_fs"]),
    (&["max_concurrent_downloads"], &["max_concurrent_downloads"]),
    (&["stats_collect_period"], &["stats_collect_period"]),
    (&["containerd", "snapshotter"], &["snapshotter"]),
    (
        &["containerd", "disable_snapshot_annotations"],
        &["disable_snapshot_annotations"],
    ),
    (
        &["containerd", "discard_unpacked_layers"],
        &["discard_unpacked_layers"],
    ),
];

/// What stays in [`CRI`]. All else moves to [`RUNTIME`].
const STAYING: [&str; 6] = [
    "disable_tcp_service",
    "enable_tls_streaming",
    "stream_idle_timeout",
    "stream_server_address",
    "stream_server_port",
    "x509_key_pair_streaming",
];

/// The schema that a file's own words ask for, if any.
pub fn of(document: &Json) -> Option<u64> {
    let version = document["version"].as_u64();
    let plugins = &document["plugins"];
    let moved = |plugin| items(plugins, &[plugin]).any(|(key, _)| !STAYING.contains(&key.as_str()));
    if !plugins[RUNTIME].is_null() || !plugins[IMAGES].is_null() {
        version.max(Some(3))
    } else if moved(CRI) || moved("cri") {
        Some(2)
    } else {
        version.map(|version| version.max(2))
    }
}

/// Which of two places counts, when one file sets a value in both.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Prefer {
    Schema2,
    Schema3,
}

/// The same settings in the places of schema 3. The version stays as it is.
pub fn upgrade(mut document: Json, prefer: Prefer) -> Json {
    name_plugins_in_full(&mut document);
    let mut old = Json::Null;
    for (from, to) in TO_IMAGES {
        if let Some(value) = take(&mut document, &within(CRI, from)) {
            *entry(&mut old, &within(IMAGES, to)) = value;
        }
    }
    for key in keys(&document, CRI) {
        if !STAYING.contains(&key.as_str()) {
            let value = take(&mut document, &within(CRI, &[&key]));
            *entry(&mut old, &within(RUNTIME, &[&key])) = value.unwrap_or_default();
        }
    }
    if old.is_null() {
        return document;
    }
    let (mut loser, winner) = match prefer {
        Prefer::Schema2 => (document, old),
        Prefer::Schema3 => (old, document),
    };
    merge_json(&mut loser, &winner);
    loser
}

/// Settings in the places of schema 3, moved to those of `version`.
pub fn convert(mut document: Json, version: u64) -> Json {
    *entry(&mut document, &["version"]) = version.into();
    if version >= 3 {
        return document;
    }
    for key in keys(&document, RUNTIME) {
        let value = take(&mut document, &within(RUNTIME, &[&key]));
        *entry(&mut document, &within(CRI, &[&key])) = value.unwrap_or_default();
    }
    // What has no place in schema 2 stays, and containerd 2 finds it there.
    for (to, from) in TO_IMAGES {
        if let Some(value) = take(&mut document, &within(IMAGES, from)) {
            *entry(&mut document, &within(CRI, to)) = value;
        }
    }
    document
}

fn within<'a>(plugin: &'a str, path: &[&'a str]) -> Vec<&'a str> {
    [&["plugins", plugin], path].concat()
}

fn keys(document: &Json, plugin: &str) -> Vec<String> {
    let items = items(document, &["plugins", plugin]);
    items.map(|(key, _)| key.clone()).collect()
}

/// Schema 1 knows plugins by short names, which later schemas refuse.
fn name_plugins_in_full(document: &mut Json) {
    let names = items(document, &["plugins"]).map(|(name, _)| name.clone());
    for name in names.filter(|name| !name.contains('.')).collect::<Vec<_>>() {
        let settings = take(document, &["plugins", &name]).unwrap_or_default();
        merge_json(entry(document, &["plugins", &full_name(&name)]), &settings);
    }
    for list in ["disabled_plugins", "required_plugins"] {
        if get(document, &[list]).is_array() {
            for item in document[list].as_array_mut().into_iter().flatten() {
                if let Some(name) = item.as_str().filter(|name| !name.contains('.')) {
                    *item = full_name(name).into();
                }
            }
        }
    }
}

fn full_name(short: &str) -> String {
    let kind = match short {
        "aufs" | "btrfs" | "devmapper" | "native" | "overlayfs" | "zfs" => "snapshotter.v1",
        "opt" | "restart" | "tracing" => "internal.v1",
        "bolt" => "metadata.v1",
        "cgroups" => "monitor.v1",
        "linux" => "runtime.v1",
        "otlp" => "tracing.processor.v1",
        "scheduler" => "gc.v1",
        "task" => "runtime.v2",
        _ if short.ends_with("-service") => "service.v1",
        _ => "grpc.v1",
    };
    format!("io.containerd.{kind}.{short}")
}
