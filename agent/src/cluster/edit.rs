//! Changing an object that others write too.

use serde_json::{Value, json};

use super::ClusterError;
use super::object::Versioned;

/// Kubelet and controllers write to a Node too, so an edit can lose a race.
const TRIES: usize = 8;

/// Writes the merge patch that `change` makes of the current object, and begins again if that has
/// moved on meanwhile. Returns the object as it was.
pub(super) async fn edit<T>(
    read: impl AsyncFn() -> Result<Versioned<T>, ClusterError>,
    change: impl Fn(&T) -> Option<Value>,
    write: impl AsyncFn(Value) -> Result<(), ClusterError>,
) -> Result<T, ClusterError> {
    let mut tries = 0;
    loop {
        let Versioned { version, object } = read().await?;
        let Some(mut patch) = change(&object) else {
            return Ok(object);
        };
        patch["metadata"]["resourceVersion"] = json!(version);
        tries += 1;
        match write(patch).await {
            Err(error) if error.code() == Some(409) && tries < TRIES => {}
            result => return result.map(|()| object),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// The object is the number of writes so far, of which the first `failures` are answered `code`.
    async fn outcome(failures: usize, code: u16) -> (Result<usize, Option<u16>>, usize) {
        let writes = Cell::new(0);
        let read = async || {
            let (version, object) = (writes.get().to_string(), writes.get());
            Ok(Versioned { version, object })
        };
        let write = async |patch: Value| {
            let earlier = writes.replace(writes.get() + 1);
            assert_eq!(patch["metadata"]["resourceVersion"], earlier.to_string());
            let message = String::new();
            match earlier < failures {
                true => Err(ClusterError::Answer { code, message }),
                false => Ok(()),
            }
        };
        let result = edit(read, |_| Some(json!({})), write).await;
        (result.map_err(|error| error.code()), writes.get())
    }

    #[tokio::test]
    async fn only_a_lost_race_is_run_again_and_not_for_ever() {
        assert_eq!(outcome(2, 409).await, (Ok(2), 3));
        assert_eq!(outcome(2, 403).await, (Err(Some(403)), 1));
        assert_eq!(outcome(usize::MAX, 409).await, (Err(Some(409)), TRIES));
    }
}
