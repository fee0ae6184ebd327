//! GPU and EFA health: observe, then judge.
//!
//! [`check`] does that once, the [`gate`] until the node may join, and the daemon,
//! through an [`Inspector`], for as long as it runs. All that is passive; [`prove()`] is not.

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
pub mod prove;
mod report;
pub mod xid;

use serde::Serialize;

pub use gpu::DRIVER;
pub use inspect::{Inspection, Inspector};
pub use inventory::{Board, Inventory};
pub use observe::Expected;
use observe::{Observation, Observer};
use prove::{Figures, Occasion, ProofRecord, Turn};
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
    /// What a proof measured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub figures: Option<Vec<Figures>>,
}

impl Report {
    fn of(seen: &Observation, checks: Vec<Check>) -> Self {
        Self {
            verdict: Verdict::of(&checks),
            checks,
            inventory: Inventory::of(seen),
            figures: None,
        }
    }
}

/// Checks the machine once, along with what the kernel has logged in this boot and what
/// proofs have left standing.
pub async fn check(root: &Root, settings: &Settings, expected: Expected) -> Report {
    let (seen, mut checks) =
        look(&mut Observer::new(root, settings, expected), root, settings).await;
    if seen.has_gpus() {
        checks.extend(ProofRecord::check(root, &settings.health));
    }
    Report::of(&seen, checks)
}

/// Makes each idle GPU compute.
/// The record is as it then stands, whether or not it could be stored.
pub async fn prove(
    root: &Root,
    settings: &Settings,
    expected: Expected,
    occasion: Occasion,
) -> (Report, ProofRecord) {
    let turn = Turn::wait(root, &settings.health).await;
    let seen = Observer::new(root, settings, expected).observe().await;
    let (proof, record) = prove::prove(root, &settings.health, turn, &seen, occasion).await;
    let report = Report {
        figures: Some(proof.figures),
        ..Report::of(&seen, proof.checks)
    };
    (report, record)
}

async fn look(
    observer: &mut Observer,
    root: &Root,
    settings: &Settings,
) -> (Observation, Vec<Check>) {
    let seen = observer.observe().await;
    let mut checks = judge(&seen, settings);
    if seen.has_gpus() || !seen.host.efas.is_empty() {
        checks.extend(xid::check(root, &settings.health).await);
    }
    (seen, checks)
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
