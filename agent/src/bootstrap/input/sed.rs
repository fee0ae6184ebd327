//! The part of GNU sed that user data uses, to tell what an edit does to a text.

use regex_lite::{Captures, Regex, RegexBuilder};

use super::traced::Traced;
use crate::bootstrap::problem::Place;
use crate::text::UNKNOWN;

const SCRIPT_LIMIT: usize = 4096;
/// For the text's length times the script's.
const WORK_LIMIT: usize = 1 << 22;

pub struct Edited {
    pub text: Traced,
    /// Whether some command of the script found nothing to act on.
    pub missed: bool,
}

enum Address {
    Every,
    Line(usize),
    Last,
    Pattern(Regex),
}

enum Action {
    Substitute {
        pattern: Regex,
        with: String,
        all: bool,
    },
    Before(String),
    After(String),
    Change(String),
}

/// `None` if the script uses more of sed than this knows. New lines are given `place`.
pub fn apply(script: &str, extended: bool, input: &Traced, place: &Place) -> Option<Edited> {
    if script.len() > SCRIPT_LIMIT || script.len() * input.body().len() > WORK_LIMIT {
        return None;
    }
    let commands = Reader {
        rest: script,
        extended,
    }
    .commands()?;
    let mut used = vec![false; commands.len()];
    let mut text = Traced::default();
    let count = input.lines().count();
    for (index, (line, origin)) in input.lines().enumerate() {
        let mut line = Some(line.trim_end_matches('\n').to_owned());
        let (mut origin, mut after) = (origin, String::new());
        for ((address, action), used) in commands.iter().zip(&mut used) {
            let Some(current) = &mut line else { break };
            let chosen = match address {
                Address::Every => true,
                Address::Line(number) => index + 1 == *number,
                Address::Last => index + 1 == count,
                Address::Pattern(pattern) => pattern.is_match(current),
            };
            match action {
                _ if !chosen => continue,
                Action::Substitute { pattern, .. } if !pattern.is_match(current) => continue,
                Action::Substitute { pattern, with, all } => {
                    // Finding every match may take the square of the line's length.
                    if current.len() * with.len().max(current.len() / 4) > WORK_LIMIT {
                        return None;
                    }
                    let fill = |found: &Captures| unescape(with, Some(found));
                    *current = pattern.replacen(current, usize::from(!all), fill).into();
                    if origin.line().is_none() {
                        origin = place;
                    }
                }
                Action::Before(new) => text.push(new, place),
                Action::After(new) => after.push_str(new),
                Action::Change(new) => {
                    text.push(new, place);
                    line = None;
                }
            }
            *used = true;
        }
        if let Some(line) = line {
            text.push(&format!("{line}\n"), origin);
        }
        text.push(&after, place);
    }
    Some(Edited {
        text,
        missed: used.contains(&false),
    })
}

fn unescape(text: &str, found: Option<&Captures>) -> String {
    let group = |number| {
        found
            .and_then(|found| found.get(number))
            .map_or("", |part| part.as_str())
    };
    let mut result = String::new();
    let mut chars = text.chars();
    while let Some(c) = chars.next() {
        match (c, found.is_some()) {
            ('&', true) => result.push_str(group(0)),
            ('\\', replacing) => match chars.next() {
                Some('n') => result.push('\n'),
                Some('t') => result.push('\t'),
                Some(digit @ '1'..='9') if replacing => {
                    result.push_str(group(digit as usize - '0' as usize));
                }
                other => result.extend(other),
            },
            _ => result.push(c),
        }
    }
    result
}

struct Reader<'a> {
    rest: &'a str,
    extended: bool,
}

impl<'a> Reader<'a> {
    fn next(&mut self) -> Option<char> {
        let c = self.rest.chars().next()?;
        self.rest = &self.rest[c.len_utf8()..];
        Some(c)
    }

    fn take(&mut self, c: char) -> bool {
        self.rest.starts_with(c) && self.next().is_some()
    }

