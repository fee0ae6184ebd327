//! How much time an Auto Scaling group grants an instance that it has chosen to let go.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::drain::{Deadline, HoldLimit};

/// How long pods hold while the group is asked whether anything holds the instance.
const ASKING_TIME: Duration = Duration::from_secs(5);

/// The group's termination hooks. Where there are several, the shortest times count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupHooks {
    pub ours: Option<HookLimits>,
    /// The timeout of those that the settings do not name.
    pub others: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HookLimits {
    /// Since the last heartbeat.
    pub heartbeat: Duration,
    /// In all.
    pub total: Duration,
}

/// Auto Scaling's definite answers. A throttled or failed call is none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HookAnswer {
    Found(GroupHooks),
    LookupDenied,
    /// These three answer a heartbeat.
    Renewed,
    NotWaiting,
    Refused,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ScaleIn {
    hooks: Option<GroupHooks>,
    lookup_denied: bool,
    /// The hook's timer started no sooner than this.
    renewed: Option<Timestamp>,
    was_held: bool,
    was_refused: bool,
}

impl ScaleIn {
    /// Takes in an answer about the scale-in that began at `since`. Returns the time at
    /// which the instance is now known to go at the latest.
    pub fn hear(
        &mut self,
        answer: HookAnswer,
        since: Timestamp,
        now: Timestamp,
    ) -> Option<Timestamp> {
        match answer {
            HookAnswer::Found(hooks) => self.hooks = Some(hooks),
            HookAnswer::LookupDenied => self.lookup_denied = true,
            HookAnswer::Renewed => (self.renewed, self.was_held) = (Some(now), true),
            HookAnswer::NotWaiting if self.was_held => {
                self.hooks.get_or_insert_default().ours = None
            }
            HookAnswer::NotWaiting => self.renewed = Some(now),
            HookAnswer::Refused => self.was_refused = true,
        }
        self.was_refused &= answer != HookAnswer::Renewed;
        match self.hooks? {
            GroupHooks {
                ours: Some(limits), ..
            } if answer == HookAnswer::Refused => {
                Some(self.renewed.unwrap_or(since) + limits.heartbeat)
            }
            GroupHooks {
                ours: Some(limits), ..
            } => Some(since + limits.total),
            GroupHooks {
                others: Some(_), ..
            } => None,
            GroupHooks { .. } => Some(since),
        }
    }

    /// What limits holds where no hook of ours grants the deadline. A hook that the
    /// settings name is taken to hold the instance until the group says otherwise.
    pub fn hold_limit(
        &self,
        names_a_hook: bool,
        since: Timestamp,
        asking_since: Timestamp,
    ) -> Option<HoldLimit> {
        match self.hooks {
            Some(GroupHooks { ours: Some(_), .. }) => None,
            Some(GroupHooks { others, .. }) => others.map(|timeout| {
                HoldLimit::Within(Deadline {
                    at: since + timeout,
                    since,
                })
            }),
            None if names_a_hook && !self.was_refused => None,
            None if self.lookup_denied => Some(HoldLimit::Until(since)),
            None => Some(HoldLimit::Until(asking_since.max(since) + ASKING_TIME)),
        }
    }
}
