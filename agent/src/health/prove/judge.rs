//! From what the children found to checks. Pure.
//!
//! A fault of our kernels, or of a driver, shows on every GPU of a fleet at once. So a wrong
//! answer condemns only if it repeats, and the same work has come out right somewhere beside it.

use std::collections::BTreeSet;

use super::trial::{Attempts, Meaning, Stage, Stop, Test};
use crate::health::report::{Check, Class, counted};
use crate::host::devices::cuda;
use crate::settings::Reason;

/// Every check of a proof has a name that starts with this.
pub const NAME: &str = "proof";
pub const PEERS: &str = "proof-peers";
const START: &str = "proof-start";
const AGAIN: &str = "Run `gpu-node-agent prove` again, and see the kernel log.";

/// A GPU, or one MIG instance.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Target {
    /// The whole GPU's UUID and how people know it.
    pub gpu: String,
    pub label: String,
    /// What the child is given.
    pub uuid: String,
    pub attempts: Attempts,
}

impl Target {
    pub fn is_whole(&self) -> bool {
        self.gpu == self.uuid
    }
}

/// The copies between the GPUs that have passed.
#[derive(Clone, Debug, Default)]
pub struct Peers {
    pub labels: Vec<String>,
    pub attempts: Attempts,
}

pub fn name(test: Test) -> &'static str {
    match test {
        Test::Memory => "proof-memory",
        Test::Arithmetic => "proof-arithmetic",
        Test::Tensor => "proof-tensor",
        Test::HostCopy => "proof-copies",
        Test::PeerCopy { .. } => PEERS,
    }
}

pub fn judge(targets: &[Target], peers: Option<&Peers>) -> Vec<Check> {
    let mut checks = stops(targets);
    for test in Test::OF_ONE_GPU {
        checks.extend(answers(targets, test));
    }
    checks.extend(peers.into_iter().flat_map(copies));
    // The instances of one GPU may all have the same to say.
    checks.dedup();
    checks
}

fn gpus<'a>(targets: impl IntoIterator<Item = &'a Target>) -> usize {
    BTreeSet::from_iter(targets.into_iter().map(|target| &target.gpu)).len()
}

fn stops(targets: &[Target]) -> Vec<Check> {
    let has_tested = targets.iter().any(|it| it.attempts.last().is_testing());
    let found = targets.iter().filter_map(|target| {
        let trial = target.attempts.last();
        let check = stopped(trial.stop.as_ref()?, trial.stage, &[], has_tested);
        Some(match check.class {
            Some(Class::Image) => check,
            _ => check.on(&target.label),
        })
    });
    let mut found: Vec<_> = found.collect();
    let is_alike = |check: &Check| check.class.is_none() && check.message == found[0].message;
    if gpus(targets) > 1 && found.len() == targets.len() && found.iter().all(is_alike) {
        found.truncate(1);
        found[0].device = None;
    }
    found.extend(
        targets
            .iter()
            .filter_map(|it| Some(passing_error(&it.attempts, &[])?.on(&it.label))),
    );
    let started = targets
        .iter()
        .filter(|it| it.attempts.last().stage != Stage::Starting);
    let started = gpus(started);
    if started > 0 && found.iter().all(|check| check.name != START) {
        found.insert(
            0,
            Check::pass(START, format!("CUDA starts on {}", counted(started, "GPU"))),
        );
    }
    found
}

/// An error or a crash in a test, which a fresh process did not meet.
fn passing_error(attempts: &Attempts, peers: &[String]) -> Option<Check> {
    let (first, stop) = (&attempts.first, attempts.first.stop.as_ref()?);
    let is_notable = first.is_testing() && first.means(Meaning::Unclear);
    (is_notable && attempts.last().stop.is_none()).then(|| {
        let check = stopped(stop, first.stage, peers, true);
        Check {
            reason: check.reason,
            ..once(&check.name, &check.message)
        }
    })
}

