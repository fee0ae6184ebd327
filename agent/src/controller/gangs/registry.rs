//! The gangs that one label makes. Pure.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use jiff::Timestamp;

use super::gang::{Carried, Gang, Step};
use super::member::{Life, Member};
use crate::cluster::{Change, ClusterError, LabelledPod, PodId};

/// `namespace/value`. Neither can have a slash.
type GangName = Rc<str>;

/// A pod, with its gang if it has one. Boxed, so that a list gives its memory back as it is taken in.
pub type Sighting = (Option<GangName>, Box<Member>);

pub fn sight(label: &str, pod: LabelledPod) -> Sighting {
    // An eviction would only bring a DaemonSet's pod back.
    let value = pod
        .labels
        .get(label)
        .filter(|value| !value.is_empty() && !pod.pod.stays);
    let name = value.map(|value| format!("{}/{value}", pod.pod.namespace).into());
    (name, Box::new(pod.into()))
}

#[derive(Clone, Debug)]
pub struct Request {
    gang: GangName,
    pub member: Member,
    pub step: Step,
}

impl Request {
    pub fn pod(&self) -> PodId {
        PodId {
            namespace: self.gang.split('/').next().unwrap_or_default().into(),
            name: self.member.name.to_string(),
            uid: self.member.uid.to_string(),
        }
    }
}

#[derive(Default)]
pub struct Registry {
    gangs: HashMap<GangName, Gang>,
    /// By pod UID, since a label can be changed.
    homes: HashMap<Rc<str>, GangName>,
    busy: HashSet<GangName>,
    /// For the pods that left their gang with an order, which their nodes would still follow.
    farewells: Vec<Request>,
}

impl Registry {
    pub fn take_in(&mut self, change: Change<Sighting>, now: Timestamp) {
        match change {
            Change::Listing => self.forget_idle(),
            Change::Listed(_, None) => {}
            Change::Listed(_, Some(pods)) => self.replace(pods, now),
            Change::Applied(pod) => self.observe(pod, now),
            Change::Deleted(pod) => {
                // A pod that loses its label is deleted too, for this watch.
                self.observe(pod.clone(), now);
                self.observe((None, pod.1), now);
            }
        }
    }

    /// Makes room for a list, which will bring them back.
    fn forget_idle(&mut self) {
        self.gangs.retain(|name, _| self.busy.contains(name));
        self.homes.retain(|_, name| self.busy.contains(name));
        self.gangs.shrink_to_fit();
        self.homes.shrink_to_fit();
    }

    fn replace(&mut self, pods: Vec<Sighting>, now: Timestamp) {
        let earlier = std::mem::take(self).gangs.into_values();
        let mut carried: Carried = earlier.flat_map(Gang::into_progress).collect();
        self.homes.reserve(pods.len());
        for (name, member) in pods {
            if let Some(name) = name {
                self.house(name, &member).seat(*member, &mut carried);
            }
        }
        for (name, gang) in &mut self.gangs {
            gang.settle(now);
            if gang.is_busy(now) {
                self.busy.insert(name.clone());
            }
        }
    }

    fn house(&mut self, name: GangName, member: &Member) -> &mut Gang {
        let entry = self.gangs.entry(name);
        self.homes.insert(member.uid.clone(), entry.key().clone());
        entry.or_default()
    }

    fn observe(&mut self, (name, member): Sighting, now: Timestamp) {
        if let Some(home) = self
            .homes
            .get(&member.uid)
            .filter(|home| name.as_ref() != Some(home))
        {
            if name.is_none() && member.life == Life::Alive && member.order().is_some() {
                self.farewells.push(Request {
                    gang: home.clone(),
                    member: *member.clone(),
                    step: Step::Withdraw,
                });
            }
            self.remove(&member.uid);
        }
        if let Some(name) = name {
            self.house(name.clone(), &member).observe(*member, now);
            self.busy.insert(name);
        }
    }

    fn remove(&mut self, uid: &str) {
        if let Some(name) = self.homes.remove(uid)
            && let Some(gang) = self.gangs.get_mut(&name)
        {
            gang.remove(uid);
            if gang.is_empty() {
                self.gangs.remove(&name);
            }
        }
    }

    pub fn is_busy(&self) -> bool {
        !self.busy.is_empty()
    }

    /// Up to `room` requests. Chance picks them, so that two replicas share the work.
    pub fn due(&mut self, room: usize, chance: &mut fastrand::Rng, now: Timestamp) -> Vec<Request> {
        self.busy
            .retain(|name| self.gangs.get(name).is_some_and(|gang| gang.is_busy(now)));
        let steps = |name: &GangName| {
            Vec::from_iter(
                self.gangs[name]
                    .due(now)
                    .into_iter()
                    .map(|it| (name.clone(), it)),
            )
        };
        let mut due: Vec<_> = self.busy.iter().flat_map(steps).collect();
        chance.shuffle(&mut due);
        due.sort_by_key(|(_, (_, step))| match step {
            Step::Evict(_) => 0,
            Step::Record(_) => 2,
            _ => 1,
        });
        let farewells = Vec::from_iter(self.farewells.drain(..room.min(self.farewells.len())));
        let requests =
            due.into_iter()
                .take(room - farewells.len())
                .filter_map(|(gang, (place, step))| {
                    let member = self.gangs.get_mut(&gang)?.send(place);
                    Some(Request { gang, member, step })
                });
        requests.chain(farewells).collect()
    }

    /// Returns whether this is the first refusal of the member's eviction.
    pub fn answered(
        &mut self,
        request: &Request,
        result: &Result<(), ClusterError>,
        now: Timestamp,
    ) -> bool {
        let gang = self
            .homes
            .get(&request.member.uid)
            .and_then(|name| self.gangs.get_mut(name));
        gang.is_some_and(|gang| gang.answered(&request.member, &request.step, result, now))
    }
}
