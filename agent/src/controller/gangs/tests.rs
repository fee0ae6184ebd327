//! Controllers against a small model of the API server. The scenarios have the real one.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use jiff::{SignedDuration, Timestamp};
use proptest::prelude::*;
use tokio::time::Instant;

use super::registry::{Registry, Request, sight};
use super::{LabelKey, OWN_LABEL, selectors};
use crate::cluster::{Change, ClusterError, Disruption, Edit, LabelledPod, Pod};

const SPOT: &str = "spot_interruption";

#[derive(Default)]
struct Replica {
    registry: Registry,
    /// What its watch has yet to show, and whether each is a deletion.
    behind: VecDeque<(LabelledPod, bool)>,
    sent: Vec<Request>,
}

struct World {
    now: Timestamp,
    pods: BTreeMap<String, LabelledPod>,
    replicas: Vec<Replica>,
    chance: fastrand::Rng,
    protected: BTreeSet<String>,
    evicted: BTreeSet<String>,
    reported: Vec<String>,
    writes: usize,
}

fn answer(code: u16, message: &str) -> Result<(), ClusterError> {
    Err(ClusterError::Answer {
        code,
        message: message.into(),
    })
}

fn apply<T, U>(field: &mut Option<U>, edit: Edit<T>, make: impl FnOnce(T) -> U) {
    match edit {
        Edit::Keep => {}
        Edit::Set(value) => *field = Some(make(value)),
        Edit::Remove => *field = None,
    }
}

impl World {
    /// Each pod is named by its gang's letter and a number.
    fn new(replicas: usize, names: &[&str]) -> Self {
        let mut world = Self {
            now: "2027-03-02T10:00:00Z".parse().unwrap(),
            pods: BTreeMap::new(),
            replicas: Vec::from_iter((0..replicas).map(|_| Replica::default())),
            chance: fastrand::Rng::with_seed(1),
            protected: BTreeSet::new(),
            evicted: BTreeSet::new(),
            reported: Vec::new(),
            writes: 0,
        };
        names.iter().for_each(|name| world.create(name));
        world.run(5);
        world
    }

    fn second(&self) -> Timestamp {
        super::member::whole_second(self.now)
    }

    fn create(&mut self, name: &str) {
        let pod = LabelledPod {
            pod: Pod {
                uid: name.into(),
                name: name.into(),
                namespace: "team".into(),
                ..Pod::default()
            },
            labels: [(OWN_LABEL.into(), name[..1].into())].into(),
            created: self.second(),
            ..LabelledPod::default()
        };
        self.pods.insert(name.into(), pod);
        self.change(name, |_| ());
    }

    fn change(&mut self, name: &str, change: impl FnOnce(&mut LabelledPod)) {
        let pod = self.pods.get_mut(name).unwrap();
        change(pod);
        self.writes += 1;
        pod.version = self.writes.to_string();
        self.replicas
            .iter_mut()
            .for_each(|it| it.behind.push_back((pod.clone(), false)));
    }

    fn mark(&mut self, name: &str, reason: &str) {
        let now = self.second();
        self.change(name, |it| {
            let since = it.pod.disruption.take().map_or(Some(now), |old| old.since);
            it.pod.disruption = Some(Disruption {
                reason: reason.into(),
                since,
            });
        });
    }

    /// As its node does.
    fn tell(&mut self, name: &str, seconds: i64) -> (String, Timestamp) {
        let told = (
            SPOT.to_owned(),
            self.second() + SignedDuration::from_secs(seconds),
        );
        self.change(name, |it| it.pod.told_of = Some(told.clone()));
        self.mark(name, "NoticeByGpuNodeAgent");
        told
    }

    fn delete(&mut self, name: &str) {
        let now = self.second();
        self.change(name, |it| {
            (it.pod.deleted_at, it.pod.deleted_by) = (Some(now), Some(now))
        });
    }

    fn evict(&mut self, name: &str) {
        if self.pods[name].pod.deleted_by.is_none() {
            self.mark(name, "EvictionByEvictionAPI");
            self.delete(name);
        }
    }

    fn remove(&mut self, name: &str) {
        let pod = self.pods.remove(name).unwrap();
        self.replicas
            .iter_mut()
            .for_each(|it| it.behind.push_back((pod.clone(), true)));
    }

