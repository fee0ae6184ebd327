//! The loop that carries out a drain, and the orders of the pods' gangs.

use std::future::pending;
use std::time::Duration;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout_at};

use super::local::Signaller;
use super::roster::Stopped;
use super::round::{Evacuation, Run, TICK};
use super::{Goal, Status};
use crate::cluster::events::EventQueue;
use crate::cluster::{Cluster, PodList};
use crate::host::Root;
use crate::host::clock::Clock;
use crate::host::containers::Runtime;
use crate::host::state::{self, Stored};

/// Each request takes a connection, with its handshake and buffers.
const IN_FLIGHT_LIMIT: usize = 16;
/// While no answer comes for a second, as behind a dead webhook, more may join them.
const STALLED_LIMIT: usize = 64;
const STALL: Duration = Duration::from_secs(1);
/// A round looks at every pod. Among many, answers and changes are gathered for this long at
/// most, so that one round serves several.
const GATHERING: Duration = Duration::from_millis(50);
const SHORTEST_REST: Duration = Duration::from_millis(2);
const IDLE: Duration = Duration::from_secs(3600);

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

impl<C: Cluster> Drainer<'_, C> {
    /// Works towards each goal for as long as it stands.
    pub async fn run(&self, mut goals: watch::Receiver<Goal>, runtime: impl Runtime) {
        let mut run = Run::new(self.root, Signaller::new(runtime, self.recall()));
        loop {
            let goal = goals.borrow_and_update().clone();
            match goal {
                Goal::Drain(order, _) => {
                    let stopped = match run.signaller.sent.belongs_to(&order) {
                        true => self.recall(),
                        false => {
                            self.forget_drain(&mut run);
                            Stopped::default()
                        }
                    };
                    let evacuation = Evacuation::new(self.root, stopped);
                    self.stop_pods(&mut run, Some((evacuation, &mut goals)))
                        .await;
                    tracing::info!("the drain is called off");
                    // Whatever comes next, it must not take this drain's signals for its own.
                    self.forget_drain(&mut run);
                }
                Goal::NoDrain {
                    spare_manual,
                    await_idle,
                } => {
                    self.forget_drain(&mut run);
                    let work = async {
                        tokio::join!(
                            self.clean_up(spare_manual),
                            self.await_idle(await_idle),
                            self.stop_pods(&mut run, None)
                        )
                    };
                    tokio::select! {
                        _ = work => {}
                        Ok(()) = goals.changed() => {}
                    }
                }
                Goal::Undecided => tokio::select! {
                    () = self.stop_pods(&mut run, None) => {}
                    Ok(()) = goals.changed() => {}
                },
                Goal::Inactive if goals.changed().await.is_err() => return,
                Goal::Inactive => {}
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

    fn forget_drain(&self, run: &mut Run<impl Runtime>) {
        run.signaller.sent.end_drain();
        if self.resumable {
            run.signaller.sent.save(self.root);
            let _ = state::remove::<Stopped>(self.root);
        }
    }

    pub(super) fn publish(&self, new: Status) -> bool {
        self.status
            .send_if_modified(|old| std::mem::replace(old, new) != *old)
    }

    /// With a drain it returns when the order is withdrawn; until then, pods that arrive late go too.
    /// Without one it serves the gangs alone, for ever.
    async fn stop_pods(
        &self,
        run: &mut Run<impl Runtime>,
        mut drain: Option<(Evacuation, &mut watch::Receiver<Goal>)>,
    ) {
        run.start_afresh();
        let mut pods = self.pods.subscribe();
        let (mut in_flight, mut last_movement) = (FuturesUnordered::new(), Instant::now());
        loop {
            let limit = match last_movement.elapsed() < STALL {
                true => IN_FLIGHT_LIMIT,
                false => STALLED_LIMIT.min(in_flight.len() + IN_FLIGHT_LIMIT),
            };
            let began = Instant::now();
            let room = limit.saturating_sub(in_flight.len());
            let (due, pause) = match &mut drain {
                Some((evacuation, goals)) => {
                    let Goal::Drain(order, settings) = goals.borrow_and_update().clone() else {
                        return;
                    };
                    let pods = pods.borrow_and_update();
                    (
                        self.drain_round(run, evacuation, &pods, &order, &settings, room),
                        TICK,
                    )
                }
                None => {
                    let pods = pods.borrow_and_update();
                    let due = self.gang_round(run, &pods, room);
                    let next_check = run.handlers.check(
                        &mut run.signaller.containers,
                        &pods,
                        self.events,
                        self.clock.now(),
                    );
                    (
                        due,
                        if run.is_idle() {
                            next_check.unwrap_or(IDLE)
                        } else {
                            TICK
                        },
                    )
                }
            };
            for (pod, schedule, request) in due {
                last_movement = Instant::now();
                in_flight.push(async move {
                    let node = self.cluster.name().await;
                    let result = match &node {
                        Ok(node) => self.send(node, &pod, &schedule, &request).await,
                        Err(error) => Err(error.clone()),
                    };
                    (pod, schedule, request, result, node.ok())
                });
            }
            let is_backlogged = in_flight.len() >= limit;
            let rest = GATHERING.min(began.elapsed() * 4);
            let new_pods = async {
                if rest > SHORTEST_REST {
                    sleep(rest).await;
                }
                pods.changed().await
            };
            let new_goal = async {
                match &mut drain {
                    Some((_, goals)) => goals.changed().await,
                    None => pending().await,
                }
            };
            let mut answer = tokio::select! {
                Some(answer) = in_flight.next() => Some(answer),
                Ok(()) = new_goal => None,
                Ok(()) = new_pods, if !is_backlogged => None,
                () = sleep(pause) => None,
            };
            let gathered = Instant::now() + GATHERING;
            while let Some((pod, schedule, request, result, node)) = answer {
                run.node = node.or(run.node.take());
                self.record(run, &pod, &schedule, &request, &result);
                answer = match is_backlogged && in_flight.len() > limit / 2 {
                    true => timeout_at(gathered, in_flight.next()).await.ok(),
                    false => in_flight.next().now_or_never(),
                }
                .flatten();
            }
        }
    }
}
