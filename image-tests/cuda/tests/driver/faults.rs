//! The faults of memory, copies and calls.

use std::os::unix::process::ExitStatusExt;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use cuda_stand_in::Fault;
use cuda_stand_in::exports::*;

use crate::caller::*;

fn ones(address: u64, bytes: usize) -> u32 {
    download::<u8>(address, bytes)
        .iter()
        .map(|byte| byte.count_ones())
        .sum()
}

#[test]
fn memory_faults_lie_at_physical_addresses() {
    let stuck = Fault::StuckBit {
        address: 258,
        bit: 3,
        value: true,
    };
    on(&faulty(&[stuck, Fault::AliasedAddress { line: 1 }]), || {
        let (first, second) = (holding(&[0_u8; 4]), holding(&[0_u8; 4]));
        assert_eq!(download::<u8>(first, 4), [0; 4]);
        assert_eq!(download::<u8>(second, 4), [0, 0, 8, 0]);
        enter(1);
        assert_eq!(
            download::<u8>(holding(&[1_u8, 2, 3, 4, 5]), 5),
            [3, 4, 3, 4, 5]
        );
    });
}

#[test]
fn large_copies_lose_a_bit() {
    on(
        &faulty(&[Fault::CorruptHostCopy, Fault::CorruptPeerCopy]),
        || {
            assert_eq!(ones(holding(&[0_u8; 4095]), 4095), 0);
            let (near, here) = (enter(0), holding(&[0_u8; 4096]));
            assert_eq!(ones(here, 4096), 1);
            let (far, there) = (enter(1), holding(&[0_u8; 4096]));
            assert_eq!(ones(there, 4096), 0);
            assert_eq!(cuMemcpyPeer(here, near, there, far, 4096), 0);
            assert_eq!(cuMemcpyPeer(there, far, here, near, 4096), 0);
            assert_eq!(ones(there, 4096), 2);
        },
    );
}

#[test]
fn a_gpu_that_computes_nothing_says_yes() {
    on(&faulty(&[Fault::ComputesNothing]), || {
        let data = holding(&[1_u32]);
        assert_eq!(
            launch(kernel("st.global.u32 [%data], 2;"), 1, 1, &[data]),
            0
        );
        assert_eq!(download::<u32>(data, 1), [0]);
    });
}

#[test]
fn an_error_concerns_one_call_on_one_gpu() {
    let error = |function: &str| Fault::Error {
        function: function.to_owned(),
        code: 214,
    };
    on(
        &faulty(&[error("cuMemAlloc"), error("cuCtxSynchronize")]),
        || {
            assert_eq!(
                (cuMemAlloc_v2(Some(&mut 0), 1), cuCtxSynchronize()),
                (214, 0)
            );
            enter(1);
            assert_eq!(
                (cuMemAlloc_v2(Some(&mut 0), 1), cuCtxSynchronize()),
                (0, 214)
            );
        },
    );
}

#[test]
fn a_passing_fault_counts_only_processes_that_see_it() {
    let mut machine = healthy(2);
    machine.gpus[1].faults.push(Fault::Error {
        function: "cuInit".to_owned(),
        code: 802,
    });
    machine.gpus[1].faulty_processes = Some(2);
    let scenario = Scenario::new(&machine, |code| assert_eq!(cuInit(0).to_string(), code));
    for (visible, code) in [("0", "0"), ("1", "802"), ("0,1", "802"), ("1", "0")] {
        scenario.run(Some(visible), code);
    }
}

#[test]
fn a_crash_aborts_the_process() {
    let machine = faulty(&[Fault::Crash {
        function: "cuInit".to_owned(),
    }]);
    let scenario = Scenario::new(&machine, |_| _ = cuInit(0));
    assert_eq!(scenario.output(None, "").status.signal(), Some(6));
}

#[test]
fn a_hang_blocks_only_its_caller() {
    let hang = Fault::Hang {
        function: "cuCtxSynchronize".to_owned(),
    };
    on(&faulty(&[hang, Fault::HangingKernel]), || {
        for device in 0..2 {
            let (sender, codes) = mpsc::channel();
            thread::spawn(move || {
                enter(device);
                sender.send(launch(kernel(""), 1, 1, &[0])).unwrap();
                sender.send(cuCtxSynchronize()).unwrap();
            });
            assert_eq!(codes.recv(), Ok(0));
            assert_eq!(
                codes.recv_timeout(Duration::from_millis(50)),
                Err(RecvTimeoutError::Timeout)
            );
        }
    });
}
