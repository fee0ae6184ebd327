//! Finds the mistakes in user data or settings without an instance.
//!
//! `stages` hands the parts to a `rehearsal` in cloud-init's order. That follows the
//! scripts without running them, and notes each file and join. `joins` judges those
//! with the code that a boot uses.

mod continuation;
mod habits;
mod joins;
mod rehearsal;
mod stages;

use std::collections::BTreeSet;

use super::input::encoding::{self, SIZE_LIMIT};
use super::input::traced::Traced;
use super::input::user_data::{self, Bare, Parts};
use super::problem::{Place, Problem, Problems, Text};
use super::spec;
use crate::settings::{self, Layer};
use crate::text::UNKNOWN;
use rehearsal::Join;

/// EC2's limit, which applies before base64.
const USER_DATA_LIMIT: usize = 16 * 1024;

/// Every problem, in the order of the file's lines.
pub fn validate(name: &str, bytes: &[u8]) -> Vec<Problem> {
    let mut problems = Problems::default();
    let decoded = encoding::decode(bytes, &mut { SIZE_LIMIT })
        .unwrap_or_default()
        .0;
    let text = Text::new(name, encoding::tidy(&decoded));
    if name.ends_with(".toml") || is_toml(&text.body) {
        check_settings(&text, &mut problems);
    } else {
        check_user_data(name, bytes, &decoded, &mut problems);
    }
    // A function that is called twice shows its faults twice.
    let mut seen = BTreeSet::new();
    problems
        .0
        .retain(|problem| seen.insert((problem.place.to_string(), problem.message.clone())));
    problems.0.sort_by_key(|problem| problem.place.line());
    problems.0
}

/// The calls of bootstrap.sh and `init` that cloud-init's parts would make.
pub fn scripted_joins(parts: &Parts) -> Vec<Join> {
    stages::rehearse(parts, &mut Problems::default()).joins
}

fn is_toml(text: &str) -> bool {
    let opening = text
        .lines()
        .map(str::trim)
        .find(|line| !line.is_empty() && !line.starts_with('#'));
    let cloud_inits = ["#!", "#cloud-"].map(|mark| text.trim_start().starts_with(mark));
    !cloud_inits.contains(&true)
        && opening.is_some_and(|line| line.starts_with('[') || text.parse::<toml::Table>().is_ok())
}

fn check_settings(text: &Text, problems: &mut Problems) {
    let messages = match Layer::parse(&text.origin, text.first_line, &text.body) {
        Ok(layer) => layer.unknown_names().to_vec(),
        Err(error) => vec![error.to_string()],
    };
    let start = Place::within(text.clone());
    // A layer's messages begin with their place, which is shown apart here.
    let prefix = format!("{}, line ", text.origin);
    for message in messages {
        let split = message
            .strip_prefix(&prefix)
            .and_then(|rest| rest.split_once(": "));
        match split.and_then(|(line, rest)| {
            Some((
                line.parse::<usize>().ok()?.checked_sub(text.first_line)?,
                rest,
            ))
        }) {
            Some((index, rest)) => problems.error(&start.down(index), rest),
            None => problems.error(&start, message.as_str()),
        }
    }
}

fn check_toml(text: &Text, problems: &mut Problems) {
    spec::parse_toml(&text.body, &Place::within(text.clone()), problems);
}

/// Checks the settings and the containerd configuration that user data writes.
fn check_file(path: &str, content: &Traced, problems: &mut Problems) {
    let in_folder = |folder: &str| path.starts_with(folder) && path.ends_with(".toml");
    let check = if path == settings::MAIN_FILE || in_folder(settings::DROP_INS) {
        check_settings
    } else if in_folder("/etc/containerd/") || in_folder("/etc/eks/containerd/") {
        check_toml
    } else {
        return;
    };
    check_known(content, check, problems);
}

/// Runs a check, and keeps what it says of the lines that the shell leaves as they are.
fn check_known(content: &Traced, check: fn(&Text, &mut Problems), problems: &mut Problems) {
    let content = content.with_unknown_lines_blank();
    content.check(problems, |text, found| {
        check(
            &Text::new(&text.origin, encoding::tidy(text.body.as_bytes())),
            found,
        );
        let unknown = |place: &Place| place.excerpt().is_some_and(|line| line.contains(UNKNOWN));
        found.0.retain(|problem| !unknown(&problem.place));
    });
}

fn check_user_data(name: &str, bytes: &[u8], decoded: &[u8], problems: &mut Problems) {
    let whole = Place::named(name);
    let given = encoding::readable_base64(bytes);
    let given = given.as_deref().unwrap_or(bytes);
    if given.len() > USER_DATA_LIMIT {
        let message = format!(
            "{} bytes is over EC2's limit of 16 KiB ({USER_DATA_LIMIT} bytes) for user data; shorten it or gzip it",
            given.len()
        );
        problems.error(&whole, message);
    }
    let parts = user_data::unpack(name, bytes, Bare::ByContent, problems);
    for text in &parts.settings {
        check_settings(text, problems);
    }
    let record = stages::rehearse(&parts, problems);
    if record.gave_up {
        let message = "these scripts are too long or call each other too often to follow, so only their start is checked";
        problems.warning(&whole, message);
    }
    stages::check_envelope(name, given, decoded, &parts, &record, problems);
    for (path, file) in record
        .files
        .iter()
        .chain(record.replaced.iter().map(|(a, b)| (a, b)))
    {
        check_file(path, &file.content, problems);
    }
    joins::judge(&whole, &parts.node_configs, &record, problems);
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[rustfmt::skip]
    const WORDS: [&str; 48] = [
        "\n", "\n", "\n", ";", "|", "&&", "||", "&", "(", ")", "{", "}", "f()", "f", "\\\n", "'", "\"", "$(", "`", ">", ">>", "<",
        "<<E", "\nE\n", "a=é", "$a", "\"$@\"", "$1", "shift", "set -e", "sudo", "bash", "-c", "-i", "-e", "--", "eval", ".",
        "echo", "printf", "cat", "sed", "mv", "s/a/é/", "/etc/eks/bootstrap.sh", "/etc/eks/nodeadm.d/a.yaml", "nodeadm init", "\u{a0}",
    ];

    proptest! {
        #![proptest_config(crate::seeded(512))]

        /// A boot follows scripts too, so none may make it panic.
        #[test]
        fn every_problem_in_a_script_is_on_one_of_its_lines(
            words in prop::collection::vec(prop::sample::select(&WORDS[..]), 0..16),
        ) {
            let script = format!("#!/bin/bash\n{}\n", words.join(" "));
            for problem in validate("data", script.as_bytes()) {
                prop_assert_eq!(problem.place.origin(), "data");
                prop_assert!(problem.place.line().is_none() || problem.place.excerpt().is_some());
            }
        }
    }
}
