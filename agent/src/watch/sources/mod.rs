//! The tasks that look at the world, and tell the machine what has changed.
//! The Node and its pods are followed by `cluster`.

pub mod hardware;
pub mod metadata;
pub mod settings;

use std::time::Duration;

use tokio::sync::{mpsc, watch};
use tokio::time::{Interval, MissedTickBehavior};

use super::decide::Event;

/// Every period is this or divides it, since waking up costs more than the work does.
pub const TICK: Duration = Duration::from_millis(2100);

pub fn ticks(period: Duration) -> Interval {
    let mut ticks = tokio::time::interval(period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    ticks
}

/// The way to the machine.
pub struct Inbox(mpsc::Sender<Event>);

impl Inbox {
    pub fn new(sender: mpsc::Sender<Event>) -> Self {
        Self(sender)
    }

    pub async fn send(&self, event: Event) {
        // The machine lives as long as its sources do.
        let _ = self.0.send(event).await;
    }

    /// Sends the event that `value` makes, if it differs from `last`, which it then replaces.
    async fn send_new<T: Clone + PartialEq>(
        &self,
        last: &mut Option<T>,
        value: T,
        event: impl FnOnce(T) -> Event,
    ) {
        if last.as_ref() != Some(&value) {
            *last = Some(value.clone());
            self.send(event(value)).await;
        }
    }

    /// Sends an event for each value of a channel.
    pub async fn forward<T: Clone>(
        &self,
        source: &watch::Sender<T>,
        event: impl Fn(T) -> Option<Event>,
    ) {
        let mut values = source.subscribe();
        while values.changed().await.is_ok() {
            let value = values.borrow_and_update().clone();
            if let Some(event) = event(value) {
                self.send(event).await;
            }
        }
    }
}
