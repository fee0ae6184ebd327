//! What a drain needs to know of a pod.

use jiff::Timestamp;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::object::{Object, Versioned, or_default, time};

pub(super) const REASON: &str = "gpu-node-agent/reason";
pub(super) const DEADLINE: &str = "gpu-node-agent/deadline";
/// Kubernetes' own default.
const DEFAULT_GRACE: u32 = 30;
/// The priority of `system-cluster-critical`. Users' own classes end at half of it.
const CRITICAL_PRIORITY: i64 = 2_000_000_000;
const CORDON_TAINT: &str = "node.kubernetes.io/unschedulable";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub uid: String,
    pub namespace: String,
    pub name: String,
    /// The kind and name of its controller, which would replace it. A JobSet, for one,
    /// makes its pods' controllers anew, so a UID would not do.
    #[serde(skip_serializing_if = "is_default")]
    pub controller: Option<String>,
    /// Without a controller, the `generateName` that its like would share.
    #[serde(skip_serializing_if = "is_default")]
    pub name_prefix: Option<String>,
    /// DaemonSet and mirror pods belong to the node, and go with it.
    pub stays: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub tolerates_cordon: bool,
    /// It has a system priority, or hands its mounts on to other pods.
    #[serde(skip_serializing_if = "is_default")]
    pub serves_others: bool,
    /// How many persistent volumes it uses.
    #[serde(skip_serializing_if = "is_default")]
    pub volumes: usize,
    pub grace_seconds: u32,
    pub running: bool,
    pub finished: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub has_finalizers: bool,
    /// The time since which every container has exited at least once.
    pub exited_since: Option<Timestamp>,
    /// When the grace of a pod that is being deleted began, and when it runs out.
    #[serde(skip_serializing_if = "is_default")]
    pub deleted_at: Option<Timestamp>,
    pub deleted_by: Option<Timestamp>,
    /// The user's two annotations, as typed.
    pub on_notice: Option<String>,
    pub signal: Option<String>,
    /// Whether it carries our own annotations, and what they say.
    pub told: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub told_of: Option<(String, Timestamp)>,
    pub sidecars: Vec<String>,
}

