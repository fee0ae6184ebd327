//! The machine, event by event.

use jiff::Timestamp;
use proptest::prelude::*;

use super::notices::Memory;
use super::*;
use crate::cluster::Balancers;
use crate::drain::{Goal, Order};
use crate::health::{Check, Class, Inspection};
use crate::interruption::lifecycle::Target;
use crate::interruption::metadata::{Feed, Reading};
use crate::interruption::relayed::{self, Relayed};
use crate::interruption::{Kind, Notice};
use crate::settings::Reason;

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(1_800_000_000 + second).unwrap()
}

fn feed(feed: Feed, notices: impl IntoIterator<Item = Notice>) -> Event {
    Event::Metadata(Reading::Notices(feed, notices.into_iter().collect()))
}

fn target(target: Target) -> Event {
    Event::Metadata(Reading::Target(Some(target)))
}

fn spot(deadline: i64) -> Notice {
    Notice::new(Kind::SpotInterruption, "terminate", Some(at(deadline)))
}

fn relay(notice: Notice, issued: i64) -> Event {
    Event::Node(NodeView {
        notices: Some(relayed::add(
            None,
            &Relayed::new(notice, at(issued)),
            at(issued),
        )),
        ..NodeView::default()
    })
}

/// A check that finds a fault of this class, or none.
fn checked(class: Option<Class>) -> Event {
    let fault = class.map(|class| Check::fail("ecc", class, Reason::GpuLost, "seen"));
    let checks = vec![fault.unwrap_or(Check::pass("ecc", "fine"))];
    Event::Checked(Some(Inspection {
        checks,
        ..Inspection::default()
    }))
}

fn start(boot: Option<String>, notices: Memory) -> Machine {
    let files = Files(vec![("a.toml".into(), Ok("health.repair = true".into()))]);
    let memory = super::Memory {
        notices,
        ..Default::default()
    };
    Machine::new(
        Start {
            boot,
            memory,
            files,
            ..Start::default()
        },
        at(0),
    )
    .0
}

impl Intent {
    fn order(&self) -> Option<Order> {
        match &self.drain {
            Goal::Drain(order, _) => Some(order.clone()),
            _ => None,
        }
    }
}

/// A machine in the boot that began at `booted`, once every source has said "nothing".
fn quiet(memory: Memory, booted: i64) -> Machine {
    let boot = Some(booted.to_string());
    let mut machine = start(boot.clone(), memory.in_boot(boot, at(booted), at(booted)));
    for event in [
        feed(Feed::Spot, []),
        feed(Feed::Rebalance, []),
        feed(Feed::Maintenance, []),
        target(Target::InService),
        Event::Node(NodeView::default()),
        Event::KernelLog {
            xids: Ledger::default(),
            readable: true,
        },
        Event::Operator {
            paused: false,
            clear: None,
        },
    ] {
        machine.step(event, at(booted));
    }
    machine
}

fn after(machine: &mut Machine, event: Event, second: i64) -> Intent {
    machine.step(event, at(second));
    machine.intent(at(second))
}

fn deadline(intent: &Intent) -> Option<Timestamp> {
    Some(intent.order()?.deadline?.at)
}

#[test]
fn a_spot_notice_during_a_termination_brings_the_deadline_forward() {
    let total = std::time::Duration::from_secs(300);
    let limits = HookLimits {
        heartbeat: total,
        total,
    };
    let mut machine = quiet(Memory::default(), 0);
    assert_eq!(
        deadline(&after(&mut machine, target(Target::Terminated), 10)),
        Some(at(910))
    );
    assert_eq!(
        deadline(&after(
            &mut machine,
            Event::Hook(HookAnswer::Found(GroupHooks {
                ours: Some(limits),
                others: None
            })),
            11
        )),
        Some(at(310))
    );
    let order = after(&mut machine, feed(Feed::Spot, [spot(140)]), 20)
        .order()
        .unwrap();
    assert_eq!(
        (order.reason.to_string().as_str(), order.started),
        ("spot_interruption", at(10))
    );
    assert_eq!(
        order.deadline,
        Some(drain::Deadline {
            at: at(140),
            since: at(20)
        })
    );
}

