//! The daemon. Sources send events to one machine, which publishes an intent;
//! each part of that intent has a task that carries it out.

mod announce;
mod group;
mod machine;
mod marks;
mod metrics;
mod notices;
pub mod snapshot;
#[cfg(test)]
mod tests;

use std::cell::{Cell, RefCell};
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures::future::LocalBoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, timeout};

use crate::aws::imds::{Imds, ImdsError};
use crate::cluster::OwnNode;
use crate::drain::{self, Drainer, Order};
use crate::health::monitor;
use crate::health::standing::Standing;
use crate::host::{Root, boot, notify, state};
use crate::interruption::metadata::Feed;
use crate::settings::Settings;
use machine::{Event, HookTask, Intent, Machine, Marks};
use notices::Memory;
use snapshot::Snapshot;

const TICK: Duration = Duration::from_secs(2);
/// Far longer than a poll that times out. Past it the watchdog goes unfed.
const POLL_STALL: Duration = Duration::from_secs(15);
const MONITOR_PAUSE: Duration = Duration::from_secs(30);

/// The parts of the intent, each for the task that follows it.
#[derive(Default)]
struct Outputs {
    marks: watch::Sender<Marks>,
    order: watch::Sender<Option<Order>>,
    hooks: watch::Sender<Option<HookTask>>,
    in_service: watch::Sender<bool>,
    evacuated: watch::Sender<bool>,
    snapshot: watch::Sender<Snapshot>,
    memory: watch::Sender<Memory>,
}

impl Outputs {
    fn publish(&self, intent: Intent) {
        update(&self.marks, intent.node);
        update(&self.order, intent.order);
        update(&self.hooks, intent.hooks);
        update(&self.in_service, intent.in_service);
        update(&self.evacuated, intent.evacuated);
        if update(&self.snapshot, intent.snapshot) {
            notify::status(&self.snapshot.borrow().summary);
        }
    }
}

fn update<T: PartialEq>(channel: &watch::Sender<T>, value: T) -> bool {
    let differs = *channel.borrow() != value;
    if differs {
        channel.send_replace(value);
    }
    differs
}

struct Daemon<'a> {
    root: &'a Root,
    settings: &'a Settings,
    imds: Imds,
    node: OwnNode,
    events: mpsc::Sender<Event>,
    outputs: Outputs,
    /// When the last request for a spot notice ended, well or badly.
    polled: Cell<Instant>,
    /// When the last one ended well.
    answered: Cell<Instant>,
}

/// Runs until it is asked to stop.
pub async fn run(root: &Root, settings: &Settings) -> Result<()> {
    crate::host::pages::release_startup_pages();
    let stop = notify::stop_request()?;
    let imds = Imds::from_env()?;
    if imds.is_disabled() {
        return Err(ImdsError::Disabled.into());
    }
    let (events, inbox) = mpsc::channel(32);
    let node = OwnNode::new(root);
    let daemon = Daemon {
        root,
        settings,
        imds,
        node,
        events,
        outputs: Outputs::default(),
        polled: Cell::new(Instant::now()),
        answered: Cell::new(Instant::now()),
    };
    let Daemon {
        imds,
        node,
        events,
        outputs,
        ..
    } = &daemon;

    let view = watch::Sender::new(None);
    let health = watch::Sender::new(None::<Standing>);
    let drain_status = watch::Sender::new(drain::Status::default());
    let drainer = Drainer {
        root: root.clone(),
        node: node.clone(),
        settings: settings.drain.clone(),
        clock: imds.clock().clone(),
        resumable: true,
    };

    // Ready before any request: kubelet starts after us, and the API server may be down.
    notify::ready();
    tracing::info!(
        step = "watching",
        dry_run = settings.drain.dry_run.then_some(true),
        "watching for notices and GPU faults"
    );
    let hears = || daemon.answered.get().elapsed() < POLL_STALL;
    let hooks = outputs.hooks.subscribe();
    let tasks = [
        task("deciding", daemon.decide(inbox)),
        task("following the Node", node.follow_view(&view)),
        task("monitoring health", daemon.monitor_health(&health)),
        task(
            "forwarding the Node",
            daemon.forward(&view, |view| view.map(Event::Node)),
        ),
        task(
            "forwarding health",
            daemon.forward(&health, |standing| standing.map(Event::Health)),
        ),
        task(
            "forwarding the drain",
            daemon.forward(&drain_status, |status| Some(Event::Drain(status))),
        ),
        task(
            "marking the Node",
            marks::keep(node, outputs.marks.subscribe(), view.subscribe()),
        ),
        task(
            "draining",
            drainer.run(outputs.order.subscribe(), &drain_status),
        ),
        task(
            "serving lifecycle hooks",
            group::serve_hooks(imds, &settings.lifecycle, hooks, events),
        ),
        task(
            "waiting for service",
            group::join_when_called(root, outputs.in_service.subscribe()),
        ),
        task(
            "saving its memory",
            state::mirror(root, outputs.memory.subscribe()),
        ),
        task(
            "saving its status",
            state::mirror(root, outputs.snapshot.subscribe()),
        ),
        task(
            "serving metrics",
            metrics::serve(root, &settings.metrics, &outputs.snapshot, hears),
        ),
    ];
    let polls = Feed::ALL.map(|feed| task("polling", daemon.poll(feed)));
    // Unlike `select!`, this polls only the task that was woken.
    let mut tasks: FuturesUnordered<_> = tasks.into_iter().chain(polls).collect();
    tokio::select! {
        () = stop => Ok(()),
        Some(ended) = tasks.next() => Err(anyhow!("the daemon stopped {ended}")),
    }
}

