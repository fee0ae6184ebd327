//! A notice, whichever way it came.

use std::fmt;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Deserializer, Serialize};

use crate::host::clock::is_plausible;
use crate::settings::notice_kind::Kind;

/// What EC2 gives a spot instance that is terminated or stopped.
pub const SPOT_NOTICE: SignedDuration = SignedDuration::from_mins(2);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Notice {
    pub kind: Kind,
    /// Tells maintenance events apart. An instance has one of each other kind at most.
    #[serde(
        default,
        deserialize_with = "read_plain",
        skip_serializing_if = "String::is_empty"
    )]
    pub id: String,
    /// AWS's own word for what will happen, such as `terminate` or `system-reboot`.
    #[serde(default, deserialize_with = "read_plain")]
    pub detail: String,
    pub deadline: Option<Timestamp>,
}

impl Notice {
    pub fn new(kind: Kind, detail: &str, deadline: Option<Timestamp>) -> Self {
        Self {
            kind,
            id: String::new(),
            detail: plain(detail),
            deadline,
        }
    }

    pub fn maintenance(id: &str, code: &str, start: Option<Timestamp>) -> Self {
        Self {
            id: plain(id),
            ..Self::new(Kind::ScheduledMaintenance, code, start)
        }
    }

    /// Whether the two are reports of one thing, though its time may have changed.
    pub fn is(&self, other: &Self) -> bool {
        (self.kind, &self.id) == (other.kind, &other.id)
    }
}

/// Text from a payload, made fit for annotations, Events and chat.
fn plain(text: &str) -> String {
    text.chars()
        .filter(|c| c.is_ascii_alphanumeric() || "-_:/.".contains(*c))
        .take(256)
        .collect()
}

/// Whoever can annotate the Node can write a notice, and need not be our relay.
fn read_plain<'de, D: Deserializer<'de>>(source: D) -> Result<String, D::Error> {
    String::deserialize(source).map(|text| plain(&text))
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.kind.title())?;
        if !self.detail.is_empty() {
            write!(f, " ({})", self.detail)?;
        }
        self.deadline
            .map_or(Ok(()), |deadline| write!(f, " at {deadline:.0}"))
    }
}

/// A time as AWS writes it: RFC 3339, or `9 Mar 2027 08:00:00 GMT` with or without a weekday.
pub fn parse_time(text: &str) -> Option<Timestamp> {
    let mail = jiff::fmt::rfc2822::DateTimeParser::new().relaxed_weekday(true);
    text.trim()
        .parse()
        .or_else(|_| mail.parse_timestamp(text.trim()))
        .ok()
        .filter(is_plausible)
}
