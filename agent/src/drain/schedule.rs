//! When each pod is asked to go, when it is made to, and how long it then has. Pure.

use jiff::{SignedDuration, Timestamp};

use super::{Deadline, DrainReason, HoldLimit, Order};
use crate::cluster::Pod;
use crate::settings::Seconds;
use crate::settings::interruption::Drain;
use crate::settings::notice_kind::Kind;

const SECOND: SignedDuration = SignedDuration::from_secs(1);
/// Room to kill a container that has outstayed its grace.
const LEAST_MARGIN: SignedDuration = SignedDuration::from_secs(2);
/// The most that the last turn takes from the other pods' time.
const LAST_TURN: SignedDuration = SignedDuration::from_secs(10);

/// Pods go in this order. A turn starts once the pods of the earlier ones are gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Turn {
    First,
    /// Its replacement could come back at once.
    Tolerating,
    /// Other pods may depend on it.
    Last,
}

impl Turn {
    fn of(pod: &Pod) -> Self {
        match pod.controller {
            _ if pod.finished => Self::First,
            _ if pod.serves_others => Self::Last,
            _ if !pod.tolerates_cordon || asks_to_hold(pod) => Self::First,
            Some(_) => Self::Tolerating,
            // This is how storage drivers make the pods that serve their mounts.
            None => Self::Last,
        }
    }
}

/// What one pod's schedule needs to know of the others.
pub struct Turns {
    current: Turn,
    /// The longest grace in the last turn, if it has any pod.
    last_grace: Option<u32>,
}

