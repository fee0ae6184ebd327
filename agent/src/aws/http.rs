//! The SDK's HTTP client, with the route of each request chosen by [`crate::proxy`].

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use aws_smithy_http_client::proxy::ProxyConfig;
use aws_smithy_http_client::tls::rustls_provider::CryptoMode;
use aws_smithy_http_client::{Connector, tls};
use aws_smithy_runtime_api::box_error::BoxError;
use aws_smithy_runtime_api::client::http::{
    HttpClient, HttpConnector, HttpConnectorFuture, HttpConnectorSettings, SharedHttpConnector,
};
use aws_smithy_runtime_api::client::orchestrator::{HttpRequest, HttpResponse};
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_runtime_api::client::runtime_components::RuntimeComponents;
use url::Url;

use crate::proxy::{self, Address};

/// Every request to the metadata service has a header that starts so, whatever its address.
const METADATA_HEADER: &str = "x-aws-ec2-metadata-token";

/// A route, and the timeouts for connecting and reading.
type Key = (Option<Address>, Option<Duration>, Option<Duration>);

/// Clones share their connections. Nothing is set up before the first request.
#[derive(Clone, Debug, Default)]
pub struct Client {
    settings: HttpConnectorSettings,
    connectors: Arc<Mutex<HashMap<Key, SharedHttpConnector>>>,
}

impl HttpClient for Client {
    fn http_connector(
        &self,
        settings: &HttpConnectorSettings,
        _: &RuntimeComponents,
    ) -> SharedHttpConnector {
        SharedHttpConnector::new(Self {
            settings: settings.clone(),
            connectors: self.connectors.clone(),
        })
    }
}

impl HttpConnector for Client {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let route = route(&request);
        let answer = self.connector(route).map(|it| it.call(request));
        HttpConnectorFuture::new(async move {
            let answer = answer.map_err(ConnectorError::user)?.await;
            answer.map_err(|error| match route {
                Some(proxy) => {
                    let cause = anyhow::Error::new(error);
                    ConnectorError::io(cause.context(format!("through the proxy {proxy}")).into())
                }
                None => error,
            })
        })
    }
}

impl Client {
    /// The limit is for calls made without the SDK, which brings its own.
    pub fn connecting_within(limit: Duration) -> Self {
        let settings = HttpConnectorSettings::builder().connect_timeout(limit);
        Self {
            settings: settings.build(),
            connectors: Arc::default(),
        }
    }

    fn connector(&self, route: Option<&Address>) -> Result<SharedHttpConnector, BoxError> {
        let settings = &self.settings;
        let key = (
            route.cloned(),
            settings.connect_timeout(),
            settings.read_timeout(),
        );
        let connectors = self.connectors.lock();
        let mut connectors = connectors.unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = connectors.get(&key) {
            return Ok(known.clone());
        }
        let sdks = |proxy| {
            let connector = Connector::builder()
                .connector_settings(settings.clone())
                .proxy_config(proxy)
                .tls_provider(tls::Provider::Rustls(CryptoMode::AwsLc));
            SharedHttpConnector::new(connector.build())
        };
        let connector = match route {
            None => sdks(ProxyConfig::disabled()),
            Some(proxy) if proxy.is_socks() => SharedHttpConnector::new(Socks::new(settings)?),
            Some(proxy) => sdks(ProxyConfig::all(proxy.reveal())?),
        };
        connectors.insert(key, connector.clone());
        Ok(connector)
    }
}

fn route(request: &HttpRequest) -> Option<&'static Address> {
    // A profile can have the SDK itself ask for the role's keys.
    let mut headers = request.headers().iter();
    if headers.any(|(name, _)| name.starts_with(METADATA_HEADER)) {
        return None;
    }
    proxy::own().route((&Url::parse(request.uri()).ok()?).into())
}

/// The SDK's own connector speaks only to HTTP proxies.
#[derive(Debug)]
struct Socks(reqwest::Client);

impl Socks {
    fn new(settings: &HttpConnectorSettings) -> reqwest::Result<Self> {
        let mut client = proxy::client().redirect(reqwest::redirect::Policy::none());
        if let Some(limit) = settings.connect_timeout() {
            client = client.connect_timeout(limit);
        }
        if let Some(limit) = settings.read_timeout() {
            client = client.read_timeout(limit);
        }
        client.build().map(Self)
    }

    async fn send(client: reqwest::Client, request: HttpRequest) -> Result<HttpResponse, BoxError> {
        // The agent makes no call whose body is a stream.
        let request = request.try_into_http1x()?;
        let request = request.map(|body| body.bytes().unwrap_or_default().to_vec());
        let answer = client.execute(request.try_into()?).await?;
        let (status, headers) = (answer.status().as_u16(), answer.headers().clone());
        let mut response = HttpResponse::new(status.try_into()?, answer.bytes().await?.into());
        *response.headers_mut() = headers.try_into()?;
        Ok(response)
    }
}

impl HttpConnector for Socks {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let answer = Self::send(self.0.clone(), request);
        HttpConnectorFuture::new(async { answer.await.map_err(ConnectorError::io) })
    }
}
