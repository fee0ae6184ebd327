//! The requests behind [`Cluster`], and a Node's registration.

use std::collections::BTreeMap;
use std::convert::identity;

use kube::api::Patch;
use kube::core::Request;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::sync::{Notify, watch};

use super::edit::edit;
use super::events::Event;
use super::follow::{self, Change, Selector};
use super::object::{Object, Versioned};
use super::{
    Balancers, Cause, Cluster, ClusterError, Condition, Cordon, CordonChange, Edit, NodeView,
    OwnNode, Pod, PodList, PodUpdate, Swap, cordon, node_view,
};
use crate::kubelet::flags::Taint;
use crate::retry::{Pace, Retrier};

/// What kubelet would register. It applies none of this to a Node that already
/// exists, so the taints must be complete, the cloud provider's included.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Registration {
    pub name: String,
    pub provider_id: String,
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
}

fn nodes() -> Request {
    Request::new(NodeView::PATH)
}

impl OwnNode {
    /// Creates the Node cordoned, for kubelet to adopt, or cordons the one that
    /// is there. Either way it is not schedulable for a moment.
    pub async fn register_cordoned(
        &self,
        registration: &Registration,
        cause: Cause,
        conditions: &[Condition],
    ) -> Result<(), ClusterError> {
        let taint = |it: &Taint| json!({ "key": it.key, "value": it.value, "effect": it.effect });
        let node = json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {
                "name": registration.name,
                "labels": registration.labels,
                "annotations": { cordon::CAUSES: cause.name() },
            },
            "spec": {
                "unschedulable": true,
                "providerID": registration.provider_id,
                "taints": Vec::from_iter(registration.taints.iter().map(taint)),
            },
            "status": { "conditions": Vec::from_iter(conditions.iter().map(|it| it.following(&[]))) },
        });
        let created = self.call(|_| nodes().create(&Default::default(), node.to_string().into()));
        match created.await {
            Ok(IgnoredAny) => Ok(()),
            Err(error) if error.code() == Some(409) => {
                self.change_cordon(&CordonChange::placing(cause, Balancers::Keep))
                    .await?;
                self.set_conditions(conditions).await
            }
            Err(error) => Err(error),
        }
    }

    pub async fn view(&self) -> Result<NodeView, ClusterError> {
        Ok(self.get().await?.object)
    }

    pub async fn pods(&self) -> Result<Vec<Pod>, ClusterError> {
        let to = self.connection().await?;
        let here = format!("spec.nodeName={}", to.name);
        let pods = follow::list(&to.server, Selector::of_fields(&here), identity).await;
        Ok(pods
            .map_err(|error| error.on_route(to.server.route.as_ref()))?
            .object)
    }

    async fn get(&self) -> Result<Versioned<NodeView>, ClusterError> {
        self.call(|name| nodes().get(name, &Default::default()))
            .await
    }

    /// Applies the merge patch that `change` makes of the current Node, unless
    /// the Node has moved on meanwhile. Returns the Node as it was.
    async fn edit(
        &self,
        change: impl Fn(&NodeView) -> Option<Value>,
    ) -> Result<NodeView, ClusterError> {
        let write = async |patch| {
            let patched = self.call(|name| {
                nodes().patch(name, &Default::default(), &Patch::Merge::<Value>(patch))
            });
            patched.await.map(|IgnoredAny| ())
        };
        edit(async || self.get().await, change, write).await
    }

    /// Follows the objects whose `field` is this node's name, for ever.
    async fn follow<T: Object>(
        &self,
        task: &'static str,
        field: &str,
        relist: &Notify,
        mut seen: impl FnMut(Change<T>),
    ) {
        let mut retrier = Retrier::new(task, Pace::Steady);
        loop {
            let error = match self.connection().await {
                Ok(to) => {
                    let selector = format!("{field}={}", to.name);
                    let followed = follow::until_failure(
                        &to.server,
                        Selector::of_fields(&selector),
                        relist,
                        identity,
                        &mut retrier,
                        &mut seen,
                    );
                    tokio::select! {
                        error = followed => error,
                        () = self.superseded(&to) => continue,
                    }
                }
                Err(error) => error,
            };
            self.note_failure(&error).await;
            retrier.failed(error).await;
        }
    }
}

impl Cluster for OwnNode {
    async fn name(&self) -> Result<String, ClusterError> {
        Ok(self.connection().await?.name)
    }

