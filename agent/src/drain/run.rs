//! The loop that carries out a drain.

use std::collections::HashMap;
use std::time::Duration;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use jiff::Timestamp;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep};

use super::local::{Sent, Signaller};
use super::notice_file::{self, NoticeFile};
use super::roster::{Role, Stopped};
use super::schedule::{Schedule, Turns};
use super::steps::{self, Progress, Request};
use super::{Goal, Order, Status, requests};
use crate::cluster::events::{EventQueue, EventReason};
use crate::cluster::{Cluster, ClusterError, Pod, PodList};
use crate::host::Root;
use crate::host::clock::Clock;
use crate::host::containers::Runtime;
use crate::host::state::{self, Stored};
use crate::retry::Outage;
use crate::settings::interruption::Drain;

/// Each request takes a connection, with its handshake and buffers.
const IN_FLIGHT_LIMIT: usize = 16;
/// While no answer comes for a second, as behind a dead webhook, more may join them.
const STALLED_LIMIT: usize = 64;
const STALL: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(200);
/// A watch can die silently, so the pods are listed afresh this long after each list.
const RELIST_INTERVAL: Duration = Duration::from_secs(15);

pub struct Drainer<'a, C> {
    pub root: &'a Root,
    pub cluster: &'a C,
    pub clock: &'a Clock,
    pub events: &'a EventQueue,
    /// The node's pods, which someone else follows, and the way to ask for a whole list.
    pub pods: &'a watch::Sender<PodList>,
    pub relist: &'a Notify,
    pub status: &'a watch::Sender<Status>,
    /// Whether to keep what a restart needs. One process on a node does: the daemon.
    pub resumable: bool,
}

/// Only a list from after the cordon can show that the node is empty.
#[derive(Default)]
pub(super) struct Lists {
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

/// A pod that the drain deals with.
struct Entry<'a> {
    pod: &'a Pod,
    role: Role,
    schedule: Schedule,
}

/// What one drain has done so far.
struct Run<'a, R> {
    signaller: Signaller<'a, R>,
    stopped: Stopped,
    /// Since when `stopped` has had news that is not saved.
    unsaved_since: Option<Instant>,
    progress: HashMap<String, (Role, Progress)>,
    file: NoticeFile,
    /// When the file was last brought up to date, and for which order.
    filed: Option<(Instant, Order)>,
    lists: Lists,
    outage: Outage,
}

