//! `efa install`: fetch, verify, unpack, run AWS's installer, and check its work.
//!
//! A root folder does not confine the installer's script, which only gets the folder in
//! `GPU_NODE_AGENT_ROOT`. So there an archive with packages is verified, but not run.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::release::{Release, Request};
use crate::error::invalid;
use crate::host::Root;
use crate::host::devices::efa::{self, FI_INFO, INSTALL_RECORD};
use crate::host::installer::workspace::{Workspace, require_space};
use crate::host::installer::{archive, fetch, script};
use crate::version::Version;

/// There while the installer runs, since one that fails may have written its record already.
const UNFINISHED: &str = "/var/lib/gpu-node-agent/efa-install-unfinished";
/// A full install was measured at 608 MiB.
const INSTALLED_SIZE: u64 = 768 << 20;
const INSTALLER_TIMEOUT: Duration = Duration::from_secs(1800);

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// With libfabric, MPI and the NCCL plugin.
    pub full: bool,
    pub allow_downgrade: bool,
}

pub async fn install(root: &Root, request: Request<'_>, options: Options) -> Result<()> {
    let incomplete = efa::installed_version(root)
        .filter(|_| !options.allow_downgrade && is_incomplete(root, options));
    let release = &Release::choose(request, incomplete.as_deref())?;
    if !is_needed(root, release, options)? {
        return Ok(());
    }
    let work = Workspace::claim(root)?;
    let (archive, folder) = (
        work.folder.join("installer.tar.gz"),
        work.folder.join("unpacked"),
    );
    require_space(&root.path("/opt"), INSTALLED_SIZE)?;
    // The archive holds packages that are compressed already, so it unpacks to about its own size.
    let make_room =
        |size: u64| require_space(&work.folder, size.saturating_mul(2).max(INSTALLED_SIZE));
    let place = &release.place;
    tracing::info!(version = release.name, from = %place, "fetching the EFA installer");
    let digest = fetch::fetch(place, &archive, make_room).await?;
    ensure!(
        digest == release.sha256,
        "checksum mismatch: {place} has SHA-256 {digest}, but EFA {} should have {}. Nothing was unpacked; check the source and --sha256",
        release.name,
        release.sha256,
    );
    tracing::info!(
        sha256 = release.sha256,
        "verified the archive; unpacking it"
    );
    let unpacked = tokio::task::spawn_blocking(move || archive::unpack(&archive, &folder));
    let unpacked = unpacked.await??;
    if unpacked.has_packages && !root.is_live() {
        return Err(invalid!(
            "the archive is sound, but its installer would put packages on this machine, not below the root folder; run without --root"
        ));
    }
    require_space(&root.path("/opt"), INSTALLED_SIZE)?;

    root.write(UNFINISHED, "", 0o600)?;
    // --no-verify skips a device test that an image builder, having no EFA, would fail.
    let arguments = ["-y", "--no-verify"]
        .into_iter()
        .chain((!options.full).then_some("--minimal"));
    tracing::info!(
        version = release.name,
        full = options.full,
        "running the EFA installer"
    );
    let log = |line: &str| tracing::info!(line, "EFA installer");
    script::run(root, &unpacked.script, arguments, INSTALLER_TIMEOUT, log)
        .await
        .context("the EFA installer failed; mend the cause and run this again")?;
    verify(root, release, options)?;
    root.remove(UNFINISHED)?;
    tracing::info!(version = release.name, "installed EFA");
    Ok(())
}

fn is_needed(root: &Root, release: &Release, options: Options) -> Result<bool> {
    let Some((installed, version)) = installed(root) else {
        return Ok(true);
    };
    let incomplete = is_incomplete(root, options);
    let needed = match version.cmp(&release.version) {
        std::cmp::Ordering::Less => true,
        std::cmp::Ordering::Equal => incomplete,
        std::cmp::Ordering::Greater if options.allow_downgrade => true,
        std::cmp::Ordering::Greater if incomplete => {
            let unfinished = root.exists(UNFINISHED);
            let state = if unfinished { "half" } else { "minimally" };
            return Err(invalid!(
                "EFA {installed} is {state} installed, and {} is older; give --version {installed}, or --allow-downgrade. In Packer, set efa_version = \"{installed}\", with efa_sha256 if its checksum is not built in",
                release.name
            ));
        }
        std::cmp::Ordering::Greater => false,
    };
    if !needed {
        tracing::info!(
            installed,
            asked_for = release.name,
            "EFA is already installed; nothing to do"
        );
    }
    Ok(needed)
}

fn is_incomplete(root: &Root, options: Options) -> bool {
    options.full && !root.exists(FI_INFO) || root.exists(UNFINISHED)
}

fn installed(root: &Root) -> Option<(String, Version)> {
    let name = efa::installed_version(root)?;
    Version::parse(&name).map(|version| (name, version))
}

/// The installer also exits 0 when it has done nothing.
fn verify(root: &Root, release: &Release, options: Options) -> Result<()> {
    match installed(root) {
        Some((_, version)) if version == release.version => {}
        found => bail!(
            "the EFA installer ended well, but {INSTALL_RECORD} names {}, not {}; see its output above",
            found.map_or("no version".into(), |(name, _)| name),
            release.name
        ),
    }
    ensure!(
        !options.full || root.exists(FI_INFO),
        "the EFA installer ended well, but left no {FI_INFO}; see its output above"
    );
    if efa::lacks_driver(root) {
        tracing::warn!("the efa module is not loaded yet; reboot to use the EFA devices");
    }
    Ok(())
}
