//! How findings show on the Node.

use super::report::{Check, Class, Status, gravest};
use crate::cluster::{Condition, ConditionStatus};
use crate::settings::health::{ConditionName, Health};

/// The agent's own condition, which shows the gravest of all findings.
pub fn own(findings: &[Check]) -> Condition {
    let name = ConditionName::OWN;
    match gravest(findings) {
        None => passed(name),
        Some(finding) => {
            let status = if finding.status == Status::Fail {
                ConditionStatus::False
            } else {
                ConditionStatus::Unknown
            };
            let mut condition = showing(name, status, finding);
            if findings.len() > 1 {
                condition.message +=
                    &format!(" ({} more in `gpu-node-agent check`)", findings.len() - 1);
            }
            condition
        }
    }
}

/// The condition that node repair acts on. `False` ends the instance ten
/// minutes later, so only a confirmed hardware fault, `condemning`, sets it.
pub fn for_repair(settings: &Health, condemning: Option<&Check>, findings: &[Check]) -> Condition {
    let name = &settings.condition.0;
    let doubt = findings
        .iter()
        .find(|finding| !matches!(finding.class, Some(Class::Transient | Class::Deferred)));
    match (condemning, doubt) {
        (Some(fault), _) => showing(name, ConditionStatus::False, fault),
        (None, Some(finding)) => showing(name, ConditionStatus::Unknown, finding),
        (None, None) => Condition {
            reason: "NoHardwareFault".into(),
            message: "No fault calls for repair.".into(),
            ..passed(name)
        },
    }
}

fn passed(name: &str) -> Condition {
    Condition {
        name: name.into(),
        status: ConditionStatus::True,
        reason: "ChecksPassed".into(),
        message: "The GPU and EFA checks pass.".into(),
    }
}

fn showing(name: &str, status: ConditionStatus, finding: &Check) -> Condition {
    Condition {
        name: name.into(),
        status,
        reason: finding.reason.to_string(),
        message: finding.to_string(),
    }
}