impl<C: Cluster> Drainer<'_, C> {
    /// Works towards each goal for as long as it stands.
    pub async fn run(&self, mut goals: watch::Receiver<Goal>, mut runtime: impl Runtime) {
        loop {
            let goal = goals.borrow_and_update().clone();
            match goal {
                Goal::Drain(order, _) => {
                    self.drain(&mut goals, &order, &mut runtime).await;
                    tracing::info!("the drain is called off");
                    // Whatever comes next, it must not take this drain's signals for its own.
                    let _ = self.forget();
                }
                Goal::NoDrain {
                    spare_manual,
                    await_idle,
                } => {
                    let work = async {
                        tokio::join!(self.clean_up(spare_manual), self.await_idle(await_idle));
                        std::future::pending().await
                    };
                    tokio::select! {
                        () = work => {}
                        Ok(()) = goals.changed() => {}
                    }
                }
                Goal::Undecided if goals.changed().await.is_err() => return,
                Goal::Undecided => {}
            }
            self.publish(Status::default());
        }
    }

    fn recall<T: Stored + Default>(&self) -> T {
        if self.resumable {
            state::recall(self.root)
        } else {
            T::default()
        }
    }

    pub(super) fn forget(&self) -> anyhow::Result<()> {
        state::remove::<Sent>(self.root).and(state::remove::<Stopped>(self.root))
    }

    fn keep(&self, state: &impl Stored) {
        if self.resumable {
            state::remember(self.root, state);
        }
    }

    pub(super) fn publish(&self, new: Status) -> bool {
        self.status
            .send_if_modified(|old| std::mem::replace(old, new) != *old)
    }

    /// Returns when the order is withdrawn. Until then, pods that arrive late go too.
    async fn drain(
        &self,
        goals: &mut watch::Receiver<Goal>,
        first: &Order,
        runtime: &mut impl Runtime,
    ) {
        let sent = Some(self.recall::<Sent>()).filter(|sent| sent.belongs_to(first));
        let mut run = Run {
            stopped: sent.as_ref().map(|_| self.recall()).unwrap_or_default(),
            signaller: Signaller::new(runtime, sent.unwrap_or_default()),
            unsaved_since: Some(Instant::now()),
            progress: HashMap::new(),
            file: NoticeFile::new(self.root),
            filed: None,
            lists: Lists::default(),
            outage: Outage::new("drain through the API server"),
        };
        let mut pods = self.pods.subscribe();
        let (mut in_flight, mut last_movement) = (FuturesUnordered::new(), Instant::now());
        loop {
            let Goal::Drain(order, settings) = goals.borrow_and_update().clone() else {
                return;
            };
            let limit = match last_movement.elapsed() < STALL {
                true => IN_FLIGHT_LIMIT,
                false => STALLED_LIMIT.min(in_flight.len() + IN_FLIGHT_LIMIT),
            };
            let room = limit.saturating_sub(in_flight.len());
            for (pod, request) in
                self.step(&mut run, &pods.borrow_and_update(), &order, &settings, room)
            {
                last_movement = Instant::now();
                in_flight.push(async move {
                    let result =
                        requests::send(self.cluster, self.events, &pod, request, order.reason)
                            .await;
                    (pod, request, result)
                });
            }
            let mut answer = tokio::select! {
                Some(answer) = in_flight.next() => Some(answer),
                Ok(()) = goals.changed() => None,
                Ok(()) = pods.changed() => None,
                () = sleep(TICK) => None,
            };
            while let Some((pod, request, result)) = answer {
                self.record(&mut run, &pod, request, &result);
                answer = in_flight.next().now_or_never().flatten();
            }
        }
    }

    /// Does what is due on the node itself, and returns the requests to send: `room` at most,
    /// besides the deletions that overtake one that hangs.
    fn step(
        &self,
        run: &mut Run<impl Runtime>,
        pods: &PodList,
        order: &Order,
        settings: &Drain,
        room: usize,
    ) -> Vec<(Pod, Request)> {
        let now = self.clock.now();
        let entries = self.roster(run, pods, order, settings, now);
        let is_silent = self.is_overtaken(order, now);
        run.progress
            .values_mut()
            .for_each(|(_, progress)| progress.is_silent = is_silent);
        let progress = &run.progress;
        let each = || {
            entries
                .iter()
                .map(|entry| (entry, &progress[&entry.pod.uid].1))
        };

        let is_filed = |(at, of): &(Instant, Order)| at.elapsed() < TICK && of == order;
        if !is_silent && !run.filed.as_ref().is_some_and(is_filed) {
            let stops = each().filter_map(|(it, progress)| {
                Some((it.pod.title(), progress.stops_at(it.pod, &it.schedule)?))
            });
            run.file.write(order, stops);
            run.filed = Some((Instant::now(), order.clone()));
        }
        let local = each().flat_map(|(it, progress)| {
            let steps = progress.local(it.pod, order, &it.schedule, now);
            steps.into_iter().map(|step| (it.pod, step))
        });
        let local: Vec<_> = local.collect();
        // A pod may end on its signal, and be replaced like one that was evicted.
        for (pod, _) in local
            .iter()
            .filter(|(pod, _)| !progress[&pod.uid].1.has_returned)
        {
            if run.stopped.add(pod, pods, order.cordoned) {
                run.unsaved_since.get_or_insert_with(Instant::now);
            }
        }
        if run.signaller.take(order, local) {
            self.keep(&run.signaller.sent);
        }

        let awaited = || {
            each()
                .filter(|(it, progress)| it.role == Role::Leaving && !progress.is_done_with(it.pod))
        };
        let blocked = awaited().filter(|(it, progress)| progress.is_blocked(it.pod));
        let was_empty = self.status.borrow().empty;
        let is_listed =
            steps::is_open(order, now) && run.lists.keep_fresh(pods, self.relist, was_empty);
        let (remaining, running) = (
            awaited().count(),
            pods.by_uid.values().filter(|pod| !pod.finished),
        );
        let empty = is_listed && remaining == 0;
        self.publish(Status {
            empty,
            remaining,
            blocked: blocked.map(|(it, _)| it.pod.title()).collect(),
            started: Some(order.started),
            volumes_kept: if empty {
                running.map(|pod| pod.volumes).sum()
            } else {
                0
            },
        });
        if empty && !was_empty {
            let duration_ms = now.duration_since(order.started).as_millis() as i64;
            tracing::info!(step = "drained", duration_ms, "the node is empty");
            self.events
                .add(EventReason::Drained, "Every pod that had to go is gone");
        }

        // Whoever has waited longest goes first, so that retries crowd nobody out.
        let due = each().filter_map(|(it, progress)| {
            let request = progress.request(it.pod, order, &it.schedule, now)?;
            Some((
                !progress.is_in_flight(),
                progress.last_sent,
                it.pod,
                request,
            ))
        });
        let mut due: Vec<_> = due.collect();
        due.sort_by_key(|&(needs_room, last_sent, ..)| (needs_room, last_sent));
        due.truncate(room + due.partition_point(|(needs_room, ..)| !needs_room));
        for &(.., pod, request) in &due {
            if let Some((_, progress)) = run.progress.get_mut(&pod.uid) {
                progress.sent(request, now);
            }
            let stops = matches!(request, Request::Evict { .. } | Request::Force { .. });
            if stops && run.stopped.add(pod, pods, order.cordoned) {
                run.unsaved_since.get_or_insert_with(Instant::now);
            }
        }
        if run
            .unsaved_since
            .take_if(|since| since.elapsed() >= TICK)
            .is_some()
        {
            self.keep(&run.stopped);
        }
        due.into_iter()
            .map(|(.., pod, request)| (pod.clone(), request))
            .collect()
    }

    /// Whether this is a drain by hand, and the daemon has one of its own that ends sooner.
    fn is_overtaken(&self, order: &Order, now: Timestamp) -> bool {
        let is_sooner =
            |theirs| now < theirs && order.deadline.is_none_or(|ours| theirs <= ours.at);
        !self.resumable && notice_file::daemons_deadline(self.root).is_some_and(is_sooner)
    }

    /// The pods that the drain deals with. Each one has its progress in `run` afterwards.
    fn roster<'p>(
        &self,
        run: &mut Run<impl Runtime>,
        pods: &'p PodList,
        order: &Order,
        settings: &Drain,
        now: Timestamp,
    ) -> Vec<Entry<'p>> {
        if order.cordoned {
            run.stopped.cordon_is_placed();
        }
        run.progress.retain(|uid, _| pods.by_uid.contains_key(uid));
        let roles = pods
            .by_uid
            .values()
            .map(|pod| (pod, run.stopped.role_of(pod, pods, now)));
        let roles: Vec<_> = roles
            .filter(|(_, role)| !matches!(role, Role::Staying | Role::Ended))
            .collect();
        let leaving = roles.iter().filter(|(_, role)| *role == Role::Leaving);
        let turns = Turns::among(leaving.map(|(pod, _)| *pod));
        let entry = |(pod, role): (&'p Pod, Role)| {
            let known = run.progress.entry(pod.uid.clone());
            let (earlier, progress) = known.or_insert_with(|| (Role::Leaving, greet(pod, now)));
            progress.has_returned = role == Role::Returned;
            match (std::mem::replace(earlier, role) != role, role) {
                (true, Role::Stuck) => requests::report_stuck(self.events, pod),
                (true, Role::Returned) => requests::report_returned(self.events, pod),
                _ => {}
            }
            let schedule = Schedule::new(pod, order, settings, &turns);
            progress.observe(&schedule, now);
            Entry {
                pod,
                role,
                schedule,
            }
        };
        roles.into_iter().map(entry).collect()
    }

    fn record(
        &self,
        run: &mut Run<impl Runtime>,
        pod: &Pod,
        request: Request,
        result: &Result<(), ClusterError>,
    ) {
        let Some((_, progress)) = run.progress.get_mut(&pod.uid) else {
            return;
        };
        let was_blocked = progress.is_blocked(pod);
        progress.answered(request, result, self.clock.now());
        match result {
            Ok(()) => run.outage.succeeded(),
            Err(error) if progress.is_blocked(pod) && !was_blocked => {
                tracing::warn!(step = "blocked", pod = pod.title(), %error, "a pod's eviction is refused; will keep asking");
                let message = format!("Cannot evict {}: {error}", pod.title());
                self.events.add(EventReason::EvictionBlocked, message);
            }
            Err(error)
                if matches!(error.code(), Some(404 | 409))
                    || was_blocked
                        && error.code().is_some()
                        && matches!(request, Request::Evict { .. }) =>
            {
                tracing::debug!(pod = pod.title(), ?request, %error, "a request was refused")
            }
            Err(error) => run.outage.failed(error),
        }
    }
}

fn greet(pod: &Pod, now: Timestamp) -> Progress {
    let policy = pod
        .on_notice
        .as_deref()
        .map(|policy| policy.trim().to_lowercase());
    if policy.is_some_and(|policy| policy != "hold" && policy != "evict") {
        tracing::warn!(
            pod = pod.title(),
            value = pod.on_notice,
            "ignoring gpu-node-agent/on-notice; give hold or evict"
        );
    }
    Progress::new(pod, now)
}
