//! What the programs that only make text would print.

use std::sync::LazyLock;

use regex_lite::Regex;

use super::commands::Invocation;
use super::variables::Argument;
use crate::bootstrap::input::traced::Traced;
use crate::bootstrap::input::{cloud_config, encoding};
use crate::text::UNKNOWN;

pub fn echo(call: &Invocation) -> Traced {
    let is_option = |word: &&str| {
        word.len() > 1 && word.starts_with('-') && word[1..].chars().all(|c| "neE".contains(c))
    };
    let options: Vec<_> = call.words().take_while(is_option).collect();
    let mut output = Traced::default();
    for (index, word) in call.arguments[options.len()..].iter().enumerate() {
        output.push(if index == 0 { "" } else { " " }, &word.place);
        output.append(&word.text);
    }
    if options.concat().contains('e') {
        output = output.map_lines(unescape);
    }
    if !options.concat().contains('n') {
        output.push("\n", call.place());
    }
    output
}

fn unescape(text: &str) -> String {
    let parts = text
        .split("\\\\")
        .map(|part| part.replace("\\n", "\n").replace("\\t", "\t"));
    Vec::from_iter(parts).join("\\")
}

/// Knows `%s` and `%d`.
pub fn printf(call: &Invocation) -> Traced {
    static FIELD: LazyLock<Regex> =
        LazyLock::new(|| Regex::new("%[-.0-9]*.").expect("a valid pattern"));
    let skipped = usize::from(call.words().next() == Some("--"));
    let Some((format, values)) = call.arguments[skipped..].split_first() else {
        return Traced::default();
    };
    let mut values = values.iter();
    let mut output = Traced::default();
    loop {
        let left = values.len();
        output.append(&format.text.map_lines(|line| {
            let fill = |field: &regex_lite::Captures| match &field[0] {
                "%%" => "%".to_owned(),
                "%s" | "%d" => values.next().map_or("", Argument::as_str).to_owned(),
                _ => String::from_iter(values.next().map(|_| UNKNOWN)),
            };
            FIELD.replace_all(&unescape(line), fill).into()
        }));
        if values.len() == 0
            || values.len() == left
            || output.body().len() > encoding::SIZE_LIMIT / 2
        {
            return output;
        }
    }
}

pub fn base64(call: &Invocation) -> Traced {
    let bytes = call
        .input
        .as_ref()
        .and_then(|input| encoding::base64(input.body().as_bytes()));
    match bytes.filter(|bytes| !crate::text::decode(bytes).1) {
        Some(bytes) => cloud_config::decoded(&bytes, &call.place().to_string()),
        None => call.unknown_output(),
    }
}

pub fn envsubst(call: &Invocation) -> Traced {
    static VARIABLE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\$(\w+|\{\w+\})").expect("a valid pattern"));
    let input = call.input.clone().unwrap_or(call.unknown_output());
    input.map_lines(|line| VARIABLE.replace_all(line, UNKNOWN.to_string()).into())
}
