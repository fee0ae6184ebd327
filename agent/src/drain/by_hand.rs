//! A drain that a person starts, previews or undoes.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use super::schedule::{Schedule, Turns, holds};
use super::{Deadline, DrainReason, Drainer, Goal, Order, Status, notice_file, pod_files};
use crate::cluster::events::EventQueue;
use crate::cluster::{Balancers, Cause, Cluster, CordonChange, NodeView, OwnNode, Pod, PodList};
use crate::host::Root;
use crate::host::clock::Clock;
use crate::host::containers::Containers;
use crate::host::state::{self, Stored};
use crate::retry::retry;
use crate::settings::interruption::Drain;

/// After a hard deadline or the longest hold, the time that pods get to finish going.
const LAST_WAIT: Duration = Duration::from_secs(60);
/// For the last Events, of which each pod has one or two.
const EVENT_WAIT: Duration = Duration::from_secs(10);
/// For each annotation that is taken back.
const SHORT_WAIT: Duration = Duration::from_secs(3);

/// Held while a drain by hand runs.
const LOCK: &str = "/run/gpu-node-agent/drain.lock";

/// What `status` shows of a drain by hand, from its start until the node is uncordoned.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ManualDrain {
    pub started: Timestamp,
    pub deadline: Option<Timestamp>,
    /// As the command last saw it.
    #[serde(flatten)]
    pub progress: Status,
}

impl ManualDrain {
    /// Whether the command is still at work.
    pub fn is_running(root: &Root) -> bool {
        root.is_locked(LOCK)
    }
}

impl Stored for ManualDrain {
    const FOLDER: &'static str = state::RUNTIME_FOLDER;
    const FILE: &'static str = "manual-drain.json";
}

/// What a drain would do with one pod.
#[derive(Serialize)]
pub struct Planned {
    pub pod: String,
    /// `evict`, `hold` or `leave`.
    pub action: &'static str,
    pub evict_after_seconds: Option<i64>,
    pub grace_seconds: Option<u32>,
    /// When its disruption budget would be overridden.
    pub force_after_seconds: Option<i64>,
}

fn order(within: Option<Duration>) -> Order {
    let now = Timestamp::now();
    Order {
        reason: DrainReason::Manual,
        started: now,
        deadline: within.map(|within| Deadline {
            at: now + within,
            since: now,
        }),
        open_since: within.is_none().then_some(now),
        hold_limit: None,
        cordoned: true,
    }
}

pub async fn preview(
    root: &Root,
    settings: &Drain,
    within: Option<Duration>,
) -> Result<Vec<Planned>> {
    let pods = OwnNode::new(root)
        .pods()
        .await
        .context("cannot list the node's pods")?;
    let order = order(within);
    let after = |time: Timestamp| time.duration_since(order.started).as_secs().max(0);
    let leaves = |pod: &Pod| !pod.stays && !pod.finished;
    let turns = Turns::among(pods.iter().filter(|pod| leaves(pod)));
    let planned = pods.iter().map(|pod| {
        let schedule = leaves(pod).then(|| Schedule::new(pod, &order, settings, &turns));
        Planned {
            pod: pod.title(),
            action: if !leaves(pod) {
                "leave"
            } else if holds(pod, &order) {
                "hold"
            } else {
                "evict"
            },
            evict_after_seconds: schedule
                .filter(|it| !it.waits_without_end)
                .map(|it| after(it.evict_at)),
            grace_seconds: schedule.map(|schedule| schedule.grace(schedule.evict_at)),
            force_after_seconds: schedule
                .and_then(|schedule| Some(after(schedule.cutoff?.force_at))),
        }
    });
    Ok(planned.collect())
}

