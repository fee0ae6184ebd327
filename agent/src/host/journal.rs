//! Reading this boot's journal.

use std::time::Duration;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::Value;
use tokio::process::Command;

use super::{Root, boot, system};

pub const AGENT: &str = "--identifier=gpu-node-agent";
const TIME_LIMIT: Duration = Duration::from_secs(15);
/// The steps from power-on to a watched node.
const BOOT_STEPS: [&str; 5] = [
    "user-data",
    "configured",
    "gpu-check",
    "started",
    "watching",
];

#[derive(Clone, Debug, Serialize)]
pub struct BootStep {
    pub step: String,
    pub time: Timestamp,
    pub seconds_since_boot: f64,
    /// Since the step before, or since boot.
    pub seconds: f64,
}

/// What journalctl prints of the last `lines` entries that `selection` picks.
pub async fn read(root: &Root, selection: &[&str], lines: usize, format: &str) -> Result<String> {
    ensure!(
        root.is_live(),
        "the journal is not read under a root folder"
    );
    let mut command = Command::new("journalctl");
    command.args([
        "--boot",
        "--quiet",
        "--no-pager",
        "--all",
        "--output",
        format,
        "--lines",
        &lines.to_string(),
    ]);
    system::output(command.args(selection), TIME_LIMIT).await
}

/// The entries' fields, oldest first.
pub async fn entries(root: &Root, selection: &[&str], lines: usize) -> Result<Vec<Value>> {
    let text = read(root, selection, lines, "json").await?;
    Ok(text
        .lines()
        .filter_map(|line| serde_json::from_str(line).ok())
        .collect())
}

/// The first time that each step was taken, in order.
pub async fn boot_steps(root: &Root) -> Result<Vec<BootStep>> {
    let matches = BOOT_STEPS.map(|step| format!("STEP={step}"));
    let selection: Vec<&str> = matches.iter().map(String::as_str).chain([AGENT]).collect();
    let booted = boot::time(root).unwrap_or_default();
    let mut steps: Vec<BootStep> = Vec::new();
    for entry in entries(root, &selection, 1000).await? {
        let time = entry["__REALTIME_TIMESTAMP"]
            .as_str()
            .and_then(|time| Timestamp::from_microsecond(time.parse().ok()?).ok());
        if let (Some(step), Some(time)) = (entry["STEP"].as_str(), time)
            && steps.iter().all(|known| known.step != step)
        {
            let since = |earlier| time.duration_since(earlier).as_millis().max(0) as f64 / 1000.0;
            let seconds = since(steps.last().map_or(booted, |before| before.time));
            steps.push(BootStep {
                step: step.into(),
                time,
                seconds_since_boot: since(booted),
                seconds,
            });
        }
    }
    Ok(steps)
}
