//! Brings the archive into a private folder, and hashes it on the way.

use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use sha2::{Digest, Sha256};
use url::Url;

use crate::error::invalid;
use crate::proxy;
use crate::retry::Pace;

/// Releases are about 700 MB.
const SIZE_LIMIT: u64 = 4 << 30;
const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(1800);
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
const RETRIES: usize = 2;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(3);

#[derive(Debug, PartialEq)]
pub enum Place {
    Url(Url),
    File(PathBuf),
}

/// Without the password or signature that a mirror's address may hold.
impl std::fmt::Display for Place {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Url(url) => write!(out, "{}{}", url.origin().ascii_serialization(), url.path()),
            Self::File(path) => path.display().fmt(out),
        }
    }
}

enum Failure {
    /// Another try may do better.
    Network(anyhow::Error),
    Final(anyhow::Error),
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self::Final(error)
    }
}

/// Returns the archive's SHA-256. `make_room` is told its size before any of it is stored.
pub async fn fetch(
    place: &Place,
    to: &Path,
    make_room: impl Fn(u64) -> Result<()>,
) -> Result<String> {
    Ok(match place {
        Place::File(path) => copy(path, to, make_room)?,
        Place::Url(url) => {
            let mut waits = Pace::Steady.waits().take(RETRIES);
            loop {
                match (download(url, to, &make_room).await, waits.next()) {
                    (Ok(digest), _) => break digest,
                    (Err(Failure::Network(error)), Some(wait)) => {
                        tracing::warn!(
                            error = format!("{error:#}"),
                            "the download failed; trying again"
                        );
                        tokio::time::sleep(wait).await;
                    }
                    (Err(Failure::Network(error)), None) => {
                        return Err(anyhow!(
                            "cannot download {place}: {error:#}; check the network and any proxy, or use --mirror or --file"
                        ));
                    }
                    (Err(Failure::Final(error)), _) => {
                        return Err(error.context(format!("cannot download {place}")));
                    }
                }
            }
        }
    })
}

/// A copy is what gets verified, so the original cannot change before it is unpacked.
fn copy(from: &Path, to: &Path, make_room: impl Fn(u64) -> Result<()>) -> Result<String> {
    let unreadable = |error| {
        invalid!(
            "cannot read --file {}: {error}; give the path of the installer's archive",
            from.display()
        )
    };
    let metadata = from.metadata().map_err(unreadable)?;
    if !metadata.is_file() {
        return Err(unreadable(std::io::Error::other("it is not a file")));
    }
    let mut file = File::open(from).map_err(unreadable)?;
    make_room(metadata.len())?;
    let mut sink = Sink::new(to, Some(metadata.len()))?;
    let mut buffer = vec![0; 1 << 20];
    loop {
        match file.read(&mut buffer).map_err(unreadable)? {
            0 => return Ok(sink.digest()),
            length => sink.write(&buffer[..length])?,
        }
    }
}

async fn download(
    url: &Url,
    to: &Path,
    make_room: impl Fn(u64) -> Result<()>,
) -> Result<String, Failure> {
    let client = proxy::client()
        .connect_timeout(STALL_TIMEOUT)
        .read_timeout(STALL_TIMEOUT)
        .timeout(DOWNLOAD_TIMEOUT);
    let client = client.build().context("cannot set up an HTTP client")?;
    let mut response = client
        .get(url.clone())
        .send()
        .await
        .map_err(|error| Failure::Network(error.without_url().into()))?;
    match response.status() {
        status if status.is_success() => {}
        status if status.is_server_error() || status.as_u16() == 429 => {
            return Err(Failure::Network(anyhow!("the server answered {status}")));
        }
        status => {
            return Err(
                anyhow!("the server answered {status}; check the version and the address").into(),
            );
        }
    }
    make_room(response.content_length().unwrap_or(0))?;
    let mut sink = Sink::new(to, response.content_length())?;
    loop {
        match response.chunk().await {
            Ok(Some(chunk)) => sink.write(&chunk)?,
            Ok(None) => return Ok(sink.digest()),
            Err(error) => {
                let error = anyhow::Error::new(error.without_url());
                return Err(Failure::Network(
                    error.context(format!("it was cut off after {} bytes", sink.written)),
                ));
            }
        }
    }
}

/// Stores, hashes and counts.
struct Sink<'a> {
    path: &'a Path,
    file: File,
    hash: Sha256,
    written: u64,
    total: Option<u64>,
    shown: Instant,
}

impl<'a> Sink<'a> {
    fn new(path: &'a Path, total: Option<u64>) -> Result<Self> {
        let file =
            File::create(path).with_context(|| format!("cannot create {}", path.display()))?;
        Ok(Self {
            path,
            file,
            hash: Sha256::new(),
            written: 0,
            total,
            shown: Instant::now(),
        })
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.written += bytes.len() as u64;
        ensure!(
            self.written <= SIZE_LIMIT,
            "the archive is over {} GiB, which no EFA release is",
            SIZE_LIMIT >> 30
        );
        self.file
            .write_all(bytes)
            .with_context(|| format!("cannot write {}", self.path.display()))?;
        self.hash.update(bytes);
        if self.shown.elapsed() >= PROGRESS_INTERVAL {
            self.shown = Instant::now();
            tracing::info!(
                mib = self.written >> 20,
                of_mib = self.total.map(|total| total >> 20),
                "still fetching"
            );
        }
        Ok(())
    }

    fn digest(self) -> String {
        hex::encode(self.hash.finalize())
    }
}
