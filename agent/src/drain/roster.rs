//! Which pods a drain waits for. Pure.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::cluster::{Pod, PodList};
use crate::host::state::{self, Stored};

/// Kubelet needs some seconds past a pod's grace to remove it.
const STUCK_AFTER: SignedDuration = SignedDuration::from_mins(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It has to go, and the drain waits for it.
    Leaving,
    /// It belongs to the node.
    Staying,
    /// Its containers have ended. It stays for its logs, or for a finalizer.
    Ended,
    /// It is still Terminating, long past its grace.
    Stuck,
    /// It replaces a pod that was stopped here, so stopping it would only bring another.
    Returned,
}

impl Role {
    /// In a drain, [`Stopped::role_of`] knows more.
    pub fn of(pod: &Pod, now: Timestamp) -> Self {
        match pod.deleted_by {
            _ if pod.stays => Self::Staying,
            None if pod.finished => Self::Ended,
            Some(_) if pod.finished && pod.has_finalizers => Self::Ended,
            Some(end) if now >= end + STUCK_AFTER => Self::Stuck,
            _ => Self::Leaving,
        }
    }
}

/// The workloads whose pods this drain has begun to stop.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Stopped(BTreeMap<String, Workload>);

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Workload {
    /// How often its pods have been stopped, counting all that were there together as once.
    rounds: u8,
    /// The UIDs of those that were there in the last round.
    pods: Vec<String>,
    cordoned: bool,
}

impl Stored for Stopped {
    const FOLDER: &'static str = state::RUNTIME_FOLDER;
    const FILE: &'static str = "stopped.json";
}

impl Stopped {
    pub fn role_of(&self, pod: &Pod, pods: &PodList, now: Timestamp) -> Role {
        match Role::of(pod, now) {
            Role::Leaving if !pod.finished && self.has_returned(pod, pods) => Role::Returned,
            role => role,
        }
    }

    fn has_returned(&self, pod: &Pod, pods: &PodList) -> bool {
        // A pod that does not tolerate the cordon may only have raced it. If it
        // comes yet again, its template names this node, or there is no cordon.
        let rounds = if pod.tolerates_cordon { 1 } else { 2 };
        let has_left = |uid| {
            pods.by_uid
                .get(uid)
                .is_none_or(|pod| pod.deleted_by.is_some() || pod.finished)
        };
        self.0.get(&pod.workload()).is_some_and(|workload| {
            workload.rounds >= rounds
                && !workload.pods.contains(&pod.uid)
                && workload.pods.iter().any(has_left)
        })
    }

    /// Notes that this pod is being asked to go, and says whether that is news.
    pub fn add(&mut self, pod: &Pod, pods: &PodList, cordoned: bool) -> bool {
        let key = pod.workload();
        let earlier = self.0.get(&key);
        if pod.finished || earlier.is_some_and(|workload| workload.pods.contains(&pod.uid)) {
            return false;
        }
        let is_alone = pod.controller.is_none() && pod.name_prefix.is_none();
        let uids = match is_alone {
            true => vec![pod.uid.clone()],
            false => {
                let siblings = pods.by_uid.values().filter(|other| other.workload() == key);
                siblings.map(|sibling| sibling.uid.clone()).collect()
            }
        };
        let workload = Workload {
            rounds: earlier.map_or(1, |workload| workload.rounds.saturating_add(1)),
            pods: uids,
            cordoned: cordoned || pod.tolerates_cordon,
        };
        self.0.insert(key, workload);
        true
    }

    /// What came back only for want of a cordon is worth stopping again.
    pub fn cordon_is_placed(&mut self) {
        self.0.retain(|_, workload| workload.cordoned);
    }
}
