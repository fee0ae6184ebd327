//! Commands that end a line too early.

use super::rehearsal::Join;
use crate::bootstrap::input::call::{CLUSTER_NAME, Call};
use crate::bootstrap::input::shell::{Ending, Piece, Simple};
use crate::bootstrap::problem::{At, Problems};
use crate::text::quoted;

/// What the next command needs to know of the one before it.
pub struct Previous {
    ending: At<Ending>,
    indent: usize,
    pub joins: bool,
    /// Whether it is a call of bootstrap.sh without the cluster's name or a flag's value.
    lacks_a_word: bool,
}

impl Previous {
    pub fn new(command: &Simple, join: Option<&Join>) -> Self {
        let call = join.and_then(|join| join.call.as_ref());
        Self {
            ending: command.ending.clone(),
            indent: command.indent.unwrap_or(0),
            joins: join.is_some(),
            lacks_a_word: call.is_some_and(|call| {
                let mut problems = Problems::default();
                let values = Call::parse(&call.words, |_| None, &mut problems).0;
                problems.has_errors() || !values.contains_key(CLUSTER_NAME)
            }),
        }
    }
}

/// Reports a command that is really the tail of the one before it, and says whether it is.
pub fn check(
    previous: Option<&Previous>,
    command: &Simple,
    program: &str,
    problems: &mut Problems,
) -> bool {
    let is_flag = program.trim_start().starts_with('-');
    let Some(previous) = previous.filter(|_| is_flag || command.indent.is_some()) else {
        if is_flag {
            let message = format!(
                "{} starts a command, though it is a flag; put a command before it",
                quoted(program)
            );
            problems.error(&command.place, message);
        }
        return is_flag;
    };
    // A value, or a variable full of flags, that was left on a line of its own.
    let is_value = match &command.words[..] {
        [word] if matches!(word.pieces[..], [Piece::Variable { .. }]) => {
            previous.lacks_a_word || previous.joins && command.indent > Some(previous.indent)
        }
        [_] => previous.lacks_a_word && !program.starts_with('/'),
        _ => false,
    };
    if !(is_flag || is_value) {
        return false;
    }
    let cause = match previous.ending.value {
        Ending::NoBackslash => "this line does not end in a backslash",
        Ending::SpaceAfterBackslash => "a space follows this backslash",
        Ending::CommentAfterBackslash => "a comment follows this backslash",
        Ending::BlankLine => "this blank line follows a backslash",
        Ending::CommentLine => "this comment follows a backslash",
    };
    let remedy = match previous.ending.value {
        Ending::NoBackslash => "end it with ` \\`",
        Ending::SpaceAfterBackslash | Ending::BlankLine => "remove it",
        Ending::CommentAfterBackslash | Ending::CommentLine => "move it above the command",
    };
    let what = match is_flag {
        true => quoted(program.split('=').next().unwrap_or_default()),
        false => "the word".into(),
    };
    let line = command.place.line().unwrap_or_default();
    let message = format!(
        "{cause}, so the command does not continue and {what} on line {line} is cut off; {remedy}"
    );
    problems.error(&previous.ending.place, message);
    true
}
