//! One cordon, shared between causes. An annotation lists them, so that the
//! node returns to service only when the last is gone, and a cordon that
//! someone else placed is never lifted.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

pub(super) const CAUSES: &str = "gpu-node-agent/cordoned-for";
/// Listed when the node was already cordoned before we came.
const SOMEONE_ELSE: &str = "other";
const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
/// Kubernetes ignores the label's value, so it can say whose label it is.
const EXCLUDED_BY_US: &str = "gpu-node-agent";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    Health,
    Notice,
    Manual,
}

impl Cause {
    pub fn name(self) -> &'static str {
        match self {
            Self::Health => "health",
            Self::Notice => "notice",
            Self::Manual => "manual",
        }
    }
}

/// Whether load balancers should stop sending the node traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Balancers {
    Keep,
    Exclude,
}

/// What is wanted of the cordon. A cause that is in neither list is left as it is.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CordonChange {
    pub place: Vec<(Cause, Balancers)>,
    pub lift: Vec<Cause>,
}

impl CordonChange {
    pub fn placing(cause: Cause, balancers: Balancers) -> Self {
        Self {
            place: vec![(cause, balancers)],
            lift: Vec::new(),
        }
    }
}

/// The parts of a Node that make up its cordon.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cordon {
    unschedulable: bool,
    causes: BTreeSet<String>,
    exclusion: Option<String>,
}

impl Cordon {
    pub(super) fn of(unschedulable: bool, causes: &str, labels: &BTreeMap<String, String>) -> Self {
        let causes = causes.split(',').filter(|cause| !cause.is_empty());
        Self {
            unschedulable,
            causes: causes.map(str::to_owned).collect(),
            exclusion: labels.get(EXCLUDED).cloned(),
        }
    }

    pub fn is_placed_for(&self, cause: Cause) -> bool {
        self.unschedulable && self.causes.contains(cause.name())
    }

    /// One step, so that handing over between causes never opens the node.
    pub fn after(&self, change: &CordonChange) -> Self {
        let mut next = self.clone();
        for &(cause, balancers) in &change.place {
            next = next.with(cause, balancers);
        }
        for &cause in &change.lift {
            next = next.without(cause);
        }
        // `kubectl uncordon` has ended a drain by hand, and left our label and annotation.
        if !next.unschedulable {
            next = next.without(Cause::Manual);
        }
        let keeps_traffic = |name: &String| {
            let mut placed = change.place.iter();
            name == SOMEONE_ELSE
                || placed
                    .any(|&(cause, balancers)| cause.name() == name && balancers == Balancers::Keep)
        };
        if !change.place.is_empty() && next.causes.iter().all(keeps_traffic) {
            next.exclusion.take_if(|value| value == EXCLUDED_BY_US);
        }
        next
    }

    pub fn is_placed(&self) -> bool {
        self.unschedulable
    }

    /// Why the node is cordoned; `other` stands for a cordon that is not ours.
    pub fn causes(&self) -> Vec<&str> {
        let causes: Vec<&str> = self.causes.iter().map(String::as_str).collect();
        if causes.is_empty() {
            vec![SOMEONE_ELSE]
        } else {
            causes
        }
    }

    fn with(&self, cause: Cause, balancers: Balancers) -> Self {
        let mut next = self.clone();
        if !self.unschedulable {
            // `kubectl uncordon` has ended the causes that nothing renews.
            next.causes.remove(SOMEONE_ELSE);
            next.causes.remove(Cause::Manual.name());
        } else if self.causes.is_empty() {
            next.causes.insert(SOMEONE_ELSE.into());
        }
        next.unschedulable = true;
        next.causes.insert(cause.name().into());
        if balancers == Balancers::Exclude {
            next.exclusion.get_or_insert_with(|| EXCLUDED_BY_US.into());
        }
        next
    }

    fn without(&self, cause: Cause) -> Self {
        let mut next = self.clone();
        if next.causes.remove(cause.name()) && next.causes.iter().all(|cause| cause == SOMEONE_ELSE)
        {
            next.unschedulable &= next.causes.remove(SOMEONE_ELSE);
            next.exclusion.take_if(|value| value == EXCLUDED_BY_US);
        }
        next
    }

    pub(super) fn patch(&self) -> Value {
        let causes = self
            .causes
            .iter()
            .map(String::as_str)
            .collect::<Vec<_>>()
            .join(",");
        json!({
            "metadata": {
                "annotations": { CAUSES: (!causes.is_empty()).then_some(causes) },
                "labels": { EXCLUDED: self.exclusion },
            },
            "spec": { "unschedulable": self.unschedulable.then_some(true) },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_node_returns_when_the_last_cause_is_gone() {
        let both = Cordon::default()
            .with(Cause::Health, Balancers::Keep)
            .with(Cause::Notice, Balancers::Exclude);
        assert!(both.without(Cause::Notice).unschedulable);
        assert_eq!(
            both.without(Cause::Notice).without(Cause::Health),
            Cordon::default()
        );
    }

    #[test]
    fn a_cordon_and_a_label_of_someone_elses_stay() {
        let theirs = Cordon {
            unschedulable: true,
            exclusion: Some("true".into()),
            ..Cordon::default()
        };
        assert_eq!(theirs.without(Cause::Notice), theirs);
        assert_eq!(
            theirs
                .with(Cause::Notice, Balancers::Exclude)
                .without(Cause::Notice),
            theirs
        );
    }

    #[test]
    fn a_cordon_that_its_owner_lifted_does_not_come_back() {
        let theirs = Cordon {
            unschedulable: true,
            ..Cordon::default()
        };
        let lifted = Cordon {
            unschedulable: false,
            ..theirs.with(Cause::Health, Balancers::Keep)
        };
        assert_eq!(lifted.without(Cause::Health), Cordon::default());
        assert_eq!(
            lifted
                .with(Cause::Health, Balancers::Keep)
                .without(Cause::Health),
            Cordon::default()
        );
    }

    #[test]
    fn traffic_returns_when_a_drain_is_turned_down_to_a_cordon() {
        let keep = CordonChange::placing(Cause::Health, Balancers::Keep);
        let drained = |cause| Cordon::default().with(cause, Balancers::Exclude);
        assert_eq!(
            drained(Cause::Health).after(&keep),
            Cordon::default().after(&keep)
        );
        assert!(drained(Cause::Manual).after(&keep).exclusion.is_some());
    }

    #[test]
    fn a_manual_cordon_that_kubectl_lifted_does_not_come_back() {
        let lifted = Cordon {
            unschedulable: false,
            ..Cordon::default().with(Cause::Manual, Balancers::Exclude)
        };
        assert_eq!(lifted.after(&CordonChange::default()), Cordon::default());
        let later = lifted.with(Cause::Notice, Balancers::Exclude);
        assert_eq!(later.without(Cause::Notice), Cordon::default());
    }
}
