//! Healthy machines pass, and each fault gives its own reason.

use std::os::unix::fs::PermissionsExt;

use nvml_stand_in::{Driver, Gpu, Machine, code};
use serde_json::json;

use super::{LIBRARY, Report, agent, check, check_command, configure, node, node_with};
use crate::node::{Node, Run};

const T4: &str = "g4dn.12xlarge";
const A10G: &str = "g5.12xlarge";
const A100: &str = "p4d.24xlarge";
const H100: &str = "p5.48xlarge";
const B200: &str = "p6-b200.48xlarge";

fn driver(machine: &mut Machine) -> &mut Driver {
    machine.driver.as_mut().unwrap()
}

fn with_efas(instance_type: &str, count: u8, change: impl FnOnce(&mut Machine)) -> Node {
    let mut machine = Machine::of_type(instance_type).with_efas(count);
    change(&mut machine);
    node_with(instance_type, &machine)
}

#[test]
fn healthy_machines_pass() {
    for (instance_type, gpus, efas, supported) in [
        (T4, 4, 1, "retired-pages"),
        (A10G, 4, 0, "row-remap"),
        // Twelve links, where later GPUs have eighteen.
        (A100, 8, 4, "nvlink"),
        (H100, 8, 32, "fabric"),
        // Its two other RDMA devices are not EFAs.
        (B200, 8, 8, "fabric"),
        ("m5.large", 0, 0, "gpu-count"),
    ] {
        let report = check(&with_efas(instance_type, efas, |_| {})).is("healthy");
        assert_eq!(report.status(supported), "pass", "{instance_type}");
        assert_eq!(report.0["gpus"].as_array().unwrap().len(), gpus);
        assert_eq!(
            report.0["efa_devices"].as_array().unwrap().len(),
            usize::from(efas)
        );
    }
}

#[test]
fn what_only_looks_like_a_fault_passes() {
    let mig = |gpu: &mut Gpu| (gpu.mig, gpu.links) = (Some(true), vec![false; 12]);
    check(&node(A100, |machine| machine.gpus.iter_mut().for_each(mig))).is("healthy");
    check(&node(H100, |machine| {
        machine.gpus[0].fabric.as_mut().unwrap().health_mask = 0x80;
        machine.gpus[1].fabric.as_mut().unwrap().health_mask = 0x11aa;
        machine.gpus[2].lifetime_uncorrected_ecc = 3;
        machine.gpus[3].remap.as_mut().unwrap().rows = 5;
        // A power cap and the driver's thermal limit.
        machine.gpus[4].clock_event_reasons = 0x24;
    }))
    .is("healthy");

    let mut one_h100 = Machine {
        switches: 0,
        ..Machine::h100()
    };
    one_h100.gpus.truncate(1);
    one_h100.gpus[0].links = vec![false; 18];
    one_h100.gpus[0].fabric.as_mut().unwrap().state = 1;
    check(&node_with("p5.4xlarge", &one_h100)).is("healthy");

    let mut slice = Machine::a10g(1);
    slice.gpus[0] = Gpu {
        name: "NVIDIA L4-3Q".into(),
        address: "0000:31:00.0".into(),
        pci_id: 0x27b8,
        ..Gpu::default()
    };
    check(&node_with("g6f.large", &slice)).is("healthy");
}

