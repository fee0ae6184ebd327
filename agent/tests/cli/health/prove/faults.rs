//! Wrong answers: which condemn, and for how long.

use cuda_stand_in::Fault;

use super::{EIGHT_PEERS, FOUR, ONE, Report, Rig, error};
use crate::node::Run;

const MEMORY: &str = "unhealthy GpuMemoryCorrupt/replace";
const MISCALCULATES: &str = "unhealthy GpuMiscalculates/replace";
const COPY: &str = "unhealthy GpuCopyCorrupt/replace";
const INCONCLUSIVE: &str = "unknown ProofInconclusive/unknown";

/// High enough that only the memory test reaches it.
fn stuck(bit: u8, value: bool) -> Fault {
    Fault::StuckBit {
        address: 200_003,
        bit,
        value,
    }
}

#[test]
fn a_bit_is_found_whichever_way_it_is_stuck() {
    for (bit, value) in [(0, false), (0, true), (5, false), (5, true)] {
        let report = Rig::new(FOUR).faulty(2, stuck(bit, value)).prove();
        let report = report.is(MEMORY).only_on(2).says("1 of ");
        report.says(&format!("in bits {:#x},", 1u64 << (24 + bit)));
    }
}

#[test]
fn every_aliased_address_line_is_found() {
    for line in 3..18 {
        let report = Rig::new(FOUR)
            .faulty(1, Fault::AliasedAddress { line })
            .prove()
            .only_on(1);
        assert!(
            report.summary().starts_with(MEMORY),
            "line {line}: {:#}",
            report.0
        );
    }
}

#[test]
fn one_wrong_sm_is_named_and_tried_again_in_a_fresh_process() {
    for (fault, test) in [
        (Fault::WrongFloat { sm: Some(9) }, "proof-arithmetic"),
        (Fault::WrongTensor { sm: Some(9) }, "proof-tensor"),
    ] {
        let rig = Rig::new(FOUR).computing(|cuda| {
            cuda.gpus[3].sms = vec![0, 1, 4, 9, 12];
            cuda.gpus[3].faults.push(fault);
        });
        let report = rig.prove().is(MISCALCULATES).only_on(3).says("on SM 9,");
        assert_eq!(report.status(test), "fail");
        assert_eq!([0, 1, 2, 3].map(|gpu| rig.starts(gpu)), [1, 1, 1, 2]);
    }
    let report = Rig::new(FOUR)
        .faulty(0, Fault::WrongInteger { sm: Some(1) })
        .prove();
    assert_eq!(report.only_on(0).status("proof-arithmetic"), "fail");
}

#[test]
fn corrupt_copies_are_laid_on_the_right_gpu() {
    Rig::new(FOUR)
        .faulty(1, Fault::CorruptHostCopy)
        .prove()
        .is(COPY)
        .only_on(1);
    for gpu in [0, 5] {
        let report = Rig::new(EIGHT_PEERS)
            .faulty(gpu, Fault::CorruptPeerCopy)
            .prove();
        report.is(COPY).only_on(gpu).says("14 of 56 ways");
    }
}

#[test]
fn two_bad_gpus_are_both_named() {
    let rig = Rig::new(EIGHT_PEERS).computing(|cuda| {
        cuda.gpus[2].faults.push(stuck(1, true));
        cuda.gpus[6].faults.push(Fault::WrongTensor { sm: None });
    });
    let report = rig
        .prove()
        .is("unhealthy GpuMemoryCorrupt/replace GpuMiscalculates/replace");
    report.says("GPU 2 ").says("GPU 6 ").says("all 30 ways");
}

#[test]
fn one_mig_instance_condemns_its_gpu() {
    let rig = Rig::with(EIGHT_PEERS, |machine| {
        for gpu in &mut machine.gpus {
            (gpu.mig, gpu.mig_instances) = (Some(true), vec![0, 0]);
        }
    });
    rig.faulty(9, stuck(2, false)).prove().is(MEMORY).only_on(4);
}

