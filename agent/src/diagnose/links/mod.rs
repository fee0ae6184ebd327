//! Each link of the chain. One may rely on those before it having held.

mod cluster;
mod instance;
mod services;

use std::fmt::Display;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use tokio::sync::OnceCell;

use super::status::WATCH;
use crate::aws::Region;
use crate::aws::imds::Imds;
use crate::cluster::OwnNode;
use crate::cluster::endpoint::Endpoint;
use crate::health::Report;
use crate::host::Root;
use crate::interruption::lifecycle;
use crate::settings::Settings;

pub enum Finding {
    Holds(String),
    Skipped(String),
    Unknown(String),
    Broken { message: String, remedy: String },
}

fn holds(message: impl Into<String>) -> Finding {
    Finding::Holds(message.into())
}

fn broken(cause: impl Display, remedy: impl Into<String>) -> Finding {
    Finding::Broken {
        message: format!("{cause:#}"),
        remedy: remedy.into(),
    }
}

pub struct Examiner {
    root: Root,
    imds: Imds,
    node: OwnNode,
    region: Option<Region>,
    settings: Settings,
    endpoint: Option<Endpoint>,
    /// The server's time, or how TLS failed for a reason that the clock explains.
    server_time: Result<Option<Timestamp>, String>,
    user: String,
    /// Why kubelet is not Ready, if it runs.
    unreadiness: Option<Option<String>>,
    health: OnceCell<Report>,
}

impl Examiner {
    pub fn new(root: &Root) -> Result<Self> {
        Ok(Self {
            root: root.clone(),
            imds: Imds::from_env()?.with_time_limit(Duration::from_secs(1)),
            node: OwnNode::new(root),
            region: None,
            settings: Settings::default(),
            endpoint: None,
            server_time: Ok(None),
            user: String::new(),
            unreadiness: None,
            health: OnceCell::new(),
        })
    }

    pub async fn examine(&mut self, link: &str) -> Finding {
        match link {
            "metadata" => self.metadata().await,
            "settings" => self.settings(),
            "user-data" => self.user_data().await,
            "credentials" => self.credentials().await,
            "configuration" => self.configuration().await,
            "dns" => self.dns().await,
            "route" => self.route().await,
            "ca" => self.ca().await,
            "clock" => self.clock(),
            "authentication" => self.authentication().await,
            "node-name" => self.node_name().await,
            "containerd" | "kubelet" if lifecycle::is_put_off(&self.root) => {
                Finding::Skipped("the instance is in a warm pool".into())
            }
            "containerd" => self.unit("containerd").await,
            "kubelet" => self.kubelet().await,
            "cni" => self.cni(),
            "gpus" | "efa" => self.devices(link == "efa").await,
            _ => self.unit(WATCH).await,
        }
    }
}
