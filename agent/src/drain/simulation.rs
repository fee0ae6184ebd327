//! Whole drains played out against a model of the API server, for any pod,
//! notices and settings.

use jiff::{SignedDuration, Timestamp};
use proptest::prelude::*;

use super::schedule::Schedule;
use super::schedule::tests::{at, gang_order, order, pod};
use super::steps::{Local, Progress, Request};
use super::telling::Word;
use super::{Deadline, Order};
use crate::cluster::{ClusterError, Pod};
use crate::settings::Seconds;
use crate::settings::interruption::Drain;

const TICK: SignedDuration = SignedDuration::from_millis(200);
const HORIZON: i64 = 700;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Server {
    Willing,
    /// Refuses evictions with this status.
    Refusing(u16),
    /// Fails each request after this many seconds.
    Unreachable(i64),
}

#[derive(Debug, Default)]
struct PodHistory {
    /// When the pod got SIGTERM, from kubelet or from us.
    terminated: Option<Timestamp>,
    /// When it would be gone if it ignored that.
    gone: Option<Timestamp>,
    /// When it was stopped otherwise than by an eviction.
    overridden: Option<Timestamp>,
    warned: Option<Timestamp>,
    told: Option<Timestamp>,
    /// Each time that it was given the condition.
    marked: Vec<Timestamp>,
}

/// `notices` are pairs of arrival and length. `opens` adds a cause without a deadline.
fn order_at(now: Timestamp, notices: &[(i64, i64)], open: bool) -> Option<Order> {
    let known = || notices.iter().filter(|(arrival, _)| at(*arrival) <= now);
    let started = known()
        .map(|(arrival, _)| at(*arrival))
        .chain(open.then(|| at(0)))
        .min()?;
    let deadline = known()
        .map(|(arrival, length)| Deadline {
            at: at(arrival + length),
            since: at(*arrival),
        })
        .min();
    Some(Order {
        started,
        deadline,
        open_since: open.then(|| at(0)),
        ..order(None)
    })
}

fn play(
    mut pod: Pod,
    server: Server,
    settings: &Drain,
    notices: &[(i64, i64)],
    open: bool,
) -> PodHistory {
    let (mut progress, mut history) = (Progress::new(&pod, at(0)), PodHistory::default());
    let mut pending: Vec<(Request, Timestamp)> = Vec::new();
    let mut now = at(0) - TICK;
    while now < at(HORIZON) && history.gone.is_none_or(|gone| now < gone) {
        now += TICK;
        let own = order_at(now, notices, open).map(|order| Schedule::alone(&pod, &order, settings));
        let Some(schedule) = Schedule::with_gang(&pod, own) else {
            continue;
        };
        progress.observe(&pod, &schedule, now);
        for step in progress.local(&pod, &schedule, now) {
            match step {
                Local::Warn(_) | Local::WarnOnce(_) => _ = history.warned.get_or_insert(now),
                Local::Terminate => {
                    history.terminated.get_or_insert(now);
                    history.overridden.get_or_insert(now);
                }
                Local::Kill => history.gone = Some(now),
            }
        }
        if let Some(request) = progress.request(&pod, &schedule, now) {
            progress.sent(&request, now);
            let delay = if let Server::Unreachable(seconds) = server {
                seconds
            } else {
                0
            };
            pending.push((request, now + SignedDuration::from_secs(delay)));
        }
        let Some((request, _)) = pending.extract_if(.., |(_, due)| *due <= now).next() else {
            continue;
        };
        let result = match (server, request.clone()) {
            (Server::Unreachable(_), _) => Err(ClusterError::Unreachable(String::new())),
            (Server::Refusing(code), Request::Evict { .. }) => Err(ClusterError::Answer {
                code,
                message: "it would violate the pod's disruption budget".into(),
            }),
            (_, Request::Tell(word)) => {
                if let Word::Notice(_, time) | Word::Correction(_, time) = word {
                    history.told = Some(time);
                }
                if matches!(word, Word::Notice(..) | Word::RenewMark) {
                    history.marked.push(now);
                }
                Ok(())
            }
            (
                _,
                Request::Evict { grace } | Request::Force { grace } | Request::Shorten { grace },
            ) => {
                // The server counts every grace period from the first deletion.
                let gone =
                    *pod.deleted_at.get_or_insert(now) + SignedDuration::from_secs(grace.into());
                pod.deleted_by = Some(pod.deleted_by.map_or(gone, |old| old.min(gone)));
                // Kubelet keeps to the first grace period that it hears of.
                if !matches!(request, Request::Shorten { .. }) {
                    history.gone = Some(gone);
                    history.terminated.get_or_insert(now);
                }
                if matches!(request, Request::Force { .. }) {
                    history.overridden.get_or_insert(now);
                }
                Ok(())
            }
        };
        progress.answered(&request, &result, now);
    }
    history
}

