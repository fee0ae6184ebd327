//! Which GPUs a process sees.

use crate::Gpu;
use crate::code::{Answer, INVALID_DEVICE, NO_DEVICE, require};

/// The GPUs that `CUDA_VISIBLE_DEVICES` leaves, in its order.
pub fn select(gpus: &[Gpu], variable: Option<&str>) -> Answer<Vec<Gpu>> {
    let mut chosen: Vec<usize> = match variable {
        None => (0..gpus.len()).collect(),
        // The first entry that names nothing ends the list.
        Some(list) => list
            .split(',')
            .map_while(|entry| find(gpus, entry))
            .collect(),
    };
    let repeats = (1..chosen.len()).any(|end| chosen[..end].contains(&chosen[end]));
    require(!repeats, INVALID_DEVICE)?;
    require(!chosen.is_empty(), NO_DEVICE)?;
    // A process that sees a MIG instance sees nothing else.
    if let Some(&instance) = chosen
        .iter()
        .find(|&&index| gpus[index].uuid.starts_with("MIG-"))
    {
        chosen = vec![instance];
    }
    Ok(chosen
        .into_iter()
        .map(|index| gpus[index].clone())
        .collect())
}

/// An entry is an index, a UUID, or as much of a UUID as tells it from the others.
fn find(gpus: &[Gpu], entry: &str) -> Option<usize> {
    if !entry.starts_with("GPU-") && !entry.starts_with("MIG-") {
        return entry.parse().ok().filter(|&index| index < gpus.len());
    }
    gpus.iter().position(|gpu| gpu.uuid == entry).or_else(|| {
        let mut matches = (0..gpus.len()).filter(|&index| gpus[index].uuid.starts_with(entry));
        matches.next().filter(|_| matches.next().is_none())
    })
}
