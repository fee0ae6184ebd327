//! The verdicts, over made-up trials.

use futures::FutureExt;
use proptest::prelude::*;

use super::trial::{Score, Stage, Stop, Test, Wrong};
use super::*;
use crate::health::Class;
use crate::host::devices::cuda;

fn score(test: Test, is_total: Option<bool>) -> Score {
    Score {
        test,
        wrong: is_total.map(|is_total| Wrong {
            is_total,
            detail: "wrong".into(),
        }),
        covered: 1,
        rounds: 4,
        missed_sms: 0,
        rates: vec![1.0, 1.0],
    }
}

fn error(code: u32) -> Stop {
    Stop::Cuda(cuda::Error::Call {
        function: "cuCall".into(),
        code,
        detail: String::new(),
    })
}

fn gpu(index: usize) -> Gpu {
    Gpu {
        index: index as u32,
        uuid: Some(format!("GPU-{index}")),
        ..Gpu::default()
    }
}

fn proof(attempts: &[Attempts], peers: Option<&Peers>) -> Proof {
    let gpus = Vec::from_iter((0..attempts.len()).map(gpu));
    let target = |(gpu, attempts): (&Gpu, &Attempts)| Target {
        attempts: attempts.clone(),
        ..targets_of(gpu).remove(0).unwrap()
    };
    let targets = Vec::from_iter(gpus.iter().zip(attempts).map(target));
    Proof::of(&gpus, Vec::new(), &targets, peers)
}

/// Each test of one GPU is right, or wrong in part or whole.
fn finished(marks: [Option<bool>; 4]) -> Trial {
    let scores = Test::OF_ONE_GPU.into_iter().zip(marks);
    Trial {
        scores: scores.map(|(test, mark)| score(test, mark)).collect(),
        stop: None,
        stage: Stage::Testing(Test::HostCopy),
    }
}

fn twice(trial: Trial) -> Attempts {
    Attempts {
        second: trial.is_worth_repeating().then(|| trial.clone()),
        first: trial,
    }
}

fn right() -> Attempts {
    twice(finished([None; 4]))
}

fn miscalculating() -> Attempts {
    twice(finished([None, Some(false), None, None]))
}

fn stopped(stop: Stop) -> Attempts {
    twice(Trial {
        stop: Some(stop),
        ..Trial::default()
    })
}

fn condemned(proof: &Proof) -> Vec<String> {
    let urgent = proof.checks.iter().filter(|check| check.is_urgent());
    urgent
        .map(|check| check.device.clone().unwrap_or_default())
        .collect()
}

fn copies(count: usize, is_wrong: impl Fn(usize, usize) -> bool) -> Peers {
    let pairs = (0..count).flat_map(|from| (0..count).map(move |to| (from, to)));
    let scores = pairs.filter(|(from, to)| from != to).map(|(from, to)| {
        score(
            Test::PeerCopy { from, to },
            is_wrong(from, to).then_some(false),
        )
    });
    Peers {
        labels: (0..count).map(|index| label(&gpu(index))).collect(),
        attempts: twice(Trial {
            scores: scores.collect(),
            ..Trial::default()
        }),
    }
}

#[test]
fn peer_copies_condemn_only_a_gpu_that_is_in_all_that_fail() {
    let judged = |count, is_wrong: fn(usize, usize) -> bool| {
        let proof = proof(&vec![right(); count], Some(&copies(count, is_wrong)));
        (Verdict::of(&proof.checks), condemned(&proof).concat())
    };
    let blamed = |gpu: &str| (Verdict::Unhealthy, gpu.to_owned());
    let unknown = (Verdict::Unknown, String::new());
    assert_eq!(judged(4, |from, _| from == 2), blamed("GPU 2"));
    assert_eq!(judged(4, |from, to| from == 3 || to == 3), blamed("GPU 3"));
    assert_eq!(judged(2, |from, _| from == 0), blamed("GPU 1"));
    assert_eq!(judged(2, |_, _| true), unknown);
    assert_eq!(judged(8, |_, _| true), unknown);
    // As between the two sockets of a host.
    assert_eq!(judged(8, |from, to| from / 4 != to / 4), unknown);
}