    fn take_while(&mut self, wanted: impl Fn(char) -> bool) -> &'a str {
        let length = self.rest.len() - self.rest.trim_start_matches(wanted).len();
        let (taken, rest) = self.rest.split_at(length);
        self.rest = rest;
        taken
    }

    fn commands(mut self) -> Option<Vec<(Address, Action)>> {
        let mut commands = Vec::new();
        loop {
            self.take_while(|c| c.is_whitespace() || c == ';');
            if self.rest.is_empty() {
                return Some(commands);
            }
            commands.push((self.address()?, self.action()?));
        }
    }

    fn address(&mut self) -> Option<Address> {
        Some(if self.take('$') {
            Address::Last
        } else if self.take('\\') || self.rest.starts_with('/') {
            let delimiter = self.next()?;
            let pattern = self.until(delimiter)?;
            Address::Pattern(self.pattern(&pattern, false)?)
        } else {
            let number = self.take_while(|c| c.is_ascii_digit()).parse();
            number.map_or(Address::Every, Address::Line)
        })
    }

    fn action(&mut self) -> Option<Action> {
        self.take_while(|c| c == ' ');
        Some(match self.next()? {
            'a' => Action::After(self.text()),
            'i' => Action::Before(self.text()),
            'c' => Action::Change(self.text()),
            'd' => Action::Change(String::new()),
            's' => {
                let delimiter = self.next()?;
                let (pattern, with) = (self.until(delimiter)?, self.until(delimiter)?);
                let flags = self.take_while(|c| "giI".contains(c));
                Action::Substitute {
                    pattern: self.pattern(&pattern, flags.contains(['i', 'I']))?,
                    with,
                    all: flags.contains('g'),
                }
            }
            _ => return None,
        })
    }

    /// The text up to a delimiter that has no backslash. At the script's end, a line is complete.
    fn until(&mut self, delimiter: char) -> Option<String> {
        let mut text = String::new();
        loop {
            match self.next() {
                None => return (delimiter == '\n').then_some(text),
                Some(c) if c == delimiter => return Some(text),
                Some('\\') if self.take(delimiter) => text.push(delimiter),
                Some('\\') => text.extend(Some('\\').into_iter().chain(self.next())),
                Some(c) => text.push(c),
            }
        }
    }

    fn text(&mut self) -> String {
        self.take_while(|c| c == ' ');
        if self.take('\\') {
            self.take('\n');
        }
        unescape(&self.until('\n').unwrap_or_default(), None) + "\n"
    }

    fn pattern(&self, written: &str, any_case: bool) -> Option<Regex> {
        if written.is_empty() || written.contains(UNKNOWN) {
            return None;
        }
        let mut pattern = String::new();
        let mut chars = written.chars().peekable();
        while let Some(c) = chars.next() {
            // Basic expressions have these the other way round.
            let swapped = |c: char| !self.extended && "(){}+?|".contains(c);
            let inner_dollar = !self.extended && c == '$' && chars.peek().is_some();
            match c {
                '\\' => match chars.next()? {
                    next if swapped(next) => pattern.push(next),
                    next => pattern.extend(['\\', next]),
                },
                _ if swapped(c) || inner_dollar => pattern.extend(['\\', c]),
                _ => pattern.push(c),
            }
        }
        let mut builder = RegexBuilder::new(&pattern);
        builder.case_insensitive(any_case).size_limit(1 << 16);
        builder.build().ok()
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use proptest::prelude::*;

    use super::*;

    const INPUT: &str = "#!/bin/bash\nset -o errexit\nA=\"${A:-}\" (x) a+b\nname: NAME NAME\n";

    fn edit(script: &str, extended: bool) -> Option<Edited> {
        let place = Place::default();
        apply(script, extended, &Traced::at(INPUT, &place), &place)
    }

    #[test]
    fn edits_come_out_as_from_sed() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, INPUT).unwrap();
        for (script, extended) in [
            (r"/^set -o errexit/a\\nsource /etc/a.sh", false),
            ("2i export A=1", false),
            ("$a\\\none\\\ntwo", false),
            (r#"s/^A="${A:-}/& more/"#, false),
            (r"s|NAME|a/b|g; 1d", false),
            (r"s/\(na\)me: name/\1\n&/I", false),
            ("s/(x) a+b/y/", false),
            (r"s/(NAME ?)+/\1/", true),
            (r"\%/bin/%c #!/bin/sh", false),
        ] {
            let mut sed = Command::new("sed");
            sed.args(extended.then_some("-E")).arg(script);
            let real = sed.arg(file.path()).output().unwrap().stdout;
            let ours = edit(script, extended).unwrap();
            assert_eq!(ours.text.body().as_bytes(), real, "{script}");
            assert!(!ours.missed, "{script}");
        }
    }

    #[test]
    fn a_command_without_a_match_is_noticed_and_an_unknown_one_is_not_guessed() {
        for script in ["s/absent/x/", "99i x", "s/NAME/x/;/^B=/d"] {
            assert!(edit(script, false).unwrap().missed, "{script}");
        }
        for script in ["1,2d", "/a/{p}", "s/a/b/2", "s/\u{fffc}/b/"] {
            assert!(edit(script, false).is_none(), "{script}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn any_script_gives_whole_lines(script in r"[/$12saicd\\&;()é\[\n.*]{0,12}") {
            let text = edit(&script, false).map(|edited| edited.text).unwrap_or_default();
            prop_assert_eq!(text.lines().count(), text.body().matches('\n').count());
        }
    }
}
