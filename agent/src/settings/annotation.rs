//! The Node annotation `gpu-node-agent/settings`, the last layer. Whoever may patch a Node
//! can write it, so it can only turn things down. Pure.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::health::{Code, Health};
use super::layer::REMEDY;
use super::{Layer, Settings, reasons, xid_classes};
use crate::host::state::Stored;
use crate::text;

const ORIGIN: &str = "the Node annotation gpu-node-agent/settings";
const EXAMPLE: &str = "write TOML with straight quotes, as in health.action = \"notify\". What it turned down before stays so";
const SIZE_LIMIT: usize = 16 << 10;
const PROBLEM_LIMIT: usize = 8;

/// The node's own copy, for its next gate and for a Node that is registered anew.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeSettings {
    /// The UID of the last Node that had the annotation.
    node: String,
    /// The valid keys, as TOML. It is as typed where that had no mistake.
    accepted: String,
    problems: Vec<String>,
}

impl Stored for NodeSettings {
    const FILE: &'static str = "settings-from-node.json";
}

impl NodeSettings {
    /// Takes in the annotation of the Node with this UID.
    pub fn follow(&mut self, node: &str, annotation: Option<&str>) {
        let Some(annotation) = annotation else {
            // On another Node it is missing, and has not been removed.
            if self.node == node {
                *self = Self::default();
            }
            return;
        };
        let (text, problems) = match annotation.len() > SIZE_LIMIT {
            true => (
                String::new(),
                vec![format!(
                    "{ORIGIN} is larger than {SIZE_LIMIT} bytes; shorten it"
                )],
            ),
            false => {
                let text = text::tidy(annotation.as_bytes());
                let parsed = Layer::parse(ORIGIN, 1, &text);
                (
                    text,
                    parsed.map_or_else(
                        |error| vec![error.to_string().replace(REMEDY, EXAMPLE)],
                        |layer| layer.unknown_names().into(),
                    ),
                )
            }
        };
        let mut layer = Layer::salvage(&text);
        let wish = layer.clone().settings().unwrap_or_default();
        let may_set = |key: &str| lower_key(key, &mut wish.clone(), &wish);
        let misplaced = layer.keys().into_iter().filter(|key| !may_set(key));
        let misplaced = misplaced.map(|key| refusal(&key));
        self.problems = problems
            .into_iter()
            .chain(misplaced)
            .take(PROBLEM_LIMIT)
            .collect();
        self.node = node.into();
        if self.problems.is_empty() {
            self.accepted = text.trim_end().into();
            return;
        }
        // A slip in an edit must not turn back up what was turned down.
        let mut kept = Layer::salvage(&self.accepted);
        let ignored =
            [&kept, &layer].map(|it| it.clone().settings().unwrap_or_default().health.ignore);
        let ignored = ignored
            .concat()
            .into_iter()
            .filter(|reason| reasons::nearest(reason) == *reason);
        let ignored = Vec::from_iter(BTreeSet::from_iter(ignored));
        let (kept_keys, kept_values) = (kept.keys(), kept.clone().settings().unwrap_or_default());
        let raises = |key: &str| {
            kept_keys.iter().any(|it| it == key) && !lower_key(key, &mut kept_values.clone(), &wish)
        };
        layer.retain(|key| key != "health.ignore" && may_set(key) && !raises(key));
        kept.merge(&layer);
        if !ignored.is_empty() {
            kept.merge(&Layer::salvage(&format!(
                "health.ignore = {}",
                toml::Value::from(ignored)
            )));
        }
        self.accepted = kept.to_string();
    }

    /// What to write to the Node with this UID, if it is a new one that lacks the annotation.
    pub fn missing_from(&self, node: &str) -> Option<&str> {
        Some(self.accepted.as_str()).filter(|text| self.node != node && !text.is_empty())
    }

    /// Returns the keys that it set, and a message for all that it could not.
    pub(super) fn turn_down(&self, settings: &mut Settings) -> (Vec<String>, Vec<String>) {
        let layer = Layer::salvage(&self.accepted);
        let keys = layer.keys().into_iter();
        let wish = layer.settings().unwrap_or_default();
        let (set, refused): (_, Vec<_>) = keys.partition(|key| lower_key(key, settings, &wish));
        let refused = refused.iter().take(PROBLEM_LIMIT).map(|key| refusal(key));
        (set, self.problems.iter().cloned().chain(refused).collect())
    }
}

fn refusal(key: &str) -> String {
    format!(
        "{ORIGIN} can only lower what [health] and [notices] lead to, so its `{key}` is ignored; set that in a file or in user data"
    )
}

/// Sets one key as `wish` has it, and says whether that is allowed.
fn lower_key(key: &str, ours: &mut Settings, wish: &Settings) -> bool {
    let (health, notices) = (&mut ours.health, &mut ours.notices);
    match key {
        "health.action" => lower(&mut health.action, wish.health.action),
        "health.on_failure" => lower(&mut health.on_failure, wish.health.on_failure),
        "health.repair" => lower(&mut health.repair, wish.health.repair),
        "health.prove" => lower(&mut health.prove, wish.health.prove),
        "health.escalate_after_seconds" => {
            let patience = |health: &Health| health.escalate_after().unwrap_or(Duration::MAX);
            let is_later = patience(&wish.health) >= patience(health);
            if is_later {
                health.escalate_after_seconds = wish.health.escalate_after_seconds;
            }
            is_later
        }
        "health.ignore" => {
            let more = wish
                .health
                .ignore
                .iter()
                .filter(|reason| !health.ignore.contains(reason));
            health.ignore.extend(Vec::from_iter(more.cloned()));
            true
        }
        "notices.spot" => lower(&mut notices.spot, wish.notices.spot),
        "notices.rebalance" => lower(&mut notices.rebalance, wish.notices.rebalance),
        "notices.maintenance" => lower(&mut notices.maintenance, wish.notices.maintenance),
        "notices.auto_scaling" => lower(&mut notices.auto_scaling, wish.notices.auto_scaling),
        "notices.capacity" => lower(&mut notices.capacity, wish.notices.capacity),
        "notices.state_change" => lower(&mut notices.state_change, wish.notices.state_change),
        "notices.relayed" => lower(&mut notices.relayed, wish.notices.relayed),
        _ => lower_class(key, health, &wish.health).is_some(),
    }
}