#[test]
fn a_failure_stands_until_the_same_gpu_passes_or_the_gpus_are_others() {
    let mut record = ProofRecord::default();
    let mut after = |proof: Proof| {
        record.take_in(&proof, Occasion::Gate);
        record = serde_json::from_value(serde_json::to_value(&record).unwrap()).unwrap();
        let faults = record.faults(&Health::default());
        Vec::from_iter(faults.iter().map(|it| it.key())).join(", ")
    };
    let fault = "GpuMiscalculates GPU 1";
    let once = Attempts {
        second: Some(right().first),
        ..miscalculating()
    };
    assert_eq!(after(proof(&[right(), miscalculating()], None)), fault);
    assert_eq!(after(proof(&[right(), miscalculating()], None)), fault);
    assert_eq!(
        after(proof(&[right(), stopped(Stop::Hung(45))], None)),
        fault
    );
    assert_eq!(
        after(proof(&[right(), stopped(Stop::InUse("busy".into()))], None)),
        fault
    );
    assert_eq!(after(proof(&[right(), once], None)), fault);
    assert_eq!(after(proof(&[right()], None)), fault);
    assert_eq!(after(Proof::default()), fault);
    assert_eq!(after(proof(&[stopped(error(999)), right()], None)), "");

    let three = || vec![right(); 3];
    let corrupt = copies(3, |_, to| to == 2);
    assert_eq!(
        after(proof(&three(), Some(&corrupt))),
        "GpuCopyCorrupt GPU 2"
    );
    let alone = [stopped(error(46)), stopped(error(46)), right()];
    assert_eq!(after(proof(&alone, None)), "GpuCopyCorrupt GPU 2");
    assert_eq!(after(proof(&three(), Some(&copies(3, |_, _| false)))), "");

    assert_eq!(
        after(proof(&[stopped(error(803))], None)),
        "CudaDriverMismatch "
    );
    let mut elsewhere = proof(&[stopped(error(999))], None);
    elsewhere.gpus[0].uuid = "GPU-new".into();
    assert_eq!(after(elsewhere), "");

    assert_eq!(after(proof(&[right(), miscalculating()], None)), fault);
    let mut overlapping = proof(&[right(), right()], None);
    overlapping.gpus[1].uuid = "GPU-new".into();
    assert_eq!(after(overlapping), "");
}

