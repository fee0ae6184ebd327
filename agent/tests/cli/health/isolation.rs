//! Whatever the library or the driver does costs one child process, and is
//! never taken for a hardware fault.

use std::fs::File;
use std::path::Path;
use std::process::{Command, Stdio};

use nvml_stand_in::{Machine, code};
use serde_json::{Value, json};
use stand_ins::Instance;

use super::{LIBRARY, Report, agent, check, check_command, configure, node, tool};
use crate::node::{Node, eventually};

const ONE_GPU: &str = "g4dn.xlarge";

/// The processes that have initialised NVML.
fn callers(node: &Node) -> Vec<String> {
    let noted = std::fs::read_to_string(node.path("/nvml.json.callers")).unwrap_or_default();
    noted.lines().map(str::to_owned).collect()
}

fn has_ended(pid: &str) -> bool {
    let status = std::fs::read_to_string(Path::new("/proc").join(pid).join("status"));
    status.map_or(true, |status| status.contains("zombie"))
}

#[test]
fn the_agents_own_failures_are_unknown() {
    check(&node(ONE_GPU, |machine| {
        machine.init_error = Some(code::UNKNOWN)
    }))
    .is("unknown NvmlFailed/unknown");
    check(&node(ONE_GPU, |machine| {
        machine.gpus[0].error = Some(code::NO_PERMISSION)
    }))
    .is("unknown NvmlCallFailed/unknown");
    check(&node(ONE_GPU, |machine| {
        machine.crash_in = Some("nvmlDeviceGetName".into())
    }))
    .is("unknown ProbeCrashed/unknown")
    .says("while reading GPU 0");
    let node = node(ONE_GPU, |_| {});
    Report::of(check_command(&node).env(LIBRARY, node.path("/absent.so")))
        .is("unknown NvmlUnavailable/unknown")
        .says("absent.so");
}

#[test]
fn a_hang_is_reported_and_its_child_killed() {
    let node = node(ONE_GPU, |machine| {
        machine.hang_in = Some("nvmlDeviceGetTotalEccErrors".into())
    });
    configure(&node, "[health]\nprobe_timeout_seconds = 1");
    eventually("a probe to get as far as the hang", || {
        let report = check(&node).is("unknown DriverHung/unknown");
        report
            .0
            .to_string()
            .contains("while reading GPU 0")
            .then_some(())
    });
    eventually("the child to end", || {
        callers(&node)
            .iter()
            .all(|pid| has_ended(pid))
            .then_some(())
    });
}

#[test]
fn a_complete_sample_counts_though_nvml_does_not_shut_down() {
    let node = node(ONE_GPU, |machine| {
        machine.hang_in = Some("nvmlShutdown".into());
        machine.gpus[0].uncorrected_ecc = Some(1);
    });
    check(&node).is("unhealthy NvidiaDoubleBitError/reboot");
    let child = callers(&node).pop().unwrap();
    eventually("the child to end", || has_ended(&child).then_some(()));
}

#[test]
fn a_child_does_not_outlive_a_killed_agent() {
    let node = node(ONE_GPU, |machine| {
        machine.hang_in = Some("nvmlInit_v2".into())
    });
    let mut agent = check_command(&node).stdout(Stdio::null()).spawn().unwrap();
    let child = eventually("the child", || callers(&node).pop());
    agent.kill().unwrap();
    agent.wait().unwrap();
    eventually("the child to end", || has_ended(&child).then_some(()));
}

#[test]
fn while_one_probe_is_stuck_no_other_enters_the_driver() {
    let node = node(ONE_GPU, |_| {});
    configure(&node, "[health]\nprobe_timeout_seconds = 1");
    // As a child in uninterruptible sleep would, the test holds the lock through every kill.
    node.write("/run/gpu-node-agent/nvml-sample.lock", "");
    let stuck = File::open(node.path("/run/gpu-node-agent/nvml-sample.lock")).unwrap();
    stuck.lock().unwrap();
    for _ in 0..2 {
        check(&node).is("unknown DriverHung/unknown");
    }
    assert_eq!(callers(&node), [""; 0]);

    stuck.unlock().unwrap();
    configure(&node, "");
    check(&node).is("healthy");
}

