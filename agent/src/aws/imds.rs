//! The instance metadata service: IMDSv2 only, and never through a proxy.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use reqwest::header::HeaderValue;
use reqwest::{RequestBuilder, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::Region;
use crate::error::invalid;
use crate::host::clock::{self, Clock};
use crate::retry::{AdaptiveTimeout, Transient, retry};

const IPV4_ENDPOINT: &str = "http://169.254.169.254";
const IPV6_ENDPOINT: &str = "http://[fd00:ec2::254]";
const TOKEN_LIFE: Duration = Duration::from_secs(6 * 3600);
const SHORTEST_TIMEOUT: Duration = Duration::from_secs(2);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(12);
const DEFAULT_TIME_LIMIT: Duration = Duration::from_secs(15);
/// Far above anything that the service holds; user data, the largest, is 16 KiB.
const SIZE_LIMIT: usize = 2 << 20;

#[derive(Debug, thiserror::Error)]
pub enum ImdsError {
    #[error(
        "the metadata service is needed, but AWS_EC2_METADATA_DISABLED is true; unset it to run on an instance"
    )]
    Disabled,
    #[error("cannot reach the metadata service at {url}: {cause}")]
    Unreachable { url: String, cause: String },
    #[error("the metadata service refused {url}; enable the instance's metadata endpoint")]
    Refused { url: String },
    #[error("the metadata service answered {status} for {url}")]
    Status { url: String, status: StatusCode },
    #[error("the metadata service has no {path}")]
    Absent { path: String },
    #[error("the metadata service gave an unusable {path}: {cause}")]
    Garbled { path: String, cause: String },
    #[error("the instance has no IAM role; attach an instance profile in the launch template")]
    NoRole,
}

impl Transient for ImdsError {
    fn is_transient(&self) -> bool {
        match self {
            // A role can appear some seconds after the instance does.
            Self::Unreachable { .. } | Self::Garbled { .. } | Self::NoRole => true,
            Self::Status { status, .. } => {
                status.is_server_error() || matches!(status.as_u16(), 401 | 408 | 429)
            }
            Self::Disabled | Self::Refused { .. } | Self::Absent { .. } => false,
        }
    }
}

/// The instance identity document: the commonest facts in one request.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Identity {
    pub instance_id: String,
    pub instance_type: String,
    pub region: Region,
    pub availability_zone: String,
}

/// A cheap handle; clones share one session token. Paths are relative to
/// `/latest/`, such as `meta-data/mac` or `user-data`.
#[derive(Clone)]
pub struct Imds {
    /// `None` when the service is disabled.
    endpoint: Option<String>,
    time_limit: Duration,
    http: reqwest::Client,
    timeout: AdaptiveTimeout,
    session: Arc<Mutex<Option<Session>>>,
    clock: Clock,
}

struct Session {
    token: HeaderValue,
    renew_at: Instant,
}

impl fmt::Debug for Imds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Imds").field(&self.endpoint).finish()
    }
}

