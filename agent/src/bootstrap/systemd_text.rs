//! systemd's quoting rules, so that users' text stays text.

/// A line of an environment file whose variable splits into exactly `words`.
/// The first word must need no quotes, and none may hold a control character.
pub fn words_line(name: &str, words: &[String]) -> String {
    let quote = |word: &String| {
        let escaped = word.replace('\\', "\\\\");
        if !word.is_empty() && !word.contains([' ', '"', '\'']) {
            escaped
        } else if word.contains('"') && !word.contains('\'') {
            format!("'{escaped}'")
        } else {
            format!("\"{}\"", escaped.replace('"', "\\\""))
        }
    };
    let value = words.iter().map(quote).collect::<Vec<_>>().join(" ");
    // Reading the file takes one level of backslashes, and splitting another.
    format!("{name}={}\n", value.replace('\\', "\\\\"))
}

/// The value of an `Environment=` directive.
pub fn assignment(name: &str, value: &str) -> String {
    let mut text = format!("\"{name}=");
    for c in value.chars() {
        match c {
            '%' => text.push_str("%%"),
            '\\' | '"' | '\n' | '\t' => text.extend(c.escape_default()),
            _ => text.push(c),
        }
    }
    text + "\""
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::host::environment::{split, words_of};

    #[test]
    fn quotes_are_stripped_in_the_middle_of_a_word() {
        assert_eq!(
            split("--a=\"b c\"  'd'e ''").unwrap(),
            ["--a=b c", "de", ""]
        );
        assert_eq!(split("--a=\"b"), None);
    }

    #[test]
    fn an_assignment_stays_on_one_line() {
        assert_eq!(
            assignment("A", "5% \"$x\"\\\nB=1"),
            r#""A=5%% \"$x\"\\\nB=1""#
        );
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn words_survive_the_environment_file(rest in prop::collection::vec(r#"[a$%#;é "'\\]{0,8}"#, 0..5)) {
            let words = [vec!["--first".to_owned()], rest].concat();
            prop_assert_eq!(words_of(&words_line("NAME", &words), "NAME"), Some(words));
        }
    }
}
