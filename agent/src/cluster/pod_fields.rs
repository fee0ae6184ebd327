//! Reading a pod as the API server spells it.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::object::{Object, Versioned, or_default, time};
use super::pod_writes::DISRUPTION;
use super::{Disruption, GangOrder, LabelledPod, Pod};

/// Kubernetes' own default.
const DEFAULT_GRACE: u32 = 30;
/// The priority of `system-cluster-critical`. Users' own classes end at half of it.
const CRITICAL_PRIORITY: i64 = 2_000_000_000;
const CORDON_TAINT: &str = "node.kubernetes.io/unschedulable";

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
    creation_timestamp: Option<String>,
    #[serde(deserialize_with = "or_default")]
    labels: BTreeMap<String, String>,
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
    #[serde(rename = "gpu-node-agent/signal-containers")]
    signal_containers: Option<String>,
    #[serde(rename = "gpu-node-agent/gang-order")]
    gang_order: Option<String>,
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
    node_name: String,
    restart_policy: String,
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
    #[serde(rename = "downwardAPI")]
    downward: Option<Downward>,
    projected: Option<Projected>,
}

#[derive(Deserialize)]
struct Projected {
    sources: Option<Vec<Volume>>,
}

#[derive(Deserialize)]
struct Downward {
    #[serde(default)]
    items: Vec<DownwardFile>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct DownwardFile {
    field_ref: Option<FieldRef>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct FieldRef {
    field_path: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    phase: String,
    #[serde(deserialize_with = "or_default")]
    conditions: Vec<Condition>,
    container_statuses: Vec<ContainerStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Condition {
    r#type: String,
    status: String,
    reason: String,
    last_transition_time: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerStatus {
    state: State,
    last_state: State,
}

#[derive(Default, Deserialize)]
struct State {
    running: Option<Running>,
    terminated: Option<Exit>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Running {
    started_at: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Exit {
    finished_at: Option<String>,
    #[serde(default)]
    exit_code: i64,
}

impl Volume {
    fn shows_annotations(&self) -> bool {
        let files = self.downward.iter().flat_map(|volume| &volume.items);
        let mut fields = files.filter_map(|file| file.field_ref.as_ref());
        let mut sources = self
            .projected
            .iter()
            .flat_map(|it| it.sources.iter().flatten());
        fields.any(|field| field.field_path.starts_with("metadata.annotations"))
            || sources.any(Self::shows_annotations)
    }
}

impl Toleration {
    fn covers_cordon(&self) -> bool {
        ["", CORDON_TAINT].contains(&&*self.key)
            && ["", "NoSchedule"].contains(&&*self.effect)
            && self.value.is_empty()
    }
}

impl ContainerStatus {
    fn has_ended(&self, restart_policy: &str) -> bool {
        let exit = self.state.terminated.as_ref();
        exit.is_some_and(|exit| {
            restart_policy == "Never" || restart_policy == "OnFailure" && exit.exit_code == 0
        })
    }

    fn started(&self) -> Option<Timestamp> {
        self.state.running.as_ref()?.started_at.as_deref().map(time)
    }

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
        let statuses = || status.container_statuses.iter();
        let exits = statuses().map(ContainerStatus::last_exit);
        let mut conditions = status.conditions.into_iter();
        let disruption = conditions.find(|it| it.r#type == DISRUPTION && it.status == "True");
        let order = annotations.gang_order.as_deref();
        let object = Self {
            finishing: statuses().len() > 0
                && statuses().all(|it| it.has_ended(&spec.restart_policy)),
            started: annotations
                .signal
                .as_ref()
                .and_then(|_| statuses().filter_map(ContainerStatus::started).max()),
            signal_containers: annotations
                .signal_containers
                .map(|text| text.chars().take(1024).collect()),
            reads_annotations: spec.volumes.iter().any(Volume::shows_annotations),
            disruption: disruption.map(|condition| Disruption {
                reason: short(Some(condition.reason)).unwrap_or_default(),
                since: condition.last_transition_time.as_deref().map(time),
            }),
            gang_order: order
                .and_then(|text| GangOrder::read(text, &metadata.uid))
                .map(Box::new),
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

impl Object for LabelledPod {
    const PATH: &str = Pod::PATH;
    type Fields = Fields;

    fn of(mut fields: Fields) -> Versioned<Self> {
        let labels = std::mem::take(&mut fields.metadata.labels);
        let node = std::mem::take(&mut fields.spec.node_name);
        let created = fields.metadata.creation_timestamp.as_deref().map(time);
        let exits = fields.status.container_statuses.iter();
        let last_exit = exits.filter_map(ContainerStatus::last_exit).max();
        let Versioned {
            version,
            object: pod,
        } = Pod::of(fields);
        let object = Self {
            ended: last_exit.filter(|_| pod.finished),
            pod,
            labels,
            node,
            created: created.unwrap_or_default(),
            version: version.clone(),
        };
        Versioned { version, object }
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
    fn only_a_volume_with_annotations_shows_them() {
        let file = |path| json!({"downwardAPI": {"items": [{"fieldRef": {"fieldPath": path}}]}});
        let projected = |path| json!({"projected": {"sources": [{"configMap": {}}, file(path)]}});
        for (volume, shows) in [
            (
                file("metadata.annotations['gpu-node-agent/deadline']"),
                true,
            ),
            (projected("metadata.annotations"), true),
            (projected("metadata.namespace"), false),
            (json!({"projected": {"sources": null}}), false),
        ] {
            let pod = with_spec(json!({"volumes": [volume], "terminationGracePeriodSeconds": 7}));
            assert_eq!(
                (pod.reads_annotations, pod.grace_seconds),
                (shows, 7),
                "{volume}"
            );
        }
    }

    #[test]
    fn a_list_of_containers_is_read_as_people_type_it() {
        let signalled = |list: Option<&str>| {
            let pod = Pod {
                signal_containers: list.map(Into::into),
                ..Pod::default()
            };
            ["train", "log", "train-2"].map(|name| pod.signals(name))
        };
        for list in ["train,log", "log, train", " Train ,log,\n", "train log"] {
            assert_eq!(signalled(Some(list)), [true, true, false], "{list:?}");
        }
        assert_eq!([signalled(None), signalled(Some(" "))], [[true; 3]; 2]);
    }

    #[test]
    fn a_pod_is_finishing_only_if_nothing_will_restart() {
        for (policy, code, finishing) in [
            ("Never", 1, true),
            ("OnFailure", 0, true),
            ("OnFailure", 1, false),
            ("Always", 0, false),
        ] {
            let status =
                json!({"containerStatuses": [{"state": {"terminated": {"exitCode": code}}}]});
            let pod = json!({"metadata": {}, "spec": {"restartPolicy": policy}, "status": status});
            assert_eq!(read(&pod.to_string()).finishing, finishing, "{pod}");
        }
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
