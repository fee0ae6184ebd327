//! What `/proc` says of another process.

use nix::libc::pid_t;
use nix::sys::signal::Signal;

use super::Root;

/// These take every signal, only to pass it on to their first child.
const FORWARDERS: [&str; 5] = [
    "tini",
    "tini-static",
    "dumb-init",
    "docker-init",
    "catatonit",
];
const UID_LENGTH: usize = 36;

fn read(root: &Root, pid: pid_t, file: &str) -> Option<String> {
    root.read_text(format!("/proc/{pid}/{file}")).ok()?
}

pub fn is_in_container(root: &Root, pid: pid_t, id: &str) -> bool {
    read(root, pid, "cgroup").is_some_and(|cgroups| cgroups.contains(id))
}

/// The UID of the pod that the process runs in.
pub fn pod_of(root: &Root, pid: pid_t) -> Option<String> {
    let cgroups = read(root, pid, "cgroup")?;
    // The first is kubelet's. A pod that makes cgroups of its own names those below it as it likes.
    let (_, below) = cgroups.split_once("kubepods")?;
    below.split('/').find_map(|name| {
        let (_, uid) = name.trim_end_matches(".slice").rsplit_once("pod")?;
        let is_uid = uid.len() == UID_LENGTH
            && uid
                .chars()
                .all(|it| it.is_ascii_hexdigit() || "-_".contains(it));
        is_uid.then(|| uid.replace('_', "-"))
    })
}

/// Whether the process catches the signal, or blocks it to wait for it. `None` if it has ended.
pub fn handles(root: &Root, pid: pid_t, signal: Signal) -> Option<bool> {
    let status = read(root, pid, "status")?;
    let field = |name| {
        status
            .lines()
            .find_map(|line| Some(line.strip_prefix(name)?.trim()))
    };
    field("State:").filter(|state| !state.starts_with('Z'))?;
    if FORWARDERS.contains(&field("Name:")?) {
        let children = read(root, pid, &format!("task/{pid}/children"));
        let child = children.and_then(|list| list.split_whitespace().next()?.parse().ok());
        return child
            .and_then(|child| handles(root, child, signal))
            .or(Some(true));
    }
    let mask = |name| u64::from_str_radix(field(name)?, 16).ok();
    Some((mask("SigCgt:")? | mask("SigBlk:")?) >> (signal as i32 - 1) & 1 == 1)
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_handler_is_seen_in_a_real_process() {
        let mut command = Command::new("sh");
        let command = command.args(["-c", "trap : USR1; echo; read line"]);
        let mut shell = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        BufReader::new(shell.stdout.take().unwrap())
            .read_line(&mut String::new())
            .unwrap();
        let (root, pid) = (Root::new(None), shell.id() as pid_t);
        let seen = [Signal::SIGUSR1, Signal::SIGUSR2].map(|signal| handles(&root, pid, signal));
        shell.wait().unwrap();
        assert_eq!(seen, [Some(true), Some(false)]);
        assert_eq!(handles(&root, pid, Signal::SIGUSR1), None);
    }

    #[test]
    fn behind_an_init_it_is_the_child_that_counts() {
        let folder = tempfile::tempdir().unwrap();
        let root = Root::new(Some(folder.path().into()));
        let status = |name, blocked, caught| {
            format!("Name:\t{name}\nState:\tS (sleeping)\nSigBlk:\t{blocked}\nSigCgt:\t{caught}\n")
        };
        root.write(
            "/proc/1/status",
            status("tini", "fffffffe7fcbfa07", "0"),
            0o644,
        )
        .unwrap();
        root.write("/proc/1/task/1/children", "7 9 ", 0o644)
            .unwrap();
        root.write(
            "/proc/7/status",
            status("torchrun", "0", "0000000100004007"),
            0o644,
        )
        .unwrap();
        let seen = [Signal::SIGTERM, Signal::SIGUSR1].map(|signal| handles(&root, 1, signal));
        assert_eq!(seen, [Some(true), Some(false)]);
    }

    #[test]
    fn a_pod_is_found_under_either_cgroup_driver() {
        let folder = tempfile::tempdir().unwrap();
        let root = Root::new(Some(folder.path().into()));
        let (uid, other) = (
            "0b5f3a52-6c1e-4d0a-9a51-7f2c8e9d1a34",
            "ffffffff-6c1e-4d0a-9a51-7f2c8e9d1a34",
        );
        let slice = uid.replace('-', "_");
        for (cgroup, pod) in [
            (
                format!(
                    "0::/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{slice}.slice/cri-containerd-1f.scope\n"
                ),
                Some(uid),
            ),
            (
                format!("0::/kubepods.slice/kubepods-pod{slice}.slice/cri-containerd-1f.scope\n"),
                Some(uid),
            ),
            (
                format!("4:memory:/kubepods/besteffort/pod{uid}/1f/kubepods/pod{other}/2e\n"),
                Some(uid),
            ),
            (
                "0::/system.slice/nvidia-persistenced.service\n".into(),
                None,
            ),
        ] {
            root.write("/proc/5/cgroup", &cgroup, 0o644).unwrap();
            assert_eq!(pod_of(&root, 5).as_deref(), pod, "{cgroup}");
        }
    }
}
