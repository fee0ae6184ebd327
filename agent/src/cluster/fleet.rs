//! The whole cluster, as the controller and `fleet` see it.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::Path;

use futures::future::join_all;
use serde::de::IgnoredAny;
use serde_json::json;

use super::events::Event;
use super::every_node::EVERY;
use super::follow::{Change, Selector};
use super::kubeconfig::Access;
use super::node_view::NOTICES;
use super::server::{Server, call_timeout, client};
use super::{ClusterError, LabelledPod, NamedNode, PodId, PodUpdate};
use crate::kubelet;

pub struct Fleet {
    pub(super) server: Server,
    /// Instance IDs with their Nodes' names; `None` while the list is not known to be current.
    /// A Node registers with any ID that it likes, so one ID may have several.
    names: RefCell<Option<BTreeSet<(String, String)>>>,
}

impl Fleet {
    /// Uses `KUBECONFIG`, or else the pod's service account.
    pub async fn connect() -> anyhow::Result<Self> {
        Self::through(Access::of_caller()?).await
    }

    /// Finds the cluster as kubectl does, given its `--kubeconfig` and `--context`.
    pub async fn of_user(file: Option<&Path>, context: Option<&str>) -> anyhow::Result<Self> {
        match (file, context) {
            (None, None) if Access::is_in_a_pod() => Self::connect().await,
            _ => Self::through(Access::of_user(file, context)?).await,
        }
    }

    async fn through(access: Access) -> anyhow::Result<Self> {
        let route = access.route(&kubelet::callers_proxies());
        let server = Server {
            client: client(access.config, route.as_ref()).await?,
            route,
            timeout: call_timeout(),
        };
        Ok(Self {
            server,
            names: RefCell::default(),
        })
    }

    pub fn is_current(&self) -> bool {
        self.names.borrow().is_some()
    }

    /// Reports each change of the Nodes, as `keep` makes them, and keeps the index of instances
    /// up to date.
    pub async fn follow_nodes<K>(
        &self,
        keep: impl Fn(NamedNode) -> K,
        mut seen: impl FnMut(Change<K>),
    ) -> ! {
        let with_entry = |mut node: NamedNode| {
            let entry = node.instance.take().map(|id| (id, node.name.clone()));
            (entry, keep(node))
        };
        let index = |change: Change<(Option<(String, String)>, K)>| {
            match (&change, &mut *self.names.borrow_mut()) {
                (Change::Listing, names) => *names = None,
                (Change::Listed(_, Some(nodes)), names) => {
                    *names = Some(
                        nodes
                            .iter()
                            .filter_map(|(entry, _)| entry.clone())
                            .collect(),
                    );
                }
                (Change::Applied((entry, _)), Some(names)) => names.extend(entry.clone()),
                (Change::Deleted((Some(entry), _)), Some(names)) => drop(names.take(entry)),
                _ => {}
            }
            seen(change.map(|(_, kept)| kept));
        };
        self.follow_all("follow the Nodes", EVERY, with_entry, index)
            .await
    }

    /// Reports each change of the pods that a label selector names, as `keep` makes them.
    pub async fn follow_pods<K>(
        &self,
        labels: &str,
        keep: impl Fn(LabelledPod) -> K,
        seen: impl FnMut(Change<K>),
    ) -> ! {
        let selector = Selector { labels, ..EVERY };
        self.follow_all("follow the pods", selector, keep, seen)
            .await
    }

    /// It is answered 409 if the pod has changed since `version`.
    pub async fn update(
        &self,
        pod: &PodId,
        version: &str,
        update: &PodUpdate,
    ) -> Result<(), ClusterError> {
        let updated = self.server.send(pod.updating(update, Some(version))?);
        updated.await.map(|IgnoredAny| ())
    }

    pub async fn evict(&self, pod: &PodId) -> Result<(), ClusterError> {
        self.server
            .send(pod.evicting(None)?)
            .await
            .map(|IgnoredAny| ())
    }

    pub async fn raise(&self, event: &Event) -> Result<(), ClusterError> {
        self.server
            .send(event.creating(None)?)
            .await
            .map(|IgnoredAny| ())
    }

    /// Rewrites the notices of every Node that claims to be this instance, and returns their names.
    pub async fn annotate(
        &self,
        instance: &str,
        rewrite: impl Fn(Option<&str>) -> String,
    ) -> Result<Vec<String>, ClusterError> {
        let names = self.names.borrow().as_ref().map(|names| {
            let from = names.range((instance.to_owned(), String::new())..);
            let claims = from.take_while(|(id, _)| id == instance);
            Vec::from_iter(claims.map(|(_, name)| name.clone()))
        });
        let unlisted = || ClusterError::Unreachable("the Nodes are not listed yet".into());
        let names = names.ok_or_else(unlisted)?;
        // Names come from addresses, which another instance may have been given since.
        let is_its = |node: &NamedNode| node.instance.as_deref() == Some(instance);
        let change = |node: &NamedNode| {
            let old = node.view.notices.as_deref();
            let new = is_its(node).then(|| rewrite(old))?;
            (old != Some(&new)).then(|| json!({ "metadata": { "annotations": { NOTICES: new } } }))
        };
        // One that refuses the write must not keep it from the others.
        let edits = join_all(names.into_iter().map(async |name| {
            let before = self.edit(&name, &change).await?;
            Ok(before.filter(is_its).map(|_| name))
        }));
        let edits = edits.await.into_iter();
        edits.filter_map(Result::transpose).collect()
    }
}
