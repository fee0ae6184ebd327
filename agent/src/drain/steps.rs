//! What to do about one pod now, given what has been done. Requests to the API server
//! and local signals are decided apart, so that neither waits for the other. Pure.

use jiff::{SignedDuration, Timestamp};

use super::schedule::Schedule;
use super::{DrainReason, Order};
use crate::cluster::{ClusterError, Pod};

const SECOND: SignedDuration = SignedDuration::from_secs(1);
/// How long evictions wait for the cordon, without which the pods would come back.
const CORDON_WAIT: SignedDuration = SignedDuration::from_secs(3);
/// How long a slow API server is given before a pod is stopped without it.
const ANSWER_WAIT: SignedDuration = SignedDuration::from_secs(2);
/// The pause after a refusal.
const LONG_PAUSE: SignedDuration = SignedDuration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    /// Annotate the pod with why and when it will be stopped, or take that back.
    Tell(Option<(DrainReason, Timestamp)>),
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
    in_flight: u8,
    forcing: bool,
    /// What its annotations say.
    told: Option<(String, Timestamp)>,
    tell_failed_at: Option<Timestamp>,
    /// When our deletion was accepted, and the grace that it gave.
    granted: Option<(Timestamp, u32)>,
    /// Whether an eviction has been answered with an error, and whether that was a rule's doing.
    declined: bool,
    refused: bool,
    unreachable: bool,
    failed_at: Option<Timestamp>,
}

/// Whether evictions may start.
pub fn is_open(order: &Order, now: Timestamp) -> bool {
    order.cordoned || now >= order.started + CORDON_WAIT
}

/// Whether a budget or a policy stands behind an error, and not only a busy server.
/// A 429 or a 500 can be either.
fn is_refusal(code: u16, message: &str) -> bool {
    let message = message.to_lowercase().replace(' ', "");
    let names_a_rule = message.contains("disruptionbudget") || message.contains("deniedtherequest");
    names_a_rule || code < 500 && !matches!(code, 408 | 429)
}

impl Progress {
    pub fn new(pod: &Pod, now: Timestamp) -> Self {
        Self {
            first_seen: now,
            told: pod.told_of.clone(),
            ..Self::default()
        }
    }

