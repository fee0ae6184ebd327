//! What each GPU model on EC2 needs from the driver, and how its instances connect it.

use crate::host::devices::nvidia::Flavour;

pub struct Model {
    pub name: &'static str,
    pci_ids: &'static [u16],
    /// The oldest driver release that AWS supports for it.
    pub oldest_driver: &'static str,
    /// An older one that is known to work, and so passes once it has started the GPU.
    pub older_driver: Option<&'static str>,
    /// The only kernel module that drives it, if just one does.
    pub flavour: Option<Flavour>,
    pub links: usize,
    pub wiring: Wiring,
}

/// Where the NVLinks lead, on an instance with several GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wiring {
    None,
    /// To each other, on a board of this many. On part of a board some lead nowhere.
    Direct {
        gpus: usize,
    },
    /// To switches that this machine's fabric manager runs.
    Board {
        /// How many of them the PCI bus shows, if it shows them.
        switches: Option<usize>,
        /// Whether a GPU says that it has registered.
        registers: bool,
    },
    /// To switches elsewhere in the rack, which AWS runs.
    Rack,
}

const AMPERE_BOARD: Wiring = Wiring::Board {
    switches: Some(6),
    registers: false,
};
const HOPPER_BOARD: Wiring = Wiring::Board {
    switches: Some(4),
    registers: true,
};
const BLACKWELL_BOARD: Wiring = Wiring::Board {
    switches: None,
    registers: true,
};

impl Model {
    const fn linked(self, links: usize, wiring: Wiring) -> Self {
        Self {
            links,
            wiring,
            ..self
        }
    }
}

const fn model(
    name: &'static str,
    pci_ids: &'static [u16],
    oldest_driver: &'static str,
    flavour: Option<Flavour>,
) -> Model {
    Model {
        name,
        pci_ids,
        oldest_driver,
        flavour,
        older_driver: None,
        links: 0,
        wiring: Wiring::None,
    }
}

const MODELS: [Model; 15] = [
    model("V100", &[0x1db1, 0x1db5], "384", Some(Flavour::Proprietary))
        .linked(6, Wiring::Direct { gpus: 8 }),
    model("T4", &[0x1eb8], "410", None),
    model("T4G", &[0x1eb4], "470.82.01", None),
    model("A10G", &[0x2237], "470", None),
    model("A100", &[0x20b0, 0x20b2], "450", None).linked(12, AMPERE_BOARD),
    model("L4", &[0x27b8], "525", None),
    model("L40S", &[0x26b9], "535", None),
    model("H100", &[0x2330], "530", None).linked(18, HOPPER_BOARD),
    model("H200", &[0x2335], "550", None).linked(18, HOPPER_BOARD),
    model("B200", &[0x2901], "570", Some(Flavour::Open)).linked(18, BLACKWELL_BOARD),
    model("GB200", &[0x2941], "570", Some(Flavour::Open)).linked(18, Wiring::Rack),
    model("B300", &[0x3182], "580", Some(Flavour::Open)).linked(18, BLACKWELL_BOARD),
    model("GB300", &[0x31c2, 0x31c3], "580", Some(Flavour::Open)).linked(18, Wiring::Rack),
    model("RTX PRO 6000", &[0x2bb5], "575", Some(Flavour::Open)),
    Model {
        older_driver: Some("580"),
        ..model("RTX PRO 4500", &[0x2c3a], "595", Some(Flavour::Open))
    },
];

/// The model by NVML's name for it, or else by its PCI ID.
pub fn find(name: Option<&str>, pci_id: Option<u16>) -> Option<&'static Model> {
    let words = format!(" {} ", name.unwrap_or_default().replace('-', " "));
    let named = |model: &&Model| words.contains(&format!(" {} ", model.name));
    let numbered = |model: &&Model| pci_id.is_some_and(|id| model.pci_ids.contains(&id));
    MODELS
        .iter()
        .find(named)
        .or_else(|| MODELS.iter().find(numbered))
}

/// "H100 80GB HBM3" for "NVIDIA H100 80GB HBM3".
pub fn product_name(name: &str) -> &str {
    name.trim_start_matches("NVIDIA ")
        .trim_start_matches("Tesla ")
}
