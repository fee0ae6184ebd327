//! The relay: it moves each queue message onto the Node that it is about.
//!
//! Nodes do not read the queue themselves, because a receiver cannot filter: each message would
//! pass through every node, and any node could delete everyone's notices.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use futures::future::join_all;
use futures::{StreamExt, stream};
use jiff::Timestamp;
use tokio::time::sleep;

use crate::aws::imds::Imds;
use crate::aws::sqs::{Message, Queue};
use crate::aws::{Aws, Region};
use crate::cluster::fleet::Fleet;
use crate::host::notify;
use crate::interruption::message::{self, Audience, ULTRASERVER_LEAD};
use crate::interruption::relayed::{self, Relayed};
use crate::retry::{Pace, Retrier, Transient};

/// Each takes ten messages at a time, so that one slow message holds up few others.
const RECEIVERS: usize = 4;
const NODES_AT_ONCE: usize = 8;

/// Why a message can leave the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Disposal {
    Delivered,
    /// It is no notice, such as a state change to `running`.
    Ignored,
    /// See [`Relayed::has_lapsed`].
    Stale,
    Malformed,
    /// Its instance got no Node in time.
    Foreign,
}

struct Relay<'a> {
    aws: Aws,
    queue: Queue,
    fleet: &'a Fleet,
    /// How long a notice waits for its Node to register.
    node_wait: Duration,
    counts: RefCell<BTreeMap<Disposal, u64>>,
}

/// Runs until it is asked to stop, or until the queue turns out to be unusable.
pub async fn run(queue_url: &url::Url, node_wait: Duration) -> Result<()> {
    let stop = notify::stop_request()?;
    let fleet = Fleet::connect().await?;
    tokio::select! {
        () = stop => Ok(()),
        never = fleet.follow_nodes(drop, drop) => never,
        ended = serve(&fleet, queue_url, node_wait) => ended,
    }
}

/// Returns only when the queue turns out to be unusable. It takes messages only while
/// [`Fleet::follow_nodes`] runs beside it.
pub async fn serve(fleet: &Fleet, queue_url: &url::Url, node_wait: Duration) -> Result<()> {
    let imds = Imds::from_env()?;
    let region = match region_of(queue_url) {
        Some(region) => region,
        None => Region::discover(&imds).await?,
    };
    let aws = Aws::new(&region, &imds).await;
    let relay = Relay {
        queue: aws.queue(queue_url.as_str()),
        aws,
        fleet,
        node_wait,
        counts: RefCell::default(),
    };
    tracing::info!(step = "relaying", queue = %queue_url, "relaying notices to Nodes");
    let receivers = (0..RECEIVERS).map(|_| relay.receive());
    futures::future::try_join_all(receivers).await.map(drop)
}

/// From `https://sqs.REGION.amazonaws.com/…`.
fn region_of(queue_url: &url::Url) -> Option<Region> {
    queue_url
        .domain()?
        .strip_prefix("sqs.")?
        .split_once('.')?
        .0
        .parse()
        .ok()
}

impl Relay<'_> {
    async fn receive(&self) -> Result<()> {
        let mut retrier = Retrier::new("receive from the queue", Pace::Steady);
        loop {
            // Without the Nodes, every instance would look foreign.
            if !self.fleet.is_current() {
                sleep(Duration::from_millis(100)).await;
                continue;
            }
            match self.queue.receive().await {
                Ok(messages) => {
                    retrier.succeeded();
                    join_all(messages.iter().map(|message| self.handle(message))).await;
                }
                Err(error) if error.is_transient() => retrier.failed(error).await,
                // A pod that keeps restarting shows a wrong address or policy better than a log does.
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Deletes the message only once it has been dealt with; otherwise it comes back.
    async fn handle(&self, message: &Message) {
        let handled = async {
            if let Some(outcome) = self.deliver(message).await? {
                self.queue.delete(message).await?;
                self.count(message, outcome);
            }
            anyhow::Ok(())
        };
        if let Err(error) = handled.await {
            tracing::warn!(
                id = message.id,
                error = format!("{error:#}"),
                "cannot handle a message yet; it will come back"
            );
        }
    }

    fn count(&self, message: &Message, outcome: Disposal) {
        let mut counts = self.counts.borrow_mut();
        let total = counts.entry(outcome).or_default();
        *total += 1;
        tracing::info!(
            id = message.id,
            outcome = format!("{outcome:?}").to_lowercase(),
            total,
            "removed a message from the queue"
        );
    }

    /// `None` while the message has to stay in the queue.
    async fn deliver(&self, message: &Message) -> Result<Option<Disposal>> {
        let (audience, notice) = match message::parse(&message.body) {
            Ok(Some(parsed)) => parsed,
            Ok(None) => return Ok(Some(Disposal::Ignored)),
            Err(error) => {
                tracing::warn!(id = message.id, %error, "a message is malformed");
                return Ok(Some(Disposal::Malformed));
            }
        };
        let now = Timestamp::now();
        if notice.has_lapsed(now) {
            return Ok(Some(Disposal::Stale));
        }
        let writes: Vec<_> = stream::iter(self.addressed(audience, &notice).await?)
            .map(|(instance, notice)| async move {
                let nodes = self
                    .fleet
                    .annotate(&instance, |old| relayed::add(old, &notice, now))
                    .await?;
                for node in &nodes {
                    tracing::info!(
                        step = "relay",
                        node,
                        instance,
                        kind = notice.notice.kind.name(),
                        withdrawn = notice.withdrawn,
                        "annotated a Node with a notice"
                    );
                }
                anyhow::Ok(!nodes.is_empty())
            })
            .buffer_unordered(NODES_AT_ONCE)
            .collect()
            .await;
        // Only now, so that a Node which refuses the write does not keep it from the others.
        let found = writes.into_iter().collect::<Result<Vec<bool>>>()?;
        let waited_enough = now >= message.sent.unwrap_or(notice.issued) + self.node_wait;
        Ok(if found.contains(&false) && !waited_enough {
            None
        } else if found.contains(&true) {
            Some(Disposal::Delivered)
        } else {
            Some(Disposal::Foreign)
        })
    }

    /// Each instance's ID with its own copy of the notice.
    async fn addressed(
        &self,
        audience: Audience,
        notice: &Relayed,
    ) -> Result<Vec<(String, Relayed)>> {
        Ok(match audience {
            Audience::Instances(ids) => ids.into_iter().map(|id| (id, notice.clone())).collect(),
            Audience::Divided { pending, resolved } => {
                let withdrawal = Relayed {
                    withdrawn: true,
                    ..notice.clone()
                };
                let resolved = resolved.into_iter().map(|id| (id, withdrawal.clone()));
                pending
                    .into_iter()
                    .map(|id| (id, notice.clone()))
                    .chain(resolved)
                    .collect()
            }
            Audience::Reservation(id) => {
                let instances = self.aws.instances_in_reservation(&id).await?.into_iter();
                let addressed = instances.map(|instance| {
                    let mut notice = notice.clone();
                    if ["p6e-", "trn2u."]
                        .iter()
                        .any(|family| instance.instance_type.starts_with(family))
                    {
                        notice.notice.deadline = notice
                            .notice
                            .deadline
                            .map(|deadline| deadline - ULTRASERVER_LEAD);
                    }
                    (instance.id, notice)
                });
                addressed.collect()
            }
        })
    }
}
