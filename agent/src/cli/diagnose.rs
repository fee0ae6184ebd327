//! `status` and `doctor`.

use std::fmt::Write;
use std::path::PathBuf;

use anyhow::Result;
use clap::Subcommand;

use super::Exit;
use super::output::{self, Format};
use crate::diagnose::bundle;
use crate::diagnose::doctor::{self, Diagnosis};
use crate::diagnose::status::{self, Status};
use crate::host::Root;

#[derive(Subcommand)]
pub enum Command {
    /// Show what the node is doing, and how long its boot took
    Status {
        /// How to print it
        #[arg(long, short, value_enum, default_value_t)]
        output: Format,
    },
    /// Find out why the node did not join
    Doctor {
        /// How to print it
        #[arg(long, short, value_enum, default_value_t)]
        output: Format,
        /// Also pack the evidence, without secrets, into this .tar.gz
        #[arg(long, value_name = "FILE")]
        bundle: Option<PathBuf>,
    },
}

impl Command {
    pub async fn run(self, root: &Root) -> Result<Exit> {
        match self {
            Self::Status { output } => {
                let status = status::gather(root).await?;
                match output {
                    Format::Json => output::print_json(&status)?,
                    Format::Text => output::print(&describe_status(&status)?)?,
                }
                Ok(Exit::Success)
            }
            Self::Doctor { output, bundle } => {
                let diagnosis = doctor::examine(root).await?;
                match output {
                    Format::Json => output::print_json(&diagnosis)?,
                    Format::Text => output::print(&describe_diagnosis(&diagnosis))?,
                }
                if let Some(path) = bundle {
                    bundle::write(root, &diagnosis, &path).await?;
                }
                Ok(diagnosis.verdict.into())
            }
        }
    }
}

fn describe_status(status: &Status) -> Result<String> {
    let mut text = format!("Phase:   {}\n", status.phase);
    let health = &status.watch.health;
    write!(text, "Health:  {}", health.standing)?;
    if let (Some(reason), Some(message)) = (&health.reason, &health.message) {
        write!(text, " ({reason}): {message}")?;
    }
    text.push('\n');
    if status.watch.dry_run {
        text += "Dry run: notices and faults are only logged\n";
    }
    if let Some(until) = status.health_paused_until {
        writeln!(text, "Paused:  no health checks until {until:.0}")?;
    }
    for problem in &status.watch.settings_problems {
        writeln!(text, "Ignored: {problem}")?;
    }
    for pending in &status.watch.notices {
        writeln!(
            text,
            "Notice:  {}; action: {}",
            pending.notice,
            pending.action.name()
        )?;
    }
    let by_daemon = status
        .watch
        .drain
        .iter()
        .map(|it| (it.reason.as_str(), it.started, it.deadline, &it.progress));
    let by_hand = status
        .manual_drain
        .iter()
        .map(|it| ("manual", it.started, it.deadline, &it.progress));
    for (reason, started, deadline, progress) in by_daemon.chain(by_hand) {
        let deadline = deadline.map_or("no deadline".into(), |time| format!("deadline {time:.0}"));
        writeln!(
            text,
            "Drain:   {reason} since {started:.0}, {deadline}; pods left: {}",
            progress.remaining
        )?;
        for pod in &progress.blocked {
            writeln!(text, "Blocked: {pod}")?;
        }
    }
    if !status.units.is_empty() {
        let rows: Vec<_> = status
            .units
            .iter()
            .map(|(unit, state)| [unit.to_string(), state.clone()])
            .collect();
        write!(text, "\n{}", output::table(["UNIT", "STATE"], &rows))?;
    }
    if !status.timeline.is_empty() {
        let rows = status.timeline.iter().map(|it| {
            [
                it.step.clone(),
                format!("{:.2} s", it.seconds_since_boot),
                format!("{:.2} s", it.seconds),
            ]
        });
        write!(
            text,
            "\n{}",
            output::table(["STEP", "SINCE BOOT", "TOOK"], &rows.collect::<Vec<_>>())
        )?;
    }
    Ok(text)
}

fn describe_diagnosis(diagnosis: &Diagnosis) -> String {
    let reached = diagnosis
        .checks
        .iter()
        .take_while(|link| Some(link.name) != diagnosis.cause);
    let rows: Vec<_> = reached
        .map(|link| [link.name.into(), link.status.into(), link.message.clone()])
        .collect();
    let conclusion = match diagnosis.checks.get(rows.len()) {
        Some(link) => format!(
            "Broken: {}\n  {}\n  {}\n",
            link.name,
            link.message,
            link.remedy.as_deref().unwrap_or_default()
        ),
        None => "No link is broken.\n".into(),
    };
    if rows.is_empty() {
        conclusion
    } else {
        format!(
            "{}\n{conclusion}",
            output::table(["LINK", "STATUS", "SEEN"], &rows)
        )
    }
}
