//! The reasons that `health.ignore` can name.

/// All but those of Xids, which hold a number.
const REASONS: &[&str] = &[
    "ClientVersionMismatch",
    "DevicesUnreadable",
    "DriverHung",
    "DriverNotLoaded",
    "DriverStartedNoGpu",
    "DriverTooOld",
    "DriverVersionMismatch",
    "EfaAdminQueueClosed",
    "EfaCountImpossible",
    "EfaDeviceMissing",
    "EfaDriverNotBound",
    "EfaErrorsGrowing",
    "EfaProviderMissing",
    "EfaVerbsDeviceMissing",
    "FabricDegraded",
    "FabricManagerNotInstalled",
    "FabricManagerNotRunning",
    "FabricMisconfigured",
    "FabricNotReady",
    "FabricRecovering",
    "FabricRegistrationFailed",
    "FiInfoUnusable",
    "GpuDirectUnavailable",
    "GpuInitFailed",
    "GpuLost",
    "GpuRecoveryRequired",
    "GpuRepairPending",
    "GpuResetRequired",
    "HardwareSlowdown",
    "MemlockLimited",
    "NoHugePages",
    "NvLinksDisabled",
    "NvidiaDeviceCountMismatch",
    "NvidiaDoubleBitError",
    "NvidiaFabricError",
    "NvidiaNVLinkError",
    "NvidiaPowerError",
    "NvmlCallFailed",
    "NvmlFailed",
    "NvmlUnavailable",
    "PageRetirementPending",
    "PowerBrakeSlowdown",
    "ProbeCrashed",
    "RetiredPageLimitReached",
    "RowRemapFailed",
    "RowRemapPending",
    "SramErrorThresholdExceeded",
    "ThermalSlowdown",
    "UnexpectedGpuCount",
    "UnknownRecoveryAction",
    "WrongKernelModule",
];

/// The reason that is most like `given`, which is `given` itself if that is one.
pub fn nearest(given: &str) -> String {
    let given: String = given.chars().take(100).collect();
    let code = given
        .split(|c: char| !c.is_ascii_digit())
        .find_map(|digits| digits.parse::<u32>().ok());
    let candidates: Vec<String> = match code {
        // No other reason has a digit.
        Some(code) => ["XID", "SXID"]
            .iter()
            .flat_map(|log| ["Warning", "Error"].map(|end| format!("Nvidia{log}{code}{end}")))
            .rev()
            .collect(),
        None => REASONS.iter().map(|reason| reason.to_string()).collect(),
    };
    let plain = |text: &str| text.to_lowercase().replace(['-', '_', ' '], "");
    let likeness = |reason: &String| strsim::sorensen_dice(&plain(&given), &plain(reason));
    let best = candidates
        .into_iter()
        .max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    best.unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use std::path::Path;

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

    fn sources(folder: &Path) -> String {
        let entries = folder.read_dir().unwrap();
        entries
            .map(|entry| entry.unwrap().path())
            .map(|path| match path.is_dir() {
                true => sources(&path),
                false => std::fs::read_to_string(path).unwrap(),
            })
            .collect()
    }

    #[test]
    fn the_reasons_are_those_of_the_checks_and_of_their_pages() {
        let code = sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src/health"));
        for reason in REASONS {
            assert!(code.contains(&format!("\"{reason}\"")), "{reason} is gone");
        }
        let name = Regex::new("`([A-Z][A-Za-z]+)`").unwrap();
        for page in [
            include_str!("../../../docs/health.md"),
            include_str!("../../../docs/efa.md"),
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
