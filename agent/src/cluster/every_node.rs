//! Every Node and the brake's tally, for the controller and for `fleet`.

use std::convert::identity;

use kube::api::{ListParams, Patch, PatchParams};
use kube::core::Request;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::sync::Notify;

use super::brake::{StoredTally, TALLY_KEY, TALLY_NAME, Tally};
use super::edit::edit;
use super::fleet::Fleet;
use super::follow::{self, Change, Selector, until_failure};
use super::node_view::Fields;
use super::object::{Object, Versioned};
use super::{ClusterError, LabelledPod, NodeView, Note, Swap};
use crate::retry::{Pace, Retrier};

const A_PAGE: u32 = 500;
pub(super) const EVERY: Selector = Selector {
    fields: "",
    labels: "",
    page: Some(A_PAGE),
};

#[derive(Clone, Debug, Default)]
pub struct NamedNode {
    pub name: String,
    /// The ID of its EC2 instance.
    pub(super) instance: Option<String>,
    pub view: NodeView,
}

impl Object for NamedNode {
    const PATH: &str = NodeView::PATH;
    type Fields = Fields;

    fn of(fields: Fields) -> Versioned<Self> {
        let name = fields.metadata.name.clone();
        // The end of `aws:///us-west-2a/i-0123456789abcdef0`.
        let path = fields.spec.provider_id.strip_prefix("aws://");
        let instance = path.and_then(|path| Some(path.rsplit('/').next()?.into()));
        let Versioned { version, object } = NodeView::of(fields);
        let object = Self {
            name,
            instance,
            view: object,
        };
        Versioned { version, object }
    }
}

fn named(name: &str) -> String {
    format!("metadata.name={name}")
}

impl Fleet {
    /// Reports each change of these objects for ever, as `keep` makes them.
    pub(super) async fn follow_all<T: Object, K>(
        &self,
        task: &'static str,
        selector: Selector<'_>,
        keep: impl Fn(T) -> K,
        mut seen: impl FnMut(Change<K>),
    ) -> ! {
        let mut retrier = Retrier::new(task, Pace::Steady);
        loop {
            let (server, relist) = (&self.server, &Notify::new());
            let error =
                until_failure(server, selector, relist, &keep, &mut retrier, &mut seen).await;
            seen(Change::Listing);
            retrier.failed(error).await;
        }
    }

    pub async fn nodes<K>(&self, keep: impl Fn(NamedNode) -> K) -> Result<Vec<K>, ClusterError> {
        self.list(EVERY, keep).await
    }

    async fn list<T: Object, K>(
        &self,
        selector: Selector<'_>,
        keep: impl Fn(T) -> K,
    ) -> Result<Vec<K>, ClusterError> {
        let listed = follow::list(&self.server, selector, keep).await;
        let on_route = |error: ClusterError| error.on_route(self.server.route.as_ref());
        Ok(listed.map_err(on_route)?.object)
    }

    /// A list of one spares a role the `get` verb.
    async fn one<T: Object>(&self, name: &str) -> Result<Option<Versioned<T>>, ClusterError> {
        #[derive(serde::Deserialize)]
        #[serde(bound = "T: Object")]
        struct List<T> {
            items: Vec<Versioned<T>>,
        }
        let request = Request::new(T::PATH).list(&ListParams::default().fields(&named(name)))?;
        let List { mut items } = self.server.send(request).await?;
        Ok(items.pop())
    }

    pub async fn node(&self, name: &str) -> Result<Option<NamedNode>, ClusterError> {
        Ok(self.one(name).await?.map(|it| it.object))
    }

    /// The pods that have these fields and labels. An empty selector takes all.
    pub async fn pods(&self, fields: &str, labels: &str) -> Result<Vec<LabelledPod>, ClusterError> {
        let selector = Selector {
            fields,
            labels,
            ..EVERY
        };
        self.list(selector, identity).await
    }

    async fn patch<T: Object>(&self, name: &str, patch: Value) -> Result<(), ClusterError> {
        let request =
            Request::new(T::PATH).patch(name, &Default::default(), &Patch::Merge(patch))?;
        self.server.send(request).await.map(|IgnoredAny| ())
    }

    /// Puts the brake's mark on a Node, or takes it off.
    pub async fn mark(&self, node: &str, is_on: bool) -> Result<(), ClusterError> {
        let patch =
            json!({ "metadata": { "annotations": { Note::Brake.key(): is_on.then_some("on") } } });
        self.patch::<NamedNode>(node, patch).await
    }

    /// Applies the merge patch that `change` makes of the current object, unless that has moved on
    /// meanwhile. Returns the object as it was, if there is one.
    pub(super) async fn edit<T: Object>(
        &self,
        name: &str,
        change: impl Fn(&T) -> Option<Value>,
    ) -> Result<Option<T>, ClusterError> {
        let read = async || {
            let found = self.one(name).await?;
            let (version, object) = found.map(|it| (it.version, it.object)).unzip();
            let version = version.unwrap_or_default();
            Ok(Versioned { version, object })
        };
        let write = async |patch| self.patch::<T>(name, patch).await;
        edit(read, |found| found.as_ref().and_then(&change), write).await
    }

    /// Says whether the swap was made. It is not if the note has changed, or the Node is gone.
    pub async fn swap(&self, node: &str, swap: &Swap) -> Result<bool, ClusterError> {
        let change = |node: &NodeView| node.notes.patch(std::slice::from_ref(swap));
        let before = self.edit(node, change).await?;
        Ok(before.is_some_and(|node| node.notes.allows(swap)))
    }

    pub async fn tally(&self) -> Result<Option<StoredTally>, ClusterError> {
        Ok(self.one(TALLY_NAME).await?.map(|it| it.object))
    }

    pub async fn follow_tally(&self, seen: impl FnMut(Change<StoredTally>)) -> ! {
        let (task, fields) = ("follow the brake's ConfigMap", named(TALLY_NAME));
        self.follow_all(task, Selector::of_fields(&fields), identity, seen)
            .await
    }

    /// Makes an empty ConfigMap, unless there is one. A role can limit `create` to one name only
    /// if the request is an apply.
    pub async fn create_tally(&self) -> Result<(), ClusterError> {
        let empty =
            json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": { "name": TALLY_NAME } });
        let request = Request::new(StoredTally::PATH).patch(
            TALLY_NAME,
            &PatchParams::apply("gpu-node-agent"),
            &Patch::Apply(empty),
        )?;
        self.server.send(request).await.map(|IgnoredAny| ())
    }

    /// It is answered 409 if the tally has changed since `version`.
    pub async fn store_tally(
        &self,
        version: Option<&str>,
        tally: &Tally,
    ) -> Result<(), ClusterError> {
        let mut patch = json!({ "data": { TALLY_KEY: tally.text() } });
        if let Some(version) = version {
            patch["metadata"] = json!({ "resourceVersion": version });
        }
        self.patch::<StoredTally>(TALLY_NAME, patch).await
    }
}
