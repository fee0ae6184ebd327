//! What a NodeConfig document means, with nodeadm's rules for merging several.

use serde_json::Value as Json;

use super::draft::Draft;
use crate::bootstrap::input::yaml::{Node, Value};
use crate::bootstrap::problem::{At, Problems, Severity};
use crate::text::{nearest, quoted};

const API_VERSION: &str = "node.eks.aws/v1alpha1";

/// Each object's path and fields.
#[rustfmt::skip]
const SCHEMA: [(&str, &[&str]); 9] = [
    ("", &["apiVersion", "kind", "metadata", "spec"]),
    ("spec", &["cluster", "containerd", "featureGates", "instance", "kubelet"]),
    ("spec.cluster", &["name", "apiServerEndpoint", "certificateAuthority", "cidr", "enableOutpost", "id"]),
    ("spec.containerd", &["config", "baseRuntimeSpec"]),
    ("spec.featureGates", &["InstanceIdNodeName", "FastImagePull"]),
    ("spec.instance", &["localStorage", "environment", "network"]),
    ("spec.instance.localStorage", &["strategy", "mountPath", "disabledMounts"]),
    ("spec.instance.network", &["nameservers", "domains"]),
    ("spec.kubelet", &["config", "flags", "maxPodsExpression"]),
];

/// nodeadm reads only the `first` document of a text, so a later one of another kind is no error.
pub fn apply(document: &Node, first: bool, draft: &mut Draft, problems: &mut Problems) {
    for (field, expected) in [("kind", "NodeConfig"), ("apiVersion", API_VERSION)] {
        let given = document.get(field);
        if given.and_then(Node::text) != Some(expected) {
            let severity = if first {
                Severity::Error
            } else {
                Severity::Suspect
            };
            let message =
                format!("this document is not a NodeConfig; it needs `{field}: {expected}`");
            return problems.add(severity, &given.unwrap_or(document).place, message);
        }
    }
    let mut reader = Reader { document, problems };
    reader.check_fields();
    match reader.find("spec.cluster") {
        Some(cluster) => draft.cluster_place = cluster.place.clone(),
        None if draft.cluster_place.origin().is_empty() => {
            draft.cluster_place = document.place.clone()
        }
        None => {}
    }

    for (path, field) in [
        ("spec.cluster.name", &mut draft.name),
        ("spec.cluster.apiServerEndpoint", &mut draft.endpoint),
        ("spec.cluster.certificateAuthority", &mut draft.authority),
        ("spec.cluster.cidr", &mut draft.cidr),
        ("spec.cluster.id", &mut draft.id),
        (
            "spec.kubelet.maxPodsExpression",
            &mut draft.spec.kubelet.max_pods_expression,
        ),
        (
            "spec.instance.localStorage.strategy",
            &mut draft.disk_strategy,
        ),
        (
            "spec.instance.localStorage.mountPath",
            &mut draft.disk_folder,
        ),
    ] {
        let given = reader.find(path).and_then(|node| reader.text(path, node));
        if let Some(At { value, place }) = given.filter(|given| !given.value.trim().is_empty()) {
            *field = Some(At::new(value.trim().to_owned(), &place));
        }
    }
    for (path, field) in [
        (
            "spec.instance.localStorage.disabledMounts",
            &mut draft.unbound_folders,
        ),
        ("spec.instance.network.nameservers", &mut draft.name_servers),
        ("spec.instance.network.domains", &mut draft.search_domains),
    ] {
        let given = reader.list(path);
        if !given.is_empty() {
            *field = given;
        }
    }
    for (path, field) in [
        (
            "spec.featureGates.InstanceIdNodeName",
            &mut draft.spec.kubelet.name_is_instance_id,
        ),
        (
            "spec.featureGates.FastImagePull",
            &mut draft.spec.containerd.fast_image_pull,
        ),
    ] {
        *field = reader.switch(path).unwrap_or(*field);
    }
    for (path, field) in [
        ("spec.kubelet.config", &mut draft.kubelet_config),
        (
            "spec.containerd.baseRuntimeSpec",
            &mut draft.base_runtime_spec,
        ),
    ] {
        if let Some(later) = reader
            .find(path)
            .filter(|node| reader.entries(path, node).next().is_some())
        {
            field.get_or_insert_with(|| later.clone()).merge(later);
        }
    }
    if reader.switch("spec.cluster.enableOutpost") == Some(true) {
        draft.spec.cluster.local_outpost = Some(true);
    }
    for flags in reader.list("spec.kubelet.flags") {
        draft.add_kubelet_flags(&flags, reader.problems);
    }
    reader.containerd_config(draft);
    reader.environment(draft);
}