#[test]
fn a_proof_by_hand_pays_a_debt_only_if_it_comes_to_a_verdict() {
    let is_paid = |proof: Proof, occasion| {
        let mut record: ProofRecord = serde_json::from_str(r#"{"owed": true}"#).unwrap();
        record.take_in(&proof, occasion);
        record.debt(&Health::default()).is_none()
    };
    let by_hand = Occasion::ByHand { seconds: 0 };
    for (other, right_answer) in [
        (right(), true),
        (miscalculating(), true),
        (stopped(Stop::InUse("busy".into())), false),
        (stopped(error(999)), false),
        (stopped(error(802)), false),
    ] {
        let proof = proof(&[right(), other], None);
        assert_eq!(is_paid(proof.clone(), by_hand), right_answer, "{proof:?}");
        assert!(is_paid(proof, Occasion::Daemon));
    }
    assert!(!is_paid(Proof::default(), by_hand));
}

/// What comes of a GPU whose processes go like this, all of which must be used.
fn attempts(trials: &[&Trial]) -> Attempts {
    let mut trials = trials.iter();
    let next = || std::future::ready((*trials.next().unwrap()).clone());
    let attempts = Attempts::make(next).now_or_never().unwrap();
    assert_eq!(trials.next(), None);
    attempts
}

#[test]
fn wrong_answers_in_two_processes_condemn_whatever_else_happened() {
    let (clean, sum) = (&right().first, &miscalculating().first);
    let product = &finished([None, None, Some(false), None]);
    let failed = &Trial {
        stop: Some(error(719)),
        ..clean.clone()
    };
    for (trials, reasons) in [
        (&[sum, product][..], "GpuMiscalculates"),
        (&[failed, sum, sum], "GpuMiscalculates"),
        (&[failed, sum, clean], "WrongAnswerOnce"),
        (&[failed, clean], "CudaFailed"),
    ] {
        let proof = proof(&[attempts(trials), right()], None);
        let odd = proof.checks.iter().filter(|it| it.status != Status::Pass);
        let mut seen = Vec::from_iter(odd.map(|it| it.reason.to_string()));
        seen.dedup();
        assert_eq!(seen, [reasons]);
        assert_eq!(condemned(&proof).is_empty(), reasons != "GpuMiscalculates");
    }
}

#[test]
fn a_gpu_that_did_only_shorter_sums_is_no_witness() {
    let mut longer = finished([None, None, Some(true), None]);
    longer.scores[2].rounds = 16;
    let proof = proof(&[twice(longer), right()], None);
    assert_eq!(Verdict::of(&proof.checks), Verdict::Unknown);
}

fn any_trial() -> impl Strategy<Value = Trial> {
    let marks = [(); 4].map(|()| prop::option::weighted(0.25, any::<bool>()));
    let stop = prop_oneof![
        prop::sample::select(vec![2, 46, 100, 214, 218, 220, 700, 802, 803, 999]).prop_map(error),
        (1u32..1000).prop_map(error),
        Just(Stop::Hung(45)),
        Just(Stop::Crashed("signal: 11".into())),
        Just(Stop::InUse("busy".into())),
    ];
    (marks, prop::option::weighted(0.3, (stop, 0..=4usize))).prop_map(|(marks, stop)| {
        let mut trial = finished(marks);
        if let Some((stop, step)) = stop {
            trial.scores.truncate(step.saturating_sub(1));
            trial.stage = step
                .checked_sub(1)
                .map_or(Stage::Starting, |it| Stage::Testing(Test::OF_ONE_GPU[it]));
            trial.stop = Some(stop);
        }
        trial
    })
}

fn any_attempts() -> impl Strategy<Value = Attempts> {
    (any_trial(), prop::option::of(any_trial())).prop_map(|(first, second)| Attempts {
        second: first
            .is_worth_repeating()
            .then(|| second.unwrap_or(first.clone())),
        first,
    })
}

fn code(trial: &Trial) -> Option<u32> {
    match &trial.stop {
        Some(Stop::Cuda(error)) => error.code(),
        _ => None,
    }
}

proptest! {
    #![proptest_config(crate::seeded(1024))]

    #[test]
    fn only_a_repeated_wrong_answer_or_an_error_of_hardware_condemns(all in prop::collection::vec(any_attempts(), 1..5)) {
        let proof = proof(&all, None);
        for device in condemned(&proof) {
            let Attempts { first, second } = &all[device["GPU ".len()..].parse::<usize>().unwrap()];
            let second = second.as_ref();
            let repeats = first.has_wrong_answer() && second.is_some_and(Trial::has_wrong_answer);
            let is_hardware = matches!(code(second.unwrap_or(first)), Some(214 | 220));
            prop_assert!(is_hardware || repeats);
        }
        let blames_image = proof.checks.iter().any(|check| check.class == Some(Class::Image));
        prop_assert_eq!(blames_image, all.iter().any(|it| matches!(code(it.last()), Some(802..=804 | 919))));
        if Verdict::of(&proof.checks) == Verdict::Healthy {
            let is_excused = |it: &Attempts| matches!(it.last().stop, None | Some(Stop::InUse(_)));
            prop_assert!(all.iter().all(is_excused));
            prop_assert!(all.iter().all(|it| !it.is_wrong_twice()));
        }
    }

    #[test]
    fn what_every_gpu_gets_wrong_condemns_none(attempts in any_attempts(), count in 2..9usize) {
        let last = attempts.last();
        prop_assume!(!matches!(code(last), Some(214 | 220)) || last.stage == Stage::Starting);
        prop_assert!(condemned(&proof(&vec![attempts; count], None)).is_empty());
    }

    #[test]
    fn a_gpu_that_stays_wrong_beside_a_right_one_is_condemned(marks in any::<[Option<bool>; 4]>(), other in any_attempts()) {
        prop_assume!(marks != [None; 4]);
        let proof = proof(&[twice(finished(marks)), right(), other], None);
        prop_assert!(condemned(&proof).contains(&"GPU 0".into()));
        prop_assert!(!condemned(&proof).contains(&"GPU 1".into()));
    }
}
