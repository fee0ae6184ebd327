//! What connects GPUs is judged by what the model and the instance type should have.

use nvml_stand_in::{Fabric, Gpu, Machine, code};

use super::{Report, check, node, node_with};

const V100: &str = "p3dn.24xlarge";
const A100: &str = "p4d.24xlarge";
const BOARDS: [&str; 4] = [
    "p5.48xlarge",
    "p5en.48xlarge",
    "p6-b200.48xlarge",
    "p6-b300.48xlarge",
];
const RACKS: [&str; 2] = ["p6e-gb200.36xlarge", "p6e-gb300.36xlarge"];

fn with_fabric() -> impl Iterator<Item = &'static str> {
    BOARDS.into_iter().chain(RACKS)
}

fn with_links() -> impl Iterator<Item = &'static str> {
    with_fabric().chain([V100, A100])
}

fn fabric(gpu: &mut Gpu) -> &mut Fabric {
    gpu.fabric.as_mut().unwrap()
}

fn on_all(instance_type: &str, change: impl Fn(&mut Gpu)) -> Report {
    check(&node(instance_type, |machine| {
        machine.gpus.iter_mut().for_each(change)
    }))
}

fn on_one(instance_type: &str, change: impl Fn(&mut Gpu)) -> Report {
    check(&node(instance_type, |machine| change(&mut machine.gpus[2])))
}

#[test]
fn every_kind_of_healthy_machine_passes() {
    for instance_type in with_links() {
        let report = on_all(instance_type, |_| {}).is("healthy");
        assert_eq!(report.status("nvlink"), "pass", "{instance_type}");
    }
    for instance_type in with_fabric() {
        let report = on_all(instance_type, |gpu| fabric(gpu).summary = None).is("healthy");
        assert_eq!(
            report.status("fabric"),
            "pass",
            "an older driver on {instance_type}"
        );
        let mig = |gpu: &mut Gpu| {
            (gpu.mig, gpu.links) = (Some(true), Vec::new());
            fabric(gpu).state = 0;
        };
        on_all(instance_type, mig).is("healthy");
        on_one(instance_type, mig).is("healthy");
    }
}

#[test]
fn a_rack_is_judged_by_what_it_should_have_and_runs_no_fabric_manager() {
    for rack in RACKS {
        assert_eq!(on_all(rack, |_| {}).status("fabric-manager"), "absent");
        on_all(rack, |gpu| fabric(gpu).state = 0).is("unhealthy FabricNotReady/transient");
        on_all(rack, |gpu| gpu.fabric = None).is("unhealthy FabricNotReady/transient");
        on_all(rack, |gpu| fabric(gpu).health_mask = 0x21aa)
            .is("unhealthy FabricMisconfigured/image")
            .says("no partition");
        on_all(rack, |gpu| gpu.links.fill(false)).is("unhealthy NvLinksDisabled/image");
        check(&node_with(rack, &Machine::of_type(rack).without_gpu(1)))
            .is("unhealthy NvidiaDeviceCountMismatch/replace");
    }
}

#[test]
fn the_health_summary_counts_where_the_mask_says_nothing() {
    for instance_type in with_fabric() {
        on_one(instance_type, |gpu| fabric(gpu).summary = Some(2))
            .is("unhealthy FabricUnhealthy/transient");
        on_one(instance_type, |gpu| fabric(gpu).summary = Some(3))
            .is("unhealthy FabricDegraded/transient");
    }
}

#[test]
fn one_gpu_without_its_links_is_at_fault() {
    let faults: [fn(&mut Gpu); 3] = [
        |gpu| gpu.links.clear(),
        |gpu| gpu.links.truncate(4),
        |gpu| gpu.links.fill(false),
    ];
    for instance_type in with_links() {
        for fault in faults {
            on_one(instance_type, fault)
                .is("unhealthy NvidiaNVLinkError/reboot")
                .says("GPU 2");
        }
    }
    on_one(BOARDS[2], |gpu| {
        (fabric(gpu).health_mask, gpu.links[3]) = (0xa9, false)
    })
    .is("unhealthy FabricDegraded/transient NvidiaNVLinkError/reboot");
}

