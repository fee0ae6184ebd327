//! Reaching the API server with kubelet's own identity.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use kube::config::ExecInteractiveMode;
use kube::{Api, Client, Config};
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use super::kubeconfig::{Access, KUBECONFIG};
use super::kubelet::{self, KUBELET_ENVIRONMENT};
use crate::host::Root;
use crate::proxy::{Address, Proxies};
use crate::retry::Transient;

const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// Connecting runs the credential plugin, which may have to wait for its keys.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(45);
/// Keeps a burst of calls from running the plugin once each.
const RECONNECT_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, thiserror::Error)]
pub enum ClusterError {
    #[error("the API server answered {code}: {message}")]
    Answer { code: u16, message: String },
    #[error("cannot reach the API server: {0}")]
    Unreachable(String),
    #[error("cannot sign in to the cluster: {0}")]
    Identity(String),
}

impl ClusterError {
    /// The HTTP status, if the server answered.
    pub fn code(&self) -> Option<u16> {
        match self {
            Self::Answer { code, .. } => Some(*code),
            _ => None,
        }
    }

    /// Names the proxy in a failure that may be the proxy's.
    pub(super) fn on_route(self, route: Option<&Address>) -> Self {
        match (self, route) {
            (Self::Unreachable(cause), Some(proxy)) => {
                Self::Unreachable(format!("through the proxy {proxy}: {cause}"))
            }
            (error, _) => error,
        }
    }
}

impl Transient for ClusterError {
    fn is_transient(&self) -> bool {
        // Access entries and Nodes appear late, so 401, 403 and 404 can pass too.
        !matches!(self.code(), Some(400 | 422))
    }
}

impl From<kube::Error> for ClusterError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::Answer {
                code: status.code,
                message: status.message,
            },
            kube::Error::Auth(error) => Self::Identity(plugin_failure(error)),
            error => Self::Unreachable(anyhow::Error::new(error).root_cause().to_string()),
        }
    }
}

/// kube's own messages include the plugin's stdout, where the token is.
fn plugin_failure(error: kube::client::AuthError) -> String {
    match error {
        kube::client::AuthError::AuthExecRun { cmd, out } => {
            format!(
                "{cmd} ended with {}: {}",
                out.status,
                String::from_utf8_lossy(&out.stderr).trim()
            )
        }
        kube::client::AuthError::AuthExecParse(_) => {
            "the credential plugin printed no ExecCredential".into()
        }
        error => error.to_string(),
    }
}

/// Puts one request under the timeout that every request has.
pub(super) async fn bounded<T>(
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T, ClusterError> {
    let late =
        |_| ClusterError::Unreachable(format!("no answer within {} s", CALL_TIMEOUT.as_secs()));
    Ok(timeout(CALL_TIMEOUT, request).await.map_err(late)??)
}

/// This node in the cluster. A cheap handle that connects on first use, and
/// connects again once its credential is refused or kubelet's route has changed.
/// Each call is one attempt under a timeout.
#[derive(Clone)]
pub struct OwnNode {
    root: Root,
    latest: Arc<Mutex<Option<Attempt>>>,
}

#[derive(Clone)]
pub(super) struct Connection {
    pub client: Client,
    /// The Node's name.
    pub name: String,
    pub route: Option<Address>,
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
            latest: Arc::default(),
        }
    }

    pub async fn name(&self) -> Result<String, ClusterError> {
        Ok(self.connection().await?.name)
    }

    /// Who the API server takes us for, such as `system:node:NAME`.
    pub async fn user(&self) -> Result<String, ClusterError> {
        let Connection { client, route, .. } = self.connection().await?;
        user(&client, route.as_ref()).await
    }

    pub(super) async fn connection(&self) -> Result<Connection, ClusterError> {
        let mut latest = self.latest.lock().await;
        if let Some(attempt) = &*latest {
            let is_sound = attempt.result.is_ok() && !attempt.doubted;
            if is_sound || attempt.at.elapsed() < RECONNECT_INTERVAL {
                return attempt.result.clone();
            }
        }
        let result = match latest.as_ref().map(|attempt| &attempt.result) {
            Some(Ok(known)) if !is_rerouted(&self.root, known).await => Ok(known.clone()),
            _ => connect(&self.root).await,
        };
        *latest = Some(Attempt {
            at: Instant::now(),
            result: result.clone(),
            doubted: false,
        });
        result
    }

    pub(super) async fn call<T, F>(
        &self,
        request: impl FnOnce(Connection) -> F,
    ) -> Result<T, ClusterError>
    where
        F: Future<Output = kube::Result<T>>,
    {
        let connection = self.connection().await?;
        let route = connection.route.clone();
        let result = bounded(request(connection)).await;
        let result = result.map_err(|error| error.on_route(route.as_ref()));
        if let Err(error) = &result {
            self.note_failure(error).await;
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
        (Ok(access), Ok(proxies)) => access.route(&proxies) != known.route,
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

async fn connect(root: &Root) -> Result<Connection, ClusterError> {
    let unusable = |error: anyhow::Error| ClusterError::Identity(format!("{error:#}"));
    let access = Access::of_node(root).map_err(unusable)?;
    let route = access.route(&node_proxies(root).await);
    let client = client(access.config, route.as_ref()).await?;
    let name = match kubelet::overridden_name(root) {
        Some(name) => name,
        None => unconfigured_name(root, &user(&client, route.as_ref()).await?)?,
    };
    Ok(Connection {
        client,
        name,
        route,
    })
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
    config.read_timeout = Some(super::follow::SILENCE_LIMIT);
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

/// The user that the credential belongs to.
async fn user(client: &Client, route: Option<&Address>) -> Result<String, ClusterError> {
    let reviews = Api::<SelfSubjectReview>::all(client.clone());
    let review = bounded(reviews.create(&Default::default(), &SelfSubjectReview::default())).await;
    Ok(review
        .map_err(|error| error.on_route(route))?
        .status
        .and_then(|status| status.user_info?.username)
        .unwrap_or_default())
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