/// Cordons and drains. `within` is a hard deadline, and `time_limit` is when to stop waiting.
pub async fn drain_now(
    root: &Root,
    settings: &Drain,
    within: Option<Duration>,
    time_limit: Option<Duration>,
) -> Result<Status> {
    let node = OwnNode::new(root);
    let cordon = CordonChange::placing(Cause::Manual, Balancers::Exclude);
    node.change_cordon(&cordon)
        .await
        .context("cannot cordon the node")?;
    tracing::info!(
        step = "cordon",
        cause = Cause::Manual.name(),
        "cordoned the node"
    );

    let _lock = root.lock_file(LOCK).inspect(|file| drop(file.try_lock()));
    let time_limit =
        time_limit.unwrap_or(within.unwrap_or(settings.max_seconds.duration()) + LAST_WAIT);
    let order = order(within);
    let (started, deadline) = (order.started, order.deadline.map(|deadline| deadline.at));
    let drainer = Drainer {
        root,
        cluster: &node,
        clock: &Clock::default(),
        events: &EventQueue::default(),
        pods: &watch::Sender::new(PodList::default()),
        relist: &Notify::new(),
        status: &watch::Sender::default(),
        resumable: false,
    };
    let goal = watch::Sender::new(Goal::Drain(order, settings.clone()));
    let record = |progress: &Status| ManualDrain {
        started,
        deadline,
        progress: progress.clone(),
    };
    let drain = async {
        let mut progress = drainer.status.subscribe();
        let recorded = |status: &Status| {
            state::remember(root, &record(status));
            status.empty
        };
        tokio::select! {
            () = uncordoned(&node) => return true,
            () = drainer.run(goal.subscribe(), Containers::new(root)) => {}
            () = node.follow_pods(drainer.pods, drainer.relist) => {}
            _ = progress.wait_for(recorded) => {}
            () = sleep(time_limit) => {}
        }
        let _ = timeout(EVENT_WAIT, drainer.events.flushed()).await;
        false
    };
    let is_called_off = tokio::select! {
        is_called_off = drain => is_called_off,
        () = drainer.events.deliver(async |event| node.raise(event).await) => false,
    };
    if is_called_off {
        undo(root, &[]).await?;
        bail!("the drain is called off, since its cordon was lifted");
    }
    Ok(drainer.status.borrow().clone())
}

/// Returns once someone has lifted the cordon. A Node that is registered anew only lacks it.
async fn uncordoned(node: &OwnNode) {
    let (views, mut cordoned) = (watch::Sender::new(None), None);
    let is_lifted = |view: &Option<NodeView>| match view {
        Some(view) if view.cordon.is_placed_for(Cause::Manual) => {
            cordoned = Some(view.uid.clone());
            false
        }
        Some(view) => *cordoned.get_or_insert_with(|| view.uid.clone()) == view.uid,
        None => false,
    };
    let mut seen = views.subscribe();
    tokio::select! {
        () = node.follow_node(&views) => {}
        _ = seen.wait_for(is_lifted) => {}
    }
}

/// Lifts the cordon of these causes. Returns those for which the node stays cordoned.
pub async fn undo(root: &Root, causes: &[Cause]) -> Result<Vec<String>> {
    let node = OwnNode::new(root);
    let change = CordonChange {
        place: Vec::new(),
        lift: causes.into(),
    };
    let before = node
        .change_cordon(&change)
        .await
        .context("cannot uncordon the node")?;
    for cause in causes.iter().filter(|&&cause| before.is_placed_for(cause)) {
        tracing::info!(step = "uncordon", cause = cause.name(), "lifted a cordon");
    }
    state::remove::<ManualDrain>(root)?;
    let cordon = before.after(&change);
    // While the daemon has a cause of its own, what the pods were told may be its doing.
    if !cordon.is_placed_for(Cause::Health) && !cordon.is_placed_for(Cause::Notice) {
        notice_file::remove(root)?;
        for pod in node.pods().await?.iter().filter(|pod| pod.has_traces()) {
            pod_files::remove(root, &pod.uid)?;
            if let Err(error) = retry(SHORT_WAIT, || node.take_back(pod)).await {
                tracing::warn!(pod = pod.title(), %error, "cannot take back the notice of {}", pod.title());
            }
        }
    }
    let remaining = cordon.causes().into_iter().filter(|_| cordon.is_placed());
    Ok(remaining.map(Into::into).collect())
}
