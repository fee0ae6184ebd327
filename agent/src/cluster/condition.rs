//! A Node's conditions.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// The API server refuses longer messages in newer Events.
const MESSAGE_LIMIT: usize = 1000;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Condition {
    #[serde(rename = "type")]
    pub name: String,
    pub status: ConditionStatus,
    pub reason: String,
    pub message: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum ConditionStatus {
    True,
    False,
    #[default]
    #[serde(other)]
    Unknown,
}

impl Condition {
    /// Whether one of these conditions already says the same.
    pub fn is_among(&self, shown: &[Self]) -> bool {
        shown.iter().any(|old| {
            (&old.name, old.status, &old.reason) == (&self.name, self.status, &self.reason)
                && old.message == shorten(&self.message)
        })
    }

    /// As an item of a strategic merge patch. Node repair counts from the
    /// transition time, so only a new status moves it.
    pub(super) fn following(&self, shown: &[Self]) -> Value {
        let now = json!(format!("{:.0}", Timestamp::now()));
        let mut item = json!(self);
        item["message"] = json!(shorten(&self.message));
        if !shown
            .iter()
            .any(|old| (&old.name, old.status) == (&self.name, self.status))
        {
            item["lastTransitionTime"] = now.clone();
        }
        item["lastHeartbeatTime"] = now;
        item
    }
}

pub(super) fn shorten(message: &str) -> &str {
    &message[..message.floor_char_boundary(MESSAGE_LIMIT)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_new_status_restarts_the_time_that_node_repair_counts() {
        let condition = |status, reason: &str| Condition {
            name: "AcceleratedHardwareReady".into(),
            status,
            reason: reason.into(),
            message: String::new(),
        };
        let old = [condition(ConditionStatus::False, "GpuLost")];
        let restarts = |new: Condition| new.following(&old)["lastTransitionTime"].is_string();
        assert!(!restarts(condition(
            ConditionStatus::False,
            "RowRemapFailed"
        )));
        assert!(restarts(condition(ConditionStatus::True, "GpuLost")));
    }
}