    fn relist(&mut self, replica: usize) {
        let pods = self.pods.values().map(|pod| sight(OWN_LABEL, pod.clone()));
        let replica = &mut self.replicas[replica];
        replica.behind.clear();
        replica.registry.take_in(Change::Listing, self.now);
        replica.registry.take_in(
            Change::Listed(Instant::now(), Some(pods.collect())),
            self.now,
        );
    }

    fn restart(&mut self, replica: usize) {
        self.replicas[replica] = Replica::default();
        self.relist(replica);
    }

    fn serve(&mut self, Request { member, step, .. }: &Request) -> Result<(), ClusterError> {
        let name = &*member.name;
        match (self.pods.get(name), step.update(member, self.now)) {
            (None, _) => return answer(404, "not found"),
            (_, None) if self.protected.contains(name) => {
                return answer(429, "the pod's disruption budget");
            }
            (_, None) => {
                self.evicted.insert(name.into());
                self.evict(name);
            }
            (Some(pod), _) if *pod.version != *member.version => return answer(409, "modified"),
            (_, Some(update)) => self.change(name, |LabelledPod { pod, .. }| {
                apply(&mut pod.told_of, update.told, |told| told);
                apply(&mut pod.gang_order, update.order, Box::new);
                apply(&mut pod.disruption, update.mark, |mark| Disruption {
                    reason: "NoticeByGpuNodeAgent".into(),
                    since: Some(mark.at),
                });
            }),
        }
        Ok(())
    }

    /// The replica's earlier requests are answered, it sees some changes, and it sends more.
    fn turn(&mut self, index: usize, changes: usize, room: usize) {
        for request in std::mem::take(&mut self.replicas[index].sent) {
            let result = self.serve(&request);
            if self.replicas[index]
                .registry
                .answered(&request, &result, self.now)
            {
                self.reported.push(request.member.name.into());
            }
        }
        let Replica {
            registry,
            behind,
            sent,
        } = &mut self.replicas[index];
        for (pod, is_deleted) in behind.drain(..changes.min(behind.len())) {
            let change = if is_deleted {
                Change::Deleted
            } else {
                Change::Applied
            };
            registry.take_in(change(sight(OWN_LABEL, pod)), self.now);
        }
        *sent = registry.due(room, &mut self.chance, self.now);
    }

    fn run(&mut self, seconds: usize) {
        for _ in 0..seconds * 10 {
            (0..self.replicas.len()).for_each(|index| self.turn(index, usize::MAX, 32));
            self.now += SignedDuration::from_millis(100);
        }
    }

    fn pod(&self, name: &str) -> &Pod {
        &self.pods[name].pod
    }

    fn evicted(&self) -> Vec<&str> {
        self.evicted.iter().map(String::as_str).collect()
    }

    fn is_untouched(&self, name: &str) -> bool {
        let pod = self.pod(name);
        (
            &pod.told_of,
            &pod.disruption,
            &pod.gang_order,
            pod.deleted_by,
        ) == (&None, &None, &None, None)
    }

    #[track_caller]
    fn assert_at_rest(&mut self) {
        let writes = self.writes;
        self.run(10);
        assert_eq!(self.writes, writes);
    }
}

#[test]
fn a_notice_reaches_the_gang_follows_its_source_and_is_taken_back() {
    let mut world = World::new(2, &["a0", "a1", "a2", "b0"]);
    for seconds in [600, 84, 300] {
        let told = Some(world.tell("a0", seconds));
        world.run(1);
        for peer in ["a1", "a2"] {
            assert_eq!(
                (
                    &world.pod(peer).told_of,
                    world.pod(peer).disruption.is_some()
                ),
                (&told, true)
            );
        }
        world.assert_at_rest();
    }
    world.change("a0", |it| {
        (it.pod.told_of, it.pod.disruption) = (None, None)
    });
    world.run(1);
    assert!(world.pods.keys().all(|name| world.is_untouched(name)));
    assert!(world.evicted.is_empty() && !world.replicas[0].registry.is_busy());
}

