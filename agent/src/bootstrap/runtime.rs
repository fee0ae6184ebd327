//! containerd's own verdict on its configuration, before it starts and after.

use anyhow::{Result, anyhow};

use super::plan::containerd::{CONFIG, runtime_programs};
use super::plan::{Content, Plan};
use crate::error::invalid;
use crate::host::Root;
use crate::host::system::{Machine, containerd};

const CRI: &str = "io.containerd.grpc.v1.cri";
const REMEDY: &str =
    "correct the TOML in the user data, in a drop-in or in the script that edits this file";

/// Has containerd read the planned file, while refusing it still changes nothing.
pub async fn try_config(root: &Root, plan: &Plan, machine: &Machine) -> Result<()> {
    let planned = plan.files.iter().find(|file| file.path == CONFIG);
    let Some(Content::Text(config)) = planned.map(|file| &file.content) else {
        return Ok(());
    };
    // Below a root folder, containerd would look for the imports on the host.
    if !root.is_live() && plan.containerd.has_imports {
        return Ok(());
    }
    let Some(verdict) = containerd::dump(root, config).await? else {
        return Ok(());
    };
    let dump =
        verdict.map_err(|words| invalid!("{CONFIG}: containerd refuses it: {words}; {REMEDY}"))?;
    let programs = runtime_programs(&dump);
    if machine.nvidia_runtime && programs[0].is_none() {
        return Err(invalid!(
            "{CONFIG}: containerd finds no NVIDIA runtime in it, so no pod would get a GPU; {REMEDY}"
        ));
    }
    let mut named = programs
        .iter()
        .flatten()
        .filter(|path| path.starts_with('/'));
    match named.find(|path| !root.exists(path)) {
        // Not invalid input: whatever installs it may still be at work.
        Some(path) => Err(anyhow!(
            "{CONFIG}: a runtime's BinaryName is {path}, which does not exist; install it, or {REMEDY}"
        )),
        None => Ok(()),
    }
}

/// containerd runs on without its CRI plugin, and only kubelet would notice.
pub async fn check_cri(socket: &str) -> Result<()> {
    let plugins = containerd::plugins(socket).await?;
    let server = plugins.iter().find(|plugin| plugin.name == CRI);
    if server.is_some_and(|server| server.error.is_none()) {
        return Ok(());
    }
    let is_cri = |name: &str| name == CRI || name.starts_with("io.containerd.cri.");
    let parts = plugins.iter().filter(|plugin| is_cri(&plugin.name));
    let cause = parts.filter_map(|plugin| plugin.error.as_deref()).next();
    let cause = cause.unwrap_or("it is disabled");
    let down = format!("containerd's CRI plugin did not load, so no pod could start: {cause}");
    Err(match cause.starts_with("invalid ") {
        true => invalid!("{CONFIG}: {down}; {REMEDY}"),
        false => anyhow!("{down}; see {CONFIG} and `journalctl -u containerd`"),
    })
}
