//! A proxy in front of the API server that delays or refuses the requests that a test picks.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use axum::body::{Body, Bytes};
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{HeaderMap, Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use reqwest::{Certificate, Client, Identity};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

use crate::{Beside, https_front};

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub is_watch: bool,
}

impl Request {
    pub fn is_write(&self) -> bool {
        // A review only asks who the caller is.
        self.method != "GET" && !self.path.ends_with("/selfsubjectreviews")
    }

    pub fn is_eviction(&self) -> bool {
        self.path.ends_with("/eviction")
    }

    pub fn is_pod_list(&self) -> bool {
        self.path == "/api/v1/pods" && !self.is_watch
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Treatment {
    /// Passed on, this much later.
    Delay(Duration),
    /// Answered with this status, in the API server's words.
    Refuse(u16),
}

type Rule = Box<dyn FnMut(&Request) -> Option<Treatment> + Send>;

struct Shared {
    server: String,
    /// For requests that bring a token, which the API server then judges.
    anonymous: Client,
    /// For the others, since a client certificate ends at the proxy.
    as_node: Client,
    rule: Mutex<Rule>,
    seen: Mutex<Vec<(Request, Option<Treatment>)>>,
}

pub struct Gateway {
    pub endpoint: String,
    shared: Arc<Shared>,
    task: JoinHandle<()>,
}

impl Gateway {
    /// Starts a proxy that passes everything on, and names it in the node's kubeconfig.
    pub async fn start(node: &Beside) -> Result<Self> {
        let bench = &node.bench;
        let mut kubeconfig: Value = serde_json::from_str(&bench.node_kubeconfig(&node.name)?)?;
        let mut identity = Vec::new();
        for part in ["client-certificate-data", "client-key-data"] {
            let encoded = kubeconfig["users"][0]["user"][part].as_str();
            identity.extend(STANDARD.decode(encoded.context("no certificate")?)?);
        }
        let authority = Certificate::from_pem(&STANDARD.decode(bench.ca_base64())?)?;
        let client = || {
            Client::builder()
                .no_proxy()
                .tls_certs_only([authority.clone()])
        };
        let shared = Arc::new(Shared {
            server: bench.endpoint(),
            anonymous: client().build()?,
            as_node: client().identity(Identity::from_pem(&identity)?).build()?,
            rule: Mutex::new(Box::new(|_| None)),
            seen: Mutex::default(),
        });

        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let endpoint = https_front(bench, &format!("http://{}", listener.local_addr()?)).await?;
        let routes = Router::new()
            .fallback(handle)
            .layer(DefaultBodyLimit::disable());
        let serving = axum::serve(listener, routes.with_state(shared.clone()));
        let task = tokio::spawn(async { drop(serving.await) });
        kubeconfig["clusters"][0]["cluster"]["server"] = json!(endpoint);
        node.write("var/lib/kubelet/kubeconfig", &kubeconfig.to_string())?;
        Ok(Self {
            endpoint,
            shared,
            task,
        })
    }

    /// From now on, treats so the requests that `picks`, and passes the others on.
    pub fn treat(
        &self,
        treatment: Treatment,
        mut picks: impl FnMut(&Request) -> bool + Send + 'static,
    ) {
        *self.shared.rule.lock().unwrap() =
            Box::new(move |request| picks(request).then_some(treatment));
    }

    pub fn pass_all(&self) {
        *self.shared.rule.lock().unwrap() = Box::new(|_| None);
    }

    pub fn requests(&self) -> Vec<Request> {
        let seen = self.shared.seen.lock().unwrap();
        seen.iter().map(|(request, _)| request.clone()).collect()
    }

    /// The requests that were delayed or refused.
    pub fn treated(&self) -> Vec<Request> {
        let seen = self.shared.seen.lock().unwrap();
        let treated = seen.iter().filter(|(_, treatment)| treatment.is_some());
        treated.map(|(request, _)| request.clone()).collect()
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn handle(
    State(shared): State<Arc<Shared>>,
    method: Method,
    uri: Uri,
    mut headers: HeaderMap,
    body: Bytes,
) -> Response {
    let request = Request {
        method: method.to_string(),
        path: uri.path().to_owned(),
        is_watch: uri
            .query()
            .is_some_and(|query| query.contains("watch=true")),
    };
    let treatment = shared.rule.lock().unwrap()(&request);
    shared.seen.lock().unwrap().push((request, treatment));
    match treatment {
        Some(Treatment::Refuse(code)) => return refusal(code),
        Some(Treatment::Delay(delay)) => tokio::time::sleep(delay).await,
        None => {}
    }

    let client = match headers.contains_key(header::AUTHORIZATION) {
        true => &shared.anonymous,
        false => &shared.as_node,
    };
    headers.remove(header::HOST);
    let onward = client.request(method, format!("{}{uri}", shared.server));
    let Ok(answer) = onward.headers(headers).body(body).send().await else {
        return refusal(502);
    };
    let (status, mut headers) = (answer.status(), answer.headers().clone());
    headers.remove(header::TRANSFER_ENCODING);
    let chunks = futures::stream::try_unfold(answer, async |mut answer| {
        let chunk = answer.chunk().await?;
        reqwest::Result::Ok(chunk.map(|chunk| (chunk, answer)))
    });
    (status, headers, Body::from_stream(chunks)).into_response()
}

fn refusal(code: u16) -> Response {
    let status = StatusCode::from_u16(code).expect("an HTTP status");
    let reason = status.canonical_reason().unwrap_or_default();
    let body = Json(json!({
        "apiVersion": "v1",
        "kind": "Status",
        "status": "Failure",
        "code": code,
        "reason": reason.replace(' ', ""),
        "message": reason,
    }));
    match status {
        StatusCode::TOO_MANY_REQUESTS => {
            (status, [(header::RETRY_AFTER, "1")], body).into_response()
        }
        _ => (status, body).into_response(),
    }
}
