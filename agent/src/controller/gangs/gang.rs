//! One gang: who is told, who has to stop, and which request each member is due. Pure.
//!
//! Replacements have the label of the pods that they replace, so a stop is written down on each
//! pod that it concerns. A pod that carries such an order never starts another stop.
//!
//! So a replica that starts late finds a stop only while the stopped pod, or one that was told, is
//! still listed.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use jiff::{SignedDuration, Timestamp};

use super::member::{Life, Member, whole_second};
use crate::cluster::{ClusterError, Edit, GangOrder, Mark, PodUpdate};

/// A stop that was not carried out for this long is history, and the gang has lived through it.
const MEMORY: SignedDuration = SignedDuration::from_mins(10);
/// Kubernetes resets a running pod's condition after two minutes. Its node renews it after one.
const RENEWAL: SignedDuration = SignedDuration::from_secs(90);
/// The replica that wrote an order evicts. The other gives it this long.
const COURTESY: SignedDuration = SignedDuration::from_millis(500);
/// How long the watch is given to bring a pod's next version.
const WATCH_LAG: SignedDuration = SignedDuration::from_secs(1);
const AFTER_REFUSAL: SignedDuration = SignedDuration::from_secs(2);

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// Write the order, with the condition and what it tells.
    Order(Rc<GangOrder>),
    /// Note a stop on a pod that is over already.
    Record(Rc<GangOrder>),
    /// Remove the order of a pod whose own notice is no later.
    Release,
    /// Remove the order and all that came with it.
    Withdraw,
    Evict(Rc<GangOrder>),
}

/// What this replica knows of a member beyond what the pod says.
#[derive(Clone, Debug, Default)]
pub struct Progress {
    stop: Option<Rc<GangOrder>>,
    in_flight: bool,
    /// The version that the last write was for, and when that was answered.
    written: Option<(Box<str>, Timestamp)>,
    evict_at: Option<Timestamp>,
    is_evicted: bool,
    blocked_since: Option<Timestamp>,
    /// The pod has been seen with its stop order.
    is_recorded: bool,
}

/// By pod UID.
pub type Carried = HashMap<Rc<str>, Box<Progress>>;

#[derive(Clone, Debug)]
struct Seat {
    member: Member,
    progress: Option<Box<Progress>>,
}

#[derive(Clone, Debug, Default)]
pub struct Gang(Vec<Seat>);

impl Seat {
    fn stop(&self) -> Option<&Rc<GangOrder>> {
        self.progress.as_ref()?.stop.as_ref()
    }

    fn progress(&mut self) -> &mut Progress {
        self.progress.get_or_insert_default()
    }

    fn has_stop_order(&self) -> bool {
        self.member.order().is_some_and(|order| order.stop)
    }

    fn lacks_mark(&self, now: Timestamp) -> bool {
        let is_fading = |since| now.duration_since(since) >= RENEWAL;
        self.member
            .disruption()
            .is_none_or(|it| it.is_ours() && it.since.is_some_and(is_fading))
    }

    /// Takes in a stop order that the pod carries, and returns it if it is news.
    fn adopt(&mut self, now: Timestamp) -> Option<Rc<GangOrder>> {
        if !self.has_stop_order() {
            // One of the replicas has given the stop up.
            self.progress.take_if(|progress| progress.is_recorded);
            return None;
        }
        let order = Rc::new(self.member.order()?.clone());
        let progress = self.progress();
        progress.is_recorded = true;
        progress.evict_at.get_or_insert(now + COURTESY);
        progress
            .stop
            .replace(order.clone())
            .is_none()
            .then_some(order)
    }

    fn wanted(&self, warning: Option<&Rc<GangOrder>>, now: Timestamp) -> Option<Step> {
        let member = &self.member;
        if let Some((stop, progress)) = self.stop().zip(self.progress.as_ref()) {
            let is_due = progress.evict_at.is_some_and(|time| time <= now);
            return match member.life {
                Life::Over => {
                    let could_mislead =
                        member.is_stopped() && !self.has_stop_order() && is_recent(stop, now);
                    could_mislead.then(|| Step::Record(stop.clone()))
                }
                _ if progress.is_evicted => None,
                _ if progress
                    .blocked_since
                    .is_some_and(|since| now.duration_since(since) > MEMORY) =>
                {
                    self.has_stop_order().then_some(Step::Withdraw)
                }
                // One that is finishing keeps its logs this way.
                Life::Alive if is_due => Some(Step::Evict(stop.clone())),
                _ => (!self.has_stop_order() || self.lacks_mark(now))
                    .then(|| Step::Order(stop.clone())),
            };
        }
        let own_deadline = member.own_notice().map(|(_, time)| *time);
        match (warning, member.order()) {
            _ if member.life == Life::Over => None,
            (None, order) => order.map(|_| Step::Withdraw),
            (Some(warning), order)
                if own_deadline.is_some() && own_deadline <= warning.deadline =>
            {
                order.map(|_| Step::Release)
            }
            // The annotations alone are not put right: a node that disagrees would never give in.
            (Some(new), Some(old))
                if (&old.source_uid, old.told()) == (&new.source_uid, new.told()) =>
            {
                self.lacks_mark(now)
                    .then(|| Step::Order(Rc::new(old.clone())))
            }
            (Some(warning), _) => Some(Step::Order(warning.clone())),
        }
    }

