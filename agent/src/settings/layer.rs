//! One source of settings, checked on its own so that errors can name their line.

use std::fmt;
use std::sync::LazyLock;

use anyhow::Result;
use regex_lite::Regex;
use serde_json::Value as Json;
use toml::de::DeTable;
use toml::{Table, Value};

use super::{Settings, reasons};
use crate::error::invalid;
use crate::merge::merge_toml;

pub(super) const REMEDY: &str = "correct the setting or remove it";

#[derive(Clone, Default)]
pub struct Layer {
    table: Table,
    unknown_names: Vec<String>,
}

impl Layer {
    /// `origin` names the source in messages, and `first_line` is where `text` starts in it.
    pub fn parse(origin: &str, first_line: usize, text: &str) -> Result<Self> {
        let place = |offset: usize| {
            let line = first_line
                + text
                    .bytes()
                    .take(offset)
                    .filter(|&byte| byte == b'\n')
                    .count();
            format!("{origin}, line {line}")
        };
        // The line itself is not quoted: it may hold a webhook's secret.
        let refuse = |error: toml::de::Error| {
            let place = place(error.span().map_or(0, |span| span.start));
            invalid!(
                "{place}: {}; {REMEDY}",
                in_plain_words(&without_addresses(error.message().trim_end()))
            )
        };
        let document = DeTable::parse(text).map_err(refuse)?;
        let table: Table = text.parse().map_err(refuse)?;
        // In a comment it does no harm.
        if table.to_string().contains(char::REPLACEMENT_CHARACTER) {
            let place = place(text.rfind(char::REPLACEMENT_CHARACTER).unwrap_or(0));
            return Err(invalid!(
                "{place}: this is not UTF-8 text; save it as UTF-8"
            ));
        }
        let mut ignored = Vec::new();
        let _: Settings =
            serde_ignored::deserialize(toml::Deserializer::from(document.clone()), |path| {
                ignored.push(path.to_string());
            })
            .map_err(refuse)?;

        let unknown_keys = ignored.iter().map(|key| {
            let hint = nearest_key(key).map_or("remove it".into(), |known| match known == *key {
                true => "drop the quotes around it".into(),
                false => format!("did you mean `{known}`?"),
            });
            format!(
                "{}: unknown setting {}; {hint}",
                place(offset_of(document.get_ref(), key)),
                without_addresses(&format!("`{key}`"))
            )
        });
        let unknown_reasons = ignored_reasons(document.get_ref()).filter_map(|(offset, given)| {
            let nearest = Some(reasons::nearest(given)).filter(|nearest| nearest != given)?;
            Some(format!(
                "{}: unknown reason {} in `health.ignore`; the nearest is `{nearest}`",
                place(offset),
                without_addresses(&format!("{given:.100?}"))
            ))
        });
        Ok(Self {
            unknown_names: unknown_keys.chain(unknown_reasons).collect(),
            table,
        })
    }

    /// Those keys of a faulty source that are known, and valid each by itself.
    pub(super) fn salvage(text: &str) -> Self {
        Self::of_leaves(&text.parse().unwrap_or_default(), |_, alone| {
            let mut known = true;
            let read: Result<Settings, _> =
                serde_ignored::deserialize(alone.clone(), |_| known = false);
            read.is_ok() && known
        })
    }