    async fn follow_node(&self, node: &watch::Sender<Option<NodeView>>) {
        self.follow(
            "follow the Node",
            "metadata.name",
            &Notify::new(),
            |change| {
                let new = match change {
                    Change::Listing | Change::Listed(_, None) => return,
                    Change::Listed(_, Some(mut nodes)) => nodes.pop(),
                    Change::Applied(node) => Some(node),
                    Change::Deleted(_) => None,
                };
                node.send_if_modified(|old| std::mem::replace(old, new) != *old);
            },
        )
        .await
    }

    async fn follow_pods(&self, pods: &watch::Sender<PodList>, relist: &Notify) {
        self.follow(
            "follow the node's pods",
            "spec.nodeName",
            relist,
            |change: Change<Pod>| {
                pods.send_if_modified(|pods| match change {
                    Change::Listing => false,
                    Change::Listed(asked, list) => {
                        if let Some(list) = list {
                            pods.by_uid.clear();
                            pods.by_uid
                                .extend(list.into_iter().map(|pod| (pod.uid.clone(), pod)));
                        }
                        pods.listed = Some(asked);
                        true
                    }
                    Change::Applied(pod) => {
                        pods.by_uid.insert(pod.uid.clone(), pod.clone()) != Some(pod)
                    }
                    Change::Deleted(pod) => pods.by_uid.remove(&pod.uid).is_some(),
                });
            },
        )
        .await
    }

    async fn change_cordon(&self, change: &CordonChange) -> Result<Cordon, ClusterError> {
        let edited = self.edit(|node| {
            let new = node.cordon.after(change);
            (new != node.cordon).then(|| new.patch())
        });
        Ok(edited.await?.cordon)
    }

    async fn set_conditions(&self, conditions: &[Condition]) -> Result<(), ClusterError> {
        let shown = self.view().await?.conditions;
        let changed = conditions.iter().filter(|it| !it.is_among(&shown));
        let changed = Vec::from_iter(changed.map(|it| it.following(&shown)));
        if changed.is_empty() {
            return Ok(());
        }
        let patch = Patch::Strategic(json!({ "status": { "conditions": changed } }));
        let patched = self
            .call(|name| nodes().patch_subresource("status", name, &Default::default(), &patch));
        patched.await.map(|IgnoredAny| ())
    }

    async fn set_labels(&self, labels: &BTreeMap<String, String>) -> Result<(), ClusterError> {
        let edited = self.edit(|node| {
            let differs = labels
                .iter()
                .any(|(key, value)| node.labels.get(key) != Some(value));
            differs.then(|| json!({ "metadata": { "labels": labels } }))
        });
        edited.await.map(drop)
    }

    async fn restore_settings(&self, text: &str) -> Result<(), ClusterError> {
        let patch = || json!({ "metadata": { "annotations": { node_view::SETTINGS: text } } });
        self.edit(|node| node.settings.is_none().then(patch))
            .await
            .map(drop)
    }

    async fn swap_notes(&self, swaps: &[Swap]) -> Result<(), ClusterError> {
        self.edit(|node| node.notes.patch(swaps)).await.map(drop)
    }

    async fn raise(&self, event: &Event) -> Result<(), ClusterError> {
        let raised = self.call(|name| event.creating(Some(name)));
        raised.await.map(|IgnoredAny| ())
    }

    async fn update(&self, pod: &Pod, update: &PodUpdate) -> Result<(), ClusterError> {
        let updated = self.call(|_| pod.id().updating(update, None));
        updated.await.map(|IgnoredAny| ())
    }

    async fn take_back(&self, pod: &Pod) -> Result<(), ClusterError> {
        // Someone may have evicted it a moment ago, and the condition is then theirs.
        let Versioned::<Pod> { version, object } = self.call(|_| pod.id().reading()).await?;
        if !object.has_traces() {
            return Ok(());
        }
        let update = PodUpdate {
            told: Edit::Remove,
            mark: match object.has_mark_to_lose() {
                true => Edit::Remove,
                false => Edit::Keep,
            },
            ..PodUpdate::default()
        };
        let updated = self.call(|_| pod.id().updating(&update, Some(&version)));
        let IgnoredAny = updated.await?;
        if let Err(error) = self.raise(&super::withdrawal(&pod.id(), &version)).await {
            tracing::debug!(%error, "cannot raise an Event for {}", pod.title());
        }
        Ok(())
    }

    async fn evict(&self, pod: &Pod, grace_seconds: u32) -> Result<(), ClusterError> {
        let evicted = self.call(|_| pod.id().evicting(Some(grace_seconds)));
        evicted.await.map(|IgnoredAny| ())
    }

    async fn delete(&self, pod: &Pod, grace_seconds: u32) -> Result<(), ClusterError> {
        let deleted = self.call(|_| pod.id().deleting(grace_seconds));
        deleted.await.map(|IgnoredAny| ())
    }
}
