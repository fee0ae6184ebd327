//! The Events that tell a pod's owner of a drain. A node and the controller word them alike,
//! and where both raise one, it appears once.

use jiff::Timestamp;

use super::events::{Event, EventQueue, EventReason};
use super::{ClusterError, PodId};

/// For a pod whose notice has been taken back from this version of it.
pub fn withdrawal(pod: &PodId, version: &str) -> Event {
    let message = "The drain is called off, and the agent will not stop this pod for it";
    Event::for_pod(pod, EventReason::NoticeWithdrawn, version, message.into())
}

pub struct Owner<'a> {
    pub events: &'a EventQueue,
    pub pod: &'a PodId,
    /// Why the pod has to go, and on which node that arose.
    pub cause: &'a str,
}

impl Owner<'_> {
    pub fn told(&self, reason: &str, time: Timestamp) {
        let (pod, cause, deadline) = (self.pod, self.cause, format!("{time:.0}"));
        tracing::info!(
            step = "tell",
            pod = pod.to_string(),
            deadline,
            "told {pod} that it will be stopped at {deadline} for {cause}"
        );
        let message = format!("Will be stopped at {deadline} for {cause}");
        self.events.add_for_pod(
            pod,
            EventReason::DrainNotice,
            &format!("{reason} {deadline}"),
            message,
        );
    }

    pub fn evicted(&self, grace: u32, now: Timestamp) {
        let (pod, cause) = (self.pod, self.cause);
        tracing::info!(
            step = "evict",
            pod = pod.to_string(),
            grace_seconds = grace,
            "evicted {pod}, with {grace} s to stop, for {cause}"
        );
        self.stopping("Evicted", grace, now);
    }

    pub fn forced(&self, grace: u32, now: Timestamp) {
        let pod = self.pod;
        tracing::warn!(
            step = "delete",
            pod = pod.to_string(),
            grace_seconds = grace,
            "deleted {pod}, which could not be evicted in time"
        );
        self.stopping("Deleted at the last moment", grace, now);
    }

    /// For a pod that someone else is deleting, or that cannot be deleted.
    pub fn stopping(&self, how: &str, grace: u32, since: Timestamp) {
        let end = since + std::time::Duration::from_secs(grace.into());
        let message = format!("{how} for {}; it has until {end:.0} to stop", self.cause);
        self.events
            .add_for_pod(self.pod, EventReason::DrainEviction, "", message);
    }

    pub fn blocked(&self, error: &ClusterError) {
        let (pod, cause) = (self.pod, self.cause);
        tracing::warn!(step = "blocked", pod = pod.to_string(), %error, "the eviction of {pod} is refused; will keep asking");
        let message = format!("Has to go for {cause}, and cannot be evicted: {error}");
        self.events
            .add_for_pod(pod, EventReason::EvictionBlocked, "", message);
    }
}
