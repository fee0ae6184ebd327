//! Pods that run a shell script, and waits on the cluster's objects.

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{Event, Pod};
use kube::Api;
use kube::api::{ListParams, PostParams};
use serde_json::{Value, json};

use crate::cluster::Bench;
use crate::wait::wait_for;

/// An image that every node has.
pub const BUSYBOX: &str = "localhost/busybox:bench";

/// A pod, as JSON that a test can adjust, whose main process is `sh -c SCRIPT`.
///
/// Its output goes to the node's disk, where [`crate::Node::pod_output`] finds it
/// after the pod is gone or the API server is out of reach. That folder is `/out` in the pod.
pub fn shell_pod(name: &str, script: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": {"app": name}},
        "spec": {
            "containers": [{
                "name": "main",
                "image": BUSYBOX,
                "imagePullPolicy": "Never",
                "command": ["sh", "-c", format!("exec >>/out/{name}.log 2>&1\n{script}")],
                "volumeMounts": [{"name": "out", "mountPath": "/out"}],
            }],
            "volumes": [{"name": "out", "hostPath": {"path": "/run/bench/output"}}],
        },
    })
}

impl Bench {
    /// Creates a pod in the default namespace.
    pub async fn create_pod(&self, pod: Value) -> Result<Pod> {
        let pod = serde_json::from_value(pod).context("not a pod")?;
        Ok(self.pods().create(&PostParams::default(), &pod).await?)
    }

    /// The pod's phase, such as `Pending`.
    pub async fn pod_phase(&self, name: &str) -> Result<String> {
        let status = self.pods().get(name).await?.status;
        Ok(status.and_then(|status| status.phase).unwrap_or_default())
    }

    pub async fn wait_pod_running(&self, name: &str) -> Result<Pod> {
        wait_for(&format!("the pod {name} to run"), async || {
            let pod = self.pods().get(name).await?;
            let status = json!(pod.status);
            ensure!(status["phase"] == "Running", "its status is {status}");
            Ok(pod)
        })
        .await
    }

    /// Waits for an Event with this reason where `kubectl describe pod` looks, and returns its message.
    pub async fn wait_pod_event(&self, name: &str, reason: &str) -> Result<String> {
        let events = Api::<Event>::default_namespaced(self.client());
        let fields = format!("involvedObject.kind=Pod,involvedObject.name={name},reason={reason}");
        wait_for(
            &format!("the pod {name} to have the Event {reason}"),
            async || {
                let mut found = events
                    .list(&ListParams::default().fields(&fields))
                    .await?
                    .items;
                found
                    .pop()
                    .and_then(|event| event.message)
                    .context("it has none")
            },
        )
        .await
    }

    pub async fn wait_pod_gone(&self, name: &str) -> Result<()> {
        wait_for(&format!("the pod {name} to go"), async || {
            let pod = self.pods().get_opt(name).await?;
            let deleted = pod.as_ref().map(|pod| &pod.metadata.deletion_timestamp);
            ensure!(deleted.is_none(), "its deletion time is {deleted:?}");
            Ok(())
        })
        .await
    }
}
