//! Arithmetic and tensor cores. Every block has the same sum to do, and notes the SM that did it.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::answers::{self, LANES, MATRIX, MOST_ROUNDS, Matrices};
use super::rate;
use crate::health::prove::trial::{Score, Stop, Test, Wrong};
use crate::host::devices::cuda::{
    self, ARITHMETIC_THREADS, Buffer, Context, Kernels, TENSOR_THREADS,
};

/// Enough to keep an SM full.
const BLOCKS_FOR_EACH_SM: usize = 8;
const FIRST_ROUNDS: u32 = 4;
/// The rounds grow until a launch takes this many seconds, and can be timed.
const LONG_ENOUGH: f64 = 0.004;
/// Nothing promises that a launch gives each SM a block.
const LAUNCHES_FOR_MISSED_SMS: u32 = 4;

/// A kind of sum, for a number of rounds.
trait Sum: Sized {
    const TEST: Test;
    const NAME: &str;
    /// The bytes of one block's answers, and its operations in one round.
    const BLOCK_BYTES: usize;
    const BLOCK_OPERATIONS: u32;

    fn new(seed: u32, rounds: u32) -> Self;
    /// Returns the seconds that it took.
    fn launch(&self, kernels: &Kernels, answers: &Buffer, sms: &Buffer)
    -> Result<f64, cuda::Error>;
    /// Whether each block's answers are right.
    fn mark(&self, answers: &Buffer) -> Result<Vec<bool>, cuda::Error>;
}

pub fn arithmetic(kernels: &Kernels, seed: u32, length: Duration) -> Result<Score, Stop> {
    Ok(test::<Arithmetic>(kernels, seed, length)?)
}

pub fn tensor(kernels: &Kernels, seed: u32, length: Duration) -> Result<Score, Stop> {
    Ok(test::<Tensor>(kernels, seed, length)?)
}

fn test<S: Sum>(kernels: &Kernels, seed: u32, length: Duration) -> Result<Score, cuda::Error> {
    let (context, end): (&Context, _) = (kernels.context, Instant::now() + length);
    let blocks = context.sms as usize * BLOCKS_FOR_EACH_SM;
    let (answers, places) = (
        context.allocate(blocks * S::BLOCK_BYTES)?,
        context.allocate(blocks * 4)?,
    );
    let (mut rounds, mut sum) = (FIRST_ROUNDS, S::new(seed, FIRST_ROUNDS));
    let (mut seen, mut further_launches) = (BTreeSet::new(), 0);
    loop {
        answers.clear()?;
        let seconds = sum.launch(kernels, &answers, &places)?;
        let sms = places.read::<u32>()?;
        seen.extend(sms.iter().copied());
        let score = Score {
            test: S::TEST,
            wrong: wrong(S::NAME, &sum.mark(&answers)?, &sms),
            covered: seen.len() as u64,
            rounds,
            missed_sms: context.sms.saturating_sub(seen.len() as u32),
            rates: vec![rate(
                blocks as f64 * f64::from(rounds) * f64::from(S::BLOCK_OPERATIONS),
                seconds,
            )],
        };
        if score.wrong.is_some() {
            return Ok(score);
        } else if seconds < LONG_ENOUGH && rounds < MOST_ROUNDS {
            rounds *= 4;
            sum = S::new(seed, rounds);
        } else if score.missed_sms > 0 && further_launches < LAUNCHES_FOR_MISSED_SMS {
            further_launches += 1;
        } else if Instant::now() >= end {
            return Ok(score);
        }
    }
}

fn wrong(name: &str, right: &[bool], sms: &[u32]) -> Option<Wrong> {
    let at_fault = || sms.iter().zip(right).filter(|(_, right)| !**right);
    let (count, sms) = (
        at_fault().count(),
        BTreeSet::from_iter(at_fault().map(|(sm, _)| sm)),
    );
    let place = match Vec::from_iter(sms.iter().map(ToString::to_string))[..] {
        [] => return None,
        _ if count == right.len() => String::new(),
        ref few @ ([_] | [_, _] | [_, _, _]) => format!(", on SM {}", few.join(" and ")),
        ref many => format!(", on {} SMs", many.len()),
    };
    Some(Wrong {
        is_total: count == right.len(),
        detail: format!(
            "{count} of {} blocks of {name} came out wrong{place}",
            right.len()
        ),
    })
}

struct Arithmetic {
    seed: u32,
    rounds: u32,
    lanes: [u32; LANES],
}

impl Sum for Arithmetic {
    const TEST: Test = Test::Arithmetic;
    const NAME: &str = "arithmetic";
    const BLOCK_BYTES: usize = ARITHMETIC_THREADS as usize * 4;
    const BLOCK_OPERATIONS: u32 = ARITHMETIC_THREADS * answers::ARITHMETIC_OPERATIONS;

    fn new(seed: u32, rounds: u32) -> Self {
        Self {
            seed,
            rounds,
            lanes: std::array::from_fn(|lane| answers::arithmetic(lane, seed, rounds)),
        }
    }

    fn launch(
        &self,
        kernels: &Kernels,
        answers: &Buffer,
        sms: &Buffer,
    ) -> Result<f64, cuda::Error> {
        kernels
            .context
            .time(|| kernels.arithmetic(answers, sms, self.seed, self.rounds))
    }

    fn mark(&self, answers: &Buffer) -> Result<Vec<bool>, cuda::Error> {
        let is_right = |(block, answers): (usize, &[u32])| {
            let lanes = self.lanes.map(|answer| answer.wrapping_add(block as u32));
            answers.chunks(LANES).all(|warp| warp == lanes)
        };
        let answers = answers.read::<u32>()?;
        Ok(answers
            .chunks(Self::BLOCK_BYTES / 4)
            .enumerate()
            .map(is_right)
            .collect())
    }
}

struct Tensor {
    rounds: u32,
    halves: Vec<u16>,
    product: Vec<f32>,
}

impl Sum for Tensor {
    const TEST: Test = Test::Tensor;
    const NAME: &str = "matrix products";
    const BLOCK_BYTES: usize = TENSOR_THREADS as usize / LANES * MATRIX * 4;
    const BLOCK_OPERATIONS: u32 = TENSOR_THREADS / LANES as u32 * answers::TENSOR_OPERATIONS;

    fn new(seed: u32, rounds: u32) -> Self {
        let matrices = Matrices::new(seed, rounds);
        Self {
            rounds,
            halves: matrices.halves(),
            product: matrices.product(rounds),
        }
    }

    fn launch(
        &self,
        kernels: &Kernels,
        answers: &Buffer,
        sms: &Buffer,
    ) -> Result<f64, cuda::Error> {
        let matrices = kernels.context.allocate(size_of_val(&self.halves[..]))?;
        matrices.write(&self.halves)?;
        kernels
            .context
            .time(|| kernels.tensor(answers, sms, &matrices, self.rounds))
    }

    /// As numbers, so that the sign of a zero does not count.
    fn mark(&self, answers: &Buffer) -> Result<Vec<bool>, cuda::Error> {
        let is_right = |block: &[f32]| block.chunks(MATRIX).all(|warp| warp == self.product);
        let answers = answers.read::<f32>()?;
        Ok(answers
            .chunks(Self::BLOCK_BYTES / 4)
            .map(is_right)
            .collect())
    }
}
