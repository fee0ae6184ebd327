//! The one policy for trying again: waits that double, with jitter, up to a longest.

use std::fmt::Display;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use tokio::time::{Instant, sleep, sleep_until};

const SHORTEST_WAIT: Duration = Duration::from_millis(200);

/// An error that knows whether another try could succeed.
pub trait Transient: Display {
    fn is_transient(&self) -> bool;
}

/// How far the waits may grow. Jitter stretches each by up to as much again.
#[derive(Clone, Copy)]
pub enum Pace {
    /// Half a second, for what eats into a two-minute notice.
    Urgent,
    /// Four seconds.
    Steady,
    /// Half a minute, for the limits that a whole fleet shares.
    Relaxed,
}

impl Pace {
    pub fn waits(self) -> ExponentialBackoff {
        waits_up_to(Duration::from_millis(match self {
            Self::Urgent => 500,
            Self::Steady => 4_000,
            Self::Relaxed => 30_000,
        }))
    }
}

fn waits_up_to(longest: Duration) -> ExponentialBackoff {
    ExponentialBuilder::new()
        .with_min_delay((longest / 32).max(SHORTEST_WAIT))
        .with_max_delay(longest)
        .without_max_times()
        .with_jitter()
        .with_jitter_seed(fastrand::u64(..))
        .build()
}

/// Repeats `attempt` until it succeeds, fails for good, or `time_limit` runs out,
/// and returns its last result. Each attempt needs a timeout of its own.
pub async fn retry<T, E: Transient, F: Future<Output = Result<T, E>>>(
    time_limit: Duration,
    mut attempt: impl FnMut() -> F,
) -> Result<T, E> {
    let deadline = Instant::now() + time_limit;
    // Scaled, so that a long limit spreads a fleet's calls and a short one still gets several.
    let longest = (time_limit / 10).clamp(SHORTEST_WAIT, Duration::from_secs(15));
    let mut waits = waits_up_to(longest);
    let mut first = true;
    loop {
        match attempt().await {
            Err(error) if error.is_transient() && Instant::now() < deadline => {
                if std::mem::take(&mut first) {
                    tracing::warn!(%error, patience_seconds = time_limit.as_secs(), "a call failed; trying again");
                }
            }
            result => return result,
        }
        sleep_until(deadline.min(Instant::now() + waits.next().unwrap_or(longest))).await;
    }
}

/// For a task that never gives up: the waits between its tries, and the log entries around an outage.
pub struct Retrier {
    outage: Outage,
    pace: Pace,
    waits: ExponentialBackoff,
}

impl Retrier {
    pub fn new(task: &'static str, pace: Pace) -> Self {
        Self {
            outage: Outage::new(task),
            pace,
            waits: pace.waits(),
        }
    }

    /// Notes a failure, and waits until the next try is due.
    pub async fn failed(&mut self, error: impl Display) {
        self.outage.failed(error);
        self.wait().await;
    }

    /// Waits as after a failure, for one that is not worth a log entry.
    pub async fn wait(&mut self) {
        sleep(self.waits.next().unwrap_or(SHORTEST_WAIT)).await;
    }

    pub fn succeeded(&mut self) {
        self.outage.succeeded();
        self.waits = self.pace.waits();
    }
}

/// Logs when something that is tried over and over starts to fail, and when it recovers.
pub struct Outage {
    task: &'static str,
    ongoing: bool,
}

impl Outage {
    pub fn new(task: &'static str) -> Self {
        Self {
            task,
            ongoing: false,
        }
    }

    pub fn failed(&mut self, error: impl Display) {
        if !std::mem::replace(&mut self.ongoing, true) {
            tracing::warn!(
                task = self.task,
                error = format!("{error:#}"),
                "failing; will keep trying"
            );
        }
    }

    pub fn succeeded(&mut self) {
        if std::mem::take(&mut self.ongoing) {
            tracing::info!(task = self.task, "working again");
        }
    }
}

/// A timeout that follows a server's speed: short, so that a dead connection costs little,
/// and longer while answers are slow, so that they still count. Clones share what they learn.
#[derive(Clone)]
pub struct AdaptiveTimeout {
    shortest: Duration,
    longest: Duration,
    current: Arc<Mutex<Duration>>,
}

impl AdaptiveTimeout {
    pub fn new(shortest: Duration, longest: Duration) -> Self {
        Self {
            shortest,
            longest,
            current: Arc::new(Mutex::new(shortest)),
        }
    }

    /// The request's result, or else how long it was waited for.
    pub async fn run<T>(&self, request: impl Future<Output = T>) -> Result<T, Duration> {
        let current = || self.current.lock().unwrap_or_else(PoisonError::into_inner);
        let (limit, start) = (*current(), Instant::now());
        let result = tokio::time::timeout(limit, request).await;
        // One quick answer among slow ones takes back only a little.
        let next = (start.elapsed() * 2).max(*current() * 7 / 8);
        *current() = next.clamp(self.shortest, self.longest);
        result.map_err(|_| limit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, PartialEq, thiserror::Error)]
    #[error("try {0}")]
    struct Failure(u32, bool);

    impl Transient for Failure {
        fn is_transient(&self) -> bool {
            self.1
        }
    }

    async fn fail_for_a_minute(transient: bool) -> (Failure, u32) {
        let mut tries = 0;
        let result: Result<(), _> = retry(Duration::from_secs(60), || {
            tries += 1;
            std::future::ready(Err(Failure(tries, transient)))
        })
        .await;
        (result.unwrap_err(), tries)
    }

    #[tokio::test(start_paused = true)]
    async fn gives_up_at_the_deadline_with_the_last_cause() {
        let start = Instant::now();
        let (error, tries) = fail_for_a_minute(true).await;
        assert_eq!(start.elapsed().as_secs(), 60);
        assert_eq!(error.0, tries);
        assert!((8..=16).contains(&tries), "{tries}");
    }

    #[tokio::test(start_paused = true)]
    async fn a_lasting_failure_is_tried_once() {
        assert_eq!(fail_for_a_minute(false).await.1, 1);
    }

    #[tokio::test(start_paused = true)]
    async fn a_timeout_grows_until_slow_answers_count_and_shrinks_after_them() {
        let timeout = AdaptiveTimeout::new(Duration::from_secs(2), Duration::from_secs(12));
        let ask = async |seconds| {
            let answer = timeout.run(sleep(Duration::from_secs(seconds))).await;
            answer.map_err(|waited| waited.as_secs())
        };
        assert_eq!([ask(5).await, ask(5).await], [Err(2), Err(4)]);
        assert_eq!([ask(5).await, ask(0).await, ask(5).await], [Ok(()); 3]);
        assert_eq!([ask(99).await, ask(99).await], [Err(10), Err(12)]);
        for _ in 0..20 {
            ask(0).await.unwrap();
        }
        assert_eq!(ask(3).await, Err(2));
    }
}
