//! Why a check came out as it did. `health.ignore` names these.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! reasons {
    ($($name:ident),* $(,)?) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(into = "String", try_from = "String")]
        pub enum Reason {
            $($name,)*
            /// An Xid, or a switch's SXid. One that is no fault is a warning.
            Xid { of_switch: bool, code: u32, is_fault: bool },
        }

        /// All but those of Xids, which hold a number.
        const NAMED: &[Reason] = &[$(Reason::$name),*];
    };
}

reasons! {
    ClientVersionMismatch,
    CudaDriverMismatch,
    CudaFailed,
    CudaNotReady,
    CudaUnavailable,
    CudaUncorrectableError,
    DevicesUnreadable,
    DriverHung,
    DriverNotLoaded,
    DriverStartedNoGpu,
    DriverTooOld,
    DriverVersionMismatch,
    EfaAdminQueueClosed,
    EfaCountImpossible,
    EfaDeviceMissing,
    EfaDriverNotBound,
    EfaErrorsGrowing,
    EfaProviderMissing,
    EfaVerbsDeviceMissing,
    FabricDegraded,
    FabricManagerNotInstalled,
    FabricManagerNotRunning,
    FabricMisconfigured,
    FabricNotReady,
    FabricRecovering,
    FabricRegistrationFailed,
    FabricUnhealthy,
    FiInfoUnusable,
    GpuCopyCorrupt,
    GpuDirectUnavailable,
    GpuInUse,
    GpuInitFailed,
    GpuLost,
    GpuMemoryCorrupt,
    GpuMiscalculates,
    GpuRecoveryRequired,
    GpuRepairPending,
    GpuResetRequired,
    GpuSlow,
    HardwareSlowdown,
    MemlockLimited,
    NoHugePages,
    NotSupported,
    NvLinkErrorsGrowing,
    NvLinksDisabled,
    NvidiaDeviceCountMismatch,
    NvidiaDoubleBitError,
    NvidiaFabricError,
    NvidiaNVLinkError,
    NvidiaPowerError,
    NvmlCallFailed,
    NvmlFailed,
    NvmlUnavailable,
    PageRetirementPending,
    Passed,
    PcieReplaysGrowing,
    PowerBrakeSlowdown,
    ProbeCrashed,
    ProofInconclusive,
    ProofMissedSms,
    ProofNotFinished,
    ProofPending,
    RetiredPageLimitReached,
    RowRemapFailed,
    RowRemapPending,
    SramErrorThresholdExceeded,
    ThermalSlowdown,
    UnexpectedGpuCount,
    UnexpectedLinkCount,
    UnexpectedSwitchCount,
    UnknownRecoveryAction,
    VerdictCleared,
    WrongAnswerOnce,
    WrongKernelModule,
}

impl Reason {
    /// Every reason that `text` could be meant for. Only those of Xids have a digit.
    fn candidates(text: &str) -> Vec<Self> {
        let mut numbers = text.split(|c: char| !c.is_ascii_digit());
        let Some(code) = numbers.find_map(|digits| digits.parse().ok()) else {
            return NAMED.into();
        };
        let kinds = [(true, true), (true, false), (false, true), (false, false)];
        let xid = |(of_switch, is_fault)| Self::Xid {
            of_switch,
            code,
            is_fault,
        };
        kinds.map(xid).into()
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self::Xid {
            of_switch,
            code,
            is_fault,
        } = *self
        else {
            return fmt::Debug::fmt(self, out);
        };
        let log = if of_switch { "SXID" } else { "XID" };
        let end = if is_fault { "Error" } else { "Warning" };
        write!(out, "Nvidia{log}{code}{end}")
    }
}

impl From<Reason> for String {
    fn from(reason: Reason) -> Self {
        reason.to_string()
    }
}

impl TryFrom<String> for Reason {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let mut candidates = Self::candidates(&text).into_iter();
        let found = candidates.find(|reason| reason.to_string() == text);
        found.ok_or_else(|| format!("`{text}` is no reason"))
    }
}

/// The reason that is most like `given`, which is `given` itself if that is one.
pub fn nearest(given: &str) -> String {
    let given: String = given.chars().take(100).collect();
    let plain = |text: &str| text.to_lowercase().replace(['-', '_', ' '], "");
    let likeness = |reason: &String| strsim::sorensen_dice(&plain(&given), &plain(reason));
    let candidates = Reason::candidates(&given).into_iter().map(String::from);
    let best = candidates.max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    best.unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use regex_lite::Regex;

    use super::*;

    #[test]
    fn a_slip_leads_to_the_reason_that_was_meant() {
        for (given, meant) in [
            ("ThermalSlowDown", "ThermalSlowdown"),
            ("row-remap-pending", "RowRemapPending"),
            ("DoubleBitError", "NvidiaDoubleBitError"),
            ("FabricNotRedy", "FabricNotReady"),
            ("xid 63", "NvidiaXID63Error"),
            ("NvidiaXID063Error", "NvidiaXID63Error"),
            ("NvidiaSxid12028Error", "NvidiaSXID12028Error"),
            ("NvidiaXID13Warning", "NvidiaXID13Warning"),
        ] {
            assert_eq!(nearest(given), meant);
        }
    }

    #[test]
    fn a_reason_is_stored_as_its_name() {
        for reason in [Reason::candidates("79"), NAMED.into()].concat() {
            let stored = serde_json::to_string(&reason).unwrap();
            assert_eq!(stored, format!("\"{reason}\""));
            assert_eq!(serde_json::from_str::<Reason>(&stored).unwrap(), reason);
        }
    }

    #[test]
    fn the_reasons_are_those_of_their_pages() {
        let name = Regex::new("`([A-Z][A-Za-z]+)`").unwrap();
        for page in [
            include_str!("../../../docs/health.md"),
            include_str!("../../../docs/efa.md"),
            include_str!("../../../docs/prove.md"),
        ] {
            let (_, table) = page.split_once("| Check | Reason |").unwrap();
            let rows = table.lines().take_while(|row| !row.is_empty());
            let cells = rows.filter_map(|row| row.split('|').nth(2));
            let documented: Vec<_> = cells.flat_map(|cell| name.captures_iter(cell)).collect();
            assert!(documented.len() > 5);
            for found in documented {
                assert_eq!(nearest(&found[1]), found[1]);
            }
        }
    }
}