#[test]
fn each_fault_of_a_gpu_gives_its_own_reason() {
    type Case = (&'static str, fn(&mut Gpu), &'static str);
    let cases: [Case; 23] = [
        (
            T4,
            |gpu| gpu.error = Some(code::GPU_IS_LOST),
            "GpuLost/replace",
        ),
        (T4, |gpu| gpu.error = Some(28), "GpuLost/replace"),
        (
            T4,
            |gpu| gpu.error = Some(code::RESET_REQUIRED),
            "GpuResetRequired/reboot",
        ),
        (
            T4,
            |gpu| gpu.uncorrected_ecc = Some(2),
            "NvidiaDoubleBitError/reboot",
        ),
        (
            H100,
            |gpu| gpu.uncorrected_ecc = Some(1),
            "NvidiaDoubleBitError/deferred",
        ),
        (
            H100,
            |gpu| gpu.sram_threshold_exceeded = Some(true),
            "SramErrorThresholdExceeded/replace",
        ),
        (
            T4,
            |gpu| gpu.retired_pages.as_mut().unwrap().pending = true,
            "PageRetirementPending/deferred",
        ),
        (
            T4,
            |gpu| gpu.retired_pages.as_mut().unwrap().single_bit = 60,
            "RetiredPageLimitReached/replace",
        ),
        (
            A10G,
            |gpu| gpu.remap.as_mut().unwrap().pending = true,
            "RowRemapPending/deferred",
        ),
        (
            A10G,
            |gpu| gpu.remap.as_mut().unwrap().failed = true,
            "RowRemapFailed/replace",
        ),
        (
            B200,
            |gpu| gpu.repair_pending = Some(true),
            "GpuRepairPending/deferred",
        ),
        (
            B200,
            |gpu| gpu.recovery_action = Some(2),
            "GpuRecoveryRequired/reboot",
        ),
        (
            T4,
            |gpu| gpu.clock_event_reasons = 0x08,
            "HardwareSlowdown/transient",
        ),
        (
            T4,
            |gpu| gpu.clock_event_reasons = 0x48,
            "ThermalSlowdown/transient",
        ),
        (
            T4,
            |gpu| gpu.clock_event_reasons = 0x88,
            "PowerBrakeSlowdown/transient",
        ),
        (
            A100,
            |gpu| gpu.links[11] = false,
            "NvidiaNVLinkError/reboot",
        ),
        (
            B200,
            |gpu| gpu.links.fill(false),
            "NvidiaNVLinkError/reboot",
        ),
        (
            H100,
            |gpu| (gpu.fabric.as_mut().unwrap().state, gpu.links) = (2, vec![false; 18]),
            "FabricNotReady/transient",
        ),
        (
            H100,
            |gpu| gpu.fabric.as_mut().unwrap().status = 999,
            "FabricRegistrationFailed/reboot",
        ),
        (
            H100,
            |gpu| gpu.fabric.as_mut().unwrap().health_mask = 0xa9,
            "FabricDegraded/transient",
        ),
        (
            H100,
            |gpu| gpu.fabric.as_mut().unwrap().health_mask = 0xa6,
            "FabricRecovering/transient",
        ),
        (
            H100,
            |gpu| gpu.fabric.as_mut().unwrap().health_mask = 0x9a,
            "NvidiaFabricError/reboot",
        ),
        (
            B200,
            |gpu| gpu.fabric.as_mut().unwrap().health_mask = 0x4aa,
            "FabricMisconfigured/image",
        ),
    ];
    for (instance_type, fault, outcome) in cases {
        check(&node(instance_type, |machine| fault(&mut machine.gpus[2])))
            .is(&format!("unhealthy {outcome}"))
            .says("GPU 2");
    }
}

#[test]
fn three_of_four_gpus_fail_though_the_bus_and_nvml_agree() {
    let node = node_with(
        "g6e.12xlarge",
        &Machine::of_type("g6e.12xlarge").without_gpu(1),
    );
    check(&node)
        .is("unhealthy NvidiaDeviceCountMismatch/replace")
        .says("g6e.12xlarge has 4 GPUs, the PCI bus shows 3, NVML lists 3");
}

#[test]
fn without_a_metadata_service_the_bus_and_nvml_are_still_compared() {
    let node = node(T4, |machine| machine.gpus[1].hidden = true);
    Report::of(check_command(&node).env("AWS_EC2_METADATA_DISABLED", "true"))
        .is("unhealthy NvidiaDeviceCountMismatch/reboot")
        .says("without 0000:11:00.0");
    assert_eq!(node.metadata.requests().len(), 0);
}

