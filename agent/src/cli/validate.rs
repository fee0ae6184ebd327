//! `validate`.

use std::io::Read;
use std::path::{Path, PathBuf};

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use anyhow::Result;
use serde_json::json;

use super::Exit;
use super::output::{self, Format};
use crate::bootstrap::{self, Problem, Severity};
use crate::error::invalid;
use crate::host::Root;
use crate::proxy;

const FILE_LIMIT: u64 = 1 << 20;

/// Check user data or settings for mistakes, without any network
#[derive(clap::Args)]
pub struct Validate {
    /// User data, a NodeConfig or a settings file; - reads stdin
    file: PathBuf,
    /// How to print the problems
    #[arg(long, short, value_enum, default_value_t)]
    output: Format,
}

impl Validate {
    pub fn run(self, root: &Root) -> Result<Exit> {
        validate(root, &self.file, self.output)
    }
}

fn validate(root: &Root, file: &Path, format: Format) -> Result<Exit> {
    let name = file.display().to_string();
    // The user's own file is seldom below the root folder.
    let path = Some(root.path(file))
        .filter(|path| path.exists())
        .unwrap_or(file.to_owned());
    let mut bytes = Vec::new();
    let read = match name.as_str() {
        "-" => std::io::stdin()
            .take(FILE_LIMIT + 1)
            .read_to_end(&mut bytes),
        _ => std::fs::File::open(path)
            .and_then(|file| file.take(FILE_LIMIT + 1).read_to_end(&mut bytes)),
    };
    if read.map_err(|error| invalid!("cannot read {name}: {error}"))? as u64 > FILE_LIMIT {
        return Err(invalid!(
            "{name} is larger than the limit of 1 MiB; EC2 takes 16 KiB of user data"
        ));
    }

    let problems = bootstrap::validate(&name, &bytes);
    let errors = problems.iter().filter(|problem| is_error(problem)).count();
    match format {
        Format::Json => {
            let problems = problems.iter().map(|problem| {
                json!({
                    "severity": if is_error(problem) { "error" } else { "warning" },
                    "source": problem.place.origin(),
                    "line": problem.place.line(),
                    "message": problem.message,
                })
            });
            output::print_json(
                &json!({"valid": errors == 0, "problems": Vec::from_iter(problems)}),
            )?;
        }
        Format::Text => {
            for problem in &problems {
                eprintln!("{}\n", proxy::mask(&render(problem)));
            }
            if errors == 0 {
                output::print(&format!("{name} is valid\n"))?;
            }
        }
    }
    Ok(if errors == 0 {
        Exit::Success
    } else {
        Exit::Invalid
    })
}

fn is_error(problem: &Problem) -> bool {
    problem.severity != Severity::Warning
}

fn render(problem: &Problem) -> String {
    let Problem { place, message, .. } = problem;
    let level = if is_error(problem) {
        Level::ERROR
    } else {
        Level::WARNING
    };
    let mut group = Group::with_title(level.primary_title(format!("{place}: {message}")));
    // Enough to recognise the line by; a CA would fill the screen.
    let excerpt: String = proxy::mask(place.excerpt().unwrap_or_default())
        .trim_end()
        .chars()
        .take(120)
        .collect();
    if let Some(line) = place.line().filter(|_| !excerpt.is_empty()) {
        let span = excerpt.len() - excerpt.trim_start().len()..excerpt.len();
        group = group.element(
            Snippet::source(excerpt)
                .line_start(line)
                .annotation(AnnotationKind::Primary.span(span)),
        );
    }
    Renderer::plain().render(&[group])
}
