//! The errors that links correct. Every link has some, so only their growth is judged.

use std::collections::BTreeMap;

use tokio::time::Instant;

use super::{Judgement, each, found};
use crate::health::observe::Observation;
use crate::health::report::{Check, Class, Suspect};
use crate::host::devices::nvml::{Counter, Gpu};
use crate::settings::Reason;

const LINKS: &str = "nvlink-errors";
const PCIE: &str = "pcie-replays";
/// Transfers a second on one lane, in billions, by generation.
const PCIE_RATES: [f64; 6] = [2.5, 5.0, 8.0, 16.0, 32.0, 64.0];
/// For a GPU that does not say.
const FASTEST_PCIE: (u32, u32) = (6, 16);

/// How one counter has changed since the sample before.
#[derive(Clone, Copy, Debug)]
pub struct Growth {
    gpu: u32,
    counter: Counter,
    link: Option<u32>,
    by: u64,
    seconds: f64,
    /// It has had more than a minute's allowance, and is still growing faster than that.
    is_excessive: bool,
}

/// The counters as they last were, by the GPU's PCI address.
#[derive(Default)]
pub struct Trends(BTreeMap<(Option<String>, Counter, Option<u32>), Trend>);

#[derive(Clone, Copy)]
struct Trend {
    value: u64,
    at: Instant,
    /// Recent errors, which drain away at the allowed rate. A rate taken over a short
    /// interval would make much of a few, and a window would hold one burst against many checks.
    backlog: f64,
}

impl Trends {
    /// A counter that is new, or lower than it was, only starts afresh.
    pub fn read(&mut self, gpus: &[Gpu], at: Instant) -> Vec<Growth> {
        let (earlier, mut grown) = (std::mem::take(&mut self.0), Vec::new());
        for gpu in gpus.iter().filter(|gpu| gpu.slot.is_some()) {
            for count in &gpu.error_counts {
                let (counter, link, value) = (count.counter, count.link, count.value);
                let (key, mut backlog) = ((gpu.slot.clone(), counter, link), 0.0);
                if let Some(last) = earlier.get(&key).filter(|last| last.value <= value) {
                    let (by, seconds) = (value - last.value, (at - last.at).as_secs_f64());
                    let (allowed, minutes) = (allowed_per_minute(counter, gpu), seconds / 60.0);
                    backlog = (last.backlog.min(allowed) - allowed * minutes).max(0.0)
                        + by as f64 / minutes.max(1.0);
                    grown.push(Growth {
                        gpu: gpu.index,
                        counter,
                        link,
                        by,
                        seconds,
                        is_excessive: backlog > allowed,
                    });
                }
                self.0.insert(key, Trend { value, at, backlog });
            }
        }
        grown
    }
}

/// The limits for CRC errors and PCIe are DCGM's. It fails a GPU for a single replay or
/// recovery, which here only warns.
fn allowed_per_minute(counter: Counter, gpu: &Gpu) -> f64 {
    match counter {
        Counter::LinkRecoveries => 2.0,
        Counter::LinkReplays | Counter::LinkBadPackets | Counter::LinkSymbolErrors => 100.0,
        Counter::LinkCrcErrors => 6000.0,
        Counter::PcieReplays => {
            let known =
                |(generation, lanes): &(u32, u32)| (1..=6).contains(generation) && *lanes > 0;
            let (generation, lanes) = gpu.pcie.filter(known).unwrap_or(FASTEST_PCIE);
            // One bit in 10^12, which is 16 a minute for Gen4 x16.
            (0.06 * PCIE_RATES[generation as usize - 1] * f64::from(lanes)).ceil()
        }
    }
}

pub fn judge_links(seen: &Observation) -> Vec<Check> {
    judge(
        seen,
        LINKS,
        |counter| counter != Counter::PcieReplays,
        |growth, message| match growth.is_excessive {
            true => found(
                Check::fail(
                    LINKS,
                    Class::Transient,
                    Reason::NvLinkErrorsGrowing,
                    message,
                )
                .suspecting(Suspect::OneOfSeveral),
            ),
            false if growth.by == 0 || growth.counter == Counter::LinkCrcErrors => Some(Ok(())),
            false => found(Check::warn(LINKS, Reason::NvLinkErrorsGrowing, message)),
        },
    )
}

/// A replay loses no data, so it only slows the GPU down.
pub fn judge_pcie(seen: &Observation) -> Vec<Check> {
    judge(
        seen,
        PCIE,
        |counter| counter == Counter::PcieReplays,
        |growth, message| match growth.is_excessive {
            true => found(Check::warn(PCIE, Reason::PcieReplaysGrowing, message)),
            false => Some(Ok(())),
        },
    )
}

