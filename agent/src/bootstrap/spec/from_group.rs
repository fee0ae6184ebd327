//! What a managed node group adds beneath the user's own inputs.

use super::Kubelet;
use super::draft::Draft;
use crate::bootstrap::input::Group;
use crate::bootstrap::problem::{At, Place, Problems};
use crate::kubelet::flags::{self, Flag};

const TAINTS: &str = "register-with-taints";

/// Says whether the node joins the group's cluster, as it does unless the user names another.
pub fn name_cluster(group: &Group, draft: &mut Draft) -> bool {
    let tag = || {
        At::new(
            group.cluster.clone(),
            &Place::named("the tag eks:cluster-name"),
        )
    };
    if draft.name.get_or_insert_with(tag).value != group.cluster {
        return false;
    }
    draft.can_ask_eks = true;
    draft.spec.cluster.is_from_tags = true;
    true
}

/// Adds the group's labels and taints to the user's, which win.
pub fn register(group: &Group, kubelet: &mut Kubelet, problems: &mut Problems) {
    // EKS may hold a label that kubelet refuses, which must not cost the node.
    let mut accepted = |name: &str, items: &[String]| -> Vec<String> {
        let mut is_sound = |item: &&String| {
            let faults = Flag::new(name, item).faults();
            for fault in &faults {
                problems.warning(
                    &Place::named("the node group"),
                    format!("left out: {fault}"),
                );
            }
            faults.is_empty()
        };
        items
            .iter()
            .filter(|item| is_sound(item))
            .cloned()
            .collect()
    };
    let labels = accepted("node-labels", &group.labels);
    let mut taints = accepted(TAINTS, &group.taints);
    if !labels.is_empty() {
        kubelet
            .flags
            .insert(0, Flag::new("node-labels", &labels.join(",")));
    }

    // Unlike labels, a later list of taints replaces an earlier one.
    let users = users_taints(kubelet);
    let identity = |text: &str| {
        flags::taint(text)
            .ok()
            .map(|taint| (taint.key, taint.effect))
    };
    taints.retain(|taint| users.iter().all(|users| identity(users) != identity(taint)));
    if !taints.is_empty() {
        kubelet.flags.retain(|flag| flag.name != TAINTS);
        kubelet
            .flags
            .push(Flag::new(TAINTS, &[taints, users].concat().join(",")));
    }
}

/// The taints that kubelet would register with, each as in its flag.
pub fn users_taints(kubelet: &Kubelet) -> Vec<String> {
    if let Some(list) = flags::last(&kubelet.flags, TAINTS) {
        let items = list.split(',').filter(|item| !item.is_empty());
        return items.map(str::to_owned).collect();
    }
    let listed = kubelet
        .config
        .iter()
        .flat_map(|config| config["registerWithTaints"].as_array());
    let spell = |taint: &serde_json::Value| {
        let [key, value, effect] =
            ["key", "value", "effect"].map(|field| taint[field].as_str().unwrap_or_default());
        format!("{key}={value}:{effect}")
    };
    listed.flatten().map(spell).collect()
}
