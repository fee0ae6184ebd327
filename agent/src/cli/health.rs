//! `check`, `health` and `efa`.

use std::fmt::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::Subcommand;

use super::Exit;
use super::output::{self, Format};
use crate::aws::imds::Imds;
use crate::efa::{self, Options, Request, Source};
use crate::health::{self, Expected, Report, control};
use crate::host::Root;
use crate::host::devices::nvml;
use crate::settings::Settings;

#[derive(Subcommand)]
pub enum Command {
    /// Check the GPUs and EFA devices once
    #[command(
        after_help = "Exit codes: 0 healthy; 1 unhealthy; 2 invalid settings; 3 could not tell."
    )]
    Check {
        /// How to print the report
        #[arg(long, short, value_enum, default_value_t)]
        output: Format,
    },
    /// Pause, resume or clear the daemon's health checks
    #[command(subcommand)]
    Health(Health),
    /// Manage the Elastic Fabric Adapter software
    #[command(subcommand)]
    Efa(Efa),
    #[command(name = nvml::CHILD_COMMAND, hide = true)]
    NvmlChild { job: nvml::Job },
}

#[derive(Subcommand)]
pub enum Health {
    /// Let go of the GPUs, for a reset or a MIG change
    Pause {
        /// Resume by itself after this long
        #[arg(long, default_value_t = 1800, value_parser = clap::value_parser!(u64).range(1..=86_400))]
        seconds: u64,
    },
    /// End a pause
    Resume,
    /// Forget this boot's faults, after resetting the GPU by hand
    Clear,
}

#[derive(Subcommand)]
pub enum Efa {
    /// Install a pinned, verified EFA release, unless it or a newer one is present
    Install(Box<Install>),
}

#[derive(clap::Args)]
pub struct Install {
    /// The release [default: the one in the archive's name, a newer one that is to be completed, or the agent's pinned one]
    #[arg(long)]
    version: Option<String>,

    /// The archive's SHA-256, for a release whose checksum is not built in
    #[arg(long, value_name = "HEX")]
    sha256: Option<String>,

    /// Download from this folder or archive address in place of AWS's
    #[arg(long, value_name = "URL", conflicts_with = "file")]
    mirror: Option<url::Url>,

    /// Install from this local archive
    #[arg(long, value_name = "PATH")]
    file: Option<PathBuf>,

    /// Also install libfabric, MPI and the NCCL plugin on the host
    #[arg(long, conflicts_with = "minimal")]
    full: bool,

    /// Install only the kernel module and rdma-core, which is the default
    #[arg(long)]
    minimal: bool,

    /// Install even if a newer release is present
    #[arg(long)]
    allow_downgrade: bool,
}

impl Install {
    async fn run(self, root: &Root) -> Result<()> {
        let source = self
            .file
            .map(Source::File)
            .or(self.mirror.map(Source::Mirror))
            .unwrap_or(Source::Aws);
        let request = Request {
            version: self.version.as_deref(),
            sha256: self.sha256.as_deref(),
            source,
        };
        efa::install(
            root,
            request,
            Options {
                full: self.full,
                allow_downgrade: self.allow_downgrade,
            },
        )
        .await
    }
}

impl Command {
    pub async fn run(self, root: &Root) -> Result<Exit> {
        match self {
            Self::Check { output } => return check(root, output).await,
            Self::Health(command) => command.run(root).await?,
            Self::Efa(Efa::Install(install)) => install.run(root).await?,
            Self::NvmlChild { job } => nvml::serve(root, job),
        }
        Ok(Exit::Success)
    }
}

impl Health {
    async fn run(self, root: &Root) -> Result<()> {
        match self {
            Self::Pause { seconds } => {
                let until = control::pause(root, Duration::from_secs(seconds)).await?;
                tracing::info!(
                    until = format!("{until:.0}"),
                    "paused the health checks; the agent has no GPU open"
                );
            }
            Self::Resume => {
                control::resume(root)?;
                tracing::info!("resumed the health checks");
            }
            Self::Clear => {
                control::clear(root)?;
                tracing::info!("cleared this boot's faults; the next check decides afresh");
            }
        }
        Ok(())
    }
}

async fn check(root: &Root, format: Format) -> Result<Exit> {
    let settings = Settings::load(root)?;
    let expected = Expected::discover(&Imds::from_env()?).await;
    let report = health::check(root, &settings, expected).await;
    match format {
        Format::Json => output::print_json(&report)?,
        Format::Text => output::print(&text(&report)?)?,
    }
    Ok(report.verdict.into())
}

fn text(report: &Report) -> Result<String> {
    let rows = report.checks.iter().map(|check| {
        let device = check
            .device
            .as_ref()
            .map(|device| format!("{device}: "))
            .unwrap_or_default();
        [
            check.name.clone(),
            check.status.as_str().into(),
            device + &check.message,
        ]
    });
    let mut text = output::table(["CHECK", "STATUS", "DETAIL"], &rows.collect::<Vec<_>>());
    writeln!(text, "\nVerdict: {}", report.verdict.as_str())?;
    let mut advised = Vec::new();
    for check in &report.checks {
        if let Some(remedy) = &check.remedy
            && !advised.contains(&check.reason)
        {
            advised.push(check.reason);
            writeln!(text, "  {}: {remedy}", check.reason)?;
        }
    }
    Ok(text)
}
