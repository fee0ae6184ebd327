//! The node's side of the brake: asking before its health drains it, or has it repaired.
//!
//! One yes covers a fault's drain and the repair that follows. A fault that returns after the
//! reboot asks again. A node whose Node has no controller's mark acts alone.

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::News;
use crate::cluster::brake::{Answer, Ticket, WINDOW};
use crate::cluster::{NodeView, Note, Swap};
use crate::settings::Reason;

/// How long a controller gets to mark a new Node.
const MARK_WAIT: SignedDuration = SignedDuration::from_secs(15);
/// How long it gets to answer, from when the Node shows the ticket.
const ANSWER_WAIT: SignedDuration = SignedDuration::from_mins(5);
const PROMPT_ANSWER: SignedDuration = SignedDuration::from_secs(5);

/// What outlives a restart.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    ticket: Option<Ticket>,
    /// Since when the Node has shown it with no answer.
    shown_since: Option<Timestamp>,
    /// It outlasts its ticket until the node is fit, so that a fault that comes and goes stays put.
    told_to_wait: bool,
    /// Whether the Node had the controller's mark when it was last seen.
    is_marked: bool,
    /// The node has gone ahead with no sight of its Node, which may yet show a mark.
    went_blind: bool,
}

impl Memory {
    /// A reboot may come while the API server is away.
    pub fn after_reboot(self) -> Self {
        Self {
            told_to_wait: self.told_to_wait,
            is_marked: self.is_marked,
            ..Self::default()
        }
    }
}

/// What the node's health wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// It is fit, or the settings let no fault go as far as a drain.
    Nothing,
    /// It is out of service, but not for a hardware fault.
    NothingYet,
    /// It has a hardware fault, which can wait.
    Later,
    Now(Reason),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Passage {
    Open,
    /// There is no answer, or no telling yet whether there is anyone to ask.
    #[default]
    Unsettled,
    Refused,
}

/// What else the passage depends on.
pub struct Circumstances {
    /// `None` before the first verdict.
    pub need: Option<Need>,
    /// A drain that has begun is never held up.
    pub has_begun: bool,
    /// The node has not been in service in this boot.
    pub is_launching: bool,
    /// Its gate registers a Node, whatever the verdict.
    pub gets_a_node: bool,
}

#[derive(Default)]
pub struct Brake {
    pub memory: Memory,
    pub passage: Passage,
    /// The Node's UID, and until when it may be about to get its mark.
    node: Option<(String, Timestamp)>,
    /// The Node before this one had a mark.
    has_lost_mark: bool,
    needed_since: Option<Timestamp>,
    /// When the wait for an answer ran out.
    gave_up: Option<Timestamp>,
}

impl Brake {
    pub fn new(memory: Memory) -> Self {
        Self {
            memory,
            ..Self::default()
        }
    }

    /// When this node's refusal put the brake on, if it did.
    pub fn braked_at(&self) -> Option<Timestamp> {
        self.memory.ticket.as_ref()?.braked_at
    }

    /// Whether an answer is so near that the node's health is not worth announcing before it.
    pub fn expects_answer(&self, now: Timestamp) -> bool {
        let is_new = |since| now < since + PROMPT_ANSWER;
        self.passage == Passage::Unsettled && self.needed_since.is_some_and(is_new)
    }

