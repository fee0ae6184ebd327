//! Laying one document over another.

use serde_json::Value as Json;
use toml::{Table, Value};

/// Objects merge by key; any other value of `later` replaces the earlier one.
pub fn merge_json(earlier: &mut Json, later: &Json) {
    if let (Json::Object(ours), Json::Object(theirs)) = (&mut *earlier, later) {
        for (key, value) in theirs {
            merge_json(ours.entry(key).or_insert(Json::Null), value);
        }
    } else {
        earlier.clone_from(later);
    }
}

/// Tables merge by key; any other value of `later` replaces the earlier one.
pub fn merge_toml(earlier: &mut Table, later: &Table) {
    for (key, value) in later {
        if let (Some(Value::Table(ours)), Value::Table(theirs)) = (earlier.get_mut(key), value) {
            merge_toml(ours, theirs);
        } else {
            earlier.insert(key.clone(), value.clone());
        }
    }
}

/// What [`merge_json`] and [`drop_nulls`] need in order to make `old` into `new`, if they differ.
pub fn changes(old: &Json, new: &Json) -> Option<Json> {
    let (Json::Object(before), Json::Object(after)) = (old, new) else {
        return (old != new).then(|| new.clone());
    };
    let keys = before.keys().chain(after.keys());
    let changed = keys.filter_map(|key| Some((key.clone(), changes(&old[key], &new[key])?)));
    Some(changed.collect::<serde_json::Map<_, _>>())
        .filter(|changed| !changed.is_empty())
        .map(Json::Object)
}

pub fn drop_nulls(document: &mut Json) {
    match document {
        Json::Object(fields) => {
            fields.retain(|_, value| !value.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Json::Array(items) => {
            items.retain(|item| !item.is_null());
            items.iter_mut().for_each(drop_nulls);
        }
        _ => {}
    }
}
