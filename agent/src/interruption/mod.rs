//! Notices that the instance is going, and how each source spells them.

#[cfg(test)]
mod cases;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
pub mod lifecycle;
pub mod message;
pub mod metadata;
mod notice;
pub mod progress;
pub mod relayed;

pub use crate::settings::notice_kind::Kind;
pub use notice::{Notice, SPOT_NOTICE};

/// The Node's condition that shows its most urgent notice.
pub const CONDITION: &str = "InterruptionPending";
