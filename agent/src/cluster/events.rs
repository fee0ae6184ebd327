//! Events about the Node, and the one queue in which they wait for the API server.

use std::cmp::Reverse;
use std::fmt;
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::watch;
use tokio::time::Instant;

use super::ClusterError;
use crate::retry::{Pace, Retrier, Transient};
use crate::settings;
use crate::settings::notice_kind::Kind;

/// Beyond this the least grave are dropped. The journal has them all.
const QUEUE_LIMIT: usize = 256;
/// An Event that could not be raised for this long is no news any more.
const TIME_LIMIT: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventReason {
    Notice(Kind),
    NoticeWithdrawn,
    /// A check or an Xid that counts against the node.
    Fault(settings::Reason),
    /// One that does not.
    Oddity(settings::Reason),
    NodeUnhealthy,
    NodeQuarantined,
    NodeCondemned,
    NodeRecovered,
    Cordoned,
    Uncordoned,
    EvictionBlocked,
    DisruptionBudgetOverridden,
    PodReturned,
    PodStuckTerminating,
    Drained,
    RepairByReboot,
    RepairByReplacement,
    RepairFailed,
    SettingsRejected,
    SettingsChanged,
}

/// What there can be a storm of comes below what there cannot.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Gravity {
    Oddity,
    OfOnePod,
    Fault,
    OfTheNode,
}

impl EventReason {
    pub fn is_warning(self) -> bool {
        use EventReason::*;
        !matches!(
            self,
            NoticeWithdrawn | NodeRecovered | Cordoned | Uncordoned | Drained | SettingsChanged
        )
    }

    fn gravity(self) -> Gravity {
        use EventReason::*;
        match self {
            Oddity(_) => Gravity::Oddity,
            EvictionBlocked | DisruptionBudgetOverridden | PodReturned | PodStuckTerminating => {
                Gravity::OfOnePod
            }
            Fault(_) => Gravity::Fault,
            _ => Gravity::OfTheNode,
        }
    }
}

impl fmt::Display for EventReason {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Notice(kind) => out.write_str(kind.reason()),
            Self::Fault(reason) | Self::Oddity(reason) => reason.fmt(out),
            named => fmt::Debug::fmt(named, out),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Event {
    pub reason: EventReason,
    pub message: String,
    pub(super) at: Timestamp,
    pub(super) id: u64,
    queued: Instant,
}

/// The waiting Events, oldest first. Adding one never waits.
#[derive(Default)]
pub struct EventQueue(watch::Sender<Vec<Event>>);

impl EventQueue {
    pub fn add(&self, reason: EventReason, message: impl Into<String>) {
        let event = Event {
            reason,
            message: message.into(),
            at: Timestamp::now(),
            id: fastrand::u64(..),
            queued: Instant::now(),
        };
        self.0.send_modify(|queue| {
            queue.push(event);
            if queue.len() > QUEUE_LIMIT {
                let mildest = (0..queue.len()).min_by_key(|&index| queue[index].reason.gravity());
                queue.remove(mildest.unwrap_or(0));
            }
        });
    }

    /// Returns once nothing waits.
    pub async fn flushed(&self) {
        let _ = self.0.subscribe().wait_for(Vec::is_empty).await;
    }

    /// Raises the gravest that waits, for ever.
    pub async fn deliver(&self, raise: impl AsyncFn(&Event) -> Result<(), ClusterError>) {
        let mut retrier = Retrier::new("raise an Event", Pace::Steady);
        let mut queue = self.0.subscribe();
        let gravest = |queue: watch::Ref<Vec<Event>>| {
            queue
                .iter()
                .min_by_key(|event| Reverse(event.reason.gravity()))
                .cloned()
        };
        while let Some(event) = queue
            .wait_for(|queue| !queue.is_empty())
            .await
            .ok()
            .and_then(gravest)
        {
            match raise(&event).await {
                Ok(()) => retrier.succeeded(),
                Err(error) if error.is_transient() && event.queued.elapsed() < TIME_LIMIT => {
                    retrier.failed(error).await;
                    continue;
                }
                Err(error) => {
                    tracing::warn!(reason = event.reason.to_string(), %error, "cannot raise an Event")
                }
            }
            self.0
                .send_modify(|queue| queue.retain(|other| other.id != event.id));
        }
    }
}
