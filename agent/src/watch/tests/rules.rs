//! The rules that hold whatever comes. They know only what was done to the world, and what the
//! manual says of it.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestCaseResult, TestRunner};

use super::script::{Choices, Moment, Run, SETTLING, Step, choices, steps};
use super::*;
use crate::interruption::lifecycle::Target;
use crate::settings::health::HealthAction;
use crate::settings::interruption::Action;

/// The cordon follows its causes within this many. A check may be a minute away.
const CONVERGING: usize = 90;

impl Run {
    /// The seconds that overlap this time.
    fn during(&self, from: Timestamp, to: Timestamp) -> impl Iterator<Item = &Moment> {
        self.moments
            .iter()
            .filter(move |it| from <= it.time && it.time <= to + seconds(1))
    }

    fn no_pod_outlives_a_deadline_unwarned(&self) -> TestCaseResult {
        let notices = self.endings.iter().filter(|(since, notice)| {
            let drains = |it: &Moment| {
                !it.choices.dry_run
                    && (it.choices.spot == Action::Drain || notice.kind != Kind::SpotInterruption)
            };
            self.during(*since, notice.deadline.unwrap()).all(drains)
        });
        let notices = notices.map(|(since, notice)| (*since, notice.deadline.unwrap()));
        let released = self.node.times_of(&Act::Complete("leave CONTINUE".into()));
        for (since, end) in notices.chain(released.into_iter().map(|time| (Timestamp::MIN, time))) {
            for (pod, &came) in self
                .arrivals
                .iter()
                .filter(|(_, came)| **came + seconds(15) < end)
            {
                // A pod that was there for all of a notice has time to save its work.
                let latest = if came <= since {
                    end - seconds(20)
                } else {
                    end
                };
                let stopped = self.node.stopped(pod);
                prop_assert!(
                    stopped.is_some_and(|at| at <= latest),
                    "{pod} was stopped at {stopped:?}, and the instance went at {end}"
                );
            }
        }
        Ok(())
    }

    fn a_dry_run_acts_on_nothing(&self) -> TestCaseResult {
        for (time, act) in self.node.acts.borrow().iter() {
            // An Event may have waited for the API server since before the dry run.
            let since = match act {
                Act::Raise(_) => *self.starts.iter().rfind(|start| *start <= time).unwrap(),
                _ => *time - seconds(SETTLING),
            };
            prop_assert!(
                self.during(since, *time).any(|it| !it.choices.dry_run),
                "{act:?} at {time} in a dry run"
            );
        }
        Ok(())
    }

    fn the_cordon_follows_its_causes(&self) -> TestCaseResult {
        for span in self
            .moments
            .windows(CONVERGING)
            .filter(|span| span.iter().all(|it| !it.is_hindered))
        {
            let Moment {
                time,
                is_cordoned,
                has_traces,
                ..
            } = span[CONVERGING - 1];
            let allowed = span.iter().map(|it| it.allowed).max().unwrap();
            prop_assert!(
                !is_cordoned || allowed >= Action::Cordon,
                "a cordon outlives its causes at {time}"
            );
            prop_assert!(
                !has_traces || allowed == Action::Drain,
                "a drain's traces outlive its causes at {time}"
            );
            prop_assert!(
                is_cordoned || span.iter().any(|it| it.demanded < Action::Cordon),
                "no cordon at {time}"
            );
        }
        Ok(())
    }

    fn nothing_is_harmed_without_a_cause(&self) -> TestCaseResult {
        for (time, act) in self.node.acts.borrow().iter() {
            let mut lately = self.during(*time - seconds(SETTLING), *time);
            let is_allowed = match act {
                // A daemon that is cut off cannot know that a cause has ended.
                Act::Stop(_) | Act::Signal(..) => {
                    let mut earlier = self
                        .moments
                        .iter()
                        .rev()
                        .skip_while(|it| it.time > *time + seconds(1));
                    let mut free = 0;
                    earlier
                        .find(|it| {
                            free = if it.is_hindered { 0 } else { free + 1 };
                            it.allowed == Action::Drain || free > 20
                        })
                        .is_some_and(|it| it.allowed == Action::Drain)
                }
                Act::Reboot | Act::Replace => {
                    lately.any(|it| it.choices.repair && it.choices.health == HealthAction::Drain)
                }
                Act::Complete(how) if how.ends_with("ABANDON") => {
                    lately.any(|it| it.choices.health == HealthAction::Drain)
                }
                _ => true,
            };
            prop_assert!(is_allowed, "{act:?} at {time} has no cause");
        }
        Ok(())
    }
}

async fn play(first: Choices, script: Vec<(Step, u64)>) -> TestCaseResult {
    let mut run = Run::new(first).await;
    for (step, pause) in script {
        run.take(step).await;
        run.pass(pause).await;
    }
    // Every run ends with its causes gone, once the last notice has run out.
    run.pass(125).await;
    run.node.target.set(Target::InService);
    let last = Choices {
        dry_run: false,
        ..run.file
    };
    for step in [
        Step::Rebalance(false),
        Step::Maintenance(None),
        Step::Finding(None),
        Step::Clear,
        Step::Configure(last),
    ] {
        run.take(step).await;
    }
    run.pass(CONVERGING as u64 + 60).await;

    run.no_pod_outlives_a_deadline_unwarned()?;
    run.a_dry_run_acts_on_nothing()?;
    run.the_cordon_follows_its_causes()?;
    run.nothing_is_harmed_without_a_cause()
}

/// `DAEMON_SEED` and `DAEMON_CASES` choose other runs.
#[test]
fn the_rules_hold_whatever_comes() {
    let number =
        |name, default| std::env::var(name).map_or(default, |text| text.parse().expect(name));
    let (seed, cases) = (number("DAEMON_SEED", 1u64), number("DAEMON_CASES", 48));
    println!("DAEMON_SEED={seed}");
    let config = Config {
        rng_seed: RngSeed::Fixed(seed),
        max_shrink_iters: 150,
        ..crate::seeded(cases as u32)
    };
    let pauses = prop_oneof![3 => 1..4u64, 2 => 4..40u64, 1 => 40..130u64];
    let scripts = (choices(), prop::collection::vec((steps(), pauses), 1..16));
    let result = TestRunner::new(config).run(&scripts, |(first, script)| {
        fastrand::seed(seed);
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build();
        runtime.unwrap().block_on(play(first, script))
    });
    result.unwrap_or_else(|failure| panic!("with DAEMON_SEED={seed}: {failure}"));
}