struct Reader<'a, 'p> {
    document: &'a Node,
    problems: &'p mut Problems,
}

impl<'a> Reader<'a, '_> {
    fn find(&self, path: &str) -> Option<&'a Node> {
        let mut keys = path.split_terminator('.');
        keys.try_fold(self.document, Node::get)
            .filter(|node| !node.is_null())
    }

    fn check_fields(&mut self) {
        for (path, fields) in SCHEMA {
            let Some(object) = self.find(path) else {
                continue;
            };
            for (key, node) in self.entries(path, object) {
                if !fields.contains(&key.as_str()) {
                    self.problems
                        .suspect(&node.place, unknown_field(path, key, fields));
                }
            }
        }
    }

    fn entries(
        &mut self,
        path: &str,
        node: &'a Node,
    ) -> impl Iterator<Item = (&'a String, &'a Node)> + use<'a> {
        let entries = match &node.value {
            Value::Map(entries) => Some(entries),
            _ if node.is_null() => None,
            _ => self.mistyped(path, node, "a map of `key: value` lines"),
        };
        entries.into_iter().flatten()
    }

    fn text(&mut self, path: &str, node: &Node) -> Option<At<String>> {
        match node.text() {
            Some(text) => Some(At::new(text.to_owned(), &node.place)),
            None => self.mistyped(path, node, "text; put it in quotes"),
        }
    }

    fn list(&mut self, path: &str) -> Vec<At<String>> {
        let Some(node) = self.find(path) else {
            return Vec::new();
        };
        let Value::List(items) = &node.value else {
            return self
                .mistyped(path, node, "a list; start each item with `- `")
                .unwrap_or_default();
        };
        let path = format!("each item of {path}");
        items
            .iter()
            .filter_map(|item| self.text(&path, item))
            .collect()
    }

    fn switch(&mut self, path: &str) -> Option<bool> {
        let node = self.find(path)?;
        match &node.value {
            Value::Scalar(Json::Bool(value), _) => Some(*value),
            Value::Scalar(_, text) if text.parse::<bool>().is_ok() => text.parse().ok(),
            _ => self.mistyped(path, node, "true or false"),
        }
    }

    fn mistyped<T>(&mut self, path: &str, node: &Node, expected: &str) -> Option<T> {
        self.problems
            .error(&node.place, format!("{path} must be {expected}"));
        None
    }

    fn containerd_config(&mut self, draft: &mut Draft) {
        let path = "spec.containerd.config";
        let Some(node) = self.find(path) else {
            return;
        };
        let Some(text) = node.text() else {
            self.mistyped::<()>(
                path,
                node,
                "TOML text; write `config: |` and indent it below",
            );
            return;
        };
        // In a `|` block, the text starts on the line below its key.
        let block = node
            .place
            .excerpt()
            .is_some_and(|line| line.contains(": |"));
        draft.add_containerd_config(text, &node.place.down(block.into()), self.problems);
    }

    fn environment(&mut self, draft: &mut Draft) {
        let path = "spec.instance.environment";
        let Some(services) = self.find(path) else {
            return;
        };
        for (service, variables) in self.entries(path, services) {
            let path = format!("each service of {path}");
            let service = service.strip_suffix(".service").unwrap_or(service);
            for (name, node) in self.entries(&path, variables) {
                if let Some(value) = self.text("a variable's value", node) {
                    draft
                        .environment
                        .insert((service.to_owned(), name.clone()), value);
                }
            }
        }
    }
}

fn unknown_field(path: &str, key: &str, fields: &[&str]) -> String {
    let home = SCHEMA.iter().find(|(_, fields)| fields.contains(&key));
    let remedy = match (home, nearest(key, fields.iter().copied())) {
        (Some(("", _)), _) => "it belongs at the top, so check its indentation".to_owned(),
        (Some((home, _)), _) => format!("it belongs in {home}, so check its indentation"),
        (None, Some(meant)) => format!("did you mean `{meant}`?"),
        (None, None) => format!("the fields here are {}", fields.join(", ")),
    };
    let within = if path.is_empty() { "NodeConfig" } else { path };
    format!("unknown field {} in {within}; {remedy}", quoted(key))
}
