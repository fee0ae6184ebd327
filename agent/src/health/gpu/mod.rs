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
/// A GPU is suspected among several only if one of them is without a finding.
fn each(gpus: &[Gpu], name: &str, passed: &str, rule: impl Fn(&Gpu) -> Judgement) -> Vec<Check> {
    let outcomes: Vec<_> = gpus
        .iter()
        .filter_map(|gpu| Some((gpu, rule(gpu)?)))
        .collect();
    if outcomes.is_empty() {
        return vec![Check::unsupported(name, "not reported by these GPUs")];
    }
    let is_shared = outcomes
        .iter()
        .all(|(_, outcome)| outcome.as_ref().is_err_and(|check| check.is_finding()));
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
