//! Settings for GPU and EFA health.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Seconds;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Health {
    pub action: HealthAction,
    pub on_failure: OnFailure,
    /// How long the gate waits for the driver, the fabric and EFA devices.
    pub wait_seconds: Seconds,
    pub interval_seconds: Bounded<3600>,
    /// The limit leaves time to report within a minute of a hang.
    pub probe_timeout_seconds: Bounded<55>,
    /// When one device's lasting fault becomes a hardware verdict. Zero is never.
    pub escalate_after_seconds: Seconds,
    pub condition: ConditionName,
    /// Reasons that count as warnings only.
    pub ignore: Vec<String>,
    /// Unset, they are followed unless that could get in the way of a MIG change.
    pub nvml_events: Option<bool>,
    pub repair: bool,
    /// Whether the gate makes each GPU compute.
    pub prove: bool,
    pub xids: BTreeMap<Code, XidClass>,
    pub sxids: BTreeMap<Code, XidClass>,
    /// The codes in those two whose class is only a ceiling, and whether each is a switch's.
    #[serde(skip)]
    pub(super) ceilings: BTreeSet<(bool, Code)>,
}

impl Default for Health {
    fn default() -> Self {
        Self {
            action: HealthAction::Drain,
            on_failure: OnFailure::Quarantine,
            wait_seconds: Seconds(180),
            interval_seconds: Bounded(60),
            probe_timeout_seconds: Bounded(45),
            escalate_after_seconds: Seconds(900),
            condition: ConditionName("AcceleratedHardwareReady".into()),
            ignore: Vec::new(),
            nvml_events: None,
            repair: false,
            prove: true,
            xids: BTreeMap::new(),
            sxids: BTreeMap::new(),
            ceilings: BTreeSet::new(),
        }
    }
}

impl Health {
    /// What the gate does with a node that does not pass, within what `action` allows.
    pub fn gate_policy(&self) -> OnFailure {
        match self.action {
            HealthAction::Notify => OnFailure::Join,
            HealthAction::Cordon => self.on_failure.min(OnFailure::Quarantine),
            HealthAction::Drain => self.on_failure,
        }
    }

    pub fn escalate_after(&self) -> Option<Duration> {
        Some(self.escalate_after_seconds.duration()).filter(|after| !after.is_zero())
    }

    pub fn class_of(&self, of_switch: bool, code: Code, built_in: XidClass) -> XidClass {
        let chosen = if of_switch { &self.sxids } else { &self.xids };
        match chosen.get(&code) {
            Some(&class) if self.ceilings.contains(&(of_switch, code)) => class.min(built_in),
            Some(&class) => class,
            None => built_in,
        }
    }
}

/// The most that a fault may cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum HealthAction {
    Notify,
    Cordon,
    Drain,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Efa {
    pub expected_devices: Option<u32>,
    pub relax_ptrace: bool,
    /// These three are for an install at boot, as the flags of `efa install`.
    pub version: Option<String>,
    pub sha256: Option<String>,
    pub mirror: Option<url::Url>,
}

/// What becomes of a node that does not pass the gate, from the mildest to the strictest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OnFailure {
    Join,
    Quarantine,
    StayOut,
}

/// What a kernel log event means for the node, from the mildest to the gravest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum XidClass {
    Info,
    Application,
    Software,
    Unknown,
    Transient,
    Deferred,
    Reboot,
    Replace,
}

impl XidClass {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Info => "info",
            Self::Application => "application",
            Self::Software => "software",
            Self::Unknown => "unknown",
            Self::Transient => "transient",
            Self::Deferred => "deferred",
            Self::Reboot => "reboot",
            Self::Replace => "replace",
        }
    }
}

/// An Xid's or SXid's number, as a table's key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Code(pub u32);

impl TryFrom<String> for Code {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
            .map(Self)
            .map_err(|_| format!("`{text}` is not a code; write a number, as in 63 = \"info\""))
    }
}

/// Whole seconds, from 1 to `MOST`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "i64")]
pub struct Bounded<const MOST: u32>(pub(super) u32);

impl<const MOST: u32> Bounded<MOST> {
    pub fn duration(self) -> Duration {
        Duration::from_secs(self.0.into())
    }
}

impl<const MOST: u32> TryFrom<i64> for Bounded<MOST> {
    type Error = String;

    fn try_from(seconds: i64) -> Result<Self, String> {
        super::seconds::within(seconds, 1, MOST).map(Self)
    }
}

/// The type of the Node condition that node repair acts on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct ConditionName(pub String);

impl ConditionName {
    /// The condition that shows every finding. Nothing terminates a node for it.
    pub const OWN: &str = "AcceleratorsHealthy";
}

impl TryFrom<String> for ConditionName {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        const TAKEN: [&str; 6] = [
            "Ready",
            "MemoryPressure",
            "DiskPressure",
            "PIDPressure",
            "NetworkUnavailable",
            ConditionName::OWN,
        ];
        let plain = |c: char| c.is_ascii_alphanumeric() || "-_./".contains(c);
        if TAKEN.contains(&name.as_str()) {
            Err(format!(
                "the condition `{name}` already has another meaning"
            ))
        } else if name.len() > 253
            || !name.starts_with(|c: char| c.is_ascii_alphanumeric())
            || !name.chars().all(plain)
        {
            Err(format!(
                "`{name}` is not a condition name, such as GpuHardwareReady"
            ))
        } else {
            Ok(Self(name))
        }
    }
}
