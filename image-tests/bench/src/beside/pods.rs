//! The node's pods, and kubelet's part in their lives.

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::ReplicaSet;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, ListParams, Patch};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};

use super::Beside;
use crate::{shell_pod, wait_for};

/// Lays `patch` over `target`. Objects merge, and any other value replaces.
fn merge(target: &mut Value, patch: Value) {
    match patch {
        Value::Object(fields) => {
            for (key, value) in fields {
                merge(&mut target[key], value);
            }
        }
        value => *target = value,
    }
}

impl Beside {
    /// A running pod on this node. It has no owner, and tolerates every taint.
    pub async fn pod(&self, name: &str, annotations: Value) -> Result<()> {
        let spec =
            json!({"terminationGracePeriodSeconds": 600, "tolerations": [{"operator": "Exists"}]});
        let more = json!({"metadata": {"annotations": annotations}, "spec": spec});
        self.ordinary_pod(name, more).await
    }

    /// A running pod on this node with Kubernetes' defaults, and `more` merged into it.
    pub async fn ordinary_pod(&self, name: &str, more: Value) -> Result<()> {
        let mut pod = shell_pod(name, "");
        pod["spec"]["nodeName"] = json!(self.name);
        merge(&mut pod, more);
        self.bench.create_pod(pod).await?;
        self.set_phase(name, "Running").await
    }

    pub async fn set_phase(&self, name: &str, phase: &str) -> Result<()> {
        let ready = if phase == "Running" { "True" } else { "False" };
        let status =
            json!({"status": {"phase": phase, "conditions": [{"type": "Ready", "status": ready}]}});
        let pods = self.bench.pods();
        pods.patch_status(name, &Default::default(), &Patch::Merge(status))
            .await?;
        Ok(())
    }

    /// A ReplicaSet of one pod, with `spec` merged into its template. Returns that pod's name
    /// once it runs here.
    pub async fn replica_set(&self, name: &str, spec: Value) -> Result<String> {
        let mut template =
            json!({"metadata": {"labels": {"app": name}}, "spec": shell_pod(name, "")["spec"]});
        merge(&mut template["spec"], spec);
        let set = serde_json::from_value(json!({
            "metadata": {"name": name},
            "spec": {"selector": {"matchLabels": {"app": name}}, "template": template},
        }))?;
        let sets = Api::<ReplicaSet>::default_namespaced(self.bench.client());
        sets.create(&Default::default(), &set).await?;
        let pod = self.wait_replica(name).await?;
        self.set_phase(&pod, "Running").await?;
        Ok(pod)
    }

    /// A ReplicaSet that tolerates every taint, and whose pod the scheduler can put only here.
    pub async fn tolerating_replica_set(&self, name: &str) -> Result<String> {
        let room = json!({"cpu": "4", "memory": "16Gi", "pods": "110"});
        self.patch_status(json!({"capacity": room, "allocatable": room}))
            .await?;
        let here = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [self.name]}]});
        let affinity = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [here]}});
        let spec = json!({"tolerations": [{"operator": "Exists"}], "affinity": {"nodeAffinity": affinity}});
        self.replica_set(name, spec).await
    }

    /// Waits until the ReplicaSet has a pod here that is not being deleted, and returns its name.
    pub async fn wait_replica(&self, set: &str) -> Result<String> {
        wait_for(&format!("a pod of {set}"), async || {
            let pods = self
                .bench
                .pods()
                .list(&self.here().labels(&format!("app={set}")))
                .await?;
            let mut live = pods
                .iter()
                .filter(|pod| pod.metadata.deletion_timestamp.is_none());
            live.next().map(Pod::name_any).context("there is none")
        })
        .await
    }

    fn here(&self) -> ListParams {
        ListParams::default().fields(&format!("spec.nodeName={}", self.name))
    }

    pub async fn pod_object(&self, name: &str) -> Result<Value> {
        Ok(json!(self.bench.pods().get(name).await?))
    }

    pub async fn is_stopping(&self, name: &str) -> Result<bool> {
        Ok(self.pod_object(name).await?["metadata"]["deletionTimestamp"].is_string())
    }

    /// Waits until the pod is being deleted, and returns it.
    pub async fn wait_stopping(&self, name: &str) -> Result<Value> {
        self.wait_pod(name, "to be deleted", |pod| {
            pod["metadata"]["deletionTimestamp"].is_string()
        })
        .await
    }

    pub async fn wait_pod(
        &self,
        name: &str,
        what: &str,
        holds: impl Fn(&Value) -> bool,
    ) -> Result<Value> {
        wait_for(&format!("the pod {name} {what}"), async || {
            let pod = self.pod_object(name).await?;
            ensure!(holds(&pod), "{}", pod["metadata"]["annotations"]);
            Ok(pod)
        })
        .await
    }

    /// What kubelet does once a deleted pod's containers have ended.
    pub async fn finish(&self, name: &str) -> Result<()> {
        self.wait_stopping(name).await?;
        Ok(self
            .bench
            .pods()
            .delete(name, &DeleteParams::default().grace_period(0))
            .await
            .map(drop)?)
    }

    /// Ends every pod here that is in its grace period, as [`Self::finish`] does for one.
    /// Returns their names, and the times by which they were to be gone.
    pub async fn finish_all(&self) -> Result<Vec<(String, Timestamp)>> {
        let mut finished = Vec::new();
        for pod in self.bench.pods().list(&self.here()).await? {
            let name = pod.name_any();
            let in_grace = pod.metadata.deletion_grace_period_seconds > Some(0);
            let Some(gone_by) = pod
                .metadata
                .deletion_timestamp
                .as_ref()
                .filter(|_| in_grace)
            else {
                continue;
            };
            // Its finalizer will keep it listed, so its phase has to say that it has ended.
            if !pod.finalizers().is_empty() {
                self.set_phase(&name, "Failed").await?;
            }
            let at_once = DeleteParams::default().grace_period(0);
            self.bench.pods().delete(&name, &at_once).await?;
            finished.push((name, gone_by.0));
        }
        Ok(finished)
    }
}
