//! Reaching into a document of any shape, since users write them.

use serde_json::{Value as Json, json};

pub fn get<'a>(document: &'a Json, path: &[&str]) -> &'a Json {
    path.iter().fold(document, |table, key| &table[key])
}

/// The text at `path`, or none.
pub fn text<'a>(document: &'a Json, path: &[&str]) -> &'a str {
    get(document, path).as_str().unwrap_or_default()
}

/// Makes the tables on the way, in place of any other value.
pub fn entry<'a>(document: &'a mut Json, path: &[&str]) -> &'a mut Json {
    path.iter().fold(document, |table, key| {
        if !table.is_object() {
            *table = json!({});
        }
        &mut table[key]
    })
}

/// Removes a value, and the tables that held nothing else.
pub fn take(document: &mut Json, path: &[&str]) -> Option<Json> {
    let (key, rest) = path.split_first()?;
    let table = document.as_object_mut()?;
    if rest.is_empty() {
        return table.remove(*key);
    }
    let taken = take(table.get_mut(*key)?, rest)?;
    if is_empty(&table[*key]) {
        table.remove(*key);
    }
    Some(taken)
}

/// The keys and values of the table at `path`.
pub fn items<'a>(
    document: &'a Json,
    path: &[&str],
) -> impl Iterator<Item = (&'a String, &'a Json)> + use<'a> {
    get(document, path).as_object().into_iter().flatten()
}

/// The texts of the list at `path`.
pub fn list<'a>(document: &'a Json, path: &[&str]) -> impl Iterator<Item = &'a str> + use<'a> {
    let items = get(document, path).as_array().into_iter().flatten();
    items.filter_map(Json::as_str)
}

/// Whether two documents differ in no more than empty tables.
pub fn same(one: &Json, other: &Json) -> bool {
    let is_table = |value: &Json| value.is_object() || value.is_null();
    if !is_table(one) || !is_table(other) {
        return one == other;
    }
    let mut keys = items(one, &[]).chain(items(other, &[]));
    keys.all(|(key, _)| same(&one[key], &other[key]))
}

fn is_empty(value: &Json) -> bool {
    value.as_object().is_some_and(|table| table.is_empty())
}
