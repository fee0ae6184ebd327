//! Reading only what we need of an object. Whoever may write a pod decides what else is in it:
//! hundreds of kilobytes, the year 9999, or nesting without end.

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use crate::host::clock::is_plausible;

/// Our own small form of a kind of object.
pub(super) trait Object: Clone + Send + 'static {
    /// Where all objects of the kind are listed.
    const PATH: &str;
    /// The fields that are read, as the server spells them.
    type Fields: DeserializeOwned;

    fn of(fields: Self::Fields) -> Versioned<Self>;
}

#[derive(Clone)]
pub(super) struct Versioned<T> {
    /// Its `resourceVersion`.
    pub version: String,
    pub object: T,
}

impl<'de, T: Object> Deserialize<'de> for Versioned<T> {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        T::Fields::deserialize(source).map(T::of)
    }
}

/// For `deserialize_with`: a part that cannot be read counts as absent, and spoils no other.
pub(super) fn or_default<'de, D, T>(source: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: DeserializeOwned + Default,
{
    let part = Box::<RawValue>::deserialize(source)?;
    Ok(serde_json::from_str(part.get()).unwrap_or_default())
}

/// A time that no clock will show counts as the far future.
pub(super) fn time(text: &str) -> Timestamp {
    let time = text.parse().ok().filter(is_plausible);
    time.unwrap_or(Timestamp::constant(1 << 33, 0))
}
