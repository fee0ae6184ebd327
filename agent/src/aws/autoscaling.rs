//! The instance's Auto Scaling group.

use std::time::Duration;

use aws_sdk_autoscaling::Client;

use super::{ApiError, Aws};

/// An instance's place in its group.
pub struct Membership {
    pub instance_id: String,
    pub group: String,
    /// Such as `Pending:Wait` or `InService`.
    pub state: String,
}

/// A hook that holds instances on their way out, and for how long it can.
#[derive(Clone, Debug)]
pub struct TerminationHook {
    pub name: String,
    /// Since the last heartbeat.
    pub heartbeat: Duration,
    /// In all.
    pub total: Duration,
}

/// Whether a lifecycle call failed only because that hook is not holding the instance.
pub fn is_not_waiting(error: &ApiError) -> bool {
    error.code.as_deref() == Some("ValidationError")
        && error
            .detail
            .to_lowercase()
            .contains("no active lifecycle action")
}

impl Aws {
    /// `None` for an instance that is in no group.
    pub async fn membership(&self, instance_id: &str) -> Result<Option<Membership>, ApiError> {
        let answer = Client::new(&self.config)
            .describe_auto_scaling_instances()
            .instance_ids(instance_id)
            .send()
            .await
            .map_err(|error| {
                ApiError::from_sdk("autoscaling:DescribeAutoScalingInstances", error)
            })?;
        Ok(answer
            .auto_scaling_instances()
            .first()
            .and_then(|instance| {
                Some(Membership {
                    instance_id: instance_id.into(),
                    group: instance.auto_scaling_group_name()?.into(),
                    state: instance.lifecycle_state().unwrap_or_default().into(),
                })
            }))
    }

    pub async fn termination_hooks(&self, group: &str) -> Result<Vec<TerminationHook>, ApiError> {
        let answer = Client::new(&self.config)
            .describe_lifecycle_hooks()
            .auto_scaling_group_name(group)
            .send()
            .await
            .map_err(|error| ApiError::from_sdk("autoscaling:DescribeLifecycleHooks", error))?;
        let seconds = |seconds: i32| Duration::from_secs(seconds.unsigned_abs().into());
        let hooks = answer.lifecycle_hooks().iter().filter_map(|hook| {
            let transition = hook.lifecycle_transition().unwrap_or_default();
            let heartbeat = seconds(hook.heartbeat_timeout()?);
            let name = hook.lifecycle_hook_name()?.into();
            (!transition.ends_with("_LAUNCHING")).then(|| TerminationHook {
                name,
                heartbeat,
                total: hook.global_timeout().map_or(heartbeat * 100, seconds),
            })
        });
        Ok(hooks.collect())
    }

    pub async fn heartbeat(&self, member: &Membership, hook: &str) -> Result<(), ApiError> {
        Client::new(&self.config)
            .record_lifecycle_action_heartbeat()
            .auto_scaling_group_name(&member.group)
            .instance_id(&member.instance_id)
            .lifecycle_hook_name(hook)
            .send()
            .await
            .map(drop)
            .map_err(|error| {
                ApiError::from_sdk("autoscaling:RecordLifecycleActionHeartbeat", error)
            })
    }

    /// `result` is `CONTINUE` or `ABANDON`.
    pub async fn complete_hook(
        &self,
        member: &Membership,
        hook: &str,
        result: &str,
    ) -> Result<(), ApiError> {
        Client::new(&self.config)
            .complete_lifecycle_action()
            .auto_scaling_group_name(&member.group)
            .instance_id(&member.instance_id)
            .lifecycle_hook_name(hook)
            .lifecycle_action_result(result)
            .send()
            .await
            .map(drop)
            .map_err(|error| ApiError::from_sdk("autoscaling:CompleteLifecycleAction", error))
    }

    /// Asks the group to replace the instance, even within its grace period.
    pub async fn mark_unhealthy(&self, instance_id: &str) -> Result<(), ApiError> {
        Client::new(&self.config)
            .set_instance_health()
            .instance_id(instance_id)
            .health_status("Unhealthy")
            .should_respect_grace_period(false)
            .send()
            .await
            .map(drop)
            .map_err(|error| ApiError::from_sdk("autoscaling:SetInstanceHealth", error))
    }
}
