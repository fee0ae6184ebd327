//! Auto Scaling lifecycle hooks. Only those that the settings name are touched.

use std::time::Duration;

use anyhow::{Error, Result};
use futures::future::join_all;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use crate::aws::ApiError;
use crate::aws::autoscaling::{Membership, TerminationHook, is_not_waiting};
use crate::cluster::events::EventQueue;
use crate::retry::{Pace, Retrier, Transient};
use crate::watch::decide::{
    Completion, Event, GroupHooks, HookAnswer, HookLimits, HookTask, Intent,
};
use crate::watch::sources::Inbox;
use crate::watch::world::Cloud;

/// Deregistering from a load balancer can keep an instance from its hook for minutes.
const COMPLETION_TIME_LIMIT: Duration = Duration::from_secs(3600);
/// For this long a completion is tried at a steady pace, and then at a relaxed one.
const EAGER_TIME: Duration = Duration::from_secs(120);
/// How long the drain's last Events may keep the instance from going.
const LAST_EVENTS: Duration = Duration::from_secs(2);
const LONGEST_HEARTBEAT_INTERVAL: Duration = Duration::from_secs(60);
const SHORTEST_HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);
/// The shortest timeout that a hook can have.
const SHORTEST_TIMEOUT: Duration = Duration::from_secs(30);

pub async fn serve(
    cloud: &impl Cloud,
    events: &EventQueue,
    intent: &watch::Sender<Intent>,
    inbox: &Inbox,
) {
    // A node whose Ready comes and goes would otherwise call AWS each time.
    let mut done = None;
    let part = |intent: &Intent| (intent.hooks, intent.hook_names.clone());
    super::follow(intent, part, async |wanted| match wanted {
        (Some(HookTask::Complete(completion, _)), names) if done.as_ref() != Some(wanted) => {
            let names = match completion {
                Completion::Drained => {
                    let _ = timeout(LAST_EVENTS, events.flushed()).await;
                    &names.termination_hooks
                }
                Completion::Launched | Completion::LaunchFailed => &names.launch_hooks,
            };
            join_all(names.iter().map(|hook| complete(cloud, hook, *completion))).await;
            done = Some(wanted.clone());
        }
        (Some(HookTask::KeepAlive { .. }), names) => {
            done = None;
            keep_alive(cloud, &names.termination_hooks, inbox).await;
        }
        _ => {}
    })
    .await
}

fn api_error(error: &Error) -> Option<&ApiError> {
    error.downcast_ref()
}

fn is_lasting(error: &Error) -> bool {
    api_error(error).is_some_and(|error| !error.is_transient())
}

/// Lets the group go on. A hook that is not holding the instance is passed over.
async fn complete(cloud: &impl Cloud, hook: &str, completion: Completion) {
    let start = Instant::now();
    for (pace, until) in [
        (Pace::Steady, EAGER_TIME),
        (Pace::Relaxed, COMPLETION_TIME_LIMIT),
    ] {
        let mut retrier = Retrier::new("complete a lifecycle hook", pace);
        while start.elapsed() < until {
            match try_to_complete(cloud, hook, completion).await {
                Ok(true) => return,
                Ok(false) => retrier.wait().await,
                Err(error) if is_lasting(&error) => {
                    return tracing::error!(
                        hook,
                        error = format!("{error:#}"),
                        "cannot complete a lifecycle hook"
                    );
                }
                Err(error) => retrier.failed(error).await,
            }
        }
    }
    tracing::error!(hook, "gave up completing a lifecycle hook");
}

/// Says whether there is nothing more to do.
async fn try_to_complete(cloud: &impl Cloud, hook: &str, completion: Completion) -> Result<bool> {
    let Some(member) = cloud.membership().await? else {
        return Ok(true);
    };
    // The metadata service names the destination before the group starts to wait.
    let (result, earlier_states): (_, &[_]) = match completion {
        Completion::Launched => ("CONTINUE", &["Pending", "Warmed:Pending"]),
        Completion::LaunchFailed => ("ABANDON", &["Pending", "Warmed:Pending"]),
        Completion::Drained => (
            "CONTINUE",
            &[
                "InService",
                "Terminating",
                "Warmed:Pending",
                "Warmed:Terminating",
            ],
        ),
    };
    match cloud.complete_hook(&member, hook, result).await {
        Ok(()) => tracing::info!(step = "hook", hook, result, "completed a lifecycle hook"),
        Err(error) if api_error(&error).is_some_and(is_not_waiting) => {
            return Ok(!earlier_states.contains(&member.state.as_str()));
        }
        Err(error) => return Err(error),
    }
    Ok(true)
}

