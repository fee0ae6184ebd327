//! A link to the API server that can be broken.

use anyhow::{Result, ensure};
use bench::Bench;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinHandle;

#[derive(Clone, Copy, PartialEq)]
pub enum Link {
    Open,
    /// As while the API server restarts: connections break, and new ones fail.
    Reset,
    /// As in a partition: nothing passes, and nothing says so.
    Silent,
}

/// Stands between one node and the API server.
pub struct Proxy {
    pub endpoint: String,
    pub link: watch::Sender<Link>,
    task: JoinHandle<()>,
}

impl Proxy {
    /// Leads to `endpoint`, the URL of a gateway to the API server.
    pub async fn start(bench: &Bench, endpoint: &str) -> Result<Self> {
        // On the API server's own address, which its certificate names.
        let address = bench.endpoint().replace("https://", "");
        let listener = TcpListener::bind(format!("{address}:0")).await?;
        let server = endpoint.replace("https://", "");
        let endpoint = format!("https://{}", listener.local_addr()?);
        let (link, state) = watch::channel(Link::Open);
        let task = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(Self::carry(client, server.clone(), state.clone()));
            }
        });
        Ok(Self {
            endpoint,
            link,
            task,
        })
    }

    async fn carry(
        mut client: TcpStream,
        server: String,
        mut link: watch::Receiver<Link>,
    ) -> Result<()> {
        let mut server = TcpStream::connect(server).await?;
        let mut copy = std::pin::pin!(tokio::io::copy_bidirectional(&mut client, &mut server));
        loop {
            let state = *link.borrow_and_update();
            ensure!(state != Link::Reset);
            tokio::select! {
                ended = &mut copy, if state == Link::Open => return Ok(ended.map(drop)?),
                changed = link.changed() => changed?,
            }
        }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.task.abort();
    }
}
