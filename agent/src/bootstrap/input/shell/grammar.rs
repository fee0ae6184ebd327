//! Lists, pipelines and compound commands.

use std::rc::Rc;

use super::words::ends_word;
use super::{Ending, Node, Parsed, Parser, Simple, Word, unclosed};
use crate::bootstrap::problem::{At, Place};
use crate::text::is_odd_space;

const CLOSERS: [&str; 8] = ["then", "elif", "else", "fi", "do", "done", "esac", "}"];

/// Programs that ask a question. After any other, `&&` only means "next".
const QUESTIONS: [&str; 9] = [
    "[", "[[", "test", "grep", "command", "which", "type", "rpm", "ls",
];

impl Parser<'_> {
    pub(super) fn script(&mut self, nodes: &mut Vec<Node>) -> Parsed<()> {
        self.list_into(nodes)?;
        self.heredoc_bodies();
        match self.rest.is_empty() {
            true => Ok(()),
            false => Err(self.unexpected()),
        }
    }

    fn unexpected(&self) -> At<String> {
        let word = self.rest.split_whitespace().next();
        let what = word.map_or("the script's end".into(), |word| format!("`{word:.20}`"));
        let message = format!("bash does not expect {what} here, and stops; correct the syntax");
        At::new(message, &self.place())
    }

    /// Passes spaces, line continuations and a comment, and says what it ended on.
    pub(super) fn blanks(&mut self) -> Option<At<Ending>> {
        let mut continued = false;
        loop {
            let place = self.place();
            match self.peek() {
                Some(' ' | '\t') => drop(self.next()),
                Some(c) if is_odd_space(c) => {
                    self.odd_space.get_or_insert(At::new(c, &place));
                    self.next();
                }
                Some('\\') if self.take("\\\n") => continued = true,
                Some('\\') => return self.backslash_before_spaces(),
                Some('#') => {
                    self.take_while(|c| c != '\n');
                    return continued.then(|| At::new(Ending::CommentLine, &place));
                }
                Some('\n') => return continued.then(|| At::new(Ending::BlankLine, &place)),
                _ => return None,
            }
        }
    }

    /// How the line ends, if all that follows the backslash here is white space or a comment.
    pub(super) fn failed_continuation(&self) -> Option<Ending> {
        let after = self.rest.strip_prefix('\\')?;
        let rest = after.trim_start_matches(|c| c == ' ' || c == '\t' || is_odd_space(c));
        match rest.chars().next() {
            _ if rest.len() == after.len() => None,
            None | Some('\n') => Some(Ending::SpaceAfterBackslash),
            Some('#') => Some(Ending::CommentAfterBackslash),
            Some(_) => None,
        }
    }

    fn backslash_before_spaces(&mut self) -> Option<At<Ending>> {
        let ending = At::new(self.failed_continuation()?, &self.place());
        self.take_while(|c| c != '\n');
        Some(ending)
    }

    pub(super) fn blank_lines(&mut self) {
        loop {
            self.blanks();
            if !self.take("\n") {
                return;
            }
            self.heredoc_bodies();
        }
    }

    fn at_keyword(&self, keyword: &str) -> bool {
        let after = self.rest.strip_prefix(keyword);
        after.is_some_and(|after| after.chars().next().is_none_or(ends_word))
    }

    fn keyword(&mut self, keyword: &str) -> bool {
        self.at_keyword(keyword) && self.take(keyword)
    }

    /// Takes the keyword or bracket that ends what `opener` began at `place`.
    pub(super) fn close(&mut self, closer: &str, opener: &str, place: &Place) -> Parsed<()> {
        if self.keyword(closer) || closer == ")" && self.take(")") {
            Ok(())
        } else if self.rest.is_empty() {
            Err(unclosed(&format!("the `{opener}`"), place))
        } else {
            Err(self.unexpected())
        }
    }

    pub(super) fn list(&mut self) -> Parsed<Vec<Node>> {
        let mut nodes = Vec::new();
        self.nested(|parser| parser.list_into(&mut nodes))?;
        Ok(nodes)
    }

    fn list_into(&mut self, nodes: &mut Vec<Node>) -> Parsed<()> {
        loop {
            self.blank_lines();
            let closed = CLOSERS.iter().any(|closer| self.at_keyword(closer));
            if closed || matches!(self.peek(), None | Some(')' | ';')) {
                return Ok(());
            }
            let node = self.chain()?;
            if self.take("&") {
                nodes.push(Node::Background(node.into()));
                continue;
            }
            nodes.push(node);
            if !self.rest.starts_with(";;") && !self.rest.starts_with(";&") {
                self.take(";");
            }
        }
    }

    /// Pipelines with `&&` and `||` between them.
    fn chain(&mut self) -> Parsed<Node> {
        let mut links = vec![self.pipeline()?];
        let mut operators = Vec::new();
        while let Some(operator) = ["&&", "||"].into_iter().find(|text| self.take(text)) {
            operators.push(operator);
            self.blank_lines();
            links.push(self.pipeline()?);
        }
        let last_or = operators.iter().rposition(|&operator| operator == "||");
        let mut sure = true;
        let mut nodes = Vec::new();
        for (index, link) in links.into_iter().enumerate() {
            let leads_on = operators.get(index) == Some(&"&&") && !is_question(&link);
            let link = match last_or {
                Some(or) if index <= or => Node::Forgiven(link.into()),
                _ if index < operators.len() => Node::Tested(link.into()),
                _ => link,
            };
            nodes.push(if sure { link } else { Node::Maybe(vec![link]) });
            sure &= leads_on;
        }
        Ok(one_or(nodes, group))
    }

    fn pipeline(&mut self) -> Parsed<Node> {
        self.blanks();
        if self.keyword("time") {
            self.blanks();
        }
        let negated = self.keyword("!");
        let mut commands = vec![self.command()?];
        while !self.rest.starts_with("||") && (self.take("|&") || self.take("|")) {
            self.blank_lines();
            commands.push(self.command()?);
        }
        let node = one_or(commands, Node::Pipeline);
        Ok(match negated {
            true => Node::Forgiven(node.into()),
            false => node,
        })
    }

    fn command(&mut self) -> Parsed<Node> {
        self.blanks();
        let place = self.place();
        let mut subshell = false;
        let nodes = if self.arithmetic() {
            Vec::new()
        } else if self.take("(") {
            subshell = true;
            self.list_until(")", "(", &place)?
        } else if self.keyword("{") {
            self.list_until("}", "{", &place)?
        } else if self.keyword("if") {
            self.branches(&place)?
        } else if self.keyword("case") {
            self.arms(&place)?
        } else if self.keyword("while") || self.keyword("until") {
            let condition = vec![Node::Forgiven(group(self.list()?).into())];
            vec![self.loop_body(None, condition, &place)?]
        } else if self.keyword("for") || self.keyword("select") {
            self.for_loop(&place)?
        } else if let Some(name) = self.function_name() {
            self.blank_lines();
            return Ok(Node::Function(name, Rc::new(self.nested(Self::command)?)));
        } else {
            return self.simple().map(Node::Simple);
        };
        let mut redirects = Vec::new();
        self.blanks();
        while let Some(redirect) = self.redirect()? {
            redirects.push(redirect);
            self.blanks();
        }
        Ok(Node::Group {
            nodes,
            redirects,
            subshell,
        })
    }

    fn list_until(&mut self, closer: &str, opener: &str, place: &Place) -> Parsed<Vec<Node>> {
        let nodes = self.list()?;
        self.close(closer, opener, place)?;
        Ok(nodes)
    }

    fn branches(&mut self, place: &Place) -> Parsed<Vec<Node>> {
        let mut nodes = Vec::new();
        loop {
            let condition = self.list_until("then", "if", place)?;
            nodes.push(Node::Forgiven(group(condition).into()));
            nodes.push(Node::Maybe(self.list()?));
            if !self.keyword("elif") {
                break;
            }
        }
        if self.keyword("else") {
            nodes.push(Node::Maybe(self.list()?));
        }
        self.close("fi", "if", place).map(|()| nodes)
    }

    fn arms(&mut self, place: &Place) -> Parsed<Vec<Node>> {
        self.blanks();
        self.word()?;
        self.blank_lines();
        self.close("in", "case", place)?;
        let mut nodes = Vec::new();
        loop {
            self.blank_lines();
            if self.rest.is_empty() || self.at_keyword("esac") {
                return self.close("esac", "case", place).map(|()| nodes);
            }
            self.take("(");
            while self.word()?.is_some() || self.take("|") || self.take(" ") || self.take("\t") {
                self.blanks();
            }
            self.close(")", "case", place)?;
            nodes.push(Node::Maybe(self.list()?));
            self.take_while(|c| c == ';' || c == '&');
        }
    }

    fn for_loop(&mut self, place: &Place) -> Parsed<Vec<Node>> {
        self.blanks();
        let mut items = Vec::new();
        let variable = match self.arithmetic() {
            true => None,
            false => self.word()?.map(|name| name.bare_start().to_owned()),
        };
        self.blank_lines();
        if self.keyword("in") {
            self.blanks();
            while let Some(word) = self.word()? {
                items.push(word);
                self.blanks();
            }
        }
        self.take(";");
        self.blank_lines();
        let variable = variable.map(|name| (name, items));
        Ok(vec![self.loop_body(variable, Vec::new(), place)?])
    }

    fn loop_body(
        &mut self,
        variable: Option<(String, Vec<Word>)>,
        condition: Vec<Node>,
        place: &Place,
    ) -> Parsed<Node> {
        self.close("do", "do", place)?;
        Ok(Node::Loop {
            variable,
            condition,
            body: self.list_until("done", "do", place)?,
        })
    }

    fn function_name(&mut self) -> Option<String> {
        let announced = self.keyword("function");
        self.blanks();
        let length = self.rest.find(ends_word)?;
        let (name, after) = self.rest.split_at(length);
        let brackets = after.trim_start_matches(' ').strip_prefix('(');
        let after = match brackets.and_then(|rest| rest.trim_start_matches(' ').strip_prefix(')')) {
            Some(after) if !name.is_empty() && !name.contains(['=', '$']) => after,
            _ if announced => after,
            _ => return None,
        };
        self.advance(self.rest.len() - after.len());
        Some(name.to_owned())
    }

    fn simple(&mut self) -> Parsed<Simple> {
        let before = &self.script.body()[..self.script.body().len() - self.rest.len()];
        let margin = before.trim_end_matches([' ', '\t']);
        let mut simple = Simple {
            place: self.place(),
            indent: margin.ends_with('\n').then(|| before.len() - margin.len()),
            ..Simple::default()
        };
        // Between `[[` and `]]`, operators are words.
        let mut in_test = self.at_keyword("[[");
        loop {
            in_test &= !self.at_keyword("]]");
            if in_test && !self.take_while(|c| "&|()<>\n".contains(c)).is_empty() {
            } else if let Some(redirect) = self.redirect()? {
                simple.redirects.push(redirect);
            } else {
                // A quote that stays open is usually noticed far below the command at fault.
                let word = self
                    .word()
                    .map_err(|fault| match fault.value.contains("quote") {
                        true => At::new(fault.value, &simple.place),
                        false => fault,
                    })?;
                match word {
                    Some(word) => simple.words.push(word),
                    None => break,
                }
            }
            let place = self.place();
            simple.ending = self
                .blanks()
                .unwrap_or(At::new(Ending::NoBackslash, &place));
        }
        simple.odd_space = self.odd_space.take();
        if simple.words.is_empty() && simple.redirects.is_empty() || self.peek() == Some('(') {
            return Err(self.unexpected());
        }
        Ok(simple)
    }
}

fn group(nodes: Vec<Node>) -> Node {
    Node::Group {
        nodes,
        redirects: Vec::new(),
        subshell: false,
    }
}

fn one_or(mut nodes: Vec<Node>, several: fn(Vec<Node>) -> Node) -> Node {
    match nodes.len() {
        1 => nodes.remove(0),
        _ => several(nodes),
    }
}

fn is_question(node: &Node) -> bool {
    let Node::Simple(simple) = node else {
        return true;
    };
    let mut words = simple.words.iter().map(|word| word.bare_start());
    words.next().is_some_and(|first| QUESTIONS.contains(&first))
        || words.any(|word| word.starts_with("is-"))
}
