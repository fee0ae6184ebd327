//! The journal, with each step's `MESSAGE_ID` and `PHASE` taken from the catalog.
//! An entry with a `phase` of its own keeps that.

use std::fmt::Debug;

use tracing::field::{Field, Value, Visit};
use tracing::{Event, Subscriber};
use tracing_journald::{Priority, PriorityMappings};
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::registry::LookupSpan;

use super::steps::text_of;
use crate::proxy;

const CATALOG: &str = include_str!("../../units/gpu-node-agent.catalog");

pub struct Journal(tracing_journald::Layer);

impl Journal {
    /// `None` where no journal is listening.
    pub fn connect() -> Option<Self> {
        writer().map(Self)
    }
}

fn writer() -> Option<tracing_journald::Layer> {
    let priorities = PriorityMappings {
        info: Priority::Informational,
        debug: Priority::Debug,
        ..PriorityMappings::new()
    };
    let writer = tracing_journald::layer()
        .ok()?
        .with_field_prefix(None)
        .with_priority_mappings(priorities);
    Some(writer.with_syslog_identifier("gpu-node-agent".into()))
}

/// The fields that the catalog gives a step.
fn fields(step: &str) -> Option<[(&'static str, &'static str); 2]> {
    CATALOG.split("\n-- ").skip(1).find_map(|entry| {
        let header = |name| entry.lines().find_map(|line| line.strip_prefix(name));
        header("Step: ").filter(|named| *named == step)?;
        Some([
            ("MESSAGE_ID", entry.lines().next()?),
            ("PHASE", header("Phase: ")?),
        ])
    })
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Journal {
    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        // A writer's own fields are fixed when it is made, and steps are rare enough to get one each.
        let for_step = text_of(event, "step")
            .and_then(|step| fields(&step))
            .and_then(|[id, phase]| {
                let phase = text_of(event, "phase").is_none().then_some(phase);
                Some(writer()?.with_custom_fields([id].into_iter().chain(phase)))
            });
        let writer = for_step.as_ref().unwrap_or(&self.0);
        // The writer takes nothing but an event, so the masked values become another.
        let fields = event.metadata().fields();
        let mut masked = Masked(vec![None; fields.len()]);
        event.record(&mut masked);
        let texts = masked.0.iter();
        let values: Vec<_> = texts
            .map(|text| Some(text.as_ref()? as &dyn Value))
            .collect();
        let values = fields.value_set_all(&values);
        writer.on_event(&Event::new(event.metadata(), &values), context);
    }
}

/// An event's values as the journal would get them, in the order of its fields.
struct Masked(Vec<Option<String>>);

impl Visit for Masked {
    fn record_str(&mut self, field: &Field, value: &str) {
        if let Some(place) = self.0.get_mut(field.index()) {
            *place = Some(proxy::mask(value).into_owned());
        }
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn each_step_has_an_id_of_its_own() {
        let steps: Vec<&str> = CATALOG
            .lines()
            .filter_map(|line| line.strip_prefix("Step: "))
            .collect();
        let ids: BTreeSet<&str> = steps
            .iter()
            .map(|step| fields(step).unwrap()[0].1)
            .collect();
        assert_eq!(ids.len(), steps.len());
        assert!(
            ids.iter()
                .all(|id| hex::decode(id).is_ok_and(|id| id.len() == 16))
        );
        assert_eq!(fields("evict").unwrap()[1], ("PHASE", "drain"));
    }
}
