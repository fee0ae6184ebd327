//! The GPUs, under dcgm-exporter's names and labels.

use super::holders::{Holders, split_replica};
use super::latest::Reading;
use crate::health::xid::Ledger;
use crate::host::devices::nvml::Quantity::{self, *};
use crate::host::devices::nvml::{GpuInstance, MeasuredGpu, Measurement};
use crate::host::exposition::Kind::{self, Counter, Gauge};
use crate::host::exposition::{Labels, Page};
use crate::kubelet::pod_resources::{Allocation, Device};

/// The types are dcgm-exporter's, even where it calls a rate a counter.
#[rustfmt::skip]
const METRICS: [(&str, Quantity, Kind, &str); 30] = [
    ("DCGM_FI_DEV_SM_CLOCK", SmMegahertz, Gauge, "The SMs' clock, in MHz"),
    ("DCGM_FI_DEV_MEM_CLOCK", MemoryMegahertz, Gauge, "The memory's clock, in MHz"),
    ("DCGM_FI_DEV_GPU_TEMP", Celsius, Gauge, "The GPU's temperature, in degrees Celsius"),
    ("DCGM_FI_DEV_MEMORY_TEMP", MemoryCelsius, Gauge, "The memory's temperature, in degrees Celsius"),
    ("DCGM_FI_DEV_POWER_USAGE", Watts, Gauge, "Power, in W"),
    ("DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", Millijoules, Counter, "Energy since the driver loaded, in mJ"),
    ("DCGM_FI_DEV_PCIE_REPLAY_COUNTER", PcieReplays, Counter, "PCIe packets that were sent again"),
    ("DCGM_FI_DEV_GPU_UTIL", BusyPercent, Gauge, "Time in which a kernel ran, in percent"),
    ("DCGM_FI_DEV_MEM_COPY_UTIL", MemoryBusyPercent, Gauge, "Time in which memory was read or written, in percent"),
    ("DCGM_FI_DEV_ENC_UTIL", EncoderPercent, Gauge, "Use of the video encoder, in percent"),
    ("DCGM_FI_DEV_DEC_UTIL", DecoderPercent, Gauge, "Use of the video decoder, in percent"),
    ("DCGM_FI_DEV_FB_TOTAL", TotalMib, Gauge, "All memory, in MiB"),
    ("DCGM_FI_DEV_FB_USED", UsedMib, Gauge, "Memory in use, in MiB"),
    ("DCGM_FI_DEV_FB_FREE", FreeMib, Gauge, "Free memory, in MiB"),
    ("DCGM_FI_DEV_FB_RESERVED", ReservedMib, Gauge, "Memory that the driver keeps, in MiB"),
    ("DCGM_FI_DEV_CORRECTABLE_REMAPPED_ROWS", CorrectableRows, Counter, "Rows remapped after corrected errors"),
    ("DCGM_FI_DEV_UNCORRECTABLE_REMAPPED_ROWS", UncorrectableRows, Counter, "Rows remapped after uncorrected errors"),
    ("DCGM_FI_DEV_ROW_REMAP_FAILURE", RemapFailed, Gauge, "Whether a row could not be remapped"),
    ("DCGM_FI_DEV_VGPU_LICENSE_STATUS", VgpuLicensed, Gauge, "Whether it has a vGPU licence"),
    ("DCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL", NvlinkMegabytesPerSecond, Counter, "Traffic on all NVLinks, in MB/s"),
    ("DCGM_FI_PROF_GR_ENGINE_ACTIVE", EngineRatio, Gauge, "The share of time in which the compute engine worked"),
    ("DCGM_FI_PROF_SM_ACTIVE", SmRatio, Gauge, "The share of SMs that worked"),
    ("DCGM_FI_PROF_SM_OCCUPANCY", OccupancyRatio, Gauge, "The share of the SMs' room for warps that was taken"),
    ("DCGM_FI_PROF_PIPE_TENSOR_ACTIVE", TensorRatio, Gauge, "The share of time in which tensor cores worked"),
    ("DCGM_FI_PROF_DRAM_ACTIVE", DramRatio, Gauge, "The share of the memory's bandwidth that was used"),
    ("DCGM_FI_PROF_PIPE_FP64_ACTIVE", Fp64Ratio, Gauge, "The share of time in which FP64 units worked"),
    ("DCGM_FI_PROF_PIPE_FP32_ACTIVE", Fp32Ratio, Gauge, "The share of time in which FP32 units worked"),
    ("DCGM_FI_PROF_PIPE_FP16_ACTIVE", Fp16Ratio, Gauge, "The share of time in which FP16 units worked"),
    ("DCGM_FI_PROF_PCIE_TX_BYTES", PcieSentPerSecond, Gauge, "Sent over PCIe, in bytes a second"),
    ("DCGM_FI_PROF_PCIE_RX_BYTES", PcieReceivedPerSecond, Gauge, "Received over PCIe, in bytes a second"),
];

