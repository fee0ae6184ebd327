//! Signalling a pod's containers from the node itself.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::Order;
use super::steps::Local;
use crate::cluster::Pod;
use crate::host::containers::{Runtime, Signal};
use crate::host::state::{self, Stored};
use crate::retry::Outage;

/// A pod is warned again when its time is cut by more than this.
const NEWS: SignedDuration = SignedDuration::from_mins(1);

/// What has been sent. Many programs take a second signal as "quit now", so
/// this outlives a crash of the agent.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Sent {
    /// The reason and the start of the drain that they were sent for.
    #[serde(default)]
    drain: Option<(String, Timestamp)>,
    /// By pod UID, the time that it was warned of.
    warned: BTreeMap<String, Timestamp>,
    /// Container IDs. Kubelet restarts what we stop, and the new ones get their turn.
    terminated: BTreeSet<String>,
    killed: BTreeSet<String>,
}

impl Stored for Sent {
    const FOLDER: &'static str = state::RUNTIME_FOLDER;
    const FILE: &'static str = "signals.json";
}

impl Sent {
    /// Whether this was left by the same drain. Either mark may have changed
    /// since: a cause may have joined or ended, or a disk may have lost the start.
    pub fn belongs_to(&self, order: &Order) -> bool {
        let drain = self.drain.as_ref();
        drain.is_none_or(|(reason, started)| {
            *started == order.started || *reason == order.reason.to_string()
        })
    }
}

pub struct Signaller<'a, R> {
    containers: &'a mut R,
    pub sent: Sent,
    outage: Outage,
}

impl<'a, R: Runtime> Signaller<'a, R> {
    pub fn new(containers: &'a mut R, sent: Sent) -> Self {
        Self {
            containers,
            sent,
            outage: Outage::new("signal containers"),
        }
    }

    /// Takes the steps that have not been taken yet, and says whether `sent` has changed.
    pub fn take(&mut self, order: &Order, mut steps: Vec<(&Pod, Local)>) -> bool {
        let drain = Some((order.reason.to_string(), order.started));
        let mut changed = std::mem::replace(&mut self.sent.drain, drain) != self.sent.drain;
        steps.retain(
            |(pod, step)| match (step, self.sent.warned.get_mut(&pod.uid)) {
                (Local::Warn(time), Some(old)) => {
                    // Time that is added later can be cut again.
                    changed |= *time > *old;
                    *old = *time.max(old);
                    *time + NEWS < *old
                }
                _ => true,
            },
        );
        if steps.is_empty() {
            return changed;
        }
        if let Err(error) = self.containers.refresh() {
            self.outage.failed(error);
        }
        let before = self.sent.clone();
        for (pod, step) in steps {
            self.take_one(pod, step);
        }
        changed || self.sent != before
    }

    fn take_one(&mut self, pod: &Pod, step: Local) {
        let (signal, mut done) = match step {
            Local::Terminate => (Signal::SIGTERM, Some(&mut self.sent.terminated)),
            Local::Kill => (Signal::SIGKILL, Some(&mut self.sent.killed)),
            Local::Warn(time) => {
                self.sent.warned.insert(pod.uid.clone(), time);
                let Some(signal) = pod.signal.as_deref().and_then(parse) else {
                    tracing::warn!(
                        pod = pod.title(),
                        signal = pod.signal,
                        "ignoring gpu-node-agent/signal; name one that can be caught, such as SIGUSR1"
                    );
                    return;
                };
                (signal, None)
            }
        };
        for container in self.containers.of_pod(&pod.uid) {
            // As under kubelet, sidecars keep serving while the others shut down.
            let spared = step == Local::Terminate && pod.sidecars.contains(&container.name);
            if spared
                || done
                    .as_ref()
                    .is_some_and(|done| done.contains(&container.id))
            {
                continue;
            }
            match self.containers.signal(container, signal) {
                Ok(true) => {
                    if let Some(done) = &mut done {
                        done.insert(container.id.clone());
                    }
                    tracing::info!(
                        step = "signal",
                        pod = pod.title(),
                        container = container.name,
                        signal = signal.as_str(),
                        "signalled a container"
                    );
                }
                Ok(false) => {}
                Err(error) => self.outage.failed(error),
            }
        }
    }
}

/// `SIGUSR1`, `usr1` or `10`, if a program can catch it.
fn parse(text: &str) -> Option<Signal> {
    let text = text.trim().to_uppercase();
    let signal = match text.parse::<i32>() {
        Ok(number) => Signal::try_from(number),
        Err(_) => format!("SIG{}", text.trim_start_matches("SIG")).parse(),
    };
    signal
        .ok()
        .filter(|signal| !matches!(signal, Signal::SIGKILL | Signal::SIGSTOP))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signal_is_read_as_people_write_it() {
        for text in ["SIGUSR1", "usr1", " sigusr1\n", "10"] {
            assert_eq!(parse(text), Some(Signal::SIGUSR1), "{text}");
        }
        for text in ["", "SIGKILL", "9", "STOP", "0", "-1", "checkpoint"] {
            assert_eq!(parse(text), None, "{text}");
        }
    }
}
