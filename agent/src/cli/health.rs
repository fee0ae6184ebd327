//! `check`, `prove`, `health` and `efa`.

use std::fmt::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::Subcommand;

use super::Exit;
use super::output::{self, Format};
use crate::aws::imds::Imds;
use crate::efa::{self, Options, Request, Source};
use crate::health::prove::{self, Figures};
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
    /// Make each idle GPU compute, and check its answers
    #[command(
        after_help = "It takes nearly all of each GPU's memory while it runs, so cordon a node that is in service first. \
                      A failure takes the node out of service until a proof passes or `health clear` is run.\n\n\
                      Exit codes: 0 passed; 1 failed; 2 invalid settings; 3 could not tell."
    )]
    Prove {
        /// Keep at it for this long, as a burn-in
        #[arg(long, value_name = "N", default_value_t = 0, hide_default_value = true, value_parser = clap::value_parser!(u64).range(..=86_400))]
        seconds: u64,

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
    #[command(name = prove::CHILD_COMMAND, hide = true)]
    CudaChild {
        seconds: u64,
        #[arg(value_delimiter = ',')]
        uuids: Vec<String>,
    },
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
    /// Forget this boot's faults and a failed proof, after resetting the GPU by hand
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
            Self::Check { output } => return examine(root, None, output).await,
            Self::Prove { seconds, output } => return examine(root, Some(seconds), output).await,
            Self::Health(command) => command.run(root).await?,
            Self::Efa(Efa::Install(install)) => install.run(root).await?,
            Self::NvmlChild { job } => nvml::serve(root, job),
            Self::CudaChild { seconds, uuids } => prove::serve(seconds, &uuids),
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

async fn examine(root: &Root, proof_seconds: Option<u64>, format: Format) -> Result<Exit> {
    let settings = Settings::load(root)?;
    let expected = Expected::discover(&Imds::from_env()?).await;
    let report = match proof_seconds {
        None => health::check(root, &settings, expected).await,
        Some(seconds) => {
            health::prove(
                root,
                &settings,
                expected,
                prove::Occasion::ByHand { seconds },
            )
            .await
            .0
        }
    };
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
    if let Some(figures @ [_, ..]) = report.figures.as_deref() {
        write!(text, "\n{}", figures_table(figures))?;
    }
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

fn figures_table(figures: &[Figures]) -> String {
    let count = |value: Option<u64>| value.map_or("-".into(), |value| value.to_string());
    let rate = |value: Option<f64>| value.map_or("-".into(), |value| format!("{value:.1}"));
    let rows = figures.iter().map(|it| {
        [
            match it.uuid.starts_with("MIG-") {
                true => format!("{} {:.12}", it.device, it.uuid),
                false => it.device.clone(),
            },
            count(it.sms),
            count(it.tested_mib),
            rate(it.memory_gb_per_second),
            rate(it.fp32_tflops),
            rate(it.tensor_tflops),
            rate(it.from_host_gb_per_second),
            rate(it.to_host_gb_per_second),
            rate(it.to_peer_gb_per_second),
        ]
    });
    let headings = [
        "DEVICE",
        "SMS",
        "MiB",
        "MEMORY GB/s",
        "FP32 TFLOPS",
        "TENSOR TFLOPS",
        "IN GB/s",
        "OUT GB/s",
        "PEER GB/s",
    ];
    output::table(headings, &rows.collect::<Vec<_>>())
}
