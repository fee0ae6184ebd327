//! The active half of health: each GPU computes, in a child process of its own.

mod child;
mod figures;
mod judge;
mod record;
#[cfg(test)]
mod tests;
mod trial;

use std::fs::{File, TryLockError};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::future::join_all;
use tokio::time::{Instant, sleep};

pub use child::serve;
pub use figures::Figures;
pub use record::{ProofRecord, as_warning};
pub use trial::CHILD_COMMAND;

use super::gpu::label;
use super::observe::Observation;
use super::report::{self, Check, Status, Verdict, gravest};
use crate::host::devices::nvml::Gpu;
use crate::host::{Root, lock};
use crate::retry::Pace;
use crate::settings::Reason;
use crate::settings::health::Health;
use judge::{NAME, Peers, Target};
use trial::{Attempts, Meaning, Trial};

const LOCK: &str = "/run/gpu-node-agent/prove.lock";
/// The longest wait for the fabric once the boot is over.
const LATE_WAIT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occasion {
    Gate,
    /// For a node that the gate has kept out.
    Daemon,
    /// Seconds make it a burn-in.
    ByHand {
        seconds: u64,
    },
}

#[derive(Clone, Debug, Default)]
pub struct Proof {
    pub checks: Vec<Check>,
    pub figures: Vec<Figures>,
    gpus: Vec<Examined>,
    peers_have_passed: bool,
}

#[derive(Clone, Debug)]
struct Examined {
    uuid: String,
    label: String,
    has_passed: bool,
}

pub fn is_of_proof(check: &Check) -> bool {
    check.name.starts_with(NAME)
}

/// The right to prove. Two proofs would each find the GPUs in use.
pub struct Turn {
    lock: Result<Option<File>, TryLockError>,
    /// If so, what was observed before is out of date.
    pub has_waited: bool,
}

impl Turn {
    /// A lock that cannot be made stops nothing.
    pub async fn wait(root: &Root, settings: &Health) -> Self {
        let time_limit = settings.probe_timeout_seconds.duration();
        let (file, mut has_waited) = (root.lock_file(LOCK).ok(), false);
        let taken = match &file {
            Some(file) => lock::take(file, time_limit, || has_waited = true).await,
            None => Ok(()),
        };
        let lock = match taken {
            Err(error @ TryLockError::WouldBlock) => Err(error),
            _ => Ok(file),
        };
        Self { lock, has_waited }
    }
}

/// Proves, and records the result. Its checks include the earlier failures that still stand.
pub async fn prove(
    root: &Root,
    settings: &Health,
    turn: Turn,
    seen: &Observation,
    occasion: Occasion,
) -> (Proof, ProofRecord) {
    let (started, earlier) = (Instant::now(), ProofRecord::read(root));
    let Ok(_lock) = turn.lock else {
        let check = Check::unknown(NAME, Reason::GpuInUse, "another proof is running");
        let mut proof = Proof::of_check(check.remedy("Wait for it to end."));
        proof.checks.extend(earlier.faults(settings));
        return (proof, earlier);
    };
    let wait = settings.wait_seconds.duration();
    let (seconds, wait) = match occasion {
        Occasion::Gate => (0, wait),
        // The fabric has had its time, and the daemon will be back.
        Occasion::Daemon if earlier.blames_only_the_image(settings) => (0, Duration::ZERO),
        Occasion::Daemon => (0, wait.min(LATE_WAIT)),
        Occasion::ByHand { seconds } => (seconds, wait.min(LATE_WAIT)),
    };
    let prover = Prover {
        root,
        time_limit: settings.probe_timeout_seconds.duration(),
        ready_by: started + wait,
        has_found_fault: AtomicBool::new(false),
    };
    let mut proof = match not_possible(seen) {
        Some(check) => Proof::of_check(check),
        None => prover.prove(seen, seconds).await,
    };
    let record = ProofRecord::update_or_warn(root, |record| record.take_in(&proof, occasion));
    report::overrule(&mut proof.checks, &settings.ignore);
    for mut fault in record.faults(settings) {
        if !proof.checks.contains(&fault) {
            fault.message = format!("in an earlier proof, {}", fault.message);
            proof.checks.push(fault);
        }
    }
    if seen.has_gpus() {
        proof.log(started.elapsed(), occasion);
    }
    (proof, record)
}

