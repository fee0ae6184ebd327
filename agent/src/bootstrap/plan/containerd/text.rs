//! TOML as scripts leave it, and as they expect to find it.

use serde_json::{Value as Json, json};
use toml::Table;

use super::schema::{IMAGES, RUNTIME};
use crate::merge::{drop_nulls, merge_json};

/// The most lines that one value may take in a file that is not valid as a whole.
const LONGEST_VALUE: usize = 200;

pub fn to_json(table: &Table) -> Json {
    let mut document = serde_json::to_value(table).expect("TOML's keys are text");
    // JSON has no infinity.
    drop_nulls(&mut document);
    document
}

pub fn parse(text: &str) -> Option<Json> {
    text.parse().ok().as_ref().map(to_json)
}

pub fn render(document: &Json) -> String {
    let table = Table::try_from(document).expect("a document is a table without nulls");
    let line = |line: &str| match line.starts_with('[') && !line.ends_with(".registry]") {
        // nodeadm quotes these names so, and `sed` patterns are written against its file.
        true => [RUNTIME, IMAGES]
            .iter()
            .fold(line.to_owned(), |line, name| {
                line.replacen(
                    &format!("[plugins.\"{name}\""),
                    &format!("[plugins.'{name}'"),
                    1,
                )
            }),
        false => line.to_owned(),
    };
    table
        .to_string()
        .lines()
        .map(|text| line(text) + "\n")
        .collect()
}

/// Reads a file in which a script has repeated a table or a key of `original`.
/// The script's lines win.
pub fn parse_with_repeats(text: &str, original: &str) -> Option<Json> {
    let (mut ours, mut theirs) = (json!({}), json!({}));
    let known: std::collections::HashSet<_> = statements(original)?.into_iter().collect();
    for statement in statements(text)? {
        let side = match known.contains(&statement) {
            true => &mut ours,
            false => &mut theirs,
        };
        merge_json(side, &parse(&statement)?);
    }
    merge_json(&mut ours, &theirs);
    Some(ours)
}

/// Each header, and each assignment below its header, as a document of its own.
fn statements(text: &str) -> Option<Vec<String>> {
    let (mut statements, mut header, mut begun) = (Vec::new(), "", Vec::new());
    for line in text.lines() {
        begun.push(line);
        let statement = begun.join("\n");
        if parse(&statement).is_none() {
            if begun.len() > LONGEST_VALUE {
                return None;
            }
            continue;
        }
        begun.clear();
        if statement.trim_start().starts_with("[[") {
            return None;
        } else if statement.trim_start().starts_with('[') {
            header = line;
            statements.push(statement);
        } else {
            statements.push(format!("{header}\n{statement}"));
        }
    }
    begun.is_empty().then_some(statements)
}
