//! SDK errors, reduced to what callers decide on and operators read.

use aws_sdk_eks::config::http::HttpResponse;
use aws_sdk_eks::error::{ProvideErrorMetadata, SdkError};

use super::credentials;
use crate::retry::Transient;

#[derive(Debug, thiserror::Error)]
#[error("{action} failed: {detail}")]
pub struct ApiError {
    /// As IAM names it, such as `ec2:DescribeInstances`.
    pub action: &'static str,
    /// The service's error code, if it answered.
    pub code: Option<String>,
    pub detail: String,
    pub transient: bool,
}

impl ApiError {
    pub(super) fn from_sdk<E>(action: &'static str, error: SdkError<E, HttpResponse>) -> Self
    where
        E: ProvideErrorMetadata + std::error::Error + Send + Sync + 'static,
    {
        let SdkError::ServiceError(answer) = &error else {
            let buildable = !matches!(error, SdkError::ConstructionFailure(_));
            return Self::unanswered(action, &anyhow::Error::new(error), buildable);
        };
        let status = answer.raw().status().as_u16();
        Self::refused(action, status, error.code(), error.message())
    }

    /// `buildable` is whether the request itself was sound.
    pub(super) fn unanswered(action: &'static str, error: &anyhow::Error, buildable: bool) -> Self {
        Self {
            action,
            code: None,
            detail: format!("{error:#}"),
            transient: buildable && !credentials::are_out_of_reach(error),
        }
    }

    pub(super) fn refused(
        action: &'static str,
        status: u16,
        given_code: Option<&str>,
        message: Option<&str>,
    ) -> Self {
        let code = given_code.unwrap_or_default();
        let throttled = code.contains("Throttl")
            || matches!(code, "RequestLimitExceeded" | "TooManyRequestsException");
        // New instances and their role's credentials take a moment to become known.
        let too_early = matches!(
            code,
            "InvalidInstanceID.NotFound" | "AuthFailure" | "RequestExpired" | "ExpiredToken"
        );
        let mut detail = format!(
            "{code} (HTTP {status}): {}",
            message.unwrap_or("no message")
        );
        if code.starts_with("AccessDenied") || code == "UnauthorizedOperation" {
            detail += &format!("; allow {action} in the IAM role");
        }
        Self {
            action,
            code: given_code.map(str::to_owned),
            detail: detail.trim_start().to_owned(),
            transient: throttled || too_early || status == 429 || status >= 500,
        }
    }

    /// Whether the service itself has said no, and would say so again.
    pub fn is_definite(&self) -> bool {
        self.code.is_some() && !self.transient
    }

    /// A successful answer that lacks something which should appear shortly.
    pub(super) fn not_yet(action: &'static str, detail: impl Into<String>) -> Self {
        Self {
            action,
            code: None,
            detail: detail.into(),
            transient: true,
        }
    }
}

impl Transient for ApiError {
    fn is_transient(&self) -> bool {
        self.transient
    }
}
