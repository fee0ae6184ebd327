//! Requests and answers in the AWS wire protocols.

use std::collections::BTreeMap;

use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

/// One API call.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Call {
    /// The service, region and key that the call was signed for; empty if it was unsigned.
    pub service: String,
    pub region: String,
    pub access_key_id: String,
    /// Such as `DescribeInstances`.
    pub action: String,
    /// Form fields (`InstanceId.1`), a JSON body's top-level fields, or an EKS cluster's `name`.
    pub params: BTreeMap<String, String>,
}

impl Call {
    pub(super) fn parse(method: &Method, uri: &Uri, headers: &HeaderMap, body: &[u8]) -> Self {
        let header = |name| headers.get(name).and_then(|value| value.to_str().ok());
        let scope = header("authorization").and_then(|text| text.split_once("Credential="));
        let scope: Vec<_> = scope.map_or("", |(_, scope)| scope).split('/').collect();
        let part = |index| scope.get(index).copied().unwrap_or("").to_owned();

        let cluster = uri.path().strip_prefix("/clusters/");
        let cluster = cluster.filter(|_| method == Method::GET);
        let group = cluster.and_then(|path| path.split_once("/node-groups/"));
        let (action, params) = if let Some((_, name)) = group {
            let params = [("nodegroupName".to_owned(), name.to_owned())];
            ("DescribeNodegroup".to_owned(), params.into())
        } else if let Some(name) = cluster.filter(|name| !name.contains('/')) {
            let params = [("name".to_owned(), name.to_owned())];
            ("DescribeCluster".to_owned(), params.into())
        } else if let Some(target) = header("x-amz-target") {
            let fields: BTreeMap<String, Value> = serde_json::from_slice(body).unwrap_or_default();
            let text = |value: Value| value.as_str().map_or(value.to_string(), str::to_owned);
            let params = fields.into_iter().map(|(name, value)| (name, text(value)));
            let action = target.rsplit('.').next().unwrap_or(target);
            (action.to_owned(), params.collect())
        } else {
            let mut form: BTreeMap<_, _> = url::form_urlencoded::parse(body).into_owned().collect();
            let action = form.remove("Action");
            (action.unwrap_or(format!("{method} {}", uri.path())), form)
        };
        Self {
            service: part(3),
            region: part(2),
            access_key_id: part(0),
            action,
            params,
        }
    }

    /// A parameter's value, or the empty string.
    pub fn param(&self, name: &str) -> &str {
        self.params.get(name).map_or("", String::as_str)
    }
}

#[derive(Clone, Debug)]
pub struct Reply {
    pub status: u16,
    pub content_type: &'static str,
    pub body: Vec<u8>,
}

impl Reply {
    /// Success for EC2 or Auto Scaling: `members` inside the envelope that the service uses.
    pub fn xml(call: &Call, members: &str) -> Self {
        let action = &call.action;
        let content = match call.service.as_str() {
            "ec2" => members.to_owned(),
            _ => format!("<{action}Result>{members}</{action}Result>"),
        };
        let body = format!("<{action}Response>{content}</{action}Response>");
        Self::new(200, "text/xml", body)
    }

    /// Success for EKS or SQS.
    pub fn json(body: &Value) -> Self {
        Self::new(200, "application/json", body.to_string())
    }

    /// An error, in the format of the service that was called.
    pub fn error(call: &Call, status: u16, code: &str, message: &str) -> Self {
        let escaped = message.replace('&', "&amp;").replace('<', "&lt;");
        let error = format!("<Error><Code>{code}</Code><Message>{escaped}</Message></Error>");
        let (content_type, body) = match call.service.as_str() {
            "ec2" => (
                "text/xml",
                format!("<Response><Errors>{error}</Errors></Response>"),
            ),
            "autoscaling" | "sts" => (
                "text/xml",
                format!("<ErrorResponse>{error}</ErrorResponse>"),
            ),
            _ => (
                "application/json",
                json!({"__type": code, "message": message}).to_string(),
            ),
        };
        Self::new(status, content_type, body)
    }

    pub fn new(status: u16, content_type: &'static str, body: impl Into<Vec<u8>>) -> Self {
        let body = body.into();
        Self {
            status,
            content_type,
            body,
        }
    }
}

impl IntoResponse for Reply {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.status).expect("an HTTP status");
        (status, [("content-type", self.content_type)], self.body).into_response()
    }
}
