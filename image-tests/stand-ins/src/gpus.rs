//! Keeps the stand-ins for NVML and for CUDA in agreement.

use cuda_stand_in::{Gpu, Machine};

/// The same GPUs, all healthy. Those with NVLinks are peers, and MIG shows only its instances.
pub fn as_cuda_sees(machine: &nvml_stand_in::Machine) -> Machine {
    let devices = |gpu: &nvml_stand_in::Gpu| match gpu.mig {
        Some(true) => (0..gpu.mig_instances.len())
            .map(|index| Gpu::new(&gpu.mig_uuid(index)))
            .collect(),
        _ => vec![Gpu {
            peers: !gpu.links.is_empty(),
            ..Gpu::new(&gpu.uuid())
        }],
    };
    // CUDA's order need not be NVML's.
    let gpus = machine
        .gpus
        .iter()
        .rev()
        .filter(|gpu| !gpu.hidden)
        .flat_map(devices);
    Machine {
        gpus: gpus.collect(),
        seed: 0,
    }
}
