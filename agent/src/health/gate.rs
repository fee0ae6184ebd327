//! The check and the proof that stand between a booting node and its first pod.
//!
//! The EKS AMI sets up the driver at boot and does not order kubelet after that, so the gate
//! waits for whatever time can mend.

use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, sleep_until};

use super::observe::{Observation, Observer};
use super::prove::{self, Occasion, ProofRecord, Turn};
use super::report::{Check, Class, Status, gravest};
use super::{Expected, Report, conditions, memory};
use crate::cluster::{Cause, OwnNode, Registration};
use crate::efa::Preparation;
use crate::host::Root;
use crate::host::state::Stored;
use crate::retry::Pace;
use crate::settings::Reason;
use crate::settings::Settings;
use crate::settings::health::OnFailure;

/// How long a failed node tries to place its cordon before it stays out.
const CORDON_TIME_LIMIT: Duration = Duration::from_secs(600);
/// What is not worth waiting on, though it is no hardware fault. The daemon keeps looking.
const SETTLED: [Reason; 6] = [
    Reason::DriverHung,
    Reason::ProbeCrashed,
    Reason::DriverVersionMismatch,
    Reason::DriverTooOld,
    Reason::WrongKernelModule,
    Reason::EfaCountImpossible,
];

const UNEXPLAINED: [Reason; 3] = [
    Reason::CudaFailed,
    Reason::ProofNotFinished,
    Reason::ProofInconclusive,
];

/// Whether kubelet may start.
#[derive(Debug, PartialEq, Eq)]
pub enum Admission {
    Join,
    /// It may: the Node exists, and is cordoned.
    Quarantined,
    StayOut {
        reason: String,
    },
}

/// What the gate found, for the daemon to go on from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GateVerdict {
    pub at: Timestamp,
    pub findings: Vec<Check>,
    /// So that an outage of the metadata service cannot make a missing GPU look normal.
    pub expected: Expected,
}

impl Stored for GateVerdict {
    const FILE: &'static str = "health-gate.json";
}

pub struct Gate(JoinHandle<(Checker, Report)>);

struct Checker {
    root: Root,
    settings: Settings,
    observer: Observer,
    started: Instant,
    /// What the proof found, once it has run.
    proof: Option<Vec<Check>>,
}

/// Starts checking, beside whatever the caller does next.
pub fn start(root: Root, settings: Settings, expected: Expected) -> Gate {
    Gate(tokio::spawn(async move {
        let mut checker = Checker {
            observer: Observer::new(&root, &settings, expected),
            root,
            settings,
            started: Instant::now(),
            proof: None,
        };
        let report = checker.settle().await;
        (checker, report)
    }))
}

impl Gate {
    /// Waits for the verdict. A node that has not passed is registered cordoned
    /// first, so kubelet's kubeconfig must have been written.
    pub async fn admit(self, mut registration: Registration) -> Result<Admission> {
        let (mut checker, mut report) = self
            .0
            .await
            .context("the GPU check ended without a verdict")?;
        let node = OwnNode::new(&checker.root);
        let deadline = Instant::now() + CORDON_TIME_LIMIT;
        let mut waits = Pace::Steady.waits();
        loop {
            let findings = findings(&report);
            let Some(finding) = gravest(&findings) else {
                return Ok(Admission::Join);
            };
            let reason = format!("the GPU check did not pass ({}): {finding}", finding.reason);
            match checker.settings.health.gate_policy() {
                OnFailure::Join => return Ok(Admission::Join),
                OnFailure::StayOut => return Ok(Admission::StayOut { reason }),
                OnFailure::Quarantine => {}
            }
            for (key, value) in report.inventory.labels() {
                registration.labels.entry(key).or_insert(value);
            }
            let Err(error) = node
                .register_cordoned(&registration, Cause::Health, &[conditions::own(&findings)])
                .await
            else {
                tracing::warn!(
                    step = "cordon",
                    cause = Cause::Health.name(),
                    reason = finding.reason.to_string(),
                    "quarantined the node before kubelet starts"
                );
                return Ok(Admission::Quarantined);
            };
            // Even a refusal is tried again: a new node role takes a while to be mapped.
            if Instant::now() >= deadline {
                return Ok(Admission::StayOut {
                    reason: format!(
                        "{reason} The node stays out, since it cannot be cordoned: {error}"
                    ),
                });
            }
            tracing::warn!(%error, "cannot cordon the node, so kubelet has to wait");
            sleep(waits.next().unwrap_or_default()).await;
            let (seen, checks) = checker.look().await;
            let again = checker.conclude(seen, checks).await;
            if again.verdict != report.verdict {
                checker.record(&again).await;
            }
            report = again;
        }
    }
}