/// What has a series of each metric: a GPU or a GPU instance, once for each container that holds it.
struct Subject<'a> {
    labels: Labels,
    gpu: &'a MeasuredGpu,
    instance: Option<&'a GpuInstance>,
}

impl Subject<'_> {
    /// An instance has the clocks, the temperature and the power of its GPU.
    fn value(&self, quantity: Quantity) -> Option<f64> {
        let own = self.instance.and_then(|it| it.values.get(&quantity));
        own.or(self.gpu.values.get(&quantity)).copied()
    }
}

pub fn write(
    page: &mut Page,
    reading: &Reading<Measurement>,
    holders: &Holders,
    xids: &Ledger,
    node: Option<&str>,
) {
    let subjects = subjects(&reading.last_good, holders, node);
    if reading.is_current {
        for (name, quantity, kind, help) in METRICS {
            let series = subjects.iter();
            let series = series.filter_map(|it| Some((&it.labels, it.value(quantity)?)));
            page.add(name, kind, help, series);
        }
    }
    // These come from the kernel log, and matter most when NVML no longer answers.
    // A code that the GPU has had before shows again only once it is announced again, which can
    // take ten minutes.
    let mut unnamed = xids.last_xids();
    let code_of = |gpu: &MeasuredGpu| unnamed.get(gpu.slot.as_deref()?).copied();
    let named = Vec::from_iter(
        subjects
            .iter()
            .map(|it| (it.labels.clone(), code_of(it.gpu))),
    );
    // A GPU that was lost before the first reading is known by its address alone.
    unnamed.retain(|slot, _| {
        subjects
            .iter()
            .all(|it| it.gpu.slot.as_deref() != Some(slot))
    });
    let unnamed = unnamed.into_iter().map(|(slot, code)| {
        let labels = Labels::of("pci_bus_id", &format!("0000{}.0", slot.to_uppercase()));
        (
            labels.and_some("Hostname", node).and_some("hostname", node),
            Some(code),
        )
    });
    let last_xids = named.into_iter().chain(unnamed).map(|(labels, code)| {
        let message = code.map_or("No Error".into(), |code| format!("Xid {code}"));
        let code = code.unwrap_or(0);
        let labels = labels.and("err_code", &code.to_string());
        (labels.and("err_msg", &message), code)
    });
    let help = "The last Xid, or 0";
    page.add("DCGM_FI_DEV_XID_ERRORS", Gauge, help, last_xids);
}

fn subjects<'a>(
    measured: &'a Measurement,
    holders: &Holders,
    node: Option<&str>,
) -> Vec<Subject<'a>> {
    let mut subjects = Vec::new();
    for gpu in &measured.gpus {
        let whole = gpu.instances.is_empty().then_some(None);
        for instance in gpu.instances.iter().map(Some).chain(whole) {
            let labels = Labels::of("gpu", &gpu.index.to_string())
                .and("UUID", &gpu.uuid)
                .and("pci_bus_id", &gpu.bus_id)
                .and("device", &format!("nvidia{}", gpu.index))
                .and("modelName", &gpu.name)
                .and_some("GPU_I_PROFILE", instance.map(|it| it.profile.as_str()))
                .and_some("GPU_I_ID", instance.map(|it| it.id.to_string()).as_deref())
                // dcgm-exporter renamed it after 4.8.2, and dashboards have both.
                .and_some("Hostname", node)
                .and_some("hostname", node)
                .and_some("DCGM_FI_DRIVER_VERSION", measured.driver_version.as_deref());
            let uuids = instance.iter().flat_map(|it| &it.uuids).chain([&gpu.uuid]);
            let mut held: Vec<_> = uuids.filter_map(|it| holders.get(it)).flatten().collect();
            held.sort();
            held.dedup_by_key(|it| (&it.namespace, &it.pod, &it.container));
            let each = held.iter().map(|it| held_by(labels.clone(), it));
            let all = each.chain(held.is_empty().then(|| labels.clone()));
            subjects.extend(all.map(|labels| Subject {
                labels,
                gpu,
                instance,
            }));
        }
    }
    subjects
}

fn held_by(labels: Labels, holder: &Allocation) -> Labels {
    let labels = labels
        .and("container", &holder.container)
        .and("namespace", &holder.namespace)
        .and("pod", &holder.pod);
    match &holder.device {
        Device::Plugin(id) => labels.and_some("vgpu", split_replica(id).1),
        Device::Claimed(device) => labels
            .and("dra_claim_name", &device.claim)
            .and("dra_claim_namespace", &holder.namespace)
            .and("dra_device_name", &device.name)
            .and("dra_driver_name", &device.driver)
            .and("dra_pool_name", &device.pool),
    }
}
