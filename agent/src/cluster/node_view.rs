//! What the cluster says about this node.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::object::{Object, Versioned, or_default};
use super::{Condition, ConditionStatus, Cordon, Note, Notes};

/// Where the relay leaves a node's notices.
pub(super) const NOTICES: &str = "gpu-node-agent/notices";
/// Where an operator turns the agent down.
pub(super) const SETTINGS: &str = "gpu-node-agent/settings";
pub const VERSION_LABEL: &str = "gpu-node-agent/version";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeView {
    /// Another one means that the Node was deleted and registered again.
    pub uid: String,
    pub created: Timestamp,
    pub cordon: Cordon,
    pub labels: BTreeMap<String, String>,
    pub conditions: Vec<Condition>,
    /// The boot in which kubelet reported Ready; `None` while it is not.
    pub ready_in_boot: Option<String>,
    /// How many attached volumes kubelet has yet to let go of.
    pub volumes_in_use: usize,
    /// The relay's annotation, and the operator's.
    pub notices: Option<String>,
    pub settings: Option<String>,
    pub notes: Notes,
}

impl NodeView {
    /// `None` for a node without the agent, and for an agent from before the label.
    pub fn agent_version(&self) -> Option<&str> {
        self.labels.get(VERSION_LABEL).map(String::as_str)
    }

    /// Why kubelet is not Ready, in its own words; `None` if it is.
    pub fn unreadiness(&self) -> Option<String> {
        let ready = self.conditions.iter().find(|it| it.name == "Ready");
        let why = ready.map_or("it has reported nothing", |ready| &ready.message);
        self.ready_in_boot.is_none().then(|| why.into())
    }
}

#[derive(Deserialize)]
pub(super) struct Fields {
    pub metadata: Metadata,
    #[serde(default, deserialize_with = "or_default")]
    pub spec: Spec,
    #[serde(default, deserialize_with = "or_default")]
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Metadata {
    uid: String,
    #[serde(deserialize_with = "or_default")]
    creation_timestamp: Timestamp,
    pub name: String,
    pub resource_version: String,
    #[serde(deserialize_with = "or_default")]
    labels: BTreeMap<String, String>,
    #[serde(deserialize_with = "or_default")]
    annotations: Annotations,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Annotations {
    #[serde(rename = "gpu-node-agent/cordoned-for")]
    causes: String,
    #[serde(rename = "gpu-node-agent/notices")]
    notices: Option<String>,
    #[serde(rename = "gpu-node-agent/settings")]
    settings: Option<String>,
    #[serde(flatten)]
    others: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Spec {
    unschedulable: bool,
    #[serde(rename = "providerID")]
    pub provider_id: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    conditions: Vec<Condition>,
    node_info: Info,
    volumes_in_use: Vec<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Info {
    #[serde(rename = "bootID")]
    boot_id: String,
}

impl Object for NodeView {
    const PATH: &str = "/api/v1/nodes";
    type Fields = Fields;

    fn of(
        Fields {
            mut metadata,
            spec,
            status,
        }: Fields,
    ) -> Versioned<Self> {
        let is_ready = |it: &Condition| it.name == "Ready" && it.status == ConditionStatus::True;
        let ready = status.conditions.iter().any(is_ready);
        let others = &mut metadata.annotations.others;
        let notes = Note::ALL.map(|note| Some((note, others.remove(note.key())?)));
        let object = Self {
            notes: Notes(notes.into_iter().flatten().collect()),
            uid: metadata.uid,
            created: metadata.creation_timestamp,
            cordon: Cordon::of(
                spec.unschedulable,
                &metadata.annotations.causes,
                &metadata.labels,
            ),
            labels: metadata.labels,
            conditions: status.conditions,
            ready_in_boot: ready.then_some(status.node_info.boot_id),
            volumes_in_use: status.volumes_in_use.len(),
            notices: metadata.annotations.notices,
            settings: metadata.annotations.settings,
        };
        Versioned {
            version: metadata.resource_version,
            object,
        }
    }
}