#[test]
fn the_remedy_for_a_missing_driver_names_the_units_of_both_ami_layouts() {
    let node = node(T4, |machine| machine.driver = None);
    // Where the AMI holds two drivers, NVML is missing too until one has been chosen.
    let unchosen = Report::of(check_command(&node).env(LIBRARY, node.path("/absent.so")));
    for report in [check(&node), unchosen] {
        report
            .says("-u nvidia-driver-resolve -u nvidia-setup")
            .says("-u nvidia-kmod-load");
    }
}

#[test]
fn a_faulty_driver_is_the_images_fault_and_never_the_hardwares() {
    check(&node(T4, |machine| machine.driver = None)).is("unhealthy DriverNotLoaded/image");
    check(&node(T4, |machine| {
        driver(machine).library_version = "535.183.01".into();
        driver(machine).module_version = "535.161.07".into();
    }))
    .is("unhealthy DriverVersionMismatch/image")
    .says("library is 535.183.01 and the kernel module is 535.161.07");
    let old = Driver {
        module_version: "550.163.01".into(),
        library_version: "550.163.01".into(),
        open: true,
    };
    check(&node(B200, |machine| machine.driver = Some(old)))
        .is("unhealthy DriverTooOld/image")
        .says("B200 needs 570");
    check(&node(T4, |machine| {
        machine.gpus.iter_mut().for_each(|gpu| gpu.hidden = true)
    }))
    .is("unhealthy DriverStartedNoGpu/image");
    check(&node(A100, |machine| {
        machine
            .gpus
            .iter_mut()
            .for_each(|gpu| gpu.links.fill(false))
    }))
    .is("unhealthy NvLinksDisabled/image");
}

#[test]
fn the_wrong_kernel_module_is_named_with_the_gpu() {
    let mut machine = Machine::t4(8);
    driver(&mut machine).open = true;
    machine
        .gpus
        .iter_mut()
        .for_each(|gpu| (gpu.pci_id, gpu.hidden) = (0x1db5, true));
    let node = node_with("p3dn.24xlarge", &machine);
    node.write(
        "/dev/kmsg",
        "4,1,0,-;NVRM: GPU 0000:10:00.0: RmInitAdapter failed! (0x62:0x40:1770)\n",
    );
    check(&node)
        .is("unhealthy WrongKernelModule/image GpuInitFailed/warn")
        .says("the open kernel module is loaded, but the V100 needs the proprietary one");
}

#[test]
fn each_fault_of_efa_gives_its_own_reason() {
    check(&with_efas(A100, 4, |machine| machine.efas[1].bound = false))
        .is("unhealthy EfaDriverNotBound/image")
        .says("0000:a1:00.0");
    check(&with_efas(A100, 4, |machine| machine.efas[1].verbs = false))
        .is("unhealthy EfaVerbsDeviceMissing/image");
    check(&with_efas(A100, 4, |machine| machine.efas[1].p2p = false))
        .is("healthy GpuDirectUnavailable/warn");

    let node = with_efas(B200, 6, |_| {});
    configure(&node, "[efa]\nexpected_devices = 8");
    check(&node)
        .is("unhealthy EfaDeviceMissing/image")
        .says("6 EFA devices; expected 8");
    configure(&node, "[efa]\nexpected_devices = 32");
    check(&node).is("unhealthy EfaCountImpossible/image");
    configure(&node, "[efa]\nexpected_devices = 6");
    node.write("/proc/meminfo", "HugePages_Total:       0\n");
    node.write(
        "/proc/self/limits",
        "Max locked memory         8388608              8388608              bytes\n",
    );
    check(&node).is("healthy MemlockLimited/warn NoHugePages/warn");

    node.write("/proc/meminfo", "HugePages_Total:    5128\n");
    node.write(
        "/sys/fs/cgroup/runtime.slice/containerd.service/cgroup.procs",
        "812\n",
    );
    node.write(
        "/proc/812/limits",
        "Max locked memory         unlimited            unlimited            bytes\n",
    );
    check(&node).is("healthy");
}

