//! What is wrong with an input, and where.

use std::fmt;
use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::error::invalid;

/// How many errors one message lists.
const ERRORS_SHOWN: usize = 10;

/// A piece of input that knows where it came from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Text {
    /// Such as `user data, part 2`.
    pub origin: String,
    /// The number of the body's first line in its origin.
    pub first_line: usize,
    pub body: String,
}

impl Text {
    pub fn new(origin: impl Into<String>, body: impl Into<String>) -> Self {
        Self {
            origin: origin.into(),
            first_line: 1,
            body: body.into(),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Place {
    text: Arc<Text>,
    /// Counted from zero within the text's body.
    index: Option<usize>,
}

impl Place {
    /// A place without lines, such as a flag.
    pub fn named(origin: impl Into<String>) -> Self {
        Self::within(Text::new(origin, ""))
    }

    pub fn within(text: Text) -> Self {
        Self {
            text: Arc::new(text),
            index: None,
        }
    }

    /// The place so many lines further down.
    pub fn down(&self, lines: usize) -> Self {
        Self {
            text: self.text.clone(),
            index: Some(self.index.unwrap_or(0) + lines),
        }
    }

    pub fn origin(&self) -> &str {
        &self.text.origin
    }

    pub fn line(&self) -> Option<usize> {
        self.index.map(|index| self.text.first_line + index)
    }

    /// The line itself. It may hold a secret, so it is never logged.
    pub fn excerpt(&self) -> Option<&str> {
        self.text.body.lines().nth(self.index?)
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line() {
            Some(line) => write!(f, "{}, line {line}", self.origin()),
            None => f.write_str(self.origin()),
        }
    }
}

/// A value and the place where the user gave it.
#[derive(Clone, Debug, Default)]
pub struct At<T> {
    pub value: T,
    pub place: Place,
}

impl<T> At<T> {
    pub fn new(value: T, place: &Place) -> Self {
        Self {
            value,
            place: place.clone(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    /// Worth knowing, and harmless.
    Warning,
    /// Probably a mistake. It fails `validate`, but is not worth an instance at boot.
    Suspect,
    Error,
}

#[derive(Clone, Debug)]
pub struct Problem {
    pub severity: Severity,
    pub place: Place,
    pub message: String,
}

#[derive(Debug, Default)]
pub struct Problems(pub Vec<Problem>);

impl Problems {
    pub fn add(&mut self, severity: Severity, place: &Place, message: impl Into<String>) {
        self.0.push(Problem {
            severity,
            place: place.clone(),
            message: message.into(),
        });
    }

    pub fn warning(&mut self, place: &Place, message: impl Into<String>) {
        self.add(Severity::Warning, place, message);
    }

    pub fn suspect(&mut self, place: &Place, message: impl Into<String>) {
        self.add(Severity::Suspect, place, message);
    }

    pub fn error(&mut self, place: &Place, message: impl Into<String>) {
        self.add(Severity::Error, place, message);
    }

    /// The value, or `None` once its error is recorded.
    pub fn accept<T>(&mut self, place: &Place, result: Result<T, String>) -> Option<T> {
        result.map_err(|message| self.error(place, message)).ok()
    }

    pub fn has_errors(&self) -> bool {
        let mut severities = self.0.iter().map(|problem| problem.severity);
        severities.any(|severity| severity == Severity::Error)
    }

    /// Logs the warnings and fails on the errors, as a boot does.
    pub fn settle(&mut self) -> Result<()> {
        let mut errors = Vec::new();
        for problem in self.0.drain(..) {
            let Problem { place, message, .. } = &problem;
            if problem.severity == Severity::Error {
                errors.push(format!("{place}: {message}"));
            } else {
                tracing::warn!(%place, problem = %message, "carrying on despite a problem");
            }
        }
        if errors.is_empty() {
            return Ok(());
        }
        errors.truncate(ERRORS_SHOWN);
        Err(invalid!("{}", errors.join("\n")))
    }
}

/// For a character that only looks like a space, which `reader` does not take for one.
pub fn odd_space(c: char, reader: &str) -> String {
    let code = u32::from(c);
    format!(
        "this line has a no-break space or its like (U+{code:04X}), which {reader} does not read as a space; replace every one with a plain space"
    )
}
