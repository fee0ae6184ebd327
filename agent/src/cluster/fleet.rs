//! The whole cluster, as the controller sees it with its own identity.

use std::cell::RefCell;
use std::collections::HashMap;

use kube::api::Patch;
use kube::core::Request;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::sync::Notify;

use super::events::Event;
use super::follow::{Change, Selector, until_failure};
use super::kubeconfig::Access;
use super::node::EDIT_TRIES;
use super::node_view::{Fields, NOTICES};
use super::object::{Object, Versioned};
use super::server::{Server, call_timeout, client};
use super::{ClusterError, LabelledPod, NodeView, PodId, PodUpdate};
use crate::kubelet;
use crate::retry::{Pace, Retrier};

const PODS_A_PAGE: u32 = 500;

pub struct Fleet {
    server: Server,
    /// Node names by instance ID; `None` while the list is not known to be current.
    names: RefCell<Option<HashMap<String, String>>>,
}

#[derive(Clone)]
struct Member {
    name: String,
    instance: Option<String>,
    notices: Option<String>,
}

impl Object for Member {
    const PATH: &str = NodeView::PATH;
    type Fields = Fields;

    fn of(Fields { metadata, spec, .. }: Fields) -> Versioned<Self> {
        // The end of `aws:///us-west-2a/i-0123456789abcdef0`.
        let path = spec.provider_id.strip_prefix("aws://");
        let object = Self {
            name: metadata.name,
            instance: path
                .and_then(|path| path.rsplit('/').next())
                .map(Into::into),
            notices: metadata.annotations.notices,
        };
        Versioned {
            version: metadata.resource_version,
            object,
        }
    }
}

#[derive(serde::Deserialize)]
struct Members {
    items: Vec<Versioned<Member>>,
}

impl Fleet {
    /// Uses `KUBECONFIG`, or else the pod's service account.
    pub async fn connect() -> anyhow::Result<Self> {
        let (access, proxies) = (Access::of_caller()?, kubelet::callers_proxies());
        let route = access.route(&proxies);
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

    /// Keeps the index of instances up to date.
    pub async fn follow(&self) -> ! {
        self.names.take();
        let mut retrier = Retrier::new("follow the Nodes", Pace::Steady);
        let entry = |node: Member| Some((node.instance?, node.name));
        loop {
            let error = until_failure(
                &self.server,
                Selector::default(),
                &Notify::new(),
                std::convert::identity,
                |change| match (change, &mut *self.names.borrow_mut()) {
                    (Change::Listed(_, Some(nodes)), names) => {
                        retrier.succeeded();
                        *names = Some(nodes.into_iter().filter_map(entry).collect());
                    }
                    (Change::Applied(node), Some(names)) => names.extend(entry(node)),
                    (Change::Deleted(node), Some(names)) => {
                        drop(node.instance.and_then(|id| names.remove(&id)))
                    }
                    _ => {}
                },
            )
            .await;
            self.names.take();
            retrier.failed(error).await;
        }
    }

    /// Reports each change of the pods that a label selector names, as `keep` makes them.
    pub async fn follow_pods<K>(
        &self,
        labels: &str,
        keep: impl Fn(LabelledPod) -> K,
        mut seen: impl FnMut(Change<K>),
    ) -> ! {
        let mut retrier = Retrier::new("follow the pods", Pace::Steady);
        let selector = Selector {
            fields: "",
            labels,
            page: Some(PODS_A_PAGE),
        };
        loop {
            let error = until_failure(&self.server, selector, &Notify::new(), &keep, |change| {
                if matches!(change, Change::Listed(..)) {
                    retrier.succeeded();
                }
                seen(change);
            })
            .await;
            retrier.failed(error).await;
        }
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

    /// Rewrites the notices of an instance's Node, and returns its name; `None` if it has no Node.
    pub async fn annotate(
        &self,
        instance: &str,
        rewrite: impl Fn(Option<&str>) -> String,
    ) -> Result<Option<String>, ClusterError> {
        let name = self
            .names
            .borrow()
            .as_ref()
            .map(|names| names.get(instance).cloned());
        let unlisted = || ClusterError::Unreachable("the Nodes are not listed yet".into());
        let Some(name) = name.ok_or_else(unlisted)? else {
            return Ok(None);
        };
        let nodes = Request::new(Member::PATH);
        // A list of one spares the role the `get` verb.
        let by_name = kube::api::ListParams::default().fields(&format!("metadata.name={name}"));
        let mut tries = 0;
        loop {
            let Members { mut items } = self.server.send(nodes.list(&by_name)?).await?;
            // Names come from addresses, which another instance may have been given since.
            let Some(node) = items
                .pop()
                .filter(|it| it.object.instance.as_deref() == Some(instance))
            else {
                return Ok(None);
            };
            let old = node.object.notices.as_deref();
            let new = rewrite(old);
            if old == Some(&new) {
                return Ok(Some(name));
            }
            let patch = json!({ "metadata": { "resourceVersion": node.version, "annotations": { NOTICES: new } } });
            let request = nodes.patch(&name, &Default::default(), &Patch::Merge(patch))?;
            tries += 1;
            match self.server.send(request).await {
                Err(error) if error.code() == Some(409) && tries < EDIT_TRIES => {}
                result => return result.map(|IgnoredAny| Some(name)),
            }
        }
    }
}