    fn may_send(&self, step: &Step, now: Timestamp) -> bool {
        let is_awaited = |(version, at): &(Box<str>, Timestamp)| {
            *version == self.member.version
                && now < *at + WATCH_LAG
                && !matches!(step, Step::Evict(_))
        };
        let progress = self.progress.as_ref();
        progress.is_none_or(|it| !it.in_flight && !it.written.as_ref().is_some_and(is_awaited))
    }
}

fn is_recent(stop: &GangOrder, now: Timestamp) -> bool {
    now.duration_since(stop.since) <= MEMORY
}

impl Step {
    /// `None` for an eviction.
    pub fn update(&self, member: &Member, now: Timestamp) -> Option<PodUpdate> {
        let mut update = PodUpdate::default();
        let is_foreign = member.disruption().is_some_and(|it| !it.is_ours());
        match self {
            Self::Evict(_) => return None,
            Self::Order(order) => {
                if member.order() != Some(order) {
                    let deadline = order
                        .deadline
                        .map(|time| if order.stop { whole_second(now) } else { time });
                    let order = GangOrder {
                        deadline,
                        ..GangOrder::clone(order)
                    };
                    update.told = order.told().map_or(Edit::Keep, Edit::Set);
                    update.order = Edit::Set(order);
                }
                if !is_foreign {
                    update.mark = Edit::Set(Mark {
                        cause: order.cause(&member.uid),
                        at: now,
                        is_forced: false,
                    });
                }
            }
            // Without a deadline, which would have its node signal a pod that is shutting down.
            Self::Record(order) => {
                update.order = Edit::Set(GangOrder {
                    deadline: None,
                    ..GangOrder::clone(order)
                })
            }
            Self::Release => update.order = Edit::Remove,
            Self::Withdraw => {
                (update.order, update.told) = (Edit::Remove, Edit::Remove);
                if !is_foreign && !member.is_ended_by_signal {
                    update.mark = Edit::Remove;
                }
            }
        }
        Some(update)
    }
}

impl Gang {
    /// Adds a member from a list. [`Self::settle`] follows the last.
    pub fn seat(&mut self, member: Member, carried: &mut Carried) {
        let progress = carried.remove(&member.uid);
        // Small gangs may be many.
        self.0.reserve_exact(usize::from(self.0.len() < 16));
        self.0.push(Seat { member, progress });
    }

    pub fn into_progress(self) -> impl Iterator<Item = (Rc<str>, Box<Progress>)> {
        self.0
            .into_iter()
            .filter_map(|seat| Some((seat.member.uid, seat.progress?)))
    }

    /// Works out the stops from a list, which does not show what came first.
    pub fn settle(&mut self, now: Timestamp) {
        for index in 0..self.0.len() {
            if let Some(stop) = self.0[index].adopt(now) {
                self.stop_elders(&stop, now);
            }
        }
        let unharmed = self.0.iter().filter(|seat| !seat.member.is_stopped());
        let unharmed: HashSet<_> = unharmed.map(|seat| seat.member.uid.clone()).collect();
        let found = self
            .0
            .iter()
            .enumerate()
            .filter_map(|(index, Seat { member, .. })| {
                let orphaned = member
                    .order()
                    .filter(|order| !unharmed.contains(&*order.source_uid));
                let orphaned = orphaned.map(|order| GangOrder {
                    stop: true,
                    ..order.clone()
                });
                let own = || {
                    member
                        .stop(now)
                        .filter(|_| !member.was_marked_after_its_end())
                };
                Some((orphaned.or_else(own)?, index))
            });
        let mut found: Vec<_> = found.collect();
        // The earliest accounts for those that it caused.
        found.sort_by_key(|(stop, _)| stop.since);
        for (stop, index) in found {
            if self.0[index].stop().is_none() {
                let stop = Rc::new(stop);
                self.0[index].progress().stop = Some(stop.clone());
                self.stop_elders(&stop, now);
            }
        }
    }

