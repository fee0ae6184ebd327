//! What the machine knows, in words: the Node's condition for notices, and the snapshot.

use std::cmp::Reverse;

use jiff::Timestamp;

use super::snapshot::{self, Snapshot};
use super::{Machine, NodeHealth};
use crate::cluster::{Condition, ConditionStatus, Note, Swap, Trouble};
use crate::interruption::{CONDITION, Kind, progress};
use crate::settings::interruption::Action;

impl Machine {
    pub fn snapshot(&self) -> Snapshot {
        let notice = self
            .notice_condition()
            .filter(|it| it.status == ConditionStatus::True);
        let summary = match (notice, self.health.now()) {
            (Some(condition), _) => condition.message,
            (_, Some(NodeHealth::Evacuating(fault))) => {
                format!("{}: {}", fault.reason, self.drain_progress())
            }
            (_, Some(NodeHealth::Quarantined(fault))) => format!("{}: quarantined", fault.reason),
            (_, Some(NodeHealth::Waiting(fault))) => {
                format!("{}: cordoned, and waiting at the brake", fault.reason)
            }
            (_, Some(NodeHealth::Faulty(fault))) => format!("{}: still in service", fault.reason),
            _ => "Watching; no notice".into(),
        };
        let notices = self.actions().map(|(record, action)| snapshot::Pending {
            notice: record.notice.clone(),
            action,
        });
        Snapshot {
            summary,
            health: snapshot::Health::of(self.health.now()),
            notices: notices.collect(),
            drain: self.order().map(|order| snapshot::Drain {
                reason: order.reason.to_string(),
                started: order.started,
                deadline: order.deadline.map(|deadline| deadline.at),
                progress: self.drain.clone(),
            }),
            settings_problems: self.settings.problems(),
            dry_run: false,
            has_brake: self
                .node
                .as_ref()
                .is_some_and(|it| it.notes.has(Note::Brake)),
        }
    }

    /// It shows the most urgent notice.
    pub(super) fn notice_condition(&self) -> Option<Condition> {
        let condition = |status, reason: &str, message| Condition {
            name: CONDITION.into(),
            status,
            reason: reason.into(),
            message,
        };
        let most_urgent = self.actions().min_by_key(|(record, action)| {
            (
                Reverse(*action),
                record.notice.kind == Kind::Rehearsal,
                record.notice.deadline.unwrap_or(Timestamp::MAX),
            )
        });
        let Some((record, action)) = most_urgent else {
            let none = || {
                condition(
                    ConditionStatus::False,
                    "NoNotice",
                    "AWS has announced no interruption".into(),
                )
            };
            return self.notices.is_complete(self.settings()).then(none);
        };
        let progress = match action {
            Action::Drain => self.drain_progress(),
            Action::Cordon if self.is_cordoned() => "cordoned".into(),
            Action::Cordon => "cordoning".into(),
            Action::Notify | Action::Ignore => progress::IN_SERVICE.into(),
        };
        let notice = &record.notice;
        Some(condition(
            ConditionStatus::True,
            notice.kind.reason(),
            progress::message(notice, &progress),
        ))
    }

    /// For `fleet status`. A fit node shows none.
    pub(super) fn trouble_swap(&self) -> Option<Swap> {
        let health = self.health.now()?;
        let trouble = health.fault().map(|_| Trouble {
            standing: snapshot::Health::of(Some(health)).standing,
            drain: progress::drain_state(&self.drain_progress())
                .filter(|_| matches!(health, NodeHealth::Evacuating(_)))
                .map(Into::into),
        });
        let notes = &self.node.as_ref()?.notes;
        notes.swap(Note::Trouble, trouble.as_ref())
    }

    fn drain_progress(&self) -> String {
        progress::of_drain(self.drain.empty, &self.drain.blocked)
    }
}
