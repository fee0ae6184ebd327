//! What proofs have left standing. Unlike the other health state it outlasts a reboot,
//! which does not mend a GPU that miscalculates.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::judge::{NAME, PEERS};
use super::{Occasion, Proof};
use crate::health::observe::Observation;
use crate::health::report::{self, Check, Class, Status, gravest};
use crate::host::Root;
use crate::host::state::{self, Stored};
use crate::settings::Reason;
use crate::settings::health::{Health, OnFailure};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ProofRecord {
    /// The UUIDs of the GPUs that this is about.
    gpus: Vec<String>,
    faults: Vec<Fault>,
    /// What the last proof warned of, or could not tell.
    pub warnings: Vec<Check>,
    /// The gate quarantined the node before it got as far as the proof.
    owed: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Fault {
    gpu: Option<String>,
    check: Check,
}

impl Stored for ProofRecord {
    const FILE: &'static str = "health-proof.json";
}

impl ProofRecord {
    /// A file that cannot be read counts as absent, and the next gate proves afresh.
    pub fn read(root: &Root) -> Self {
        state::load(root).ok().flatten().unwrap_or_default()
    }

    /// The failures that stand, or else that they are not known.
    pub fn check(root: &Root, settings: &Health) -> Vec<Check> {
        match state::load::<Self>(root) {
            Ok(record) => record.unwrap_or_default().faults(settings),
            Err(error) => {
                let message = format!("cannot tell whether a proof has failed: {error:#}");
                let check = Check::warn(NAME, Reason::ProofNotFinished, message);
                vec![check.remedy("Run as root. `gpu-node-agent prove` replaces a damaged record.")]
            }
        }
    }

    /// Writes only what changes, and leaves no file where nothing stands.
    fn update(root: &Root, change: impl FnOnce(&mut Self)) -> (Self, Result<()>) {
        let before = state::load::<Self>(root)
            .map(Option::unwrap_or_default)
            .ok();
        let mut record = before.clone().unwrap_or_default();
        change(&mut record);
        if record.faults.is_empty() {
            record.gpus.clear();
        }
        let saved = match () {
            _ if before.as_ref() == Some(&record) => Ok(()),
            _ if record == Self::default() => state::remove::<Self>(root),
            _ => state::save(root, &record),
        };
        (record, saved)
    }

    /// A full disk, or a user who is not root, must not lose the result itself.
    pub fn update_or_warn(root: &Root, change: impl FnOnce(&mut Self)) -> Self {
        let (record, saved) = Self::update(root, change);
        if let Err(error) = saved {
            tracing::warn!(
                error = format!("{error:#}"),
                "cannot record the proof, so the daemon will not know of it"
            );
        }
        record
    }

    pub fn clear(root: &Root) -> Result<()> {
        Self::update(root, |record| {
            (record.faults, record.warnings) = Default::default()
        })
        .1
    }

    /// A stopped instance starts on other GPUs, and takes its disk along. A GPU that is
    /// merely missing keeps its fault.
    fn move_to(&mut self, gpus: &[String]) {
        if !gpus.is_empty() && !gpus.iter().any(|gpu| self.gpus.contains(gpu)) {
            self.faults.clear();
        } else if gpus.len() < self.gpus.len() {
            return;
        }
        self.faults
            .retain(|fault| fault.gpu.as_ref().is_none_or(|gpu| gpus.contains(gpu)));
        self.gpus = gpus.into();
    }

    pub fn take_in(&mut self, proof: &Proof, occasion: Occasion) {
        let gpus = Vec::from_iter(proof.gpus.iter().map(|gpu| gpu.uuid.clone()));
        self.move_to(&gpus);
        let has_passed = |uuid: &String| {
            proof
                .gpus
                .iter()
                .any(|gpu| gpu.uuid == *uuid && gpu.has_passed)
        };
        let is_disproved = |fault: &Fault| match &fault.gpu {
            _ if fault.check.name == PEERS => {
                proof.peers_have_passed && self.gpus.iter().all(has_passed)
            }
            Some(gpu) => has_passed(gpu),
            None => gpus.iter().any(has_passed),
        };
        let failures = || {
            proof
                .checks
                .iter()
                .filter(|check| check.status == Status::Fail)
        };
        let is_renewed = |fault: &Fault| failures().any(|new| new.key() == fault.check.key());
        let mut faults = std::mem::take(&mut self.faults);
        faults.retain(|fault| !is_disproved(fault) && !is_renewed(fault));
        faults.extend(failures().map(|check| {
            let gpu = proof
                .gpus
                .iter()
                .find(|gpu| check.device.as_ref() == Some(&gpu.label));
            Fault {
                gpu: gpu.map(|gpu| gpu.uuid.clone()),
                check: check.clone(),
            }
        }));
        self.faults = faults;
        let is_warning = |check: &&Check| {
            check.status == Status::Unknown
                || check.status == Status::Warn && check.reason != Reason::GpuInUse
        };
        self.warnings = proof
            .checks
            .iter()
            .filter(is_warning)
            .map(as_warning)
            .collect();
        // Whoever looks into a quarantined node may run one that reaches no GPU.
        let is_whole =
            !gpus.is_empty() && gpus.iter().all(has_passed) && gravest(&proof.checks).is_none();
        self.owed &= matches!(occasion, Occasion::ByHand { .. })
            && !is_whole
            && !failures().any(Check::is_urgent);
    }

    /// For a gate that runs no proof.
    pub fn begin(&mut self, seen: &Observation, owed: bool) {
        self.move_to(&Vec::from_iter(
            seen.gpus().iter().filter_map(|gpu| gpu.uuid.clone()),
        ));
        self.faults.retain(|_| seen.has_gpus());
        (self.warnings, self.owed) = (Vec::new(), owed);
    }

    /// The failures that stand, with those that the settings ignore as warnings.
    pub fn faults(&self, settings: &Health) -> Vec<Check> {
        let mut checks = Vec::from_iter(self.faults.iter().map(|fault| fault.check.clone()));
        report::overrule(&mut checks, &settings.ignore);
        checks
    }

    /// Such a failure may pass by itself, as when fabric manager comes late.
    pub fn blames_only_the_image(&self, settings: &Health) -> bool {
        let faults = self.faults(settings);
        gravest(&faults).is_some_and(|_| {
            faults
                .iter()
                .all(|it| !it.is_finding() || it.class == Some(Class::Image))
        })
    }

    /// What keeps the node out until the proof that it owes has run.
    pub fn debt(&self, settings: &Health) -> Option<Check> {
        let is_ignored = settings.ignore.contains(&Reason::ProofPending.to_string());
        (self.owed
            && settings.prove
            && !is_ignored
            && settings.gate_policy() == OnFailure::Quarantine)
            .then(|| {
                Check::unknown(
                    NAME,
                    Reason::ProofPending,
                    "the GPUs have yet to prove that they compute",
                )
            })
    }
}

/// A proof that could not tell keeps no node out.
pub fn as_warning(check: &Check) -> Check {
    let mut check = check.clone();
    if check.status == Status::Unknown {
        check.status = Status::Warn;
    }
    check
}
