//! A forward proxy that notes who asked for what. It speaks HTTP and SOCKS 5 on one port.

use std::collections::HashMap;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::server::{Server, loopback};

type Client = BufReader<TcpStream>;

/// One request, or one tunnel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Passage {
    /// `HOST:PORT`, as the client named it.
    pub target: String,
    /// `USER:PASSWORD`
    pub credentials: Option<String>,
}

#[derive(Default)]
struct State {
    credentials: Option<String>,
    allowed: HashMap<String, String>,
    seen: Vec<Passage>,
}

/// It refuses every target until that is allowed, and resolves no name.
pub struct Proxy {
    server: Server,
    state: Arc<Mutex<State>>,
}

impl Proxy {
    pub fn start() -> Self {
        Self::serve(loopback())
    }

    pub fn serve(listener: TcpListener) -> Self {
        let state = Arc::<Mutex<State>>::default();
        let shared = state.clone();
        let server = Server::run(listener, async move |listener| {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(carry(BufReader::new(client), shared.clone()));
            }
        });
        Self { server, state }
    }

    /// `HOST:PORT`
    pub fn address(&self) -> &str {
        self.server.url.trim_start_matches("http://")
    }

    /// Refuses whoever does not give this `USER:PASSWORD`.
    pub fn require(&self, credentials: &str) {
        self.state.lock().unwrap().credentials = Some(credentials.into());
    }

    /// Carries what is meant for the URL `asked` to the server at the URL `real`.
    pub fn allow(&self, asked: &str, real: &str) {
        let [asked, real] = [asked, real].map(|url| target_of(url).expect("a URL"));
        self.state.lock().unwrap().allowed.insert(asked, real);
    }

    /// What it was asked for since the last call, refused or not.
    pub fn take(&self) -> Vec<Passage> {
        std::mem::take(&mut self.state.lock().unwrap().seen)
    }
}

fn target_of(url: &str) -> Option<String> {
    let url = url::Url::parse(url).ok()?;
    Some(format!("{}:{}", url.host()?, url.port_or_known_default()?))
}

/// The server to connect to, or the HTTP status of a refusal.
fn admit(state: &Mutex<State>, passage: Passage) -> Result<String, &'static str> {
    let mut state = state.lock().unwrap();
    state.seen.push(passage.clone());
    if state.credentials.is_some() && state.credentials != passage.credentials {
        return Err("407 Proxy Authentication Required");
    }
    let server = state.allowed.get(&passage.target);
    server.cloned().ok_or("403 Forbidden")
}

async fn carry(mut client: Client, state: Arc<Mutex<State>>) -> Result<()> {
    let mut server = match client.fill_buf().await?.first() {
        Some(5) => socks(&mut client, &state).await?,
        _ => http(&mut client, &state).await?,
    };
    tokio::io::copy_bidirectional(&mut client, &mut server).await?;
    Ok(())
}

async fn http(client: &mut Client, state: &Mutex<State>) -> Result<TcpStream> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        ensure!(client.read_line(&mut head).await? > 0, "the client left");
    }
    let is_tunnel = head.starts_with("CONNECT ");
    let target = head.split(' ').nth(1).context("no request line")?;
    let target = match is_tunnel {
        true => target.to_owned(),
        false => target_of(target).context("not a request for a proxy")?,
    };
    let mut headers = head.lines().filter_map(|line| line.split_once(": Basic "));
    let credentials = headers
        .find(|(name, _)| name.eq_ignore_ascii_case("proxy-authorization"))
        .and_then(|(_, code)| String::from_utf8(STANDARD.decode(code).ok()?).ok());
    let passage = Passage {
        target,
        credentials,
    };
    let mut server = match admit(state, passage) {
        Ok(server) => TcpStream::connect(server).await?,
        Err(status) => {
            let refusal = format!("HTTP/1.1 {status}\r\ncontent-length: 0\r\n\r\n");
            client.write_all(refusal.as_bytes()).await?;
            anyhow::bail!("refused");
        }
    };
    if is_tunnel {
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    } else {
        // The next request may be for another server.
        let head = head.replacen("\r\n", "\r\nconnection: close\r\n", 1);
        server.write_all(head.as_bytes()).await?;
    }
    Ok(server)
}

/// RFC 1928, with no authentication.
async fn socks(client: &mut Client, state: &Mutex<State>) -> Result<TcpStream> {
    async fn counted(client: &mut Client) -> Result<Vec<u8>> {
        let mut bytes = vec![0; client.read_u8().await?.into()];
        client.read_exact(&mut bytes).await?;
        Ok(bytes)
    }
    client.read_u8().await?;
    counted(client).await?;
    client.write_all(&[5, 0]).await?;
    let target = match client.read_u32().await?.to_be_bytes() {
        [5, 1, 0, 1] => {
            let address = Ipv4Addr::from(client.read_u32().await?);
            SocketAddr::from((address, client.read_u16().await?)).to_string()
        }
        [5, 1, 0, 4] => {
            let address = Ipv6Addr::from(client.read_u128().await?);
            SocketAddr::from((address, client.read_u16().await?)).to_string()
        }
        _ => {
            let name = String::from_utf8(counted(client).await?)?;
            format!("{name}:{}", client.read_u16().await?)
        }
    };
    let passage = Passage {
        target,
        credentials: None,
    };
    let server = admit(state, passage);
    let verdict = if server.is_ok() { 0 } else { 2 };
    let reply = [5, verdict, 0, 1, 0, 0, 0, 0, 0, 0];
    client.write_all(&reply).await?;
    Ok(TcpStream::connect(server.map_err(anyhow::Error::msg)?).await?)
}
