//! Faults that do not go away, and faults that keep coming back.
//!
//! Time counts only as the sum of the gaps between checks that ran on schedule. So a step of
//! the clock, a pause and a time without the daemon bring no verdict nearer.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::health::{Check, Class, DRIVER, Status, Suspect};
use crate::settings::Reason;

/// A fault flaps once it has come this often, each time within [`FORGIVEN_AFTER`] of the last.
const FLAPS: u32 = 3;
const FORGIVEN_AFTER: Duration = Duration::from_secs(3600);
const RECORD_LIMIT: usize = 256;
/// The checks that must pass for a GPU to count as working.
const BASICS: [&str; 4] = ["devices", DRIVER, "gpu-count", "gpu-reachable"];
/// The first GPU, as the checks name it.
const LONE_GPU: &str = "GPU 0";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lasting {
    /// Whether the GPUs have all answered in this boot, and under which driver, if that is known.
    has_worked: bool,
    worked_with: Option<String>,
    records: Vec<Record>,
}

/// One device's trouble, whatever reason it has from one check to the next. Hardware faults have
/// a record apart from lesser ones, which must not add up to their weight.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Record {
    device: String,
    /// As it was last found.
    check: Check,
    times: u32,
    lasted: Duration,
    /// For how long it has not been found. `None` while it is there.
    gone: Option<Duration>,
}

/// One round of checks.
#[derive(Clone, Copy)]
pub struct Round<'a> {
    pub checks: &'a [Check],
    /// Since the round before, or zero if that is not to be trusted.
    pub elapsed: Duration,
    pub driver_version: Option<&'a str>,
    /// Whether the kernel log says that the driver could not start a GPU.
    pub start_has_failed: bool,
}

impl Lasting {
    /// Takes in the findings of a look at a machine that has GPUs.
    pub fn note_if_working(&mut self, checks: &[Check], driver_version: Option<&str>) {
        let is_basic = |check: &Check| BASICS.contains(&check.name.as_str());
        let is_trouble = |check: &Check| check.is_finding() || check.status == Status::Warn;
        if !checks.iter().any(|it| is_basic(it) && is_trouble(it)) {
            self.has_worked = true;
            self.worked_with = driver_version.map(Into::into).or(self.worked_with.take());
        }
    }

    /// `tolerated` are the keys of the faults with which the node was told to join.
    pub fn checked(&mut self, round: Round, tolerated: &[String], limit: Option<Duration>) {
        let counts =
            |check: &&Check| self.counts(check, &round) && !tolerated.contains(&check.key());
        let found: Vec<_> = round.checks.iter().filter(counts).collect();
        let is_blind = round
            .checks
            .iter()
            .any(|it| it.is_finding() && BASICS[..2].contains(&it.name.as_str()));
        for record in &mut self.records {
            match found.iter().find(|check| record.is_about(check)) {
                Some(check) => record.found(check, round.elapsed, limit),
                None if is_blind || record.is_beyond_disproof(round.checks, limit) => {}
                None => record.not_found(round.elapsed, limit),
            }
        }
        self.records
            .retain(|record| record.gone < Some(FORGIVEN_AFTER));
        for check in found {
            if self.records.len() < RECORD_LIMIT
                && !self.records.iter().any(|it| it.is_about(check))
            {
                self.records.push(Record {
                    device: device(check).into(),
                    check: check.clone().suspecting(None),
                    times: 1,
                    lasted: Duration::ZERO,
                    gone: None,
                });
            }
        }
    }

    fn counts(&self, check: &Check, round: &Round) -> bool {
        let versions = self.worked_with.as_deref().zip(round.driver_version);
        match check.suspect {
            _ if check.is_urgent() => true,
            _ if !check.is_finding() => false,
            None => false,
            Some(Suspect::OneOfSeveral) => true,
            // NVML also fails for reasons of its own.
            Some(Suspect::LoneGpu)
                if check.reason == Reason::NvmlFailed && !round.start_has_failed =>
            {
                false
            }
            Some(Suspect::LoneGpu) => {
                self.has_worked && versions.is_none_or(|(old, new)| old == new)
            }
        }
    }

