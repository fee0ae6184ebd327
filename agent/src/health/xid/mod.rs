//! Xids, SXids and the other faults that drivers report through the kernel log.

mod culprit;
mod follow;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod ledger;
mod parse;

use std::io;

pub use culprit::Culprit;
pub use follow::Follower;
pub use ledger::{Announcement, Ledger};

use super::control::Orders;
use super::memory;
use super::report::Check;
use crate::host::Root;
use crate::host::devices::kmsg::{self, KernelLog};
use crate::settings::health::Health;
use crate::settings::xid_classes as classes;

pub const NAME: &str = "kernel-log";

/// The stored ledger, brought up to date, and the log at the place where that ended.
async fn catch_up(root: &Root) -> (Ledger, io::Result<KernelLog>) {
    let root = root.clone();
    tokio::task::spawn_blocking(move || replay(&root))
        .await
        .unwrap_or_else(|error| (Ledger::default(), Err(error.into())))
}

fn replay(root: &Root) -> (Ledger, io::Result<KernelLog>) {
    let mut ledger: Ledger = memory::recall(root).unwrap_or_default();
    ledger.obey(Orders::read(root).clear);
    let counted = ledger.sequence();
    let log = KernelLog::open(root).and_then(|mut log| {
        log.read(|record| {
            if Some(record.sequence) > counted {
                ledger.read(&record);
            }
        })?;
        Ok(log)
    });
    (ledger, log)
}

/// What has been logged in this boot, for a single check.
pub async fn check(root: &Root, settings: &Health) -> Vec<Check> {
    let (ledger, log) = catch_up(root).await;
    let mut checks = ledger.checks(settings);
    if checks.is_empty() {
        checks.push(match log {
            Ok(_) => Check::pass(NAME, "no GPU, switch or EFA fault in this boot"),
            Err(error) => Check::unsupported(NAME, format!("cannot read {}: {error}", kmsg::PATH)),
        });
    }
    checks
}
