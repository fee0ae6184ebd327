//! What the controller writes on a pod whose gang is going, and that pod's node acts on.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::host::clock::is_plausible;

const FORMAT: u32 = 1;
const SIZE_LIMIT: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GangOrder {
    /// The member that was told or stopped first, and its node.
    pub source: String,
    pub source_uid: String,
    pub node: String,
    pub reason: String,
    /// The deadline that it was told, if it was. Only then do the others get their signals.
    pub deadline: Option<Timestamp>,
    /// When that happened. No pod that is younger belongs to a gang that was stopped.
    pub since: Timestamp,
    /// It has been stopped, so the others go now.
    pub stop: bool,
}

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    format: u32,
    /// The UID of the pod that it is for, since a copy of a pod copies its annotations.
    pod: String,
    #[serde(flatten)]
    order: T,
}

impl GangOrder {
    pub(super) fn read(text: &str, uid: &str) -> Option<Self> {
        let text = Some(text).filter(|text| text.len() <= SIZE_LIMIT)?;
        let Envelope::<Self> { format, pod, order } = serde_json::from_str(text).ok()?;
        let is_sound = order
            .deadline
            .iter()
            .chain([&order.since])
            .all(is_plausible);
        (format == FORMAT && pod == uid && is_sound).then_some(order)
    }

    pub(super) fn text(&self, uid: &str) -> String {
        let envelope = Envelope {
            format: FORMAT,
            pod: uid.into(),
            order: self,
        };
        serde_json::json!(envelope).to_string()
    }

    /// What the pod's own annotations are to say.
    pub fn told(&self) -> Option<(String, Timestamp)> {
        self.deadline.map(|time| (self.reason.clone(), time))
    }

    /// Why the pod with this UID has to go, for its owner.
    pub fn cause(&self, uid: &str) -> String {
        let Self {
            source,
            node,
            reason,
            ..
        } = self;
        let place = if node.is_empty() {
            String::new()
        } else {
            format!(" on {node}")
        };
        match self.source_uid == uid {
            true => format!("{reason}{place}"),
            false => format!("{reason}{place}, which hit {source} of the same gang"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WRITTEN: &str = r#"{"format":1,"pod":"u","source":"train-0","source_uid":"s","node":"n","reason":"spot_interruption",
        "deadline":"2027-03-02T10:01:24Z","since":"2027-03-02T10:00:00Z","stop":false}"#;

    #[test]
    fn an_order_counts_only_on_its_own_pod_and_in_a_known_format() {
        let order = GangOrder::read(WRITTEN, "u").unwrap();
        assert_eq!(GangOrder::read(&order.text("v"), "v"), Some(order));
        assert_eq!(GangOrder::read(WRITTEN, "a copy"), None);
        for (part, other) in [
            ("\"format\":1", "\"format\":2"),
            ("2027-03-02T10:01:24Z", "9999-12-30T00:00:00Z"),
            ("train-0", &"x".repeat(SIZE_LIMIT)),
            ("}", ""),
        ] {
            assert_eq!(
                GangOrder::read(&WRITTEN.replace(part, other), "u"),
                None,
                "{other}"
            );
        }
    }
}
