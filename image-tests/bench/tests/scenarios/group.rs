//! A stand-in for the instance's Auto Scaling group.

use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use bench::wait_for;
use stand_ins::{Aws, Call, Reply};

pub const TARGET: &str = "meta-data/autoscaling/target-lifecycle-state";
pub const HEARTBEAT: &str = "RecordLifecycleActionHeartbeat";
pub const COMPLETE: &str = "CompleteLifecycleAction";

/// One instance in a group whose hooks hold it while its state ends in `:Wait`.
#[derive(Clone, Default)]
pub struct Group {
    state: Arc<Mutex<String>>,
    /// `HOOK RESULT STATE` for each hook that was completed.
    completed: Arc<Mutex<Vec<String>>>,
}

impl Group {
    /// A group with the termination hooks `theirs` and `leave`.
    pub fn new(aws: &Aws, state: &str, heartbeat_seconds: u32) -> Self {
        Self::with_hooks(aws, state, &["theirs", "leave"], heartbeat_seconds)
    }

    /// A group with these termination hooks, and a launch hook that is slower than any of them.
    pub fn with_hooks(aws: &Aws, state: &str, hooks: &[&str], heartbeat_seconds: u32) -> Self {
        let group = Self::default();
        group.set(state);
        let it = group.clone();
        aws.on("DescribeAutoScalingInstances", move |call| {
            let member = format!("<AutoScalingGroupName>gpus</AutoScalingGroupName><LifecycleState>{}</LifecycleState>", it.state.lock().unwrap());
            Reply::xml(call, &format!("<AutoScalingInstances><member>{member}</member></AutoScalingInstances>"))
        });
        let leaving = hooks
            .iter()
            .map(|name| hook(name, "TERMINATING", heartbeat_seconds));
        let members: String = leaving.chain([hook("launch", "LAUNCHING", 7200)]).collect();
        aws.on("DescribeLifecycleHooks", move |call| {
            Reply::xml(call, &format!("<LifecycleHooks>{members}</LifecycleHooks>"))
        });
        let it = group.clone();
        aws.on(HEARTBEAT, move |call| it.while_waiting(call, |_| ()));
        let it = group.clone();
        aws.on(COMPLETE, move |call| {
            it.while_waiting(call, |state| {
                let (hook, result) = (
                    call.param("LifecycleHookName"),
                    call.param("LifecycleActionResult"),
                );
                it.completed
                    .lock()
                    .unwrap()
                    .push(format!("{hook} {result} {state}"));
                *state = state.replace(":Wait", ":Proceed");
            })
        });
        group
    }

    fn while_waiting(&self, call: &Call, act: impl FnOnce(&mut String)) -> Reply {
        let mut state = self.state.lock().unwrap();
        if !state.ends_with(":Wait")
            || call.param("AutoScalingGroupName") != "gpus"
            || call.param("InstanceId").is_empty()
        {
            return Reply::error(
                call,
                400,
                "ValidationError",
                "No active Lifecycle Action found with instance ID",
            );
        }
        act(&mut state);
        Reply::xml(call, "")
    }

    pub fn set(&self, state: &str) {
        *self.state.lock().unwrap() = state.into();
    }

    pub async fn wait_completed(&self, expected: &[&str]) -> Result<()> {
        wait_for("the hooks", async || {
            let completed = self.completed.lock().unwrap();
            ensure!(*completed == expected, "{completed:?}");
            Ok(())
        })
        .await
    }
}

fn hook(name: &str, transition: &str, heartbeat_seconds: u32) -> String {
    let longest = (100 * heartbeat_seconds).min(48 * 3600);
    format!(
        "<member><LifecycleHookName>{name}</LifecycleHookName>\
         <LifecycleTransition>autoscaling:EC2_INSTANCE_{transition}</LifecycleTransition>\
         <HeartbeatTimeout>{heartbeat_seconds}</HeartbeatTimeout>\
         <GlobalTimeout>{longest}</GlobalTimeout></member>"
    )
}

pub fn calls(aws: &Aws, action: &str) -> usize {
    aws.actions()
        .iter()
        .filter(|called| *called == action)
        .count()
}

pub async fn wait_calls(aws: &Aws, action: &str, count: usize) -> Result<()> {
    wait_for(action, async || {
        ensure!(calls(aws, action) >= count, "{:?}", aws.actions());
        Ok(())
    })
    .await
}
