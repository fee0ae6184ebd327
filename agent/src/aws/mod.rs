//! The only code that talks to AWS. SDK types stay in here.

pub mod autoscaling;
mod credentials;
pub mod ec2;
pub mod eks;
mod error;
pub mod imds;
pub mod instance_types;
mod query;
mod region;
pub mod sqs;
pub mod token;

use std::time::Duration;

use aws_config::retry::RetryConfig;
use aws_config::timeout::TimeoutConfig;
use aws_config::{BehaviorVersion, SdkConfig};
use aws_smithy_http_client::Connector;
use aws_smithy_http_client::proxy::ProxyConfig;
use aws_smithy_http_client::tls::Provider;
use aws_smithy_http_client::tls::rustls_provider::CryptoMode;
use aws_smithy_runtime_api::client::http::SharedHttpConnector;

pub use credentials::verify as verify_credentials;
pub use error::ApiError;
pub use region::Region;

use imds::Imds;

const CALL_TIMEOUT: Duration = Duration::from_secs(30);

/// The AWS APIs of one region. Each call is one attempt under a timeout;
/// callers that want more wrap it in [`crate::retry::retry`].
#[derive(Clone)]
pub struct Aws {
    config: SdkConfig,
    /// For `query`. It should be the client that `config` has, with a timeout for connecting.
    http: SharedHttpConnector,
}

/// Starts to read the system's certificates, which is most of the work of a first call.
pub fn warm_up() {
    let config = aws_sdk_eks::Config::builder().behavior_version(BehaviorVersion::latest());
    tokio::task::spawn_blocking(|| aws_sdk_eks::Client::from_conf(config.build()));
}

impl Aws {
    /// Makes no request. Endpoints and proxies come from the standard variables.
    pub async fn new(region: &Region, imds: &Imds) -> Self {
        let timeouts = TimeoutConfig::builder()
            .connect_timeout(Duration::from_secs(5))
            .operation_timeout(CALL_TIMEOUT)
            .build();
        let config = aws_config::defaults(BehaviorVersion::latest())
            .region(region.to_sdk())
            .credentials_provider(credentials::chain(region, imds))
            .retry_config(RetryConfig::disabled())
            .timeout_config(timeouts)
            .load()
            .await;
        let connector = Connector::builder()
            .proxy_config(ProxyConfig::from_env())
            .tls_provider(Provider::Rustls(CryptoMode::AwsLc));
        let http = SharedHttpConnector::new(connector.build());
        Self { config, http }
    }
}
