//! The only code that talks to AWS. SDK types stay in here.

pub mod autoscaling;
mod credentials;
pub mod ec2;
pub mod eks;
mod error;
mod http;
pub mod imds;
pub mod instance_types;
mod query;
mod region;
pub mod sqs;
pub mod token;

use std::time::Duration;

use aws_config::identity::IdentityCache;
use aws_config::retry::RetryConfig;
use aws_config::timeout::TimeoutConfig;
use aws_config::{BehaviorVersion, SdkConfig};
use aws_smithy_runtime_api::client::http::SharedHttpConnector;

pub use credentials::verify as verify_credentials;
pub use error::ApiError;
pub use region::Region;

use imds::Imds;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const CALL_TIMEOUT: Duration = Duration::from_secs(30);

/// The AWS APIs of one region. Each call is one attempt under a timeout;
/// callers that want more wrap it in [`crate::retry::retry`].
#[derive(Clone)]
pub struct Aws {
    config: SdkConfig,
    /// For `query`. It is the client that `config` has.
    http: SharedHttpConnector,
}

impl Aws {
    /// Makes no request. Endpoints come from the standard variables, and proxies from [`crate::proxy`].
    pub async fn new(region: &Region, imds: &Imds) -> Self {
        let timeouts = TimeoutConfig::builder()
            .connect_timeout(CONNECT_TIMEOUT)
            .operation_timeout(CALL_TIMEOUT)
            .build();
        let client = http::Client::connecting_within(CONNECT_TIMEOUT);
        let config = aws_config::defaults(BehaviorVersion::latest())
            .region(region.to_sdk())
            .credentials_provider(credentials::chain(region, imds))
            // The SDK's own five seconds are too few for a slow metadata service.
            .identity_cache(IdentityCache::lazy().load_timeout(CALL_TIMEOUT).build())
            .http_client(client.clone())
            .retry_config(RetryConfig::disabled())
            .timeout_config(timeouts)
            .load()
            .await;
        let http = SharedHttpConnector::new(client);
        Self { config, http }
    }
}
