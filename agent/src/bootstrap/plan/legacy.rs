//! AL2's `kubelet-config.json`, which user data edits before and after bootstrap.sh.
//!
//! It is kubelet's real configuration, and nodeadm's `config.json` is a link to
//! it. So an edit takes effect at kubelet's next start, however the file is replaced.

use serde_json::{Map, Value as Json};

use super::Service::Kubelet;
use super::kubelet::{CONFIG, common_config, reserves_cpus};
use super::{Content, File, Plan, PlanInputs};
use crate::bootstrap::problem::{Place, Problems, Text};
use crate::merge::merge_json;

pub const LEGACY_CONFIG: &str = "/etc/kubernetes/kubelet/kubelet-config.json";

const RESERVED_CGROUPS: [&str; 2] = ["kubeReservedCgroup", "systemReservedCgroup"];
/// What bootstrap.sh set whatever the file held, beside the reserved cgroups.
const OVERWRITTEN: [&str; 6] = [
    "cgroupDriver",
    "clusterDNS",
    "evictionHard",
    "kubeReserved",
    "maxPods",
    "providerID",
];

/// The file as a script finds it before it calls bootstrap.sh.
pub fn seed() -> String {
    format!("{:#}\n", common_config())
}

pub fn add(given: &PlanInputs<'_>, ours: Json, plan: &mut Plan, problems: &mut Problems) {
    let disk = &given.facts.disk;
    let earlier = disk.written.kubelet_config.as_ref();
    let text = disk.legacy_config.as_deref().unwrap_or_default();
    let found = parse(text, problems);
    let unchanged = earlier == Some(&ours);

    let mut config = ours.clone();
    match &found {
        Some(found) if unchanged && given.keep_edits => config.clone_from(found),
        Some(found) => {
            let mut edits = edits(found, earlier.unwrap_or(&common_config()));
            if earlier.is_none() || !(unchanged || given.keep_edits) {
                drop_overwritten(&mut edits, &ours, problems);
            }
            merge_json(&mut config, &edits.into());
            if reserves_cpus(&config)
                && let Some(fields) = config.as_object_mut()
            {
                fields.retain(|name, _| !RESERVED_CGROUPS.contains(&name.as_str()));
            }
        }
        None => {}
    }
    let file = match found.as_ref() == Some(&config) {
        true => File::new(LEGACY_CONFIG, text, &[Kubelet]),
        false => File::json(LEGACY_CONFIG, &config, &[Kubelet]),
    };
    plan.files.push(File {
        shared: true,
        ..file
    });
    plan.files.push(File {
        content: Content::Link("kubelet-config.json".into()),
        ..File::new(CONFIG, "", &[Kubelet])
    });
    plan.kubelet_config = Some(ours);
}

fn parse(text: &str, problems: &mut Problems) -> Option<Json> {
    let place = Place::within(Text::new(LEGACY_CONFIG, text));
    if text.trim().is_empty() {
        // What `echo "$(jq ...)" >FILE` leaves when jq fails.
        if !text.is_empty() {
            problems.warning(
                &place,
                "a failed edit has emptied this file; starting from the defaults",
            );
        }
        return None;
    }
    let parsed = serde_json::from_str::<Map<String, Json>>(text).inspect_err(|error| {
        let place = place.down(error.line().saturating_sub(1));
        problems.error(
            &place,
            "this is not a JSON object; correct the script that edits the file",
        );
    });
    parsed.ok().map(Json::Object)
}

/// The fields of `edited` that `original` lacks or gives another value.
fn edits(edited: &Json, original: &Json) -> Map<String, Json> {
    let fields = edited.as_object().into_iter().flatten();
    let changed = fields.filter(|(name, value)| original.get(name) != Some(value));
    let narrowed = changed.map(|(name, value)| match &original[name] {
        inner @ Json::Object(_) if value.is_object() => (name.clone(), edits(value, inner).into()),
        _ => (name.clone(), value.clone()),
    });
    narrowed.collect()
}

fn drop_overwritten(edits: &mut Map<String, Json>, ours: &Json, problems: &mut Problems) {
    for name in OVERWRITTEN.into_iter().chain(RESERVED_CGROUPS) {
        if let Some(value) = ours.get(name)
            && edits.remove(name).is_some_and(|edit| edit != *value)
        {
            let message = format!(
                "{name} is overwritten, as it was on AL2; edit it afterwards, or use a kubelet flag"
            );
            problems.warning(&Place::named(LEGACY_CONFIG), message);
        }
    }
}