    pub fn see(&mut self, node: &NodeView, boot: Option<&str>, now: Timestamp) -> Option<News> {
        let (memory, is_first) = (&mut self.memory, self.node.is_none());
        if self.node.as_ref().is_none_or(|(uid, _)| *uid != node.uid) {
            self.node = Some((node.uid.clone(), node.created.min(now) + MARK_WAIT));
            self.has_lost_mark |= memory.is_marked;
        }
        memory.is_marked = node.notes.has(Note::Brake);
        self.has_lost_mark &= !memory.is_marked;

        let shown = node.notes.read::<Ticket>(Note::Ticket);
        // A yes that is heard this late no longer counts against the cap, so the node asks again.
        let is_stale = |it: &Ticket| {
            it.state == Answer::Allowed
                && it
                    .let_go_at
                    .is_some_and(|at| now.duration_since(at) >= WINDOW)
        };
        // It outlives a reboot, and a crash that came before the memory was written.
        if let Some(shown) = shown.as_ref().filter(|_| is_first) {
            memory.told_to_wait |= shown.state == Answer::Waiting;
            if shown.boot.as_deref() == boot && !is_stale(shown) {
                memory.ticket.get_or_insert_with(|| shown.clone());
            }
        }
        let ours = memory.ticket.as_mut()?;
        let Some(shown) = shown.filter(|shown| shown.asked == ours.asked) else {
            memory.shown_since = None;
            return None;
        };
        if shown.state == Answer::Asked {
            memory.shown_since.get_or_insert(now);
        }
        if ours.state.lets_go() || shown.state == Answer::Asked {
            return None;
        }
        if is_stale(&shown) {
            (memory.ticket, memory.shown_since) = (None, None);
            return None;
        }
        let before = std::mem::replace(ours, shown).state;
        memory.told_to_wait = ours.state == Answer::Waiting;
        (before != ours.state).then_some(News::Brake(ours.state))
    }

    pub fn settle(&mut self, given: Circumstances, boot: Option<&str>, now: Timestamp) {
        let memory = &mut self.memory;
        if matches!(given.need, Some(Need::Nothing | Need::NothingYet)) {
            (memory.ticket, memory.shown_since) = (None, None);
            memory.told_to_wait &= given.need != Some(Need::Nothing);
        }
        let is_needed = matches!(given.need, Some(Need::Now(_)));
        self.needed_since = is_needed.then(|| self.needed_since.unwrap_or(now).min(now));

        let has_begun = given.has_begun && !memory.went_blind;
        let is_at_the_gate = given.is_launching && given.gets_a_node;
        let can_ask = self.node.is_some() || given.gets_a_node || !given.is_launching;
        let must_ask = (memory.is_marked || memory.told_to_wait) && can_ask && !has_begun;
        if let (Some(Need::Now(reason)), true) = (given.need, must_ask) {
            memory.ticket.get_or_insert_with(|| Ticket {
                asked: now,
                reason: reason.to_string(),
                state: match memory.told_to_wait {
                    true => Answer::Waiting,
                    false => Answer::Asked,
                },
                boot: boot.map(Into::into),
                let_go_at: None,
                braked_at: None,
            });
        }
        // The clock may have been put back.
        memory.shown_since = memory.shown_since.map(|since| since.min(now));
        let is_late = memory.shown_since.is_some_and(|it| now >= it + ANSWER_WAIT);
        self.gave_up = is_late.then(|| self.gave_up.unwrap_or(now));

        let may_yet_be_marked = match &mut self.node {
            Some((_, until)) => {
                *until = (*until).min(now + MARK_WAIT);
                self.has_lost_mark &= now < *until;
                now < *until && (is_at_the_gate || self.has_lost_mark)
            }
            None => {
                is_at_the_gate
                    && !given.has_begun
                    && self.needed_since.is_none_or(|it| now < it + ANSWER_WAIT)
            }
        };
        self.passage = match memory.ticket.as_ref().map(|ticket| ticket.state) {
            _ if has_begun => Passage::Open,
            Some(Answer::Allowed | Answer::Alone) => Passage::Open,
            Some(Answer::Waiting) => Passage::Refused,
            Some(Answer::Asked) => Passage::Unsettled,
            None if must_ask || may_yet_be_marked => Passage::Unsettled,
            None => Passage::Open,
        };
        memory.went_blind = self.node.is_none() && !has_begun && memory.ticket.is_none();
    }

    /// The node goes ahead alone only once it has seen that on its Node, so an answer that comes at
    /// the last moment still counts.
    pub fn swap(&self, node: &NodeView) -> Option<Swap> {
        let wanted = self.memory.ticket.as_ref().map(|ours| match self.gave_up {
            Some(at) if ours.state == Answer::Asked => ours.alone(at),
            _ => ours.clone(),
        });
        // A newer controller may spell the same ticket in another way.
        let is_shown = wanted.is_some() && node.notes.read(Note::Ticket) == wanted;
        let swap = node.notes.swap(Note::Ticket, wanted.as_ref());
        swap.filter(|_| !is_shown)
    }
}
