//! Healthy machines, however slow, busy or divided.

use std::ops::Range;

use cuda_stand_in::{Fault, Machine as Cuda};
use fastrand::Rng;

use super::{EIGHT_PEERS, FOUR, ONE, Report, Rig, error};
use crate::node::Run;

#[test]
fn eight_gpus_pass_each_in_its_own_process_and_leave_nothing_behind() {
    let rig = Rig::new(EIGHT_PEERS);
    let report = rig.prove().is("healthy").says("all 56 ways");
    assert!(
        report
            .checks()
            .iter()
            .all(|check| check["status"] == "pass")
    );
    assert_eq!(report.checks().len(), 6);
    assert!((0..8).all(|gpu| rig.starts(gpu) == 1));
    for (figures, gpu) in report.0["figures"]
        .as_array()
        .unwrap()
        .iter()
        .zip(&rig.machine.gpus)
    {
        assert_eq!(
            (&figures["uuid"], &figures["sms"]),
            (&gpu.uuid().into(), &2.into())
        );
        // The stand-in's clock gives each byte of a copy a nanosecond.
        for way in ["from_host", "to_host", "to_peer"] {
            let rate = figures[format!("{way}_gb_per_second")].as_f64().unwrap();
            assert!((rate - 1.0).abs() < 0.01, "{figures}");
        }
    }
    assert!(
        !rig.node
            .path("/var/lib/gpu-node-agent/health-proof.json")
            .exists()
    );
}

#[test]
fn the_table_has_the_checks_and_the_figures() {
    let rig = Rig::new(FOUR).faulty(3, Fault::WrongTensor { sm: Some(1) });
    insta::assert_snapshot!(Run::of(&mut rig.command(&["prove"])).exits(1).stdout);
}

#[test]
fn a_slow_gpu_or_an_idle_sm_only_warns() {
    let rig = Rig::new(FOUR).computing(|cuda| cuda.gpus[2].slowdown = 4);
    rig.prove()
        .is("healthy GpuSlow/warn")
        .only_on(2)
        .says("memory at 25%");
    let rig = rig.faulty(1, Fault::IdleSm { sm: 1 });
    rig.prove().is("healthy ProofMissedSms/warn").only_on(1);
}

#[test]
fn a_gpu_in_use_is_skipped_and_named() {
    let rig = Rig::with(EIGHT_PEERS, |machine| machine.gpus[4].processes = 2);
    rig.prove()
        .is("healthy GpuInUse/warn")
        .only_on(4)
        .says("in use by 2 processes");
    let uuid = rig.machine.gpus[4].uuid();
    assert!(!Cuda::starts(&rig.scenario()).concat().contains(&uuid));

    // NVML may list no process all the same.
    let rig = Rig::new(FOUR).computing(|cuda| cuda.gpus[1].used_bytes = 200 << 10);
    rig.prove().is("healthy GpuInUse/warn").only_on(1);
    let rig = rig.faulty(1, error("cuDevicePrimaryCtxRetain", 46));
    rig.prove().is("unknown GpuInUse/unknown").only_on(1);

    let rig = Rig::with(ONE, |machine| machine.gpus[0].processes = 1);
    rig.prove()
        .is("unknown GpuInUse/warn ProofNotFinished/unknown");
}

#[test]
fn each_idle_mig_instance_is_proved() {
    let rig = Rig::with(EIGHT_PEERS, |machine| {
        (machine.gpus[0].mig, machine.gpus[0].mig_instances) = (Some(true), vec![0, 1, 0]);
        machine.gpus[1].mig = Some(true);
    });
    let report = rig
        .prove()
        .is("healthy GpuInUse/warn")
        .says("it has no instance")
        .says("all 30 ways");
    let tested = report.0["figures"].to_string();
    let is_tested = [0, 1, 2].map(|index| tested.contains(&rig.machine.gpus[0].mig_uuid(index)));
    assert_eq!(is_tested, [true, false, true]);
}

#[test]
fn a_burn_in_goes_on_and_still_finds_a_fault() {
    let burn = |rig: &Rig, seconds| Report::of(rig.prove_command().args(["--seconds", seconds]));
    // Longer than the driver's time limit, which counts from its last answer.
    let rig = Rig::new(ONE).configured("probe_timeout_seconds = 10");
    let started = std::time::Instant::now();
    burn(&rig, "11").is("healthy");
    assert!(started.elapsed().as_secs() >= 11);
    let rig = rig.faulty(0, Fault::WrongFloat { sm: Some(0) });
    burn(&rig, "86400").is("unhealthy GpuMiscalculates/replace");
}

/// Returns whether every GPU was idle, and so had to pass.
fn healthy_run(seed: u64) -> bool {
    let mut random = Rng::with_seed(seed);
    let types = [
        ONE,
        ONE,
        ONE,
        ONE,
        ONE,
        "g4dn.xlarge",
        "g6e.xlarge",
        FOUR,
        FOUR,
        EIGHT_PEERS,
    ];
    let (instance_type, is_busy) = (types[random.usize(..types.len())], random.u8(..4) == 0);
    let rig = Rig::with(instance_type, |machine| {
        for gpu in &mut machine.gpus {
            gpu.processes = (is_busy && random.u8(..4) == 0).into();
            if gpu.mig.is_some() && random.u8(..8) == 0 {
                (gpu.mig, gpu.mig_instances) = (Some(true), vec![0; random.usize(1..3)]);
            }
        }
    });
    let rig = rig.computing(|cuda| {
        cuda.seed = seed;
        for gpu in &mut cuda.gpus {
            gpu.sms = (0..random.u32(1..4)).map(|sm| sm * 3 + 1).collect();
            gpu.memory_bytes = random.u64(200 << 10..400 << 10);
            gpu.used_bytes = random.u64(..gpu.memory_bytes / if is_busy { 1 } else { 4 });
            gpu.slowdown = [1, 1, 1, 3, 50, 5000][random.usize(..6)];
            gpu.peers |= random.bool();
            if is_busy && random.u8(..4) == 0 {
                let (function, code) =
                    [("cuDevicePrimaryCtxRetain", 46), ("cuMemAlloc", 2)][random.usize(..2)];
                gpu.faults.push(error(function, code));
            }
        }
    });
    let report = rig.prove();
    let allowed = [
        "Passed",
        "NotSupported",
        "GpuSlow",
        "GpuInUse",
        "ProofNotFinished",
    ];
    for check in report.checks() {
        let reasons = &allowed[..if is_busy { 5 } else { 3 }];
        let is_allowed =
            check["status"] != "fail" && reasons.contains(&check["reason"].as_str().unwrap());
        assert!(is_allowed, "seed {seed}: {:#}", report.0);
    }
    !is_busy
}

fn healthy_runs(seeds: Range<u64>) {
    let first: u64 = std::env::var("PROOF_SEED").map_or(0, |seed| seed.parse().unwrap());
    let idle = seeds.filter(|seed| healthy_run(first + seed)).count();
    assert!((300..450).contains(&idle), "{idle}");
}

#[test]
fn five_hundred_seeded_healthy_machines_are_not_condemned() {
    healthy_runs(0..500);
}

#[test]
fn five_hundred_more_seeded_healthy_machines_are_not_condemned() {
    healthy_runs(500..1000);
}
