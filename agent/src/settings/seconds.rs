//! Durations in settings.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Longer than any notice, and short enough never to overflow a clock.
const LONGEST: u32 = 30 * 24 * 3600;

/// Whole seconds, from zero to 30 days.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "i64")]
pub struct Seconds(pub u32);

impl Seconds {
    pub fn duration(self) -> Duration {
        Duration::from_secs(self.0.into())
    }
}

impl TryFrom<i64> for Seconds {
    type Error = String;

    fn try_from(seconds: i64) -> Result<Self, String> {
        within(seconds, 0, LONGEST).map(Self)
    }
}

pub(super) fn within(seconds: i64, least: u32, most: u32) -> Result<u32, String> {
    u32::try_from(seconds)
        .ok()
        .filter(|seconds| (least..=most).contains(seconds))
        .ok_or_else(|| format!("{seconds} is not a number of seconds from {least} to {most}"))
}