impl Turns {
    /// `pods` are those that the drain waits for.
    pub fn among<'a>(pods: impl IntoIterator<Item = &'a Pod>) -> Self {
        let (mut current, mut last_grace) = (Turn::Last, None);
        for pod in pods.into_iter().filter(|pod| !pod.finished) {
            current = current.min(Turn::of(pod));
            if Turn::of(pod) == Turn::Last {
                last_grace = last_grace.max(Some(pod.grace_seconds));
            }
        }
        Self {
            current,
            last_grace,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Schedule {
    /// When eviction is first asked for, at the latest.
    pub evict_at: Timestamp,
    /// Its turn has not come, and no deadline presses, so `evict_at` does not hold.
    pub waits_without_end: bool,
    /// When it gets the signal that it asked for.
    pub warn_at: Timestamp,
    pub cutoff: Option<Cutoff>,
    /// The deadline, unless the instance goes as soon as it is empty.
    pub node_lasts_until: Option<Timestamp>,
    own_grace: u32,
    min_grace: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cutoff {
    /// The last moment: from here on neither a budget nor a hold keeps the pod.
    pub force_at: Timestamp,
    /// When the pod is to be gone.
    pub end: Timestamp,
    pub deadline: Timestamp,
}

fn span(seconds: Seconds) -> SignedDuration {
    SignedDuration::from_secs(seconds.0.into())
}

fn asks_to_hold(pod: &Pod) -> bool {
    let policy = pod.on_notice.as_deref().unwrap_or_default();
    policy.trim().eq_ignore_ascii_case("hold")
}

/// Whether the pod asks to run on, and still has something to run on for.
pub fn holds(pod: &Pod, order: &Order) -> bool {
    // Kubelet gives exit times in whole seconds.
    let has_exited = pod
        .exited_since
        .is_some_and(|time| time.as_second() >= order.started.as_second());
    asks_to_hold(pod) && pod.running && !has_exited
}

impl Schedule {
    pub fn new(pod: &Pod, order: &Order, settings: &Drain, turns: &Turns) -> Self {
        let cutoff_for = |deadline| Cutoff::new(pod, deadline, settings, turns);
        let cutoff = order.deadline.map(cutoff_for);
        let (holding, turn) = (holds(pod, order), Turn::of(pod));
        // Waiting would only take from a grace period that the notice is too short for already.
        let own_end = order.started + span(Seconds(pod.grace_seconds));
        let needs_all_the_time =
            turn == Turn::Tolerating && cutoff.is_some_and(|it| own_end > it.end);
        let waiting = turn > turns.current && !needs_all_the_time;
        let is_needed = waiting && turn == Turn::Last;
        let wanted = if holding || waiting {
            let longest = order
                .open_since
                .map(|since| since + span(settings.max_seconds));
            let limit = order.hold_limit.map(|limit| match limit {
                HoldLimit::Until(time) if waiting => time + span(settings.min_grace_seconds),
                HoldLimit::Until(time) => time,
                HoldLimit::Within(deadline) => cutoff_for(deadline).force_at,
            });
            [longest.filter(|_| !is_needed), limit]
        } else {
            [Some(order.started + span(settings.delay_seconds)), None]
        };
        let latest = wanted
            .into_iter()
            .flatten()
            .chain(cutoff.map(|it| it.force_at))
            .min();
        let evict_at = latest.unwrap_or(order.started).max(order.started);
        Self {
            evict_at,
            waits_without_end: is_needed && latest.is_none(),
            warn_at: match latest {
                _ if holding || !is_needed => order.started,
                Some(_) => evict_at,
                None => Timestamp::MAX,
            },
            cutoff,
            node_lasts_until: cutoff
                .map(|it| it.deadline)
                .filter(|_| order.reason != DrainReason::Notice(Kind::AsgTerminate)),
            own_grace: pod.grace_seconds,
            min_grace: settings.min_grace_seconds.0,
        }
    }

    /// Whether the last moment has come.
    pub fn is_overdue(&self, now: Timestamp) -> bool {
        self.cutoff.is_some_and(|cutoff| now >= cutoff.force_at)
    }

    /// The grace period for a pod that is asked to go at `now`.
    pub fn grace(&self, now: Timestamp) -> u32 {
        let limit = match self.cutoff {
            None => return self.own_grace,
            // Nobody knows how long an instance outlives its deadline; the pod may as well try.
            Some(cutoff) if now + SECOND > cutoff.deadline => self.min_grace,
            Some(cutoff) => cutoff
                .end
                .duration_since(now)
                .as_secs()
                .max(0)
                .try_into()
                .unwrap_or(u32::MAX),
        };
        // Zero would drop the pod from the cluster without waiting for it.
        self.own_grace.min(limit.max(1))
    }
}

impl Cutoff {
    fn new(pod: &Pod, deadline: Deadline, settings: &Drain, turns: &Turns) -> Self {
        let notice = deadline
            .at
            .duration_since(deadline.since)
            .max(SignedDuration::ZERO);
        let margin = span(settings.margin_seconds)
            .max(LEAST_MARGIN)
            .min(notice / 2);
        let (window, end) = (notice - margin, deadline.at - margin);
        let (own, least) = (
            span(Seconds(pod.grace_seconds)),
            span(settings.min_grace_seconds),
        );
        let needed = if own <= window { own } else { least };

        let last_turn = turns.last_grace.filter(|_| turns.current < Turn::Last);
        let last_turn = last_turn.map(|grace| {
            span(Seconds(grace))
                .clamp(SECOND, LAST_TURN)
                .min(window / 4)
        });
        let (needed, end) = match (last_turn, Turn::of(pod) == Turn::Last) {
            // There is no time to share out, and the others are given the least grace.
            (Some(_), true) if notice.is_zero() => (least, deadline.since + 2 * least + SECOND),
            (Some(length), true) if length >= SECOND => (length, end),
            (Some(length), false) if length >= SECOND => {
                (needed.min(window - length - SECOND), end - length - SECOND)
            }
            _ => (needed.min(window), end),
        };
        // A second early, since grace periods are whole seconds and requests take time.
        Self {
            force_at: end - needed.max(SECOND) - SECOND,
            end,
            deadline: deadline.at,
        }
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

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
        let evict_at = |deadline| {
            Schedule::new(&tolerating, &order(deadline), &Drain::default(), &turns).evict_at
        };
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
}
