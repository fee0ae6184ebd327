//! What the machine has, for `check`'s JSON and the Node's labels.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::gpu::product_name;
use super::observe::Observation;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Inventory {
    pub instance_type: Option<String>,
    pub driver_version: Option<String>,
    pub gpus: Vec<GpuIdentity>,
    pub efa_devices: Vec<String>,
    /// By the PCI bus, so that it holds whatever state the driver is in.
    #[serde(skip)]
    gpu_present: bool,
    #[serde(skip)]
    pub boards: Vec<Board>,
}

/// What tells one GPU from every other, for AWS support.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Board {
    pub pci: String,
    pub name: Option<String>,
    pub uuid: Option<String>,
    pub serial: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct GpuIdentity {
    index: u32,
    name: Option<String>,
    uuid: Option<String>,
    pci: Option<String>,
    memory_mib: Option<u64>,
    mig: bool,
}

impl Inventory {
    pub(super) fn of(seen: &Observation) -> Self {
        let gpus = seen.gpus().iter().map(|gpu| GpuIdentity {
            index: gpu.index,
            name: gpu.name.clone(),
            uuid: gpu.uuid.clone(),
            pci: gpu.slot.clone(),
            memory_mib: gpu.memory_bytes.map(|bytes| bytes >> 20),
            mig: gpu.mig == Some(true),
        });
        let boards = seen.gpus().iter().filter_map(|gpu| {
            Some(Board {
                pci: gpu.slot.clone()?,
                name: gpu.name.clone(),
                uuid: gpu.uuid.clone(),
                serial: gpu.serial.clone(),
            })
        });
        Self {
            boards: boards.collect(),
            gpu_present: seen.pci_gpus().next().is_some(),
            instance_type: seen.expected.instance_type.clone(),
            driver_version: seen.driver_version().map(str::to_owned),
            gpus: gpus.collect(),
            efa_devices: seen
                .host
                .efas
                .iter()
                .map(|device| device.address.clone())
                .collect(),
        }
    }

    /// What is not known is left out, so a failed probe removes no label.
    pub(super) fn labels(&self) -> BTreeMap<String, String> {
        let count = |count: usize| (count > 0).then(|| count.to_string());
        let labels = [
            (
                "gpu-model",
                self.gpus
                    .iter()
                    .find_map(|gpu| Some(product_name(gpu.name.as_ref()?).to_owned())),
            ),
            ("gpu-count", count(self.gpus.len())),
            (
                "gpu-memory-mib",
                self.gpus
                    .iter()
                    .filter_map(|gpu| gpu.memory_mib)
                    .min()
                    .map(|size| size.to_string()),
            ),
            ("driver-version", self.driver_version.clone()),
            ("efa-count", count(self.efa_devices.len())),
        ];
        labels
            .into_iter()
            .filter_map(|(key, value)| {
                Some((format!("gpu-node-agent/{key}"), label_value(&value?)))
            })
            .chain(
                self.gpu_present
                    .then(|| ("nvidia.com/gpu.present".into(), "true".into())),
            )
            .collect()
    }
}

/// The API server would refuse the whole Node for one bad value.
fn label_value(text: &str) -> String {
    let plain: String = text
        .chars()
        .map(|c| {
            if c.is_ascii_alphanumeric() || c == '.' {
                c
            } else {
                '-'
            }
        })
        .take(63)
        .collect();
    plain.trim_matches(['-', '.']).to_owned()
}

#[cfg(test)]
mod tests {
    #[test]
    fn any_name_becomes_a_valid_label_value() {
        assert_eq!(super::label_value("H100 80GB HBM3"), "H100-80GB-HBM3");
        assert_eq!(super::label_value(" L4-6Q (vGPU™)"), "L4-6Q--vGPU");
        assert_eq!(super::label_value(&"a ".repeat(99)).len(), 63);
    }
}