#[test]
fn one_interruption_is_news_once_however_it_is_repeated() {
    let mut machine = quiet(Memory::default(), 0);
    assert_eq!(
        machine.step(feed(Feed::Spot, [spot(130)]), at(10)),
        [News::Noticed(spot(130))]
    );
    assert_eq!(machine.step(feed(Feed::Spot, [spot(135)]), at(15)), []);
    assert_eq!(machine.step(relay(spot(129), 9), at(16)), []);
    assert_eq!(deadline(&machine.intent(at(16))), Some(at(129)));
}

#[test]
fn a_spot_notice_ends_only_once_the_instance_has_outlived_it() {
    let mut machine = quiet(Memory::default(), 0);
    machine.step(feed(Feed::Spot, [spot(130)]), at(10));
    assert!(
        after(&mut machine, feed(Feed::Spot, []), 11)
            .order()
            .is_some()
    );
    let intent = after(&mut machine, Event::Tick, 4000);
    assert_eq!(
        (intent.order(), intent.node.cordon.lift),
        (None, vec![Cause::Notice])
    );
}

#[test]
fn a_relayed_notice_from_before_this_boot_drains_nothing() {
    let mut machine = quiet(Memory::default(), 200);
    assert_eq!(after(&mut machine, relay(spot(130), 10), 210).order(), None);
}

#[test]
fn no_cordon_is_lifted_before_every_source_has_spoken() {
    let mut machine = start(None, Memory::default());
    assert_eq!(
        after(&mut machine, feed(Feed::Spot, []), 0)
            .node
            .cordon
            .lift,
        []
    );
}

#[test]
fn a_reboot_settles_only_the_maintenance_that_it_was() {
    for (code, booted, settled) in [
        ("instance-reboot", 500, true),
        ("system-reboot", 500, false),
        ("system-reboot", 1100, true),
        ("instance-retirement", 1100, false),
    ] {
        let listed = || {
            feed(
                Feed::Maintenance,
                [Notice::maintenance("event", code, Some(at(1000)))],
            )
        };
        let mut machine = quiet(Memory::default(), 0);
        assert!(after(&mut machine, listed(), 1).order().is_some());
        let mut machine = quiet(machine.memory().notices, booted);
        assert_eq!(
            after(&mut machine, listed(), booted).order().is_none(),
            settled,
            "{code} at {booted}"
        );
    }
}

#[test]
fn health_cordons_without_a_deadline_and_a_quarantine_evicts_nothing() {
    let mut machine = quiet(Memory::default(), 0);
    let intent = after(&mut machine, checked(Some(Class::Image)), 1);
    assert_eq!(
        (
            intent.node.cordon.place.clone(),
            intent.order(),
            intent.hooks
        ),
        (vec![(Cause::Health, Balancers::Keep)], None, None)
    );

    machine.step(checked(Some(Class::Reboot)), at(1));
    let order = after(&mut machine, checked(Some(Class::Reboot)), 2)
        .order()
        .unwrap();
    assert_eq!((order.deadline, order.open_since), (None, Some(at(2))));
    assert!(
        after(
            &mut machine,
            Event::Drain(drain::Status {
                empty: true,
                started: Some(at(2)),
                ..Default::default()
            }),
            3
        )
        .repair
        .is_some()
    );
}

#[test]
fn a_launch_waits_for_health_and_for_this_boots_ready() {
    let ready = |boot: &str| {
        Event::Node(NodeView {
            ready_in_boot: Some(boot.into()),
            ..NodeView::default()
        })
    };
    let mut machine = quiet(Memory::default(), 7);
    assert_eq!(after(&mut machine, ready("7"), 8).hooks, None);
    machine.step(ready("earlier"), at(9));
    assert_eq!(after(&mut machine, checked(None), 9).hooks, None);
    let launched = HookTask::Complete(Completion::Launched, Some(Target::InService));
    assert_eq!(after(&mut machine, ready("7"), 10).hooks, Some(launched));
}

#[test]
fn an_instance_that_only_warmed_is_let_go_at_once() {
    let mut machine = start(None, Memory::default());
    assert_eq!(
        after(&mut machine, target(Target::WarmPool), 0).order(),
        None
    );
    assert_eq!(
        after(&mut machine, target(Target::Terminated), 1).hooks,
        Some(HookTask::Complete(Completion::Drained, None))
    );
}

