//! Errors, hangs and crashes of the driver.

use cuda_stand_in::Fault;
use nvml_stand_in::Machine;

use super::{EIGHT_PEERS, FOUR, LIBRARY, ONE, Report, Rig, error};
use crate::node::eventually;

#[test]
fn only_a_mismatch_or_a_fabric_that_stays_unready_is_the_images_fault() {
    for (code, reason) in [
        (803, "CudaDriverMismatch"),
        (804, "CudaDriverMismatch"),
        (802, "CudaNotReady"),
        (919, "CudaNotReady"),
    ] {
        let rig = Rig::new(FOUR)
            .configured("wait_seconds = 1")
            .all_faulty(error("cuInit", code));
        let report = rig.prove().is(&format!("unhealthy {reason}/image"));
        assert_eq!(report.says(&format!("CUDA error {code}")).checks().len(), 1);
    }
}

#[test]
fn a_fabric_that_gets_ready_is_waited_for() {
    let rig = Rig::new(ONE).computing(|cuda| {
        cuda.gpus[0].faults.push(error("cuInit", 802));
        cuda.gpus[0].faulty_processes = Some(3);
    });
    rig.prove().is("healthy");
    assert_eq!(rig.starts(0), 4);
}

#[test]
fn any_other_error_in_starting_or_loading_could_not_tell() {
    let starting = [34, 36, 100, 102, 304, 999, 12345].map(|code| ("cuInit", code));
    let loading = [200, 209, 218, 221, 222, 223].map(|code| ("cuModuleLoadDataEx", code));
    let running = [226, 700, 719].map(|code| ("cuCtxSynchronize", code));
    for (function, code) in [&starting[..], &loading, &running].concat() {
        for rig in [Rig::new(ONE), Rig::new(FOUR)] {
            let report = rig
                .faulty(0, error(function, code))
                .prove()
                .is("unknown CudaFailed/unknown");
            report
                .only_on(0)
                .says(&format!("{function} gave CUDA error {code}"));
        }
    }
}

#[test]
fn an_uncorrectable_error_condemns_its_gpu() {
    let condemned = "unhealthy CudaUncorrectableError/reboot";
    for function in ["cuDevicePrimaryCtxRetain", "cuCtxSynchronize"] {
        let rig = Rig::new(FOUR).faulty(2, error(function, 214));
        rig.prove()
            .is(condemned)
            .only_on(2)
            .says("CUDA error 214 (CUDA_ERROR_ECC_UNCORRECTABLE)");
    }
    let rig = Rig::new(EIGHT_PEERS).faulty(6, error("cuMemcpyPeer", 220));
    rig.prove().is(condemned).says("to GPU 6 ");
    for instance_type in [ONE, FOUR] {
        Rig::new(instance_type)
            .all_faulty(error("cuInit", 214))
            .prove()
            .is("unknown CudaFailed/unknown");
    }
}

#[test]
fn an_error_that_does_not_repeat_only_warns() {
    let rig = Rig::new(ONE).computing(|cuda| {
        cuda.gpus[0].faults.push(error("cuLaunchKernel", 719));
        cuda.gpus[0].faulty_processes = Some(1);
    });
    rig.prove().is("healthy CudaFailed/warn").says("719");
}

#[test]
fn a_hang_is_placed_on_its_gpu_and_condemns_nothing() {
    let rig = Rig::new(FOUR)
        .configured("probe_timeout_seconds = 3")
        .faulty(1, Fault::HangingKernel);
    let report = eventually("the other GPUs to be in time", || {
        Some(rig.prove()).filter(|report| report.0["figures"].as_array().unwrap().len() == 3)
    });
    let report = report.is("unknown ProofNotFinished/unknown").only_on(1);
    report.says("while testing memory, CUDA gave no answer within 3 s");
}

#[test]
fn a_crash_or_a_missing_library_could_not_tell() {
    let crash = Fault::Crash {
        function: "cuModuleLoadDataEx".into(),
    };
    let rig = Rig::new(FOUR).faulty(3, crash);
    rig.prove()
        .is("unknown ProofNotFinished/unknown")
        .only_on(3)
        .says("while loading the kernels");
    let report = Report::of(
        rig.prove_command()
            .env(LIBRARY, rig.node.path("/absent.so")),
    );
    assert_eq!(
        report
            .is("unknown CudaUnavailable/unknown")
            .says("absent.so")
            .checks()
            .len(),
        1
    );
}

#[test]
fn without_nvml_it_could_not_tell_and_without_a_gpu_there_is_nothing_to_prove() {
    Rig::with(ONE, |machine| machine.driver = None)
        .prove()
        .is("unknown ProofNotFinished/unknown");
    let rig = Rig::new(FOUR);
    let mut fewer = rig.machine.clone();
    fewer.gpus.pop();
    let scenario = serde_json::to_vec(&fewer).unwrap();
    std::fs::write(Machine::scenario(rig.node.root()), scenario).unwrap();
    rig.prove()
        .is("unknown ProofNotFinished/unknown")
        .says("only 3 of the 4 GPUs");
    assert_eq!(
        Rig::new("m5.large").prove().is("healthy").status("proof"),
        "unsupported"
    );
}
