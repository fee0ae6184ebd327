//! Recognises GPU, switch and EFA faults in the kernel's words.
//!
//! A process name appears inside an Xid line, and a pod chooses its own. So
//! every pattern is anchored before the name, or takes the last match after it.
//! The kernel also starts lines with a name, as when a program crashes, so a GPU's
//! fault needs a whole PCI address, for which a name's 15 bytes have no room.

use serde::{Deserialize, Serialize};

use super::classes;
use crate::settings::health::XidClass;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Xid,
    Sxid,
    /// The driver's other wording for Xid 79.
    FallenOffBus,
    InitFailed,
    VersionMismatch,
    Efa,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event<'a> {
    pub kind: Kind,
    pub code: Option<u32>,
    /// A PCI address without its function, or the name of an RDMA device.
    pub device: Option<String>,
    pub class: XidClass,
    pub text: &'a str,
}

impl Event<'_> {
    /// The process that an Xid names, by its ID on the host.
    pub fn pid(&self) -> Option<i32> {
        let (.., detail) = coded(self.text.strip_prefix("NVRM: Xid (")?)?;
        detail.strip_prefix("pid=")?.split(',').next()?.parse().ok()
    }
}

pub fn parse(text: &str) -> Option<Event<'_>> {
    let event = |kind, code, device, class| {
        Some(Event {
            kind,
            code,
            device,
            class,
            text,
        })
    };
    if let Some(rest) = text.strip_prefix("NVRM: Xid (") {
        let (device, code, detail) = coded(rest)?;
        event(
            Kind::Xid,
            Some(code),
            Some(device),
            classes::of_xid(code, detail),
        )
    } else if let Some(rest) = text.strip_prefix("nvidia-nvswitch") {
        let rest = rest
            .trim_start_matches(|c: char| c.is_ascii_digit())
            .strip_prefix(": SXid (")?;
        let (device, code, detail) = coded(rest)?;
        event(
            Kind::Sxid,
            Some(code),
            Some(device),
            classes::of_sxid(code, detail)?,
        )
    } else if let Some(rest) = text
        .strip_prefix("NVRM: GPU ")
        .or_else(|| text.strip_prefix("NVRM: The NVIDIA GPU "))
    {
        let device = Some(slot(rest.strip_prefix("at ").unwrap_or(rest))?);
        if rest.contains("fallen off the bus") {
            event(Kind::FallenOffBus, None, device, XidClass::Replace)
        } else if rest.contains("RmInitAdapter failed") {
            event(Kind::InitFailed, None, device, XidClass::Reboot)
        } else {
            None
        }
    } else if text.starts_with("NVRM: API mismatch") {
        // A container's own library logs this too. The driver check shows if the host is affected.
        event(Kind::VersionMismatch, None, None, XidClass::Software)
    } else {
        let rest = text
            .strip_prefix("infiniband ")
            .or_else(|| text.strip_prefix("efa "))?;
        let device = rest
            .strip_suffix(": Admin queue is closed")?
            .rsplit(' ')
            .next()?;
        event(Kind::Efa, None, Some(device.to_owned()), XidClass::Replace)
    }
}

/// Splits `PCI:0000:10:1c GPU-I:03): 94, detail`.
fn coded(text: &str) -> Option<(String, u32, &str)> {
    let (place, rest) = text.split_once("): ")?;
    let (code, detail) = rest.split_once(',').unwrap_or((rest, ""));
    Some((slot(place)?, code.trim().parse().ok()?, detail.trim_start()))
}

/// The domain, bus and device with which the text starts.
fn slot(text: &str) -> Option<String> {
    let mut parts = text
        .strip_prefix("PCI:")
        .unwrap_or(text)
        .splitn(4, [':', '.', ' ']);
    let mut number = |digits| {
        let part = parts.next().filter(|part| part.len() >= digits)?;
        u32::from_str_radix(part, 16).ok()
    };
    Some(format!(
        "{:04x}:{:02x}:{:02x}",
        number(4)?,
        number(2)?,
        number(2)?
    ))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::host::devices::kmsg::Record;

    #[test]
    fn every_recorded_case_gets_its_class() {
        let log: Vec<_> = include_str!("../../../tests/cases/kmsg/kmsg.log")
            .lines()
            .collect();
        let expected: Value =
            serde_json::from_str(include_str!("../../../tests/cases/kmsg/expected.json")).unwrap();
        let cases = expected["records"].as_array().unwrap();
        assert_eq!(
            cases.len(),
            log.iter().filter(|line| !line.starts_with(' ')).count()
        );
        for case in cases {
            let line = log[case["line"].as_u64().unwrap() as usize - 1];
            let record = Record::parse(line).filter(|record| record.from_kernel);
            let got = match record.as_ref().and_then(|record| parse(&record.text)) {
                None => json!(["none", null, null, "none"]),
                Some(event) => {
                    // The cases give Xid 63 as a reboot, and do not say that it can wait.
                    let class = if event.code == Some(63) && event.class == XidClass::Deferred {
                        XidClass::Reboot
                    } else {
                        event.class
                    };
                    json!([
                        event.kind,
                        event.code,
                        event.device.filter(|_| event.kind != Kind::Efa),
                        class
                    ])
                }
            };
            assert_eq!(
                got,
                json!([case["kind"], case["code"], case["pci"], case["class"]]),
                "{line}"
            );
        }
    }

    #[test]
    fn a_line_that_starts_with_a_programs_name_is_no_fault() {
        for name in ["NVRM: GPU ", "NVRM: GPU at ", "NVRM: GPU 0:0:0"] {
            for after in ["[7]: segfault at 0 in", ":", " (7):"] {
                for file in ["fallen off the bus", "RmInitAdapter failed"] {
                    assert_eq!(parse(&format!("{name}{after} {file}")), None);
                }
            }
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn a_process_name_changes_nothing(
            name in prop_oneof!["[ -~]{0,15}", Just("Fatal XC0 i0".to_owned()), Just("): 79, ".to_owned()), Just(" to 0x1 (x)".to_owned())],
            case in prop::sample::select(vec![
                (43, "Ch 00000008", XidClass::Application),
                (145, "RLW_RXPIPE Nonfatal XC0 i0 Link 07", XidClass::Info),
                (154, "GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)", XidClass::Info),
            ]),
        ) {
            let (code, detail, class) = case;
            let text = format!("NVRM: Xid (PCI:0000:53:00): {code}, pid=7, name={name}, {detail}");
            let event = parse(&text).unwrap();
            prop_assert_eq!((event.code, event.class, event.pid()), (Some(code), class, Some(7)));
        }

        #[test]
        fn a_garbled_line_is_never_a_hardware_fault(start in "NVRM: Xid \\(|NVRM: GPU |nvidia-nvswitch0: SXid \\(|efa ", rest in "\\PC{0,40}") {
            let text = format!("{start}{rest}");
            prop_assert!(parse(&text).is_none_or(|event| event.class < XidClass::Deferred));
        }
    }
}