#[test]
fn a_lone_gpu_is_condemned_only_if_part_of_the_same_work_is_right() {
    let lone = |fault| Rig::new(ONE).faulty(0, fault).prove();
    lone(stuck(3, true)).is(MEMORY);
    lone(Fault::WrongFloat { sm: Some(1) }).is(MISCALCULATES);
    lone(Fault::WrongFloat { sm: None }).is(INCONCLUSIVE);
    lone(Fault::WrongTensor { sm: None }).is(INCONCLUSIVE);
}

#[test]
fn what_is_wrong_on_every_gpu_condemns_none() {
    for fault in [
        stuck(3, true),
        Fault::WrongFloat { sm: Some(1) },
        Fault::WrongTensor { sm: None },
        Fault::CorruptHostCopy,
        Fault::CorruptPeerCopy,
    ] {
        let rig = Rig::new(EIGHT_PEERS).all_faulty(fault);
        rig.prove().is(INCONCLUSIVE);
        rig.check().is("healthy");
    }
}

#[test]
fn a_driver_that_computes_nothing_does_not_pass() {
    for instance_type in [ONE, FOUR] {
        let report = Rig::new(instance_type)
            .all_faulty(Fault::ComputesNothing)
            .prove()
            .is(INCONCLUSIVE);
        for test in ["memory", "arithmetic", "tensor", "copies"] {
            assert_eq!(report.status(&format!("proof-{test}")), "unknown");
        }
    }
    // Here the copies work, so only the kernels' own answers can show it.
    Rig::new(ONE)
        .faulty(0, error("cuLaunchKernel", 0))
        .prove()
        .is(INCONCLUSIVE);
}

#[test]
fn a_wrong_answer_that_does_not_repeat_only_warns() {
    let rig = Rig::new(FOUR).computing(|cuda| {
        cuda.gpus[2].faults.push(Fault::WrongFloat { sm: Some(0) });
        cuda.gpus[2].faulty_processes = Some(1);
    });
    rig.prove().is("healthy WrongAnswerOnce/warn").only_on(2);
    rig.check().is("healthy");
}

#[test]
fn a_failure_stands_across_a_reboot_until_a_proof_passes_or_it_is_cleared() {
    let fail = |rig: Rig| {
        let rig = rig.faulty(3, Fault::WrongFloat { sm: Some(0) });
        rig.prove().is(MISCALCULATES);
        rig
    };
    let rig = fail(Rig::new(FOUR));
    rig.node
        .write("/proc/sys/kernel/random/boot_id", "another-boot\n");
    let starts = rig.starts(3);
    rig.check().is(MISCALCULATES).only_on(3);
    assert_eq!(rig.starts(3), starts, "`check` started CUDA");

    let rig = rig.faulty(3, error("cuDevicePrimaryCtxRetain", 999));
    let report = rig
        .prove()
        .is("unhealthy CudaFailed/unknown GpuMiscalculates/replace");
    report.says("in an earlier proof");
    let rig = rig.configured("ignore = ['GpuMiscalculates']");
    rig.check().is("healthy GpuMiscalculates/warn");

    let rig = rig.configured("").computing(|_| {});
    rig.prove().is("healthy");
    rig.check().is("healthy");

    let rig = fail(rig);
    Run::of(&mut rig.command(&["health", "clear"])).exits(0);
    rig.check().is("healthy");
}

#[test]
fn a_burn_in_ends_on_every_gpu_once_one_has_failed() {
    let rig = Rig::new(FOUR).faulty(3, Fault::WrongFloat { sm: Some(0) });
    let mut burn_in = rig.prove_command();
    let report = Report::of(burn_in.args(["--seconds", "86400"]));
    report.is(MISCALCULATES).only_on(3);
}

#[test]
fn a_damaged_record_is_named_until_a_proof_replaces_it() {
    let rig = Rig::new(ONE);
    rig.node
        .write("/var/lib/gpu-node-agent/health-proof.json", "{");
    rig.check()
        .is("healthy ProofNotFinished/warn")
        .says("health-proof.json is damaged");
    rig.prove().is("healthy");
    rig.check().is("healthy");
}
