//! One child process's work, as plain data, and running it under a deadline.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout_at};

use crate::host::Root;
use crate::host::devices::cuda::{self, code};
use crate::host::devices::probe::Probe;

pub const CHILD_COMMAND: &str = "cuda-child";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Test {
    Memory,
    Arithmetic,
    Tensor,
    HostCopy,
    /// By their places among the child's GPUs.
    PeerCopy {
        from: usize,
        to: usize,
    },
}

impl Test {
    /// Those that need no second GPU. Bad memory spoils the others' answers too, so it is named first.
    pub const OF_ONE_GPU: [Self; 4] =
        [Self::Memory, Self::Arithmetic, Self::Tensor, Self::HostCopy];
}

/// How one test came out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Score {
    pub test: Test,
    pub wrong: Option<Wrong>,
    /// The bytes, or the SMs, that it covered.
    pub covered: u64,
    /// How long the longest sum was. A faster GPU is given longer ones.
    pub rounds: u32,
    /// The SMs that it should have covered as well.
    pub missed_sms: u32,
    /// Bytes or floating-point operations a second. Copies with the host have one for each way.
    pub rates: Vec<f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wrong {
    /// Nothing in that launch or copy came out right, which is also how a fault of ours would look.
    pub is_total: bool,
    pub detail: String,
}

/// Why a child did not get to its end.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum Stop {
    #[error(transparent)]
    Cuda(#[from] cuda::Error),
    #[error("{0}")]
    InUse(String),
    #[error("CUDA gave no answer within {0} s")]
    Hung(u64),
    #[error("the test's process ended ({0})")]
    Crashed(String),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    #[default]
    Starting,
    Loading,
    Testing(Test),
}

/// One line from the child to its parent.
#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    /// What it is about to do, so that a hang or a crash can be placed.
    Stage(Stage),
    Score(Score),
    Done(Result<(), Stop>),
}

/// What one child found.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Trial {
    /// The last of each test. A burn-in ends with the round in which an answer is wrong.
    pub scores: Vec<Score>,
    pub stop: Option<Stop>,
    pub stage: Stage,
}

/// What an error of CUDA's says about the node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Meaning {
    Hardware,
    Mismatch,
    NotReady,
    Busy,
    Unclear,
}

impl Stop {
    pub fn meaning(&self) -> Meaning {
        let Self::Cuda(error) = self else {
            return Meaning::Unclear;
        };
        match error.code() {
            Some(code::ECC_UNCORRECTABLE | code::NVLINK_UNCORRECTABLE) => Meaning::Hardware,
            Some(code::SYSTEM_DRIVER_MISMATCH | code::COMPAT_NOT_SUPPORTED_ON_DEVICE) => {
                Meaning::Mismatch
            }
            Some(code::SYSTEM_NOT_READY | code::FABRIC_NOT_READY) => Meaning::NotReady,
            Some(code::DEVICE_UNAVAILABLE | code::OUT_OF_MEMORY) => Meaning::Busy,
            _ => Meaning::Unclear,
        }
    }
}

impl Trial {
    /// With one UUID the child tests that GPU, and with more the copies between them. It is
    /// killed once it has been silent for `time_limit`, or is that much past `seconds`.
    /// Once `is_enough` is set, a burn-in ends with its round.
    pub async fn run(
        root: &Root,
        uuids: &[&str],
        seconds: u64,
        time_limit: Duration,
        is_enough: &AtomicBool,
    ) -> Self {
        let (mut trial, visible) = (Self::default(), uuids.join(","));
        // Without the second, the driver keeps what it compiles in the user's home.
        let variables = [
            ("CUDA_VISIBLE_DEVICES", &*visible),
            ("CUDA_CACHE_DISABLE", "1"),
        ];
        let arguments = [CHILD_COMMAND, &seconds.to_string(), &visible];
        let mut child = match Probe::start(root, &arguments, &variables) {
            Ok(child) => child,
            Err(error) => {
                trial.stop = Some(Stop::Crashed(error.to_string()));
                return trial;
            }
        };
        let end = Instant::now() + Duration::from_secs(seconds) + time_limit;
        let deadline = || end.min(Instant::now() + time_limit);
        let hung = || Stop::Hung(time_limit.as_secs());
        trial.stop = loop {
            match timeout_at(deadline(), child.next()).await {
                Ok(Some(Message::Stage(stage))) => trial.stage = stage,
                Ok(Some(Message::Score(score))) => {
                    let ends_round = Test::OF_ONE_GPU.ends_with(&[score.test]);
                    trial.scores.retain(|old| old.test != score.test);
                    trial.scores.push(score);
                    if seconds > 0 && ends_round && is_enough.load(Ordering::Relaxed) {
                        let _ = timeout_at(deadline(), child.kill()).await;
                        break None;
                    }
                }
                Ok(Some(Message::Done(result))) => {
                    // Whoever comes next needs the GPU to be free, which it is once the process has gone.
                    let _ = timeout_at(deadline(), child.ended()).await;
                    break result.err();
                }
                Ok(None) => {
                    let status = timeout_at(deadline(), child.ended()).await;
                    break Some(status.map_or(hung(), Stop::Crashed));
                }
                Err(_) => break Some(hung()),
            }
        };
        trial
    }

