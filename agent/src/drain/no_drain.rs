//! While there is no drain: removing what one left, and noticing when the node empties by itself.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use futures::{StreamExt, stream};
use tokio::time::sleep;

use super::lists::Lists;
use super::roster::{Role, Stopped};
use super::{DrainReason, Drainer, ManualDrain, Status, notice_file, requests};
use crate::cluster::{Cluster, Pod};
use crate::host::state;
use crate::retry::{Pace, Retrier};

const PODS_AT_ONCE: usize = 8;
/// A drain by hand cordons before it tells pods, but the two reach us by different watches.
const SETTLING: Duration = Duration::from_secs(1);
const IDLE_POLL: Duration = Duration::from_secs(2);

impl<C: Cluster> Drainer<'_, C> {
    pub(super) async fn clean_up(&self, spare_manual: bool) {
        let files = async {
            let mut retrier = Retrier::new("remove a past drain's files", Pace::Steady);
            while let Err(error) = self.remove_files(spare_manual) {
                retrier.failed(error).await;
            }
        };
        tokio::join!(files, self.take_back_annotations(spare_manual));
    }

    fn remove_files(&self, spare_manual: bool) -> Result<()> {
        let removals = [
            state::remove::<Stopped>(self.root),
            match spare_manual {
                true if notice_file::is_of_manual_drain(self.root) => Ok(()),
                true => notice_file::remove(self.root),
                false => {
                    notice_file::remove(self.root).and(state::remove::<ManualDrain>(self.root))
                }
            },
        ];
        removals.into_iter().collect()
    }

    async fn take_back_annotations(&self, spare_manual: bool) {
        let manual = DrainReason::Manual.to_string();
        let is_stale = |pod: &&Pod| {
            let is_manual = pod
                .told_of
                .as_ref()
                .is_some_and(|(reason, _)| *reason == manual);
            pod.has_traces() && !(spare_manual && is_manual)
        };
        let mut pods = self.pods.subscribe();
        let mut retrier = Retrier::new("take back what pods were told", Pace::Steady);
        loop {
            let stale = Vec::from_iter(
                pods.borrow_and_update()
                    .by_uid
                    .values()
                    .filter(is_stale)
                    .cloned(),
            );
            let answers = stream::iter(&stale).map(|pod| self.cluster.take_back(pod));
            let answers: Vec<_> = answers.buffer_unordered(PODS_AT_ONCE).collect().await;
            if let Some(error) = answers.into_iter().find_map(Result::err) {
                retrier.failed(error).await;
                continue;
            }
            retrier.succeeded();
            if pods.changed().await.is_err() {
                return;
            }
            sleep(SETTLING).await;
        }
    }

    /// Evicts nothing, and publishes whether any pod is still at work.
    pub(super) async fn await_idle(&self, wanted: bool) {
        if !wanted {
            return;
        }
        let (mut lists, mut stuck) = (Lists::default(), BTreeSet::new());
        loop {
            {
                let (pods, mut remaining, mut volumes_kept) = (self.pods.borrow(), 0, 0);
                for pod in pods.by_uid.values().filter(|pod| !pod.finished) {
                    match Role::of(pod, self.clock.now()) {
                        Role::Leaving => remaining += 1,
                        Role::Stuck if stuck.insert(pod.uid.clone()) => {
                            requests::report_stuck(self.events, pod)
                        }
                        _ => {}
                    }
                    volumes_kept += pod.volumes;
                }
                let empty = lists.keep_fresh(&pods, self.relist, remaining == 0) && remaining == 0;
                self.publish(Status {
                    empty,
                    remaining,
                    volumes_kept,
                    ..Status::default()
                });
            }
            sleep(IDLE_POLL).await;
        }
    }
}
