//! Asking containerd itself, through its own programs.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::memfd::{MFdFlags, memfd_create};
use tokio::process::Command;

use super::tools::{self, Failed};
use crate::host::Root;

const PAUSE_ARCHIVE: &str = "/etc/eks/pause.tar";
const TIME_LIMIT: Duration = Duration::from_secs(120);

/// What containerd makes of a configuration that is not written yet, or its words
/// if it refuses it. `None` below a root folder that has no containerd.
pub async fn dump(root: &Root, config: &str) -> Result<Option<Result<String, String>>> {
    let installed = Some(root.path("/usr/bin/containerd")).filter(|path| path.exists());
    let Some(program) = installed.or(root.is_live().then(|| "containerd".into())) else {
        return Ok(None);
    };
    // Not a pipe, since containerd may read the file twice.
    let mut file = File::from(memfd_create("config.toml", MFdFlags::empty())?);
    file.write_all(config.as_bytes())?;
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    let mut command = Command::new(program);
    command.args(["--log-level=fatal", "--config", &path, "config", "dump"]);
    Ok(Some(match tools::output(&mut command, TIME_LIMIT).await {
        Ok(dump) => Ok(dump),
        Err(error) => match error.downcast::<Failed>()? {
            failed if failed.status.code().is_none() => return Err(failed.into()),
            failed => Err(failed.ending.replace(&format!("{path}: "), "")),
        },
    }))
}

#[derive(Debug, Default)]
pub struct Plugin {
    /// Such as `io.containerd.grpc.v1.cri`.
    pub name: String,
    /// Why it did not load.
    pub error: Option<String>,
}

/// In the order of loading, so that a cause comes before its consequences.
pub async fn plugins(socket: &str) -> Result<Vec<Plugin>> {
    let listing = ctr(socket, &["plugins", "list", "--detailed"]).await;
    let mut plugins = Vec::<Plugin>::new();
    for line in listing.context("containerd does not answer")?.lines() {
        let (key, value) = line.split_once(':').unwrap_or_default();
        let value = value.trim().to_owned();
        match (key.trim(), plugins.last_mut()) {
            ("Type", _) => plugins.push(Plugin {
                name: value,
                error: None,
            }),
            ("ID", Some(plugin)) => plugin.name += &format!(".{value}"),
            ("Message", Some(plugin)) => plugin.error = Some(value),
            _ => {}
        }
    }
    Ok(plugins)
}

async fn ctr(socket: &str, arguments: &[&str]) -> Result<String> {
    let mut command = Command::new("ctr");
    command.arg(format!("--address={socket}")).args(arguments);
    tools::output(&mut command, TIME_LIMIT).await
}

/// Imports the image's copy of the pause image if containerd lacks it, and pins
/// it against garbage collection. SOCI needs it unpacked in its own snapshotter.
pub async fn ensure_pause_image(root: &Root, socket: &str, name: &str, soci: bool) -> Result<()> {
    let images = async |arguments: &[&str]| {
        ctr(
            socket,
            &[&["--namespace=k8s.io", "images"], arguments].concat(),
        )
        .await
    };
    if !soci
        && images(&["list", "--quiet"])
            .await?
            .lines()
            .any(|line| line == name)
    {
        return Ok(());
    }
    ensure!(
        root.exists(PAUSE_ARCHIVE),
        "{name} must be imported, but {PAUSE_ARCHIVE} is missing"
    );
    let options: &[&str] = match soci {
        true => &[
            "--snapshotter=soci",
            "--local",
            "--discard-unpacked-layers=false",
        ],
        false => &[],
    };
    images(&[&["import"], options, &[PAUSE_ARCHIVE]].concat()).await?;
    images(&["label", name, "io.cri-containerd.pinned=pinned"]).await?;
    tracing::info!(image = name, "imported the pause image");
    Ok(())
}