    pub fn forget(&mut self, is_forgotten: impl Fn(&Check) -> bool) {
        self.records.retain(|record| !is_forgotten(&record.check));
    }

    /// The hardware verdicts that time has brought.
    pub fn verdicts(&self, limit: Option<Duration>) -> Vec<Check> {
        let Some(limit) = limit else {
            return Vec::new();
        };
        let verdict = |record: &Record| {
            let Check {
                name,
                reason,
                message,
                class,
                device,
                ..
            } = &record.check;
            let seconds = limit.as_secs();
            let message = match record.flaps() {
                true => format!(
                    "{message}. It keeps coming back, and has kept the node out for {seconds} s"
                ),
                false => {
                    format!("{message}. It has lasted {seconds} s, so the hardware is at fault")
                }
            };
            let class = class.map_or(Class::Reboot, |class| class.max(Class::Reboot));
            Check {
                device: device.clone(),
                ..Check::fail(name, class, *reason, message)
            }
        };
        self.records
            .iter()
            .filter(|record| record.lasted >= limit)
            .map(verdict)
            .collect()
    }

    /// The faults that keep the node out of service, whether or not the last check found them.
    pub fn flapping(&self) -> Vec<Check> {
        let held = |record: &Record| {
            let until = match record.check.is_urgent() {
                true => "a reboot",
                false => "an hour has passed without it",
            };
            Check {
                message: format!("{}. It keeps coming back", record.check.message),
                ..record.check.clone()
            }
            .remedy(format!(
                "The node stays out until {until}, or `gpu-node-agent health clear`."
            ))
        };
        self.records
            .iter()
            .filter(|record| record.flaps())
            .map(held)
            .collect()
    }
}

impl Record {
    fn is_about(&self, check: &Check) -> bool {
        self.device == device(check) && self.check.is_urgent() == check.is_urgent()
    }

    fn flaps(&self) -> bool {
        self.times >= FLAPS
    }

    /// Growth takes two samples to see, and a link that the drain has left idle has no errors.
    fn is_beyond_disproof(&self, checks: &[Check], limit: Option<Duration>) -> bool {
        self.check.reason == Reason::NvLinkErrorsGrowing
            && (limit.is_some_and(|limit| self.lasted >= limit)
                || checks.iter().all(|check| check.name != self.check.name))
    }

    fn found(&mut self, check: &Check, elapsed: Duration, limit: Option<Duration>) {
        let is_held = self.check.is_urgent() && self.flaps();
        match self.gone.take() {
            Some(_) if !is_held => self.times = (self.times + 1).min(FLAPS),
            // A hardware fault that stays is condemned by its second sighting.
            None if self.check.is_urgent() && !is_held => {}
            _ => self.age(elapsed, limit),
        }
        self.check = check.clone().suspecting(None);
    }

    fn not_found(&mut self, elapsed: Duration, limit: Option<Duration>) {
        if self.check.is_urgent() && self.flaps() {
            return self.age(elapsed, limit);
        }
        self.gone = Some(
            self.gone
                .map_or(Duration::ZERO, |gone| gone.saturating_add(elapsed)),
        );
        if !self.flaps() {
            self.lasted = Duration::ZERO;
        }
    }

    /// It stops at the limit, so that the stored state does too.
    fn age(&mut self, elapsed: Duration, limit: Option<Duration>) {
        let aged = self.lasted.saturating_add(elapsed);
        self.lasted = aged.min(limit.unwrap_or_default()).max(self.lasted);
    }
}

/// Without the PCI address, which a GPU that does not answer does not give.
fn device(check: &Check) -> &str {
    match (&check.device, check.suspect) {
        (Some(device), _) => device.split_once(" (").map_or(device, |(name, _)| name),
        (None, Some(Suspect::LoneGpu)) => LONE_GPU,
        (None, _) => &check.name,
    }
}

#[cfg(test)]
mod tests;
