//! Judges the driver and the GPUs. Nothing here touches the machine.

mod count;
mod device;
mod driver;
mod fabric;
pub mod growth;
mod links;
pub mod models;

use super::observe::Observation;
use super::report::{Check, Suspect};
use crate::host::devices::nvml::Gpu;

pub use driver::NAME as DRIVER;
pub use models::product_name;

pub fn judge(seen: &Observation) -> Vec<Check> {
    if !seen.has_gpus() {
        return vec![Check::pass("gpu-count", "this instance has no NVIDIA GPU")];
    }
    let driver = driver::judge(seen);
    let count = count::judge(seen, driver.is_finding());
    let mut checks = vec![driver, count];
    if !seen.gpus().is_empty() {
        checks.extend(device::judge(seen.gpus()));
        let fabric = fabric::judge(seen);
        let links = links::judge(seen, fabric::is_ready(&fabric));
        checks.extend([fabric, links, growth::judge_pcie(seen)].concat());
    }
    checks
}

/// Applies one rule to every GPU. A rule answers `None` where it does not
/// apply and `Some(Ok(()))` for a pass; GPUs that pass share one line.
/// GPUs are suspected among several only if they are few: one, or of many the two ends of a link.
fn each(gpus: &[Gpu], name: &str, passed: &str, rule: impl Fn(&Gpu) -> Judgement) -> Vec<Check> {
    let outcomes: Vec<_> = gpus
        .iter()
        .filter_map(|gpu| Some((gpu, rule(gpu)?)))
        .collect();
    if outcomes.is_empty() {
        return vec![Check::unsupported(name, "not reported by these GPUs")];
    }
    let troubled = outcomes
        .iter()
        .filter(|(_, outcome)| outcome.as_ref().is_err_and(|check| check.is_finding()));
    let is_shared = !matches!((troubled.count(), outcomes.len()), (1, 2..) | (2, 5..));
    let findings: Vec<_> = outcomes
        .into_iter()
        .filter_map(|(gpu, outcome)| {
            let mut check = outcome.err()?.on(label(gpu));
            check
                .suspect
                .take_if(|it| is_shared && *it == Suspect::OneOfSeveral);
            Some(check)
        })
        .collect();
    if findings.is_empty() {
        vec![Check::pass(name, passed)]
    } else {
        findings
    }
}

type Judgement = Option<Result<(), Box<Check>>>;

fn found(check: Check) -> Judgement {
    Some(Err(Box::new(check)))
}

pub fn label(gpu: &Gpu) -> String {
    match &gpu.slot {
        Some(slot) => format!("GPU {} ({slot})", gpu.index),
        None => format!("GPU {}", gpu.index),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::Reason;

    #[test]
    fn trouble_that_many_gpus_share_is_no_one_gpus() {
        for (troubled, all, is_suspect) in [
            (1, 1, false),
            (1, 2, true),
            (1, 8, true),
            (2, 4, false),
            (2, 8, true),
            (3, 4, false),
            (7, 8, false),
        ] {
            let gpus = Vec::from_iter((0..all).map(|index| Gpu {
                index,
                ..Gpu::default()
            }));
            let checks = each(&gpus, "nvml", "fine", |gpu| match gpu.index < troubled {
                true => found(
                    Check::unknown("nvml", Reason::NvmlCallFailed, "seen")
                        .suspecting(Suspect::OneOfSeveral),
                ),
                false => Some(Ok(())),
            });
            assert_eq!(
                checks[0].suspect.is_some(),
                is_suspect,
                "{troubled} of {all}"
            );
        }
    }
}