    pub fn observe(&mut self, schedule: &Schedule, now: Timestamp) {
        self.overdue_since = schedule
            .is_overdue(now)
            .then(|| self.overdue_since.unwrap_or(now));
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

    /// A pod that has ended is asked to go like any other, but is not worth insisting on.
    pub fn is_done_with(&self, pod: &Pod) -> bool {
        pod.finished && self.declined && self.going(pod).is_none()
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

    pub fn request(
        &self,
        pod: &Pod,
        order: &Order,
        schedule: &Schedule,
        now: Timestamp,
    ) -> Option<Request> {
        let overdue = schedule.is_overdue(now) && !self.has_returned;
        if self.is_in_flight() {
            // A request that hangs, as on a dead webhook, must not outlast the last moment.
            let hangs = self.last_sent.is_some_and(|sent| now >= sent + SECOND);
            let force = overdue && hangs && !self.forcing && self.going(pod).is_none();
            return force.then(|| Request::Force {
                grace: schedule.grace(now),
            });
        }
        let news = self
            .news(pod, order, schedule, now)
            .filter(|_| !self.is_silent);
        let stop = self
            .stop(pod, order, schedule, now)
            .filter(|_| !self.has_returned);
        match self.tell_failed_at {
            None if !overdue => news.or(stop),
            // Annotating is tried again only while that delays nothing.
            failed => stop.or(news.filter(|_| failed.is_none_or(|time| now >= time + LONG_PAUSE))),
        }
    }

    /// Annotates a pod that has to wait or asks for a signal, and keeps any annotations true.
    fn news(
        &self,
        pod: &Pod,
        order: &Order,
        schedule: &Schedule,
        now: Timestamp,
    ) -> Option<Request> {
        let (soon, is_going) = (now + SECOND, self.going(pod).is_some());
        let time = match (self.stops_at(pod, schedule), &self.told) {
            (None, told) => return told.is_some().then_some(Request::Tell(None)),
            (Some(time), None) => {
                let is_news = time > soon || pod.signal.is_some() && !schedule.is_overdue(now);
                (is_news && !is_going).then_some(time)?
            }
            (Some(time), Some((reason, told))) => {
                let has_moved = time.as_second() != told.as_second() && time.max(*told) > soon;
                let time = if is_going { time } else { time.max(now) };
                (has_moved || *reason != order.reason.to_string()).then_some(time)?
            }
        };
        Some(Request::Tell(Some((order.reason, time))))
    }

    fn stop(
        &self,
        pod: &Pod,
        order: &Order,
        schedule: &Schedule,
        now: Timestamp,
    ) -> Option<Request> {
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
        let due = now >= schedule.evict_at && !schedule.waits_without_end;
        if overdue(now) && self.declined {
            Some(Request::Force { grace })
        } else {
            (due && (is_open(order, now) || overdue(now))).then_some(Request::Evict { grace })
        }
    }

    pub fn sent(&mut self, request: Request, now: Timestamp) {
        self.in_flight += 1;
        self.last_sent = Some(now);
        self.forcing |= matches!(request, Request::Force { .. });
    }

    pub fn answered(
        &mut self,
        request: Request,
        result: &Result<(), ClusterError>,
        now: Timestamp,
    ) {
        self.in_flight = self.in_flight.saturating_sub(1);
        self.forcing &= self.in_flight > 0;
        self.unreachable = result.as_ref().is_err_and(|error| error.code().is_none());
        match (request, result) {
            (Request::Tell(news), Ok(())) => {
                self.told = news.map(|(reason, time)| (reason.to_string(), time));
                self.tell_failed_at = None;
            }
            (Request::Tell(_), Err(_)) => self.tell_failed_at = Some(now),
            (
                Request::Evict { grace } | Request::Force { grace } | Request::Shorten { grace },
                Ok(()),
            ) => {
                // The server never lengthens a grace period, nor starts it again.
                let (start, earlier) = self.granted.unwrap_or((now, grace));
                self.granted = Some((start, grace.min(earlier)));
                self.failed_at = None;
            }
            // 404 and 409 mean that the pod is gone or replaced, as the list will soon show.
            (Request::Evict { .. }, Err(ClusterError::Answer { code, message }))
                if !matches!(code, 401 | 404 | 409) =>
            {
                self.declined = true;
                self.refused |= is_refusal(*code, message);
                self.failed_at = Some(now);
            }
            (_, Err(_)) => self.failed_at = Some(now),
        }
    }

    pub fn local(
        &self,
        pod: &Pod,
        order: &Order,
        schedule: &Schedule,
        now: Timestamp,
    ) -> Vec<Local> {
        let mut steps = Vec::new();
        let asks = pod.signal.is_some() && pod.deleted_by.is_none() && !self.is_silent;
        if self.has_returned {
            // Signalled any sooner, it would end, and so would each replacement in turn.
            let last_moment = schedule.cutoff.map(|cutoff| cutoff.force_at);
            let last_moment =
                last_moment.filter(|&time| asks && self.first_seen < time && time <= now);
            return Vec::from_iter(last_moment.map(Local::Warn));
        }
        // The annotations go first, so that a handler can read them, but are not waited for.
        let told = self.told.is_some()
            || self.tell_failed_at.is_some()
            || now >= order.started + SECOND
            || schedule.is_overdue(now);
        if asks && told && now >= schedule.warn_at {
            steps.push(Local::Warn(schedule.evict_at));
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

#[cfg(test)]
mod tests {
    use super::is_refusal;

    #[test]
    fn a_busy_server_is_no_budget() {
        for (code, message, refusal) in [
            (
                429,
                "Cannot evict pod as it would violate the pod's disruption budget.",
                true,
            ),
            (
                500,
                "This pod has more than one PodDisruptionBudget, which the eviction subresource does not support.",
                true,
            ),
            (
                429,
                "admission webhook \"migrate.example\" denied the request: moving it",
                true,
            ),
            (403, "namespace a is being terminated", true),
            (429, "Too many requests, please try again later.", false),
            (500, "etcdserver: leader changed", false),
            (503, "", false),
        ] {
            assert_eq!(is_refusal(code, message), refusal, "{code} {message}");
        }
    }
}