    pub(super) fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        *self = Self::of_leaves(&self.table, |key, _| keep(key));
    }

    /// `keep` gets each key, and a table with that key alone.
    fn of_leaves(table: &Table, keep: impl Fn(&str, &Table) -> bool) -> Self {
        let mut kept = Self::default();
        for (path, value) in leaves(table) {
            let nest =
                |inner, name: &String| Value::Table(Table::from_iter([(name.clone(), inner)]));
            if let Value::Table(alone) = path.iter().rev().fold(value, nest)
                && keep(&path.join("."), &alone)
            {
                merge_toml(&mut kept.table, &alone);
            }
        }
        kept
    }

    /// The keys that it sets, such as `drain.max_seconds` and `health.xids.79`.
    pub(super) fn keys(&self) -> Vec<String> {
        let leaves = leaves(&self.table).into_iter();
        leaves.map(|(path, _)| path.join(".")).collect()
    }

    /// One message for each key or health reason that means nothing to this version.
    pub fn unknown_names(&self) -> &[String] {
        &self.unknown_names
    }

    /// Tables merge by key; any other value of `later` replaces ours.
    pub fn merge(&mut self, later: &Self) {
        merge_toml(&mut self.table, &later.table);
        self.unknown_names.extend_from_slice(&later.unknown_names);
    }

    pub(super) fn settings(self) -> Result<Settings> {
        self.table.try_into().map_err(|error: toml::de::Error| {
            invalid!("the settings do not combine: {}", error.message())
        })
    }
}

/// The layer as TOML.
impl fmt::Display for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.table.fmt(f)
    }
}

/// Each value that is no table, with the keys that lead to it.
fn leaves(table: &Table) -> Vec<(Vec<String>, Value)> {
    let mut found = Vec::new();
    for (key, value) in table {
        let below = match value {
            Value::Table(table) => leaves(table),
            value => vec![(Vec::new(), value.clone())],
        };
        let prefixed = |(path, value)| ([vec![key.clone()], path].concat(), value);
        found.extend(below.into_iter().map(prefixed));
    }
    found
}

/// The parser speaks of Rust's types, and takes a bare word such as `notify` for a misspelt `nan`.
fn in_plain_words(message: &str) -> String {
    let is_bare_word = ["`nan`", "`inf`", "`true`", "`false`"]
        .iter()
        .any(|word| message.ends_with(&format!("expected {word}")));
    match message.split_once("expected struct ") {
        Some((seen, _)) => format!("{seen}expected a table"),
        None if is_bare_word => "string values must be quoted".into(),
        None => message
            .replace("expected i64", "expected a whole number")
            .replace("expected u32", "expected a whole number"),
    }
}

/// A webhook's address is a secret, under whichever key and in whatever shape it was typed.
fn without_addresses(message: &str) -> String {
    static ADDRESS: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"(?s)["`].*[/?].*["`]"#).expect("the pattern is valid"));
    // What follows this is our own list of choices.
    let (quoted, expected) =
        message.split_at(message.rfind(", expected ").unwrap_or(message.len()));
    format!("{}{expected}", ADDRESS.replace(quoted, "(not shown)"))
}

/// Where a dotted key stands in the text, as nearly as it can be followed.
fn offset_of(table: &DeTable<'_>, key: &str) -> usize {
    let (head, rest) = key.split_once('.').unwrap_or((key, ""));
    let Some((name, value)) = table.iter().find(|(name, _)| name.get_ref() == head) else {
        return 0;
    };
    name.span().start.max(
        value
            .get_ref()
            .as_table()
            .map_or(0, |table| offset_of(table, rest)),
    )
}

/// Each item of `health.ignore`, with where it stands in the text.
fn ignored_reasons<'a>(table: &'a DeTable<'_>) -> impl Iterator<Item = (usize, &'a str)> {
    let list = table
        .get("health")
        .and_then(|health| health.get_ref().get("ignore")?.get_ref().as_array());
    let items = list.into_iter().flatten();
    items.filter_map(|item| Some((item.span().start, item.get_ref().as_str()?)))
}

/// Every section and every `section.key`.
fn known_keys() -> Vec<String> {
    let mut keys = Vec::new();
    if let Ok(Json::Object(sections)) = serde_json::to_value(Settings::default()) {
        for (section, values) in sections {
            let names = values
                .as_object()
                .into_iter()
                .flat_map(|values| values.keys());
            keys.extend(names.map(|name| format!("{section}.{name}")));
            keys.push(section);
        }
    }
    keys
}

