//! What each Xid and SXid means for the node. The classes follow NVIDIA's
//! catalogue, but for 63, 64 and 79, which follow AWS's practice.

use super::health::XidClass::{self, *};

pub const FALLEN_OFF_BUS: u32 = 79;
pub const RECOVERY_ACTION_CHANGED: u32 = 154;

/// Whether only the kernel log's text tells how grave this Xid is.
pub fn needs_text(code: u32) -> bool {
    matches!(code, 144..=150 | RECOVERY_ACTION_CHANGED)
}

/// The gravest built-in class that this code can have.
pub(super) fn gravest(of_switch: bool, code: u32) -> XidClass {
    if of_switch || needs_text(code) {
        Reboot
    } else {
        of_xid(code, "")
    }
}

pub fn of_xid(code: u32, detail: &str) -> XidClass {
    match code {
        13 | 31 | 32 | 43 | 45 | 68 | 69 | 94 => Application,
        92 | 121 => Info,
        63 => Deferred,
        46 | 48 | 62 | 74 | 95 | 109 | 110 | 119 | 120 | 136 | 140 | 143 | 151 | 155 | 156
        | 158 => Reboot,
        54 | 64 | FALLEN_OFF_BUS | 142 => Replace,
        144..=150 => match detail
            .split_whitespace()
            .rfind(|word| matches!(*word, "Fatal" | "Nonfatal"))
        {
            Some("Fatal") => Reboot,
            Some(_) => Info,
            None => Unknown,
        },
        RECOVERY_ACTION_CHANGED => match detail
            .rsplit_once(" to 0x")
            .and_then(|(_, action)| action.split(' ').next())
        {
            Some("0") => Info,
            Some("3") => Transient,
            Some("4") => Deferred,
            Some("1" | "2" | "6" | "7") => Reboot,
            _ => Unknown,
        },
        _ => Unknown,
    }
}

/// `None` for the lines that only add detail to the SXid before them.
pub fn of_sxid(code: u32, detail: &str) -> Option<XidClass> {
    let always_fatal = matches!(code, 12020 | 22003 | 22011 | 23001..=23017);
    match detail.split([',', ' ']).next()? {
        "Severity" | "Data" => None,
        "Fatal" => Some(Reboot),
        _ if always_fatal => Some(Reboot),
        "Non-fatal" => Some(Info),
        _ => Some(Unknown),
    }
}
