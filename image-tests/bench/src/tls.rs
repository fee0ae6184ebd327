//! HTTPS in front of a stand-in, as AWS has it.

use std::sync::Arc;

use anyhow::Result;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::cluster::Bench;

/// Serves `url` with the API server's certificate until the program ends, and returns the new URL.
pub async fn https_front(bench: &Bench, url: &str) -> Result<String> {
    let certificate = CertificateDer::from_pem_file(bench.folder().join("server.crt"))?;
    let key = PrivateKeyDer::from_pem_file(bench.folder().join("server.key"))?;
    let config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth();
    let acceptor = TlsAcceptor::from(Arc::new(config.with_single_cert(vec![certificate], key)?));
    let listener = TcpListener::bind(bench.endpoint().replace("https://", "") + ":0").await?;
    let (front, behind) = (listener.local_addr()?, url.replace("http://", ""));
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(carry(acceptor.clone(), client, behind.clone()));
        }
    });
    Ok(format!("https://{front}"))
}

async fn carry(acceptor: TlsAcceptor, client: TcpStream, behind: String) -> Result<()> {
    let mut server = TcpStream::connect(behind).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    tokio::io::copy_bidirectional(&mut acceptor.accept(client).await?, &mut server).await?;
    Ok(())
}
