//! Takes the credentials out of any address in a text, whoever wrote the text.
//!
//! An address need not be valid: a password that lacks its percent-encoding is just
//! what an error message is likely to quote.

use std::borrow::Cow;
use std::ops::Range;

const MASK: &str = "REDACTED";
/// What a proxy's address follows, in lower case.
const KEYS: [&str; 3] = ["_proxy", "proxy-url", "proxy"];
const QUOTES: [char; 3] = ['"', '\'', '\\'];

pub fn mask(text: &str) -> Cow<'_, str> {
    if !text.contains('@') {
        return text.into();
    }
    let mut masked = String::new();
    for line in text.split_inclusive('\n') {
        let mut secrets: Vec<_> = after_keys(line).chain(in_words(line)).collect();
        secrets.sort_by_key(|secret| secret.start);
        let mut done = 0;
        for secret in secrets {
            if secret.start >= done {
                masked += &line[done..secret.start];
                masked += MASK;
            }
            done = done.max(secret.end);
        }
        masked += &line[done..];
    }
    masked.into()
}

/// Masks each string of a JSON text by itself, so that the text stays JSON.
pub fn mask_json(text: &str) -> String {
    let (mut masked, mut rest) = (String::new(), text);
    while let Some(start) = rest.find('"') {
        let mut strings = serde_json::Deserializer::from_str(&rest[start..]).into_iter::<String>();
        let Some(Ok(string)) = strings.next() else {
            break;
        };
        masked += &rest[..start];
        masked += &serde_json::Value::from(mask(&string)).to_string();
        rest = &rest[start + strings.byte_offset()..];
    }
    masked + &mask(rest)
}

/// The credentials in the values of `HTTPS_PROXY=…` and the like, which may hold anything.
fn after_keys(line: &str) -> impl Iterator<Item = Range<usize>> {
    let lower = line.to_ascii_lowercase();
    let mut starts = Vec::new();
    for key in KEYS {
        for (at, _) in lower.match_indices(key) {
            let rest = line[at + key.len()..].trim_start_matches(QUOTES);
            // "proxy:" is also how a host's port and many a sentence begin.
            let signs: &[char] = if key == "proxy" { &['='] } else { &['=', ':'] };
            if let Some(value) = rest.trim_start_matches(' ').strip_prefix(signs) {
                let value = value.trim_start_matches(|c| c == ' ' || QUOTES.contains(&c));
                starts.push(line.len() - value.len());
            }
        }
    }
    starts.into_iter().filter_map(|start| {
        let start = start + scheme_length(&line[start..]);
        let word = line[start..].split(char::is_whitespace).next()?;
        let is_port = |text: &str| {
            let digits = text.trim_end_matches(|c: char| c.is_ascii_punctuation());
            !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit())
        };
        let length = match (word.rfind('@'), word.rsplit_once(':')) {
            (Some(length), _) => length,
            // A password with a space in it.
            (None, Some((_, rest))) if !is_port(rest) => line[start..].rfind('@')?,
            (None, _) => return None,
        };
        Some(start..start + length)
    })
}

/// The credentials in `SCHEME://USER:PASSWORD@HOST` and `USER:PASSWORD@HOST:PORT`.
fn in_words(line: &str) -> impl Iterator<Item = Range<usize>> {
    let mut next = 0;
    let words = line.split_inclusive(char::is_whitespace);
    words.filter_map(move |word| {
        let offset = next;
        next += word.len();
        let (before, host) = word.rsplit_once('@')?;
        let start = match before.contains("://") {
            true => before
                .match_indices("://")
                .map(|(at, sign)| at + sign.len())
                .find(|start| !starts_with_a_host(&before[*start..]))?,
            false => {
                let user = &before[..before.find(':').filter(|_| has_port(host))?];
                user.rfind(['=', '"', '\'', '(']).map_or(0, |at| at + 1)
            }
        };
        Some(offset + start..offset + before.len())
    })
}

fn scheme_length(text: &str) -> usize {
    let is_scheme = |word: &str| word.bytes().all(|byte| byte.is_ascii_alphanumeric());
    let split = text.split_once("://").filter(|(word, _)| is_scheme(word));
    split.map_or(0, |(word, _)| word.len() + "://".len())
}

