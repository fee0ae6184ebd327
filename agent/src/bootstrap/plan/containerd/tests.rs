use proptest::prelude::*;
use serde_json::json;

use super::schema::{CRI, IMAGES, RUNTIME};
use super::*;
use crate::merge::changes;

/// Tables of the keys that the code looks at, holding values of any type.
fn document() -> impl Strategy<Value = Json> {
    let keys = "plugins containerd runtimes nvidia runc options registry mirrors configs tls endpoint \
                config_path sandbox_image pinned_images sandbox default_runtime_name default_runtime \
                runtime_type cni bin_dirs version imports disabled_plugins snapshotter cri *";
    let keys: Vec<_> = keys.split(' ').chain([CRI, RUNTIME, IMAGES]).collect();
    let leaves = prop::sample::select(vec![
        json!(2),
        json!(3),
        json!(true),
        json!(""),
        json!("runc"),
        json!(["a/b"]),
    ]);
    let path = prop::collection::vec(prop::sample::select(keys), 1..4);
    let start = prop::sample::select(vec![
        vec![],
        vec!["plugins", CRI],
        vec!["plugins", CRI, "registry"],
        vec!["plugins", IMAGES, "registry", "configs"],
        vec!["plugins", RUNTIME, "containerd"],
    ]);
    prop::collection::vec((start, path, leaves), 0..6).prop_map(|settings| {
        let mut document = json!({});
        for (start, path, value) in settings {
            *tree::entry(&mut document, &[start, path].concat()) = value;
        }
        document
    })
}

fn machine(major: u32) -> Machine {
    Machine {
        kubelet_minor: 34,
        containerd_version: (major, 1, 0),
        vcpus: 4,
        memory_mib: None,
        nvidia_runtime: true,
        nvidia_device: true,
    }
}

/// The planned `config.toml` and its record, unless the input is refused.
fn plan(toml: &Json, major: u32, disk: &Disk, edits: Edits) -> Option<ContainerdConfig> {
    let mut spec = Spec::default();
    let table = text::render(toml).parse().unwrap();
    spec.containerd
        .configs
        .push(At::new(table, &Place::default()));
    let machine = machine(major);
    let (mut plan, mut problems) = (Plan::default(), Problems::default());
    let sources = Sources {
        spec: &spec,
        machine: &machine,
        disk,
        edits,
    };
    add(&sources, &mut plan, &mut problems);
    (!problems.has_errors()).then_some(plan.containerd.record)
}

fn disk(record: &ContainerdConfig, found: String) -> Disk {
    let mut disk = Disk {
        containerd_config: Some(found),
        ..Disk::default()
    };
    disk.written.containerd = record.clone();
    disk
}

proptest! {
    #![proptest_config(crate::seeded(256))]

    #[test]
    fn changes_make_one_document_into_the_other(old in document(), new in document()) {
        let mut changed = old.clone();
        merge_json(&mut changed, &changes(&old, &new).unwrap_or(json!({})));
        drop_nulls(&mut changed);
        prop_assert_eq!(changed, new);
    }

    #[test]
    fn any_input_and_edit_is_refused_or_keeps_nvidia_and_settles(
        input in document(), edit in document(), major in 1..=2u32,
    ) {
        let Some(first) = plan(&input, major, &Disk::default(), Edits::Drop) else { return Ok(()) };
        let edited = disk(&first, format!("{}\n{}", first.left.clone().unwrap(), text::render(&edit)));
        let Some(second) = plan(&input, major, &edited, Edits::Keep) else { return Ok(()) };
        let text = second.left.clone().unwrap();
        let config = schema::upgrade(text::parse(&text).unwrap(), Prefer::Schema3);
        let nvidia = &config["plugins"][RUNTIME]["containerd"]["runtimes"]["nvidia"];
        prop_assert!(!nvidia["options"]["BinaryName"].is_null(), "{}", text);
        let registry = &config["plugins"][IMAGES]["registry"];
        prop_assert!(!registry::has_mirrors(&config) || registry["config_path"] == "", "{}", text);

        let third = plan(&input, major, &disk(&second, text.clone()), Edits::Keep);
        prop_assert_eq!(third.unwrap().left.unwrap(), text);
    }
}

#[test]
fn a_repeated_key_takes_the_scripts_value_wherever_it_stands() {
    let original = "[a]\nb = 1\nc = [\n[1],\n]\n";
    for edited in [
        "[a]\nb = 2\nb = 1\nc = [\n[1],\n]\n",
        &format!("{original}[a]\nb = 2\n"),
    ] {
        let read = text::parse_with_repeats(edited, original);
        assert_eq!(read, Some(json!({"a": {"b": 2, "c": [[1]]}})));
    }
    assert_eq!(text::parse_with_repeats("[a]\nb = [\n", original), None);
}

#[test]
fn mirrors_keep_their_order_and_their_tls_as_hosts() {
    let mut config = json!({"plugins": {IMAGES: {"registry": {
        "config_path": REGISTRY_FOLDERS,
        "mirrors": {"*": {"endpoint": ["z.example/v2/cache", "localhost:5000"]}},
        "configs": {"z.example": {"tls": {"cert_file": "/c", "key_file": "/k"}}, "../up": {"tls": {}}},
    }}}});
    let mut problems = Problems::default();
    let files = registry::reconcile(&mut config, &machine(2), false, &mut problems);
    let folders = &config["plugins"][IMAGES]["registry"]["config_path"];
    assert!(folders.as_str().unwrap().starts_with(REGISTRY_FOLDERS));
    assert!(
        problems.0[0]
            .message
            .contains("\"../up\" cannot name a registry")
    );
    let paths = files
        .iter()
        .map(|file| file.path.rsplit('/').nth(1).unwrap());
    assert_eq!(Vec::from_iter(paths), ["_default", "z.example"]);
    let super::super::Content::Text(hosts) = &files[0].content else {
        panic!()
    };
    assert!(hosts.find("z.example") < hosts.find("localhost"), "{hosts}");
    let capabilities = json!(["pull", "resolve"]);
    assert_eq!(
        text::parse(hosts).unwrap()["host"],
        json!({
            "https://z.example/v2/cache": {"capabilities": capabilities, "client": [["/c", "/k"]], "override_path": true},
            "http://localhost:5000": {"capabilities": capabilities},
        })
    );
}
