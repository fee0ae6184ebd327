//! GPU and EFA health: observe, then judge.
//!
//! [`check`] does that once, the [`gate`] until the node may join, and the daemon,
//! through an [`Inspector`], for as long as it runs.

pub mod conditions;
pub mod control;
mod efa;
pub mod evidence;
pub mod gate;
mod gpu;
mod inspect;
mod inventory;
pub mod memory;
mod observe;
mod report;
pub mod xid;

use serde::Serialize;

pub use gpu::DRIVER;
pub use inspect::{Inspection, Inspector};
pub use inventory::{Board, Inventory};
pub use observe::Expected;
use observe::{Observation, Observer};
pub use report::{Check, Class, Status, Suspect, Verdict, gravest};
#[cfg(any(test, feature = "fuzz"))]
pub use xid::fuzz;

use crate::host::Root;
use crate::settings::Reason;
use crate::settings::Settings;

#[derive(Clone, Debug, Serialize)]
pub struct Report {
    pub verdict: Verdict,
    pub checks: Vec<Check>,
    #[serde(flatten)]
    pub inventory: Inventory,
}

/// Checks the machine once, along with what the kernel has logged in this boot.
pub async fn check(root: &Root, settings: &Settings, expected: Expected) -> Report {
    report(&mut Observer::new(root, settings, expected), root, settings).await
}

async fn report(observer: &mut Observer, root: &Root, settings: &Settings) -> Report {
    let seen = observer.observe().await;
    let mut checks = judge(&seen, settings);
    if seen.has_gpus() || !seen.host.efas.is_empty() {
        checks.extend(xid::check(root, &settings.health).await);
    }
    Report {
        verdict: Verdict::of(&checks),
        checks,
        inventory: Inventory::of(&seen),
    }
}

fn judge(seen: &Observation, settings: &Settings) -> Vec<Check> {
    let mut checks = match &seen.host_error {
        None => [gpu::judge(seen), efa::judge(seen, &settings.efa)].concat(),
        Some(error) => vec![
            Check::unknown("devices", Reason::DevicesUnreadable, error)
                .remedy("Run as root, with /sys mounted, and see the kernel log."),
        ],
    };
    report::overrule(&mut checks, &settings.health.ignore);
    checks
}
