//! Keeping up with a list of objects, through failures and expired watches.

use std::fmt::Debug;
use std::pin::pin;
use std::time::Duration;

use futures::StreamExt;
use kube::runtime::watcher::{self, Config, Event};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;
use tokio::time::sleep;

use super::connection::Connection;
use super::{ClusterError, OwnNode};
use crate::retry::{Outage, backoff};

/// The server ends each watch after this long, so longer silence means a dead connection.
const WATCH_SECONDS: u32 = 50;
pub(super) const SILENCE_LIMIT: Duration = Duration::from_secs(60);
/// Bounds the memory that a list takes.
const PAGE_SIZE: u32 = 50;

/// Lists and then watches, until something fails.
pub(super) async fn until_failure<K>(
    api: Api<K>,
    config: Config,
    mut seen: impl FnMut(Event<K>),
) -> ClusterError
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let mut events = pin!(watcher::watcher(
        api,
        config.timeout(WATCH_SECONDS).page_size(PAGE_SIZE)
    ));
    while let Some(event) = events.next().await {
        use watcher::Error::{InitialListFailed, WatchError, WatchFailed, WatchStartFailed};
        match event {
            Ok(event) => seen(event),
            // An expired watch is routine, and the watcher lists again by itself.
            Err(WatchError(status)) if status.code == 410 => {
                tracing::debug!("a watch has expired; listing again");
            }
            Err(WatchError(status)) => return kube::Error::Api(status).into(),
            Err(InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error)) => {
                return error.into();
            }
            Err(error) => return ClusterError::Unreachable(error.to_string()),
        }
    }
    ClusterError::Unreachable("the watch ended".into())
}

/// The pauses between attempts, and the log entries around an outage.
pub(super) struct Pace {
    outage: Outage,
    waits: Box<dyn Iterator<Item = Duration> + Send + Sync>,
}

impl Pace {
    const LONGEST: Duration = Duration::from_secs(4);

    pub fn new(task: &'static str) -> Self {
        Self {
            outage: Outage::new(task),
            waits: Self::waits(),
        }
    }

    fn waits() -> Box<dyn Iterator<Item = Duration> + Send + Sync> {
        Box::new(backoff(Duration::from_millis(500), Self::LONGEST))
    }

    /// A whole list came, so the next failure is a new one.
    pub fn note<K>(&mut self, event: &Event<K>) {
        if matches!(event, Event::InitDone) {
            self.outage.succeeded();
            self.waits = Self::waits();
        }
    }

    pub async fn failed(&mut self, error: &ClusterError) {
        self.outage.failed(error);
        sleep(self.waits.next().unwrap_or(Self::LONGEST)).await;
    }
}

impl OwnNode {
    /// Follows the objects whose `field` is this node's name, for ever.
    pub(super) async fn follow<K>(
        &self,
        task: &'static str,
        field: &str,
        mut seen: impl FnMut(Event<K>),
    ) -> !
    where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let mut pace = Pace::new(task);
        loop {
            let error = match self.connection().await {
                Ok(Connection {
                    client,
                    name,
                    route,
                }) => {
                    let config = Config::default().fields(&format!("{field}={name}"));
                    until_failure(Api::all(client), config, |event| {
                        pace.note(&event);
                        seen(event);
                    })
                    .await
                    .on_route(route.as_ref())
                }
                Err(error) => error,
            };
            self.note_failure(&error).await;
            pace.failed(&error).await;
        }
    }
}
