//! The Node object, and the Events about it.

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Event;
use kube::Api;
use kube::api::{ListParams, Patch};
use serde_json::{Value, json};

use super::Beside;
use crate::wait_for;

impl Beside {
    pub async fn object(&self) -> Result<Value> {
        Ok(json!(self.bench.nodes().get(&self.name).await?))
    }

    pub async fn wait_object(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Result<()> {
        wait_for(&format!("the Node to have {what}"), async || {
            let mut node = self.object().await?;
            node["metadata"]["managedFields"].take();
            ensure!(holds(&node), "{node}");
            Ok(())
        })
        .await
    }

    pub async fn patch(&self, patch: Value) -> Result<()> {
        let nodes = self.bench.nodes();
        nodes
            .patch(&self.name, &Default::default(), &Patch::Merge(patch))
            .await?;
        Ok(())
    }

    /// Writes what kubelet would. Conditions merge by their type.
    pub async fn patch_status(&self, status: Value) -> Result<()> {
        let (nodes, patch) = (
            self.bench.nodes(),
            Patch::Strategic(json!({"status": status})),
        );
        nodes
            .patch_status(&self.name, &Default::default(), &patch)
            .await?;
        Ok(())
    }

    /// Sets an annotation of the Node, or removes it.
    pub async fn annotate(&self, key: &str, value: Option<&str>) -> Result<()> {
        self.patch(json!({"metadata": {"annotations": {key: value}}}))
            .await
    }

    /// Deletes the Node, and creates it again with only what kubelet knows.
    pub async fn register_again(&self) -> Result<()> {
        let (nodes, old) = (self.bench.nodes(), self.object().await?);
        let new = serde_json::from_value(json!({
            "metadata": {"name": self.name},
            "spec": {"providerID": old["spec"]["providerID"]},
            "status": {"capacity": old["status"]["capacity"], "allocatable": old["status"]["allocatable"]},
        }))?;
        nodes.delete(&self.name, &Default::default()).await?;
        nodes.create(&Default::default(), &new).await?;
        Ok(())
    }

    /// The condition of this type, or null.
    pub async fn condition(&self, kind: &str) -> Result<Value> {
        let node = self.object().await?;
        let mut conditions = node["status"]["conditions"]
            .as_array()
            .into_iter()
            .flatten();
        Ok(conditions
            .find(|it| it["type"] == kind)
            .cloned()
            .unwrap_or_default())
    }

    /// Waits for the condition of this type to have this status and this reason.
    pub async fn wait_verdict(&self, kind: &str, status: &str, reason: &str) -> Result<()> {
        wait_for(&format!("{kind}={status} for {reason}"), async || {
            let found = self.condition(kind).await?;
            ensure!(
                found["status"] == status && found["reason"] == reason,
                "{found}"
            );
            Ok(())
        })
        .await
    }

    /// The Events about the Node that have this reason.
    pub async fn events(&self, reason: &str) -> Result<Vec<Value>> {
        let fields = format!("involvedObject.name={},reason={reason}", self.name);
        let events = Api::<Event>::all(self.bench.client());
        let events = events.list(&ListParams::default().fields(&fields)).await?;
        Ok(events.iter().map(|event| json!(event)).collect())
    }

    /// Waits for an Event with this reason and these words, and returns it.
    pub async fn wait_event(&self, reason: &str, words: &str) -> Result<Value> {
        wait_for(&format!("the Event {reason}: {words}"), async || {
            let events = self.events(reason).await?;
            let found = events
                .iter()
                .find(|it| it["message"].to_string().contains(words));
            found.cloned().with_context(|| format!("{events:?}"))
        })
        .await
    }

    pub async fn is_cordoned(&self) -> Result<bool> {
        let node = self.bench.nodes().get(&self.name).await?;
        Ok(node.spec.and_then(|spec| spec.unschedulable) == Some(true))
    }

    pub async fn wait_cordoned(&self, wanted: bool) -> Result<()> {
        wait_for(&format!("the cordon to be {wanted}"), async || {
            ensure!(self.is_cordoned().await? == wanted);
            Ok(())
        })
        .await
    }

    /// Waits for the `InterruptionPending` condition to have this reason and these words.
    pub async fn wait_condition(&self, reason: &str, words: &str) -> Result<()> {
        wait_for(&format!("the condition {reason}: {words}"), async || {
            let ours = self.condition("InterruptionPending").await?;
            let says = ours["message"]
                .as_str()
                .is_some_and(|text| text.contains(words));
            ensure!(ours["reason"] == reason && says, "{ours}");
            Ok(())
        })
        .await
    }
}