    pub fn score(&self, test: Test) -> Option<&Score> {
        self.scores.iter().find(|score| score.test == test)
    }

    pub fn wrong(&self, test: Test) -> Option<&Wrong> {
        self.score(test)?.wrong.as_ref()
    }

    pub fn has_wrong_answer(&self) -> bool {
        self.scores.iter().any(|score| score.wrong.is_some())
    }

    /// Whether it got as far as a test.
    pub fn is_testing(&self) -> bool {
        matches!(self.stage, Stage::Testing(_))
    }

    pub fn is_clean(&self) -> bool {
        self.stop.is_none() && !self.has_wrong_answer()
    }

    pub fn means(&self, meaning: Meaning) -> bool {
        self.stop
            .as_ref()
            .is_some_and(|stop| stop.meaning() == meaning)
    }

    /// Whether a fresh process could tell more. After a hang it would only double the wait.
    pub fn is_worth_repeating(&self) -> bool {
        match &self.stop {
            Some(stop) if stop.meaning() == Meaning::Hardware => false,
            _ if self.has_wrong_answer() => true,
            None | Some(Stop::Hung(_) | Stop::InUse(_) | Stop::Cuda(cuda::Error::NoLibrary(_))) => {
                false
            }
            Some(stop) => matches!(stop.meaning(), Meaning::Unclear | Meaning::Busy),
        }
    }
}

/// A trial, and its repeat in a fresh process if it called for one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Attempts {
    pub first: Trial,
    pub second: Option<Trial>,
}

impl Attempts {
    /// A wrong answer that only the repeat of an error gave has a repeat of its own.
    pub async fn make<F: Future<Output = Trial>>(mut run: impl FnMut() -> F) -> Self {
        let mut first = run().await;
        let mut second = None;
        if first.is_worth_repeating() {
            let mut next = run().await;
            if next.has_wrong_answer() && !first.has_wrong_answer() && next.is_worth_repeating() {
                first = std::mem::replace(&mut next, run().await);
            }
            second = Some(next);
        }
        Self { first, second }
    }

    pub fn last(&self) -> &Trial {
        self.second.as_ref().unwrap_or(&self.first)
    }

    pub fn any_wrong(&self, test: Test) -> Option<&Wrong> {
        self.first.wrong(test).or(self.last().wrong(test))
    }

    /// It need not be the same test: a marginal GPU is wrong now here and now there.
    pub fn is_wrong_twice(&self) -> bool {
        self.first.has_wrong_answer() && self.second.as_ref().is_some_and(Trial::has_wrong_answer)
    }

    /// One score from each process in which this test went wrong.
    pub fn failures(&self, test: Test) -> impl Iterator<Item = (&Score, &Wrong)> {
        let trials = std::iter::once(&self.first).chain(&self.second);
        trials.filter_map(move |trial| trial.score(test).zip(trial.wrong(test)))
    }

    pub fn is_right(&self, test: Test) -> bool {
        self.any_wrong(test).is_none() && self.last().score(test).is_some()
    }

    pub fn has_passed(&self) -> bool {
        self.last().is_clean() && !self.first.has_wrong_answer()
    }
}
