//! Named checks, and the one verdict that they add up to.

use std::fmt;

use crate::settings::Reason;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Healthy,
    Unhealthy,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Pass,
    /// This machine has no such thing, or does not say.
    Unsupported,
    /// Worth a look, but no reason to keep work away.
    Warn,
    /// The agent could not tell.
    Unknown,
    Fail,
}

/// What a failure calls for, from the mildest to the gravest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Class {
    /// It may pass by itself.
    Transient,
    /// The image or launch template is at fault, so the next node would have it too.
    Image,
    /// It needs a reboot, but running work may finish first.
    Deferred,
    Reboot,
    Replace,
}

/// Why a finding that is no hardware verdict may become one, if it lasts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Suspect {
    /// Other GPUs of this machine do not have it.
    OneOfSeveral,
    /// There is none to compare with, so it counts only if this GPU has worked in this boot.
    LoneGpu,
}

/// The result of one check, on one device if it names one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Check {
    pub name: String,
    pub status: Status,
    pub reason: Reason,
    /// What was seen and what was expected.
    pub message: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub class: Option<Class>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remedy: Option<String>,
    #[serde(skip)]
    pub suspect: Option<Suspect>,
}

impl Check {
    fn new(name: &str, status: Status, reason: Reason, message: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            status,
            reason,
            message: message.into(),
            class: None,
            device: None,
            remedy: None,
            suspect: None,
        }
    }

    pub fn pass(name: &str, message: impl Into<String>) -> Self {
        Self::new(name, Status::Pass, Reason::Passed, message)
    }

    pub fn unsupported(name: &str, message: impl Into<String>) -> Self {
        Self::new(name, Status::Unsupported, Reason::NotSupported, message)
    }

    pub fn warn(name: &str, reason: Reason, message: impl Into<String>) -> Self {
        Self::new(name, Status::Warn, reason, message)
    }

    pub fn unknown(name: &str, reason: Reason, message: impl Into<String>) -> Self {
        Self::new(name, Status::Unknown, reason, message)
    }

    /// A failure with its class's usual remedy.
    pub fn fail(name: &str, class: Class, reason: Reason, message: impl Into<String>) -> Self {
        let remedy = match class {
            Class::Transient => "Wait for it to pass. If it lasts, replace the instance.",
            Class::Image => "Fix the image. Another node from the same one would fail too.",
            Class::Deferred => "Reboot the node or reset the GPU once its work has finished.",
            Class::Reboot => {
                "Drain and reboot the node. If the fault returns, replace the instance."
            }
            Class::Replace => "Drain the node and replace the instance.",
        };
        Self {
            class: Some(class),
            ..Self::new(name, Status::Fail, reason, message)
        }
        .remedy(remedy)
    }

    pub fn remedy(self, remedy: impl Into<String>) -> Self {
        Self {
            remedy: Some(remedy.into()),
            ..self
        }
    }

    pub fn on(self, device: impl Into<String>) -> Self {
        Self {
            device: Some(device.into()),
            ..self
        }
    }

    pub fn suspecting(self, suspect: impl Into<Option<Suspect>>) -> Self {
        Self {
            suspect: suspect.into(),
            ..self
        }
    }

    /// Whether this keeps the verdict from being healthy.
    pub fn is_finding(&self) -> bool {
        matches!(self.status, Status::Fail | Status::Unknown)
    }

    /// Whether this is a hardware fault that running work cannot outlast.
    pub fn is_urgent(&self) -> bool {
        self.status == Status::Fail && self.class >= Some(Class::Reboot)
    }

    pub fn log(&self) {
        tracing::warn!(check = self.name, status = self.status.as_str(), reason = self.reason.to_string(), device = self.device, detail = %self, "a check did not pass: {self}");
    }

    /// Tells one fault from another, while the figures in its message change.
    pub fn key(&self) -> String {
        format!(
            "{} {}",
            self.reason,
            self.device.as_deref().unwrap_or_default()
        )
    }
}

impl fmt::Display for Check {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        if let Some(device) = &self.device {
            write!(out, "{device}: ")?;
        }
        write!(out, "{}.", self.message.trim_end_matches('.'))?;
        self.remedy
            .iter()
            .try_for_each(|remedy| write!(out, " {remedy}"))
    }
}

/// The gravest finding, and of equal ones the first.
pub fn gravest<'a>(checks: impl IntoIterator<Item = &'a Check>) -> Option<&'a Check> {
    checks
        .into_iter()
        .filter(|check| check.is_finding())
        .min_by_key(|check| std::cmp::Reverse(check.class))
}

/// Turns the findings that the settings say to ignore into warnings.
pub fn overrule(checks: &mut [Check], ignored_reasons: &[String]) {
    for check in checks {
        if check.is_finding() && ignored_reasons.contains(&check.reason.to_string()) {
            (check.status, check.class) = (Status::Warn, None);
        }
    }
}

impl Verdict {
    pub fn of(checks: &[Check]) -> Self {
        match gravest(checks).map(|check| check.status) {
            None => Self::Healthy,
            Some(Status::Fail) => Self::Unhealthy,
            Some(_) => Self::Unknown,
        }
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Healthy => "healthy",
            Self::Unhealthy => "unhealthy",
            Self::Unknown => "unknown",
        }
    }
}

impl Status {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Pass => "pass",
            Self::Unsupported => "unsupported",
            Self::Warn => "warn",
            Self::Unknown => "unknown",
            Self::Fail => "fail",
        }
    }
}

/// "1 GPU", "4 GPUs".
pub(super) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
