//! Telling a pod's owner when the signal that it asks for would do no good.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use crate::cluster::events::{EventQueue, EventReason};
use crate::cluster::{Pod, PodList};
use crate::host::containers::Runtime;

/// Time for a program to load and to set its handlers.
const START_UP: SignedDuration = SignedDuration::from_mins(2);

/// By pod UID, the start of the containers that have been checked.
#[derive(Default)]
pub struct Handlers(BTreeMap<String, Timestamp>);

impl Handlers {
    /// Checks the pods that have had their time to start, and says when the next one has.
    pub fn check(
        &mut self,
        runtime: &mut impl Runtime,
        pods: &PodList,
        events: &EventQueue,
        now: Timestamp,
    ) -> Option<Duration> {
        self.0.retain(|uid, _| pods.by_uid.contains_key(uid));
        let mut next = None;
        for pod in pods
            .by_uid
            .values()
            .filter(|pod| !pod.stays && pod.deleted_by.is_none())
        {
            let Some(started) = pod
                .started
                .filter(|time| self.0.get(&pod.uid) != Some(time))
            else {
                continue;
            };
            let left = START_UP.saturating_sub(now.duration_since(started));
            if left.is_positive() {
                next = next.into_iter().chain([left.unsigned_abs()]).min();
                continue;
            }
            self.0.insert(pod.uid.clone(), started);
            if let Some(problem) = runtime.refresh().ok().and_then(|()| problem(runtime, pod)) {
                report(events, pod, "will not hear of a drain", &problem);
            }
        }
        next
    }
}

pub fn check_at_signal(runtime: &impl Runtime, pod: &Pod, events: &EventQueue) {
    if let Some(problem) = problem(runtime, pod) {
        report(events, pod, "has not heard of the drain", &problem);
    }
}

fn report(events: &EventQueue, pod: &Pod, outcome: &str, problem: &str) {
    let title = pod.title();
    tracing::warn!(
        step = "unhandled",
        pod = title,
        signal = pod.signal,
        "{title} {outcome}: {problem}"
    );
    events.add_for_pod(
        &pod.id(),
        EventReason::SignalNotHandled,
        outcome,
        format!("The pod {outcome}: {problem}"),
    );
}

/// With its remedy.
fn problem(runtime: &impl Runtime, pod: &Pod) -> Option<String> {
    let typed = pod.signal.as_deref()?;
    let Some(signal) = pod.wanted_signal() else {
        return Some(format!(
            "gpu-node-agent/signal is {typed:?}. Name a signal that can be caught, such as SIGTERM"
        ));
    };
    let running = runtime
        .of_pod(&pod.uid)
        .filter_map(|it| Some((&*it.name, runtime.handles(it, signal)?)));
    let (meant, others): (Vec<_>, Vec<_>) = running.partition(|(name, _)| pod.signals(name));
    let names = |containers: &[(&str, bool)]| {
        Vec::from_iter(containers.iter().map(|(name, _)| *name)).join(", ")
    };
    if meant.is_empty() && !others.is_empty() {
        return Some(format!(
            "gpu-node-agent/signal-containers names none of its running containers. Choose from: {}",
            names(&others)
        ));
    }
    (!meant.is_empty() && !meant.iter().any(|(_, handles)| *handles)).then(|| {
        format!(
            "the main process of {} has no handler for {signal}. Add one, start the program with `exec` \
             if a shell runs it, or change gpu-node-agent/signal to one that it handles; torchrun passes on SIGTERM",
            names(&meant)
        )
    })
}
