//! Notices from the metadata service.

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::lifecycle::{self, Target};
use super::notice::{SPOT_NOTICE, parse_time};
use super::{Kind, Notice};
use crate::aws::imds::Imds;

/// More events than this are not about one instance.
const MAINTENANCE_LIMIT: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Feed {
    Spot,
    Rebalance,
    Maintenance,
    Lifecycle,
}

/// All that a feed says at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reading {
    Notices(Feed, Vec<Notice>),
    /// The events that are coming, and the starts of those that are listed as over.
    Maintenance(Vec<Notice>, Vec<Timestamp>),
    /// `None` for an instance that is in no Auto Scaling group.
    Target(Option<Target>),
}

impl Feed {
    pub const ALL: [Self; 4] = [
        Self::Spot,
        Self::Rebalance,
        Self::Maintenance,
        Self::Lifecycle,
    ];

    pub fn path(self) -> &'static str {
        match self {
            Self::Spot => "meta-data/spot/instance-action",
            Self::Rebalance => "meta-data/events/recommendations/rebalance",
            Self::Maintenance => "meta-data/events/maintenance/scheduled",
            Self::Lifecycle => lifecycle::TARGET_STATE,
        }
    }

    /// `body` is `None` when the service has no such item, which is the usual "no notice".
    pub(super) fn parse(self, body: Option<&[u8]>, now: Timestamp) -> Result<Reading> {
        let notices = match (
            self,
            body.map(<[u8]>::trim_ascii).filter(|body| !body.is_empty()),
        ) {
            (Self::Lifecycle, body) => {
                return Ok(Reading::Target(body.map(Target::parse).transpose()?));
            }
            (_, None) => Vec::new(),
            (Self::Spot, Some(body)) => vec![spot(body, now)?],
            (Self::Rebalance, Some(body)) => vec![rebalance(body)?],
            (Self::Maintenance, Some(body)) => return maintenance(body),
        };
        Ok(Reading::Notices(self, notices))
    }

    /// One attempt. The client's timeout grows while the service's answers are slow.
    pub async fn read(self, imds: &Imds) -> Result<Reading> {
        let body = imds.bytes(self.path()).await?;
        self.parse(body.as_deref(), imds.clock().now())
    }
}

fn spot(body: &[u8], now: Timestamp) -> Result<Notice> {
    #[derive(Deserialize)]
    struct Body {
        action: String,
        time: Option<String>,
    }
    let Body { action, time } = serde_json::from_slice(body).context("not a spot notice")?;
    ensure!(
        matches!(action.as_str(), "terminate" | "stop" | "hibernate"),
        "a spot notice with an unknown action"
    );
    // A notice whose time cannot be read is still a notice.
    let assumed = if action == "hibernate" {
        now
    } else {
        now + SPOT_NOTICE
    };
    Ok(Notice::new(
        Kind::SpotInterruption,
        &action,
        Some(time.as_deref().and_then(parse_time).unwrap_or(assumed)),
    ))
}

fn rebalance(body: &[u8]) -> Result<Notice> {
    let body: serde_json::Value =
        serde_json::from_slice(body).context("not a rebalance recommendation")?;
    ensure!(
        body["noticeTime"].is_string(),
        "a rebalance recommendation without a noticeTime"
    );
    Ok(Notice::new(Kind::Rebalance, "", None))
}

fn maintenance(body: &[u8]) -> Result<Reading> {
    #[derive(Default, Deserialize)]
    #[serde(default, rename_all = "PascalCase")]
    struct Event {
        code: String,
        state: String,
        description: Option<String>,
        event_id: String,
        not_before: Option<String>,
    }
    let events: Vec<Event> =
        serde_json::from_slice(body).context("not a list of maintenance events")?;
    let is_coming = |event: &&Event| {
        let description = event.description.as_deref().unwrap_or_default();
        let is_marked = ["[Completed]", "[Canceled]"]
            .iter()
            .any(|mark| description.starts_with(mark));
        event.state.eq_ignore_ascii_case("active") && !is_marked
    };
    let start = |event: &Event| event.not_before.as_deref().and_then(parse_time);
    let coming = events.iter().filter(is_coming);
    let coming =
        coming.map(|event| Notice::maintenance(&event.event_id, &event.code, start(event)));
    let over = events
        .iter()
        .filter(|event| !is_coming(event))
        .filter_map(start);
    Ok(Reading::Maintenance(
        coming.take(MAINTENANCE_LIMIT).collect(),
        over.take(MAINTENANCE_LIMIT).collect(),
    ))
}
