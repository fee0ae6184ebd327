//! The rules for NVLinks: each GPU is held against its model, and against the other GPUs.

use super::models::Wiring;
use super::{Judgement, each, found, growth};
use crate::health::observe::Observation;
use crate::health::report::{Check, Class};
use crate::host::devices::nvml::Gpu;
use crate::settings::Reason;

const NAME: &str = "nvlink";

/// The GPUs whose links should be up, and what is known of them all.
struct Board<'a> {
    gpus: Vec<&'a Gpu>,
    wiring: Option<Wiring>,
    has_switches: bool,
    /// The most links that any of them has up.
    most_up: usize,
    expected: usize,
}

pub fn judge(seen: &Observation, fabric_is_ready: bool) -> Vec<Check> {
    let model = seen.model();
    let wiring = model.map(|model| model.wiring);
    let skipped = match wiring {
        Some(Wiring::None) => Some("not reported by these GPUs"),
        _ if seen.gpu_count() == 1 => Some("not judged with one GPU"),
        Some(Wiring::Direct { gpus }) if seen.gpu_count() < gpus => {
            Some("not judged on part of a board")
        }
        _ if !fabric_is_ready => Some("not judged while the fabric is not ready"),
        _ => None,
    };
    if let Some(why) = skipped {
        return vec![Check::unsupported(NAME, why)];
    }
    let gpus: Vec<_> = seen.gpus().iter().filter(|gpu| is_judged(gpu)).collect();
    let most_up = gpus.iter().map(|gpu| up(gpu)).max().unwrap_or(0);
    let board = Board {
        expected: model.map_or(most_up, |model| model.links),
        has_switches: seen.has_switches(),
        gpus,
        wiring,
        most_up,
    };
    let states = each(seen.gpus(), NAME, "every link is up", |gpu| {
        board.judge(gpu)
    });
    [states, growth::judge_links(seen)].concat()
}

/// MIG turns NVLink off. Where a call has failed, a link that is not listed may well be up.
fn is_judged(gpu: &Gpu) -> bool {
    gpu.mig != Some(true) && (gpu.errors.is_empty() || !down(gpu).is_empty())
}

fn down(gpu: &Gpu) -> Vec<String> {
    let down = gpu.links.iter().filter(|(_, up)| !up);
    down.map(|(link, _)| link.to_string()).collect()
}

fn up(gpu: &Gpu) -> usize {
    gpu.links.iter().filter(|(_, up)| *up).count()
}

impl Board<'_> {
    fn judge(&self, gpu: &Gpu) -> Judgement {
        if !is_judged(gpu) {
            return None;
        }
        if self.most_up == 0 {
            return self.none_up(gpu);
        }
        let (down_here, up, expected) = (down(gpu), up(gpu), self.expected);
        let fail =
            |class, message| found(Check::fail(NAME, class, Reason::NvidiaNVLinkError, message));
        if !down_here.is_empty() {
            let links = format!(
                "NVLinks down: {} of {} (number {})",
                down_here.len(),
                gpu.links.len(),
                down_here.join(", ")
            );
            // On a board that is a switch of this machine's. In a rack, every node would say the same.
            let is_elsewhere = !matches!(self.wiring, Some(Wiring::Board { .. }))
                && self.gpus.iter().all(|other| down(other) == down_here);
            return match is_elsewhere {
                true => fail(
                    Class::Transient,
                    format!("{links}, as on every other GPU; expected all to be up"),
                ),
                false => fail(Class::Reboot, format!("{links}; expected all to be up")),
            };
        }
        if up < expected.min(self.most_up) {
            return fail(
                Class::Reboot,
                format!("it reports {up} NVLinks, fewer than other GPUs; expected {expected}"),
            );
        }
        if up < expected {
            let message =
                format!("it reports {up} NVLinks, and no GPU has more; expected {expected}");
            return found(Check::warn(NAME, Reason::UnexpectedLinkCount, message));
        }
        Some(Ok(()))
    }

    fn none_up(&self, gpu: &Gpu) -> Judgement {
        // The links of an unknown model may lead nowhere.
        if self.wiring.is_none() && !self.has_switches {
            return None;
        }
        if gpu.links.is_empty() && gpu.link_count.is_none() {
            let message = "NVML says nothing of its NVLinks; expected it to list them";
            return found(Check::warn(NAME, Reason::UnexpectedLinkCount, message));
        }
        let message = "none of its NVLinks is up, as on every other GPU; expected all to be";
        found(
            Check::fail(NAME, Class::Image, Reason::NvLinksDisabled, message).remedy(
                "Check the fabric, and that the driver is not loaded with NVreg_NvLinkDisable=1.",
            ),
        )
    }
}