/// The stored list can have a thousand pods, and is written often.
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Pod {
    /// `namespace/name`
    pub fn title(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    /// The same for a pod and for its replacement.
    pub fn workload(&self) -> String {
        let name = self.controller.as_ref().or(self.name_prefix.as_ref());
        format!("{}/{}", self.namespace, name.unwrap_or(&self.name))
    }
}

#[derive(Deserialize)]
pub(super) struct Fields {
    metadata: Metadata,
    #[serde(default, deserialize_with = "or_default")]
    spec: Spec,
    #[serde(default, deserialize_with = "or_default")]
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    uid: String,
    namespace: String,
    name: String,
    resource_version: String,
    #[serde(deserialize_with = "or_default")]
    generate_name: Option<String>,
    #[serde(deserialize_with = "or_default")]
    annotations: Annotations,
    #[serde(deserialize_with = "or_default")]
    owner_references: Vec<Owner>,
    #[serde(deserialize_with = "or_default")]
    finalizers: Vec<IgnoredAny>,
    #[serde(deserialize_with = "or_default")]
    deletion_timestamp: Option<String>,
    #[serde(deserialize_with = "or_default")]
    deletion_grace_period_seconds: Option<u32>,
}

#[derive(Default, Deserialize)]
struct Annotations {
    #[serde(rename = "gpu-node-agent/on-notice")]
    on_notice: Option<String>,
    #[serde(rename = "gpu-node-agent/signal")]
    signal: Option<String>,
    #[serde(rename = "gpu-node-agent/reason")]
    reason: Option<String>,
    #[serde(rename = "gpu-node-agent/deadline")]
    deadline: Option<String>,
    #[serde(rename = "kubernetes.io/config.mirror")]
    mirror: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Owner {
    kind: String,
    name: String,
    controller: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    termination_grace_period_seconds: Option<i64>,
    priority: i64,
    tolerations: Vec<Toleration>,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
    volumes: Vec<Volume>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Toleration {
    key: String,
    value: String,
    effect: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    name: String,
    restart_policy: String,
    volume_mounts: Vec<Mount>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Mount {
    mount_propagation: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Volume {
    persistent_volume_claim: Option<IgnoredAny>,
    ephemeral: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    phase: String,
    container_statuses: Vec<ContainerStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerStatus {
    state: State,
    last_state: State,
}

#[derive(Default, Deserialize)]
struct State {
    terminated: Option<Exit>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Exit {
    finished_at: Option<String>,
}

impl Toleration {
    fn covers_cordon(&self) -> bool {
        ["", CORDON_TAINT].contains(&&*self.key)
            && ["", "NoSchedule"].contains(&&*self.effect)
            && self.value.is_empty()
    }
}

impl ContainerStatus {
    fn last_exit(&self) -> Option<Timestamp> {
        let mut states = [&self.state, &self.last_state].into_iter();
        states.find_map(|state| state.terminated.as_ref()?.finished_at.as_deref().map(time))
    }
}

impl Object for Pod {
    const PATH: &str = "/api/v1/pods";
    type Fields = Fields;

    fn of(
        Fields {
            metadata,
            spec,
            status,
        }: Fields,
    ) -> Versioned<Self> {
        let short =
            |text: Option<String>| text.map(|text| text.chars().take(64).collect::<String>());
        let (annotations, owners) = (metadata.annotations, &metadata.owner_references);
        let owner = owners.iter().find(|owner| owner.controller != Some(false));
        let controller = owners
            .iter()
            .find(|owner| owner.controller == Some(true))
            .or(owner);
        let containers = spec.containers.iter().chain(&spec.init_containers);
        let mut mounts = containers.flat_map(|container| &container.volume_mounts);
        let sidecars = spec
            .init_containers
            .iter()
            .filter(|it| it.restart_policy == "Always");
        let is_persistent = |it: &&Volume| it.persistent_volume_claim.or(it.ephemeral).is_some();
        let deleted_by = metadata.deletion_timestamp.as_deref().map(time);
        let deletion = deleted_by.zip(metadata.deletion_grace_period_seconds);
        let exits = status
            .container_statuses
            .iter()
            .map(ContainerStatus::last_exit);
        let object = Self {
            uid: metadata.uid,
            has_finalizers: !metadata.finalizers.is_empty(),
            namespace: metadata.namespace,
            name: metadata.name,
            controller: controller.map(|owner| format!("{}/{}", owner.kind, owner.name)),
            name_prefix: metadata.generate_name.filter(|_| controller.is_none()),
            stays: controller.is_some_and(|owner| owner.kind == "DaemonSet")
                || annotations.mirror.is_some(),
            tolerates_cordon: spec.tolerations.iter().any(Toleration::covers_cordon),
            serves_others: spec.priority >= CRITICAL_PRIORITY
                || mounts.any(|mount| mount.mount_propagation == "Bidirectional"),
            volumes: spec.volumes.iter().filter(is_persistent).count(),
            grace_seconds: spec
                .termination_grace_period_seconds
                .map_or(DEFAULT_GRACE, |grace| {
                    grace.max(0).try_into().unwrap_or(u32::MAX)
                }),
            running: status.phase == "Running",
            finished: matches!(&*status.phase, "Succeeded" | "Failed"),
            exited_since: exits.min().flatten(),
            deleted_at: deletion
                .map(|(end, grace)| end - std::time::Duration::from_secs(grace.into())),
            deleted_by,
            on_notice: short(annotations.on_notice),
            signal: short(annotations.signal),
            told: annotations.reason.is_some(),
            told_of: short(annotations.reason).zip(annotations.deadline.as_deref().map(time)),
            sidecars: sidecars.map(|sidecar| sidecar.name.clone()).collect(),
        };
        Versioned {
            version: metadata.resource_version,
            object,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    fn read(text: &str) -> Pod {
        serde_json::from_str::<Versioned<Pod>>(text).unwrap().object
    }

    fn with_spec(spec: Value) -> Pod {
        read(&json!({"metadata": {"name": "a"}, "spec": spec}).to_string())
    }

    #[test]
    fn tolerations_are_matched_as_the_scheduler_matches_them() {
        for (toleration, covers) in [
            (json!({"operator": "Exists"}), true),
            (json!({"operator": "Exists", "effect": "NoSchedule"}), true),
            (json!({"key": CORDON_TAINT, "operator": "Equal"}), true),
            (json!({"key": CORDON_TAINT, "value": "true"}), false),
            (json!({"operator": "Exists", "effect": "NoExecute"}), false),
            (
                json!({"key": "nvidia.com/gpu", "operator": "Exists"}),
                false,
            ),
        ] {
            let pod = with_spec(json!({"tolerations": [toleration]}));
            assert_eq!(pod.tolerates_cordon, covers, "{toleration}");
        }
    }

    #[test]
    fn a_system_priority_or_a_shared_mount_marks_a_service() {
        let mounting = |how| json!({"containers": [{"volumeMounts": [{"mountPropagation": how}]}]});
        assert!(with_spec(mounting("Bidirectional")).serves_others);
        assert!(with_spec(json!({"priority": 2_000_001_000})).serves_others);
        assert!(!with_spec(mounting("HostToContainer")).serves_others);
        assert!(!with_spec(json!({"priority": 1_000_000_000})).serves_others);
    }

    #[test]
    fn the_year_9999_and_endless_nesting_hide_nothing() {
        let deep = format!("{}1{}", "{\"f\":".repeat(5000), "}".repeat(5000));
        let pod = read(&format!(
            r#"{{"metadata": {{"name": "a", "managedFields": {deep}, "deletionTimestamp": "9999-12-31T23:59:59Z"}},
                "spec": {{"x": {deep}, "terminationGracePeriodSeconds": 9223372036854775807}}, "status": {{"phase": "Running"}}}}"#
        ));
        assert!(pod.running && pod.deleted_by > Some(Timestamp::now()));
        assert_eq!(pod.grace_seconds, u32::MAX);
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn a_pod_keeps_its_name_whatever_any_other_field_holds(
            place in prop::sample::select(vec![
                "/spec", "/status", "/spec/tolerations", "/spec/priority", "/status/phase", "/metadata/annotations",
                "/metadata/ownerReferences", "/metadata/deletionTimestamp", "/metadata/deletionGracePeriodSeconds",
            ]),
            value in prop::sample::select(vec![
                json!(null), json!(-1), json!(1e300), json!(u32::MAX), json!("0000-01-01T00:00:00Z"), json!([null]), json!({"a": []}),
            ]),
        ) {
            let mut pod = json!({
                "metadata": {"name": "a", "uid": "u", "annotations": {}, "ownerReferences": [],
                    "deletionTimestamp": "1970-01-01T00:00:00Z", "deletionGracePeriodSeconds": 30},
                "spec": {"tolerations": [], "priority": 0}, "status": {"phase": "Running"},
            });
            *pod.pointer_mut(place).unwrap() = value;
            let pod = read(&pod.to_string());
            prop_assert_eq!((&*pod.name, &*pod.uid), ("a", "u"));
        }
    }
}
