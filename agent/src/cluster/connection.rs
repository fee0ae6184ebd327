//! Reaching the API server with kubelet's own identity.

use std::sync::Arc;
use std::time::Duration;

use kube::core::Request;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use super::ClusterError;
use super::kubeconfig::{Access, KUBECONFIG, Sources};
use super::server::{HttpRequest, Server, call_timeout, client};
use crate::host::Root;
use crate::kubelet::{self, KUBELET_ENVIRONMENT};
use crate::proxy::Proxies;
use crate::retry::AdaptiveTimeout;

/// Keeps a burst of calls from running the plugin once each.
const RECONNECT_INTERVAL: Duration = Duration::from_secs(1);
/// How soon a watch follows a change of the kubeconfig.
const CHANGE_POLL: Duration = Duration::from_millis(10_500);

/// This node in the cluster. A cheap handle that connects on first use, and connects again
/// once its credential is refused, or kubelet's kubeconfig or route has changed.
/// Each call is one attempt under a timeout.
#[derive(Clone)]
pub struct OwnNode {
    root: Root,
    timeout: AdaptiveTimeout,
    latest: Arc<Mutex<Option<Attempt>>>,
}

#[derive(Clone)]
pub(super) struct Connection {
    pub server: Server,
    /// The Node's name.
    pub name: String,
    sources: Arc<Sources>,
}

struct Attempt {
    at: Instant,
    result: Result<Connection, ClusterError>,
    /// Whether the server has been out of reach since.
    doubted: bool,
}

impl OwnNode {
    pub fn new(root: &Root) -> Self {
        Self {
            root: root.clone(),
            timeout: call_timeout(),
            latest: Arc::default(),
        }
    }

    /// Who the API server takes us for, such as `system:node:NAME`.
    pub async fn user(&self) -> Result<String, ClusterError> {
        user(&self.connection().await?.server).await
    }

    pub(super) async fn connection(&self) -> Result<Connection, ClusterError> {
        let mut latest = self.latest.lock().await;
        let known = match &*latest {
            Some(attempt) if attempt.at.elapsed() < RECONNECT_INTERVAL => {
                return attempt.result.clone();
            }
            Some(attempt) => attempt
                .result
                .as_ref()
                .ok()
                .map(|known| (known, attempt.doubted)),
            None => None,
        };
        let result = match known {
            Some((known, doubted)) if !self.is_outdated(known, doubted).await => Ok(known.clone()),
            // A kubeconfig that is half written must not cost a connection that works.
            Some((known, false)) => connect(&self.root, &self.timeout)
                .await
                .or(Ok(known.clone())),
            _ => connect(&self.root, &self.timeout).await,
        };
        *latest = Some(Attempt {
            at: Instant::now(),
            result: result.clone(),
            doubted: false,
        });
        result
    }

    async fn is_outdated(&self, known: &Connection, doubted: bool) -> bool {
        known.sources.have_changed() || doubted && is_rerouted(&self.root, known).await
    }

    /// Returns once another connection has taken this one's place.
    pub(super) async fn superseded(&self, connection: &Connection) {
        let is_same = |now: Connection| Arc::ptr_eq(&now.sources, &connection.sources);
        while self.connection().await.map_or(true, is_same) {
            sleep(CHANGE_POLL).await;
        }
    }

    /// Sends the request that `build` makes of the Node's name.
    pub(super) async fn call<T: DeserializeOwned + Send + 'static>(
        &self,
        build: impl FnOnce(&str) -> Result<HttpRequest, kube::core::request::Error>,
    ) -> Result<T, ClusterError> {
        let Connection { server, name, .. } = self.connection().await?;
        let result = server.send(build(&name)?).await;
        if let Err(error) = result.as_ref().map_err(Clone::clone) {
            self.note_failure(&error).await;
        }
        result
    }

    pub(super) async fn note_failure(&self, error: &ClusterError) {
        let is_refusal = error.code() == Some(401);
        if (is_refusal || matches!(error, ClusterError::Unreachable(_)))
            && let Some(attempt) = &mut *self.latest.lock().await
        {
            attempt.doubted = true;
            // The credential has expired, or kubelet has rotated its certificate.
            if is_refusal {
                attempt.result = Err(error.clone());
            }
        }
    }
}

/// User data may give kubelet a proxy, or take one away, after the daemon has started.
async fn is_rerouted(root: &Root, known: &Connection) -> bool {
    match (Access::of_node(root), kubelet::proxies(root).await) {
        (Ok(access), Ok(proxies)) => access.route(&proxies) != known.server.route,
        _ => false,
    }
}

/// Kubelet's proxies, or failing that our own.
pub(super) async fn node_proxies(root: &Root) -> Proxies {
    let proxies = kubelet::proxies(root).await.unwrap_or_else(|error| {
        tracing::warn!(
            error = format!("{error:#}"),
            "cannot tell whether kubelet has a proxy; going by the agent's own variables"
        );
        kubelet::callers_proxies()
    });
    proxies.warn_of_misreadings();
    proxies
}

async fn connect(root: &Root, timeout: &AdaptiveTimeout) -> Result<Connection, ClusterError> {
    let unusable = |error: anyhow::Error| ClusterError::Identity(format!("{error:#}"));
    let access = Access::of_node(root).map_err(unusable)?;
    let route = access.route(&node_proxies(root).await);
    let server = Server {
        client: client(access.config, route.as_ref()).await?,
        route,
        timeout: timeout.clone(),
    };
    let name = match kubelet::overridden_name(root) {
        Some(name) => name,
        None => unconfigured_name(root, &user(&server).await?)?,
    };
    Ok(Connection {
        server,
        name,
        sources: Arc::new(access.sources),
    })
}

/// The user that the credential belongs to.
async fn user(server: &Server) -> Result<String, ClusterError> {
    let body = json!({ "apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview" });
    let request = Request::new("/apis/authentication.k8s.io/v1/selfsubjectreviews")
        .create(&Default::default(), body.to_string().into())?;
    let review: Value = server.send(request).await?;
    let name = review["status"]["userInfo"]["username"].as_str();
    Ok(name.unwrap_or_default().into())
}

/// With no override, kubelet takes the host's name. A node's credential can register
/// only the Node that it names, though, and the host may have been renamed since.
fn unconfigured_name(root: &Root, user: &str) -> Result<String, ClusterError> {
    let own = user.strip_prefix("system:node:").map(str::to_owned);
    own.or_else(|| kubelet::name(root)).ok_or_else(|| {
        ClusterError::Identity(format!(
            "{KUBECONFIG} signs in as {user:?}, not as a node, and {KUBELET_ENVIRONMENT} has no --hostname-override"
        ))
    })
}
