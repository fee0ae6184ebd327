//! Arguments in, exit codes out. Each family of commands has a file.

mod diagnose;
mod fleet;
mod health;
mod image;
mod join;
mod output;
mod settings;
mod token;
mod validate;
mod watch;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use nix::sys::stat::{Mode, umask};

use crate::error::InvalidInput;
use crate::health::Verdict;
use crate::host::{Root, console, environment, heap};
use crate::logging::Log;
use crate::{bootstrap, proxy};

/// Joins an EKS GPU node to its cluster, checks its GPUs, and drains it before it goes.
#[derive(Parser)]
#[command(
    name = "gpu-node-agent",
    bin_name = "gpu-node-agent",
    version,
    after_help = "Exit codes: 0 success or healthy; 1 failure or unhealthy; \
                  2 wrong usage or invalid input; 3 could not tell."
)]
pub struct Cli {
    /// Read and write every file below this folder, and start, mount and reboot nothing
    #[arg(
        long,
        global = true,
        env = "GPU_NODE_AGENT_ROOT",
        value_name = "FOLDER",
        help_heading = "Global options"
    )]
    root: Option<PathBuf>,

    /// The least important entries to log: error, warn, info or debug
    #[arg(
        long,
        global = true,
        env = "GPU_NODE_AGENT_LOG",
        value_name = "LEVEL",
        default_value = "info",
        help_heading = "Global options"
    )]
    log_level: tracing::Level,

    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Join(join::Command),
    Validate(validate::Validate),
    #[command(flatten)]
    Health(health::Command),
    #[command(flatten)]
    Watch(watch::Command),
    #[command(flatten)]
    Diagnose(diagnose::Command),
    Fleet(fleet::Command),
    Settings(settings::Show),
    Token(token::Token),
    #[command(flatten)]
    Image(image::Command),
}

/// How a command that ran to its end came out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Success = 0,
    Failure = 1,
    Invalid = 2,
    Unknown = 3,
}

impl From<Verdict> for Exit {
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Healthy => Self::Success,
            Verdict::Unhealthy => Self::Failure,
            Verdict::Unknown => Self::Unknown,
        }
    }
}

pub fn main() -> ExitCode {
    // User data may have set any umask; kubelet's files need their usual modes.
    umask(Mode::from_bits_truncate(0o022));
    let adopted = environment::adopt_own_file();
    let arguments: Vec<OsString> = join::translate(fleet::translate(std::env::args_os().collect()));
    let cli = Cli::parse_from(arguments);
    let limited = match cli.command {
        Command::Watch(watch::Command::Watch { .. } | watch::Command::Controller { .. }) => {
            heap::limit()
        }
        _ => Ok(()),
    };
    let root = Root::new(cli.root);
    let log = Log::start(cli.log_level, root.is_live());
    if let Err(error) = adopted {
        tracing::warn!(
            error = format!("{error:#}"),
            "going on without the unit's environment file"
        );
    }
    if let Err(error) = limited {
        tracing::warn!(
            error = format!("{error:#}"),
            "going on without limits on the heap"
        );
    }
    let joins = matches!(cli.command, Command::Join(_));
    let exit = execute(cli.command, &root).unwrap_or_else(|error| {
        log.fatal(&error);
        // The console is all that there is of a node that nobody can log in to.
        // cloud-init copies a script's output there by itself, and systemd does not.
        if joins && log.is_under_systemd() {
            let line = format!("gpu-node-agent: the node did not join: {error:#}");
            console::write(&root, &proxy::mask(&line));
        }
        if InvalidInput::caused(&error) {
            Exit::Invalid
        } else {
            Exit::Failure
        }
    });
    ExitCode::from(exit as u8)
}

fn execute(command: Command, root: &Root) -> Result<Exit> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .context("cannot start the runtime")?;
    if matches!(command, Command::Watch(watch::Command::Watch { .. })) {
        // The join reached AWS with these, and lifecycle hooks need the same way.
        proxy::own_or(&bootstrap::saved_variables(root));
    }
    let exit = runtime.block_on(async {
        match command {
            Command::Join(command) => command.run(root).await,
            Command::Validate(command) => command.run(root),
            Command::Health(command) => command.run(root).await,
            Command::Watch(command) => command.run(root).await,
            Command::Diagnose(command) => command.run(root).await,
            Command::Fleet(command) => command.run().await,
            Command::Settings(command) => command.run(root),
            Command::Token(command) => command.run().await,
            Command::Image(command) => command.run(root).await,
        }
    });
    // A thread that is stuck in a driver or a name lookup must not hold up the exit.
    runtime.shutdown_background();
    exit
}
