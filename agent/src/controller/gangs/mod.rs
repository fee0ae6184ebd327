//! Gangs: pods that are told together and stopped together.
//!
//! A write names the pod's version, so of two replicas one wins, and that one evicts. A watch shows
//! changes in order, so a stop concerns the members known at that moment. A list does not, so there
//! it concerns those created before the disruption can have begun. Every pod that a stop concerns
//! gets the order, and then starts no stop of its own.

mod gang;
mod member;
mod registry;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::str::FromStr;
use std::time::Duration;

use futures::future::{join, join_all};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use jiff::Timestamp;
use tokio::sync::Notify;
use tokio::time::sleep;

use self::gang::Step;
use self::registry::{Registry, Request, sight};
use crate::cluster::events::EventQueue;
use crate::cluster::fleet::Fleet;
use crate::cluster::{Change, ClusterError, Edit, Owner, withdrawal};
use crate::kubelet::flags::check_pair;
use crate::retry::Outage;

pub const OWN_LABEL: &str = "gpu-node-agent/gang";
const IN_FLIGHT_LIMIT: usize = 32;
const TICK: Duration = Duration::from_millis(100);

/// The key of a label whose values name gangs.
#[derive(Clone, Debug)]
pub struct LabelKey(pub(super) String);

impl FromStr for LabelKey {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let remedy = "give a label's key without a value, such as jobset.sigs.k8s.io/jobset-uid";
        check_pair(text.trim(), "").map_err(|why| format!("{why}; {remedy}"))?;
        Ok(Self(text.trim().into()))
    }
}

/// Each key with the selector of its pods. A pod that has several goes by the first.
fn selectors(labels: &[LabelKey]) -> Vec<(&str, String)> {
    let (mut selectors, mut earlier) = (Vec::new(), String::new());
    for key in std::iter::once(OWN_LABEL).chain(labels.iter().map(|key| &*key.0)) {
        if selectors.iter().all(|(known, _)| *known != key) {
            selectors.push((key, format!("{key}{earlier}")));
            earlier += &format!(",!{key}");
        }
    }
    selectors
}

/// Never returns.
pub async fn serve(fleet: &Fleet, labels: &[LabelKey]) {
    let events = EventQueue::default();
    let keeper = Keeper {
        fleet,
        events: &events,
    };
    let keepers = selectors(labels)
        .into_iter()
        .map(|(key, selector)| keeper.keep(key, selector));
    join(
        join_all(keepers),
        events.deliver(async |event| fleet.raise(event).await),
    )
    .await;
}

struct Keeper<'a> {
    fleet: &'a Fleet,
    events: &'a EventQueue,
}

impl Keeper<'_> {
    async fn keep(&self, label: &str, selector: String) {
        let (registry, changed) = (RefCell::new(Registry::default()), Notify::new());
        let following = self.fleet.follow_pods(
            &selector,
            |pod| sight(label, pod),
            |change| {
                if let Change::Listed(_, Some(pods)) = &change {
                    let pods = pods.len();
                    tracing::info!(
                        step = "gangs",
                        label,
                        pods,
                        "following the {pods} pods that have the label {label}"
                    );
                }
                registry.borrow_mut().take_in(change, Timestamp::now());
                changed.notify_one();
            },
        );
        join(following, self.act(&registry, &changed)).await;
    }

    async fn act(&self, registry: &RefCell<Registry>, changed: &Notify) {
        let (mut in_flight, mut chance) = (FuturesUnordered::new(), fastrand::Rng::new());
        let mut outage = Outage::new("tell and stop gangs");
        loop {
            let room = IN_FLIGHT_LIMIT - in_flight.len();
            let due = registry
                .borrow_mut()
                .due(room, &mut chance, Timestamp::now());
            in_flight.extend(due.into_iter().map(|request| async {
                let result = self.send(&request).await;
                (request, result)
            }));
            let is_busy = registry.borrow().is_busy();
            let mut answer = tokio::select! {
                Some(answer) = in_flight.next() => Some(answer),
                () = changed.notified() => None,
                () = sleep(TICK), if is_busy => None,
            };
            while let Some((request, result)) = answer {
                let is_blocked =
                    registry
                        .borrow_mut()
                        .answered(&request, &result, Timestamp::now());
                match (result, &request.step) {
                    (Ok(()), _) => outage.succeeded(),
                    (Err(error), Step::Evict(order)) if error.is_refusal() => {
                        if is_blocked {
                            Owner {
                                events: self.events,
                                pod: &request.pod(),
                                cause: &order.cause(&request.member.uid),
                            }
                            .blocked(&error);
                        }
                    }
                    // The other replica was first, or the pod has changed or gone.
                    (Err(error), _) if matches!(error.code(), Some(404 | 409)) => {}
                    (Err(error), _) => outage.failed(error),
                }
                answer = in_flight.next().now_or_never().flatten();
            }
        }
    }

    async fn send(&self, request: &Request) -> Result<(), ClusterError> {
        let (Request { member, step, .. }, pod, now) = (request, &request.pod(), Timestamp::now());
        let update = step.update(member, now);
        match &update {
            Some(update) => self.fleet.update(pod, &member.version, update).await?,
            None => self.fleet.evict(pod).await?,
        }
        let events = self.events;
        match (step, update.map(|update| update.told)) {
            (Step::Evict(order), _) => Owner {
                events,
                pod,
                cause: &order.cause(&request.member.uid),
            }
            .evicted(member.grace_seconds, now),
            (Step::Order(order), Some(Edit::Set((reason, time)))) if !order.stop => Owner {
                events,
                pod,
                cause: &order.cause(&request.member.uid),
            }
            .told(&reason, time),
            (Step::Withdraw, _) => {
                events.push(withdrawal(pod, &member.version));
                tracing::info!(
                    step = "withdrawn",
                    pod = pod.to_string(),
                    "took back what {pod} was told"
                )
            }
            _ => {}
        }
        Ok(())
    }
}