/// Applies a rule to each GPU's worst counter. Without an earlier sample there is no check.
fn judge(
    seen: &Observation,
    name: &str,
    covers: impl Fn(Counter) -> bool,
    rule: impl Fn(&Growth, String) -> Judgement,
) -> Vec<Check> {
    let covered = || seen.gpu_growth.iter().filter(|it| covers(it.counter));
    if covered().next().is_none() {
        return Vec::new();
    }
    each(
        seen.gpus(),
        name,
        "no more errors than a sound link has",
        |gpu| {
            let own = covered().filter(|it| it.gpu == gpu.index);
            let worst = own.min_by_key(|it| {
                (
                    !it.is_excessive,
                    it.by == 0,
                    it.counter == Counter::LinkCrcErrors,
                    it.counter,
                )
            })?;
            rule(worst, describe(worst, gpu))
        },
    )
}

fn describe(growth: &Growth, gpu: &Gpu) -> String {
    let what = match growth.counter {
        Counter::LinkRecoveries => "recoveries",
        Counter::LinkReplays | Counter::PcieReplays => "replays",
        Counter::LinkBadPackets => "bad packets",
        Counter::LinkCrcErrors => "CRC errors",
        Counter::LinkSymbolErrors => "symbol errors",
    };
    let place = match (growth.counter, growth.link) {
        (Counter::PcieReplays, _) => "its PCIe link".into(),
        (_, Some(link)) => format!("NVLink {link}"),
        (_, None) => "its NVLinks".into(),
    };
    format!(
        "{what} on {place} grew by {} in {:.0} s; the limit is {} a minute",
        growth.by,
        growth.seconds,
        allowed_per_minute(growth.counter, gpu)
    )
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;

    use super::*;
    use crate::host::devices::nvml::ErrorCount;

    /// For each reading, after so many seconds: `-` if it is not judged, `X` if it is excessive.
    fn course(counter: Counter, readings: &[(u64, u64)]) -> String {
        let (mut trends, mut now) = (Trends::default(), Instant::now());
        let next = |&(seconds, value): &(u64, u64)| {
            now += Duration::from_secs(seconds);
            let gpu = Gpu {
                slot: Some("0000:10:00".into()),
                error_counts: vec![ErrorCount {
                    counter,
                    link: Some(3),
                    value,
                }],
                pcie: Some((4, 8)),
                ..Gpu::default()
            };
            match trends.read(&[gpu], now).pop() {
                None => '-',
                Some(growth) if growth.is_excessive => 'X',
                Some(_) => '.',
            }
        };
        readings.iter().map(next).collect()
    }

    #[test]
    fn the_first_sample_and_a_reset_are_not_judged() {
        let readings = [
            (0, 9_000_000),
            (60, 9_000_000),
            (60, 500),
            (60, 510),
            (60, 900),
        ];
        assert_eq!(course(Counter::LinkReplays, &readings), "-.-.X");
    }

    #[test]
    fn a_short_interval_makes_nothing_of_a_few_errors_and_misses_no_stream() {
        let readings = [(0, 0), (1, 40), (1, 40), (1, 80), (1, 120), (1, 160)];
        assert_eq!(course(Counter::LinkReplays, &readings), "-...XX");
    }

    #[test]
    fn one_burst_counts_once() {
        let readings = [(0, 0), (60, 1_000_000), (10, 1_000_000), (10, 1_000_005)];
        assert_eq!(course(Counter::LinkReplays, &readings), "-X..");
    }

    #[test]
    fn pcie_allows_eight_replays_a_minute_on_eight_lanes_of_generation_four() {
        let readings = [(0, 0), (60, 8), (60, 17), (3600, 400)];
        assert_eq!(course(Counter::PcieReplays, &readings), "-.X.");
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn errors_within_the_allowed_rate_are_never_excessive(
            start: u32,
            steps in prop::collection::vec((0..4000u64, 0..100u64, prop::bool::weighted(0.1)), 1..60),
        ) {
            let mut value = u64::from(start);
            let next = |(seconds, per_minute, is_reset)| {
                value = if is_reset { 0 } else { value } + seconds * per_minute / 60;
                (seconds, value)
            };
            let readings: Vec<_> = steps.into_iter().map(next).collect();
            prop_assert!(!course(Counter::LinkReplays, &readings).contains('X'));
        }
    }
}
