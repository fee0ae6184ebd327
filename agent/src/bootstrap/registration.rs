//! The Node that kubelet would register. It is read from kubelet's files, not
//! from the plan, because a script may have edited them.

use anyhow::Result;
use serde_json::Value as Json;

use super::input::yaml;
use super::problem::{Problems, Text};
use crate::cluster::Registration;
use crate::host::Root;
use crate::kubelet;
use crate::kubelet::flags::{self, Taint};
use crate::merge::merge_json;

const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";

pub fn read(root: &Root) -> Result<Registration> {
    let flags = kubelet::flags_in_use(root)?;
    let last = |name| flags::last(&flags, name);
    let config = config(root, last("config"), last("config-dir"))?;
    let name = last("hostname-override")
        .unwrap_or_default()
        .trim()
        .to_lowercase();

    let arch = std::env::consts::ARCH
        .replace("x86_64", "amd64")
        .replace("aarch64", "arm64");
    let mut labels = vec![("kubernetes.io/hostname".to_owned(), name.clone())];
    for namespace in ["kubernetes.io", "beta.kubernetes.io"] {
        labels.push((format!("{namespace}/os"), "linux".into()));
        labels.push((format!("{namespace}/arch"), arch.clone()));
    }
    let lists = flags
        .iter()
        .filter(|flag| flag.name == "node-labels")
        .flat_map(|flag| &flag.value);
    labels.extend(
        lists
            .flat_map(|list| list.split(','))
            .flat_map(flags::label),
    );

    let mut taints: Vec<Taint> = match last("register-with-taints") {
        Some(list) => list.split(',').flat_map(flags::taint).collect(),
        None => config["registerWithTaints"]
            .as_array()
            .into_iter()
            .flatten()
            .flat_map(taint)
            .collect(),
    };
    if last("cloud-provider") == Some("external") {
        taints.extend(flags::taint_of(UNINITIALIZED, "true", "NoSchedule"));
    }
    Ok(Registration {
        provider_id: last("provider-id")
            .or(config["providerID"].as_str())
            .unwrap_or_default()
            .into(),
        labels: labels.into_iter().collect(),
        name,
        taints,
    })
}

fn taint(taint: &Json) -> Result<Taint, String> {
    let field = |name| taint[name].as_str().unwrap_or_default();
    flags::taint_of(field("key"), field("value"), field("effect"))
}

/// The base file with the drop-ins over it. What cannot be parsed is kubelet's to report.
fn config(root: &Root, base: Option<&str>, drop_ins: Option<&str>) -> Result<Json> {
    let mut paths = Vec::from_iter(base.map(str::to_owned));
    if let Some(folder) = drop_ins {
        let names = root
            .list(folder)?
            .into_iter()
            .filter(|name| name.ends_with(".conf"));
        paths.extend(names.map(|name| format!("{folder}/{name}")));
    }
    let mut config = Json::Null;
    for path in paths {
        let text = Text::new(&path, root.read_text(&path)?.unwrap_or_default());
        if let Some(document) = yaml::parse(&text, &mut Problems::default()).first() {
            merge_json(&mut config, &document.to_json());
        }
    }
    Ok(config)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kubelet::{ARGUMENTS_VARIABLE, KUBELET_ENVIRONMENT};

    fn registration(more_flags: &str) -> Registration {
        let folder = tempfile::tempdir().unwrap();
        let root = Root::new(Some(folder.path().into()));
        let flags =
            "--config=/c.json --config-dir=/d --cloud-provider=external --hostname-override=Node-A";
        for (path, text) in [
            (
                KUBELET_ENVIRONMENT,
                format!("{ARGUMENTS_VARIABLE}={flags} {more_flags}\n").as_str(),
            ),
            (
                "/c.json",
                r#"{"providerID": "aws:///z/i", "registerWithTaints": [{"key": "base", "effect": "NoSchedule"}]}"#,
            ),
            (
                "/d/a.conf",
                "registerWithTaints: [{key: drop-in, effect: NoExecute}]",
            ),
        ] {
            root.write(path, text, 0o644).unwrap();
        }
        read(&root).unwrap()
    }

    #[test]
    fn labels_accumulate_over_kubelets_own() {
        let found = registration("--node-labels=\"a=1,b=1\" --node-labels b=2 --node-labels=");
        let labels = ["a", "b", "kubernetes.io/hostname"].map(|key| &found.labels[key]);
        assert_eq!(labels, ["1", "2", "node-a"]);
        assert_eq!([found.name, found.provider_id], ["node-a", "aws:///z/i"]);
    }

    #[test]
    fn the_last_source_of_taints_counts_beside_the_cloud_providers() {
        let keys = |flags| {
            Vec::from_iter(
                registration(flags)
                    .taints
                    .into_iter()
                    .map(|taint| taint.key),
            )
        };
        assert_eq!(keys(""), ["drop-in", UNINITIALIZED]);
        assert_eq!(
            keys("--register-with-taints=flag=x:NoSchedule"),
            ["flag", UNINITIALIZED]
        );
    }
}
