//! What a builder or a node downloads: the EFA installer and a container image.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use axum::Router;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bench::{Bench, Image};
use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

pub const EFA_VERSION: &str = "1.99.0";
pub const REGISTRY: &str = "111122223333.dkr.ecr.eu-west-1.amazonaws.com";
/// The repositories below this name need no password.
pub const PUBLIC: &str = "public";

/// What ECR hands out in a region.
pub fn password(region: &str) -> String {
    format!("password-for-{region}")
}

/// Leaves the files that AWS's installer would add to the source image's minimal install.
const INSTALLER: &str = r#"#!/bin/bash
set -e
if [[ $* != *--minimal* ]]; then install -D /bin/true /opt/amazon/efa/bin/fi_info; fi
echo '# EFA installer version: 1.99.0' >/opt/amazon/efa_installed_packages
"#;

pub struct Downloads {
    pub url: String,
    pub efa_sha256: String,
    files: Arc<Files>,
}

struct Files {
    efa: Vec<u8>,
    layout: BTreeMap<String, Vec<u8>>,
    requests: Mutex<Vec<String>>,
}

impl Downloads {
    pub fn serve(bench: &Bench) -> Result<Self> {
        let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o755);
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(INSTALLER.len() as u64);
        let path = "aws-efa-installer/efa_installer.sh";
        archive.append_data(&mut header, path, INSTALLER.as_bytes())?;
        let efa = archive.into_inner()?.finish()?;
        let efa_sha256 = hex::encode(Sha256::digest(&efa));

        let image = Image::new("", json!({"Cmd": ["/bin/echo", "from the baked image"]}));
        let mut programs = ["/bin/echo", "/bin/sh", "/bin/sleep"].into_iter();
        let image = programs.try_fold(image, |image, path| image.program(path, path))?;
        let files = Arc::new(Files {
            efa,
            layout: Image::layout(&[image])?,
            requests: Mutex::default(),
        });
        let listener = bench.listener()?;
        let url = format!("http://{}", listener.local_addr()?);
        listener.set_nonblocking(true)?;
        let listener = tokio::net::TcpListener::from_std(listener)?;
        let routes = Router::new().fallback(answer).with_state(files.clone());
        tokio::spawn(axum::serve(listener, routes).into_future());
        Ok(Self {
            url,
            efa_sha256,
            files,
        })
    }

    /// The path and query of each request so far.
    pub fn requests(&self) -> Vec<String> {
        self.files.requests.lock().unwrap().clone()
    }
}

async fn answer(State(files): State<Arc<Files>>, uri: Uri, headers: HeaderMap) -> Response {
    let asked = uri.path_and_query().map(ToString::to_string);
    files.requests.lock().unwrap().extend(asked);
    if uri.path() == format!("/aws-efa-installer-{EFA_VERSION}.tar.gz") {
        return files.efa.clone().into_response();
    }
    let Some(repository) = uri.path().strip_prefix("/v2/") else {
        return StatusCode::NOT_FOUND.into_response();
    };
    let login = STANDARD.encode(format!("AWS:{}", password("eu-west-1")));
    let given = headers.get("authorization");
    if !repository.starts_with(PUBLIC)
        && given.is_none_or(|given| *given != format!("Basic {login}"))
    {
        let challenge = [("www-authenticate", "Basic realm=\"ecr\"")];
        return (StatusCode::UNAUTHORIZED, challenge).into_response();
    }
    let index: Value = serde_json::from_slice(&files.layout["index.json"]).unwrap();
    let manifest = |field: &str| index["manifests"][0][field].as_str().unwrap();
    let (kind, digest) = match uri.path().rsplit_once("/blobs/") {
        Some((_, digest)) => ("application/octet-stream", digest),
        None => (manifest("mediaType"), manifest("digest")),
    };
    let headers = [("content-type", kind), ("docker-content-digest", digest)];
    match files
        .layout
        .get(&format!("blobs/{}", digest.replace(':', "/")))
    {
        Some(blob) => (headers, blob.clone()).into_response(),
        None => StatusCode::NOT_FOUND.into_response(),
    }
}
