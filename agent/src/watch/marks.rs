//! Keeping the Node's cordon and condition as the machine wants them.

use std::time::Duration;

use tokio::sync::watch;

use super::machine::Marks;
use crate::cluster::{ClusterError, OwnNode, Severity, View};
use crate::retry::{Outage, backoff};

/// Acts on each change of what is wanted, and of the Node, so that a cordon
/// which someone lifts comes back while its cause lasts.
pub async fn keep(
    node: &OwnNode,
    mut wanted: watch::Receiver<Marks>,
    mut view: watch::Receiver<Option<View>>,
) {
    let mut outage = Outage::new("update the Node");
    loop {
        let marks = wanted.borrow_and_update().clone();
        let exists = view.borrow_and_update().is_some();
        let mut appeared = view.clone();
        let apply = async {
            // A cordon does not wait for the watch to confirm that there is a Node.
            if exists || !marks.cordon.is_empty() {
                for wait in backoff(
                    Duration::from_millis(250),
                    Duration::from_secs(if exists { 2 } else { 10 }),
                ) {
                    match apply(node, &marks).await {
                        Ok(()) => return outage.succeeded(),
                        Err(error) if error.code() == Some(404) => {}
                        Err(error) => outage.failed(error),
                    }
                    // The Node's appearing ends a wait, never a request that may have been carried out.
                    tokio::select! {
                        () = tokio::time::sleep(wait) => {}
                        Ok(_) = appeared.wait_for(Option::is_some), if !exists => return,
                    }
                }
            }
        };
        // A request is never abandoned for a change that it caused itself, or its log entry would be lost.
        let mut redirected = wanted.clone();
        tokio::select! {
            () = apply => {}
            _ = redirected.wait_for(|new| new.cordon != marks.cordon) => continue,
        }
        let changed = tokio::select! {
            changed = wanted.changed() => changed,
            changed = view.changed() => changed,
        };
        if changed.is_err() {
            return;
        }
    }
}

/// Cordons come first, so that handing over between causes never opens the node.
async fn apply(node: &OwnNode, marks: &Marks) -> Result<(), ClusterError> {
    for &(cause, balancers) in &marks.cordon {
        if node.cordon(cause, balancers).await? {
            tracing::info!(step = "cordon", cause = cause.name(), "cordoned the node");
            node.raise_soon(
                Severity::Normal,
                "Cordoned",
                format!("Cordoned for: {}", cause.name()),
            );
        }
    }
    for &cause in &marks.lift {
        if node.uncordon(cause).await? {
            tracing::info!(step = "uncordon", cause = cause.name(), "lifted a cordon");
            node.raise_soon(
                Severity::Normal,
                "Uncordoned",
                format!("No longer cordoned for: {}", cause.name()),
            );
        }
    }
    match &marks.condition {
        Some(condition) => node.set_conditions(std::slice::from_ref(condition)).await,
        None => Ok(()),
    }
}
