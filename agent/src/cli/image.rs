//! The commands that an image build runs, and that of the script which it installs.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, CommandFactory, Subcommand};
use clap_complete::Shell;
use serde_json::json;

use super::output::{Format, print, print_json, print_verbatim, table};
use super::{Cli, Exit};
use crate::host::Root;
use crate::install::{self, Change};

#[derive(Subcommand)]
pub enum Command {
    /// Take the node over from nodeadm, from the next boot on
    ///
    /// Copies this program to /usr/bin, enables its units, masks nodeadm's config and
    /// run units, and routes bootstrap.sh and `nodeadm init` here. It can be repeated.
    Install(Options),
    /// Hand the node back to nodeadm, from the next boot on
    ///
    /// Stops the watcher and restores what `install` replaced. The program, the settings
    /// and the state stay, and so does a kubelet that is running.
    Uninstall(Options),
    /// Write the man pages and shell completions below a folder, as a package lays them out
    #[command(hide = true)]
    Manuals { folder: PathBuf },
    /// Print the shell code that ends the installed bootstrap.sh
    #[command(hide = true)]
    AfterBootstrap { arguments: Vec<String> },
}

#[derive(Args)]
pub struct Options {
    /// Print the changes without making them
    #[arg(long)]
    dry_run: bool,

    /// How to print the changes
    #[arg(long, short, value_enum, default_value_t)]
    output: Format,
}

impl Command {
    pub async fn run(self, root: &Root) -> Result<Exit> {
        match self {
            Self::Install(options) => {
                options.show(&install::install(root, options.dry_run).await?)?;
            }
            Self::Uninstall(options) => {
                options.show(&install::uninstall(root, options.dry_run).await?)?;
            }
            Self::Manuals { folder } => write_manuals(&Root::new(Some(folder)))?,
            Self::AfterBootstrap { arguments } => {
                print_verbatim(&install::appended::prelude(root, &arguments).await)?;
            }
        }
        Ok(Exit::Success)
    }
}

impl Options {
    fn show(&self, changes: &[Change]) -> Result<()> {
        let row = |change: &Change| {
            let action = format!("{:?}", change.action).to_lowercase();
            [action, change.path.clone()]
        };
        let rows: Vec<_> = changes.iter().map(row).collect();
        match self.output {
            Format::Json => print_json(&json!({"changes": changes})),
            Format::Text if rows.is_empty() => print("Nothing to change.\n"),
            Format::Text => print(&table(["ACTION", "PATH"], &rows)),
        }
    }
}

fn write_manuals(folder: &Root) -> Result<()> {
    let mut command = Cli::command().disable_help_subcommand(true);
    for (shell, path) in [
        (Shell::Bash, "bash-completion/completions/gpu-node-agent"),
        (Shell::Zsh, "zsh/site-functions/_gpu-node-agent"),
        (Shell::Fish, "fish/vendor_completions.d/gpu-node-agent.fish"),
    ] {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut command, "gpu-node-agent", &mut script);
        folder.write(format!("/usr/share/{path}"), script, 0o644)?;
    }
    let pages = folder.path("/usr/share/man/man1");
    std::fs::create_dir_all(&pages)
        .and_then(|()| clap_mangen::generate_to(command, &pages))
        .with_context(|| format!("cannot write man pages to {}", pages.display()))
}