#[test]
fn one_gpu_that_fails_to_register_is_at_fault_and_all_of_them_are_not() {
    for instance_type in with_fabric() {
        let failed = |gpu: &mut Gpu| fabric(gpu).status = 999;
        on_one(instance_type, failed).is("unhealthy FabricRegistrationFailed/reboot");
        on_all(instance_type, failed).is("unhealthy FabricRegistrationFailed/image");
        let absent = |gpu: &mut Gpu| fabric(gpu).state = 0;
        on_one(instance_type, absent).is("unhealthy FabricRegistrationFailed/reboot");
        on_all(instance_type, absent).is("unhealthy FabricNotReady/transient");
    }
}

#[test]
fn what_a_whole_fleet_could_share_condemns_no_node() {
    on_all(RACKS[0], |gpu| gpu.links[7] = false).is("unhealthy NvidiaNVLinkError/transient");
    for instance_type in with_links() {
        on_all(instance_type, |gpu| gpu.links.truncate(4)).is("healthy UnexpectedLinkCount/warn");
    }
    for switches in [0, 3, 6] {
        check(&node(BOARDS[0], |machine| machine.switches = switches))
            .is("healthy UnexpectedSwitchCount/warn");
    }
}

#[test]
fn links_that_could_not_be_read_are_not_links_that_are_down() {
    on_one(BOARDS[0], |gpu| gpu.error = Some(code::UNKNOWN)).is("unknown NvmlCallFailed/unknown");
    for function in ["nvmlDeviceGetNvLinkState", "nvmlDeviceGetGpuFabricInfoV"] {
        on_one(RACKS[0], |gpu| {
            gpu.failing = [(function.into(), code::UNKNOWN)].into()
        })
        .is("unknown NvmlCallFailed/unknown");
    }
}

#[test]
fn the_links_of_one_gpu_or_of_part_of_a_board_are_not_judged() {
    let mut lone = Machine {
        switches: 0,
        ..Machine::h100()
    };
    lone.gpus.truncate(1);
    lone.gpus[0].links[..9].fill(false);
    fabric(&mut lone.gpus[0]).state = 2;
    for instance_type in ["p5.4xlarge", "p9.unheard-of"] {
        check(&node_with(instance_type, &lone)).is("healthy");
    }
    let mut half = Machine::v100();
    half.gpus.truncate(4);
    half.gpus[1].links[..2].fill(false);
    check(&node_with("p3.8xlarge", &half)).is("healthy");
}

#[test]
fn the_newest_models_have_their_driver_and_module_rules() {
    for (instance_type, needs) in [
        ("g7.12xlarge", "RTX PRO 4500 needs 595"),
        ("g7e.2xlarge", "RTX PRO 6000 needs 575"),
        ("p6e-gb300.36xlarge", "GB300 needs 580"),
    ] {
        let mut machine = Machine::of_type(instance_type);
        check(&node_with(instance_type, &machine)).is("healthy");
        check(&node_with(
            instance_type,
            &machine.clone().with_driver("570.172.08"),
        ))
        .is("unhealthy DriverTooOld/image")
        .says(needs);
        machine.driver.as_mut().unwrap().open = false;
        machine.gpus.iter_mut().for_each(|gpu| gpu.hidden = true);
        check(&node_with(instance_type, &machine)).is("unhealthy WrongKernelModule/image");
    }
}

#[test]
fn a_g7_passes_on_driver_580_only_if_that_has_started_its_gpu() {
    let mut machine = Machine::of_type("g7.2xlarge").with_driver("580.178.04");
    check(&node_with("g7.2xlarge", &machine)).is("healthy");
    machine.gpus[0].hidden = true;
    check(&node_with("g7.2xlarge", &machine)).is("unhealthy DriverTooOld/image");
}
