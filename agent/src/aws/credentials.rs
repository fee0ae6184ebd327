//! The SDK's usual credential chain, ending in our own metadata client.

use anyhow::Context;
use aws_config::ecs::EcsCredentialsProvider;
use aws_config::environment::EnvironmentVariableCredentialsProvider;
use aws_config::meta::credentials::CredentialsProviderChain;
use aws_config::profile::ProfileFileCredentialsProvider;
use aws_config::provider_config::ProviderConfig;
use aws_config::web_identity_token::WebIdentityTokenCredentialsProvider;
use aws_credential_types::Credentials;
use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{ProvideCredentials, future};
use jiff::Timestamp;
use serde::Deserialize;

use super::imds::{Imds, ImdsError};
use super::{Region, http};
use crate::retry::Transient;

const TIMEOUT: std::time::Duration = std::time::Duration::from_secs(40);
const ROLES: &str = "meta-data/iam/security-credentials/";

pub fn chain(region: &Region, imds: &Imds) -> CredentialsProviderChain {
    let config = ProviderConfig::without_region()
        .with_region(Some(region.to_sdk()))
        .with_http_client(http::Client::default())
        .with_behavior_version(Some(aws_config::BehaviorVersion::latest()));
    let mut chain = CredentialsProviderChain::first_try(
        "Environment",
        EnvironmentVariableCredentialsProvider::new(),
    )
    .or_else(
        "Profile",
        ProfileFileCredentialsProvider::builder()
            .configure(&config)
            .build(),
    );
    // These two build an HTTPS client, which a node that never uses them need not pay for.
    let is_set = |name| std::env::var_os(name).is_some();
    if is_set("AWS_WEB_IDENTITY_TOKEN_FILE") {
        chain = chain.or_else(
            "WebIdentity",
            WebIdentityTokenCredentialsProvider::builder()
                .configure(&config)
                .build(),
        );
    }
    if is_set("AWS_CONTAINER_CREDENTIALS_FULL_URI")
        || is_set("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI")
    {
        chain = chain.or_else(
            "Container",
            EcsCredentialsProvider::builder().configure(&config).build(),
        );
    }
    chain.or_else("InstanceRole", InstanceRole(imds.clone()))
}

/// The keys that the chain gives now.
pub(super) async fn current(region: &Region, imds: &Imds) -> anyhow::Result<Credentials> {
    tokio::time::timeout(TIMEOUT, chain(region, imds).provide_credentials())
        .await
        .context("no AWS credentials came in time")?
        .context("cannot get AWS credentials")
}

pub async fn verify(region: &Region, imds: &Imds) -> anyhow::Result<()> {
    current(region, imds).await.map(drop)
}

/// Whether a call failed for want of credentials that no retry will bring.
pub fn are_out_of_reach(error: &anyhow::Error) -> bool {
    error
        .chain()
        .filter_map(|cause| cause.downcast_ref::<ImdsError>())
        .any(|cause| !cause.is_transient())
}

#[derive(Debug)]
struct InstanceRole(Imds);

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct RoleKeys {
    access_key_id: String,
    secret_access_key: String,
    token: Option<String>,
    expiration: Option<Timestamp>,
}

impl InstanceRole {
    async fn keys(&self) -> Result<Credentials, ImdsError> {
        let roles = self.0.text(ROLES).await?;
        let role = roles
            .as_deref()
            .and_then(|roles| roles.lines().next())
            .ok_or(ImdsError::NoRole)?;
        let keys: RoleKeys = self.0.json(&format!("{ROLES}{role}")).await?;
        let expires = keys.expiration.map(Into::into);
        Ok(Credentials::new(
            keys.access_key_id,
            keys.secret_access_key,
            keys.token,
            expires,
            "InstanceRole",
        ))
    }
}

impl ProvideCredentials for InstanceRole {
    fn provide_credentials<'a>(&'a self) -> future::ProvideCredentials<'a>
    where
        Self: 'a,
    {
        future::ProvideCredentials::new(async {
            self.keys().await.map_err(CredentialsError::provider_error)
        })
    }
}