    /// Takes in a pod from the watch, which shows changes in their order.
    pub fn observe(&mut self, member: Member, now: Timestamp) {
        let known = self.0.iter().position(|seat| seat.member.uid == member.uid);
        let was_alive = known.is_some_and(|index| self.0[index].member.life != Life::Over);
        match known {
            Some(index) => self.0[index].member = member,
            None => self.seat(member, &mut Carried::new()),
        }
        let index = known.unwrap_or(self.0.len() - 1);
        let seat = &mut self.0[index];
        if let Some(stop) = seat.adopt(now) {
            return self.stop_elders(&stop, now);
        }
        let Some(stop) = seat
            .member
            .stop(now)
            .filter(|_| seat.stop().is_none())
            .map(Rc::new)
        else {
            return;
        };
        if !was_alive && seat.member.was_marked_after_its_end() {
            return;
        }
        seat.progress().stop = Some(stop.clone());
        // Nothing can have replaced a pod that was alive until this very change.
        match was_alive {
            true => self.stop_those(&stop, |_| true),
            false => self.stop_elders(&stop, now),
        }
    }

    fn stop_elders(&mut self, stop: &Rc<GangOrder>, now: Timestamp) {
        if is_recent(stop, now) {
            self.stop_those(stop, |member| member.created < stop.since);
        }
    }

    fn stop_those(&mut self, stop: &Rc<GangOrder>, belongs: impl Fn(&Member) -> bool) {
        for seat in self.0.iter_mut().filter(|seat| belongs(&seat.member)) {
            seat.progress().stop.get_or_insert_with(|| stop.clone());
        }
    }

    pub fn remove(&mut self, uid: &str) {
        self.0.retain(|seat| *seat.member.uid != *uid);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether the mere passing of time may bring a step.
    pub fn is_busy(&self, now: Timestamp) -> bool {
        self.0.iter().any(|seat| match seat.member.life {
            Life::Over => seat.wanted(None, now).is_some(),
            _ => {
                seat.stop().is_some()
                    || seat.member.order().is_some()
                    || seat.member.own_notice().is_some()
            }
        })
    }

    /// The steps that may be taken now, each with its member's place.
    pub fn due(&self, now: Timestamp) -> Vec<(usize, Step)> {
        let living = self
            .0
            .iter()
            .filter(|seat| seat.member.life != Life::Over && seat.stop().is_none());
        let told = living.filter_map(|Seat { member, .. }| Some((member.own_notice()?.1, member)));
        let first = told.min_by_key(|(deadline, member)| (*deadline, &member.uid));
        let warning = first
            .and_then(|(_, member)| member.warning(now))
            .map(Rc::new);
        let steps = self.0.iter().enumerate().filter_map(|(place, seat)| {
            let step = seat.wanted(warning.as_ref(), now)?;
            seat.may_send(&step, now).then_some((place, step))
        });
        steps.collect()
    }

    /// Notes that a step is on its way, and returns the member as the step found it.
    pub fn send(&mut self, place: usize) -> Member {
        self.0[place].progress().in_flight = true;
        self.0[place].member.clone()
    }

    /// Returns whether this is the first refusal of the member's eviction.
    pub fn answered(
        &mut self,
        member: &Member,
        step: &Step,
        result: &Result<(), ClusterError>,
        now: Timestamp,
    ) -> bool {
        let Some(seat) = self.0.iter_mut().find(|seat| seat.member.uid == member.uid) else {
            return false;
        };
        let progress = seat.progress();
        progress.in_flight = false;
        if !matches!(step, Step::Evict(_)) {
            progress.written = Some((member.version.clone(), now));
        }
        match (step, result) {
            (Step::Evict(_), Ok(())) => progress.is_evicted = true,
            (Step::Evict(_), Err(error)) if error.is_refusal() => {
                progress.evict_at = Some(now + AFTER_REFUSAL);
                let is_first = progress.blocked_since.is_none();
                progress.blocked_since.get_or_insert(now);
                return is_first;
            }
            (Step::Evict(_), Err(_)) => progress.evict_at = Some(now + COURTESY),
            // A pod that cannot be written to is evicted all the same.
            (Step::Order(order), _) if order.stop && progress.blocked_since.is_none() => {
                match result {
                    Err(error) if error.code() == Some(409) => {
                        progress.evict_at = progress.evict_at.or(Some(now + WATCH_LAG))
                    }
                    _ => progress.evict_at = Some(now),
                }
            }
            _ => {}
        }
        false
    }
}
