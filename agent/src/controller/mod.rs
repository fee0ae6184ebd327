//! The cluster-side program, which has an identity of its own and runs on no node in particular.

pub mod gangs;
pub mod relay;

use std::time::Duration;

use anyhow::Result;

use self::gangs::LabelKey;
use crate::cluster::fleet::Fleet;
use crate::host::{notify, pages};
use crate::retry::{Pace, Retrier};

/// Runs until it is asked to stop. `node_wait` is the relay's.
pub async fn run(
    labels: &[LabelKey],
    queue_url: Option<&url::Url>,
    node_wait: Duration,
) -> Result<()> {
    let stop = notify::stop_request()?;
    pages::release_startup_pages();
    pages::share_one_heap();
    let fleet = Fleet::connect().await?;
    // The relay alone would exit for a wrong queue or policy. The gangs need neither.
    let relaying = async {
        let mut retrier = Retrier::new("relay the queue's notices", Pace::Relaxed);
        while let Some(url) = queue_url {
            if let Err(error) = relay::serve(&fleet, url, node_wait).await {
                tracing::error!("cannot relay notices from {url}: {error:#}");
            }
            retrier.wait().await;
        }
    };
    tokio::select! {
        () = stop => Ok(()),
        _ = futures::future::join(gangs::serve(&fleet, labels), relaying) => Ok(()),
    }
}
