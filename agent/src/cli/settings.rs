//! `settings`.

use anyhow::Result;

use super::Exit;
use super::output::{self, Format};
use crate::host::{Root, state};
use crate::settings::{Effective, Files};

/// Show every effective setting, and where it came from
#[derive(clap::Args)]
#[command(after_help = "Exit codes: 0 success; 2 a settings file has a bad value.")]
pub struct Show {
    /// How to print them
    #[arg(long, short, value_enum, default_value_t)]
    output: Format,
}

impl Show {
    pub fn run(self, root: &Root) -> Result<Exit> {
        // Without the node's copy of the annotation, as for a user who may not read it, the list would mislead.
        let from_node = state::load(root)?.unwrap_or_default();
        let effective = Effective::of(&Files::read(root), &mut state::recall(root), &from_node);
        let problems = [effective.problems(), effective.unknown_names.clone()].concat();
        let entries = effective.entries();
        if self.output == Format::Json {
            output::print_json(&serde_json::json!({ "settings": entries, "problems": problems }))?;
        } else {
            let rows = entries.into_iter().map(|entry| {
                let value = if entry.value.is_null() {
                    "unset".into()
                } else {
                    entry.value.to_string()
                };
                [entry.key, value, entry.source]
            });
            let table = output::table(["KEY", "VALUE", "SOURCE"], &rows.collect::<Vec<_>>());
            output::print(&problems.iter().fold(table, |text, problem| {
                format!("{text}\nIgnored: {problem}\n")
            }))?;
        }
        Ok(if effective.bad_files.is_empty() {
            Exit::Success
        } else {
            Exit::Invalid
        })
    }
}
