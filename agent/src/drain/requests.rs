//! Sending a drain's requests to the API server, and logging how they went.

use std::time::Duration;

use super::DrainReason;
use super::steps::Request;
use crate::cluster::events::{EventQueue, EventReason};
use crate::cluster::{Cluster, ClusterError, Pod};

/// The condition matters less than the SIGTERM that waits behind it.
const MARK_TIMEOUT: Duration = Duration::from_millis(800);

pub async fn send(
    cluster: &impl Cluster,
    events: &EventQueue,
    pod: &Pod,
    request: Request,
    reason: DrainReason,
) -> Result<(), ClusterError> {
    let title = pod.title();
    match request {
        Request::Tell(None) => cluster.tell(pod, None).await?,
        Request::Tell(Some((reason, time))) => {
            cluster.tell(pod, Some((&reason.to_string(), time))).await?;
            tracing::info!(
                step = "tell",
                pod = title,
                deadline = format!("{time:.0}"),
                "told a pod when it will be stopped"
            );
        }
        Request::Evict { grace } => {
            cluster.evict(pod, grace).await?;
            tracing::info!(
                step = "evict",
                pod = title,
                grace_seconds = grace,
                "evicted a pod"
            );
        }
        Request::Force { grace } => {
            let _ = tokio::time::timeout(
                MARK_TIMEOUT,
                cluster.mark_disrupted(pod, &reason.to_string()),
            )
            .await;
            cluster.delete(pod, grace).await?;
            tracing::warn!(
                step = "delete",
                pod = title,
                grace_seconds = grace,
                "deleted a pod that could not be evicted in time"
            );
            events.add(
                EventReason::DisruptionBudgetOverridden,
                format!("Deleted {title} at the last moment before the deadline"),
            );
        }
        Request::Shorten { grace } => {
            cluster.delete(pod, grace).await?;
            tracing::info!(
                step = "shorten",
                pod = title,
                grace_seconds = grace,
                "shortened a grace period to fit the deadline"
            );
        }
    }
    Ok(())
}

pub fn report_stuck(events: &EventQueue, pod: &Pod) {
    let title = pod.title();
    tracing::warn!(
        step = "stuck",
        pod = title,
        "a pod is still Terminating long past its grace; no longer waiting for it"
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
        "a stopped pod's replacement came back to the node; leaving it"
    );
    events.add(
        EventReason::PodReturned,
        format!("Leaving {title}, which replaces a pod that was stopped here; a cordon keeps no pod away that tolerates it or names the node"),
    );
}
