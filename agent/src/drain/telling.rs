//! What one pod has been told, and what keeps that alive. Pure.

use jiff::{SignedDuration, Timestamp};

use crate::cluster::Pod;

/// Half the time after which Kubernetes resets a running pod's condition.
const RENEWAL: SignedDuration = SignedDuration::from_secs(60);
/// Kubelet can lose a change of annotations on its way to a downward API volume, and then writes
/// it at the pod's next sync, 60 to 90 s later. Each further change is another chance.
const REFRESHES: [SignedDuration; 2] = [
    SignedDuration::from_millis(300),
    SignedDuration::from_secs(2),
];
/// A signal may be waiting for the first tries.
const PAUSES: [SignedDuration; 4] = [
    SignedDuration::from_millis(200),
    SignedDuration::from_millis(400),
    SignedDuration::from_secs(1),
    SignedDuration::from_secs(2),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Word {
    /// Why and when the pod will be stopped, with the condition.
    Notice(String, Timestamp),
    /// The same for a pod that is going, whose condition is its eviction's.
    Correction(String, Timestamp),
    RenewMark,
    Refresh,
    /// A pod whose signal was SIGTERM ends all the same, so it keeps its condition.
    TakeBack,
}

#[derive(Clone, Debug, Default)]
pub struct Telling {
    /// What its annotations say, and since when it has the condition. Our writes count at once.
    told: Option<(String, Timestamp)>,
    marked_at: Option<Timestamp>,
    /// The same, as the pod list last had them.
    seen_told: Option<(String, Timestamp)>,
    seen_mark: Option<Timestamp>,
    /// When the annotations changed, and how many refreshes have followed.
    changed: Option<(Timestamp, usize)>,
    /// The last failure, and how many came before it in a row.
    failed: Option<(Timestamp, usize)>,
}

fn mark_of(pod: &Pod) -> Option<Timestamp> {
    pod.disruption.as_ref()?.since
}

impl Telling {
    pub fn new(pod: &Pod) -> Self {
        Self {
            // A gang's order brings its annotations along, and those count as a change.
            told: pod.told_of.clone().filter(|_| pod.gang_order.is_none()),
            ..Self::default()
        }
    }

    /// Takes in what the controller or Kubernetes has changed. What a second drain on this node
    /// tells the pod is not taken in, or the two would overwrite each other without end.
    pub fn observe(&mut self, pod: &Pod, now: Timestamp) {
        if self.seen_told != pod.told_of {
            self.seen_told = pod.told_of.clone();
            let ordered = pod.gang_order.as_ref().and_then(|order| order.told());
            if pod.told_of.is_none() || pod.told_of == ordered || self.told.is_none() {
                self.set(pod.told_of.clone(), now);
            }
        }
        if std::mem::replace(&mut self.seen_mark, mark_of(pod)) != self.seen_mark {
            self.marked_at = self.seen_mark;
        }
    }

    fn set(&mut self, told: Option<(String, Timestamp)>, now: Timestamp) {
        let second =
            |told: &Option<(String, Timestamp)>| told.as_ref().map(|(_, time)| time.as_second());
        if second(&told) != second(&self.told) {
            self.changed = Some((now, 0));
        }
        self.told = told;
    }

    pub fn told(&self) -> Option<&(String, Timestamp)> {
        self.told.as_ref()
    }

    /// Whether the pod has its annotations, and a condition that will last.
    pub fn is_complete(&self, now: Timestamp) -> bool {
        self.told.is_some() && self.marked_at.is_some_and(|at| now < at + RENEWAL)
    }

    pub fn renewal(&self, now: Timestamp) -> Option<Word> {
        (self.told.is_some() && !self.is_complete(now)).then_some(Word::RenewMark)
    }

    pub fn refresh(&self, pod: &Pod, now: Timestamp) -> Option<Word> {
        let is_read = pod.reads_annotations && pod.deleted_by.is_none() && self.told.is_some();
        let (at, done) = self.changed.filter(|_| is_read)?;
        (now >= at + *REFRESHES.get(done)?).then_some(Word::Refresh)
    }

    pub fn has_failed(&self) -> bool {
        self.failed.is_some()
    }

    pub fn may_try(&self, now: Timestamp) -> bool {
        self.failed
            .is_none_or(|(at, before)| now >= at + PAUSES[before.min(PAUSES.len() - 1)])
    }

    pub fn answered(&mut self, word: &Word, is_accepted: bool, now: Timestamp) {
        if !is_accepted {
            self.failed = Some((now, self.failed.map_or(0, |(_, before)| before + 1)));
            return;
        }
        self.failed = None;
        match word {
            Word::Notice(reason, time) | Word::Correction(reason, time) => {
                self.set(Some((reason.clone(), *time)), now)
            }
            Word::TakeBack => self.set(None, now),
            Word::Refresh => self.changed.iter_mut().for_each(|(_, done)| *done += 1),
            Word::RenewMark => {}
        }
        if matches!(word, Word::Notice(..) | Word::RenewMark) {
            self.marked_at = Some(now);
        }
    }
}
