//! Sending a drain's requests to the API server, and telling people how they went.

use std::time::Duration;

use super::Drainer;
use super::schedule::{Origin, Schedule};
use super::steps::Request;
use super::telling::Word;
use crate::cluster::events::{EventQueue, EventReason};
use crate::cluster::{Cluster, ClusterError, Edit, Mark, Owner, Pod, PodUpdate};

/// The condition matters less than the SIGTERM that waits behind it.
const MARK_TIMEOUT: Duration = Duration::from_millis(800);

/// Why a pod has to go, for its owner.
pub fn cause(pod: &Pod, schedule: &Schedule, node: Option<&str>) -> String {
    match (schedule.origin, &pod.gang_order) {
        (Origin::Gang, Some(order)) => order.cause(&pod.uid),
        _ => format!("{} on {}", schedule.reason(pod), node.unwrap_or("its node")),
    }
}

impl<C: Cluster> Drainer<'_, C> {
    pub(super) async fn send(
        &self,
        node: &str,
        pod: &Pod,
        schedule: &Schedule,
        request: &Request,
    ) -> Result<(), ClusterError> {
        let (cluster, now) = (self.cluster, self.clock.now());
        let cause = &cause(pod, schedule, Some(node));
        let owner = Owner {
            events: self.events,
            pod: &pod.id(),
            cause,
        };
        let marking = |is_forced| PodUpdate {
            mark: Edit::Set(Mark {
                cause: cause.clone(),
                at: now,
                is_forced,
            }),
            ..PodUpdate::default()
        };
        let telling = |reason: &str, time| PodUpdate {
            told: Edit::Set((reason.into(), time)),
            ..PodUpdate::default()
        };
        match *request {
            Request::Tell(Word::Notice(ref reason, time)) => {
                let notice = PodUpdate {
                    mark: marking(false).mark,
                    ..telling(reason, time)
                };
                cluster.update(pod, &notice).await?;
                owner.told(reason, time);
            }
            Request::Tell(Word::Correction(ref reason, time)) => {
                cluster.update(pod, &telling(reason, time)).await?
            }
            Request::Tell(Word::RenewMark) => cluster.update(pod, &marking(false)).await?,
            Request::Tell(Word::Refresh) => {
                let refresh = PodUpdate {
                    refresh: Some(now),
                    ..PodUpdate::default()
                };
                cluster.update(pod, &refresh).await?
            }
            Request::Tell(Word::TakeBack) => cluster.take_back(pod).await?,
            Request::Evict { grace } => {
                cluster.evict(pod, grace).await?;
                owner.evicted(grace, now);
            }
            Request::Force { grace } => {
                let _ =
                    tokio::time::timeout(MARK_TIMEOUT, cluster.update(pod, &marking(true))).await;
                cluster.delete(pod, grace).await?;
                owner.forced(grace, now);
                self.events.add(
                    EventReason::DisruptionBudgetOverridden,
                    format!(
                        "Deleted {} at the last moment before the deadline",
                        owner.pod
                    ),
                );
            }
            Request::Shorten { grace } => {
                cluster.delete(pod, grace).await?;
                let title = pod.title();
                tracing::info!(
                    step = "shorten",
                    pod = title,
                    grace_seconds = grace,
                    "shortened the grace period of {title} to {grace} s, to fit the deadline"
                );
                owner.stopping("Given less time", grace, pod.deleted_at.unwrap_or(now));
            }
        }
        Ok(())
    }
}

pub fn report_stuck(events: &EventQueue, pod: &Pod) {
    let title = pod.title();
    tracing::warn!(
        step = "stuck",
        pod = title,
        "{title} is still Terminating long past its grace; no longer waiting for it"
    );
    events.add(
        EventReason::PodStuckTerminating,
        format!("No longer waiting for {title}, which is still Terminating long past its grace period; see its finalizers and kubelet's log"),
    );
}

pub fn report_returned(events: &EventQueue, pod: &Pod) {
    let title = pod.title();
    tracing::warn!(
        step = "returned",
        pod = title,
        "{title} replaces a pod that was stopped here; leaving it"
    );
    events.add(
        EventReason::PodReturned,
        format!("Leaving {title}, which replaces a pod that was stopped here; a cordon keeps no pod away that tolerates it or names the node"),
    );
}