/// Tells the machine what holds the instance, and keeps our hooks from expiring.
async fn keep_alive(cloud: &impl Cloud, names: &[String], inbox: &Inbox) {
    let answer = async |answer| inbox.send(Event::Hook(answer)).await;
    // Without the group's name there can be no heartbeat either.
    let out_of_reach = async || {
        answer(HookAnswer::LookupDenied).await;
        answer(HookAnswer::Refused).await;
    };
    let mut retrier = Retrier::new("look up the lifecycle hooks", Pace::Steady);
    let (member, hooks) = loop {
        match look_up(cloud).await {
            Ok(Some(found)) => break found,
            Ok(None) => return out_of_reach().await,
            Err(error) => {
                if is_lasting(&error) {
                    out_of_reach().await;
                }
                if is_lasting(&error) && names.is_empty() {
                    return tracing::warn!(
                        error = format!("{error:#}"),
                        "cannot learn whether a lifecycle hook holds the instance"
                    );
                }
                retrier.failed(error).await;
            }
        }
    };
    let found = hooks.as_deref().map(|hooks| sort(hooks, names));
    answer(found.map_or(HookAnswer::LookupDenied, HookAnswer::Found)).await;
    let exists = |name: &&String| {
        hooks
            .as_ref()
            .is_none_or(|hooks| hooks.iter().any(|hook| hook.name == **name))
    };
    let (names, missing): (Vec<_>, Vec<_>) = names.iter().partition(exists);
    for hook in missing {
        tracing::warn!(
            hook,
            "the instance's group has no such hook; check lifecycle.termination_hooks"
        );
    }

    let timeout = found
        .and_then(|it| it.ours)
        .map_or(SHORTEST_TIMEOUT, |limits| limits.heartbeat);
    let interval = (timeout / 4).clamp(SHORTEST_HEARTBEAT_INTERVAL, LONGEST_HEARTBEAT_INTERVAL);
    let mut retrier = Retrier::new("keep a lifecycle hook alive", Pace::Steady);
    while !names.is_empty() {
        match heartbeat(cloud, &member, &names, found.is_some()).await {
            Ok(outcome) => {
                retrier.succeeded();
                answer(outcome).await;
                sleep(interval).await;
            }
            Err(error) => {
                if api_error(&error).is_some_and(ApiError::is_definite) {
                    answer(HookAnswer::Refused).await;
                }
                retrier.failed(error).await;
            }
        }
    }
}

async fn heartbeat(
    cloud: &impl Cloud,
    member: &Membership,
    names: &[&String],
    are_known: bool,
) -> Result<HookAnswer> {
    // An instance that waits, but not for a hook of this name, shows that there is no such hook.
    let is_waiting = |member: Membership| member.state.ends_with("Terminating:Wait");
    let should_wait = !are_known
        && cloud
            .membership()
            .await
            .ok()
            .flatten()
            .is_some_and(is_waiting);
    let mut outcome = if should_wait {
        HookAnswer::Refused
    } else {
        HookAnswer::NotWaiting
    };
    for result in join_all(names.iter().map(|hook| cloud.heartbeat(member, hook))).await {
        match result {
            Ok(()) => outcome = HookAnswer::Renewed,
            Err(error) if api_error(&error).is_some_and(is_not_waiting) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(outcome)
}

/// The hooks are `None` if the role may not read them, which need not stop the heartbeats.
async fn look_up(cloud: &impl Cloud) -> Result<Option<(Membership, Option<Vec<TerminationHook>>)>> {
    let Some(member) = cloud.membership().await? else {
        return Ok(None);
    };
    match cloud.termination_hooks(&member).await {
        Ok(hooks) => Ok(Some((member, Some(hooks)))),
        Err(error) if is_lasting(&error) => {
            tracing::warn!(
                error = format!("{error:#}"),
                "cannot learn when a lifecycle hook expires"
            );
            Ok(Some((member, None)))
        }
        Err(error) => Err(error),
    }
}

fn sort(hooks: &[TerminationHook], names: &[String]) -> GroupHooks {
    let (ours, others): (Vec<_>, Vec<_>) =
        hooks.iter().partition(|hook| names.contains(&hook.name));
    let shortest = |hooks: &[&TerminationHook]| hooks.iter().map(|hook| hook.heartbeat).min();
    let total = ours.iter().map(|hook| hook.total).min();
    GroupHooks {
        ours: shortest(&ours)
            .zip(total)
            .map(|(heartbeat, total)| HookLimits { heartbeat, total }),
        others: shortest(&others),
    }
}
