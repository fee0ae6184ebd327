//! `make playground`: a shell beside a real control plane, in which to launch nodes and follow the manual.
//!
//! The same program is that shell's `instance` command, which asks the first over a socket.

mod account;
mod kit;

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bench::{Bench, is_real_root};
use clap::Parser;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::signal::unix::{SignalKind, signal};

use self::account::Account;
use self::kit::Kit;

const SOCKET: &str = "PLAYGROUND_SOCKET";
const LONGEST_REQUEST: u64 = 1 << 16;

/// Stands in for EC2. NODE is a Node's name, as `kubectl get nodes` prints it
#[derive(Parser, Serialize, Deserialize)]
#[command(name = "instance")]
enum Request {
    /// Boot a g4dn.xlarge from the agent's AMI, wait for its Node, and print that name
    Launch {
        /// Boot AWS's own AMI instead, with the agent's RPM in root's home folder
        #[arg(long)]
        stock: bool,
        /// A file of user data. The default is $USER_DATA, a NodeConfig for this cluster
        user_data: Option<PathBuf>,
    },
    /// Open a root shell on a node, or run one command there
    Shell {
        node: String,
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<String>,
    },
    /// Give a node a spot notice, and terminate it two minutes later
    Spot { node: String },
    /// Have a node's GPU driver log an Xid, such as 79 for a GPU that has fallen off the bus
    Xid { node: String, code: u32 },
    /// Terminate a node at once
    Terminate { node: String },
}

#[derive(Serialize, Deserialize)]
enum Answer {
    Print(String),
    Run(Vec<String>),
}

#[tokio::main]
async fn main() -> ExitCode {
    let outcome = match std::env::var_os(SOCKET) {
        Some(socket) => ask(socket.into(), Request::parse()).await,
        None => play().await,
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("playground: {error:#}");
        ExitCode::FAILURE
    })
}

async fn play() -> Result<ExitCode> {
    ensure!(
        is_real_root(),
        "its nodes need root: run this with sudo, or try `make demo`"
    );
    println!("... Starting the control plane, and packing the RPM and the images");
    let bench = Bench::start().await?;
    let (_dns, _) = bench.dns().await?;
    bench.shared_claim("checkpoints").await?;
    let kit = Kit::pack(&bench).await?;
    let socket = bench.folder().join("socket");
    let listener = UnixListener::bind(&socket)?;
    println!("{}", kit::WELCOME);

    // Ctrl-C is for what runs in the shell.
    let _interrupts = signal(SignalKind::interrupt())?;
    let mut shell = kit.shell(&bench).env(SOCKET, socket).spawn()?;
    let mut account = Account::new(&bench, kit);
    let mut ticks = tokio::time::interval(Duration::from_secs(1));
    loop {
        tokio::select! {
            status = shell.wait() => return Ok((status?.code().unwrap_or(1) as u8).into()),
            // A caller that has gone, or an API server that is busy, does not end the playground.
            caller = listener.accept() => drop(answer(caller?.0, &mut account).await),
            _ = ticks.tick() => drop(account.tend().await),
        }
    }
}

async fn answer(mut caller: UnixStream, account: &mut Account) -> Result<()> {
    let (mut bytes, mut request) = (Vec::new(), (&mut caller).take(LONGEST_REQUEST));
    tokio::time::timeout(Duration::from_secs(5), request.read_to_end(&mut bytes)).await??;
    let answer = account.serve(serde_json::from_slice(&bytes)?).await;
    let answer = answer.map_err(|error| format!("{error:#}"));
    Ok(caller.write_all(&serde_json::to_vec(&answer)?).await?)
}

async fn ask(socket: PathBuf, mut request: Request) -> Result<ExitCode> {
    if let Request::Launch { user_data, .. } = &mut request {
        *user_data = user_data.take().map(std::path::absolute).transpose()?;
    }
    let playground = UnixStream::connect(socket).await;
    let mut playground = playground.context("the playground has ended")?;
    playground.write_all(&serde_json::to_vec(&request)?).await?;
    playground.shutdown().await?;
    let mut bytes = Vec::new();
    playground.read_to_end(&mut bytes).await?;
    match serde_json::from_slice::<Result<Answer, String>>(&bytes)?.map_err(|text| anyhow!(text))? {
        Answer::Print(text) => println!("{text}"),
        Answer::Run(words) => Err(Command::new(&words[0]).args(&words[1..]).exec())?,
    }
    Ok(ExitCode::SUCCESS)
}
