//! The habits that cannot work on this image. `docs/migration.md` has the same tables.

use std::sync::LazyLock;

use regex_lite::Regex;

use crate::bootstrap::input::traced::Traced;
use crate::bootstrap::problem::Place;

#[derive(Debug, PartialEq, Eq)]
pub struct Habit {
    pub replacement: &'static str,
    /// Whether the node then differs from what the user asked for. The others are only leftovers.
    pub loses_a_setting: bool,
    /// Files that this image lacks, and programs, which have no folder here.
    absent: &'static [&'static str],
}

const fn habit(
    loses_a_setting: bool,
    absent: &'static [&'static str],
    replacement: &'static str,
) -> Habit {
    Habit {
        replacement,
        loses_a_setting,
        absent,
    }
}

const CALCULATOR: Habit = habit(
    true,
    &["/etc/eks/max-pods-calculator.sh"],
    "`prefix_delegation` and `custom_networking` in the settings",
);
const POD_TABLE: Habit = habit(
    true,
    &["/etc/eks/eni-max-pods.txt"],
    "`--kubelet-extra-args --max-pods=N`, with `reserve_for_max_pods`",
);
pub const PATCH: Habit = habit(
    true,
    &[],
    "Flags, or a NodeConfig file in `/etc/eks/nodeadm.d/`",
);
const KUBELET_DROP_IN: Habit = habit(
    true,
    &[
        "/etc/systemd/system/kubelet.service.d/10-kubelet-args.conf",
        "/etc/systemd/system/kubelet.service.d/30-kubelet-extra-args.conf",
    ],
    "`--kubelet-extra-args`. Kubelet's arguments are in `/etc/eks/kubelet/environment`",
);
const CONTAINERD_TEMPLATE: Habit = habit(
    true,
    &["/etc/eks/containerd/containerd-config.toml"],
    "A file in `/etc/containerd/config.d/`. The old file is absent, though it is merged if you create it",
);
pub const EARLY_EDIT: Habit = habit(true, &[], "Edit them afterwards and restart kubelet");
const PAUSE_IMAGE: Habit = habit(
    false,
    &[
        "/etc/eks/containerd/sandbox-image.service",
        "/etc/systemd/system/sandbox-image.service",
        "/etc/eks/containerd/pull-sandbox-image.sh",
    ],
    "The image's own pinned pause image, which is imported again if it goes missing",
);
const AUTHENTICATOR: Habit = habit(true, &["aws-iam-authenticator"], "`gpu-node-agent token`");
const GPU_HELPER: Habit = habit(
    false,
    &[
        "/etc/eks/bootstrap-gpu.sh",
        "/etc/eks/bootstrap-gpu-nvidia.sh",
    ],
    "Nothing: the NVIDIA runtime is the default whenever it is installed",
);
const DOCKER: Habit = habit(
    false,
    &[
        "/etc/docker/daemon.json",
        "docker",
        "dockerd",
        "/etc/sysconfig/docker",
    ],
    "containerd; mirrors go in `/etc/containerd/certs.d/`",
);
const EXTRAS: Habit = habit(false, &["amazon-linux-extras"], "`dnf`");
const AL2_UNITS: Habit = habit(
    true,
    &[
        "/etc/eks/containerd/kubelet-containerd.service",
        "/etc/eks/iptables-restore.service",
    ],
    "A drop-in in `/etc/systemd/system/kubelet.service.d/`, or a unit of your own",
);
const AL2_TOOLS: Habit = habit(
    false,
    &[
        "/etc/eks/get-ecr-uri.sh",
        "/etc/eks/containerd/pull-image.sh",
        "mount-bpf-fs",
        "private-dns-name",
        "provider-id",
    ],
    "The AWS CLI, `imds` and `ctr`. The join mounts `/sys/fs/bpf` itself",
);
pub const NO_CALL: Habit = habit(
    false,
    &[],
    "Call `/etc/eks/bootstrap.sh` yourself, or give the values in a NodeConfig",
);
pub const NO_SHEBANG: Habit = habit(true, &[], "Start it with `#!/bin/bash`");

const NODEADM_UNITS: Habit = habit(
    false,
    &[],
    "`gpu-node-agent-config` and `gpu-node-agent-run`",
);
pub const EARLY_WAIT: Habit = habit(
    true,
    &[],
    "Call `nodeadm init` first. Until the GPU check is over, starting kubelet does nothing",
);
const NODEADM_CACHE: Habit = habit(
    true,
    &["/run/eks/nodeadm/config.json"],
    "`gpu-node-agent init --dry-run --output json`",
);
pub const CONFIG_CHECK: Habit = habit(false, &[], "`gpu-node-agent validate`");
pub const UNREAD_KUBELET_CONFIG: Habit = habit(false, &[], "`spec.kubelet.config`");

/// In the order of the tables.
const ALL: [&Habit; 20] = [
    &CALCULATOR,
    &POD_TABLE,
    &PATCH,
    &KUBELET_DROP_IN,
    &CONTAINERD_TEMPLATE,
    &EARLY_EDIT,
    &PAUSE_IMAGE,
    &AUTHENTICATOR,
    &GPU_HELPER,
    &DOCKER,
    &EXTRAS,
    &AL2_UNITS,
    &AL2_TOOLS,
    &NO_CALL,
    &NO_SHEBANG,
    &NODEADM_UNITS,
    &EARLY_WAIT,
    &NODEADM_CACHE,
    &CONFIG_CHECK,
    &UNREAD_KUBELET_CONFIG,
];