impl Checker {
    async fn look(&mut self) -> (Observation, Vec<Check>) {
        super::look(&mut self.observer, &self.root, &self.settings).await
    }

    /// A node that stays out comes here again and again, and a marginal GPU would pass at last.
    fn is_disproved(&self) -> bool {
        let standing = ProofRecord::read(&self.root).faults(&self.settings.health);
        let stands = |old: &Check| {
            standing
                .iter()
                .any(|it| it.is_urgent() && it.key() == old.key())
        };
        memory::recall::<GateVerdict>(&self.root).is_some_and(|it| it.findings.iter().any(stands))
    }

    /// Adds the proof to checks that have passed. A node that they quarantine owes one.
    async fn conclude(&mut self, mut seen: Observation, mut checks: Vec<Check>) -> Report {
        let health = self.settings.health.clone();
        let is_wanted = health.prove && seen.has_gpus() && !self.is_disproved();
        if is_wanted && self.proof.is_none() && gravest(&checks).is_none() {
            let turn = Turn::wait(&self.root, &health).await;
            if turn.has_waited {
                seen = self.observer.observe().await;
            }
            let (proof, _) = prove::prove(&self.root, &health, turn, &seen, Occasion::Gate).await;
            // What CUDA could not put a name to, the driver may have by now.
            if proof
                .checks
                .iter()
                .any(|check| UNEXPLAINED.contains(&check.reason))
            {
                (seen, checks) = self.look().await;
            }
            self.proof = Some(proof.checks.iter().map(prove::as_warning).collect());
        }
        checks.extend(self.proof.clone().unwrap_or_else(|| {
            let owed = is_wanted && health.gate_policy() == OnFailure::Quarantine;
            let record =
                ProofRecord::update_or_warn(&self.root, |record| record.begin(&seen, owed));
            record.faults(&health)
        }));
        Report::of(&seen, checks)
    }

    /// Checks until nothing is left that time could mend, or the wait is over.
    async fn settle(&mut self) -> Report {
        let deadline = Instant::now() + self.settings.health.wait_seconds.duration();
        let mut waits = Pace::Urgent.waits();
        let mut awaited = None;
        let mut efa = Preparation::default();
        loop {
            efa.advance(&self.root, &self.settings.efa).await;
            let (seen, checks) = self.look().await;
            match gravest(&checks) {
                Some(finding) if checks.iter().all(may_mend) && Instant::now() < deadline => {
                    if awaited.replace(finding.reason) != awaited {
                        tracing::info!(
                            reason = finding.reason.to_string(),
                            detail = finding.message,
                            "waiting for the GPUs and EFA devices"
                        );
                    }
                    sleep_until(deadline.min(Instant::now() + waits.next().unwrap_or_default()))
                        .await;
                }
                _ => {
                    let report = self.conclude(seen, checks).await;
                    self.record(&report).await;
                    return report;
                }
            }
        }
    }

    async fn record(&self, report: &Report) {
        for check in report
            .checks
            .iter()
            .filter(|check| check.is_finding() || check.status == Status::Warn)
        {
            check.log();
        }
        let (step, verdict) = ("gpu-check", report.verdict.as_str());
        let (gpus, efa_devices) = (
            report.inventory.gpus.len(),
            report.inventory.efa_devices.len(),
        );
        let driver = report.inventory.driver_version.as_deref();
        let duration_ms = self.started.elapsed().as_millis() as u64;
        match gravest(&report.checks) {
            None => tracing::info!(
                step,
                verdict,
                gpus,
                efa_devices,
                driver,
                duration_ms,
                "the GPU check passed"
            ),
            Some(finding) => {
                tracing::error!(step, verdict, gpus, efa_devices, driver, duration_ms, reason = finding.reason.to_string(), detail = %finding, "the GPU check did not pass");
            }
        }
        memory::keep_or_warn(
            &self.root,
            GateVerdict {
                at: Timestamp::now(),
                findings: findings(report),
                expected: self.observer.expected.clone(),
            },
        )
        .await;
    }
}

fn findings(report: &Report) -> Vec<Check> {
    report
        .checks
        .iter()
        .filter(|check| check.is_finding())
        .cloned()
        .collect()
}

fn may_mend(check: &Check) -> bool {
    check.class < Some(Class::Deferred) && !(check.is_finding() && SETTLED.contains(&check.reason))
}
