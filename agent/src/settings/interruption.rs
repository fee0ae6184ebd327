//! Settings for notices and drains.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Seconds;

/// What a notice leads to. Each action includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Ignore,
    Notify,
    Cordon,
    Drain,
}

impl Action {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ignore => "ignore",
            Self::Notify => "notify",
            Self::Cordon => "cordon",
            Self::Drain => "drain",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Notices {
    pub spot: Action,
    pub rebalance: Action,
    pub maintenance: Action,
    /// How long before scheduled maintenance its action starts.
    pub maintenance_lead_seconds: Seconds,
    pub auto_scaling: Action,
    /// Capacity reservations and Capacity Blocks.
    pub capacity: Action,
    /// The instance is already stopping or shutting down.
    pub state_change: Action,
    /// Whether notices that arrive through the Node count.
    pub relayed: bool,
}

impl Default for Notices {
    fn default() -> Self {
        Self {
            spot: Action::Drain,
            rebalance: Action::Notify,
            maintenance: Action::Drain,
            maintenance_lead_seconds: Seconds(3600),
            auto_scaling: Action::Drain,
            capacity: Action::Drain,
            state_change: Action::Drain,
            relayed: true,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Drain {
    /// The deadline of an Auto Scaling termination, and the longest hold in a drain that has none.
    pub max_seconds: Seconds,
    /// Pods are to be gone this long before the deadline.
    pub margin_seconds: Seconds,
    /// What a waiting pod is left with when its own grace period is longer than the notice.
    pub min_grace_seconds: Seconds,
    /// The pause between the cordon and the first eviction, for load balancers to catch up.
    pub delay_seconds: Seconds,
    /// Log what notices and faults would lead to, and change nothing.
    pub dry_run: bool,
}

impl Default for Drain {
    fn default() -> Self {
        Self {
            max_seconds: Seconds(900),
            margin_seconds: Seconds(5),
            min_grace_seconds: Seconds(30),
            delay_seconds: Seconds(0),
            dry_run: false,
        }
    }
}

/// The Auto Scaling lifecycle hooks that are the agent's to complete.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lifecycle {
    pub launch_hooks: Vec<String>,
    pub termination_hooks: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Webhook {
    pub url: Option<SecretUrl>,
}

/// A URL that is itself the credential, as Slack's are, and so is never shown.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct SecretUrl(url::Url);

impl SecretUrl {
    pub fn reveal(&self) -> &url::Url {
        &self.0
    }
}

impl TryFrom<String> for SecretUrl {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let url = url::Url::parse(&text)
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"));
        url.map(Self)
            .ok_or("expected a URL that starts with https:// or http://")
    }
}

impl fmt::Debug for SecretUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SecretUrl(..)")
    }
}

impl Serialize for SecretUrl {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str("REDACTED")
    }
}