#[test]
fn the_earliest_of_two_notices_wins_and_equal_ones_are_left_alone() {
    let mut world = World::new(2, &["a0", "a1", "a2", "a3"]);
    world.tell("a0", 500);
    world.run(1);
    let sooner = Some(world.tell("a1", 84));
    world.tell("a2", 84);
    world.run(2);
    assert!(world.pods.values().all(|it| it.pod.told_of == sooner));
    let ordered = world.pods.values().map(|it| it.pod.gang_order.is_some());
    assert_eq!(Vec::from_iter(ordered), [true, false, false, true]);
    world.assert_at_rest();
}

#[test]
fn the_condition_of_a_peer_never_gets_old_enough_to_be_reset() {
    let mut world = World::new(1, &["a0", "a1"]);
    world.tell("a0", 900);
    for _ in 0..60 {
        world.run(5);
        let since = world.pod("a1").disruption.as_ref().unwrap().since.unwrap();
        assert!(world.now.duration_since(since).as_secs() < 100);
    }
}

#[test]
fn only_an_end_with_the_condition_stops_a_gang() {
    let mut world = World::new(2, &["a0", "a1", "b0", "b1", "c0", "c1", "d0", "d1"]);
    world.mark("a0", "PreemptionByScheduler");
    world.delete("b0");
    world.change("c0", |it| it.pod.finished = true);
    world.tell("d0", 84);
    world.run(5);
    assert!(world.evicted.is_empty() && ["a1", "b1", "c1"].iter().all(|it| world.is_untouched(it)));
    world.delete("a0");
    world.change("d0", |it| it.pod.finished = true);
    world.run(1);
    assert_eq!(world.evicted(), ["a1", "d1"]);
    let reason = |name| world.pod(name).told_of.as_ref().map(|told| &*told.0);
    assert_eq!([reason("a1"), reason("d1")], [None, Some(SPOT)]);
}

#[test]
fn a_protected_peer_is_reported_once_and_its_late_eviction_spares_the_replacements() {
    let mut world = World::new(1, &["a0", "a1"]);
    world.protected.insert("a1".into());
    world.evict("a0");
    world.create("a2");
    world.run(500);
    world.remove("a0");
    assert_eq!(world.reported, ["a1"]);
    world.restart(0);
    world.protected.clear();
    world.run(3);
    world.restart(0);
    world.run(3);
    assert!(world.evicted() == ["a1"] && world.is_untouched("a2"));
}

#[test]
fn a_peer_that_stays_protected_is_given_up_and_belongs_to_the_new_gang() {
    let mut world = World::new(2, &["a0", "a1"]);
    world.protected.insert("a1".into());
    world.evict("a0");
    world.create("a2");
    world.run(300);
    world.restart(1);
    world.run(310);
    assert!(world.is_untouched("a1") && world.is_untouched("a2"));
    world.assert_at_rest();
    let told = Some(world.tell("a1", 84));
    world.run(1);
    assert_eq!(world.pod("a2").told_of, told);
}

#[test]
fn evicting_a_pod_that_had_ended_by_itself_stops_nobody() {
    let mut world = World::new(1, &["a0", "a1"]);
    let now = world.second();
    world.change("a0", |it| (it.pod.finished, it.ended) = (true, Some(now)));
    world.run(30);
    world.evict("a0");
    world.run(2);
    world.restart(0);
    world.run(2);
    assert!(world.is_untouched("a1"));
}

#[test]
fn a_pod_that_leaves_its_gang_loses_its_order_and_one_that_sigterm_ends_keeps_its_condition() {
    let mut world = World::new(2, &["a0", "a1", "a2"]);
    world.change("a2", |it| it.pod.signal = Some("TERM".into()));
    world.tell("a0", 84);
    world.run(1);
    world.change("a1", |it| it.labels.clear());
    world.run(1);
    assert!(world.is_untouched("a1"));
    world.change("a0", |it| it.pod.told_of = None);
    world.run(1);
    assert!(world.pod("a2").told_of.is_none() && world.pod("a2").disruption.is_some());
    world.assert_at_rest();
}

