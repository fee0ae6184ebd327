//! Keeps the NVIDIA runtime and the pause image, whatever the user's TOML was copied from.

use serde_json::Value as Json;

use super::built_in::{self, NVIDIA, RUNC, RUNC_SHIM};
use super::schema::{CRI, IMAGES, RUNTIME};
use super::tree::{entry, get, items, list, take, text};
use super::{CONFIG, PAUSE_IMAGE};
use crate::bootstrap::problem::{Place, Problems};
use crate::host::system::Machine;
use crate::merge::merge_json;
use crate::text::quoted;

const DEFAULT: [&str; 4] = ["plugins", RUNTIME, "containerd", "default_runtime_name"];
const RUNTIMES: [&str; 4] = ["plugins", RUNTIME, "containerd", "runtimes"];
pub const PAUSE: [&str; 4] = ["plugins", IMAGES, "pinned_images", "sandbox"];
/// The shims that containerd 2 no longer has.
const OLD_SHIMS: [&str; 2] = ["io.containerd.runtime.v1.linux", "io.containerd.runc.v1"];

fn runtime<'a>(name: &'a str, rest: &[&'a str]) -> Vec<&'a str> {
    [&RUNTIMES[..], &[name], rest].concat()
}

/// Of the NVIDIA runtime, and of the default one.
pub fn programs(config: &Json) -> [Option<String>; 2] {
    [NVIDIA, text(config, &DEFAULT)].map(|name| {
        let program = text(config, &runtime(name, &["options", "BinaryName"]));
        Some(program.to_owned()).filter(|program| !program.is_empty())
    })
}

/// AL2 ran `nvidia-ctk` over the user's own configuration, and user data relies on that.
pub fn make_nvidia_the_default(config: &mut Json) {
    let mut definition = built_in::runtime(NVIDIA);
    if let Some(users) = take(config, &runtime(NVIDIA, &[])) {
        merge_json(&mut definition, &users);
    }
    *entry(config, &runtime(NVIDIA, &[])) = definition;
    *entry(config, &DEFAULT) = NVIDIA.into();
}

/// A file that chooses runc and knows of no NVIDIA runtime was copied from a node without GPUs.
pub fn forget_copied_default(file: &mut Json) {
    if text(file, &DEFAULT) == RUNC && get(file, &runtime(NVIDIA, &[])).is_null() {
        take(file, &DEFAULT);
    }
}

pub fn complete(config: &mut Json, machine: &Machine, problems: &mut Problems) {
    let place = Place::named(CONFIG);
    let disabled = list(config, &["disabled_plugins"]);
    for plugin in disabled.filter(|plugin| [CRI, RUNTIME, IMAGES].contains(plugin)) {
        let message = format!("disabled_plugins has {plugin}, which kubelet needs; take it out");
        problems.error(&place, message);
    }
    if machine.containerd_version.0 >= 2 {
        modernise(config);
    }
    if machine.nvidia_runtime && get(config, &runtime(NVIDIA, &[])).is_null() {
        let message = "an edit has removed the NVIDIA runtime, so it is put back";
        problems.warning(&place, message);
        forget_copied_default(config);
        *entry(config, &runtime(NVIDIA, &[])) = built_in::runtime(NVIDIA);
    }
    if machine.nvidia_runtime && text(config, &DEFAULT).is_empty() {
        *entry(config, &DEFAULT) = NVIDIA.into();
    }
    let default = text(config, &DEFAULT).to_owned();
    if default == RUNC || !get(config, &runtime(RUNC, &[])).is_null() {
        fill_in(config, RUNC, &["SystemdCgroup"]);
    }
    if machine.nvidia_runtime {
        fill_in(config, NVIDIA, &["BinaryName", "SystemdCgroup"]);
    }

    let binary = text(config, &runtime(&default, &["options", "BinaryName"]));
    if !default.is_empty() && get(config, &runtime(&default, &[])).is_null() {
        let message = format!(
            "default_runtime_name is {}, but no runtime has that name; define it, or drop the key",
            quoted(&default)
        );
        problems.error(&place, message);
    } else if machine.nvidia_runtime && !binary.contains(NVIDIA) {
        let message = format!(
            "the default runtime, {}, is not NVIDIA's, so a pod needs CDI or a RuntimeClass to use a GPU",
            quoted(&default)
        );
        problems.warning(&place, message);
    }
}

/// Gives one of our own runtimes what it cannot work without.
fn fill_in(config: &mut Json, name: &str, options: &[&str]) {
    let ours = built_in::runtime(name);
    let options = options.iter().map(|option| vec!["options", option]);
    for path in options.chain([vec!["runtime_type"]]) {
        let value = entry(config, &runtime(name, &path));
        // AL2's NVIDIA wrapper is not on AL2023.
        if value.is_null() || *value == "" || *value == "/etc/docker-runtimes.d/nvidia" {
            value.clone_from(get(&ours, &path));
        }
    }
}

/// Carries over what containerd 1.7 took and containerd 2 ignores or refuses.
fn modernise(config: &mut Json) {
    for (key, name) in [
        ("untrusted_workload_runtime", "untrusted"),
        ("default_runtime", "default"),
    ] {
        let old = take(config, &["plugins", RUNTIME, "containerd", key]);
        if let Some(old) = old.filter(|old| !text(old, &["runtime_type"]).is_empty()) {
            *entry(config, &runtime(name, &[])) = old;
            if name == "default" {
                *entry(config, &DEFAULT) = name.into();
            }
        }
    }
    let names = items(config, &RUNTIMES).map(|(name, _)| name.clone());
    for name in names.collect::<Vec<_>>() {
        let mut rename = |old: &[&str], new: &[&str]| {
            if let Some(value) = take(config, &runtime(&name, old)) {
                *entry(config, &runtime(&name, new)) = value;
            }
        };
        rename(&["sandbox_mode"], &["sandboxer"]);
        if OLD_SHIMS.contains(&text(config, &runtime(&name, &["runtime_type"]))) {
            *entry(config, &runtime(&name, &["runtime_type"])) = RUNC_SHIM.into();
            if let Some(binary) = take(config, &runtime(&name, &["options", "Runtime"])) {
                *entry(config, &runtime(&name, &["options", "BinaryName"])) = binary;
            }
        }
    }
    let cni = |key| ["plugins", RUNTIME, "cni", key];
    if list(config, &cni("bin_dirs")).next().is_some() && !text(config, &cni("bin_dir")).is_empty()
    {
        take(config, &cni("bin_dir"));
    }
}

/// `wanted` is the one to use unless the TOML names its own.
pub fn choose_pause_image(config: &mut Json, wanted: Option<&str>, problems: &mut Problems) {
    let image = entry(config, &PAUSE);
    match image.as_str().unwrap_or_default() {
        "" | "SANDBOX_IMAGE" => *image = wanted.unwrap_or(PAUSE_IMAGE).into(),
        name if crate::bootstrap::spec::is_in_private_ecr(name) => {
            let message = format!(
                "containerd has no credentials to pull {} from ECR, so the image's own pause container is used; drop this",
                quoted(name)
            );
            problems.warning(&Place::named(CONFIG), message);
            *image = PAUSE_IMAGE.into();
        }
        _ => {}
    }
}