#[test]
fn a_library_with_three_functions_on_a_bare_root_passes() {
    let node = Node::new(Instance::of_type(ONE_GPU));
    node.write(
        "/small.c",
        r#"#include <stdio.h>
           int nvmlInit_v2(void) { printf("chatter without a line break"); fflush(stdout); return 0; }
           int nvmlDeviceGetCount_v2(unsigned *count) { *count = 1; return 0; }
           int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **device) { *device = (void *)8; return 0; }"#,
    );
    tool(
        Command::new("cc")
            .current_dir(node.root())
            .args(["-shared", "-fPIC", "-o", "small.so", "small.c"]),
    );
    let report =
        Report::of(check_command(&node).env(LIBRARY, node.path("/small.so"))).is("healthy");
    assert_eq!(
        [report.status("gpu-count"), report.status("ecc")],
        ["pass", "unsupported"]
    );
}

#[test]
fn an_instance_without_gpus_needs_no_nvml() {
    let node = super::node_with("m5.large", &Machine::no_gpu());
    check(&node).is("healthy");
    assert_eq!(callers(&node), [""; 0]);
    Report::of(
        check_command(&node)
            .env(LIBRARY, "absent.so")
            .env("AWS_EC2_METADATA_DISABLED", "true"),
    )
    .is("healthy");
}

/// What the child reports of each GPU.
fn sampled(node: &Node) -> Vec<Value> {
    let lines = tool(agent(node).args(["nvml-child", "sample"]));
    let done = lines.lines().find(|line| line.starts_with("{\"Done\""));
    let done: Value = serde_json::from_str(done.unwrap()).unwrap();
    done["Done"]["Ok"]["gpus"].as_array().unwrap().clone()
}

#[test]
fn processes_instances_and_serials_are_read_and_never_judged() {
    let mut machine = Machine::a100();
    machine.gpus[0].processes = 2;
    machine.gpus[1].processes = 500;
    (machine.gpus[2].mig, machine.gpus[2].mig_instances) = (Some(true), vec![0, 3]);
    for (index, error) in [(3, code::NO_PERMISSION), (4, code::UNKNOWN)] {
        let gpu = &mut machine.gpus[index];
        (gpu.mig, gpu.mig_instances) = (Some(true), vec![1]);
        for function in [
            "nvmlDeviceGetSerial",
            "nvmlDeviceGetComputeRunningProcesses_v3",
            "nvmlDeviceGetMigDeviceHandleByIndex",
        ] {
            gpu.failing.insert(function.into(), error);
        }
    }
    let node = super::node_with("p4d.24xlarge", &machine);
    check(&node).is("healthy");
    let gpus = sampled(&node);
    let processes: Value = gpus.iter().map(|gpu| gpu["processes"].clone()).collect();
    assert_eq!(processes, json!([2, 500, 3, null, null, 0, 0, 0]));
    let uuid = |index| machine.gpus[2].mig_uuid(index);
    assert_eq!(
        gpus[2]["mig_instances"],
        json!([{"uuid": uuid(0), "processes": 0}, {"uuid": uuid(1), "processes": 3}])
    );
    assert_eq!(gpus[0]["serial"], machine.gpus[0].serial());
    assert_eq!(gpus[4]["serial"], Value::Null);
}

#[test]
fn each_generations_error_counters_are_read_link_by_link() {
    for (instance_type, field, counter, link) in [
        ("p5.48xlarge", 161, "LinkReplays", json!(5)),
        ("p4d.24xlarge", 163, "LinkCrcErrors", json!(5)),
        ("p6-b200.48xlarge", 215, "LinkRecoveries", json!(5)),
        ("p3dn.24xlarge", 52, "LinkReplays", Value::Null),
    ] {
        let node = node(instance_type, |machine| {
            machine.gpus[1].link_errors = vec![(field, 5, 1 << 40)];
            machine.gpus[1].pcie_replays = Some(70_000);
        });
        // What has been counted before says nothing of now.
        check(&node).is("healthy");
        let gpu = sampled(&node).remove(1);
        let counts = gpu["error_counts"].as_array().unwrap().iter();
        let counts: Value = counts.filter(|it| it["value"] != 0).cloned().collect();
        let expected = json!([
            {"counter": counter, "link": link, "value": 1u64 << 40},
            {"counter": "PcieReplays", "link": null, "value": 70_000},
        ]);
        assert_eq!((counts, &gpu["pcie"]), (expected, &json!([4, 16])));
    }
}