/// One use of a habit.
pub struct Found {
    pub habit: &'static Habit,
    pub cause: String,
    pub place: Place,
}

impl Habit {
    pub fn at(&'static self, place: &Place, cause: impl Into<String>) -> Found {
        Found {
            habit: self,
            cause: cause.into(),
            place: place.clone(),
        }
    }
}

impl Found {
    pub fn message(&self, consequence: &str) -> String {
        format!(
            "{}{consequence}. Replacement: {}",
            self.cause, self.habit.replacement
        )
    }
}

/// For a file or program that AL2 or nodeadm had.
pub fn absent(name: &str, place: &Place) -> Option<Found> {
    let habit = ALL.into_iter().find(|habit| habit.absent.contains(&name))?;
    Some(habit.at(place, format!("this image has no {name}")))
}

/// For a unit that is started, restarted or enabled.
pub fn started(unit: &str, place: &Place) -> Option<Found> {
    let (habit, state) = match unit.trim_end_matches(".service") {
        "docker" | "docker.socket" => (&DOCKER, "absent"),
        "sandbox-image" => (&PAUSE_IMAGE, "absent"),
        "iptables-restore" => (&AL2_UNITS, "absent"),
        "nodeadm-config" | "nodeadm-run" => (&NODEADM_UNITS, "masked"),
        _ => return None,
    };
    Some(habit.at(place, format!("the unit {unit} is {state} on this image")))
}

/// For a file that is written in vain, whatever it holds.
pub fn unread(path: &str, place: &Place) -> Option<Found> {
    let unit = path.strip_prefix("/etc/systemd/system/");
    let habit = match unit.and_then(|unit| Some(unit.split_once(".d/")?.0)) {
        Some(unit) => started(unit, place)?.habit,
        None => [&POD_TABLE, &DOCKER, &GPU_HELPER]
            .into_iter()
            .find(|habit| habit.absent.contains(&path))?,
    };
    Some(habit.at(place, format!("nothing on this image reads {path}")))
}

/// For the lines that are put into a file. Kubelet's variables work if `own_command` uses them.
pub fn in_lines(path: &str, content: &Traced, own_command: bool) -> Vec<Found> {
    static PATTERNS: LazyLock<[Regex; 4]> = LazyLock::new(|| {
        [
            r"\bKUBELET_(EXTRA_)?ARGS\b",
            r"\b(After|Before|Requires|Requisite|Wants|BindsTo|PartOf|WantedBy|RequiredBy) *=.*\b(nodeadm-(?:config|run)|sandbox-image)\b",
            r"sandbox.*\.dkr[.-]ecr",
            r"command: *\S*aws-iam-authenticator",
        ]
        .map(|pattern| Regex::new(pattern).expect("a valid pattern"))
    });
    let [variable, order, pause, authenticator] = &*PATTERNS;
    let is_kubelets = path.contains("/kubelet.service")
        || ["/etc/sysconfig/kubelet", "/etc/default/kubelet"].contains(&path);
    let judge = |(line, place): (&str, &Place)| {
        if is_kubelets
            && !own_command
            && let Some(name) = variable.find(line)
        {
            let cause = format!("kubelet's unit does not use {}", name.as_str());
            Some(KUBELET_DROP_IN.at(place, cause))
        } else if path.contains("/systemd/")
            && let Some(parts) = order.captures(line)
        {
            let mut found = started(&parts[2], place)?;
            found.cause += &format!(", so {}= cannot work with it", &parts[1]);
            Some(found)
        } else if path.contains("containerd") && pause.is_match(line) {
            Some(PAUSE_IMAGE.at(
                place,
                "containerd cannot pull a pause image from private ECR",
            ))
        } else if authenticator.is_match(line) {
            absent("aws-iam-authenticator", place)
        } else {
            None
        }
    };
    let code = content
        .lines()
        .filter(|line| !line.0.trim_start().starts_with('#'));
    code.filter_map(judge).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_migration_guide_lists_the_same_habits() {
        let link = Regex::new(r"\[([^]]*)\]\([^)]*\)").unwrap();
        let page = link.replace_all(include_str!("../../../../docs/migration.md"), "$1");
        let tables = page.split("| Habit | Replacement |\n|---|---|\n").skip(1);
        let rows = tables.flat_map(|table| table.lines().take_while(|row| !row.is_empty()));
        let rows: Vec<_> = rows.map(|row| row.split_once(" | ").unwrap()).collect();
        let documented = rows.iter().map(|row| row.1.trim_end_matches(" |"));
        assert_eq!(
            Vec::from_iter(documented),
            ALL.map(|habit| habit.replacement)
        );

        for ((what, _), habit) in rows.iter().zip(ALL) {
            if let Some(first) = habit.absent.first() {
                let name = first.rsplit('/').next().unwrap();
                assert!(what.contains(name), "{what} does not name {name}");
            }
        }
    }
}
