//! Users' text: the one place where a file's bytes become it, and how messages quote it.

use std::borrow::Cow;

/// Stands for a value that only a shell could work out, in a script under `validate`.
pub const UNKNOWN: char = '\u{fffc}';

/// The text, and whether any of it was malformed and became U+FFFD.
/// It is UTF-8 unless a byte-order mark says otherwise.
pub fn decode(bytes: &[u8]) -> (Cow<'_, str>, bool) {
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    (text, malformed)
}

/// Whether this looks like a space and is none, as the no-break space that web pages indent with.
pub fn is_odd_space(c: char) -> bool {
    matches!(
        c,
        '\u{a0}' | '\u{2000}'..='\u{200a}' | '\u{202f}' | '\u{205f}' | '\u{3000}'
    )
}

pub fn with_plain_spaces(text: &str) -> String {
    text.replace(is_odd_space, " ")
}

/// The text with LF after every line.
pub fn with_plain_line_ends(text: &str) -> String {
    let separator = if text.contains('\n') { '\n' } else { '\r' };
    text.split_terminator(separator)
        // Joining files leaves their byte-order marks at the starts of lines.
        .flat_map(|line| {
            [
                line.trim_end_matches('\r').trim_start_matches('\u{feff}'),
                "\n",
            ]
        })
        .collect()
}

/// Text with LF line ends, plain spaces, and without the margin of an indented heredoc.
/// Every line keeps its number.
pub fn tidy(bytes: &[u8]) -> String {
    let text = with_plain_spaces(&with_plain_line_ends(&decode(bytes).0));
    let indent = |line: &str| line.len() - line.trim_start_matches([' ', '\t']).len();
    let margin = text
        .lines()
        .filter(|line| !line.trim().is_empty() && !line.trim_start().starts_with('#'))
        .map(indent)
        .min()
        .unwrap_or(0);
    text.split_inclusive('\n')
        .map(|line| &line[margin.min(indent(line))..])
        .collect()
}

/// The known name that `given` is most likely a misspelling of.
pub fn nearest<'a>(given: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let given: String = given.to_lowercase().chars().take(100).collect();
    let scored = known
        .into_iter()
        .map(|name| (strsim::jaro_winkler(&given, &name.to_lowercase()), name));
    let (score, name) = scored.max_by(|a, b| a.0.total_cmp(&b.0))?;
    (score > 0.8).then_some(name)
}

/// The user's text in quotes, cut to a length that fits in a message.
pub fn quoted(text: &str) -> String {
    // Before the cut, which could hide that a password is one.
    let text = &*crate::proxy::mask(text);
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn without_a_mark_nothing_is_guessed() {
        assert_eq!(decode(b"a\0b\0"), ("a\0b\0".into(), false));
        assert_eq!(decode(b"caf\xe9"), ("caf\u{fffd}".into(), true));
    }

    proptest! {
        #![proptest_config(crate::seeded(128))]

        #[test]
        fn every_way_to_save_a_text_reads_the_same(text in "([a-zé木🦩][a-zé木🦩: ]{0,8}\n){1,5}") {
            let marked = format!("\u{feff}{}", text.replace('\n', "\r\n").replace(' ', "\u{a0}"));
            for unit in [u16::to_le_bytes, u16::to_be_bytes] {
                let bytes: Vec<u8> = marked.encode_utf16().flat_map(unit).collect();
                prop_assert_eq!(&tidy(&bytes), &text);
            }
            prop_assert_eq!(tidy(marked.as_bytes()), text);
        }
    }
}