fn not_possible(seen: &Observation) -> Option<Check> {
    let why = match &seen.nvml {
        _ if !seen.has_gpus() => {
            return Some(Check::unsupported(NAME, "this instance has no NVIDIA GPU"));
        }
        Err(error) => error.to_string(),
        Ok(sample) if sample.gpus.is_empty() => "NVML lists none".into(),
        Ok(_) => return None,
    };
    Some(unlisted(format!("cannot find the GPUs: {why}")))
}

fn unlisted(message: String) -> Check {
    Check::unknown(NAME, Reason::ProofNotFinished, message).remedy("See `gpu-node-agent check`.")
}

/// What can be tested of a GPU, and why the rest cannot. A job's GPU is never touched,
/// since the memory test would take what the job has not yet allocated.
fn targets_of(gpu: &Gpu) -> Vec<Result<Target, Box<Check>>> {
    let skipped = |check: Check| Err(Box::new(check.on(label(gpu))));
    let Some(whole) = &gpu.uuid else {
        return vec![skipped(unlisted("NVML does not give its UUID".into()))];
    };
    let target = |uuid: &String, processes: Option<u32>, what: &str| match processes {
        Some(count @ 1..) => {
            let users = if count == 1 {
                "a process".into()
            } else {
                format!("{count} processes")
            };
            skipped(Check::warn(
                NAME,
                Reason::GpuInUse,
                format!("skipped, since {what} is in use by {users}"),
            ))
        }
        _ => Ok(Target {
            gpu: whole.clone(),
            label: label(gpu),
            uuid: uuid.clone(),
            attempts: Attempts::default(),
        }),
    };
    match &gpu.mig_instances[..] {
        _ if gpu.mig != Some(true) => vec![target(whole, gpu.processes, "it")],
        [] => vec![skipped(Check::unsupported(
            NAME,
            "skipped, since MIG is on and it has no instance",
        ))],
        instances => instances
            .iter()
            .map(|it| target(&it.uuid, it.processes, &it.uuid))
            .collect(),
    }
}

struct Prover<'a> {
    root: &'a Root,
    time_limit: Duration,
    /// Until then, a fabric that is not ready is waited for.
    ready_by: Instant,
    /// The verdict should not wait for the other GPUs' burn-in.
    has_found_fault: AtomicBool,
}

impl Prover<'_> {
    async fn prove(&self, seen: &Observation, seconds: u64) -> Proof {
        let (gpus, mut targets, mut skipped) = (seen.gpus(), Vec::new(), Vec::new());
        if gpus.len() < seen.pci_gpus().count() {
            let (listed, all) = (gpus.len(), seen.pci_gpus().count());
            skipped.push(unlisted(format!(
                "NVML lists only {listed} of the {all} GPUs"
            )));
        }
        for target in gpus.iter().flat_map(targets_of) {
            match target {
                Ok(target) => targets.push(target),
                Err(check) => skipped.push(*check),
            }
        }
        let test = async |target: &mut Target| {
            target.attempts = self.attempt(&[&target.uuid], seconds).await
        };
        join_all(targets.iter_mut().map(test)).await;

        // A GPU that is wrong by itself would only spoil its peers' copies.
        let sound = || {
            targets
                .iter()
                .filter(|it| it.is_whole() && it.attempts.has_passed())
        };
        let uuids = Vec::from_iter(sound().map(|it| &*it.uuid));
        let peers = match uuids.len() > 1 {
            true => Some(Peers {
                labels: sound().map(|it| it.label.clone()).collect(),
                attempts: self.attempt(&uuids, 0).await,
            }),
            false => None,
        };
        Proof::of(gpus, skipped, &targets, peers.as_ref())
    }

    async fn attempt(&self, uuids: &[&str], seconds: u64) -> Attempts {
        let attempts = Attempts::make(|| self.trial(uuids, seconds)).await;
        if attempts.is_wrong_twice() || attempts.last().means(Meaning::Hardware) {
            self.has_found_fault.store(true, Ordering::Relaxed);
        }
        attempts
    }

    /// A process that CUDA has refused once stays refused, so each try has a new one.
    async fn trial(&self, uuids: &[&str], seconds: u64) -> Trial {
        let (mut waits, mut has_said) = (Pace::Steady.waits(), false);
        loop {
            let trial = Trial::run(
                self.root,
                uuids,
                seconds,
                self.time_limit,
                &self.has_found_fault,
            )
            .await;
            // Whoever interrupts a burn-in should have heard of it.
            if let Some(wrong) = trial
                .scores
                .iter()
                .find_map(|it| it.wrong.as_ref())
                .filter(|_| seconds > 0)
            {
                tracing::warn!(gpu = uuids.join(","), "{}", wrong.detail);
            }
            let left = self.ready_by.saturating_duration_since(Instant::now());
            if !trial.means(Meaning::NotReady) || left.is_zero() {
                return trial;
            }
            if !std::mem::replace(&mut has_said, true) {
                let (gpu, left) = (uuids.join(","), left.as_secs() + 1);
                tracing::info!(
                    gpu,
                    "CUDA says that the fabric is not ready; waiting up to {left} s"
                );
            }
            sleep(waits.next().unwrap_or_default().min(left)).await;
        }
    }
}

