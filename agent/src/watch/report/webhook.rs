//! Telling a webhook of a notice, in a form that Slack accepts.

use std::time::Duration;

use anyhow::Result;
use serde_json::json;

use crate::aws::imds::Imds;
use crate::interruption::Notice;
use crate::proxy;
use crate::retry::{Transient, retry};
use crate::settings::interruption::{Action, SecretUrl};

const TIMEOUT: Duration = Duration::from_secs(5);
const TIME_LIMIT: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
struct Failure(anyhow::Error, bool);

impl Transient for Failure {
    fn is_transient(&self) -> bool {
        self.1
    }
}

pub struct Message {
    pub url: SecretUrl,
    pub notice: Notice,
    pub action: Action,
}

/// `name` is the Node's.
pub async fn send(
    Message {
        url,
        notice,
        action,
    }: &Message,
    imds: &Imds,
    name: Option<String>,
) -> Result<()> {
    // The instance's ID helps, but the news is worth sending without it.
    let identity = tokio::time::timeout(TIMEOUT, imds.identity())
        .await
        .ok()
        .and_then(Result::ok);
    let instance = identity.as_ref().map_or("an instance".into(), |it| {
        format!("{} ({})", it.instance_id, it.instance_type)
    });
    let body = json!({
        "text": format!("{notice} on {instance}, node {}. Action: {}.", name.as_deref().unwrap_or("unknown"), action.name()),
        "node": name,
        "instance_id": identity.map(|identity| identity.instance_id),
        "kind": notice.kind.name(),
        "detail": notice.detail,
        "deadline": notice.deadline.map(|deadline| format!("{deadline:.0}")),
        "action": action.name(),
    });
    // Making the client reads the system's certificates, which must not pause the drain.
    let client = tokio::task::spawn_blocking(|| proxy::client().timeout(TIMEOUT).build()).await??;
    let post = || async {
        let answer = client.post(url.reveal().clone()).json(&body).send().await;
        answer
            .and_then(reqwest::Response::error_for_status)
            .map_err(|error| {
                let transient = error
                    .status()
                    .is_none_or(|status| status.is_server_error() || status == 429);
                Failure(error.without_url().into(), transient)
            })
    };
    Ok(retry(TIME_LIMIT, post).await.map(drop)?)
}