/// Until some GPU `has_tested`, no error in starting or loading is laid on the hardware.
fn stopped(stop: &Stop, stage: Stage, peers: &[String], has_tested: bool) -> Check {
    let (name, doing) = match stage {
        Stage::Starting if !peers.is_empty() => (PEERS, "starting on all GPUs at once".into()),
        Stage::Starting => (START, "starting".into()),
        Stage::Loading => (START, "loading the kernels".into()),
        Stage::Testing(test) => (name(test), doing(test, peers)),
    };
    let message = format!("while {doing}, {stop}");
    match (stop, stop.meaning()) {
        (Stop::InUse(how), _) => Check::warn(name, Reason::GpuInUse, format!("skipped, since {how}")),
        (Stop::Hung(_) | Stop::Crashed(_), _) => Check::unknown(name, Reason::ProofNotFinished, message).remedy(AGAIN),
        (Stop::Cuda(cuda::Error::NoLibrary(_)), _) => Check::unknown(name, Reason::CudaUnavailable, stop.to_string())
            .remedy("Install the driver's CUDA library, libcuda.so.1, in the image."),
        (_, Meaning::Hardware) if has_tested => Check::fail(name, Class::Reboot, Reason::CudaUncorrectableError, message),
        (_, Meaning::Mismatch) => Check::fail(name, Class::Image, Reason::CudaDriverMismatch, message).remedy(
            "Give the image a libcuda of the kernel module's version, with no cuda-compat library ahead of it.",
        ),
        (_, Meaning::NotReady) => Check::fail(name, Class::Image, Reason::CudaNotReady, message)
            .remedy("Make fabric manager run, in the driver's version, and then run `gpu-node-agent prove`."),
        (_, Meaning::Busy) => Check::unknown(name, Reason::GpuInUse, format!("skipped, since it seems to be in use: {stop}"))
            .remedy("Run `gpu-node-agent prove` once the GPU is idle, and see its compute mode in `nvidia-smi -q`."),
        _ => Check::unknown(name, Reason::CudaFailed, message).remedy(AGAIN),
    }
}

fn doing(test: Test, peers: &[String]) -> String {
    let peer = |place: usize| peers.get(place).map_or("a GPU", String::as_str);
    match test {
        Test::Memory => "testing memory".into(),
        Test::Arithmetic => "testing arithmetic".into(),
        Test::Tensor => "testing tensor cores".into(),
        Test::HostCopy => "copying to and from the host".into(),
        Test::PeerCopy { from, to } => format!("copying from {} to {}", peer(from), peer(to)),
    }
}

fn answers(targets: &[Target], test: Test) -> Vec<Check> {
    let is_wrong = |target: &&Target| target.attempts.any_wrong(test).is_some();
    let is_right = |target: &&Target| target.attempts.is_right(test);
    let (wrong, right) = (
        || targets.iter().filter(is_wrong),
        || targets.iter().filter(is_right),
    );
    let mut checks = Vec::new();
    for target in wrong() {
        let failures = || target.attempts.failures(test);
        let detail = failures().next().map_or("", |(_, it)| &it.detail);
        let rounds = failures().map(|(score, _)| score.rounds).min();
        let witnesses =
            || right().filter(|it| it.attempts.last().score(test).map(|it| it.rounds) >= rounds);
        let has_right_gpu = witnesses().any(|right| wrong().all(|wrong| wrong.gpu != right.gpu));
        let is_partly_right =
            failures().all(|(_, it)| !it.is_total) || witnesses().next().is_some();
        let message = again(detail, failures().count() > 1);
        let check = if !target.attempts.is_wrong_twice() {
            once(name(test), detail)
        } else if has_right_gpu || gpus(wrong()) == 1 && is_partly_right {
            condemned(test, message)
        } else {
            inconclusive(name(test), message)
        };
        checks.push(check.on(&target.label));
    }
    for target in right() {
        let missed = target
            .attempts
            .last()
            .score(test)
            .map_or(0, |it| it.missed_sms);
        if missed > 0 {
            let message = format!("{} got no block to run", counted(missed as usize, "SM"));
            checks.push(Check::warn(name(test), Reason::ProofMissedSms, message).on(&target.label));
        }
    }
    if checks.is_empty() && right().next().is_some() {
        let what = match test {
            Test::Memory => "memory reads back as it was written",
            Test::Arithmetic => "every SM's arithmetic is right",
            Test::Tensor => "every SM's matrix products are right",
            _ => "copies to and from the host are whole",
        };
        checks.push(Check::pass(
            name(test),
            format!("{what}, on {}", counted(gpus(right()), "GPU")),
        ));
    }
    checks
}

