//! The little that the controller keeps of a pod, since it may hold every pod of a cluster.

use std::rc::Rc;

use jiff::{SignedDuration, Timestamp};

use crate::cluster::{Disruption, GangOrder, LabelledPod};

/// Kubelet dates its own condition after the containers that it has killed, and clocks differ.
const MARK_LAG: SignedDuration = SignedDuration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Life {
    /// Pending or running.
    Alive,
    /// Its containers have ended, which its phase is about to show.
    Finishing,
    /// Terminating or ended.
    Over,
}

#[derive(Clone, Debug)]
pub struct Member {
    pub uid: Rc<str>,
    pub name: Box<str>,
    pub node: Box<str>,
    pub version: Box<str>,
    pub created: Timestamp,
    pub grace_seconds: u32,
    pub life: Life,
    pub is_ended_by_signal: bool,
    /// Most pods have none.
    news: Option<Box<News>>,
}

#[derive(Clone, Debug)]
struct News {
    told: Option<(String, Timestamp)>,
    disruption: Option<Disruption>,
    order: Option<Box<GangOrder>>,
    deleted: Option<Timestamp>,
    ended: Option<Timestamp>,
}

pub fn whole_second(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second()).unwrap_or(time)
}

impl From<LabelledPod> for Member {
    fn from(
        LabelledPod {
            pod,
            node,
            created,
            ended,
            version,
            ..
        }: LabelledPod,
    ) -> Self {
        let is_ended_by_signal = pod.is_ended_by_signal();
        let told = pod
            .told_of
            .map(|(reason, time)| (reason, whole_second(time)));
        let news = News {
            // A copy of a pod has the annotations of the original.
            told: told.filter(|(_, time)| *time >= created),
            disruption: pod.disruption,
            order: pod.gang_order,
            deleted: pod.deleted_at,
            ended,
        };
        let has_news = news.told.is_some() || news.disruption.is_some() || news.order.is_some();
        Self {
            uid: pod.uid.into(),
            name: pod.name.into(),
            node: node.into(),
            version: version.into(),
            created,
            grace_seconds: pod.grace_seconds,
            is_ended_by_signal,
            life: match (pod.finished || pod.deleted_by.is_some(), pod.finishing) {
                (true, _) => Life::Over,
                (false, true) => Life::Finishing,
                (false, false) => Life::Alive,
            },
            news: has_news.then(|| Box::new(news)),
        }
    }
}

impl Member {
    pub fn order(&self) -> Option<&GangOrder> {
        self.news.as_ref()?.order.as_deref()
    }

    pub fn disruption(&self) -> Option<&Disruption> {
        self.news.as_ref()?.disruption.as_ref()
    }

    /// The condition alone is only a warning.
    pub fn is_stopped(&self) -> bool {
        self.life == Life::Over && self.disruption().is_some()
    }

    /// An eviction gives the condition even to a pod that had long ended by itself.
    pub fn was_marked_after_its_end(&self) -> bool {
        let times = self
            .news
            .as_ref()
            .and_then(|news| news.ended.zip(news.disruption.as_ref()?.since));
        times.is_some_and(|(ended, marked)| marked.duration_since(ended) > MARK_LAG)
    }

    /// What its own node has told it, as opposed to its gang.
    pub fn own_notice(&self) -> Option<&(String, Timestamp)> {
        let told = self.news.as_ref()?.told.as_ref()?;
        let is_ordered =
            |order: &GangOrder| order.reason == told.0 && order.deadline == Some(told.1);
        (!self.order().is_some_and(is_ordered)).then_some(told)
    }

    /// An order that has this member as its source.
    fn give_order(&self, reason: &str, deadline: Option<Timestamp>, now: Timestamp) -> GangOrder {
        GangOrder {
            source: self.name.to_string(),
            source_uid: self.uid.to_string(),
            node: self.node.to_string(),
            reason: reason.into(),
            deadline,
            since: whole_second(now),
            stop: false,
        }
    }

    /// The order that passes its own notice on to the others.
    pub fn warning(&self, now: Timestamp) -> Option<GangOrder> {
        let (reason, deadline) = self.own_notice()?;
        Some(self.give_order(reason, Some(*deadline), now))
    }

    /// The order that its stop gives the others. Its time is the earliest at which
    /// the disruption can have begun, so that no replacement is older.
    pub fn stop(&self, now: Timestamp) -> Option<GangOrder> {
        let news = self.news.as_ref().filter(|_| self.is_stopped())?;
        let disruption = news.disruption.as_ref()?;
        let times = [news.deleted, news.ended, disruption.since]
            .into_iter()
            .flatten();
        let since = whole_second(times.fold(now, Timestamp::min));
        let untold = || self.give_order(&disruption.reason, None, now);
        let warning = self.warning(now).or_else(|| self.order().cloned());
        Some(GangOrder {
            since,
            stop: true,
            ..warning.unwrap_or_else(untold)
        })
    }
}