#[test]
fn a_stop_that_no_controller_saw_is_made_up_for_while_it_is_recent() {
    for (minutes, is_gone, evicted) in [
        (1, false, &["a1", "b1"][..]),
        (1, true, &["b1"]),
        (11, false, &["b1"]),
    ] {
        let mut world = World::new(1, &["a0", "a1", "b0", "b1"]);
        world.tell("b0", 900);
        world.run(1);
        for (old, new) in [("a0", "a2"), ("b0", "b2")] {
            world.evict(old);
            world.create(new);
            if is_gone {
                world.remove(old);
            }
        }
        world.now += SignedDuration::from_mins(minutes);
        world.restart(0);
        world.run(2);
        assert_eq!(world.evicted(), evicted);
        assert!(world.is_untouched("a2") && world.is_untouched("b2"));
    }
}

#[test]
fn a_finishing_peer_is_marked_and_keeps_its_logs() {
    let mut world = World::new(1, &["a0", "a1"]);
    world.change("a1", |it| it.pod.finishing = true);
    world.evict("a0");
    world.run(3);
    assert!(world.evicted.is_empty() && world.pod("a1").disruption.is_some());
}

#[test]
fn namespace_label_and_owner_decide_who_belongs() {
    let mut world = World::new(1, &["a0", "a1", "a2", "a3", "a4", "b0"]);
    let label = |value: &str| BTreeMap::from([(OWN_LABEL.to_owned(), value.to_owned())]);
    world.change("a1", |it| it.pod.namespace = "other".into());
    world.change("a2", |it| it.pod.stays = true);
    world.change("a3", |it| it.labels = label(""));
    world.change("a4", |it| it.labels = label("b"));
    world.change("b0", |it| it.labels = label("a"));
    world.evict("a0");
    world.run(1);
    assert_eq!(world.evicted(), ["b0"]);
}

#[test]
fn a_pod_goes_by_the_first_of_its_labels() {
    let keys = [" x/job ", OWN_LABEL, "set", "x/job"].map(|key| key.parse::<LabelKey>().unwrap());
    let selectors = Vec::from_iter(selectors(&keys).into_iter().map(|(_, selector)| selector));
    assert_eq!(
        selectors,
        [
            OWN_LABEL,
            "x/job,!gpu-node-agent/gang",
            "set,!gpu-node-agent/gang,!x/job"
        ]
    );
    for text in ["", "a=b", "!a", "a b", "X.io/a", "a/b/c"] {
        assert!(text.parse::<LabelKey>().is_err(), "{text}");
    }
}

proptest! {
    #![proptest_config(crate::seeded(512))]

    /// Each pod is replaced as soon as it is terminating. It goes for good once its stop is on record.
    #[test]
    fn a_gang_stops_whole_and_alone_whatever_lags_or_restarts(
        is_told in any::<bool>(),
        events in prop::collection::vec((0..7u8, 0..2usize, 1..6usize), 0..80),
    ) {
        let old = ["a0", "a1", "a2", "a3", "a4"];
        let mut world = World::new(2, &[&old[..], &["b0"]].concat());
        if is_told {
            world.tell("a0", 84);
            world.turn(0, usize::MAX, 2);
            world.now += SignedDuration::from_secs(3);
        }
        world.evict("a0");
        for (event, replica, amount) in events {
            match event {
                0 => world.restart(replica),
                1 => world.relist(replica),
                2 => world.now += SignedDuration::from_millis(400 * amount as i64),
                3 if world.pods.contains_key(old[amount - 1]) => world.change(old[amount - 1], |_| ()),
                _ => world.turn(replica, amount, amount),
            }
            let is_recorded = |it: &LabelledPod| it.pod.gang_order.as_ref().is_some_and(|order| order.stop);
            for name in old {
                if world.pods.get(name).is_some_and(|it| it.pod.deleted_by.is_some()) {
                    if !world.pods.contains_key(&format!("{name}-new")) {
                        world.create(&format!("{name}-new"));
                    } else if world.pods.iter().any(|(other, it)| other != name && is_recorded(it)) {
                        world.remove(name);
                    }
                }
            }
        }
        world.run(4);
        for (name, LabelledPod { pod, .. }) in &world.pods {
            match old.contains(&&**name) {
                true => prop_assert!(pod.deleted_by.is_some() && pod.disruption.is_some(), "{name}"),
                false => prop_assert!(world.is_untouched(name), "{pod:?}"),
            }
        }
        world.assert_at_rest();
    }
}