impl Imds {
    /// Follows the SDKs' `AWS_EC2_METADATA_*` variables. Makes no request.
    pub fn from_env() -> anyhow::Result<Self> {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    /// As [`Self::from_env`], with the variables from another source.
    pub fn from_variables(variable: impl Fn(&str) -> Option<String>) -> anyhow::Result<Self> {
        let http = reqwest::Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            // The service speaks plain HTTP, and reading the system's roots is slow.
            .tls_certs_only([])
            .build()
            .context("cannot make an HTTP client")?;
        Ok(Self {
            endpoint: endpoint(variable)?,
            time_limit: DEFAULT_TIME_LIMIT,
            http,
            timeout: AdaptiveTimeout::new(SHORTEST_TIMEOUT, LONGEST_TIMEOUT),
            session: Arc::default(),
            clock: Clock::default(),
        })
    }

    /// How long a request is retried. Zero gives one attempt.
    pub fn with_time_limit(&self, time_limit: Duration) -> Self {
        Self {
            time_limit,
            ..self.clone()
        }
    }

    /// Follows the time in the service's answers.
    pub fn clock(&self) -> &Clock {
        &self.clock
    }

    pub fn is_disabled(&self) -> bool {
        self.endpoint.is_none()
    }

    /// The item, or `None` if the service has none.
    pub async fn bytes(&self, path: &str) -> Result<Option<Vec<u8>>, ImdsError> {
        retry(self.time_limit, || self.attempt(path)).await
    }

    /// The item as trimmed text, or `None` if the service has none.
    pub async fn text(&self, path: &str) -> Result<Option<String>, ImdsError> {
        let body = self.bytes(path).await?;
        Ok(body.map(|body| String::from_utf8_lossy(&body).trim().to_owned()))
    }

    /// An item that must be there, as trimmed text.
    pub async fn require(&self, path: &str) -> Result<String, ImdsError> {
        self.text(path)
            .await?
            .ok_or_else(|| ImdsError::Absent { path: path.into() })
    }

    pub async fn identity(&self) -> Result<Identity, ImdsError> {
        self.json("dynamic/instance-identity/document").await
    }

    pub(super) async fn json<T: DeserializeOwned>(&self, path: &str) -> Result<T, ImdsError> {
        retry(self.time_limit, || async {
            let body = self
                .attempt(path)
                .await?
                .ok_or_else(|| ImdsError::Absent { path: path.into() })?;
            // serde's own message may quote a value, and this may be the role's keys.
            serde_json::from_slice(&body).map_err(|error| ImdsError::Garbled {
                path: path.into(),
                cause: format!(
                    "not the expected JSON at line {}, column {}",
                    error.line(),
                    error.column()
                ),
            })
        })
        .await
    }

    async fn attempt(&self, path: &str) -> Result<Option<Vec<u8>>, ImdsError> {
        let endpoint = self.endpoint.as_deref().ok_or(ImdsError::Disabled)?;
        let url = format!("{endpoint}/latest/{path}");
        let get = |token: &HeaderValue| {
            self.send(
                self.http
                    .get(&url)
                    .header("X-aws-ec2-metadata-token", token),
                &url,
            )
        };

        let token = self.token(endpoint, None).await?;
        let mut answer = get(&token).await;
        if let Err(ImdsError::Status {
            status: StatusCode::UNAUTHORIZED,
            ..
        }) = answer
        {
            answer = get(&self.token(endpoint, Some(&token)).await?).await;
        }
        match answer {
            Err(ImdsError::Status {
                status: StatusCode::NOT_FOUND,
                ..
            }) => Ok(None),
            answer => answer.map(Some),
        }
    }

    /// The session's token, renewed if it is old or is the one that was `rejected`.
    async fn token(
        &self,
        endpoint: &str,
        rejected: Option<&HeaderValue>,
    ) -> Result<HeaderValue, ImdsError> {
        let mut session = self.session.lock().await;
        if let Some(Session { token, renew_at }) = &*session
            && Instant::now() < *renew_at
            && Some(token) != rejected
        {
            return Ok(token.clone());
        }
        let url = format!("{endpoint}/latest/api/token");
        let request = self
            .http
            .put(&url)
            .header("X-aws-ec2-metadata-token-ttl-seconds", TOKEN_LIFE.as_secs());
        let mut token = HeaderValue::from_bytes(self.send(request, &url).await?.trim_ascii())
            .map_err(|error| ImdsError::Garbled {
                path: "api/token".into(),
                cause: error.to_string(),
            })?;
        token.set_sensitive(true);
        *session = Some(Session {
            token: token.clone(),
            renew_at: Instant::now() + TOKEN_LIFE / 2,
        });
        Ok(token)
    }

    async fn send(&self, request: RequestBuilder, url: &str) -> Result<Vec<u8>, ImdsError> {
        let answer = self.timeout.run(self.exchange(request, url)).await;
        answer.map_err(|waited| ImdsError::Unreachable {
            url: url.into(),
            cause: format!("timed out after {} s", waited.as_secs()),
        })?
    }

    async fn exchange(&self, request: RequestBuilder, url: &str) -> Result<Vec<u8>, ImdsError> {
        let unreachable = |error: reqwest::Error| ImdsError::Unreachable {
            url: url.into(),
            cause: anyhow::Error::new(error).root_cause().to_string(),
        };
        let asked = Instant::now();
        let mut response = request.send().await.map_err(unreachable)?;
        // The time in a slow answer is old by now.
        if asked.elapsed() < Duration::from_millis(500) {
            self.clock
                .set(clock::date_of(&response).unwrap_or_else(jiff::Timestamp::now));
        }
        // Reading every body to its end, a 404's too, keeps the connection for the next poll.
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(unreachable)? {
            body.extend_from_slice(&chunk);
            if body.len() > SIZE_LIMIT {
                return Err(ImdsError::Garbled {
                    path: url.into(),
                    cause: format!("more than {SIZE_LIMIT} bytes"),
                });
            }
        }
        match response.status() {
            StatusCode::OK => Ok(body),
            StatusCode::FORBIDDEN => Err(ImdsError::Refused { url: url.into() }),
            status => Err(ImdsError::Status {
                url: url.into(),
                status,
            }),
        }
    }
}

fn endpoint(variable: impl Fn(&str) -> Option<String>) -> anyhow::Result<Option<String>> {
    let variable = |name: &str| {
        variable(name)
            .map(|value| value.trim().to_owned())
            .filter(|value| !value.is_empty())
    };
    if variable("AWS_EC2_METADATA_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"))
    {
        return Ok(None);
    }
    if let Some(endpoint) = variable("AWS_EC2_METADATA_SERVICE_ENDPOINT") {
        if !url::Url::parse(&endpoint).is_ok_and(|url| url.scheme() == "http") {
            return Err(invalid!(
                "AWS_EC2_METADATA_SERVICE_ENDPOINT is {endpoint:?}; give a URL that starts with http://"
            ));
        }
        return Ok(Some(endpoint.trim_end_matches('/').to_owned()));
    }
    match variable("AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE")
        .map(|mode| mode.to_lowercase())
        .as_deref()
    {
        None | Some("ipv4") => Ok(Some(IPV4_ENDPOINT.into())),
        Some("ipv6") => Ok(Some(IPV6_ENDPOINT.into())),
        Some(mode) => Err(invalid!(
            "AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE is {mode:?}; give IPv4 or IPv6"
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn endpoint_with(variables: &[(&str, &str)]) -> anyhow::Result<Option<String>> {
        endpoint(|name| {
            let name = name.strip_prefix("AWS_EC2_METADATA_")?;
            variables
                .iter()
                .find(|(key, _)| *key == name)
                .map(|(_, value)| value.to_string())
        })
    }

    #[test]
    fn the_endpoint_follows_the_sdk_variables() {
        assert_eq!(
            endpoint_with(&[]).unwrap().unwrap(),
            "http://169.254.169.254"
        );
        assert_eq!(
            endpoint_with(&[("SERVICE_ENDPOINT_MODE", "IPv6")])
                .unwrap()
                .unwrap(),
            "http://[fd00:ec2::254]"
        );
        let named = ("SERVICE_ENDPOINT", "http://127.0.0.1:1/");
        assert_eq!(
            endpoint_with(&[named]).unwrap().unwrap(),
            "http://127.0.0.1:1"
        );
        assert_eq!(endpoint_with(&[named, ("DISABLED", "True")]).unwrap(), None);
        assert!(endpoint_with(&[("SERVICE_ENDPOINT", "localhost:1")]).is_err());
        assert!(endpoint_with(&[("SERVICE_ENDPOINT_MODE", "v6")]).is_err());
    }
}