fn nearest_key(key: &str) -> Option<String> {
    let last = |key: &'_ str| key.rsplit('.').next().unwrap_or_default().to_owned();
    // By the last part first, which also finds a key that stands in the wrong section.
    let scored = known_keys().into_iter().map(|known| {
        (
            (
                strsim::jaro_winkler(&last(key), &last(&known)),
                strsim::jaro_winkler(key, &known),
            ),
            known,
        )
    });
    let (score, known) =
        scored.max_by(|(a, _), (b, _)| a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1)))?;
    (score.0 > 0.8).then_some(known)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::interruption::Action;

    fn layer(text: &str) -> Layer {
        Layer::parse("a.toml", 1, text).unwrap()
    }

    #[test]
    fn a_later_layer_replaces_only_its_own_keys() {
        let mut merged = layer("[notices]\nspot = 'cordon'\nrebalance = 'drain'");
        merged.merge(&layer("[notices]\r\nspot = 'ignore'\r\n"));
        let notices = Layer::parse("again", 1, &merged.to_string())
            .unwrap()
            .settings()
            .unwrap()
            .notices;
        assert_eq!(
            (notices.spot, notices.rebalance),
            (Action::Ignore, Action::Drain)
        );
    }

    #[test]
    fn an_unknown_key_gets_its_line_and_the_nearest_name() {
        assert_eq!(
            layer("max_seconds = 5\n[notices]\n\nrebalence = 'drain'\n[zzz]").unknown_names(),
            [
                "a.toml, line 1: unknown setting `max_seconds`; did you mean `drain.max_seconds`?",
                "a.toml, line 4: unknown setting `notices.rebalence`; did you mean `notices.rebalance`?",
                "a.toml, line 5: unknown setting `zzz`; remove it",
            ]
        );
    }

    #[test]
    fn an_unknown_reason_gets_its_line_and_the_nearest_reason() {
        let text = "[health]\nignore = [\n'NvidiaXID63Error',\n'GpuLots',\n'GpuLost',\n]";
        assert_eq!(
            layer(text).unknown_names(),
            [
                "a.toml, line 4: unknown reason \"GpuLots\" in `health.ignore`; the nearest is `GpuLost`"
            ]
        );
    }

    #[test]
    fn a_bad_value_gets_its_line_and_the_choices() {
        let error = Layer::parse("user data", 10, "[notices]\nspot = 'evict'")
            .err()
            .unwrap()
            .to_string();
        assert!(
            error.starts_with("user data, line 11: ") && error.contains("`drain`"),
            "{error}"
        );
    }

    #[test]
    fn a_bad_webhook_address_is_not_quoted() {
        let error = Layer::parse("a.toml", 1, "[webhook]\nurl = 'hooks.example/secret'")
            .err()
            .unwrap()
            .to_string();
        assert!(
            error.contains("line 2") && !error.contains("secret"),
            "{error}"
        );
    }

    #[test]
    fn an_address_is_not_quoted_wherever_it_stands() {
        for shape in [
            "webhook = 'URL'",
            "webhook = [['URL']]",
            "[webhook]
url = { to = 'URL' }",
            "[webhook]
'URL' = true",
            "[webhook]
url = URL",
            "[notices]
spot = 'URL'",
            "[health]
ignore = ['URL']",
            "[health]
condition = 'URL'",
            "[health.xids]
'URL' = 'info'",
            "[drain]
max_seconds = 'URL'",
            "[efa]
mirror = '://URL'",
        ] {
            let said = match Layer::parse("a.toml", 1, &shape.replace("URL", "https://h.test/HUSH"))
            {
                Ok(layer) => layer.unknown_names().concat(),
                Err(error) => error.to_string(),
            };
            assert!(
                said.contains("line") && !said.contains("HUSH"),
                "{shape}: {said}"
            );
        }
    }
}
