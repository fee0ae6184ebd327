//! The words and punctuation of PTX.

use super::Parsed;

pub struct Tokens<'a> {
    rest: &'a str,
    /// The line of the token last taken.
    pub line: usize,
}

fn is_in_word(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || matches!(letter, '_' | '$' | '%' | '.')
}

impl<'a> Tokens<'a> {
    pub fn new(text: &'a str) -> Self {
        Self {
            rest: text,
            line: 1,
        }
    }

    /// Where the next token starts and ends.
    fn locate(&self) -> (usize, usize) {
        let mut text = self.rest.trim_start();
        while let Some((comment, end)) = [("//", "\n"), ("/*", "*/")]
            .into_iter()
            .find_map(|(start, end)| Some((text.strip_prefix(start)?, end)))
        {
            text = comment
                .split_once(end)
                .map_or("", |(_, after)| after.trim_start());
        }
        let length = match text.chars().next() {
            None => 0,
            Some('"') => text[1..].find('"').map_or(text.len(), |end| end + 2),
            Some(first) if is_in_word(first) => text
                .find(|letter| !is_in_word(letter))
                .unwrap_or(text.len()),
            Some(first) => first.len_utf8(),
        };
        let start = self.rest.len() - text.len();
        (start, start + length)
    }

    /// Empty at the end of the text.
    pub fn peek(&self) -> &'a str {
        let (start, end) = self.locate();
        &self.rest[start..end]
    }

    pub fn take(&mut self) -> Parsed<&'a str> {
        let (start, end) = self.locate();
        let token = &self.rest[start..end];
        self.line += self.rest[..start]
            .bytes()
            .filter(|&byte| byte == b'\n')
            .count();
        self.rest = &self.rest[end..];
        if token.is_empty() {
            Err("the text ends too soon".to_owned())
        } else {
            Ok(token)
        }
    }

    /// Takes the next token if it is this one.
    pub fn accept(&mut self, token: &str) -> bool {
        self.peek() == token && self.take().is_ok()
    }

    pub fn expect(&mut self, wanted: &str) -> Parsed<()> {
        match self.take()? {
            token if token == wanted => Ok(()),
            token => Err(format!("expected '{wanted}', found '{token}'")),
        }
    }

    pub fn word(&mut self) -> Parsed<&'a str> {
        match self.take()? {
            token if token.starts_with(is_in_word) => Ok(token),
            token => Err(format!("unexpected '{token}'")),
        }
    }

    /// A negative one wraps.
    pub fn integer(&mut self) -> Parsed<u64> {
        let negative = self.accept("-");
        let word = self.word()?;
        let value = integer(word).ok_or_else(|| format!("'{word}' is not an integer"))?;
        Ok(if negative {
            value.wrapping_neg()
        } else {
            value
        })
    }

    /// One item or more, with commas between them.
    pub fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.accept(",") {
            items.push(item(self)?);
        }
        Ok(items)
    }

    pub fn skip_statement(&mut self) -> Parsed<()> {
        while self.take()? != ";" {}
        Ok(())
    }
}

pub fn integer(word: &str) -> Option<u64> {
    let word = word.strip_suffix('U').unwrap_or(word);
    let (digits, radix) = match word.as_bytes() {
        [b'0', b'x' | b'X', ..] => (&word[2..], 16),
        [b'0', b'b' | b'B', ..] => (&word[2..], 2),
        [b'0', ..] => (word, 8),
        _ => (word, 10),
    };
    u64::from_str_radix(digits, radix).ok()
}
