//! The child process's side: the tests themselves.

mod answers;
mod compute;
mod copies;
mod memory;

use std::time::{Duration, Instant};

use super::trial::{Message, Score, Stage, Stop, Test};
use crate::host::devices::cuda::{Context, Driver, Kernels};
use crate::host::devices::probe::{self, send};

/// How long a round of a burn-in stays with each kind of arithmetic.
const STINT: Duration = Duration::from_secs(2);

pub fn serve(seconds: u64, uuids: &[String]) {
    probe::confine();
    // On a GB200 the kernel counts a GPU's memory as the host's. If that runs out, end this first.
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    send(&Message::Done(run(Duration::from_secs(seconds), uuids)));
}

fn run(length: Duration, uuids: &[String]) -> Result<(), Stop> {
    let driver = Driver::start()?;
    if uuids.len() > 1 && !driver.has_peers(uuids.len())? {
        return Ok(());
    }
    let start = |(ordinal, uuid): (usize, &String)| Context::start(driver, ordinal, uuid);
    let contexts: Result<Vec<_>, _> = uuids.iter().enumerate().map(start).collect();
    match &contexts?[..] {
        [context] => one_gpu(context, length),
        several => copies::between_peers(several),
    }
}

fn one_gpu(context: &Context, length: Duration) -> Result<(), Stop> {
    // NVML does not list processes everywhere, as on some virtual GPUs.
    let (free, total) = context.memory()?;
    if free < total / 2 {
        let (used, total) = ((total - free) >> 20, total >> 20);
        return Err(Stop::InUse(format!("{used} of its {total} MiB are in use")));
    }
    send(&Message::Stage(Stage::Loading));
    let kernels = Kernels::load(context)?;
    let end = Instant::now() + length;
    for seed in 0.. {
        let stint = STINT.min(end.saturating_duration_since(Instant::now()) / 2);
        let right = [
            report(Test::Memory, || memory::test(&kernels, seed))?,
            report(Test::Arithmetic, || {
                compute::arithmetic(&kernels, seed, stint)
            })?,
            report(Test::Tensor, || compute::tensor(&kernels, seed, stint))?,
            report(Test::HostCopy, || copies::with_host(context, seed))?,
        ];
        if right.contains(&false) || Instant::now() >= end {
            break;
        }
    }
    Ok(())
}

/// Runs a test, tells the parent, and says whether its answers were right.
fn report(test: Test, run: impl FnOnce() -> Result<Score, Stop>) -> Result<bool, Stop> {
    send(&Message::Stage(Stage::Testing(test)));
    let score = run()?;
    let is_right = score.wrong.is_none();
    send(&Message::Score(score));
    Ok(is_right)
}

/// Zero where the driver's clock is too coarse to tell.
fn rate(amount: f64, seconds: f64) -> f64 {
    Some(amount / seconds)
        .filter(|rate| rate.is_finite())
        .unwrap_or(0.0)
}