#[test]
fn relayed_maintenance_is_over_when_the_metadata_service_no_longer_expects_it() {
    let listed = |start| {
        Reading::Maintenance(
            vec![Notice::maintenance(
                "event",
                "instance-stop",
                Some(at(start)),
            )],
            Vec::new(),
        )
    };
    for (later, drains) in [
        (listed(1000), true),
        (listed(90_000), false),
        (Reading::Maintenance(Vec::new(), vec![at(1000)]), false),
        (Reading::Maintenance(Vec::new(), Vec::new()), false),
    ] {
        let mut machine = quiet(Memory::default(), 0);
        machine.step(
            relay(
                Notice::maintenance("arn", "AWS_EC2_INSTANCE_STOP_SCHEDULED", Some(at(1000))),
                1,
            ),
            at(1),
        );
        machine.step(Event::Metadata(listed(1000)), at(2));
        assert_eq!(
            after(&mut machine, Event::Metadata(later.clone()), 3)
                .order()
                .is_some(),
            drains,
            "{later:?}"
        );
    }
}

#[test]
fn a_spot_notice_that_was_only_relayed_can_be_called_off() {
    let off = Files(vec![(
        "a.toml".into(),
        Ok("notices.relayed = false".into()),
    )]);
    for event in [Event::Settings(off), Event::Node(NodeView::default())] {
        let mut machine = quiet(Memory::default(), 0);
        assert!(
            after(&mut machine, relay(spot(9000), 1), 1)
                .order()
                .is_some()
        );
        assert_eq!(after(&mut machine, event, 2).order(), None);
    }
}

#[test]
fn an_earlier_drains_progress_does_not_count_for_this_one() {
    let mut machine = quiet(Memory::default(), 0);
    machine.step(target(Target::Terminated), at(10));
    let empty = |started| {
        Event::Drain(drain::Status {
            empty: true,
            started,
            ..Default::default()
        })
    };
    for started in [None, Some(at(5))] {
        assert_eq!(
            after(&mut machine, empty(started), 11).hooks,
            Some(HookTask::KeepAlive { since: at(10) })
        );
    }
    assert_eq!(
        after(&mut machine, empty(Some(at(10))), 12).hooks,
        Some(HookTask::Complete(Completion::Drained, None))
    );
}

fn events() -> impl Strategy<Value = Option<Event>> {
    let maintenance = |start| Notice::maintenance("event", "system-reboot", Some(at(start)));
    let event = prop_oneof![
        prop::option::of(100..200i64).prop_map(|deadline| feed(Feed::Spot, deadline.map(spot))),
        prop::option::of(50..9000i64)
            .prop_map(move |start| feed(Feed::Maintenance, start.map(maintenance))),
        (100..200i64).prop_map(|deadline| relay(spot(deadline), 0)),
        prop::sample::select(vec![
            Target::InService,
            Target::Aside,
            Target::WarmPool,
            Target::Terminated
        ])
        .prop_map(target),
        prop::sample::select(vec![None, Some(Class::Image), Some(Class::Reboot)]).prop_map(checked),
        Just(Event::Node(NodeView::default())),
    ];
    // `None` is a crash.
    prop::option::weighted(0.9, event)
}

proptest! {
    #![proptest_config(crate::seeded(256))]

    #[test]
    fn no_spot_notice_is_lost_and_no_drain_runs_uncordoned(events in prop::collection::vec(events(), 1..40)) {
        let mut machine = quiet(Memory::default(), 0);
        let mut earliest_spot = None::<Timestamp>;
        for (second, event) in (0..).zip(events) {
            let Some(event) = event else {
                let saved = serde_json::to_string(&machine.memory().notices).unwrap();
                machine = start(Some("0".into()), serde_json::from_str(&saved).unwrap());
                continue;
            };
            if let Event::Metadata(Reading::Notices(Feed::Spot, notices)) = &event {
                earliest_spot = notices.iter().filter_map(|notice| notice.deadline).chain(earliest_spot).min();
            }
            let intent = after(&mut machine, event, second);
            prop_assert!(earliest_spot.is_none_or(|spot| deadline(&intent).is_some_and(|deadline| deadline <= spot)));
            prop_assert!(intent.order().is_none() || intent.node.cordon.place.iter().any(|(_, balancers)| *balancers == Balancers::Exclude));
            prop_assert!(intent.node.cordon.place.iter().all(|(cause, _)| !intent.node.cordon.lift.contains(cause)));
        }
    }
}
