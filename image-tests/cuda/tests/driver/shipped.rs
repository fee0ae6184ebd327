//! The agent's own PTX, as NVIDIA's compiler wrote it, on healthy and faulty GPUs.

use cuda_stand_in::exports::*;
use cuda_stand_in::{Fault, Machine};

use crate::caller::*;
use crate::instructions::{half, product};

const PTX: &str = include_str!("../../../../agent/kernels/prove.ptx");
const SMS: [u32; 3] = [0, 4, 9];

/// A healthy GPU, then one for each fault.
fn machine(faults: &[Fault]) -> Machine {
    let mut machine = healthy(1 + faults.len());
    for (index, gpu) in machine.gpus.iter_mut().enumerate() {
        gpu.sms = SMS.to_vec();
        gpu.faults
            .extend(index.checked_sub(1).map(|index| faults[index].clone()));
    }
    machine
}

/// Runs a block of one warp for each SM. Returns each block's SM and answers.
fn blocks<T: Copy + Default>(
    name: &str,
    answers_each: usize,
    arguments: [u64; 2],
) -> Vec<(u32, Vec<T>)> {
    let (answers, sms) = (allocate(3 * answers_each * size_of::<T>()), allocate(3 * 4));
    assert_eq!(
        launch(
            function(PTX, name),
            3,
            32,
            &[answers, sms, arguments[0], arguments[1]]
        ),
        0
    );
    let answers = download(answers, 3 * answers_each);
    download(sms, 3)
        .into_iter()
        .zip(answers.chunks(answers_each).map(<[T]>::to_vec))
        .collect()
}

#[test]
fn a_pattern_survives_unless_an_address_line_is_stuck() {
    on(&machine(&[Fault::AliasedAddress { line: 16 }]), || {
        for (device, wrong_words) in [(0, 0), (1, 8192)] {
            enter(device);
            let (memory, tally) = (allocate(128 << 10), holding(&[0, 0, u64::MAX, 0]));
            assert_eq!(launch(function(PTX, "fill"), 8, 256, &[memory, 0, 0]), 0);
            assert_eq!(
                launch(function(PTX, "verify"), 8, 256, &[memory, 0, 0, tally]),
                0
            );
            assert_eq!(download::<u64>(tally, 2), [8, wrong_words]);
        }
    });
}

#[test]
fn arithmetic_differs_in_one_lane_of_the_faulty_sm() {
    let faults = [
        Fault::WrongFloat { sm: Some(4) },
        Fault::WrongInteger { sm: Some(9) },
        Fault::IdleSm { sm: 4 },
    ];
    on(&machine(&faults), || {
        let right = blocks::<u32>("arithmetic", 32, [5, 8]);
        let mut sms: Vec<_> = right.iter().map(|(sm, _)| *sm).collect();
        sms.sort_unstable();
        assert_eq!(sms, SMS);
        for (device, faulty_sm) in [(1, 4), (2, 9)] {
            enter(device);
            for ((sm, answers), (_, right)) in
                blocks::<u32>("arithmetic", 32, [5, 8]).iter().zip(&right)
            {
                let wrong = answers
                    .iter()
                    .zip(right)
                    .filter(|(answer, right)| answer != right);
                assert_eq!(wrong.count(), usize::from(*sm == faulty_sm));
            }
        }
        enter(3);
        assert_eq!(get(|out| cuDeviceGetAttribute(out, 16, 3)), 3);
        assert!(
            blocks::<u32>("arithmetic", 32, [5, 8])
                .iter()
                .all(|(sm, _)| [0, 9].contains(sm))
        );
    });
}

#[test]
fn tensor_products_are_right_except_on_the_faulty_sm() {
    on(&machine(&[Fault::WrongTensor { sm: Some(4) }]), || {
        let values: Vec<i32> = (0..1024).map(|at| at * at % 7 - 3).collect();
        let sum = |first: usize| -> Vec<_> {
            (first..first + 256)
                .map(|at| values[at] + values[at + 256])
                .collect()
        };
        let right = product(&sum(0), &sum(512));
        for device in 0..2 {
            enter(device);
            let matrices = holding(&values.iter().map(|&value| half(value)).collect::<Vec<_>>());
            for (sm, answers) in blocks::<f32>("tensor", 256, [matrices, 3]) {
                let wrong = answers
                    .iter()
                    .zip(&right)
                    .filter(|&(&answer, right)| answer != (3 * right) as f32);
                assert_eq!(wrong.count(), usize::from((device, sm) == (1, 4)));
            }
        }
    });
}
