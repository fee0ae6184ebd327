//! The one writer of the Node. Each part converges by itself, so that a write which is
//! refused holds up no other, and whatever someone removes comes back, a whole Node's too.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::cluster::events::{EventQueue, EventReason};
use crate::cluster::{Balancers, Cluster, ClusterError, Cordon, CordonChange, NodeView};
use crate::retry::{Outage, Pace};
use crate::watch::decide::{Intent, NodeIntent};

/// How long the other parts let the cordon go first. A write that overtook it would make it start over.
const CORDON_LEAD: Duration = Duration::from_secs(1);
/// Having to write again after this long is no fight with another writer.
const PEACE: Duration = Duration::from_secs(120);

struct Writer<'a> {
    intent: &'a watch::Sender<Intent>,
    node: &'a watch::Sender<Option<NodeView>>,
}

pub async fn keep(
    cluster: &impl Cluster,
    events: &EventQueue,
    intent: &watch::Sender<Intent>,
    node: &watch::Sender<Option<NodeView>>,
) {
    let writer = Writer { intent, node };
    let shows_cordon =
        |change: &CordonChange, node: &NodeView| node.cordon.after(change) == node.cordon;
    let after_cordon = async || {
        let is_shown = |node: &Option<NodeView>| {
            node.as_ref()
                .is_some_and(|node| shows_cordon(&intent.borrow().node.cordon, node))
        };
        let _ = timeout(CORDON_LEAD, node.subscribe().wait_for(is_shown)).await;
    };
    tokio::join!(
        writer.converge(
            "update the Node's cordon",
            |it| &it.cordon,
            shows_cordon,
            async |change| {
                announce(&cluster.change_cordon(change).await?, change, events);
                Ok(())
            }
        ),
        writer.converge(
            "update the Node's conditions",
            |it| &it.conditions,
            |conditions, node| conditions.iter().all(|it| it.is_among(&node.conditions)),
            async |_| {
                after_cordon().await;
                // They may have changed meanwhile, or a dry run may have begun.
                let conditions = intent.borrow().node.conditions.clone();
                cluster.set_conditions(&conditions).await
            },
        ),
        writer.converge(
            "update the Node's labels",
            |it| &it.labels,
            |labels, node| labels
                .iter()
                .all(|(key, value)| node.labels.get(key) == Some(value)),
            async |_| {
                after_cordon().await;
                let labels = intent.borrow().node.labels.clone();
                cluster.set_labels(&labels).await
            },
        ),
        writer.converge(
            "restore the Node's settings",
            |it| &it.settings,
            |_, node| node.settings.is_some(),
            async |text| cluster
                .restore_settings(text.as_deref().unwrap_or_default())
                .await,
        ),
    );
}

impl Writer<'_> {
    /// Writes one part when it changes, and when the Node stops showing it. A write that would
    /// change nothing is only a read.
    async fn converge<T: Clone + Default + PartialEq>(
        &self,
        task: &'static str,
        part: impl Fn(&NodeIntent) -> &T,
        is_shown: impl Fn(&T, &NodeView) -> bool,
        write: impl AsyncFn(&T) -> Result<(), ClusterError>,
    ) {
        let mut outage = Outage::new(task);
        let is_draining = |intent: &Intent| {
            intent
                .node
                .cordon
                .place
                .iter()
                .any(|(_, it)| *it == Balancers::Exclude)
        };
        let is_cordoning = |intent: &Intent| !intent.node.cordon.place.is_empty();
        let (mut intents, mut nodes) = (self.intent.subscribe(), self.node.subscribe());
        loop {
            let (wish, was_cordoning, was_draining) = {
                let intent = intents.borrow_and_update();
                (
                    part(&intent.node).clone(),
                    is_cordoning(&intent),
                    is_draining(&intent),
                )
            };
            let is_outdated = |intent: &Intent| {
                (
                    part(&intent.node),
                    is_cordoning(intent),
                    is_draining(intent),
                ) != (&wish, was_cordoning, was_draining)
            };
            let pace = if was_draining {
                Pace::Urgent
            } else {
                Pace::Steady
            };
            let (mut retries, mut rewrites) = (pace.waits(), Pace::Relaxed.waits());
            // What we last saw may be stale, so a new wish is always tried. A cordon does not even
            // wait to see that there is a Node.
            let mut due = Some(Due::Now).filter(|_| wish != T::default());
            let (mut written, mut rested) = (Instant::now(), Instant::now());
            loop {
                let is_due = async {
                    match due {
                        None => std::future::pending().await,
                        Some(Due::Now) => {
                            drop(nodes.wait_for(|node| node.is_some() || was_cordoning).await)
                        }
                        Some(Due::Retry(wait)) if nodes.borrow().is_some() => sleep(wait).await,
                        Some(Due::Retry(wait)) => {
                            let _ = timeout(wait, nodes.wait_for(Option::is_some)).await;
                            let _ = nodes.wait_for(|node| node.is_some() || was_cordoning).await;
                        }
                        Some(Due::OnDrift) => loop {
                            let _ = nodes.changed().await;
                            sleep_until(rested).await;
                            if nodes
                                .borrow_and_update()
                                .as_ref()
                                .is_some_and(|node| !is_shown(&wish, node))
                            {
                                break;
                            }
                        },
                    }
                };
                tokio::select! {
                    biased;
                    _ = intents.wait_for(is_outdated) => break,
                    () = is_due => {}
                }
                // A request is given up only for a new cordon, or its log entry would be lost.
                let result = tokio::select! {
                    biased;
                    _ = intents.wait_for(is_cordoning), if !was_cordoning => break,
                    result = write(&wish) => result,
                };
                match result {
                    Ok(()) => {
                        outage.succeeded();
                        if written.elapsed() > PEACE {
                            rewrites = Pace::Relaxed.waits();
                        }
                        (written, retries) = (Instant::now(), pace.waits());
                        rested = written + rewrites.next().unwrap_or_default();
                        due = Some(Due::OnDrift);
                    }
                    Err(error) => {
                        if error.code() != Some(404) {
                            outage.failed(error);
                        }
                        due = Some(Due::Retry(retries.next().unwrap_or_default()));
                    }
                }
            }
        }
    }
}

/// When a part is next written.
#[derive(Clone, Copy)]
enum Due {
    Now,
    Retry(Duration),
    /// Once the Node is seen without it.
    OnDrift,
}

fn announce(before: &Cordon, change: &CordonChange, events: &EventQueue) {
    for (cause, _) in change
        .place
        .iter()
        .filter(|(cause, _)| !before.is_placed_for(*cause))
    {
        tracing::info!(step = "cordon", cause = cause.name(), "cordoned the node");
        events.add(
            EventReason::Cordoned,
            format!("Cordoned for: {}", cause.name()),
        );
    }
    for cause in change
        .lift
        .iter()
        .filter(|cause| before.causes().contains(&cause.name()))
    {
        tracing::info!(step = "uncordon", cause = cause.name(), "lifted a cordon");
        events.add(
            EventReason::Uncordoned,
            format!("No longer cordoned for: {}", cause.name()),
        );
    }
}
