//! Words, with their quotes and expansions, and redirections.

use std::cell::OnceCell;
use std::rc::Rc;

use super::{Parsed, Parser, Piece, Redirect, Word, is_name, unclosed};
use crate::bootstrap::input::traced::Traced;
use crate::bootstrap::problem::Place;
use crate::text::is_odd_space;

pub struct Heredoc {
    delimiter: String,
    expands: bool,
    strips_tabs: bool,
    place: Place,
    body: Rc<OnceCell<Word>>,
}

/// An odd space does not end a word for bash. It does here, so that it is the only complaint.
pub fn ends_word(c: char) -> bool {
    " \t\n;&|()<>".contains(c) || is_odd_space(c)
}

impl Word {
    fn push(&mut self, more: &str, in_quotes: bool, at: Place) {
        match self.pieces.last_mut() {
            Some(Piece::Text { text, quoted, .. })
                if *quoted == in_quotes && !text.ends_with('\n') =>
            {
                text.push_str(more);
            }
            _ => self.pieces.push(Piece::Text {
                text: more.to_owned(),
                quoted: in_quotes,
                place: at,
            }),
        }
    }
}

impl Parser<'_> {
    fn empty_word(&self) -> Word {
        Word {
            pieces: Vec::new(),
            place: self.place(),
        }
    }

    fn copy(&mut self, word: &mut Word, quoted: bool) {
        let place = self.place();
        let length = self.peek().map_or(0, char::len_utf8);
        word.push(self.advance(length), quoted, place);
    }

    pub(super) fn word(&mut self) -> Parsed<Option<Word>> {
        let mut word = self.empty_word();
        while let Some(c) = self.peek() {
            let place = self.place();
            match c {
                '<' | '>' if self.take("<(") || self.take(">(") => {
                    word.pieces.push(Piece::Process(self.list()?));
                    self.close(")", "(", &place)?;
                }
                // An array, or a pattern such as `@(a|b)`.
                '(' if word.bare_start().ends_with(['=', '@', '!', '+', '*', '?']) => {
                    self.next();
                    self.skip_until(')', &place)?;
                    word.pieces.push(Piece::Unknown);
                }
                _ if ends_word(c) || self.failed_continuation().is_some() => break,
                '\\' if self.take("\\\n") => {}
                '\\' => {
                    self.next();
                    self.copy(&mut word, true);
                }
                '\'' => self.single_quoted(&mut word, false)?,
                '$' if self.rest.starts_with("$'") => {
                    self.next();
                    self.single_quoted(&mut word, true)?;
                }
                '"' => self.double_quoted(&mut word)?,
                '$' | '`' => self.expansion(&mut word, false)?,
                _ => self.copy(&mut word, false),
            }
        }
        Ok(Some(word).filter(|word| !word.pieces.is_empty()))
    }

    fn single_quoted(&mut self, word: &mut Word, escapes: bool) -> Parsed<()> {
        let place = self.place();
        self.next();
        word.push("", true, place.clone());
        while !self.take("'") {
            match self.peek() {
                None => return Err(unclosed("a quote", &place)),
                Some('\\') if escapes && self.take("\\n") => word.push("\n", true, self.place()),
                Some('\\') if escapes && self.take("\\t") => word.push("\t", true, self.place()),
                Some('\\') if escapes => {
                    self.next();
                    self.copy(word, true);
                }
                Some(_) => self.copy(word, true),
            }
        }
        Ok(())
    }

    fn double_quoted(&mut self, word: &mut Word) -> Parsed<()> {
        let place = self.place();
        self.next();
        word.push("", true, place.clone());
        while !self.take("\"") {
            if self.rest.is_empty() {
                return Err(unclosed("a quote", &place));
            }
            self.expanding(word, "\"\\$`")?;
        }
        Ok(())
    }

    /// One step through text in which only expansions and the `escaped` characters are special.
    fn expanding(&mut self, word: &mut Word, escaped: &str) -> Parsed<()> {
        match self.peek() {
            Some('\\') if self.take("\\\n") => {}
            Some('\\') if self.rest[1..].starts_with(|c| escaped.contains(c)) => {
                self.next();
                self.copy(word, true);
            }
            Some('$' | '`') => self.expansion(word, true)?,
            _ => self.copy(word, true),
        }
        Ok(())
    }

    fn expansion(&mut self, word: &mut Word, quoted: bool) -> Parsed<()> {
        let place = self.place();
        let variable = |name: &str| Piece::Variable {
            name: name.to_owned(),
            quoted,
        };
        let piece = if self.take("`") {
            let nodes = self.backquoted(&place)?;
            Piece::Output { nodes, quoted }
        } else if self.take("${") {
            let inside = self.rest;
            self.skip_until('}', &place)?;
            match &inside[..inside.len() - self.rest.len() - 1] {
                name if is_name(name) || name.len() == 1 => variable(name),
                _ => Piece::Unknown,
            }
        } else if self.take("$") && self.arithmetic() {
            Piece::Unknown
        } else if self.take("(") {
            // A heredoc that is open outside starts after the line on which this ends.
            let outer = std::mem::take(&mut self.heredocs);
            let nodes = self.list()?;
            self.close(")", "$(", &place)?;
            self.heredocs.splice(0..0, outer);
            Piece::Output { nodes, quoted }
        } else {
            match self.peek() {
                Some(c) if c.is_ascii_digit() || "@*#?$!-".contains(c) => variable(self.advance(1)),
                Some(c) if c.is_ascii_alphabetic() || c == '_' => {
                    variable(self.take_while(|c| c.is_ascii_alphanumeric() || c == '_'))
                }
                _ => {
                    word.push("$", quoted, place);
                    return Ok(());
                }
            }
        };
        word.pieces.push(piece);
        Ok(())
    }

    fn backquoted(&mut self, place: &Place) -> Parsed<Vec<super::Node>> {
        let mut inner = Traced::default();
        while !self.take("`") {
            let at = self.place();
            if ["\\`", "\\$", "\\\\"]
                .iter()
                .any(|pair| self.rest.starts_with(pair))
            {
                self.next();
            }
            let c = self.next().ok_or_else(|| unclosed("the backtick", place))?;
            inner.push(c.encode_utf8(&mut [0; 4]), &at);
        }
        // Bash reads this only when it runs it, and carries on after a fault.
        let nodes = self.nested(|parser| Ok(Parser::new(&inner, parser.depth).list()))?;
        Ok(nodes.unwrap_or_default())
    }

    /// Passes `((...))`, if that is what follows.
    pub(super) fn arithmetic(&mut self) -> bool {
        if !self.rest.starts_with("((") {
            return false;
        }
        let mut depth = 0;
        let inner_end = self.rest.bytes().take(1000).skip(1).position(|byte| {
            depth += i32::from(byte == b'(') - i32::from(byte == b')');
            depth == 0
        });
        let end = inner_end.filter(|end| self.rest[end + 2..].starts_with(')'));
        end.map(|end| self.advance(end + 3)).is_some()
    }

    fn skip_until(&mut self, closer: char, place: &Place) -> Parsed<()> {
        let mut ignored = self.empty_word();
        self.nested(|parser| {
            let mut after_space = true;
            loop {
                let c = parser.peek().ok_or_else(|| unclosed("a bracket", place))?;
                match c {
                    _ if c == closer && parser.next().is_some() => return Ok(()),
                    '#' if closer == ')' && after_space => drop(parser.take_while(|c| c != '\n')),
                    '(' if closer == ')' && parser.take("(") => parser.skip_until(')', place)?,
                    '\'' => parser.single_quoted(&mut ignored, false)?,
                    '"' => parser.double_quoted(&mut ignored)?,
                    _ => parser.expanding(&mut ignored, "\"'\\$`(){}")?,
                }
                after_space = c.is_whitespace();
            }
        })
    }

    pub(super) fn redirect(&mut self) -> Parsed<Option<Redirect>> {
        const OPERATORS: [&str; 12] = [
            "<<<", "<<-", "<<", "&>>", "&>", ">>", ">&", "<&", ">|", "<>", ">", "<",
        ];
        let after = self.rest.trim_start_matches(|c: char| c.is_ascii_digit());
        let operator = OPERATORS.into_iter().find(|text| after.starts_with(text));
        let Some(operator) = operator.filter(|_| !after[1..].starts_with('(')) else {
            return Ok(None);
        };
        let stream = self.advance(self.rest.len() - after.len());
        self.take(operator);
        self.blanks();
        let (written, place) = (self.rest, self.place());
        let target = self
            .word()?
            .ok_or_else(|| unclosed("a redirection", &place))?;
        Ok(Some(match (stream, operator) {
            (_, "<<" | "<<-") => {
                let written = &written[..written.len() - self.rest.len()];
                let body = Rc::new(OnceCell::new());
                self.heredocs.push(Heredoc {
                    delimiter: written.replace(['\'', '"', '\\'], ""),
                    expands: !written.contains(['\'', '"', '\\']),
                    strips_tabs: operator == "<<-",
                    place,
                    body: body.clone(),
                });
                Redirect::Heredoc(body)
            }
            ("" | "0", "<<<") => Redirect::HereString(target),
            ("" | "0", "<") => Redirect::Read(target),
            ("" | "1", ">" | ">|" | "&>") => Redirect::Write(target),
            ("" | "1", ">>" | "&>>") => Redirect::Append(target),
            _ => Redirect::Other(target),
        }))
    }

    pub(super) fn heredoc_bodies(&mut self) {
        for heredoc in std::mem::take(&mut self.heredocs) {
            let lines = self.heredoc_lines(&heredoc);
            let mut parser = Parser::new(&lines, self.depth);
            let mut word = parser.empty_word();
            while !parser.rest.is_empty() {
                if !heredoc.expands {
                    parser.copy(&mut word, true);
                } else if let Err(fault) = parser.expanding(&mut word, "\\$`") {
                    let message = "bash cannot expand this line, so the heredoc is lost; \
                                   escape its `$` or backtick, or quote the delimiter";
                    self.problems.error(&fault.place, message);
                    word.pieces = vec![Piece::Unknown];
                    break;
                }
            }
            heredoc.body.get_or_init(|| word);
        }
    }

    fn heredoc_lines(&mut self, heredoc: &Heredoc) -> Traced {
        let Heredoc { delimiter, .. } = heredoc;
        let (mut lines, mut near_miss) = (Traced::default(), None);
        while !self.rest.is_empty() {
            let place = self.place();
            self.take_while(|c| heredoc.strips_tabs && c == '\t');
            // `EOF)` ends both the heredoc and the `$(` around it.
            if self.depth > 0 && self.rest.starts_with(&format!("{delimiter})")) {
                self.take(delimiter);
                return lines;
            }
            let line = self.take_while(|c| c != '\n');
            self.take("\n");
            if line == delimiter {
                return lines;
            } else if line.trim() == delimiter && near_miss.is_none() {
                near_miss = Some((place.clone(), lines.clone()));
            }
            lines.push(&format!("{line}\n"), &place);
        }
        let Some((place, meant)) = near_miss else {
            let message = format!(
                "no line ends this heredoc, so it takes in the rest of the script; add a line `{delimiter:.40}`"
            );
            self.problems.warning(&heredoc.place, message);
            return lines;
        };
        let message = format!(
            "with white space around it, `{delimiter:.40}` does not end the heredoc, which takes in the rest of the script; \
             remove the space (`<<-` allows only tabs)"
        );
        self.problems.error(&place, message);
        meant
    }
}
