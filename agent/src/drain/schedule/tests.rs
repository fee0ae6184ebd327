use super::*;
use crate::cluster::GangOrder;

pub fn at(second: i64) -> Timestamp {
    Timestamp::from_second(1_800_000_000 + second).unwrap()
}

pub fn order(deadline: Option<i64>) -> Order {
    Order {
        reason: DrainReason::Manual,
        started: at(0),
        deadline: deadline.map(|second| Deadline {
            at: at(second),
            since: at(0),
        }),
        open_since: deadline.is_none().then(|| at(0)),
        hold_limit: None,
        cordoned: true,
    }
}

pub fn pod(grace_seconds: u32, on_notice: &str) -> Pod {
    Pod {
        grace_seconds,
        running: true,
        on_notice: Some(on_notice.into()),
        ..Pod::default()
    }
}

impl Schedule {
    pub fn alone(pod: &Pod, order: &Order, settings: &Drain) -> Self {
        Self::new(pod, order, settings, &Turns::among([pod]))
    }
}

fn schedule(pod: &Pod, deadline: Option<i64>) -> Schedule {
    Schedule::alone(pod, &order(deadline), &Drain::default())
}

#[test]
fn grace_is_fitted_to_the_time_left() {
    assert_eq!(schedule(&pod(30, "evict"), Some(120)).grace(at(0)), 30);
    assert_eq!(schedule(&pod(600, "evict"), Some(120)).grace(at(0)), 115);
    assert_eq!(schedule(&pod(600, "evict"), Some(120)).grace(at(117)), 1);
    assert_eq!(schedule(&pod(600, "evict"), None).grace(at(0)), 600);
}

#[test]
fn the_last_moment_leaves_the_pods_grace_or_the_minimum() {
    for (own, last_moment, given) in [(10, 104, 10), (60, 54, 60), (600, 84, 31)] {
        let schedule = schedule(&pod(own, "evict"), Some(120));
        assert_eq!(
            (schedule.evict_at, schedule.cutoff.unwrap().force_at),
            (at(0), at(last_moment))
        );
        assert_eq!(schedule.grace(at(last_moment)), given);
    }
}

#[test]
fn a_hold_lasts_to_the_last_moment_or_the_maximum() {
    assert_eq!(schedule(&pod(10, " Hold"), Some(120)).evict_at, at(104));
    assert_eq!(schedule(&pod(10, "hold"), None).evict_at, at(900));
}

#[test]
fn a_hold_ends_when_the_pod_exits_and_never_starts_for_one_that_waits() {
    let exited = |second| Pod {
        exited_since: Some(at(second)),
        ..pod(10, "hold")
    };
    assert_eq!(schedule(&exited(3), Some(120)).evict_at, at(0));
    assert_eq!(schedule(&exited(-60), Some(120)).evict_at, at(104));
    assert_eq!(
        schedule(
            &Pod {
                running: false,
                ..pod(10, "hold")
            },
            Some(120)
        )
        .evict_at,
        at(0)
    );
}

#[test]
fn a_delay_never_costs_a_pod_its_grace() {
    let settings = Drain {
        delay_seconds: Seconds(60),
        ..Drain::default()
    };
    assert_eq!(
        Schedule::alone(&pod(30, "evict"), &order(Some(120)), &settings).evict_at,
        at(60)
    );
    assert_eq!(
        Schedule::alone(&pod(90, "evict"), &order(Some(120)), &settings).evict_at,
        at(24)
    );
}

#[test]
fn a_deadline_that_has_passed_means_at_once_with_the_minimum() {
    let schedule = schedule(&pod(600, "hold"), Some(-5));
    assert_eq!((schedule.evict_at, schedule.grace(at(0))), (at(0), 30));
    assert!(schedule.cutoff.unwrap().force_at <= at(0));
}

