//! The variables that systemd gives a service, and the syntax of its environment files.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;
use std::time::Duration;

use anyhow::{Context, Result};
use zbus::proxy::CacheProperties;
use zbus_systemd::systemd1::{ManagerProxy, ServiceProxy};

use super::{Root, system};

const TIME_LIMIT: Duration = Duration::from_secs(3);
/// Our units name a file in this variable, where others have `EnvironmentFile=`.
const OWN_FILE: &str = "GPU_NODE_AGENT_ENVIRONMENT_FILE";
const WHITE_SPACE: [char; 4] = [' ', '\t', '\n', '\r'];

pub type Variables = BTreeMap<String, String>;

/// Starts this command afresh with the variables of its unit's file, if that changes any.
pub fn adopt_own_file() -> Result<()> {
    let Some(path) = std::env::var_os(OWN_FILE).filter(|path| !path.is_empty()) else {
        return Ok(());
    };
    let mut variables = parse(&Root::new(None).read_text(path)?.unwrap_or_default());
    variables.retain(|name, value| std::env::var(name).ok().as_ref() != Some(value));
    if !variables.is_empty() {
        // Once only, since a join may go on to set some of them otherwise.
        variables.insert(OWN_FILE.into(), String::new());
    }
    system::adopt_variables(&variables)
}

/// What the service gets at its next start, so it need not be running. For a running node only.
pub async fn of_service(root: &Root, unit: &str) -> Result<Variables> {
    let asked = async {
        let bus = zbus::Connection::system().await?;
        let manager = ManagerProxy::builder(&bus).cache_properties(CacheProperties::No);
        let manager = manager.build().await?;
        let service = ServiceProxy::builder(&bus)
            .path(manager.load_unit(unit.to_owned()).await?)
            .cache_properties(CacheProperties::No)
            .build()
            .await?;
        tokio::try_join!(
            manager.environment(),
            service.environment(),
            service.environment_files(),
            service.unset_environment()
        )
    };
    let failed = || format!("cannot ask systemd for the environment of {unit}");
    let answer = tokio::time::timeout(TIME_LIMIT, asked).await;
    let (everyones, own, files, unset) = answer.with_context(failed)?.with_context(failed)?;

    let assignments = everyones.iter().chain(&own);
    let mut variables: Variables = assignments
        .filter_map(|assignment| assignment.split_once('='))
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .collect();
    let patterns = files.iter().flat_map(|(pattern, _)| glob::glob(pattern));
    for path in patterns.flatten().flatten() {
        // A file that cannot be read is optional, or keeps the service from starting.
        if let Ok(Some(text)) = root.read_text(path) {
            variables.extend(parse(&text));
        }
    }
    variables
        .retain(|name, value| !unset.contains(name) && !unset.contains(&format!("{name}={value}")));
    Ok(variables)
}

/// An `EnvironmentFile=`. It is no script: a line that starts with `export` sets nothing,
/// `$NAME` is not expanded, and a `#` after a value is part of it.
pub fn parse(text: &str) -> Variables {
    let is_end = |c: &char| matches!(c, '\n' | '\r');
    let mut variables = Variables::new();
    let mut chars = text.chars().peekable();
    while let Some(first) = chars.find(|c| !WHITE_SPACE.contains(c)) {
        let is_comment = matches!(first, '#' | ';');
        let mut name = String::from(first);
        name.extend(std::iter::from_fn(|| {
            chars.next_if(|c| !is_end(c) && (is_comment || *c != '='))
        }));
        if chars.next() == Some('=') {
            let (name, value) = (name.trim_end(), value(&mut chars));
            if name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
                variables.insert(name.to_owned(), value);
            }
        }
    }
    variables
}

/// Quotes count only before the first character that is outside of any.
fn value(chars: &mut Peekable<Chars<'_>>) -> String {
    let mut value = String::new();
    loop {
        while chars.next_if(|c| matches!(c, ' ' | '\t')).is_some() {}
        let Some(quote) = chars.next_if(|c| matches!(c, '"' | '\'')) else {
            break;
        };
        while let Some(c) = chars.next().filter(|c| *c != quote) {
            let escapes = c == '\\' && quote == '"';
            match chars.next_if(|next| escapes && "\"\\`$\n".contains(*next)) {
                Some('\n') => {}
                escaped => value.push(escaped.unwrap_or(c)),
            }
        }
    }
    let mut kept = value.len();
    while let Some(c) = chars.next().filter(|c| !matches!(c, '\n' | '\r')) {
        match c {
            '\\' => value.extend(chars.next().filter(|c| !matches!(c, '\n' | '\r'))),
            _ => value.push(c),
        }
        if !WHITE_SPACE.contains(&c) {
            kept = value.len();
        }
    }
    value.truncate(kept);
    value
}

/// The words that `$NAME` in a command becomes, given this environment file.
pub fn words_of(file: &str, name: &str) -> Option<Vec<String>> {
    split(parse(file).get(name)?)
}

/// Splits as systemd splits `$VARIABLE` in a command. `None` if a quote is left open.
pub fn split(text: &str) -> Option<Vec<String>> {
    let mut words = Vec::new();
    let (mut word, mut quote) = (None::<String>, None);
    let mut chars = text.chars();
    while let Some(c) = chars.next() {
        let literal = match (c, quote) {
            ('\\', _) => chars.next(),
            (_, Some(open)) if c == open => {
                quote = None;
                None
            }
            ('"' | '\'', None) => {
                quote = Some(c);
                None
            }
            (_, None) if WHITE_SPACE.contains(&c) => {
                words.extend(word.take());
                continue;
            }
            _ => Some(c),
        };
        word.get_or_insert_default().extend(literal);
    }
    words.extend(word);
    quote.is_none().then_some(words)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_environment_file_is_not_a_script() {
        let text = "# A=comment\n  B = plain text  \r\nexport C=1\nD=\"a\\\"\\b\" 'c\\'\n\
                    E=$B # kept\nF=a\\\n,b\\ \nG=x\"y\"\nno sign\nB2=1\nB2=\n";
        let expected = [
            ("B", "plain text"),
            ("B2", ""),
            ("D", "a\"\\bc\\"),
            ("E", "$B # kept"),
            ("F", "a,b "),
            ("G", "x\"y\""),
        ];
        let expected = expected.map(|(name, value)| (name.to_owned(), value.to_owned()));
        assert_eq!(parse(text), expected.into());
    }
}
