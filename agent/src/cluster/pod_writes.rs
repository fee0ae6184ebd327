//! The requests that change a pod, which a node and the controller both send.

use std::fmt;

use jiff::Timestamp;
use kube::api::{DeleteParams, EvictParams, Patch, Preconditions};
use kube::core::Request;
use kube::core::request::Error;
use serde_json::{Value, json};

use super::GangOrder;
use super::server::HttpRequest;

const REASON: &str = "gpu-node-agent/reason";
const DEADLINE: &str = "gpu-node-agent/deadline";
const REFRESHED: &str = "gpu-node-agent/refreshed";
const ORDER: &str = "gpu-node-agent/gang-order";
pub(super) const DISRUPTION: &str = "DisruptionTarget";
/// The condition's reasons that are ours.
pub(super) const TOLD: &str = "NoticeByGpuNodeAgent";
pub(super) const FORCED: &str = "DeletionByGpuNodeAgent";

/// One pod, and no later one of the same name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodId {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

impl fmt::Display for PodId {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}/{}", self.namespace, self.name)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Edit<T> {
    #[default]
    Keep,
    Set(T),
    Remove,
}

/// The condition that an eviction would set, so that a Job does not count the loss as a failure.
#[derive(Clone, Debug, PartialEq)]
pub struct Mark {
    pub cause: String,
    /// Kubernetes resets it two minutes after this, unless the pod is going by then.
    pub at: Timestamp,
    /// The pod is about to be deleted in spite of its budget.
    pub is_forced: bool,
}

/// What one write changes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodUpdate {
    /// Why and when the pod will be stopped.
    pub told: Edit<(String, Timestamp)>,
    pub mark: Edit<Mark>,
    pub order: Edit<GangOrder>,
    /// A change that means nothing, so that kubelet writes the downward API's files again.
    pub refresh: Option<Timestamp>,
}

impl PodUpdate {
    fn patch(&self, uid: &str) -> Value {
        let mut annotations = serde_json::Map::new();
        let mut set =
            |key: &str, value: Option<String>| annotations.insert(key.into(), value.into());
        match &self.told {
            Edit::Keep => {}
            Edit::Set((reason, time)) => {
                set(REASON, Some(reason.clone()));
                set(DEADLINE, Some(format!("{time:.0}")));
            }
            Edit::Remove => drop([REASON, DEADLINE, REFRESHED].map(|key| set(key, None))),
        }
        match &self.order {
            Edit::Keep => {}
            Edit::Set(order) => drop(set(ORDER, Some(order.text(uid)))),
            Edit::Remove => drop(set(ORDER, None)),
        }
        if let Some(time) = self.refresh {
            set(REFRESHED, Some(format!("{time:.3}")));
        }
        let mut patch = json!({ "metadata": { "uid": uid, "annotations": annotations } });
        let condition = match &self.mark {
            Edit::Keep => return patch,
            Edit::Remove => json!({ "type": DISRUPTION, "$patch": "delete" }),
            Edit::Set(Mark {
                cause,
                at,
                is_forced,
            }) => {
                let (reason, message) = match is_forced {
                    true => (
                        FORCED,
                        format!(
                            "The node is going ({cause}), and the pod could not be evicted in time"
                        ),
                    ),
                    false => (TOLD, format!("The pod will be stopped for {cause}")),
                };
                json!({
                    "type": DISRUPTION,
                    "status": "True",
                    "reason": reason,
                    "message": message,
                    "lastTransitionTime": format!("{at:.0}"),
                })
            }
        };
        patch["status"] = json!({ "conditions": [condition] });
        patch
    }
}

impl PodId {
    fn pods(&self) -> Request {
        Request::new(format!("/api/v1/namespaces/{}/pods", self.namespace))
    }

    fn removal(&self, grace_seconds: Option<u32>) -> DeleteParams {
        DeleteParams {
            grace_period_seconds: grace_seconds,
            preconditions: Some(Preconditions {
                uid: Some(self.uid.clone()),
                resource_version: None,
            }),
            ..DeleteParams::default()
        }
    }

    pub(super) fn reading(&self) -> Result<HttpRequest, Error> {
        self.pods().get(&self.name, &Default::default())
    }

    /// With a `version`, it is refused if the pod has changed since.
    pub(super) fn updating(
        &self,
        update: &PodUpdate,
        version: Option<&str>,
    ) -> Result<HttpRequest, Error> {
        let mut patch = update.patch(&self.uid);
        if let Some(version) = version {
            patch["metadata"]["resourceVersion"] = json!(version);
        }
        // A node may not patch its pods, but their status subresource takes annotations.
        self.pods().patch_subresource(
            "status",
            &self.name,
            &Default::default(),
            &Patch::Strategic(patch),
        )
    }

    /// `None` leaves the pod its own grace period.
    pub(super) fn evicting(&self, grace_seconds: Option<u32>) -> Result<HttpRequest, Error> {
        let eviction = EvictParams {
            delete_options: Some(self.removal(grace_seconds)),
            ..EvictParams::default()
        };
        self.pods().evict(&self.name, &eviction)
    }

    pub(super) fn deleting(&self, grace_seconds: u32) -> Result<HttpRequest, Error> {
        self.pods()
            .delete(&self.name, &self.removal(Some(grace_seconds)))
    }
}
