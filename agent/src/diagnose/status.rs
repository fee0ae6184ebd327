//! What the node is doing.

use std::collections::BTreeMap;

use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;

use crate::cluster;
use crate::drain::ManualDrain;
use crate::health::control::Orders;
use crate::host::journal::{self, BootStep};
use crate::host::systemd::Systemd;
use crate::host::{Root, state};
use crate::interruption::lifecycle;
use crate::watch::Snapshot;

const RUN: &str = "gpu-node-agent-run";
pub(super) const WATCH: &str = "gpu-node-agent-watch";
const UNITS: [&str; 4] = [RUN, "containerd", "kubelet", WATCH];

#[derive(Serialize)]
pub struct Status {
    pub phase: &'static str,
    /// Each unit's `ActiveState`. Empty under a root folder.
    pub units: BTreeMap<&'static str, String>,
    pub timeline: Vec<BootStep>,
    #[serde(flatten)]
    pub watch: Snapshot,
    pub manual_drain: Option<ManualDrain>,
    pub health_paused_until: Option<Timestamp>,
}

pub async fn gather(root: &Root) -> Result<Status> {
    let mut units = BTreeMap::new();
    if root.is_live() {
        let systemd = Systemd::connect(root).await?;
        for unit in UNITS {
            let state = systemd.active_state(&format!("{unit}.service")).await?;
            units.insert(unit, state.unwrap_or("not installed".into()));
        }
    }
    let is = |unit, state| units.get(unit).is_some_and(|seen| seen == state);
    let snapshot = state::load::<Snapshot>(root)?;
    let watched = if root.is_live() {
        is(WATCH, "active")
    } else {
        snapshot.is_some()
    };
    // What a daemon that has stopped left behind is no longer so.
    let watch = snapshot.filter(|_| watched).unwrap_or_default();
    let manual_drain = state::load::<ManualDrain>(root)?;
    let orders = Orders::read(root);
    let by_hand = manual_drain.as_ref().map(|drain| &drain.progress);
    let phase = match watch
        .drain
        .as_ref()
        .map(|drain| &drain.progress)
        .or(by_hand)
    {
        Some(progress) if progress.empty => "drained",
        Some(_) if watch.drain.is_none() && !ManualDrain::is_running(root) => "cordoned",
        Some(_) => "draining",
        None if ["quarantined", "waiting"].contains(&&*watch.health.standing) => "quarantined",
        None if lifecycle::is_put_off(root) => "warming",
        None if is("kubelet", "active") && !watched => "unwatched",
        None if is("kubelet", "active") || watched && !root.is_live() => "running",
        None if is(RUN, "failed") => "failed",
        None if cluster::is_configured(root) => "configured",
        None => "unconfigured",
    };
    Ok(Status {
        phase,
        timeline: journal::boot_steps(root).await.unwrap_or_default(),
        units,
        watch,
        manual_drain,
        health_paused_until: orders.paused_until.filter(|_| orders.is_paused()),
    })
}
