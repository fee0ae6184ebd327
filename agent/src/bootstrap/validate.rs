//! Finds the mistakes in user data or settings without an instance.

use super::input::call::{Call, FLAGS, UNKNOWN};
use super::input::encoding::{self, SIZE_LIMIT};
use super::input::user_data::{self, Bare, Foreign};
use super::input::{Inputs, script};
use super::plan;
use super::problem::{At, Place, Problem, Problems, Text};
use super::spec::{self, Outcome};
use crate::settings::Layer;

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
        check_user_data(name, bytes, &mut problems);
    }
    problems.0.sort_by_key(|problem| problem.place.line());
    problems.0
}

fn is_toml(text: &str) -> bool {
    let opening = text
        .lines()
        .map(str::trim)
        .find(|line| !line.is_empty() && !line.starts_with('#'));
    let script = text.trim_start().starts_with("#!");
    !script
        && opening.is_some_and(|line| line.starts_with('[') || text.parse::<toml::Table>().is_ok())
}

fn check_settings(text: &Text, problems: &mut Problems) {
    let messages = match Layer::parse(&text.origin, text.first_line, &text.body) {
        Ok(layer) => layer.unknown_keys().to_vec(),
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

fn check_user_data(name: &str, bytes: &[u8], problems: &mut Problems) {
    let whole = Place::named(name);
    let size = encoding::readable_base64(bytes).map_or(bytes.len(), |inner| inner.len());
    if size > USER_DATA_LIMIT {
        let message = format!(
            "{size} bytes is over EC2's limit of 16 KiB ({USER_DATA_LIMIT} bytes) for user data; shorten it or gzip it"
        );
        problems.error(&whole, message);
    }
    let parts = user_data::unpack(name, bytes, Bare::ByContent, problems);
    for text in &parts.settings {
        check_settings(text, problems);
    }
    let mut calls = 0;
    for part in &parts.foreign {
        calls += check_script(part, problems);
    }
    let mentioned = |words: &[&str]| {
        parts
            .foreign
            .iter()
            .any(|part| words.iter().any(|word| part.text.body.contains(word)))
    };
    let scripted = calls > 0 || mentioned(&["nodeadm", "gpu-node-agent init"]);

    if !parts.node_configs.is_empty() {
        let inputs = Inputs {
            node_configs: parts.node_configs,
            ..Inputs::default()
        };
        let Outcome {
            spec,
            mut gaps,
            names_cluster,
            ..
        } = spec::build(&inputs, problems);
        if let Some(At { value, place }) = &spec.kubelet.max_pods_expression {
            problems.accept(place, plan::check_expression(value));
        }
        if scripted {
            // The script may supply the rest.
        } else if names_cluster {
            problems.0.append(&mut gaps.0);
        } else if !problems.has_errors() {
            let message = "spec.cluster is missing, so this joins only if Karpenter or another NodeConfig adds it";
            problems.warning(&whole, message);
        }
    } else if !scripted && !problems.has_errors() {
        let message = "there is no NodeConfig here and no call of /etc/eks/bootstrap.sh; add one unless another tool does";
        if mentioned(&["bootstrap"]) || !parts.settings.is_empty() {
            problems.warning(&whole, message);
        } else {
            problems.error(&whole, message);
        }
    }
}

/// Returns how many calls of bootstrap.sh the part has.
fn check_script(part: &Foreign, problems: &mut Problems) -> usize {
    let Foreign { text, opening } = part;
    if opening.trim_start().starts_with("#!") {
        let blank_lines = text
            .body
            .lines()
            .take_while(|line| line.trim().is_empty())
            .count();
        let place = Place::within(text.clone()).down(blank_lines);
        if opening.ends_with("\r\n") {
            problems.suspect(&place, "this shebang ends in CRLF, so Linux cannot run the script as it is; save it with LF line ends");
        } else if blank_lines > 0 || !opening.starts_with("#!") {
            problems.warning(
                &place,
                "a shebang counts only at the very start of its script; remove the space before it",
            );
        }
    }
    let calls = script::calls(text, problems);
    for At {
        value: words,
        place,
    } in &calls
    {
        // The script may set a flag's variable instead of the flag.
        let variable = |name: &str| {
            let set =
                FLAGS.iter().any(|flag| flag.1 == name) && text.body.contains(&format!("{name}="));
            set.then(|| At::new(UNKNOWN.to_string(), place))
        };
        let words: Vec<_> = words
            .iter()
            .filter(|word| word.value != "--dry-run")
            .cloned()
            .collect();
        let call = Call::parse(&words, variable, problems);
        let named = call.0.contains_key(super::input::call::CLUSTER_NAME);
        let literal = words
            .iter()
            .chain(call.0.values())
            .all(|word| !word.value.contains(UNKNOWN));
        let inputs = Inputs {
            call: Some(call),
            ..Inputs::default()
        };
        let gaps = spec::build(&inputs, problems).gaps.0;
        for gap in gaps.into_iter().filter(|_| literal || !named) {
            problems.error(place, gap.message);
        }
    }
    calls.len()
}
