//! Variables, options and the expansion of words.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::{Context, Rehearsal, Shell};
use crate::bootstrap::input::shell::{Node, Piece, Word, is_name};
use crate::bootstrap::input::traced::Traced;
use crate::bootstrap::problem::{At, Place};
use crate::text::UNKNOWN;

/// One word of a command after expansion.
#[derive(Clone)]
pub struct Argument {
    pub text: Traced,
    pub place: Place,
}

impl Argument {
    pub fn new(text: &str, place: &Place) -> Self {
        Self {
            text: Traced::at(text, place),
            place: place.clone(),
        }
    }

    pub fn as_str(&self) -> &str {
        self.text.body()
    }

    pub fn to_word(&self) -> At<String> {
        At::new(self.as_str().to_owned(), &self.place)
    }

    /// The name and the value, if it has the form `NAME=value`.
    pub fn assignment(&self) -> Option<(&str, &str)> {
        let parts = self.as_str().split_once('=');
        parts.filter(|(name, _)| is_name(name.trim_end_matches('+')))
    }
}

impl Shell {
    pub(super) fn set_options<'a>(&mut self, words: impl IntoIterator<Item = &'a str>) {
        let mut on = true;
        for word in words {
            if word.starts_with(['-', '+']) {
                on = word.starts_with('-');
            }
            let letters = word
                .strip_prefix(['-', '+'])
                .filter(|rest| !rest.starts_with('-'));
            for (letter, name, option) in [
                (Some('e'), "errexit", &mut self.errexit),
                (Some('a'), "allexport", &mut self.allexport),
                (None, "pipefail", &mut self.pipefail),
            ] {
                if word == name
                    || letters
                        .zip(letter)
                        .is_some_and(|(all, one)| all.contains(one))
                {
                    *option = on;
                }
            }
        }
    }

    pub(super) fn value(&self, name: &str) -> String {
        let known = match (name.parse::<usize>(), &self.arguments) {
            (Ok(number @ 1..), Some(all)) => {
                Some(all.get(number - 1).map_or("", |word| &word.value))
            }
            _ => self.variables.get(name).map(|given| given.value.as_str()),
        };
        known.map_or(UNKNOWN.into(), str::to_owned)
    }

    pub(super) fn assign(&mut self, argument: &Argument, export: bool) {
        let name = match argument.assignment() {
            Some((written, value)) => {
                let name = written.trim_end_matches('+');
                let before = if name == written {
                    String::new()
                } else {
                    self.value(name)
                };
                let value = At::new(before + value, &argument.place);
                self.variables.insert(name.to_owned(), Rc::new(value));
                name
            }
            None => argument.as_str(),
        };
        if export || self.allexport {
            self.exported.insert(name.to_owned());
        }
    }

    /// After code that cannot be followed, which is what an empty variable was waiting for.
    pub(super) fn forget_empty_variables(&mut self) {
        self.variables.retain(|_, given| !given.value.is_empty());
    }

    pub(super) fn environment(&self) -> BTreeMap<String, At<String>> {
        let exported = self
            .variables
            .iter()
            .filter(|(name, _)| self.exported.contains(*name));
        exported
            .map(|(name, value)| (name.clone(), At::clone(value)))
            .collect()
    }
}

impl Rehearsal<'_> {
    /// The body of `for`: once for each item that is a path, or else once with any value.
    pub(super) fn for_each(
        &mut self,
        name: &str,
        items: &[Word],
        body: &[Node],
        context: Context,
    ) -> Traced {
        let mut paths = Vec::new();
        for item in items {
            paths.extend(self.expand(item, true, context));
        }
        paths.retain(|item| item.as_str().starts_with('/') && !item.as_str().contains('*'));
        self.previous = None;
        let mut output = Traced::default();
        for path in &paths {
            self.shell
                .variables
                .insert(name.to_owned(), Rc::new(path.to_word()));
            output = self.maybe(body, context);
        }
        self.shell.variables.remove(name);
        match paths.is_empty() {
            true => self.maybe(body, context),
            false => output,
        }
    }

    /// As in a heredoc or an assignment, where nothing is split.
    pub(super) fn expand_whole(&mut self, word: &Word, context: Context) -> Argument {
        let mut all = self.expand(word, false, context);
        all.pop().unwrap_or(Argument::new("", &word.place))
    }

    pub(super) fn expand(&mut self, word: &Word, split: bool, context: Context) -> Vec<Argument> {
        let passes_all =
            |piece: &Piece| matches!(piece, Piece::Variable { name, .. } if name == "@");
        let is_empty = |piece: &Piece| matches!(piece, Piece::Text { text, .. } if text.is_empty());
        if let Some(all) = self.shell.arguments.as_ref().filter(|_| split)
            && word.pieces.iter().any(passes_all)
            && word
                .pieces
                .iter()
                .all(|piece| passes_all(piece) || is_empty(piece))
        {
            let all: Vec<_> = all
                .iter()
                .map(|word| Argument::new(&word.value, &word.place))
                .collect();
            let size = all.iter().map(|word| word.as_str().len() + 32).sum();
            return if self.spend(size) { all } else { Vec::new() };
        }

        let mut done = Vec::new();
        let mut current = None::<Traced>;
        let mut here = word.place.clone();
        for piece in &word.pieces {
            let (value, quoted) = match piece {
                Piece::Text { text, place, .. } => {
                    current.get_or_insert_default().push(text, place);
                    here = place.down(usize::from(text.ends_with('\n')));
                    continue;
                }
                Piece::Variable { name, quoted } => {
                    (Traced::at(&self.shell.value(name), &here), *quoted)
                }
                Piece::Output { nodes, quoted } => {
                    let output = self.subshell(nodes, context);
                    (trimmed(&output), *quoted)
                }
                Piece::Process(nodes) => {
                    self.subshell(
                        nodes,
                        Context {
                            tested: true,
                            ..context
                        },
                    );
                    (Traced::at(&UNKNOWN.to_string(), &here), true)
                }
                Piece::Unknown => (Traced::at(&UNKNOWN.to_string(), &here), true),
            };
            if !self.spend(value.body().len()) {
                break;
            } else if quoted || !split {
                current.get_or_insert_default().append(&value);
                continue;
            }
            for (index, field) in value.body().split([' ', '\t', '\n']).enumerate() {
                if index > 0 {
                    done.extend(current.take());
                }
                if !field.is_empty() && self.spend(64) {
                    current.get_or_insert_default().push(field, &here);
                }
            }
        }
        let place = &word.place;
        done.into_iter()
            .chain(current)
            .map(|text| Argument {
                text,
                place: place.clone(),
            })
            .collect()
    }
}

/// Without the line ends that `$(...)` removes.
fn trimmed(output: &Traced) -> Traced {
    let mut left = output.body().trim_end_matches('\n').len();
    output.map_lines(|line| {
        let kept = &line[..line.len().min(left)];
        left -= kept.len();
        kept.to_owned()
    })
}
