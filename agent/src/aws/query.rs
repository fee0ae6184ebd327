//! Calls to EC2, made of the SDK's parts: its settings, credentials, signer and HTTP client.
//!
//! The agent needs two of EC2's operations. The crate aws-sdk-ec2 has all of them, and
//! takes the compiler over 8 GB whatever the profile.

use std::time::SystemTime;

use anyhow::{Context, Result, anyhow, ensure};
use aws_credential_types::provider::ProvideCredentials;
use aws_sdk_autoscaling::config::endpoint::{DefaultResolver, Params, ResolveEndpoint};
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4;
use aws_smithy_runtime_api::client::http::HttpConnector;
use aws_smithy_runtime_api::client::orchestrator::HttpRequest;
use aws_smithy_types::byte_stream::ByteStream;
use aws_types::SdkConfig;
use aws_types::service_config::ServiceConfigKey;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{ApiError, Aws, CALL_TIMEOUT};

const VERSION: &str = "2016-11-15";
const FORM: (&str, &str) = ("content-type", "application/x-www-form-urlencoded");
const SIZE_LIMIT: usize = 16 << 20;

/// How EC2 writes any list.
#[derive(Deserialize)]
pub struct List<T> {
    #[serde(default = "Vec::new")]
    pub item: Vec<T>,
}

impl<T> Default for List<T> {
    fn default() -> Self {
        Self { item: Vec::new() }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Refusal {
    errors: Errors,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Errors {
    error: Vec<Reason>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Reason {
    code: Option<String>,
    message: Option<String>,
}

impl Aws {
    /// `action` is as IAM names it, such as `ec2:DescribeInstances`.
    pub(super) async fn ask_ec2<T: DeserializeOwned>(
        &self,
        action: &'static str,
        parameters: &[(&str, &str)],
    ) -> Result<T, ApiError> {
        let name = action.trim_start_matches("ec2:");
        let form = url::form_urlencoded::Serializer::new(String::new())
            .extend_pairs([("Action", name), ("Version", VERSION)])
            .extend_pairs(parameters)
            .finish();
        let url = endpoint(&self.config).await;
        let url = url.map_err(|error| ApiError::unanswered(action, &error, false))?;
        let late = |_| Err(anyhow!("no answer within {} s", CALL_TIMEOUT.as_secs()));
        let answer = tokio::time::timeout(CALL_TIMEOUT, self.post(url.as_str(), form)).await;
        let answer = answer.unwrap_or_else(late);
        let (status, body) = answer.map_err(|error| ApiError::unanswered(action, &error, true))?;
        if !(200..300).contains(&status) {
            let refusal: Refusal = quick_xml::de::from_str(&body).unwrap_or_default();
            let Reason { code, message } =
                refusal.errors.error.into_iter().next().unwrap_or_default();
            return Err(ApiError::refused(
                action,
                status,
                code.as_deref(),
                message.as_deref(),
            ));
        }
        // A proxy's page of its own is well-formed too, and has no field of ours.
        let garbled =
            |cause| ApiError::not_yet(action, format!("the answer is not EC2's: {cause}"));
        if !body.contains(&format!("<{name}Response")) {
            return Err(garbled(format!("it is no {name}Response")));
        }
        quick_xml::de::from_str(&body).map_err(|error| garbled(error.to_string()))
    }

    async fn post(&self, url: &str, form: String) -> Result<(u16, String)> {
        let provider = self
            .config
            .credentials_provider()
            .context("no credentials")?;
        let credentials = provider.provide_credentials().await;
        let identity = credentials.context("cannot get AWS credentials")?.into();
        let parameters = v4::SigningParams::builder()
            .identity(&identity)
            .region(self.config.region().context("no region")?.as_ref())
            .name("ec2")
            .time(SystemTime::now())
            .settings(SigningSettings::default())
            .build()?;
        let body = SignableBody::Bytes(form.as_bytes());
        let signable = SignableRequest::new("POST", url, [FORM].into_iter(), body)?;
        let (signature, _) = sign(signable, &parameters.into())?.into_parts();

        let mut request = HttpRequest::new(form.into());
        request.set_method("POST")?;
        request.set_uri(url)?;
        let agent = (
            "user-agent",
            concat!("gpu-node-agent/", env!("CARGO_PKG_VERSION")),
        );
        for (name, value) in signature.headers().chain([FORM, agent]) {
            request
                .headers_mut()
                .try_insert(name.to_owned(), value.to_owned())?;
        }
        let mut response = self.http.call(request).await?;
        let (mut stream, mut body) = (ByteStream::new(response.take_body()), Vec::new());
        while let Some(chunk) = stream.try_next().await? {
            body.extend_from_slice(&chunk);
            ensure!(body.len() <= SIZE_LIMIT, "the answer is over 16 MiB");
        }
        Ok((response.status().as_u16(), String::from_utf8(body)?))
    }
}

/// The configured address, or the partition's, with FIPS and IPv6 as configured.
async fn endpoint(config: &SdkConfig) -> Result<url::Url> {
    let key = ServiceConfigKey::builder().service_id("EC2");
    let key = key
        .env("AWS_ENDPOINT_URL")
        .profile("endpoint_url")
        .build()?;
    let own = config
        .service_config()
        .and_then(|services| services.load_config(key));
    if let Some(url) = own.as_deref().or(config.endpoint_url()) {
        return url
            .parse()
            .context("the configured endpoint is not a URL; correct AWS_ENDPOINT_URL");
    }
    // Auto Scaling's host names follow the same rules as EC2's.
    let parameters = Params::builder()
        .set_region(config.region().map(ToString::to_string))
        .use_fips(config.use_fips().unwrap_or(false))
        .use_dual_stack(config.use_dual_stack().unwrap_or(false))
        .build()?;
    let found = DefaultResolver::new().resolve_endpoint(&parameters).await;
    let found = found.map_err(|error| anyhow!(error))?;
    Ok(found.url().replacen("//autoscaling", "//ec2", 1).parse()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The right values are those of the endpoint tests in AWS's model of EC2.
    #[tokio::test]
    async fn each_partition_has_its_endpoint() {
        for (region, fips, dual_stack, host) in [
            ("us-west-2", false, false, "ec2.us-west-2.amazonaws.com"),
            ("us-west-2", true, false, "ec2-fips.us-west-2.amazonaws.com"),
            ("us-west-2", false, true, "ec2.us-west-2.api.aws"),
            (
                "cn-north-1",
                false,
                false,
                "ec2.cn-north-1.amazonaws.com.cn",
            ),
            (
                "cn-north-1",
                false,
                true,
                "ec2.cn-north-1.api.amazonwebservices.com.cn",
            ),
            (
                "us-gov-east-1",
                true,
                false,
                "ec2.us-gov-east-1.amazonaws.com",
            ),
            (
                "us-gov-east-1",
                true,
                true,
                "ec2-fips.us-gov-east-1.api.aws",
            ),
            (
                "us-iso-east-1",
                false,
                false,
                "ec2.us-iso-east-1.c2s.ic.gov",
            ),
        ] {
            let config = SdkConfig::builder().region(aws_config::Region::new(region));
            let config = config.use_fips(fips).use_dual_stack(dual_stack).build();
            assert_eq!(
                endpoint(&config).await.unwrap().as_str(),
                format!("https://{host}/")
            );
        }
    }
}
