//! The settings that hold, where each came from, and what was not accepted. Pure.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::Value as Json;

use super::{DROP_INS, Files, LastGood, Layer, NodeSettings, Settings, USER_DATA_FILE};

#[derive(Clone, Debug, Default)]
pub struct Effective {
    pub settings: Settings,
    /// What is wrong with each file that has a bad value.
    pub bad_files: Vec<String>,
    /// What the Node's annotation, or an edit with a misspelt name, asks for in vain.
    pub refused: Vec<String>,
    pub unknown_names: Vec<String>,
    sources: BTreeMap<String, String>,
}

#[derive(Debug, Serialize)]
pub struct Entry {
    pub key: String,
    pub value: Json,
    pub source: String,
}

impl Effective {
    /// A bad file counts as it last did when it was good, or else with its sound keys alone.
    /// `last_good` is brought up to date.
    pub fn of(files: &Files, last_good: &mut LastGood, node: &NodeSettings) -> Self {
        let mut effective = Self::default();
        let mut merged = Layer::default();
        let mut earlier = std::mem::take(&mut last_good.0);
        // While their folder cannot be listed, the drop-ins are as they were.
        let files = files.0.iter().flat_map(|file| {
            let unlisted = earlier
                .iter()
                .filter(|(path, _)| file.0 == DROP_INS && path.starts_with(DROP_INS));
            unlisted
                .map(|(path, text)| (path.clone(), Ok(text.clone())))
                .chain([file.clone()])
        });
        for (path, text) in &Vec::from_iter(files) {
            let parsed = text.clone().and_then(|text| {
                let layer = Layer::parse(path, 1, &text).map_err(|error| error.to_string())?;
                Ok((layer, text))
            });
            let (layer, good) = match parsed {
                Ok((layer, text)) => match earlier
                    .remove(path)
                    .filter(|good| has_new_slip(&layer, good))
                {
                    None => (layer, Some(text)),
                    Some(good) => {
                        effective.refused.extend_from_slice(layer.unknown_names());
                        let mut kept = Layer::salvage(&good);
                        kept.merge(&Layer::salvage(&text));
                        (kept, Some(good))
                    }
                },
                Err(problem) => {
                    effective.bad_files.push(problem);
                    let good = earlier.remove(path);
                    let text = good.as_deref().or(text.as_deref().ok());
                    (Layer::salvage(text.unwrap_or_default()), good)
                }
            };
            last_good.0.extend(good.map(|text| (path.clone(), text)));
            let source = if path == USER_DATA_FILE {
                "user data"
            } else {
                path
            };
            effective.credit(layer.keys(), source);
            merged.merge(&layer);
        }
        effective.unknown_names = merged.unknown_names().into();
        match merged.settings() {
            Ok(settings) => effective.settings = settings,
            Err(error) => effective.bad_files.push(error.to_string()),
        }
        let (lowered, refused) = node.turn_down(&mut effective.settings);
        effective.credit(lowered, "Node annotation");
        effective.refused.extend(refused);
        effective
    }

    fn credit(&mut self, keys: Vec<String>, source: &str) {
        self.sources
            .extend(keys.into_iter().map(|key| (key, source.into())));
    }

    /// Everything that was asked for and does not hold, but for names that a later version may know.
    pub fn problems(&self) -> Vec<String> {
        [&self.bad_files[..], &self.refused].concat()
    }

    /// Every setting, by key. A secret has `REDACTED` for its value.
    pub fn entries(&self) -> Vec<Entry> {
        let mut entries = Vec::new();
        self.flatten("", serde_json::json!(self.settings), &mut entries);
        entries
    }

    /// The keys whose values differ between the two.
    pub fn keys_unlike(&self, other: &Self) -> Vec<String> {
        let values =
            |of: &Self| BTreeMap::from_iter(of.entries().into_iter().map(|it| (it.key, it.value)));
        let (ours, theirs) = (values(self), values(other));
        let is_secret =
            |key: &str| key == "webhook.url" && self.settings.webhook != other.settings.webhook;
        let keys = ours
            .keys()
            .chain(theirs.keys())
            .filter(|key| ours.get(*key) != theirs.get(*key) || is_secret(key));
        BTreeSet::from_iter(keys).into_iter().cloned().collect()
    }

    fn flatten(&self, key: &str, value: Json, entries: &mut Vec<Entry>) {
        match value {
            Json::Object(table) if !table.is_empty() => {
                for (name, value) in table {
                    let key = format!("{key}.{name}");
                    self.flatten(key.trim_start_matches('.'), value, entries);
                }
            }
            value => entries.push(Entry {
                source: self
                    .sources
                    .get(key)
                    .map_or("default", String::as_str)
                    .into(),
                key: key.into(),
                value,
            }),
        }
    }
}

/// Whether an edit has misspelt a name. Taken at its word, it would drop what that name had set.
fn has_new_slip(edited: &Layer, good: &str) -> bool {
    let known_before = Layer::parse("", 1, good).map_or(0, |layer| layer.unknown_names().len());
    edited.unknown_names().len() > known_before
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::health::HealthAction;

    fn with(text: &str, last_good: &mut LastGood) -> Effective {
        let files = Files(vec![("a.toml".into(), Ok(text.into()))]);
        Effective::of(&files, last_good, &NodeSettings::default())
    }

    #[test]
    fn a_bad_file_counts_as_it_last_did_however_often_it_is_broken() {
        let mut last_good = LastGood::default();
        with("health.action = 'notify'", &mut last_good);
        for bad in [
            "health.action = 'notfy'",
            "health.acton = 'notify'",
            "[health",
            "health.action = 'drain'\ndrain = 5",
        ] {
            let effective = with(bad, &mut last_good);
            assert_eq!(effective.settings.health.action, HealthAction::Notify);
            assert!(effective.problems()[0].starts_with("a.toml, line"));
        }
        assert_eq!(with("", &mut last_good).settings, Settings::default());
    }

    #[test]
    fn drop_ins_outlast_a_folder_that_cannot_be_listed() {
        let mut last_good = LastGood::default();
        let listed = (
            format!("{DROP_INS}/a.toml"),
            Ok("health.action = 'notify'".into()),
        );
        let unlisted = (DROP_INS.to_owned(), Err("input/output error".into()));
        for file in [listed, unlisted.clone(), unlisted] {
            let effective =
                Effective::of(&Files(vec![file]), &mut last_good, &NodeSettings::default());
            assert_eq!(effective.settings.health.action, HealthAction::Notify);
        }
    }

    #[test]
    fn a_file_that_never_was_good_keeps_its_sound_keys() {
        let text = "[health]\naction = 'notify'\n[metrics]\nlisten = '9092'";
        let effective = with(text, &mut LastGood::default());
        let entries = effective.entries();
        let source = |key| {
            &entries
                .iter()
                .find(|entry| entry.key == key)
                .unwrap()
                .source
        };
        assert_eq!(effective.settings.health.action, HealthAction::Notify);
        assert_eq!(
            [source("health.action"), source("metrics.listen")],
            ["a.toml", "default"]
        );
    }
}
