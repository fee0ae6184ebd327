//! One look at the pods that have to go: what is done on the node itself, and which requests are due.

use std::collections::HashMap;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::handlers::{self, Handlers};
use super::lists::Lists;
use super::local::Signaller;
use super::notice_file::{self, NoticeFile};
use super::pod_files::PodFiles;
use super::roster::{Role, Stopped};
use super::schedule::{Origin, Schedule, Turns, opens_at};
use super::steps::{Local, Progress, Request};
use super::{Drainer, ManualDrain, Order, Status, requests};
use crate::cluster::events::EventReason;
use crate::cluster::{Cluster, ClusterError, Owner, Pod, PodList};
use crate::host::containers::Runtime;
use crate::host::{Root, state};
use crate::retry::Outage;
use crate::settings::interruption::Drain;

pub const TICK: Duration = Duration::from_millis(200);

/// A pod that has to go.
struct Entry<'a> {
    pod: &'a Pod,
    role: Role,
    schedule: Schedule,
}

pub type Due = Vec<(Pod, Schedule, Request)>;

/// What has been done to the pods, for whatever cause.
pub struct Run<R> {
    pub signaller: Signaller<R>,
    pub handlers: Handlers,
    /// The Node's name, once it is known.
    pub node: Option<String>,
    progress: HashMap<String, (Role, Box<Progress>)>,
    files: PodFiles,
    outage: Outage,
}

/// What only a drain of the whole node has.
pub struct Evacuation {
    stopped: Stopped,
    /// Since when `stopped` has had news that is not saved.
    unsaved_since: Option<Instant>,
    file: NoticeFile,
    /// When the file was last brought up to date, and for which order.
    filed: Option<(Instant, Order)>,
    lists: Lists,
}

impl Evacuation {
    pub fn new(root: &Root, stopped: Stopped) -> Self {
        Self {
            stopped,
            unsaved_since: Some(Instant::now()),
            file: NoticeFile::new(root),
            filed: None,
            lists: Lists::default(),
        }
    }
}

impl<R> Run<R> {
    pub fn new(root: &Root, signaller: Signaller<R>) -> Self {
        Self {
            signaller,
            handlers: Handlers::default(),
            node: None,
            progress: HashMap::new(),
            files: PodFiles::new(root),
            outage: Outage::new("drain through the API server"),
        }
    }

    /// For when the requests that were in flight have been dropped.
    pub fn start_afresh(&mut self) {
        self.progress = HashMap::new();
    }

    pub fn is_idle(&self) -> bool {
        self.progress.is_empty()
    }

    fn progress_of(&self, entry: &Entry) -> &Progress {
        &self.progress[&entry.pod.uid].1
    }

    /// The requests to send: `room` at most, besides the deletions that overtake one that hangs.
    fn due(&mut self, entries: &[Entry], room: usize, now: Timestamp) -> Due {
        let due = entries.iter().filter_map(|it| {
            let progress = self.progress_of(it);
            let request = progress.request(it.pod, &it.schedule, now)?;
            Some((!progress.is_in_flight(), progress.last_sent, it, request))
        });
        let mut due: Vec<_> = due.collect();
        // Whoever has waited longest goes first, so that retries crowd nobody out.
        due.sort_by_key(|&(needs_room, last_sent, ..)| (needs_room, last_sent));
        due.truncate(room + due.partition_point(|(needs_room, ..)| !needs_room));
        let send = |(.., it, request): (_, _, &Entry, Request)| {
            if let Some((_, progress)) = self.progress.get_mut(&it.pod.uid) {
                progress.sent(&request, now);
            }
            (it.pod.clone(), it.schedule, request)
        };
        due.into_iter().map(send).collect()
    }
}

