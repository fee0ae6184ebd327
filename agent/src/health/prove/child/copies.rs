//! Copies to and from the host, and between GPUs.

use super::answers::pattern;
use super::{rate, report};
use crate::health::prove::trial::{Score, Stop, Test, Wrong};
use crate::host::devices::cuda::{self, Context};

/// Long enough to time, even over NVLink.
const COPY_BYTES: usize = 32 << 20;

/// What to copy: no more than a small GPU has room for.
fn words(contexts: &[Context], seed: u64) -> Result<Vec<u64>, cuda::Error> {
    let mut bytes = COPY_BYTES;
    for context in contexts {
        bytes = bytes.min(context.memory()?.0 / 4);
    }
    Ok((0..=(bytes as u64 / 8).saturating_sub(1))
        .map(|word| pattern(word, seed))
        .collect())
}

pub fn with_host(context: &Context, seed: u32) -> Result<Score, Stop> {
    let sent = words(std::slice::from_ref(context), seed.into())?;
    let (on_gpu, mut on_host) = (
        context.allocate(sent.len() * 8)?,
        context.allocate_pinned(sent.len())?,
    );
    let on_host = on_host.words();
    on_gpu.clear()?;
    on_host.copy_from_slice(&sent);
    let there = context.time(|| on_gpu.write(on_host))?;
    on_host.fill(0);
    let back = context.time(|| on_gpu.read_into(on_host))?;
    Ok(score(Test::HostCopy, &sent, on_host, &[there, back]))
}

/// From each GPU to each that it can reach.
pub fn between_peers(contexts: &[Context]) -> Result<(), Stop> {
    let mut pairs = Vec::new();
    for (from, context) in contexts.iter().enumerate() {
        for (to, peer) in contexts.iter().enumerate() {
            if from != to && context.reach(peer)? {
                pairs.push((from, to));
            }
        }
    }
    let sent = words(contexts, 0)?;
    let mut came = vec![0; sent.len()];
    let allocate = || {
        contexts
            .iter()
            .map(|context| context.allocate(sent.len() * 8))
    };
    let sources: Vec<_> = allocate().collect::<Result<_, _>>()?;
    let ends: Vec<_> = allocate().collect::<Result<_, _>>()?;
    sources.iter().try_for_each(|source| source.write(&sent))?;
    for (from, to) in pairs {
        let test = Test::PeerCopy { from, to };
        report(test, || {
            ends[to].clear()?;
            contexts[to].synchronize()?;
            let seconds = contexts[from].time(|| sources[from].copy_to(&ends[to]))?;
            contexts[to].synchronize()?;
            came.fill(0);
            ends[to].read_into(&mut came)?;
            Ok(score(test, &sent, &came, &[seconds]))
        })?;
    }
    Ok(())
}

fn score(test: Test, sent: &[u64], came: &[u64], times: &[f64]) -> Score {
    let wrong = (sent != came).then(|| {
        let count = sent
            .iter()
            .zip(came)
            .filter(|(sent, came)| sent != came)
            .count();
        Wrong {
            is_total: count == sent.len(),
            detail: format!("{count} of {} words changed in a copy", sent.len()),
        }
    });
    let bytes = size_of_val(sent);
    Score {
        test,
        wrong,
        covered: bytes as u64,
        rounds: 1,
        missed_sms: 0,
        rates: times
            .iter()
            .map(|&seconds| rate(bytes as f64, seconds))
            .collect(),
    }
}
