//! What the brake keeps in the cluster: a ticket on each Node that asks, and one tally for them all.
//!
//! Every write of either names what it replaces, so of two writers one wins. A node goes ahead alone
//! by writing that on a ticket that still has no answer, so it never overlooks a refusal.

use std::fmt;
use std::str::FromStr;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::object::{Object, Versioned, or_default};

/// The time for which a drain counts against the cap.
pub const WINDOW: SignedDuration = SignedDuration::from_mins(30);
pub const TALLY_NAMESPACE: &str = "kube-system";
pub const TALLY_NAME: &str = "gpu-node-agent-brake";
pub(super) const TALLY_KEY: &str = "tally.json";
const FORMAT: u32 = 1;
/// A percentage allows this many in however small a fleet.
const LEAST_CAP: usize = 2;

/// A node's request to be drained or repaired for its health, with the answer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ticket {
    /// When the node first asked. It tells this ticket from the node's others.
    pub asked: Timestamp,
    pub reason: String,
    pub state: Answer,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub boot: Option<String>,
    /// When the node was allowed to go ahead, or did so alone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub let_go_at: Option<Timestamp>,
    /// When this ticket's refusal put the brake on, if it did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub braked_at: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Answer {
    /// There is none yet.
    Asked,
    Waiting,
    Allowed,
    /// No controller gave one.
    Alone,
}

impl Answer {
    pub fn lets_go(self) -> bool {
        matches!(self, Self::Allowed | Self::Alone)
    }
}

impl Ticket {
    pub fn alone(&self, now: Timestamp) -> Self {
        Self {
            state: Answer::Alone,
            let_go_at: Some(now),
            ..self.clone()
        }
    }
}

/// `--max-health-drains`
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Limit {
    Count(u32),
    Percent(u32),
}

impl Limit {
    /// How many drains it allows in a fleet of this many agents.
    pub fn cap(self, agents: usize) -> usize {
        match self {
            Self::Count(count) => count as usize,
            Self::Percent(percent) => (agents * percent as usize / 100).max(LEAST_CAP),
        }
    }
}

impl FromStr for Limit {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let percent = text.trim().strip_suffix('%');
        match (percent.unwrap_or(text).trim().parse(), percent) {
            (Ok(0), _) => Err(
                "that would allow nothing, even after `fleet resume`; to have faults drain no node, set health.action = \"cordon\"",
            ),
            (Ok(count), None) => Ok(Self::Count(count)),
            (Ok(percent @ ..=100), Some(_)) => Ok(Self::Percent(percent)),
            _ => {
                Err("give a whole number, such as 5, or a whole percentage up to 100, such as 10%")
            }
        }
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Count(count) => write!(out, "{count}"),
            Self::Percent(percent) => write!(out, "{percent}%"),
        }
    }
}

/// One ticket, and when something was decided about it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub node: String,
    pub asked: Timestamp,
    pub at: Timestamp,
}

impl Entry {
    pub fn is_for(&self, node: &str, ticket: &Ticket) -> bool {
        self.node == node && self.asked == ticket.asked
    }
}

/// All that the controller's replicas share. It lives in a ConfigMap.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    /// `fleet resume` leaves it out, and so learns whether a controller runs.
    pub limit: Option<Limit>,
    /// The controller's `--gang-label`s, for `fleet rehearse`.
    #[serde(default)]
    pub gang_labels: Vec<String>,
    pub drains: Vec<Entry>,
    /// The refusal that put the brake on.
    pub refused: Option<Entry>,
    pub resumed: Option<Timestamp>,
}

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    format: u32,
    state: T,
}

impl Tally {
    pub fn recent_drains(&self, now: Timestamp) -> impl Iterator<Item = &Entry> {
        let is_recent = move |entry: &&Entry| now.duration_since(entry.at) < WINDOW;
        self.drains.iter().filter(is_recent)
    }

    pub(super) fn text(&self) -> String {
        let envelope = Envelope {
            format: FORMAT,
            state: self,
        };
        serde_json::to_string_pretty(&envelope).unwrap_or_default()
    }
}

/// The ConfigMap.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredTally {
    /// Its `resourceVersion`.
    pub version: String,
    /// `None` if it is damaged, or in a newer format.
    pub tally: Option<Tally>,
}

#[derive(Deserialize)]
pub(super) struct Fields {
    metadata: super::node_view::Metadata,
    #[serde(default, deserialize_with = "or_default")]
    data: std::collections::BTreeMap<String, String>,
}

impl Object for StoredTally {
    const PATH: &str = "/api/v1/namespaces/kube-system/configmaps";
    type Fields = Fields;

    fn of(Fields { metadata, data }: Fields) -> Versioned<Self> {
        let version = metadata.resource_version;
        let object = Self {
            version: version.clone(),
            tally: data.get(TALLY_KEY).map_or(Some(Tally::default()), read),
        };
        Versioned { version, object }
    }
}

fn read(text: impl AsRef<str>) -> Option<Tally> {
    let envelope: Envelope<Tally> = serde_json::from_str(text.as_ref()).ok()?;
    (envelope.format == FORMAT).then_some(envelope.state)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_is_read_as_people_type_it() {
        let cap = |text: &str, agents| text.parse::<Limit>().map(|limit| limit.cap(agents)).ok();
        assert_eq!(cap("10%", 10), Some(2));
        assert_eq!(cap(" 10 % ", 59), Some(5));
        assert_eq!(cap("1\r", 5000), Some(1));
        assert_eq!(cap("100%", 7), Some(7));
        for text in [
            "", "%", "0", "0%", "-1", "101%", "2.5%", "0.1", "ten", "5%%",
        ] {
            assert_eq!(cap(text, 100), None, "{text}");
        }
    }

    #[test]
    fn the_formats_are_stable() {
        let tally = r#"{"format":1,"state":{"limit":{"percent":10},"resumed":null,
            "drains":[{"node":"a","asked":"2027-01-15T08:00:00Z","at":"2027-01-15T08:00:01Z"}],
            "refused":{"node":"b","asked":"2027-01-15T08:00:02Z","at":"2027-01-15T08:00:03Z"}}}"#;
        let opened = read(tally).unwrap();
        assert_eq!(opened.limit, Some(Limit::Percent(10)));
        assert_eq!(read(opened.text()), Some(opened.clone()));
        assert_eq!(read(tally.replace("\"format\":1", "\"format\":2")), None);

        let ticket = r#"{"asked":"2027-01-15T08:00:02Z","reason":"GpuLost","state":"waiting"}"#;
        let ticket: Ticket = serde_json::from_str(ticket).unwrap();
        assert!(opened.refused.unwrap().is_for("b", &ticket) && !ticket.state.lets_go());
    }
}
