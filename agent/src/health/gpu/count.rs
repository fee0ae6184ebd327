//! Do the instance type, the PCI bus and NVML agree on the number of GPUs?

use crate::health::observe::Observation;
use crate::health::report::{Check, Class, counted};
use crate::settings::Reason;

const NAME: &str = "gpu-count";
/// The reason that EKS node repair knows.
const MISMATCH: Reason = Reason::NvidiaDeviceCountMismatch;

/// With a driver at fault, what NVML lacks says nothing about the hardware.
pub fn judge(seen: &Observation, driver_at_fault: bool) -> Check {
    // A type with a fraction of a GPU counts none, yet shows one.
    let by_type = seen
        .expected
        .gpus
        .filter(|&count| count > 0)
        .map(|count| count as usize);
    let on_bus = seen.host.pci.as_ref().map(|_| seen.pci_gpus().count());
    let in_nvml = seen.nvml.as_ref().ok().map(|sample| sample.gpus.len());

    let instance_type = seen
        .expected
        .instance_type
        .as_deref()
        .unwrap_or("the instance type");
    let counts = [
        by_type.map(|count| format!("{instance_type} has {}", counted(count, "GPU"))),
        on_bus.map(|count| format!("the PCI bus shows {count}")),
        in_nvml.map(|count| format!("NVML lists {count}")),
    ];
    let counts = counts.into_iter().flatten().collect::<Vec<_>>().join(", ");
    let fewer = |count: Option<usize>, than: Option<usize>| {
        count.zip(than).is_some_and(|(count, than)| count < than)
    };

    if fewer(on_bus, by_type) || (fewer(on_bus, in_nvml) && on_bus != Some(0)) {
        Check::fail(
            NAME,
            Class::Replace,
            MISMATCH,
            format!("a GPU is missing: {counts}"),
        )
    } else if !driver_at_fault && fewer(in_nvml, on_bus.or(by_type)) {
        let message = format!(
            "the driver did not start every GPU: {counts}{}",
            unlisted(seen)
        );
        Check::fail(NAME, Class::Reboot, MISMATCH, message)
    } else if fewer(by_type, on_bus) || fewer(on_bus.or(by_type), in_nvml) {
        Check::warn(
            NAME,
            Reason::UnexpectedGpuCount,
            format!("there are more GPUs than expected: {counts}"),
        )
    } else if counts.is_empty() {
        Check::unsupported(
            NAME,
            "neither the instance type, the PCI bus nor NVML gives a count",
        )
    } else {
        Check::pass(NAME, counts)
    }
}

fn unlisted(seen: &Observation) -> String {
    let Some(listed) = seen
        .gpus()
        .iter()
        .map(|gpu| gpu.slot.as_deref())
        .collect::<Option<Vec<_>>>()
    else {
        return String::new();
    };
    let absent = seen
        .pci_gpus()
        .filter(|device| !listed.iter().any(|slot| device.address.starts_with(slot)));
    absent
        .map(|device| format!(", without {}", device.address))
        .collect()
}