#[test]
fn fi_info_is_asked_only_where_it_is_installed() {
    let node = with_efas(T4, 1, |_| {});
    assert_eq!(
        check(&node).is("healthy").status("efa-libfabric"),
        "unsupported"
    );
    let install = |script: &str| {
        let path = "/opt/amazon/efa/bin/fi_info";
        // Copied, since a file that this process wrote may still be open in another test's fork.
        let _ = std::fs::remove_file(node.path(path));
        node.write("/opt/amazon/efa/bin/fi_info.text", script);
        super::tool(
            std::process::Command::new("cp")
                .arg(node.path("/opt/amazon/efa/bin/fi_info.text"))
                .arg(node.path(path)),
        );
        std::fs::set_permissions(node.path(path), PermissionsExt::from_mode(0o755)).unwrap();
    };
    install("#!/bin/sh\n[ \"$1 $2\" = '-p efa' ]");
    assert_eq!(check(&node).is("healthy").status("efa-libfabric"), "pass");
    install("#!/bin/sh\nexit 61");
    check(&node).is("unhealthy EfaProviderMissing/image");
}

#[test]
fn this_boots_kernel_log_counts_until_it_is_cleared() {
    let node = node(T4, |_| {});
    let mut log = String::from("4,1,0,-;NVRM: Xid (PCI:0000:10:00): 45, pid=7, name=train, Ch 0\n");
    log += "12,2,0,-;NVRM: Xid (PCI:0000:10:00): 79, written by a program\n";
    node.write("/dev/kmsg", &log);
    check(&node).is("healthy");

    log += "4,3,0,-;NVRM: Xid (PCI:0000:11:00): 48, An uncorrectable double bit error\n";
    node.write("/dev/kmsg", &log);
    check(&node)
        .is("unhealthy NvidiaXID48Error/reboot")
        .says("GPU 0000:11:00");

    configure(&node, "[health.xids]\n45 = 'replace'\n48 = 'application'");
    check(&node).is("unhealthy NvidiaXID45Error/replace");
    configure(&node, "[health]\nignore = ['NvidiaXID48Error']");
    check(&node).is("healthy NvidiaXID48Error/warn");

    configure(&node, "");
    node.run(&["health", "clear"]).exits(0);
    check(&node).is("healthy");
    node.write(
        "/dev/kmsg",
        log + "4,4,0,-;NVRM: Xid (PCI:0000:11:00): 48, again\n",
    );
    check(&node).is("unhealthy NvidiaXID48Error/reboot");
}

#[test]
fn bad_settings_name_their_line() {
    let node = node(T4, |_| {});
    for (setting, cause) in [
        ("[health]\non_failure = 'cordon'", "quarantine"),
        ("[health]\nprobe_timeout_seconds = 600", "from 1 to 55"),
        ("[health]\ninterval_seconds = 0", "from 1 to 3600"),
        ("[health]\ncondition = 'Ready'", "another meaning"),
        ("[health.xids]\nxid79 = 'info'", "not a code"),
        ("[health.xids]\n79 = 'fatal'", "replace"),
    ] {
        configure(&node, setting);
        node.run(&["check"])
            .exits(2)
            .says("config.toml, line 2")
            .says(cause);
    }
}

#[test]
fn the_table_says_what_was_seen_and_what_to_do() {
    let node = node(A10G, |machine| {
        machine.gpus[3].remap.as_mut().unwrap().failed = true
    });
    let run = Run::of(agent(&node).arg("check")).exits(1);
    insta::assert_snapshot!(run.stdout);
    assert_eq!(
        check(&node).0["gpus"][3],
        json!({"index": 3, "name": "NVIDIA A10G", "uuid": "GPU-00000000-0000-4000-8000-000000000004", "pci": "0000:13:00", "memory_mib": 23028, "mig": false})
    );
}
