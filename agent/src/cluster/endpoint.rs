//! The way to the API server, one layer at a time, for finding where it ends.

use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::connection::node_proxies;
use super::kubeconfig::Access;
use crate::host::{Root, clock};
use crate::proxy::{self, Address};

const TIMEOUT: Duration = Duration::from_secs(5);

pub struct Endpoint {
    pub host: String,
    pub port: u16,
    /// The proxy that does the resolving and the routing for kubelet.
    pub proxy: Option<Address>,
    url: String,
    roots: Vec<Vec<u8>>,
}

/// The API server's URL, as kubelet's kubeconfig gives it.
pub fn server(root: &Root) -> Result<String> {
    let url = Access::of_node(root)?.config.cluster_url.to_string();
    Ok(url.trim_end_matches('/').to_owned())
}

impl Endpoint {
    /// As kubelet's kubeconfig gives it.
    pub async fn of(root: &Root) -> Result<Self> {
        let access = Access::of_node(root)?;
        let (proxy, config) = (access.route(&node_proxies(root).await), access.config);
        let url = config.cluster_url;
        Ok(Self {
            host: url
                .host()
                .context("the kubeconfig names no server")?
                .trim_matches(['[', ']'])
                .into(),
            port: url.port_u16().unwrap_or(443),
            proxy,
            url: url.to_string(),
            roots: config.root_cert.unwrap_or_default(),
        })
    }

    pub async fn connect(&self) -> Result<()> {
        let connected = timeout(TIMEOUT, TcpStream::connect((self.host.as_str(), self.port))).await;
        connected
            .context("no answer")?
            .map(drop)
            .map_err(Into::into)
    }

    /// Makes a request with no credential, trusting the cluster's CA alone, and returns the server's time.
    pub async fn greet(&self) -> Result<Option<Timestamp>> {
        let roots = self
            .roots
            .iter()
            .map(|root| reqwest::Certificate::from_der(root));
        let proxy = self.proxy.clone();
        let client = proxy::client_with(move |_| proxy.clone())
            .tls_certs_only(roots.collect::<Result<Vec<_>, _>>()?)
            .timeout(TIMEOUT);
        let answer = client
            .build()?
            .get(format!("{}/readyz", self.url.trim_end_matches('/')))
            .send()
            .await?;
        Ok(clock::date_of(&answer))
    }
}
