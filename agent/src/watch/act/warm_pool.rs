//! Joining the cluster when an instance that was warming is called into service.

use tokio::sync::watch;

use crate::retry::{Pace, Retrier};
use crate::watch::world::Host;

/// This is the end of the boot, and no part of the intent: a dry run does not keep a node out.
pub async fn join_when_called(host: &impl Host, in_service: &watch::Sender<bool>) {
    let mut retrier = Retrier::new("join from the warm pool", Pace::Steady);
    super::follow(in_service, bool::clone, async |&in_service| {
        while in_service && let Err(error) = host.join_if_put_off().await {
            retrier.failed(error).await;
        }
    })
    .await
}