/// Work that should never end, and its name in case it does.
fn task<'a>(name: &'static str, work: impl Future + 'a) -> LocalBoxFuture<'a, &'static str> {
    work.map(move |_| name).boxed_local()
}

impl Daemon<'_> {
    async fn decide(&self, mut inbox: mpsc::Receiver<Event>) {
        let boot = boot::id(self.root);
        let booted = boot::time(self.root).unwrap_or_default();
        let memory = state::recall::<Memory>(self.root).in_boot(
            boot.clone(),
            booted,
            self.imds.clock().now(),
        );
        let mut machine = Machine::new(self.settings.clone(), boot, memory);
        while let Some(event) = timeout(TICK, inbox.recv())
            .await
            .unwrap_or(Some(Event::Tick))
        {
            let now = self.imds.clock().now();
            let changes = machine.step(event, now);
            self.outputs.publish(machine.intent(now));
            for change in changes {
                announce::announce(change, self.settings, &self.imds, &self.node);
            }
            update(&self.outputs.memory, machine.memory().clone());
            if self.polled.get().elapsed() < POLL_STALL {
                notify::alive();
            }
        }
    }

    /// In a task of its own, so that nothing in it can end a drain.
    async fn monitor_health(&self, standing: &watch::Sender<Option<Standing>>) -> ! {
        loop {
            let (root, settings) = (self.root.clone(), self.settings.clone());
            let evacuated = self.outputs.evacuated.subscribe();
            let monitor = monitor::run(
                root,
                settings,
                self.imds.clone(),
                self.node.clone(),
                standing.clone(),
                evacuated,
            );
            let _ = tokio::spawn(monitor).await;
            tracing::error!("the health monitor crashed; starting it again");
            tokio::time::sleep(MONITOR_PAUSE).await;
        }
    }

    /// Passes on each reading that differs from the one before.
    async fn poll(&self, feed: Feed) {
        let last = RefCell::new(None);
        feed.poll(&self.imds, async |reading| {
            if feed == Feed::Spot {
                self.polled.set(Instant::now());
                if reading.is_some() {
                    self.answered.set(Instant::now());
                }
            }
            if let Some(reading) = reading
                && last.replace(Some(reading.clone())).as_ref() != Some(&reading)
            {
                let _ = self.events.send(Event::Metadata(reading)).await;
            }
        })
        .await
    }

    async fn forward<T: Clone>(
        &self,
        source: &watch::Sender<T>,
        event: impl Fn(T) -> Option<Event>,
    ) {
        let mut values = source.subscribe();
        loop {
            let value = values.borrow_and_update().clone();
            if let Some(event) = event(value) {
                let _ = self.events.send(event).await;
            }
            if values.changed().await.is_err() {
                return;
            }
        }
    }
}
