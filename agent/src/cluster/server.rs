//! One API server, and one request to it.

use std::time::Duration;

use kube::config::ExecInteractiveMode;
use kube::{Client, Config};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::ClusterError;
use crate::proxy::Address;
use crate::retry::AdaptiveTimeout;

/// Outlasts an admission webhook that hangs for its default ten seconds.
const SHORTEST_TIMEOUT: Duration = Duration::from_secs(15);
/// The server itself gives up on a request after a minute.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(65);
/// A watch is asked to end sooner, so longer silence means a dead connection.
const SILENCE_LIMIT: Duration = Duration::from_secs(60);
/// Connecting runs the credential plugin, which may have to wait for its keys.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(45);

pub(super) type HttpRequest = http::Request<Vec<u8>>;

#[derive(Clone)]
pub(super) struct Server {
    pub client: Client,
    pub route: Option<Address>,
    pub timeout: AdaptiveTimeout,
}

pub(super) fn call_timeout() -> AdaptiveTimeout {
    AdaptiveTimeout::new(SHORTEST_TIMEOUT, LONGEST_TIMEOUT)
}

impl Server {
    /// One attempt. The request goes on when its caller stops waiting: to drop it would
    /// undo a write that is only slow, or the renewal of a token that it has begun.
    pub async fn send<T>(&self, request: HttpRequest) -> Result<T, ClusterError>
    where
        T: DeserializeOwned + Send + 'static,
    {
        let client = self.client.clone();
        let sent =
            tokio::spawn(async move { timeout(LONGEST_TIMEOUT, client.request(request)).await });
        let error = match self.timeout.run(sent).await {
            Ok(Ok(Ok(Ok(answer)))) => return Ok(answer),
            Ok(Ok(Ok(Err(error)))) => error.into(),
            Ok(_) => ClusterError::late(LONGEST_TIMEOUT),
            Err(waited) => ClusterError::late(waited),
        };
        Err(error.on_route(self.route.as_ref()))
    }
}

pub(super) async fn client(
    mut config: Config,
    route: Option<&Address>,
) -> Result<Client, ClusterError> {
    if let Some(proxy) = route {
        let unusable = |why: &str| ClusterError::Unreachable(why.into()).on_route(route);
        if proxy.is_socks() && proxy.has_credentials() {
            return Err(unusable(
                "the agent cannot sign in to a SOCKS proxy; let the node in without a password, or add the API server to NO_PROXY",
            ));
        }
        let url = proxy.reveal().parse();
        config.proxy_url = Some(url.map_err(|_| unusable("its address is too long"))?);
    }
    // Callers pace their own retries, and a 429 from an eviction is an answer.
    config.default_retry = false;
    config.connect_timeout = Some(Duration::from_secs(5));
    config.read_timeout = Some(SILENCE_LIMIT);
    if let Some(plugin) = &mut config.auth_info.exec {
        plugin.interactive_mode = Some(ExecInteractiveMode::Never);
    }
    // Making the client runs the credential plugin, and blocks until it ends.
    match timeout(
        CONNECT_TIMEOUT,
        tokio::task::spawn_blocking(|| Client::try_from(config)),
    )
    .await
    {
        Ok(Ok(client)) => Ok(client?),
        _ => Err(ClusterError::Identity(
            "the credential plugin did not finish".into(),
        )),
    }
}
