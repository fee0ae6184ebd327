//! What to do about one pod now, given what has been done. Requests to the API server
//! and local signals are decided apart, so that neither waits for the other. Pure.

use jiff::{SignedDuration, Timestamp};

use super::schedule::{Origin, Schedule};
use super::telling::{Telling, Word};
use crate::cluster::{ClusterError, Pod};

const SECOND: SignedDuration = SignedDuration::from_secs(1);
/// How long a signal waits for the pod's condition, without which its exit counts as a failure.
const MARK_WAIT: SignedDuration = SignedDuration::from_secs(3);
/// How long a slow API server is given before a pod is stopped without it.
const ANSWER_WAIT: SignedDuration = SignedDuration::from_secs(2);
/// The pause after a refusal.
const LONG_PAUSE: SignedDuration = SignedDuration::from_secs(2);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Request {
    Tell(Word),
    Evict {
        grace: u32,
    },
    /// Delete the pod in spite of its budget.
    Force {
        grace: u32,
    },
    /// Cut a grace period that would end after the deadline. It counts from its first start.
    Shorten {
        grace: u32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Local {
    /// Send the signal that the pod asked for; it will be stopped at this time.
    Warn(Timestamp),
    /// The same, unless it has had it.
    WarnOnce(Timestamp),
    /// SIGTERM without the API server. Neither `preStop` nor the image's stop signal is used, and
    /// kubelet restarts the containers if their policy says so.
    Terminate,
    Kill,
}

/// How the requests about one pod have gone.
#[derive(Clone, Debug, Default)]
pub struct Progress {
    /// The cordon could not keep it away, so it is only told.
    pub has_returned: bool,
    /// Another drain tells the pod and signals it.
    pub is_silent: bool,
    pub last_sent: Option<Timestamp>,
    first_seen: Timestamp,
    /// When its last moment was first seen to have come. A new schedule can put that in the past.
    overdue_since: Option<Timestamp>,
    /// The same for its eviction and its signal.
    due_since: Option<Timestamp>,
    warning_due_since: Option<Timestamp>,
    in_flight: u8,
    forcing: bool,
    telling: Telling,
    /// When our deletion was accepted, and the grace that it gave.
    granted: Option<(Timestamp, u32)>,
    /// Whether an eviction has been answered with an error, and whether that was a rule's doing.
    declined: bool,
    refused: bool,
    unreachable: bool,
    failed_at: Option<Timestamp>,
}

impl Progress {
    pub fn new(pod: &Pod, now: Timestamp) -> Self {
        Self {
            first_seen: now,
            telling: Telling::new(pod),
            ..Self::default()
        }
    }

    pub fn observe(&mut self, pod: &Pod, schedule: &Schedule, now: Timestamp) {
        let note = |since: &mut Option<Timestamp>, has_come: bool| {
            *since = has_come.then(|| since.unwrap_or(now));
        };
        note(&mut self.overdue_since, schedule.is_overdue(now));
        note(
            &mut self.due_since,
            now >= schedule.evict_at && !schedule.waits_without_end,
        );
        note(&mut self.warning_due_since, now >= schedule.warn_at);
        self.telling.observe(pod, now);
    }

    /// When the pod's grace began, and when it runs out, if it is going.
    fn going(&self, pod: &Pod) -> Option<(Timestamp, Timestamp)> {
        let start = pod.deleted_at.or(self.granted.map(|(at, _)| at));
        let ours = start
            .zip(self.granted)
            .map(|(start, (_, grace))| start + SignedDuration::from_secs(grace.into()));
        let end = ours.into_iter().chain(pod.deleted_by).min()?;
        Some((start.unwrap_or(self.first_seen), end))
    }

    pub fn is_in_flight(&self) -> bool {
        self.in_flight > 0
    }

    pub fn is_blocked(&self, pod: &Pod) -> bool {
        self.refused && !pod.finished && self.going(pod).is_none()
    }

    /// When the pod gets its SIGTERM, at the latest that is known.
    pub fn stops_at(&self, pod: &Pod, schedule: &Schedule) -> Option<Timestamp> {
        match (self.going(pod), schedule.cutoff) {
            (Some((start, _)), _) => Some(start),
            _ if self.has_returned => schedule.node_lasts_until,
            (_, Some(cutoff)) if self.refused => Some(cutoff.force_at.max(schedule.evict_at)),
            _ => (!schedule.waits_without_end).then_some(schedule.evict_at),
        }
    }

    pub fn request(&self, pod: &Pod, schedule: &Schedule, now: Timestamp) -> Option<Request> {
        let overdue = schedule.is_overdue(now) && !self.has_returned;
        if self.is_in_flight() {
            // A request that hangs, as on a dead webhook, must not outlast the last moment.
            let hangs = self.last_sent.is_some_and(|sent| now >= sent + SECOND);
            let force = overdue && hangs && !self.forcing && self.going(pod).is_none();
            return force.then(|| Request::Force {
                grace: schedule.grace(now),
            });
        }
        let is_going = self.going(pod).is_some();
        let news = self
            .news(pod, schedule, now)
            .or_else(|| self.telling.renewal(now).filter(|_| !is_going));
        let news = news.filter(|_| !self.is_silent && !pod.finishing && !pod.finished);
        let refresh = self.telling.refresh(pod, now).filter(|_| !self.is_silent);
        let stop = self.stop(pod, schedule, now).filter(|_| !self.has_returned);
        if !self.telling.has_failed() && !overdue {
            return news
                .map(Request::Tell)
                .or(stop)
                .or(refresh.map(Request::Tell));
        }
        // Annotating is tried again only while that delays nothing.
        let word = news.or(refresh).filter(|_| self.telling.may_try(now));
        stop.or(word.map(Request::Tell))
    }

    /// Annotates a pod that has to wait or asks for a signal, and keeps any annotations true.
    fn news(&self, pod: &Pod, schedule: &Schedule, now: Timestamp) -> Option<Word> {
        let (soon, is_going) = (now + SECOND, self.going(pod).is_some());
        let (reason, told) = (schedule.reason(pod), self.telling.told());
        let waits_for_last_moment = self.refused && schedule.cutoff.is_some();
        if schedule.origin == Origin::Gang && !waits_for_last_moment {
            // Any other time would look to the controller like a notice of the pod's own.
            let time = pod.gang_order.as_ref()?.deadline.filter(|_| !is_going)?;
            return (told != Some(&(reason.clone(), time))).then_some(Word::Notice(reason, time));
        }
        let time = match (self.stops_at(pod, schedule), told) {
            (None, told) => return told.is_some().then_some(Word::TakeBack),
            (Some(time), None) => {
                let is_news = time > soon || pod.signal.is_some() && !schedule.is_overdue(now);
                (is_news && !is_going).then_some(time)?
            }
            (Some(time), Some((told_reason, told))) => {
                let has_moved = time.as_second() != told.as_second() && time.max(*told) > soon;
                let time = if is_going { time } else { time.max(now) };
                (has_moved || *told_reason != reason).then_some(time)?
            }
        };
        Some(match is_going {
            true => Word::Correction(reason, time),
            false => Word::Notice(reason, time),
        })
    }

    fn stop(&self, pod: &Pod, schedule: &Schedule, now: Timestamp) -> Option<Request> {
        let overdue = |time| schedule.is_overdue(time);
        let pause = if self.refused && !overdue(now) {
            LONG_PAUSE
        } else {
            SECOND / 2
        };
        // Reaching the last moment, or being refused after it, calls for something new at once.
        let is_resting = |time: Timestamp| now < time + pause && overdue(now) == overdue(time);
        if self.failed_at.is_some_and(is_resting) {
            return None;
        }
        if let Some((start, gone_by)) = self.going(pod) {
            let end = schedule.cutoff?.end;
            let grace = end
                .duration_since(start)
                .as_secs()
                .clamp(1, u32::MAX.into()) as u32;
            // The server rounds to seconds, and a pod deleted at the very end has one more.
            return (gone_by > end + SECOND && now + SECOND < end)
                .then_some(Request::Shorten { grace });
        }
        let grace = schedule.grace(now);
        let may_start = match schedule.origin {
            Origin::Node(_) => now >= schedule.opens_at,
            // The controller stops a gang together. This is for when it does not.
            Origin::Gang => self.due_since.is_some_and(|since| now >= since + SECOND),
        };
        if overdue(now) && self.declined {
            Some(Request::Force { grace })
        } else {
            (self.due_since.is_some() && (may_start || overdue(now)))
                .then_some(Request::Evict { grace })
        }
    }

    pub fn sent(&mut self, request: &Request, now: Timestamp) {
        self.in_flight += 1;
        self.last_sent = Some(now);
        self.forcing |= matches!(request, Request::Force { .. });
    }

    pub fn answered(
        &mut self,
        request: &Request,
        result: &Result<(), ClusterError>,
        now: Timestamp,
    ) {
        self.in_flight = self.in_flight.saturating_sub(1);
        self.forcing &= self.in_flight > 0;
        self.unreachable = result.as_ref().is_err_and(|error| error.code().is_none());
        match (request, result) {
            (Request::Tell(word), _) => self.telling.answered(word, result.is_ok(), now),
            (
                &(Request::Evict { grace } | Request::Force { grace } | Request::Shorten { grace }),
                Ok(()),
            ) => {
                // The server never lengthens a grace period, nor starts it again.
                let (start, earlier) = self.granted.unwrap_or((now, grace));
                self.granted = Some((start, grace.min(earlier)));
                self.failed_at = None;
            }
            // 404 and 409 mean that the pod is gone or replaced, as the list will soon show.
            (Request::Evict { .. }, Err(error @ ClusterError::Answer { code, .. }))
                if !matches!(code, 401 | 404 | 409) =>
            {
                self.declined = true;
                self.refused |= error.is_refusal();
                self.failed_at = Some(now);
            }
            (_, Err(_)) => self.failed_at = Some(now),
        }
    }

    pub fn local(&self, pod: &Pod, schedule: &Schedule, now: Timestamp) -> Vec<Local> {
        let mut steps = Vec::new();
        // A gang can be told and stopped so quickly that its order comes with the eviction.
        let gang = pod
            .gang_order
            .as_ref()
            .filter(|_| schedule.origin == Origin::Gang);
        let is_in_time = pod.deleted_by.is_none() || gang.is_some_and(|it| it.deadline.is_some());
        let asks = pod.signal.is_some() && is_in_time && !pod.finishing && !self.is_silent;
        if self.has_returned {
            // Signalled any sooner, it would end, and so would each replacement in turn.
            let last_moment = schedule.cutoff.map(|cutoff| cutoff.force_at);
            let last_moment =
                last_moment.filter(|&time| asks && self.first_seen < time && time <= now);
            return Vec::from_iter(last_moment.map(Local::Warn));
        }
        let is_marked = self.telling.is_complete(now) || self.going(pod).is_some();
        let cannot_wait = |since| {
            self.unreachable
                || now >= since + MARK_WAIT
                || schedule.is_overdue(now)
                || self.telling.has_failed() && self.due_since.is_some()
        };
        if asks
            && self
                .warning_due_since
                .is_some_and(|since| is_marked || cannot_wait(since))
        {
            steps.push(match gang.is_some_and(|it| it.stop) {
                true => Local::WarnOnce(schedule.evict_at),
                false => Local::Warn(schedule.evict_at),
            });
        }
        let (Some(cutoff), Some(known_since)) = (schedule.cutoff, self.overdue_since) else {
            return steps;
        };
        let wait = if self.unreachable {
            SignedDuration::ZERO
        } else {
            ANSWER_WAIT
        };
        let terminate_at = known_since + wait;
        if self.going(pod).is_none()
            && now >= terminate_at.min(cutoff.end.max(known_since + SECOND))
        {
            steps.push(Local::Terminate);
        }
        // Kubelet does not act on a shortened grace, and never hears of a local stop.
        if now >= (cutoff.end + SECOND).max(terminate_at + SECOND) && now < cutoff.deadline {
            steps.push(Local::Kill);
        }
        steps
    }
}