fn lower<T: Ord + Copy>(ours: &mut T, wished: T) -> bool {
    *ours = wished.min(*ours);
    *ours == wished
}

fn lower_class(key: &str, ours: &mut Health, wish: &Health) -> Option<()> {
    let (table, code) = key.rsplit_once('.')?;
    let (of_switch, classes, wished) = match table {
        "health.xids" => (false, &mut ours.xids, &wish.xids),
        "health.sxids" => (true, &mut ours.sxids, &wish.sxids),
        _ => return None,
    };
    let code = Code(code.parse().ok()?);
    let (wished, chosen) = (*wished.get(&code)?, classes.get(&code).copied());
    if wished > chosen.unwrap_or(xid_classes::gravest(of_switch, code.0)) {
        return None;
    }
    classes.insert(code, wished);
    // The built-in class of some codes turns on their text, and may be lower still.
    if chosen.is_none() {
        ours.ceilings.insert((of_switch, code));
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::settings::health::{HealthAction, XidClass};

    fn after(annotations: &[(&str, Option<&str>)]) -> (Settings, Vec<String>) {
        let mut copy = NodeSettings::default();
        for (node, annotation) in annotations {
            copy.follow(node, *annotation);
        }
        let mut settings = Settings::default();
        let (_, problems) = copy.turn_down(&mut settings);
        (settings, problems)
    }

    const NOTIFY: (&str, Option<&str>) = ("first", Some("health.action = \"notify\""));

    #[test]
    fn it_lasts_until_it_is_removed_from_the_node_that_had_it() {
        let action = |annotations: &[_]| after(annotations).0.health.action;
        assert_eq!(action(&[NOTIFY, ("second", None)]), HealthAction::Notify);
        assert_eq!(action(&[NOTIFY, ("first", None)]), HealthAction::Drain);
        assert_eq!(action(&[NOTIFY, ("second", Some(""))]), HealthAction::Drain);
    }

    #[test]
    fn escalation_can_be_put_off_or_turned_off() {
        for seconds in [3600, 0] {
            let text = format!("health.escalate_after_seconds = {seconds}");
            let (settings, problems) = after(&[("first", Some(&text))]);
            assert_eq!(
                (settings.health.escalate_after_seconds.0, problems.len()),
                (seconds, 0)
            );
        }
    }

    #[test]
    fn a_slip_is_reported_and_turns_nothing_back_up() {
        let long = "#".repeat(SIZE_LIMIT + 1);
        for slip in [
            "health.action = notify",
            "health.action = 'notfy'",
            "health.acton = 'notify'",
            "drain.dry_run = true",
            "health.action = 'cordon'\nx = 1",
            &long,
        ] {
            let (settings, problems) = after(&[NOTIFY, ("first", Some(slip))]);
            assert_eq!(settings.health.action, HealthAction::Notify, "{slip}");
            assert!(
                problems.len() == 1 && problems[0].starts_with(ORIGIN),
                "{problems:?}"
            );
        }
    }

    #[test]
    fn a_misspelt_reason_leaves_those_that_were_ignored() {
        let ignore = |reason| format!("health.ignore = ['{reason}']");
        let (good, bad) = (ignore("GpuLost"), ignore("GpuLots"));
        let (settings, problems) = after(&[("first", Some(&good)), ("first", Some(&bad))]);
        assert_eq!(
            (settings.health.ignore, problems.len()),
            (vec!["GpuLost".into()], 1)
        );
    }

    #[test]
    fn what_would_turn_things_up_is_refused_by_name() {
        for (key, value) in [
            ("health.repair", "true"),
            ("health.on_failure", "'stay-out'"),
            ("health.xids.13", "'reboot'"),
            ("health.escalate_after_seconds", "60"),
            ("health.condition", "'Other'"),
            ("notices.rebalance", "'drain'"),
            ("notices.maintenance_lead_seconds", "99999"),
            ("drain.dry_run", "true"),
            ("lifecycle.termination_hooks", "['theirs']"),
            ("webhook.url", "'https://h.test/'"),
        ] {
            let (settings, problems) = after(&[("first", Some(&format!("{key} = {value}")))]);
            assert_eq!(settings, Settings::default(), "{key}");
            assert!(problems[0].contains(&format!("`{key}`")), "{problems:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn no_xid_becomes_graver(
            code in 1..170u32,
            class in prop::sample::select(vec!["info", "unknown", "deferred", "reboot", "replace"]),
            detail in prop::sample::select(vec!["", "Fatal", "Nonfatal"]),
        ) {
            let (settings, _) = after(&[("first", Some(&format!("health.xids.{code} = '{class}'")))]);
            let built_in = xid_classes::of_xid(code, detail);
            let now = settings.health.class_of(false, Code(code), built_in);
            prop_assert!(now <= built_in && (class != "info" || now == XidClass::Info));
        }
    }
}
