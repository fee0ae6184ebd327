//! YAML and JSON as a tree in which every value knows its line.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::{self, Deserialize, Deserializer};
use serde_json::Value as Json;
use serde_saphyr::Spanned;
use serde_saphyr::options::DuplicateKeyPolicy;

use super::encoding::SIZE_LIMIT;
use crate::bootstrap::problem::{Place, Problems, Text};
use crate::text::quoted;

#[derive(Clone, Debug)]
pub struct Node {
    /// Where the value's key stands, or the value itself in a list.
    pub place: Place,
    pub value: Value,
}

#[derive(Clone, Debug)]
pub enum Value {
    /// With the text as written, since `1.10` and `no` may be meant as text.
    Scalar(Json, String),
    List(Vec<Node>),
    Map(BTreeMap<String, Node>),
}

impl Node {
    pub fn is_null(&self) -> bool {
        matches!(self.value, Value::Scalar(Json::Null, _))
    }

    pub fn get(&self, key: &str) -> Option<&Node> {
        match &self.value {
            Value::Map(entries) => entries.get(key),
            _ => None,
        }
    }

    pub fn text(&self) -> Option<&str> {
        match &self.value {
            Value::Scalar(Json::Null, _) => Some(""),
            Value::Scalar(_, written) => Some(written),
            _ => None,
        }
    }

    pub fn to_json(&self) -> Json {
        match &self.value {
            Value::Scalar(value, _) => value.clone(),
            Value::List(items) => items.iter().map(Self::to_json).collect(),
            Value::Map(entries) => {
                let entries = entries.iter();
                entries
                    .map(|(key, node)| (key.clone(), node.to_json()))
                    .collect()
            }
        }
    }

    /// Maps merge by key; any other value of `later` replaces ours.
    pub fn merge(&mut self, later: &Self) {
        let (Value::Map(ours), Value::Map(theirs)) = (&mut self.value, &later.value) else {
            return self.clone_from(later);
        };
        for (key, node) in theirs {
            let entry = ours.entry(key.clone());
            entry
                .and_modify(|old| old.merge(node))
                .or_insert_with(|| node.clone());
        }
    }
}

/// Every document that is not empty.
pub fn parse(text: &Text, problems: &mut Problems) -> Vec<Node> {
    let start = Place::within(text.clone());
    let garbled = |line: &str| {
        line.split('#')
            .next()
            .is_some_and(|code| code.contains('\u{fffd}'))
    };
    if let Some(index) = text.body.lines().position(garbled) {
        problems.error(
            &start.down(index),
            "this is not UTF-8 text; save it as UTF-8",
        );
        return Vec::new();
    }
    let mut options = serde_saphyr::options! {
        // As nodeadm has it. `Builder` warns.
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        with_snippet: false,
        budget: serde_saphyr::budget! {
            max_depth: 32,
            max_nodes: 50_000,
            max_total_scalar_bytes: SIZE_LIMIT,
        },
    };
    options.alias_limits.max_total_replayed_events = 20_000;
    match serde_saphyr::from_multiple_with_options::<Spanned<Raw>>(&text.body, options) {
        Ok(documents) => {
            let mut builder = Builder {
                start,
                body: &text.body,
                problems,
            };
            let nodes = documents.into_iter().map(|document| builder.node(document));
            nodes.filter(|node| !node.is_null()).collect()
        }
        Err(error) => {
            let line = error
                .location()
                .map_or(0, |location| location.line() as usize);
            let message = explain(&error);
            problems.error(&start.down(line.saturating_sub(1)), message);
            Vec::new()
        }
    }
}

fn explain(error: &serde_saphyr::Error) -> String {
    let cause = error.to_string();
    if ["budget", "limit exceeded"]
        .iter()
        .any(|mark| cause.contains(mark))
    {
        return "this YAML nests or repeats itself without bound; use fewer levels and aliases"
            .into();
    }
    // The parser counts lines from the start of the part, which would mislead.
    let cause = cause.split(" at line ").next().unwrap_or_default();
    format!("cannot read this as YAML: {cause}; check its indentation and quotes")
}

struct Builder<'a> {
    start: Place,
    body: &'a str,
    problems: &'a mut Problems,
}

impl Builder<'_> {
    fn place<T>(&self, spanned: &Spanned<T>) -> Place {
        self.start
            .down((spanned.referenced.line() as usize).saturating_sub(1))
    }

    fn node(&mut self, raw: Spanned<Raw>) -> Node {
        let place = self.place(&raw);
        let span = raw.defined.span();
        let value = match raw.value {
            Raw::Scalar(Json::String(text)) => Value::Scalar(text.clone().into(), text),
            Raw::Scalar(value) => {
                let range = span.byte_offset().zip(span.byte_len());
                let written = range
                    .and_then(|(start, length)| {
                        self.body.get(start as usize..(start + length) as usize)
                    })
                    .map_or_else(|| value.to_string(), str::to_owned);
                Value::Scalar(value, written)
            }
            Raw::List(items) => {
                Value::List(items.into_iter().map(|item| self.node(item)).collect())
            }
            Raw::Map(pairs) => {
                let mut entries = BTreeMap::new();
                for (key, value) in pairs {
                    let place = self.place(&key);
                    if entries.contains_key(&key.value) {
                        let key = quoted(&key.value);
                        let message =
                            format!("{key} is given twice and only the last counts; join the two");
                        self.problems.suspect(&place, message);
                    }
                    let value = self.node(value).value;
                    entries.insert(key.value, Node { place, value });
                }
                Value::Map(entries)
            }
        };
        Node { place, value }
    }
}

enum Raw {
    Scalar(Json),
    List(Vec<Spanned<Raw>>),
    Map(Vec<(Spanned<String>, Spanned<Raw>)>),
}

impl<'de> Deserialize<'de> for Raw {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(RawVisitor)
    }
}

struct RawVisitor;

macro_rules! scalars {
    ($($visit:ident: $type:ty),*) => {$(
        fn $visit<E>(self, value: $type) -> Result<Raw, E> {
            Ok(Raw::Scalar(value.into()))
        }
    )*};
}

impl<'de> de::Visitor<'de> for RawVisitor {
    type Value = Raw;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a YAML value")
    }

    scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Raw, E> {
        Ok(Raw::Scalar(Json::Null))
    }

    fn visit_none<E>(self) -> Result<Raw, E> {
        Ok(Raw::Scalar(Json::Null))
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut access: A) -> Result<Raw, A::Error> {
        let items = std::iter::from_fn(|| access.next_element().transpose());
        items.collect::<Result<_, _>>().map(Raw::List)
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut access: A) -> Result<Raw, A::Error> {
        let pairs = std::iter::from_fn(|| access.next_entry().transpose());
        pairs.collect::<Result<_, _>>().map(Raw::Map)
    }
}