/// Whether a later `@` belongs to a path, or to the text around the address.
fn starts_with_a_host(text: &str) -> bool {
    text.split_once(['/', '"']).is_some_and(|(host, _)| {
        let host = host.trim_end_matches('\\');
        let port = host.rsplit(']').next().and_then(|it| it.split_once(':'));
        !host.contains('@') && port.is_none_or(|(_, port)| port.parse::<u16>().is_ok())
    })
}

/// False of the `sha256:1234abcd` in an image's name.
fn has_port(host: &str) -> bool {
    let after_host = host.rsplit(']').next().and_then(|it| it.split_once(':'));
    let port = after_host.and_then(|(_, rest)| rest.split(|c: char| !c.is_alphanumeric()).next());
    port.is_some_and(|port| port.parse::<u16>().is_ok())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn the_credentials_go_and_the_rest_stays() {
        for (text, left) in [
            ("via http://me:pw@p:1.", "via http://REDACTED@p:1."),
            ("via http://token@p", "via http://REDACTED@p"),
            ("url \"me:pw@p:1\" failed", "url \"REDACTED@p:1\" failed"),
            ("me:pw@[fd00::1]:3128", "REDACTED@[fd00::1]:3128"),
            (
                "export https_proxy=me:pw@p",
                "export https_proxy=REDACTED@p",
            ),
            ("proxy=http://me:12/3@p\n", "proxy=http://REDACTED@p\n"),
            ("HTTP_PROXY: 'me:a b@p'", "HTTP_PROXY: 'REDACTED@p'"),
            (
                "HTTP_PROXY=http://a:b@p:1 HTTPS_PROXY=c@d:e@f@q:2 TO=me@corp",
                "HTTP_PROXY=http://REDACTED@p:1 HTTPS_PROXY=REDACTED@q:2 TO=me@corp",
            ),
        ] {
            assert_eq!(mask(text), left);
        }
    }

    #[test]
    fn other_uses_of_the_at_sign_are_left_alone() {
        for text in [
            "https://registry:5000/v2/pause@sha256:1234abcd",
            "registry:5000/pause:3.5@sha256:1234abcd",
            "arn:aws:sts::111122223333:assumed-role/admin/me@corp.example is not allowed",
            "warning: udev-net-manager@eth0.service: failed",
            "HTTP_PROXY=http://proxy:3128 OWNER=me@corp.example",
            r#"{"url":"https://[fd00::1]:443","owner":"me@corp.example"}"#,
        ] {
            assert_eq!(mask(text), text);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(1024))]

        #[test]
        fn no_piece_of_a_variables_password_is_left_in_text_or_json(
            name in "HTTPS?_PROXY|https?_proxy|proxy-url",
            sign in r#"=|="|: |: '|": ""#,
            scheme in "|http://|socks5://",
            password in r##"[Z0-9!"#$%&'()*+,./:;<=>?@\[\\\]^_`{|}~é-]{0,10}Z"##,
            host in r"proxy|proxy:3128|10\.0\.0\.1:80/",
        ) {
            // "me://" is a scheme.
            prop_assume!(!password.starts_with("//"));
            let text = format!("a\nsaw {name}{sign}{scheme}me:{password}@{host} there\n");
            let left = format!("a\nsaw {name}{sign}{scheme}REDACTED@{host} there\n");
            prop_assert_eq!(mask(&text), left.as_str());
            let json = mask_json(&json!({"text": text, "to": "me@corp"}).to_string());
            let json: Value = serde_json::from_str(&json)?;
            prop_assert_eq!(json, json!({"text": left, "to": "me@corp"}));
        }

        #[test]
        fn masking_keeps_the_lines_of_any_text(text in r#"([a1é:/@="'\[\] \n]|_proxy=|://){0,16}"#) {
            let masked = mask(&text);
            prop_assert_eq!(masked.lines().count(), text.lines().count());
            prop_assert!(text.contains('@') || masked == text);
        }
    }
}
