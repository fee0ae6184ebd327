//! Containers' main processes, found in containerd's own state, so that they
//! can be signalled while the API server is out of reach.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;

use anyhow::{Context, Result, ensure};
use nix::libc;
pub use nix::sys::signal::Signal;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open, pidfd_send_signal};
use serde::Deserialize;

use super::{Root, process};

const TASKS: &str = "/run/containerd/io.containerd.runtime.v2.task/k8s.io";
/// A spec holds the container's environment, which the kernel limits to a few MiB.
const SPEC_LIMIT: u64 = 16 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Container {
    pub id: String,
    pub name: String,
    pub pod_uid: String,
}

/// What a drain needs of the container runtime.
pub trait Runtime {
    /// Finds the containers that exist now.
    fn refresh(&mut self) -> Result<()>;
    fn of_pod<'a>(&'a self, uid: &'a str) -> impl Iterator<Item = &'a Container>;
    /// Signals the container's main process, and says whether it has one.
    fn signal(&self, container: &Container, signal: Signal) -> Result<bool>;
    /// Whether the signal would reach a handler; `None` if the container has no process.
    fn handles(&self, container: &Container, signal: Signal) -> Option<bool>;
}

/// containerd's containers. Each one's spec is read only once.
pub struct Containers {
    root: Root,
    /// `None` for a pod's sandbox.
    known: BTreeMap<String, Option<Container>>,
}

#[derive(Deserialize)]
struct Spec {
    #[serde(default)]
    annotations: BTreeMap<String, String>,
}

impl Containers {
    pub fn new(root: &Root) -> Self {
        Self {
            root: root.clone(),
            known: BTreeMap::new(),
        }
    }

    fn spec(&self, id: &str) -> Option<Spec> {
        let spec = self
            .root
            .read(format!("{TASKS}/{id}/config.json"), SPEC_LIMIT)
            .ok()??;
        serde_json::from_slice(&spec).ok()
    }

    fn main_process(&self, container: &Container) -> Result<Option<libc::pid_t>> {
        let pid = self
            .root
            .read_text(format!("{TASKS}/{}/init.pid", container.id))?;
        let pid = pid.map(|pid| pid.trim().parse()).transpose();
        pid.context("containerd's init.pid holds no process ID")
    }
}

impl Runtime for Containers {
    fn refresh(&mut self) -> Result<()> {
        let ids = self.root.list(TASKS)?;
        self.known.retain(|id, _| ids.binary_search(id).is_ok());
        for id in ids {
            // A spec that is still being written is read on a later call.
            if !self.known.contains_key(&id)
                && let Some(spec) = self.spec(&id)
            {
                self.known.insert(id.clone(), container(id, spec));
            }
        }
        Ok(())
    }

    fn of_pod<'a>(&'a self, uid: &'a str) -> impl Iterator<Item = &'a Container> {
        self.known
            .values()
            .flatten()
            .filter(move |container| container.pod_uid == uid)
    }

    fn signal(&self, container: &Container, signal: Signal) -> Result<bool> {
        ensure!(
            self.root.is_live(),
            "no process is signalled under a root folder"
        );
        let Some(pid) = self.main_process(container)? else {
            return Ok(false);
        };
        // The handle is taken first: were the ID reused after the check below,
        // the handle would still name the dead process and not the new one.
        let handle = match open(pid) {
            Err(Errno::SRCH) => return Ok(false),
            handle => handle.context("cannot open the process")?,
        };
        if !process::is_in_container(&self.root, pid, &container.id) {
            return Ok(false);
        }
        match send(&handle, signal) {
            Err(Errno::SRCH) => Ok(false),
            sent => sent
                .map(|()| true)
                .with_context(|| format!("cannot send {signal}")),
        }
    }

    fn handles(&self, container: &Container, signal: Signal) -> Option<bool> {
        let pid = self.main_process(container).ok()??;
        let pid =
            Some(pid).filter(|&pid| process::is_in_container(&self.root, pid, &container.id))?;
        process::handles(&self.root, pid, signal)
    }
}

fn container(id: String, mut spec: Spec) -> Option<Container> {
    let mut take = |key: &str| spec.annotations.remove(&format!("io.kubernetes.cri.{key}"));
    take("container-type").filter(|kind| kind == "container")?;
    Some(Container {
        id,
        name: take("container-name")?,
        pod_uid: take("sandbox-uid")?,
    })
}

fn open(pid: libc::pid_t) -> rustix::io::Result<OwnedFd> {
    let pid = Pid::from_raw(pid.max(0)).ok_or(Errno::INVAL)?;
    pidfd_open(pid, PidfdFlags::empty())
}

fn send(process: &OwnedFd, signal: Signal) -> rustix::io::Result<()> {
    let signal = rustix::process::Signal::from_named_raw(signal as libc::c_int);
    pidfd_send_signal(process, signal.ok_or(Errno::INVAL)?)
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    #[test]
    fn a_handle_signals_its_own_process_for_as_long_as_that_lives() {
        let mut child = std::process::Command::new("sleep")
            .arg("60")
            .spawn()
            .unwrap();
        let handle = open(child.id() as libc::pid_t).unwrap();
        send(&handle, Signal::SIGUSR1).unwrap();
        assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGUSR1));
        for signal in Signal::iterator() {
            assert_eq!(send(&handle, signal), Err(Errno::SRCH), "{signal}");
        }
        for pid in [0, -1] {
            assert_eq!(open(pid).err(), Some(Errno::INVAL));
        }
    }

    #[test]
    fn a_pod_has_its_own_containers_and_not_its_sandbox() {
        let folder = tempfile::tempdir().unwrap();
        let root = Root::new(Some(folder.path().to_owned()));
        for (id, kind, uid) in [
            ("a", "container", "ours"),
            ("b", "sandbox", "ours"),
            ("c", "container", "theirs"),
        ] {
            let spec = serde_json::json!({ "annotations": {
                "io.kubernetes.cri.container-type": kind,
                "io.kubernetes.cri.container-name": "main",
                "io.kubernetes.cri.sandbox-uid": uid,
            }});
            root.write(format!("{TASKS}/{id}/config.json"), spec.to_string(), 0o644)
                .unwrap();
        }
        let mut containers = Containers::new(&root);
        containers.refresh().unwrap();
        assert_eq!(
            containers
                .of_pod("ours")
                .map(|container| &container.id)
                .collect::<Vec<_>>(),
            ["a"]
        );

        std::fs::remove_dir_all(root.path(format!("{TASKS}/a"))).unwrap();
        containers.refresh().unwrap();
        assert_eq!(containers.of_pod("ours").count(), 0);
    }
}