impl<C: Cluster> Drainer<'_, C> {
    pub(super) fn gang_round(
        &self,
        run: &mut Run<impl Runtime>,
        pods: &PodList,
        room: usize,
    ) -> Due {
        // An order in a list that was only recalled may have been withdrawn since.
        if pods.listed.is_none() {
            return Vec::new();
        }
        let now = self.clock.now();
        let members = pods.by_uid.values().filter_map(|pod| {
            let schedule = Schedule::with_gang(pod, None)?;
            let role =
                Some(Role::of(pod, now)).filter(|role| *role == Role::Leaving && !pod.finished)?;
            Some(Entry {
                pod,
                role,
                schedule,
            })
        });
        let entries: Vec<_> = members.collect();
        run.progress
            .retain(|uid, _| entries.iter().any(|it| it.pod.uid == *uid));
        // A drain by hand follows the same orders.
        let is_silent = ManualDrain::is_running(self.root);
        self.observe(run, &entries, is_silent, now);
        self.act_locally(run, &entries, pods, None, now);
        if !is_silent {
            run.files.sweep(pods);
        }
        run.due(&entries, room, now)
    }

    pub(super) fn drain_round(
        &self,
        run: &mut Run<impl Runtime>,
        evacuation: &mut Evacuation,
        pods: &PodList,
        order: &Order,
        settings: &Drain,
        room: usize,
    ) -> Due {
        let now = self.clock.now();
        if order.cordoned {
            evacuation.stopped.cordon_is_placed();
        }
        let entries = roster(&evacuation.stopped, pods, order, settings, now);
        run.progress.retain(|uid, _| pods.by_uid.contains_key(uid));
        let is_silent = self.is_overtaken(order, now);
        self.observe(run, &entries, is_silent, now);

        let is_filed = |(at, of): &(Instant, Order)| at.elapsed() < TICK && of == order;
        if !is_silent && !evacuation.filed.as_ref().is_some_and(is_filed) {
            let stop = |it: &Entry| {
                Some((
                    it.pod.title(),
                    run.progress_of(it).stops_at(it.pod, &it.schedule)?,
                ))
            };
            evacuation
                .file
                .write(order, entries.iter().filter_map(stop));
            evacuation.filed = Some((Instant::now(), order.clone()));
        }
        // A pod may end on its signal, and be replaced like one that was evicted.
        let signalled = self.act_locally(run, &entries, pods, Some(order), now);
        self.report(run, &mut evacuation.lists, &entries, pods, order, now);

        let due = run.due(&entries, room, now);
        let stopping = due
            .iter()
            .filter(|(.., it)| matches!(it, Request::Evict { .. } | Request::Force { .. }));
        for pod in signalled.into_iter().chain(stopping.map(|(pod, ..)| pod)) {
            if evacuation.stopped.add(pod, pods, order.cordoned) {
                evacuation.unsaved_since.get_or_insert_with(Instant::now);
            }
        }
        if evacuation
            .unsaved_since
            .take_if(|since| since.elapsed() >= TICK)
            .is_some()
            && self.resumable
        {
            state::remember(self.root, &evacuation.stopped);
        }
        due
    }

    /// Each entry has its progress in `run` afterwards.
    fn observe(
        &self,
        run: &mut Run<impl Runtime>,
        entries: &[Entry],
        is_silent: bool,
        now: Timestamp,
    ) {
        for &Entry {
            pod,
            role,
            ref schedule,
        } in entries
        {
            let known = run.progress.entry(pod.uid.clone());
            let (earlier, progress) =
                known.or_insert_with(|| (Role::Leaving, greet(pod, now).into()));
            (progress.has_returned, progress.is_silent) = (role == Role::Returned, is_silent);
            match (std::mem::replace(earlier, role) != role, role) {
                (true, Role::Stuck) => requests::report_stuck(self.events, pod),
                (true, Role::Returned) => requests::report_returned(self.events, pod),
                _ => {}
            }
            progress.observe(pod, schedule, now);
        }
    }

    /// Writes the pods' files, and then sends the signals. Returns the leaving pods that have had one.
    fn act_locally<'p>(
        &self,
        run: &mut Run<impl Runtime>,
        entries: &[Entry<'p>],
        pods: &PodList,
        order: Option<&Order>,
        now: Timestamp,
    ) -> Vec<&'p Pod> {
        let (mut notices, mut steps, mut signalled) = (Vec::new(), Vec::new(), Vec::new());
        for Entry {
            pod,
            role,
            schedule,
        } in entries
        {
            let (_, progress) = &run.progress[&pod.uid];
            let listens =
                pod.on_notice.is_some() || pod.signal.is_some() || pod.gang_order.is_some();
            if listens && !progress.is_silent {
                let time = progress.stops_at(pod, schedule);
                notices.extend(time.map(|time| (&*pod.uid, schedule.reason(pod), time)));
            }
            let local = progress.local(pod, schedule, now);
            if !local.is_empty() && *role != Role::Returned {
                signalled.push(*pod);
            }
            steps.extend(local.into_iter().map(|step| (*pod, step)));
        }
        // The other drain's files are not this one's to remove.
        if !entries
            .first()
            .is_some_and(|it| run.progress_of(it).is_silent)
        {
            run.files.write(notices);
        }
        let before = run.signaller.sent.clone();
        for (pod, step) in run.signaller.take(order, pods, steps) {
            match step {
                Local::Warn(_) | Local::WarnOnce(_) => {
                    handlers::check_at_signal(&run.signaller.containers, pod, self.events)
                }
                Local::Terminate => {
                    let Some(Entry { schedule, .. }) =
                        entries.iter().find(|it| it.pod.uid == pod.uid)
                    else {
                        continue;
                    };
                    let cause = &requests::cause(pod, schedule, run.node.as_deref());
                    let owner = Owner {
                        events: self.events,
                        pod: &pod.id(),
                        cause,
                    };
                    owner.stopping("Sent SIGTERM by its node", schedule.grace(now), now);
                }
                Local::Kill => {}
            }
        }
        if self.resumable && run.signaller.sent != before {
            run.signaller.sent.save(self.root);
        }
        signalled
    }

    fn report(
        &self,
        run: &Run<impl Runtime>,
        lists: &mut Lists,
        entries: &[Entry],
        pods: &PodList,
        order: &Order,
        now: Timestamp,
    ) {
        let awaited = || entries.iter().filter(|it| it.role == Role::Leaving);
        let blocked = awaited().filter(|it| run.progress_of(it).is_blocked(it.pod));
        let was_empty = self.status.borrow().empty;
        let is_listed = now >= opens_at(order) && lists.keep_fresh(pods, self.relist, was_empty);
        let remaining = awaited().count();
        let empty = is_listed && remaining == 0;
        let running = pods.by_uid.values().filter(|pod| empty && !pod.finished);
        self.publish(Status {
            empty,
            remaining,
            blocked: blocked.map(|it| it.pod.title()).collect(),
            started: Some(order.started),
            volumes_kept: running.map(|pod| pod.volumes).sum(),
        });
        if empty && !was_empty {
            let duration_ms = now.duration_since(order.started).as_millis() as i64;
            tracing::info!(step = "drained", duration_ms, "the node is empty");
            self.events
                .add(EventReason::Drained, "Every pod that had to go is gone");
        }
    }

    /// Whether this is a drain by hand, and the daemon has one of its own that ends sooner.
    fn is_overtaken(&self, order: &Order, now: Timestamp) -> bool {
        let is_sooner =
            |theirs| now < theirs && order.deadline.is_none_or(|ours| theirs <= ours.at);
        !self.resumable && notice_file::daemons_deadline(self.root).is_some_and(is_sooner)
    }

    pub(super) fn record(
        &self,
        run: &mut Run<impl Runtime>,
        pod: &Pod,
        schedule: &Schedule,
        request: &Request,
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
                let cause = &requests::cause(pod, schedule, run.node.as_deref());
                Owner {
                    events: self.events,
                    pod: &pod.id(),
                    cause,
                }
                .blocked(error);
                if schedule.origin != Origin::Gang {
                    let message = format!("Cannot evict {}: {error}", pod.title());
                    self.events.add(EventReason::EvictionBlocked, message);
                }
            }
            Err(error)
                if matches!(error.code(), Some(404 | 409))
                    || was_blocked
                        && error.code().is_some()
                        && matches!(request, Request::Evict { .. }) =>
            {
                tracing::debug!(pod = pod.title(), ?request, %error, "a request about {} was refused", pod.title())
            }
            Err(error) => run.outage.failed(error),
        }
    }
}

/// The pods that a drain deals with.
fn roster<'p>(
    stopped: &Stopped,
    pods: &'p PodList,
    order: &Order,
    settings: &Drain,
    now: Timestamp,
) -> Vec<Entry<'p>> {
    let roles = pods
        .by_uid
        .values()
        .map(|pod| (pod, stopped.role_of(pod, pods, now)));
    let roles: Vec<_> = roles
        .filter(|(_, role)| !matches!(role, Role::Staying | Role::Ended))
        .collect();
    let leaving = roles.iter().filter(|(_, role)| *role == Role::Leaving);
    let turns = Turns::among(leaving.map(|(pod, _)| *pod));
    let entry = |(pod, role)| {
        let own = Schedule::new(pod, order, settings, &turns);
        let schedule = Schedule::with_gang(pod, Some(own)).unwrap_or(own);
        Entry {
            pod,
            role,
            schedule,
        }
    };
    roles.into_iter().map(entry).collect()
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
            "ignoring gpu-node-agent/on-notice of {}; give hold or evict",
            pod.title()
        );
    }
    Progress::new(pod, now)
}
