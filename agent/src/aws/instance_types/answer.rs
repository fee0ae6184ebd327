//! What DescribeInstanceTypes says, as far as it is needed.

use serde::Deserialize;

use super::InstanceType;
use crate::aws::query::List;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Answer {
    instance_type_set: List<Info>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Info {
    hypervisor: String,
    network_info: Network,
    gpu_info: Gpus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Network {
    default_network_card_index: u32,
    network_cards: List<Card>,
    maximum_network_interfaces: Option<u32>,
    ipv4_addresses_per_interface: Option<u32>,
    efa_info: Efa,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Card {
    network_card_index: Option<u32>,
    maximum_network_interfaces: Option<u32>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Efa {
    maximum_efa_interfaces: u32,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Gpus {
    gpus: List<Gpu>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Gpu {
    name: Option<String>,
    manufacturer: String,
    count: Option<u32>,
}

impl Answer {
    /// `None` without the interface limits.
    pub fn first(&self) -> Option<InstanceType> {
        let info = self.instance_type_set.item.first()?;
        let network = &info.network_info;
        let mut cards = network.network_cards.item.iter();
        let interfaces = cards
            .find(|card| card.network_card_index == Some(network.default_network_card_index))
            .and_then(|card| card.maximum_network_interfaces)
            .or(network.maximum_network_interfaces);
        let gpus = info.gpu_info.gpus.item.iter();
        let gpus = gpus.filter(|gpu| gpu.manufacturer == "NVIDIA");
        Some(InstanceType {
            interfaces: interfaces?,
            ipv4_per_interface: network.ipv4_addresses_per_interface?,
            nitro: info.hypervisor != "xen",
            max_efas: network.efa_info.maximum_efa_interfaces,
            // EC2 counts a slice as zero GPUs.
            gpus: gpus.clone().map(|gpu| gpu.count.unwrap_or(0).max(1)).sum(),
            fractional: gpus.clone().any(|gpu| gpu.count == Some(0)),
            gpu_model: gpus.clone().find_map(|gpu| gpu.name.clone()),
        })
    }
}
