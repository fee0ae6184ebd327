//! A child process that calls a driver. A driver can block its caller for ever, beyond the
//! reach of SIGKILL, so this same binary is run again to make the calls, and reports in JSON lines.

use std::io::{self, Write};
use std::process::Stdio;

use nix::sys::prctl;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::Signal;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{Child, ChildStdout, Command};

use crate::host::Root;

const MESSAGE_LIMIT: u64 = 1 << 20;

/// A running child. Dropping it kills the process, without waiting for it.
pub struct Probe {
    process: Child,
    output: BufReader<ChildStdout>,
}

impl Probe {
    pub fn start(root: &Root, arguments: &[&str], variables: &[(&str, &str)]) -> io::Result<Self> {
        // This path still works after an upgrade has replaced the binary.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("gpu-node-agent").args(arguments);
        if let Some(folder) = root.folder() {
            command.arg("--root").arg(folder);
        }
        // A stuck child must not keep open a pipe that our own caller reads.
        let mut process = command
            .envs(variables.iter().copied())
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .kill_on_drop(true)
            .spawn()?;
        let output = BufReader::new(process.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?);
        Ok(Self { process, output })
    }

    /// Skips whatever the library itself prints.
    pub async fn next<M: DeserializeOwned>(&mut self) -> Option<M> {
        let mut line = Vec::new();
        while (&mut self.output)
            .take(MESSAGE_LIMIT)
            .read_until(b'\n', &mut line)
            .await
            .ok()?
            > 0
        {
            if let Ok(message) = serde_json::from_slice(&line) {
                return Some(message);
            }
            line.clear();
        }
        None
    }

    /// Waits for its end, too.
    pub async fn kill(&mut self) -> io::Result<()> {
        self.process.kill().await
    }

    /// Waits for its end, and says how that came.
    pub async fn ended(&mut self) -> String {
        let status = self.process.wait().await;
        status.map_or_else(|error| error.to_string(), |status| status.to_string())
    }
}

/// For the child, before it loads a library: it ends with its parent, and a crash a minute
/// does not fill the disk.
pub fn confine() {
    let _ = prctl::set_pdeathsig(Signal::SIGKILL);
    let _ = setrlimit(Resource::RLIMIT_CORE, 0, 0);
}

/// From the child to its parent.
pub fn send(message: &impl Serialize) {
    let line = serde_json::to_string(message).unwrap_or_default();
    // The first line break ends anything that the library has printed.
    if writeln!(io::stdout(), "\n{line}").is_err() {
        std::process::exit(1);
    }
}
