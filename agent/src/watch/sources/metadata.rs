//! Polling the metadata service.

use std::cell::Cell;
use std::time::Duration;

use tokio::time::Instant;

use super::{Inbox, TICK, ticks};
use crate::interruption::metadata::Feed;
use crate::retry::{Pace, Retrier};
use crate::watch::decide::Event;
use crate::watch::world::Cloud;

/// Under five requests a second in all, of the 1,024 packets that the service shares with DNS.
const SPOT_INTERVAL: Duration = Duration::from_millis(350);
/// Longer than the slowest answer that counts.
const SILENCE: Duration = Duration::from_secs(15);
/// Far longer than a poll that times out.
const STALL: Duration = Duration::from_secs(60);

/// How the polls for a spot notice are going.
pub struct Pulse {
    ended: Cell<Instant>,
    answered: Cell<Instant>,
}

impl Pulse {
    pub fn new() -> Self {
        Self {
            ended: Cell::new(Instant::now()),
            answered: Cell::new(Instant::now()),
        }
    }

    /// Whether they come back, well or badly.
    pub fn beats(&self) -> bool {
        self.ended.get().elapsed() < STALL
    }

    /// Whether they are answered.
    pub fn hears(&self) -> bool {
        self.answered.get().elapsed() < SILENCE
    }
}

/// Asks for ever, and passes on each reading that differs from the one before.
pub async fn poll(feed: Feed, cloud: &impl Cloud, pulse: &Pulse, inbox: &Inbox) {
    let mut retrier = Retrier::new(feed.path(), Pace::Urgent);
    let mut ticks = ticks(if feed == Feed::Spot {
        SPOT_INTERVAL
    } else {
        TICK
    });
    let mut last = None;
    loop {
        ticks.tick().await;
        let reading = cloud.read(feed).await;
        if feed == Feed::Spot {
            pulse.ended.set(Instant::now());
            if reading.is_ok() {
                pulse.answered.set(Instant::now());
            }
        }
        match reading {
            Ok(reading) => {
                retrier.succeeded();
                inbox.send_new(&mut last, reading, Event::Metadata).await;
            }
            Err(error) => retrier.failed(error).await,
        }
    }
}
