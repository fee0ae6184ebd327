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

/// Reads every GPU, or gives up after `time_limit`.
pub async fn sample(root: &Root, time_limit: Duration) -> Result<Sample, NoSample> {
    let mut child = Job::Sample
        .start(root)
        .map_err(|error| NoSample::Failed(format!("its probe did not start: {error}")))?;
    let (mut stage, deadline) = ("starting".to_owned(), Instant::now() + time_limit);
    let read = timeout_at(deadline, async {
        while let Some(message) = child.next().await {
            match message {
                Message::Stage(next) => stage = next,
                Message::Done(done) => return Ok(done),
                Message::Xid(_) | Message::Measured(_) => {}
            }
        }
        Err(child.ended().await)
    });
    match read.await {
        Ok(Ok(done)) => {
            // A slow shutdown goes on behind our back, until the same deadline.
            let ending = tokio::spawn(timeout_at(deadline, async move {
                while child.next::<Message>().await.is_some() {}
                child.ended().await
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

/// Returns once the GPUs are closed again, or gives up after `time_limit`. Dropping the future lets go of them.
pub async fn measure(root: &Root, time_limit: Duration) -> Result<Measurement, NoSample> {
    let mut child = Job::Measure
        .start(root)
        .map_err(|error| NoSample::Failed(format!("its probe did not start: {error}")))?;
    let (mut stage, mut result) = ("starting".to_owned(), None);
    let ended = timeout(time_limit, async {
        while let Some(message) = child.next().await {
            match message {
                Message::Stage(next) => stage = next,
                Message::Measured(measured) => result = Some(measured),
                Message::Done(done) => result = done.err().map(Err),
                Message::Xid(_) => {}
            }
        }
        child.ended().await
    });
    match ended.await {
        Ok(status) => result.unwrap_or(Err(NoSample::Crashed { status, stage })),
        Err(_) => Err(NoSample::Hung {
            seconds: time_limit.as_secs(),
            stage,
        }),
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
