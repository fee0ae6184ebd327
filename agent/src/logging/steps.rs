//! The `step` field, which marks the entries that tell the node's story.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use tracing::field::{Field, Visit};
use tracing::{Event, Subscriber};
use tracing_subscriber::layer::{Context, Layer};

static COUNTS: Mutex<BTreeMap<String, u64>> = Mutex::new(BTreeMap::new());

/// How often this process has taken each step.
pub fn step_counts() -> BTreeMap<String, u64> {
    COUNTS
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .clone()
}

pub fn text_of(event: &Event<'_>, field: &'static str) -> Option<String> {
    struct Finder(&'static str, Option<String>);
    impl Visit for Finder {
        fn record_str(&mut self, field: &Field, value: &str) {
            if field.name() == self.0 {
                self.1 = Some(value.into());
            }
        }
        fn record_debug(&mut self, _: &Field, _: &dyn std::fmt::Debug) {}
    }
    let mut finder = Finder(field, None);
    event.record(&mut finder);
    finder.1
}

pub struct Counter;

impl<S: Subscriber> Layer<S> for Counter {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        if let Some(step) = text_of(event, "step") {
            *COUNTS
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .entry(step)
                .or_default() += 1;
        }
    }
}
