//! Judges the EFA devices. Port state is left out: the driver always says "active".

use crate::health::observe::{Counters, Observation};
use crate::health::report::{Check, Class, counted};
use crate::host::devices::efa::{Device, FI_INFO, Libfabric};
use crate::settings::Reason;
use crate::settings::health::Efa;

const DEVICES: &str = "efa-devices";
const MEMLOCK: &str = "efa-memlock";
const HUGE_PAGES: &str = "efa-hugepages";
const GPU_DIRECT: &str = "efa-gpudirect";
const LIBFABRIC: &str = "efa-libfabric";
const COUNTERS: &str = "efa-counters";
/// Drops come in ones and twos on any busy network.
const DROP_BURST: u64 = 100;

pub fn judge(seen: &Observation, settings: &Efa) -> Vec<Check> {
    let devices = &seen.host.efas;
    let mut checks: Vec<_> = count(seen, settings)
        .into_iter()
        .chain(devices.iter().filter_map(unusable))
        .collect();
    if checks.is_empty() {
        checks.push(match devices.len() {
            0 => Check::pass(DEVICES, "no EFA device is attached"),
            count => Check::pass(
                DEVICES,
                format!(
                    "{}, each with its driver and verbs device",
                    counted(count, "device")
                ),
            ),
        });
    }
    if devices.iter().any(|device| device.has_verbs) {
        checks.extend([
            memlock(seen.host.memlock_limit),
            huge_pages(seen.host.huge_pages),
        ]);
        checks.extend(seen.has_gpus().then(|| gpu_direct(devices)));
        checks.push(libfabric(&seen.libfabric));
        checks.extend(seen.counter_growth.iter().flat_map(counters));
    }
    checks
}

fn count(seen: &Observation, settings: &Efa) -> Option<Check> {
    let (found, expected) = (seen.host.efas.len(), settings.expected_devices?);
    if found >= expected as usize {
        return None;
    }
    let message = format!(
        "the PCI bus shows {}; expected {expected}",
        counted(found, "EFA device")
    );
    Some(
        match seen.expected.max_efa.filter(|&most| most < expected) {
            Some(most) => Check::fail(
                DEVICES,
                Class::Image,
                Reason::EfaCountImpossible,
                format!("{message}, but this instance type takes at most {most}"),
            )
            .remedy("Lower efa.expected_devices, or choose another instance type."),
            None => Check::fail(DEVICES, Class::Image, Reason::EfaDeviceMissing, message).remedy(
                "Compare the launch template's network interfaces with efa.expected_devices.",
            ),
        },
    )
}

fn unusable(device: &Device) -> Option<Check> {
    let check = if device.driver.as_deref() != Some("efa") && device.name.is_none() {
        let bound = device.driver.as_deref().unwrap_or("no driver");
        Check::fail(DEVICES, Class::Image, Reason::EfaDriverNotBound, format!("the device is bound to {bound}; expected efa"))
            .remedy("Run `gpu-node-agent efa install` in the image, and look for efa lines in the kernel log.")
    } else if !device.has_verbs {
        Check::fail(
            DEVICES,
            Class::Image,
            Reason::EfaVerbsDeviceMissing,
            "it has no uverbs device in /dev/infiniband; expected one",
        )
        .remedy("Load the ib_uverbs module, and check that rdma-core is installed.")
    } else {
        return None;
    };
    Some(check.on(format!("EFA {}", device.address)))
}

fn memlock(limit: Option<u64>) -> Check {
    match limit {
        None => Check::unsupported(MEMLOCK, "the limit cannot be read"),
        Some(u64::MAX) => Check::pass(MEMLOCK, "locked memory is unlimited"),
        Some(bytes) => Check::warn(MEMLOCK, Reason::MemlockLimited, format!("locked memory is limited to {} KiB; expected no limit", bytes >> 10))
            .remedy("Set LimitMEMLOCK=infinity for containerd.service, or give EFA pods the IPC_LOCK capability."),
    }
}

fn huge_pages(total: Option<u64>) -> Check {
    match total {
        None => Check::unsupported(HUGE_PAGES, "the kernel does not say"),
        Some(0) => Check::warn(HUGE_PAGES, Reason::NoHugePages, "no huge pages are reserved; EFA's installer reserves 5128")
            .remedy("Set vm.nr_hugepages before kubelet starts, or pods that request huge pages stay pending."),
        Some(total) => Check::pass(HUGE_PAGES, format!("{total} huge pages are reserved")),
    }
}

fn gpu_direct(devices: &[Device]) -> Check {
    let answers: Vec<_> = devices
        .iter()
        .filter_map(|device| device.gpu_direct)
        .collect();
    match answers.iter().filter(|&&supported| !supported).count() {
        _ if answers.is_empty() => Check::unsupported(GPU_DIRECT, "the driver does not say"),
        0 => Check::pass(GPU_DIRECT, "GPUDirect RDMA is available"),
        lacking => {
            let message = format!(
                "the driver names no GPUDirect RDMA provider for {lacking} of {} devices; expected one for each",
                answers.len()
            );
            Check::warn(GPU_DIRECT, Reason::GpuDirectUnavailable, message)
                .remedy("On instance types that support it, use NVIDIA's open kernel module, with dma-buf or efa_nv_peermem.")
        }
    }
}

fn libfabric(state: &Libfabric) -> Check {
    match state {
        Libfabric::NotInstalled => Check::unsupported(
            LIBFABRIC,
            "fi_info is not installed, as in a minimal install",
        ),
        Libfabric::Works => Check::pass(LIBFABRIC, "fi_info finds the efa provider"),
        Libfabric::Fails(status) => Check::fail(
            LIBFABRIC,
            Class::Image,
            Reason::EfaProviderMissing,
            format!("fi_info finds no efa provider ({status}); expected one"),
        )
        .remedy(format!(
            "Run `FI_LOG_LEVEL=warn {FI_INFO} -p efa` to see why."
        )),
        Libfabric::NoAnswer(cause) => Check::warn(
            LIBFABRIC,
            Reason::FiInfoUnusable,
            format!("fi_info gave no answer: {cause}"),
        )
        .remedy(format!("Run `{FI_INFO} -p efa` by hand.")),
    }
}

fn counters(growth: &Counters) -> Option<Check> {
    let notable = growth
        .iter()
        .filter(|((_, name), grown)| **grown >= if *name == "rx_drops" { DROP_BURST } else { 1 });
    let ((device, name), grown) = notable.max_by_key(|(_, grown)| **grown)?;
    let message =
        format!("{name} of {device} has grown by {grown} since the last check; expected no growth");
    Some(Check::warn(COUNTERS, Reason::EfaErrorsGrowing, message)
        .remedy("Check the job's other nodes, and that the security group allows all traffic to and from itself."))
}
