//! What the driver and the switches ask for, through NVML and in the kernel log.

use std::fmt::Write;

use super::{Report, check, node};

const H100: &str = "p5.48xlarge";
const ACTIONS: [(u32, &str); 6] = [
    (1, "reboot"),
    (2, "reboot"),
    (3, "transient"),
    (4, "deferred"),
    (6, "reboot"),
    (7, "reboot"),
];

fn after_log(lines: &[String]) -> Report {
    let (node, mut log) = (node(H100, |_| {}), String::new());
    for (sequence, line) in lines.iter().enumerate() {
        writeln!(log, "4,{sequence},0,-;{line}").unwrap();
    }
    node.write("/dev/kmsg", log);
    check(&node)
}

fn changed(from: u32, to: u32) -> String {
    format!(
        "NVRM: Xid (PCI:0000:10:00): 154, GPU recovery action changed from {from:#x} (A) to {to:#x} (B)"
    )
}

#[test]
fn a_recovery_action_has_one_class_from_nvml_and_from_xid_154() {
    let asked = |action| {
        check(&node(H100, |machine| {
            machine.gpus[0].recovery_action = Some(action)
        }))
    };
    for (action, class) in ACTIONS {
        asked(action).is(&format!("unhealthy GpuRecoveryRequired/{class}"));
        after_log(&[changed(0, action)]).is(&format!("unhealthy NvidiaXID154Error/{class}"));
        after_log(&[changed(0, action), changed(action, 0)]).is("healthy");
    }
    asked(5).is("healthy GpuRecoveryRequired/warn");
    asked(8).is("healthy UnknownRecoveryAction/warn");
    after_log(&[changed(0, 3), changed(3, 5)]).is("healthy NvidiaXID154Warning/warn");
}

#[test]
fn an_sxid_that_does_not_say_how_grave_it_is_still_counts() {
    let sxid = |text: &str| format!("nvidia-nvswitch0: SXid (PCI:0000:80:1a.0): {text}");
    after_log(&[sxid("26006, SOE HALTED")]).is("healthy NvidiaSXID26006Warning/warn");
    after_log(&[sxid("23001, ingress fault")]).is("unhealthy NvidiaSXID23001Error/reboot");
    after_log(&[
        sxid("22013, Non-fatal, Link 12 Minion Link DLREQ interrupt"),
        sxid("22013, Severity 0 Engine instance 12 Sub-engine instance 00"),
        sxid("22013, Data {0x00000000, 0x00000000}"),
    ])
    .is("healthy");
}
