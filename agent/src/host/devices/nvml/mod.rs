//! NVML, kept at arm's length. A driver can block its caller for ever, beyond
//! the reach of SIGKILL, so every call is made by a child process: this same
//! binary, run with [`CHILD_COMMAND`].

mod calls;
mod child;
mod links;
mod sample;
mod usage;

use std::fs::File;
use std::io;
use std::process::Stdio;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{Child, ChildStdout, Command};
use tokio::time::{Instant, timeout_at};

pub use child::serve;
#[cfg(test)]
pub use sample::ErrorCount;
use sample::Message;
pub use sample::{Counter, ErrorKind, Fabric, Gpu, MigInstance, NoSample, Sample, XidEvent};

use crate::host::Root;
use crate::host::state::RUNTIME_FOLDER;

pub const CHILD_COMMAND: &str = "nvml-child";
const MESSAGE_LIMIT: u64 = 1 << 20;
/// How long a complete sample waits for NVML to shut down.
const SHUTDOWN_WAIT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Job {
    /// Read every GPU once.
    Sample,
    /// Pass on Xid events.
    Listen,
}

impl Job {
    fn name(self) -> &'static str {
        match self {
            Self::Sample => "sample",
            Self::Listen => "listen",
        }
    }

    /// A child holds this file's lock for as long as it lives. One that is stuck
    /// in the driver keeps the next ones out of it, where they can be killed.
    fn lock_file(self, root: &Root) -> io::Result<File> {
        root.lock_file(format!("{RUNTIME_FOLDER}/nvml-{}.lock", self.name()))
    }
}

/// A running child. Dropping it kills the process, without waiting for it.
struct Running {
    process: Child,
    output: BufReader<ChildStdout>,
}

impl Running {
    fn start(root: &Root, job: Job) -> io::Result<Self> {
        // This path still works after an upgrade has replaced the binary.
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("gpu-node-agent")
            .args([CHILD_COMMAND, job.name()]);
        if let Some(folder) = root.folder() {
            command.arg("--root").arg(folder);
        }
        // A stuck child must not keep open a pipe that our own caller reads.
        let mut process = command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .kill_on_drop(true)
            .spawn()?;
        let output = BufReader::new(process.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?);
        Ok(Self { process, output })
    }

    /// Skips whatever the library itself prints.
    async fn next(&mut self) -> Option<Message> {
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
}

/// Reads every GPU, or gives up after `time_limit`.
pub async fn sample(root: &Root, time_limit: Duration) -> Result<Sample, NoSample> {
    let mut child = Running::start(root, Job::Sample)
        .map_err(|error| NoSample::Failed(format!("its probe did not start: {error}")))?;
    let (mut stage, deadline) = ("starting".to_owned(), Instant::now() + time_limit);
    let read = timeout_at(deadline, async {
        while let Some(message) = child.next().await {
            match message {
                Message::Stage(next) => stage = next,
                Message::Done(done) => return Ok(done),
                Message::Xid(_) => {}
            }
        }
        let ended = child.process.wait().await;
        Err(ended.map_or_else(|error| error.to_string(), |status| status.to_string()))
    });
    match read.await {
        Ok(Ok(done)) => {
            // A slow shutdown goes on behind our back, until the same deadline.
            let ending = tokio::spawn(timeout_at(deadline, async move {
                while child.next().await.is_some() {}
                child.process.wait().await
            }));
            let _ = timeout_at(Instant::now() + SHUTDOWN_WAIT, ending).await;
            done
        }
        Ok(Err(status)) => Err(NoSample::Crashed { status, stage }),
        Err(_) => Err(NoSample::Hung {
            seconds: time_limit.as_secs(),
            stage,
        }),
    }
}

/// Delivers Xid events until NVML fails. Dropping the future lets go of the GPUs.
pub async fn listen(root: &Root, mut deliver: impl FnMut(XidEvent)) -> io::Result<()> {
    let mut child = Running::start(root, Job::Listen)?;
    while let Some(message) = child.next().await {
        if let Message::Xid(event) = message {
            deliver(event);
        }
    }
    Ok(())
}

/// Whether any child of any agent process has NVML open.
pub fn in_use(root: &Root) -> bool {
    [Job::Sample, Job::Listen].into_iter().any(|job| {
        job.lock_file(root)
            .is_ok_and(|file| file.try_lock().is_err())
    })
}
