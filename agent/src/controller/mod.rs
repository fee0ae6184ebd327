//! The cluster-side program, which has an identity of its own and runs on no node in particular.

mod brake;
pub mod gangs;
pub mod relay;

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;

use self::brake::Brake;
use self::gangs::LabelKey;
use crate::cluster::brake::Limit;
use crate::cluster::fleet::Fleet;
use crate::host::notify;
use crate::retry::{Pace, Retrier};

pub struct Options {
    pub gang_labels: Vec<LabelKey>,
    pub queue_url: Option<url::Url>,
    /// The relay's.
    pub node_wait: Duration,
    pub max_health_drains: Limit,
    pub metrics_address: Option<SocketAddr>,
}

/// Runs until it is asked to stop.
pub async fn run(options: Options) -> Result<()> {
    let stop = notify::stop_request()?;
    let fleet = Fleet::connect().await?;
    // The relay alone would exit for a wrong queue or policy. The other parts need neither.
    let relaying = async {
        let mut retrier = Retrier::new("relay the queue's notices", Pace::Relaxed);
        while let Some(url) = &options.queue_url {
            if let Err(error) = relay::serve(&fleet, url, options.node_wait).await {
                tracing::error!("cannot relay notices from {url}: {error:#}");
            }
            retrier.wait().await;
        }
    };
    // It follows the Nodes for the relay too.
    let brake = Brake::new(&fleet, &options);
    let metrics = async {
        if let Some(address) = options.metrics_address {
            brake::metrics::serve(&brake, address).await
        }
    };
    let gangs = gangs::serve(&fleet, &options.gang_labels);
    tokio::select! {
        () = stop => Ok(()),
        _ = futures::future::join4(gangs, brake.serve(), metrics, relaying) => Ok(()),
    }
}