impl Proof {
    fn of_check(check: Check) -> Self {
        Self {
            checks: vec![check],
            ..Self::default()
        }
    }

    fn of(gpus: &[Gpu], skipped: Vec<Check>, targets: &[Target], peers: Option<&Peers>) -> Self {
        let examined = gpus.iter().filter_map(|gpu| {
            let (uuid, label) = (gpu.uuid.clone()?, label(gpu));
            let is_skipped = skipped
                .iter()
                .any(|check| check.device.as_ref() == Some(&label));
            let mut parts = targets.iter().filter(|target| target.gpu == uuid);
            let has_passed = !is_skipped && parts.all(|target| target.attempts.has_passed());
            Some(Examined {
                uuid,
                label,
                has_passed,
            })
        });
        let gpus = examined.collect();
        let measured = targets
            .iter()
            .filter(|it| !it.attempts.last().scores.is_empty());
        let figures = Vec::from_iter(measured.map(|target| Figures::of(target, peers)));
        let whole = figures
            .iter()
            .filter(|it| targets.iter().any(|target| target.gpu == it.uuid));
        let slow = figures::slowness(&Vec::from_iter(whole));
        let mut checks = [skipped, judge::judge(targets, peers), slow].concat();
        if figures.is_empty() && gravest(&checks).is_none() {
            let check = Check::unknown(NAME, Reason::ProofNotFinished, "every GPU was skipped");
            checks.push(check.remedy(
                "Run `gpu-node-agent prove` when a GPU is idle, and under MIG has an instance.",
            ));
        }
        Self {
            checks,
            figures,
            gpus,
            peers_have_passed: peers.is_none_or(|peers| peers.attempts.has_passed()),
        }
    }

    fn log(&self, took: Duration, occasion: Occasion) {
        // The catalog has this step as the gate's.
        let phase = matches!(occasion, Occasion::Daemon).then_some("watch");
        let (step, verdict) = ("gpu-proof", Verdict::of(&self.checks).as_str());
        let (gpus, duration_ms) = (
            self.gpus.iter().filter(|it| it.has_passed).count(),
            took.as_millis() as u64,
        );
        for figures in &self.figures {
            let (device, figures) = (
                &figures.device,
                serde_json::to_string(figures).unwrap_or_default(),
            );
            tracing::debug!(step, phase, device, figures, "measured {device}");
        }
        match gravest(&self.checks) {
            None => tracing::info!(step, phase, verdict, gpus, duration_ms, "the proof passed"),
            Some(finding) if finding.status == Status::Unknown => {
                tracing::warn!(
                    step,
                    phase,
                    verdict,
                    gpus,
                    duration_ms,
                    reason = finding.reason.to_string(),
                    "the proof could not tell"
                )
            }
            Some(finding) => {
                tracing::error!(
                    step,
                    phase,
                    verdict,
                    gpus,
                    duration_ms,
                    reason = finding.reason.to_string(),
                    "the proof failed"
                )
            }
        }
    }
}
