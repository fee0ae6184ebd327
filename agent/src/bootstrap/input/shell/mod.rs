//! Reads a bash script into a tree, without running any of it.

mod grammar;
#[cfg(test)]
mod tests;
mod words;

use std::cell::OnceCell;
use std::rc::Rc;

use super::traced::Traced;
use crate::bootstrap::problem::{At, Place, Problems};

#[derive(Clone, Debug)]
pub enum Node {
    Simple(Simple),
    Pipeline(Vec<Node>),
    Group {
        nodes: Vec<Node>,
        redirects: Vec<Redirect>,
        subshell: bool,
    },
    /// The left of `&&`, whose failure `set -e` lets pass.
    Tested(Box<Node>),
    /// A condition or the left of `||`, whose failure the author has allowed for.
    Forgiven(Box<Node>),
    /// What runs only under some condition.
    Maybe(Vec<Node>),
    Loop {
        /// The one that `for` sets, and its values.
        variable: Option<(String, Vec<Word>)>,
        condition: Vec<Node>,
        body: Vec<Node>,
    },
    Background(Box<Node>),
    Function(String, Rc<Node>),
}

#[derive(Clone, Debug, Default)]
pub struct Simple {
    pub words: Vec<Word>,
    pub redirects: Vec<Redirect>,
    pub place: Place,
    /// How far the line on which it starts is indented, if nothing else starts there.
    pub indent: Option<usize>,
    /// How its last line ends.
    pub ending: At<Ending>,
    /// A character between its words that looks like a space.
    pub odd_space: Option<At<char>>,
}

/// The ways in which a command stops where its author may have meant it to go on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ending {
    #[default]
    NoBackslash,
    SpaceAfterBackslash,
    CommentAfterBackslash,
    BlankLine,
    CommentLine,
}

#[derive(Clone, Debug)]
pub enum Redirect {
    Read(Word),
    Write(Word),
    Append(Word),
    HereString(Word),
    /// Its body comes later in the script than its command does.
    Heredoc(Rc<OnceCell<Word>>),
    /// Of another stream, or to one.
    Other(Word),
}

#[derive(Clone, Debug, Default)]
pub struct Word {
    pub pieces: Vec<Piece>,
    pub place: Place,
}

#[derive(Clone, Debug)]
pub enum Piece {
    /// No more than one line.
    Text {
        text: String,
        quoted: bool,
        place: Place,
    },
    Variable {
        name: String,
        quoted: bool,
    },
    /// `$(...)`.
    Output {
        nodes: Vec<Node>,
        quoted: bool,
    },
    /// `<(...)` or `>(...)`.
    Process(Vec<Node>),
    /// Arithmetic, an array, or a variable with an operator.
    Unknown,
}

impl Word {
    /// The text that it starts with, before any quote or expansion.
    pub fn bare_start(&self) -> &str {
        match self.pieces.first() {
            Some(Piece::Text {
                text,
                quoted: false,
                ..
            }) => text,
            _ => "",
        }
    }

    /// Whether it has the form `NAME=value` or `NAME+=value`.
    pub fn is_assignment(&self) -> bool {
        let assigned = self.bare_start().split_once('=');
        assigned.is_some_and(|(name, _)| is_name(name.trim_end_matches('+')))
    }
}

pub fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| !c.is_ascii_digit())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// The commands that bash would get to, and the fault of syntax at which it would stop.
pub fn parse(script: &Traced, problems: &mut Problems) -> (Vec<Node>, Option<At<String>>) {
    let mut parser = Parser::new(script, 0);
    let mut nodes = Vec::new();
    let fault = parser.script(&mut nodes).err();
    problems.0.append(&mut parser.problems.0);
    (nodes, fault)
}

type Parsed<T> = Result<T, At<String>>;

struct Parser<'a> {
    script: &'a Traced,
    rest: &'a str,
    /// Counted from zero.
    line: usize,
    depth: usize,
    /// The heredocs whose bodies start on the next line.
    heredocs: Vec<words::Heredoc>,
    /// The first odd space since the last command.
    odd_space: Option<At<char>>,
    /// Those that do not stop bash.
    problems: Problems,
}

impl<'a> Parser<'a> {
    const DEPTH_LIMIT: usize = 32;

    fn new(script: &'a Traced, depth: usize) -> Self {
        Self {
            script,
            rest: script.body(),
            line: 0,
            depth,
            heredocs: Vec::new(),
            odd_space: None,
            problems: Problems::default(),
        }
    }

    fn place(&self) -> Place {
        self.script.place(self.line)
    }

    fn peek(&self) -> Option<char> {
        self.rest.chars().next()
    }

    fn advance(&mut self, length: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(length);
        self.line += taken.matches('\n').count();
        self.rest = rest;
        taken
    }

    fn next(&mut self) -> Option<char> {
        let next = self.peek()?;
        self.advance(next.len_utf8());
        Some(next)
    }

    fn take(&mut self, text: &str) -> bool {
        self.rest.starts_with(text) && self.advance(text.len()) == text
    }

    fn take_while(&mut self, wanted: impl Fn(char) -> bool) -> &'a str {
        self.advance(self.rest.find(|c| !wanted(c)).unwrap_or(self.rest.len()))
    }

    fn nested<T>(&mut self, read: impl FnOnce(&mut Self) -> Parsed<T>) -> Parsed<T> {
        if self.depth == Self::DEPTH_LIMIT {
            let message = format!("this nests more than {} deep; flatten it", self.depth);
            return Err(At::new(message, &self.place()));
        }
        self.depth += 1;
        let result = read(self);
        self.depth -= 1;
        result
    }
}

fn unclosed(what: &str, place: &Place) -> At<String> {
    let message = format!("{what} here is never closed, so bash stops; close it");
    At::new(message, place)
}
