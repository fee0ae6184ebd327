//! The daemon. `sources` send events to the one machine in `decide`, `act` makes its intent so,
//! and `report` tells people. `daemon` wires them together.
//!
//! The machine does no I/O and reads no clock. After each event it gives an intent: what should be
//! so. Each part of the intent has a task that keeps trying until it is, so a failed request, a
//! restart, a repeated notice or a new Node needs no path of its own. What those tasks learn comes
//! back as another event. A part can be undecided: nothing is lifted or cleaned up until every
//! source that could object has spoken. A dry run is applied once, in `daemon`, which replaces the
//! intent by one that asks for nothing.
//!
//! A spot notice comes from `sources/metadata.rs`. `decide/notices.rs` merges it with those that
//! stand, and `decide/intent.rs` asks for a cordon and gives an `Order` with the earliest deadline.
//! `act/node.rs` cordons, and `crate::drain` follows the order.
//!
//! An Xid is counted in the `Ledger` by `health/xid/follow.rs`, and sent on by
//! `sources/hardware.rs`. `decide/health.rs` has it judged, `decide/findings.rs` condemns the node,
//! and `decide/brake.rs` holds that at a cordon until the controller agrees. The `Order` then has
//! no deadline. `act/evidence.rs` keeps the evidence, and `act/repair.rs` acts on the empty node.
//!
//! A scrape passes the machine by: `report/metrics/` takes its own readings.

mod act;
mod daemon;
mod decide;
mod report;
mod sources;
mod stored;
#[cfg(test)]
mod tests;
mod world;

use std::fs::{File, TryLockError};
use std::time::Duration;

use anyhow::{Result, bail};

pub use decide::snapshot::Snapshot;

use crate::aws::imds::{Imds, ImdsError};
use crate::cluster::{self, OwnNode};
use crate::host::containers::Containers;
use crate::host::{Root, lock, notify, state};
use crate::settings::{LastGood, Settings};
use daemon::Daemon;
use world::Instance;

const LOCK: &str = "/run/gpu-node-agent/watch.lock";
/// A daemon that was just killed may take a moment to let go.
const LOCK_WAIT: Duration = Duration::from_secs(2);

/// Runs until it is asked to stop.
pub async fn run(root: &Root, dry_run: bool) -> Result<()> {
    // A node that has not joined has no work to protect, so there a bad setting is only an error.
    if !cluster::is_configured(root) && matches!(state::load::<LastGood>(root), Ok(None)) {
        Settings::refuse_bad_files(root)?;
    }
    let stop = notify::stop_request()?;
    let imds = Imds::from_env()?;
    if imds.is_disabled() {
        return Err(ImdsError::Disabled.into());
    }
    let is_resident = !dry_run || notify::is_supervised();
    let _lock = if is_resident { lock(root).await? } else { None };
    let instance = Instance::new(root, imds);
    let daemon = Daemon {
        root,
        cluster: &OwnNode::new(root),
        cloud: &instance,
        host: &instance,
        dry_run,
        is_resident,
    };
    daemon.run(Containers::new(root), stop).await
}

pub fn is_running(root: &Root) -> bool {
    root.is_locked(LOCK)
}

/// Two daemons would signal every pod twice. A lock that cannot be made stops nothing.
async fn lock(root: &Root) -> Result<Option<File>> {
    let locked = async {
        let file = root.lock_file(LOCK).map_err(TryLockError::Error)?;
        lock::take(&file, LOCK_WAIT, || ()).await.map(|()| file)
    };
    match locked.await {
        Ok(file) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => bail!(
            "another `watch` runs on this node, and holds {LOCK}; stop it first, or give --dry-run to watch beside it"
        ),
        Err(TryLockError::Error(error)) => {
            tracing::warn!(path = LOCK, %error, "cannot tell whether another daemon runs; going on");
            Ok(None)
        }
    }
}
