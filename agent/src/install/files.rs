//! Everything that `install` puts on a node, as plain data.

use std::collections::BTreeMap;

use crate::bootstrap;
use crate::host::systemd::{RUN_UNIT, WATCH_UNIT};

/// Where the files that ours displace are kept, under their own paths. It is not in
/// the state folder, which an image build clears.
pub const STOCK: &str = "/usr/lib/gpu-node-agent/stock";
/// Tells a script of ours, of any version and however edited, from the stock one.
pub const SIGNATURE: &str = "# Written by `gpu-node-agent install`.";

/// `/etc/systemd/system` stays free for the operator's own masks and overrides.
pub const OUR_UNITS: &str = "/usr/lib/systemd/system";
pub const LOCAL_UNITS: &str = "/etc/systemd/system";

const CONFIG_UNIT: &str = "gpu-node-agent-config.service";
/// nodeadm's units, each with ours that takes its place. Its boot hook and
/// udev-net-manager stay: they set up the network.
pub const MASKED: [(&str, &str); 2] = [
    ("nodeadm-run.service", RUN_UNIT),
    ("nodeadm-config.service", CONFIG_UNIT),
];
const AFTER_USER_SCRIPTS: &str = include_str!("../../units/run-after-user-scripts.conf");

const UNITS: [(&str, &str); 3] = [
    (
        CONFIG_UNIT,
        include_str!("../../units/gpu-node-agent-config.service"),
    ),
    (
        RUN_UNIT,
        include_str!("../../units/gpu-node-agent-run.service"),
    ),
    (
        WATCH_UNIT,
        include_str!("../../units/gpu-node-agent-watch.service"),
    ),
];

#[derive(Debug, PartialEq, Eq)]
pub enum Content {
    Text(String),
    Script(&'static str),
    Link(String),
}

/// Whose a path is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claim {
    Ours,
    /// The stock image's: its file is set aside, and comes back on `uninstall`.
    Displaced,
    /// The user's to edit: written only if absent, and removed only if unchanged.
    Seeded,
}

#[derive(Debug)]
pub struct File {
    pub path: String,
    pub content: Content,
    pub claim: Claim,
}

/// In the order of installing. The stock units go last, and come back first, so that
/// an interrupted run never leaves a node with nothing to join it.
pub fn all(drop_ins: BTreeMap<String, String>) -> Vec<File> {
    let mut files = Vec::new();
    let mut add = |claim, path: &str, content| {
        let path = path.to_owned();
        files.push(File {
            path,
            content,
            claim,
        });
    };
    for (name, text) in UNITS {
        let path = format!("{OUR_UNITS}/{name}");
        add(Claim::Ours, &path, Content::Text(text.to_owned()));
        for target in wanted_by(text) {
            let link = format!("{LOCAL_UNITS}/{target}.wants/{name}");
            add(Claim::Ours, &link, Content::Link(path.clone()));
        }
    }
    let path = format!("{OUR_UNITS}/{}", bootstrap::AFTER_USER_SCRIPTS);
    add(
        Claim::Ours,
        &path,
        Content::Text(AFTER_USER_SCRIPTS.to_owned()),
    );
    for (path, text) in drop_ins {
        add(Claim::Ours, &path, Content::Text(text));
    }
    let catalog = include_str!("../../units/gpu-node-agent.catalog");
    let path = "/usr/lib/systemd/catalog/gpu-node-agent.catalog";
    add(Claim::Ours, path, Content::Text(catalog.to_owned()));
    let seed = Content::Text(bootstrap::kubelet_config_seed());
    add(Claim::Seeded, bootstrap::KUBELET_CONFIG_SEED_PATH, seed);
    for (path, script) in [
        ("/etc/eks/bootstrap.sh", include_str!("files/bootstrap.sh")),
        ("/usr/bin/nodeadm", include_str!("files/nodeadm")),
    ] {
        add(Claim::Displaced, path, Content::Script(script));
    }
    let gate = include_str!("../../units/kubelet-after-gpu-check.conf");
    let path = format!("{OUR_UNITS}/kubelet.service.d/gpu-node-agent.conf");
    add(Claim::Ours, &path, Content::Text(gate.to_owned()));
    for (name, _) in MASKED {
        let mask = Content::Link("/dev/null".to_owned());
        add(Claim::Displaced, &format!("{LOCAL_UNITS}/{name}"), mask);
    }
    files
}

/// What we ship for each of our units.
pub fn unit_texts() -> impl Iterator<Item = (&'static str, &'static str)> {
    UNITS.into_iter().chain([(RUN_UNIT, AFTER_USER_SCRIPTS)])
}

fn wanted_by(unit: &str) -> impl Iterator<Item = &str> {
    let lines = unit.lines();
    let lists = lines.filter_map(|line| line.strip_prefix("WantedBy="));
    lists.flat_map(str::split_whitespace)
}
