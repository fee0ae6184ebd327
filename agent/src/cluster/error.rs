//! How a request to the API server can fail.

use std::time::Duration;

use crate::proxy::Address;
use crate::retry::Transient;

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

    /// Whether a budget or a policy stands behind it, and not only a busy server.
    /// A 429 or a 500 can be either.
    pub fn is_refusal(&self) -> bool {
        let Self::Answer { code, message } = self else {
            return false;
        };
        let message = message.to_lowercase().replace(' ', "");
        let names_a_rule =
            message.contains("disruptionbudget") || message.contains("deniedtherequest");
        names_a_rule || *code < 500 && !matches!(code, 401 | 404 | 408 | 409 | 429)
    }

    pub(super) fn late(waited: Duration) -> Self {
        Self::Unreachable(format!("no answer within {} s", waited.as_secs()))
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
            kube::Error::Api(status) => {
                // Only the details of a refused eviction name the budget.
                let causes = status
                    .details
                    .into_iter()
                    .flat_map(|details| details.causes);
                let budgets = causes.filter(|cause| cause.reason == "DisruptionBudget");
                let message = budgets.fold(status.message, |text, cause| {
                    format!("{text} {}", cause.message)
                });
                Self::Answer {
                    code: status.code,
                    message,
                }
            }
            kube::Error::Auth(error) => Self::Identity(plugin_failure(error)),
            error => Self::Unreachable(anyhow::Error::new(error).root_cause().to_string()),
        }
    }
}

impl From<kube::core::request::Error> for ClusterError {
    fn from(error: kube::core::request::Error) -> Self {
        kube::Error::BuildRequest(error).into()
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

#[cfg(test)]
mod tests {
    use super::ClusterError;

    #[test]
    fn a_busy_server_is_no_budget() {
        for (code, message, refusal) in [
            (
                429,
                "Cannot evict pod as it would violate the pod's disruption budget.",
                true,
            ),
            (
                500,
                "This pod has more than one PodDisruptionBudget, which the eviction subresource does not support.",
                true,
            ),
            (
                429,
                "admission webhook \"migrate.example\" denied the request: moving it",
                true,
            ),
            (403, "namespace a is being terminated", true),
            (429, "Too many requests, please try again later.", false),
            (500, "etcdserver: leader changed", false),
            (503, "", false),
        ] {
            let error = ClusterError::Answer {
                code,
                message: message.into(),
            };
            assert_eq!(error.is_refusal(), refusal, "{error}");
        }
    }
}
