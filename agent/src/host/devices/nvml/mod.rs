//! NVML, kept at arm's length: every call is made by a [probe](super::probe).

#![allow(unsafe_code, reason = "NVML is a C library")]

mod calls;
mod child;
mod gpm;
mod links;
mod measurement;
mod meters;
mod sample;
mod usage;

use std::fs::File;
use std::io;
use std::time::Duration;

use tokio::time::{Instant, timeout, timeout_at};

pub use child::serve;
pub use measurement::{GpuInstance, MeasuredGpu, Measurement, Quantity};
#[cfg(test)]
pub use sample::ErrorCount;
use sample::Message;
pub use sample::{Counter, ErrorKind, Fabric, Gpu, MigInstance, NoSample, Sample, XidEvent};

use super::probe::Probe;
use crate::host::Root;
use crate::host::state::RUNTIME_FOLDER;

pub const CHILD_COMMAND: &str = "nvml-child";
/// How long a complete sample waits for NVML to shut down.
const SHUTDOWN_WAIT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Job {
    /// Read every GPU once.
    Sample,
    /// Pass on Xid events.
    Listen,
    /// Read what every GPU is doing, once.
    Measure,
}

impl Job {
    fn name(self) -> &'static str {
        match self {
            Self::Sample => "sample",
            Self::Listen => "listen",
            Self::Measure => "measure",
        }
    }

    fn start(self, root: &Root) -> io::Result<Probe> {
        Probe::start(root, &[CHILD_COMMAND, self.name()], &[])
    }

    /// A child holds this file's lock for as long as it lives. One that is stuck
    /// in the driver keeps the next ones out of it, where they can be killed.
    fn lock_file(self, root: &Root) -> io::Result<File> {
        root.lock_file(format!("{RUNTIME_FOLDER}/nvml-{}.lock", self.name()))
    }
}

/// A child that has a time limit for its job.
struct Reading {
    child: Probe,
    stage: String,
    started: Instant,
    time_limit: Duration,
}

impl Reading {
    fn start(job: Job, root: &Root, time_limit: Duration) -> Result<Self, NoSample> {
        let failed = |error| NoSample::Failed(format!("its probe did not start: {error}"));
        Ok(Self {
            child: job.start(root).map_err(failed)?,
            stage: "starting".into(),
            started: Instant::now(),
            time_limit,
        })
    }

    /// Its next answer. Whichever way the child ends, that is [`NoSample::Crashed`].
    async fn next(&mut self) -> Result<Message, NoSample> {
        let read = timeout_at(self.started + self.time_limit, async {
            while let Some(message) = self.child.next().await {
                match message {
                    Message::Stage(next) => self.stage = next,
                    answer => return Ok(answer),
                }
            }
            Err(self.child.ended().await)
        });
        let (read, stage) = (read.await, self.stage.clone());
        match read {
            Ok(read) => read.map_err(|status| NoSample::Crashed { status, stage }),
            Err(_) => Err(NoSample::Hung {
                seconds: self.time_limit.as_secs(),
                stage,
            }),
        }
    }
}

/// Reads every GPU, or gives up after `time_limit`.
pub async fn sample(root: &Root, time_limit: Duration) -> Result<Sample, NoSample> {
    let mut reading = Reading::start(Job::Sample, root, time_limit)?;
    loop {
        if let Message::Done(done) = reading.next().await? {
            // A slow shutdown goes on behind our back, until the same deadline.
            let ending = tokio::spawn(async move { while reading.next().await.is_ok() {} });
            let _ = timeout(SHUTDOWN_WAIT, ending).await;
            return done;
        }
    }
}

/// Returns once the GPUs are closed again, or gives up after `time_limit`. Dropping the future lets go of them.
pub async fn measure(root: &Root, time_limit: Duration) -> Result<Measurement, NoSample> {
    let mut reading = Reading::start(Job::Measure, root, time_limit)?;
    let mut result = None;
    loop {
        match reading.next().await {
            Ok(Message::Measured(measured)) => result = Some(measured),
            Ok(Message::Done(done)) => result = done.err().map(Err),
            Ok(Message::Stage(_) | Message::Xid(_)) => {}
            Err(ended @ NoSample::Crashed { .. }) => return result.unwrap_or(Err(ended)),
            Err(hung) => return Err(hung),
        }
    }
}

/// Delivers Xid events until NVML fails. Dropping the future lets go of the GPUs.
pub async fn listen(root: &Root, mut deliver: impl FnMut(XidEvent)) -> io::Result<()> {
    let mut child = Job::Listen.start(root)?;
    while let Some(message) = child.next().await {
        if let Message::Xid(event) = message {
            deliver(event);
        }
    }
    Ok(())
}

/// Whether any child of any agent process has NVML open.
pub fn in_use(root: &Root) -> bool {
    [Job::Sample, Job::Listen, Job::Measure]
        .into_iter()
        .any(|job| {
            job.lock_file(root)
                .is_ok_and(|file| file.try_lock().is_err())
        })
}