fn pods() -> impl Strategy<Value = Pod> {
    let grace = prop_oneof![0..130u32, Just(600), Just(u32::MAX)];
    (grace, any::<bool>(), any::<bool>(), any::<bool>()).prop_map(
        |(grace, hold, signal, reads_annotations)| Pod {
            reads_annotations,
            signal: signal.then(|| "SIGUSR1".into()),
            ..pod(grace, if hold { "hold" } else { "evict" })
        },
    )
}

fn servers() -> impl Strategy<Value = Server> {
    prop_oneof![
        Just(Server::Willing),
        prop_oneof![Just(429), Just(500), Just(403)].prop_map(Server::Refusing),
        prop_oneof![Just(0), Just(10)].prop_map(Server::Unreachable),
    ]
}

fn settings() -> impl Strategy<Value = Drain> {
    (0..600u32, 0..30u32, 0..200u32, 0..200u32).prop_map(|(max, margin, min_grace, delay)| Drain {
        max_seconds: Seconds(max),
        margin_seconds: Seconds(margin),
        min_grace_seconds: Seconds(min_grace),
        delay_seconds: Seconds(delay),
        dry_run: false,
    })
}

proptest! {
    #![proptest_config(crate::seeded(1000))]

    #[test]
    fn no_pod_outlives_a_deadline_or_dies_unwarned(
        mut pod in pods(), server in servers(), settings in settings(), open: bool,
        gang in prop::option::of((0..400i64, any::<bool>())),
        notices in prop::collection::vec((0..200i64, 8..400i64), 1..4),
    ) {
        pod.gang_order = gang.and_then(|(deadline, stop)| gang_order(Some(deadline), stop));
        let deadline = notices.iter().map(|(arrival, length)| at(arrival + length)).min().unwrap();
        let history = play(pod.clone(), server, &settings, &notices, open);
        let (terminated, gone) = (history.terminated.unwrap(), history.gone.unwrap());
        prop_assert!(gone <= deadline, "{history:?}");
        prop_assert!(terminated < gone || pod.grace_seconds == 0, "{history:?}");
        prop_assert!(pod.signal.is_none() || history.warned.is_some_and(|time| time <= terminated), "{history:?}");
    }

    #[test]
    fn a_budget_and_a_hold_last_until_the_last_moment(pod in pods(), settings in settings(), length in 8..400i64) {
        let history = play(pod.clone(), Server::Refusing(429), &settings, &[(0, length)], false);
        let force_at = Schedule::alone(&pod, &order(Some(length)), &settings).cutoff.unwrap().force_at;
        let overridden = history.overridden.unwrap();
        prop_assert!(overridden >= force_at && overridden <= force_at.max(at(0)) + SignedDuration::from_secs(1), "{history:?}");
        prop_assert!(force_at < at(3) || history.told.is_some_and(|told| told <= overridden), "{history:?}");
    }

    #[test]
    fn a_pod_that_may_leave_on_its_signal_has_the_condition_from_then_on(settings in settings(), length in 8..690i64, grace in 0..130u32) {
        let pod = Pod { signal: Some("SIGTERM".into()), ..pod(grace, "hold") };
        let history = play(pod, Server::Willing, &settings, &[(0, length)], false);
        let (warned, terminated) = (history.warned.unwrap(), history.terminated.unwrap());
        prop_assume!(warned < terminated);
        prop_assert!(history.marked[0] <= warned, "{history:?}");
        let times = [&history.marked[..], &[terminated]].concat();
        prop_assert!(times.windows(2).all(|pair| pair[1].duration_since(pair[0]).as_secs() < 100), "{history:?}");
    }

    #[test]
    fn a_gangs_order_stops_a_pod_at_its_time_and_overrides_nothing(mut pod in pods(), server in servers(), deadline in 0..400i64) {
        pod.gang_order = gang_order(Some(deadline), false);
        let history = play(pod.clone(), server, &Drain::default(), &[], false);
        prop_assert_eq!(history.overridden, None);
        prop_assert_eq!(history.warned.is_some(), pod.signal.is_some());
        prop_assert_eq!(history.terminated.map(|time| time.as_second()), (server == Server::Willing).then(|| at(deadline + 1).as_second()));
        prop_assert!(history.told.is_none_or(|told| told == at(deadline)));
    }

    #[test]
    fn no_budget_is_overridden_without_a_deadline(pod in pods(), server in servers(), settings in settings()) {
        let history = play(pod.clone(), server, &settings, &[], true);
        prop_assert_eq!(history.overridden, None);
        prop_assert_eq!(history.terminated.is_some(), server == Server::Willing);
        if let Some(terminated) = history.terminated {
            prop_assert_eq!(history.gone.unwrap().duration_since(terminated).as_secs(), i64::from(pod.grace_seconds));
        }
    }
}
