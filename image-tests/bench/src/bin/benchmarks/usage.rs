//! What a running process has used.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::fcntl::PosixFadviseAdvice::POSIX_FADV_DONTNEED;
use nix::fcntl::posix_fadvise;
use tokio::process::Child;

fn file(process: &Child, name: &str) -> Result<String> {
    let id = process.id().context("it has ended")?;
    Ok(std::fs::read_to_string(format!("/proc/{id}/{name}"))?)
}

/// Has the binary read from disk again, as after a boot. The kernel caches a file that was just
/// written in larger pieces, and counts a whole piece as resident once any of it is used.
pub fn uncache(binary: &Path) -> Result<()> {
    let file = std::fs::File::open(binary)?;
    file.sync_all()?;
    Ok(posix_fadvise(&file, 0, 0, POSIX_FADV_DONTNEED)?)
}

/// Its peak resident memory, in MiB.
pub fn peak_memory(process: &Child) -> Result<f64> {
    let status = file(process, "status")?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    let peak = peak.context("no VmHWM")?.trim().trim_end_matches(" kB");
    Ok(peak.parse::<f64>()? / 1024.0)
}

/// The processor time of all its threads, and of its children that have ended.
pub fn processor_time(process: &Child) -> Result<Duration> {
    const TICK: Duration = Duration::from_millis(10);
    let stat = file(process, "stat")?;
    let (_, fields) = stat.rsplit_once(')').context("no name")?;
    let times = fields.split_whitespace().skip(11).take(4);
    Ok(TICK * times.map(str::parse::<u32>).sum::<Result<u32, _>>()?)
}
