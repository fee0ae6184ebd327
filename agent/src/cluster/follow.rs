//! Keeping up with a list of objects: one list, then a watch, and further lists beside the watch.

use std::cell::RefCell;
use std::io::{self, BufReader, Read};
use std::pin::{Pin, pin};
use std::time::Duration;

use futures::{AsyncRead, AsyncReadExt, StreamExt};
use kube::api::{ListParams, WatchEvent, WatchParams};
use kube::core::Request;
use serde::Deserialize;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep_until, timeout};

use super::ClusterError;
use super::object::{Object, Versioned};
use super::server::Server;
use crate::retry::{Pace, Retrier};

/// The server ends each watch after this long, well before the client takes silence for death.
const WATCH_SECONDS: u32 = 50;
/// Keeps a server that ends every watch at once from being asked in a loop.
const SHORTEST_WATCH: Duration = Duration::from_secs(1);
const LIST_TIMEOUT: Duration = Duration::from_secs(120);
const LIST_LIMIT: u64 = 4 << 30;

pub enum Change<T> {
    /// No watch is running, and the next change will be a whole list.
    Listing,
    /// A list that was asked for at this time has come. It is `None` if the watch is ahead of it.
    Listed(Instant, Option<Vec<T>>),
    Applied(T),
    Deleted(T),
}

impl<T> Change<T> {
    pub(super) fn map<K>(self, convert: impl Fn(T) -> K) -> Change<K> {
        match self {
            Self::Listing => Change::Listing,
            Self::Listed(asked, list) => Change::Listed(
                asked,
                list.map(|list| list.into_iter().map(convert).collect()),
            ),
            Self::Applied(object) => Change::Applied(convert(object)),
            Self::Deleted(object) => Change::Deleted(convert(object)),
        }
    }
}

#[derive(Deserialize)]
#[serde(bound = "T: Object")]
struct List<T> {
    metadata: ListMetadata,
    items: Option<Vec<Versioned<T>>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ListMetadata {
    resource_version: String,
    #[serde(default)]
    r#continue: String,
}

/// A response's body, for a thread that may block.
struct Blocking<R>(Pin<Box<R>>);

impl<R: AsyncRead> Read for Blocking<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        futures::executor::block_on(self.0.read(buffer))
    }
}

/// Which objects of a kind are wanted.
#[derive(Clone, Copy, Default)]
pub(super) struct Selector<'a> {
    pub fields: &'a str,
    pub labels: &'a str,
    /// How many to list at a time, where they may be all of a cluster's.
    pub page: Option<u32>,
}

impl<'a> Selector<'a> {
    pub fn of_fields(fields: &'a str) -> Self {
        Self {
            fields,
            ..Self::default()
        }
    }
}

/// What `keep` makes of each object.
pub(super) async fn list<T: Object, K>(
    server: &Server,
    selector: Selector<'_>,
    keep: impl Fn(T) -> K,
) -> Result<Versioned<Vec<K>>, ClusterError> {
    let mut parameters = ListParams::default()
        .fields(selector.fields)
        .labels(selector.labels);
    parameters.limit = selector.page;
    let mut object = Vec::new();
    let pages = async {
        loop {
            let List { metadata, items } = page(server, &parameters).await?;
            let items = items.unwrap_or_default().into_iter();
            let mut kept: Vec<K> = items.map(|item| keep(item.object)).collect();
            match object.is_empty() {
                true => object = kept,
                false => object.append(&mut kept),
            }
            if metadata.r#continue.is_empty() {
                return Ok::<_, ClusterError>(metadata.resource_version);
            }
            parameters.continue_token = Some(metadata.r#continue);
        }
    };
    let version = timeout(LIST_TIMEOUT, pages).await;
    let version = version.map_err(|_| ClusterError::late(LIST_TIMEOUT))??;
    Ok(Versioned { version, object })
}