/// Where a machine's peer copies are broken by design, as behind some IOMMUs, no one GPU is in all that fail.
fn copies(Peers { labels, attempts }: &Peers) -> Vec<Check> {
    let last = attempts.last();
    let pairs = || {
        attempts
            .first
            .scores
            .iter()
            .filter_map(|score| match score.test {
                Test::PeerCopy { from, to } => Some((score.test, [to, from])),
                _ => None,
            })
    };
    let mut checks = Vec::from_iter(
        last.stop
            .as_ref()
            .map(|stop| stopped(stop, last.stage, labels, last.is_testing())),
    );
    checks.extend(passing_error(attempts, labels));
    let repeated: Vec<_> = pairs()
        .filter(|(test, _)| attempts.is_wrong_twice() && attempts.any_wrong(*test).is_some())
        .collect();
    let about = |test| {
        let detail = attempts.any_wrong(test).map_or("", |it| &it.detail);
        format!("while {}, {detail}", doing(test, labels))
    };
    if let Some(&(test, ends)) = repeated.first() {
        let message = format!(
            "{}; {} of {} ways between GPUs fail",
            again(&about(test), attempts.failures(test).count() > 1),
            repeated.len(),
            pairs().count()
        );
        let is_in_all = |gpu: &usize| repeated.iter().all(|(_, ends)| ends.contains(gpu));
        let has_right = pairs().any(|(test, _)| attempts.is_right(test));
        checks.push(
            match ends
                .into_iter()
                .find(is_in_all)
                .and_then(|gpu| labels.get(gpu))
            {
                Some(label) if has_right => condemned(test, message).on(label),
                _ => inconclusive(PEERS, message),
            },
        );
    } else if let Some(score) = attempts
        .first
        .scores
        .iter()
        .chain(&last.scores)
        .find(|it| it.wrong.is_some())
    {
        checks.push(once(PEERS, &about(score.test)));
    }
    if checks.is_empty() {
        checks.push(match last.scores.len() {
            0 => Check::unsupported(PEERS, "these GPUs cannot reach each other directly"),
            count => Check::pass(
                PEERS,
                format!("copies are whole on all {count} ways between GPUs"),
            ),
        });
    }
    checks
}

fn again(detail: &str, is_same_test: bool) -> String {
    match is_same_test {
        true => format!("{detail}, and again in a fresh process"),
        false => format!("{detail}, and another answer was wrong in another process"),
    }
}

fn condemned(test: Test, message: String) -> Check {
    let reason = match test {
        Test::Memory => Reason::GpuMemoryCorrupt,
        Test::Arithmetic | Test::Tensor => Reason::GpuMiscalculates,
        Test::HostCopy | Test::PeerCopy { .. } => Reason::GpuCopyCorrupt,
    };
    Check::fail(name(test), Class::Replace, reason, message)
}

fn inconclusive(name: &str, message: String) -> Check {
    Check::unknown(name, Reason::ProofInconclusive, message).remedy(
        "Nothing here shows that the test itself works with this driver. Run `gpu-node-agent prove` on another node from the same image: if that one passes, replace this instance.",
    )
}

fn once(name: &str, detail: &str) -> Check {
    Check::warn(
        name,
        Reason::WrongAnswerOnce,
        format!("{detail}, but not a second time"),
    )
    .remedy("Try a burn-in: `gpu-node-agent prove --seconds 600`.")
}
