//! Asking for whole lists of the node's pods.

use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Instant;

use crate::cluster::PodList;

/// A watch can die silently, so the pods are listed afresh this long after each list.
const RELIST_INTERVAL: Duration = Duration::from_secs(15);

/// Only a list from after the cordon can show that the node is empty.
#[derive(Default)]
pub struct Lists {
    first_asked: Option<Instant>,
    last_asked: Option<Instant>,
    answered: Option<Instant>,
}

impl Lists {
    /// Asks for a list when one is due, and says whether the first has come.
    pub fn keep_fresh(&mut self, pods: &PodList, relist: &Notify, is_empty: bool) -> bool {
        let now = Instant::now();
        if self.last_asked.is_some() && pods.listed >= self.last_asked {
            self.answered.get_or_insert(now);
        }
        let is_stale = !is_empty && self.answered.is_some_and(|at| now >= at + RELIST_INTERVAL);
        if self.last_asked.is_none() || is_stale {
            (self.last_asked, self.answered) = (Some(now), None);
            relist.notify_one();
        }
        pods.listed >= Some(*self.first_asked.get_or_insert(now))
    }
}