/// The objects are parsed as they arrive, so that the whole answer is never in memory.
async fn page<T: Object>(
    server: &Server,
    parameters: &ListParams,
) -> Result<List<T>, ClusterError> {
    let request = Request::new(T::PATH).list(parameters)?;
    let body = Blocking(Box::pin(server.client.request_stream(request).await?));
    let parse = || serde_json::from_reader(BufReader::new(body.take(LIST_LIMIT)));
    let parsed = spawn_blocking(parse)
        .await
        .map_err(|error| error.to_string());
    let parsed = parsed.and_then(|list| list.map_err(|error| error.to_string()));
    parsed.map_err(|error| ClusterError::Unreachable(format!("its list broke off: {error}")))
}

/// Lists and then watches, until the watch fails. Each notification of `relist` brings a further
/// list, during which the watch goes on, however long that takes. Each list counts as a success
/// for the caller's `retrier`.
pub(super) async fn until_failure<T: Object, K>(
    server: &Server,
    selector: Selector<'_>,
    relist: &Notify,
    keep: impl Fn(T) -> K,
    retrier: &mut Retrier,
    mut seen: impl FnMut(Change<K>),
) -> ClusterError {
    let version = RefCell::new(String::new());
    let timed_list =
        async || Ok::<_, ClusterError>((Instant::now(), list(server, selector, &keep).await?));
    seen(Change::Listing);
    let mut listed = timed_list().await;
    loop {
        let (asked, list) = match listed {
            Ok(listed) => listed,
            Err(error) => return error.on_route(server.route.as_ref()),
        };
        retrier.succeeded();
        let number = |version: &str| version.parse::<u128>().ok();
        let behind = number(&list.version).zip(number(&version.borrow()));
        if behind.is_some_and(|(list, watch)| list < watch) {
            seen(Change::Listed(asked, None));
        } else {
            version.replace(list.version);
            seen(Change::Listed(asked, Some(list.object)));
        }
        let further_list = async {
            relist.notified().await;
            let mut retrier = Retrier::new("list again", Pace::Steady);
            loop {
                match timed_list().await {
                    Err(error) => retrier.failed(error).await,
                    listed => return listed,
                }
            }
        };
        listed = tokio::select! {
            listed = further_list => listed,
            Err(error) = watch(server, selector, &version, &keep, &mut seen) => Err(error),
        };
        if listed
            .as_ref()
            .is_err_and(|error| error.code() == Some(410))
        {
            tracing::debug!("a watch has expired; listing again");
            version.take();
            seen(Change::Listing);
            listed = timed_list().await;
        }
    }
}

/// One watch after another, each from where the last one ended.
async fn watch<T: Object, K>(
    server: &Server,
    selector: Selector<'_>,
    version: &RefCell<String>,
    keep: impl Fn(T) -> K,
    seen: &mut impl FnMut(Change<K>),
) -> Result<(), ClusterError> {
    let parameters = WatchParams::default()
        .fields(selector.fields)
        .labels(selector.labels)
        .timeout(WATCH_SECONDS);
    loop {
        let start = Instant::now();
        let request = Request::new(T::PATH).watch(&parameters, &version.borrow())?;
        let events = server
            .client
            .request_events::<Versioned<T>>(request)
            .await?;
        let mut events = pin!(events);
        while let Some(event) = events.next().await.transpose()? {
            let reached = match event {
                WatchEvent::Added(it) | WatchEvent::Modified(it) => {
                    seen(Change::Applied(keep(it.object)));
                    it.version
                }
                WatchEvent::Deleted(it) => {
                    seen(Change::Deleted(keep(it.object)));
                    it.version
                }
                WatchEvent::Bookmark(bookmark) => bookmark.metadata.resource_version,
                WatchEvent::Error(status) => return Err(kube::Error::Api(status).into()),
            };
            version.replace(reached);
        }
        sleep_until(start + SHORTEST_WATCH).await;
    }
}
