//! Every Node in the cluster, as the relay sees them with its own identity.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use k8s_openapi::api::core::v1::Node;
use kube::api::{ListParams, Patch};
use kube::runtime::watcher::{Config, Event};
use kube::{Api, ResourceExt};
use serde_json::json;

use super::ClusterError;
use super::connection::{bounded, client};
use super::follow::{Pace, until_failure};
use super::kubeconfig::Access;
use super::kubelet;
use super::node::EDIT_TRIES;

/// Where the relay leaves a node's notices.
pub(super) const NOTICES: &str = "gpu-node-agent/notices";

pub struct Fleet {
    nodes: Api<Node>,
    /// Node names by instance ID; `None` while the list is not known to be current.
    names: Mutex<Option<HashMap<String, String>>>,
}

/// The end of `aws:///us-west-2a/i-0123456789abcdef0`.
fn instance_id(node: &Node) -> Option<&str> {
    let provider_id = node.spec.as_ref()?.provider_id.as_deref()?;
    provider_id.strip_prefix("aws://")?.rsplit('/').next()
}

impl Fleet {
    /// Uses `KUBECONFIG`, or else the pod's service account.
    pub async fn connect() -> anyhow::Result<Self> {
        let (access, proxies) = (Access::of_caller()?, kubelet::callers_proxies());
        let route = access.route(&proxies);
        Ok(Self {
            nodes: Api::all(client(access.config, route.as_ref()).await?),
            names: Mutex::default(),
        })
    }

    fn names(&self) -> MutexGuard<'_, Option<HashMap<String, String>>> {
        self.names.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_current(&self) -> bool {
        self.names().is_some()
    }

    /// Keeps the index of instances up to date.
    pub async fn follow(&self) -> ! {
        let mut pace = Pace::new("follow the Nodes");
        let entry = |node: &Node| Some((instance_id(node)?.to_owned(), node.name_any()));
        loop {
            let mut listed = HashMap::new();
            let error = until_failure(self.nodes.clone(), Config::default(), |event| {
                pace.note(&event);
                match (event, &mut *self.names()) {
                    (Event::Init, _) => listed.clear(),
                    (Event::InitApply(node), _) => listed.extend(entry(&node)),
                    (Event::InitDone, names) => *names = Some(std::mem::take(&mut listed)),
                    (Event::Apply(node), Some(names)) => names.extend(entry(&node)),
                    (Event::Delete(node), Some(names)) => {
                        drop(instance_id(&node).and_then(|id| names.remove(id)))
                    }
                    (_, None) => {}
                }
            })
            .await;
            *self.names() = None;
            pace.failed(&error).await;
        }
    }

    /// Rewrites the notices of an instance's Node, and returns its name; `None` if it has no Node.
    pub async fn annotate(
        &self,
        instance: &str,
        rewrite: impl Fn(Option<&str>) -> String,
    ) -> Result<Option<String>, ClusterError> {
        let name = self
            .names()
            .as_ref()
            .map(|names| names.get(instance).cloned());
        let Some(name) =
            name.ok_or_else(|| ClusterError::Unreachable("the Nodes are not listed yet".into()))?
        else {
            return Ok(None);
        };
        let mut tries = 0;
        loop {
            // A list of one spares the role the `get` verb.
            let found = bounded(
                self.nodes
                    .list(&ListParams::default().fields(&format!("metadata.name={name}"))),
            )
            .await?;
            // Names come from addresses, which another instance may have been given since.
            let Some(node) = found
                .into_iter()
                .find(|node| instance_id(node) == Some(instance))
            else {
                return Ok(None);
            };
            let old = node.annotations().get(NOTICES).map(String::as_str);
            let new = rewrite(old);
            if old == Some(&new) {
                return Ok(Some(name));
            }
            let patch = json!({ "metadata": { "resourceVersion": node.resource_version(), "annotations": { NOTICES: new } } });
            tries += 1;
            match bounded(self.nodes.patch_metadata(
                &name,
                &Default::default(),
                &Patch::Merge(patch),
            ))
            .await
            {
                Err(error) if error.code() == Some(409) && tries < EDIT_TRIES => {}
                result => return result.map(|_| Some(name)),
            }
        }
    }
}