#[test]
fn a_storage_pod_goes_after_the_job_that_writes_through_it_and_still_in_time() {
    let (job, storage) = (
        pod(30, "hold"),
        Pod {
            serves_others: true,
            ..pod(60, "evict")
        },
    );
    let among = |pod, deadline| {
        Schedule::new(
            pod,
            &order(deadline),
            &Drain::default(),
            &Turns::among([&job, &storage]),
        )
    };
    let times = |pod| {
        let schedule = among(pod, Some(120));
        (schedule.evict_at, schedule.grace(schedule.evict_at))
    };
    assert_eq!(
        [times(&job), times(&storage)],
        [(at(73), 30), (at(104), 11)]
    );
    assert!(among(&storage, None).waits_without_end);
    assert_eq!(among(&storage, Some(0)).evict_at, at(30));
    assert_eq!(schedule(&storage, Some(120)).evict_at, at(0));
}

#[test]
fn a_job_that_tolerates_the_cordon_waits_for_others_but_keeps_its_grace() {
    let tolerating = Pod {
        tolerates_cordon: true,
        controller: Some("job".into()),
        ..pod(60, "evict")
    };
    let turns = Turns::among([&tolerating, &pod(5, "hold")]);
    let evict_at =
        |deadline| Schedule::new(&tolerating, &order(deadline), &Drain::default(), &turns).evict_at;
    assert_eq!([evict_at(Some(120)), evict_at(None)], [at(54), at(900)]);
    assert_eq!(evict_at(Some(60)), at(0));
    assert_eq!(
        Schedule::new(&tolerating, &order(None), &Drain::default(), &turns).warn_at,
        at(0)
    );
}

#[test]
fn a_hold_limit_ends_holds_and_moves_no_last_moment() {
    for (limit, end) in [
        (HoldLimit::Until(at(5)), 5),
        (
            HoldLimit::Within(Deadline {
                at: at(300),
                since: at(0),
            }),
            264,
        ),
    ] {
        let order = Order {
            hold_limit: Some(limit),
            ..order(Some(900))
        };
        let schedule = Schedule::alone(&pod(30, "hold"), &order, &Drain::default());
        assert_eq!(
            (schedule.evict_at, schedule.cutoff.unwrap().force_at),
            (at(end), at(864))
        );
    }
}

pub fn gang_order(deadline: Option<i64>, stop: bool) -> Option<Box<GangOrder>> {
    Some(Box::new(GangOrder {
        source: "peer".into(),
        source_uid: "peer".into(),
        node: "other".into(),
        reason: "spot_interruption".into(),
        deadline: deadline.map(at),
        since: at(0),
        stop,
    }))
}

#[test]
fn the_earlier_of_a_gangs_order_and_the_nodes_wins_and_only_the_nodes_has_a_cutoff() {
    let member = |deadline, policy| Pod {
        gang_order: gang_order(Some(deadline), false),
        ..pod(10, policy)
    };
    let alone = Schedule::with_gang(&member(50, "evict"), None).unwrap();
    assert_eq!(
        (alone.origin, alone.evict_at, alone.cutoff),
        (Origin::Gang, at(50), None)
    );

    let own = schedule(&pod(10, "hold"), Some(120));
    let sooner = Schedule::with_gang(&member(50, "hold"), Some(own)).unwrap();
    assert_eq!((sooner.evict_at, sooner.cutoff), (at(50), own.cutoff));
    for deadline in [104, 105] {
        assert_eq!(
            Schedule::with_gang(&member(deadline, "hold"), Some(own)),
            Some(own)
        );
    }
}

#[test]
fn a_pod_that_is_about_to_be_finished_is_given_the_time() {
    let finishing = Pod {
        finishing: true,
        exited_since: Some(at(3)),
        gang_order: gang_order(None, true),
        ..pod(10, "hold")
    };
    assert_eq!(schedule(&finishing, Some(120)).evict_at, at(104));
    assert_eq!(Schedule::with_gang(&finishing, None), None);
}
