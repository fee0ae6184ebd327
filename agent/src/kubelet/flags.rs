//! Kubelet's command line, and its rules for labels and taints.

use crate::host::environment;
use crate::text::{UNKNOWN, nearest, quoted};

const EFFECTS: [&str; 3] = ["NoSchedule", "PreferNoSchedule", "NoExecute"];

/// The labels under kubernetes.io that kubelet may set, besides its two namespaces.
const KUBELET_LABELS: [&str; 10] = [
    "kubernetes.io/hostname",
    "kubernetes.io/arch",
    "kubernetes.io/os",
    "beta.kubernetes.io/arch",
    "beta.kubernetes.io/os",
    "beta.kubernetes.io/instance-type",
    "failure-domain.beta.kubernetes.io/region",
    "failure-domain.beta.kubernetes.io/zone",
    "topology.kubernetes.io/region",
    "topology.kubernetes.io/zone",
];

/// Flags that old user data still passes, and the minor version that refuses them.
const REMOVED: [(&str, u32); 11] = [
    ("allow-privileged", 15),
    ("cni-bin-dir", 24),
    ("cni-conf-dir", 24),
    ("dynamic-config-dir", 24),
    ("image-pull-progress-deadline", 24),
    ("network-plugin", 24),
    ("alsologtostderr", 26),
    ("log-file", 26),
    ("logtostderr", 26),
    ("container-runtime", 27),
    ("pod-infra-container-image", 35),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Flag {
    /// Without dashes in front, and with dashes for underscores, as kubelet reads it.
    pub name: String,
    pub value: Option<String>,
    /// The one or two words that the user wrote.
    pub words: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Taint {
    pub key: String,
    pub value: Option<String>,
    pub effect: String,
}

impl Flag {
    pub fn new(name: &str, value: &str) -> Self {
        Self {
            name: name.into(),
            value: Some(value.into()),
            words: vec![format!("--{name}={value}")],
        }
    }

    /// The Kubernetes minor version from which kubelet exits on this flag.
    pub fn removed_in(&self) -> Option<u32> {
        let mut removed = REMOVED.iter();
        removed
            .find(|(name, _)| *name == self.name)
            .map(|(_, minor)| *minor)
    }

    /// Every reason for which kubelet would refuse the flag.
    pub fn faults(&self) -> Vec<String> {
        let value = self.value.as_deref().unwrap_or_default();
        let items = value.split(',').filter(|item| !item.contains(UNKNOWN));
        match self.name.as_str() {
            "node-labels" | "register-with-taints" | "max-pods" if self.value.is_none() => {
                vec![format!("--{} has no value; give one after `=`", self.name)]
            }
            "node-labels" => {
                let items = items.filter(|item| !item.is_empty());
                items.filter_map(|item| label(item).err()).collect()
            }
            "register-with-taints" if !value.is_empty() => {
                let mut seen = Vec::new();
                let mut check = |item| {
                    let Taint { key, effect, .. } = taint(item)?;
                    let identity = format!("{key}:{effect}");
                    if seen.contains(&identity) {
                        return Err(format!("the taint {identity} is given twice; drop one"));
                    }
                    seen.push(identity);
                    Ok(())
                };
                items.filter_map(|item| check(item).err()).collect()
            }
            "max-pods" if !value.contains(UNKNOWN) && value.parse::<u32>().is_err() => {
                vec![format!(
                    "--max-pods is {}; give a whole number",
                    quoted(value)
                )]
            }
            _ => Vec::new(),
        }
    }
}

/// Splits a user's flags into words.
///
/// Both bootstrap.sh and nodeadm lose a backslash on the way to systemd's
/// splitting, so that `\"` quotes as `"` does and `\<` is `<`. User data relies
/// on that. Any other backslash is kept.
pub fn split(text: &str) -> Result<Vec<String>, String> {
    let mut escaped = String::new();
    let mut chars = text.chars().peekable();
    while let Some(c) = chars.next() {
        let dropped = |next: &char| {
            next.is_ascii_whitespace() || next.is_ascii_punctuation() && *next != '\\'
        };
        match c {
            '\\' if chars.peek().is_some_and(dropped) => {}
            '\\' => escaped.push_str("\\\\"),
            _ => escaped.push(c),
        }
    }
    let words = environment::split(&escaped)
        .ok_or("a quote in kubelet's flags is never closed; close it")?;
    if words.iter().any(|word| word.contains(char::is_control)) {
        return Err(
            "a kubelet flag holds a line break or another control character; remove it".into(),
        );
    }
    Ok(words)
}

/// Pairs flags with their values. Each result has the index of its first word.
pub fn group(words: &[String]) -> Vec<(usize, Result<Flag, String>)> {
    let is_flag = |word: &str| {
        let name = word.trim_start_matches('-');
        word.starts_with('-') && name.starts_with(|c: char| c.is_ascii_alphabetic())
    };
    let mut flags = Vec::new();
    let mut words = words.iter().enumerate().peekable();
    while let Some((index, word)) = words.next() {
        if !is_flag(word) {
            if !word.is_empty() && !word.contains(UNKNOWN) {
                let word = quoted(word);
                let message = format!(
                    "{word} is not a kubelet flag; remove the space before it, or start it with --"
                );
                flags.push((index, Err(message)));
            }
            continue;
        }
        let (name, attached) = match word.split_once('=') {
            Some((name, value)) => (name, Some(value.to_owned())),
            None => (word.as_str(), None),
        };
        let next = words.next_if(|(_, next)| attached.is_none() && !is_flag(next));
        let next = next.map(|(_, next)| next.clone());
        let flag = Flag {
            name: name.trim_start_matches('-').replace('_', "-"),
            value: attached.or(next.clone()),
            words: std::iter::once(word.clone()).chain(next).collect(),
        };
        flags.push((index, Ok(flag)));
    }
    flags
}

/// The value that kubelet ends up with, for a flag that does not accumulate.
pub fn last<'a>(flags: &'a [Flag], name: &str) -> Option<&'a str> {
    flags
        .iter()
        .rfind(|flag| flag.name == name)?
        .value
        .as_deref()
}

/// One `key=value` of `--node-labels`. A key alone has an empty value.
pub fn label(item: &str) -> Result<(String, String), String> {
    let refuse = |why: String| format!("kubelet will refuse the label {}: {why}", quoted(item));
    let (key, value) = item.split_once('=').unwrap_or((item, ""));
    let (key, value) = (key.trim(), value.trim());
    check_pair(key, value).map_err(refuse)?;
    let namespace = key.split_once('/').map_or("", |(namespace, _)| namespace);
    let under = |domain: &str| namespace == domain || namespace.ends_with(&format!(".{domain}"));
    let allowed = KUBELET_LABELS.contains(&key)
        || under("kubelet.kubernetes.io")
        || under("node.kubernetes.io");
    if (under("kubernetes.io") || under("k8s.io")) && !allowed {
        return Err(refuse(format!(
            "a node may not label itself under {namespace}; use node.kubernetes.io/ or a prefix of your own"
        )));
    }
    Ok((key.into(), value.into()))
}

/// One `key=value:Effect` or `key:Effect` of `--register-with-taints`.
pub fn taint(item: &str) -> Result<Taint, String> {
    let Some((pair, effect)) = item.split_once(':') else {
        let item = quoted(item);
        return Err(format!(
            "kubelet will refuse the taint {item}: write it as key=value:NoSchedule"
        ));
    };
    let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
    taint_of(key, value, effect)
}

pub fn taint_of(key: &str, value: &str, effect: &str) -> Result<Taint, String> {
    let refuse = |why: String| format!("kubelet will refuse the taint {}: {why}", quoted(key));
    check_pair(key, value).map_err(refuse)?;
    if !EFFECTS.contains(&effect) {
        let remedy = match nearest(effect, EFFECTS) {
            Some(meant) => format!("did you mean {meant}?"),
            None => format!("use one of {}", EFFECTS.join(", ")),
        };
        return Err(refuse(format!("{} is no effect; {remedy}", quoted(effect))));
    }
    Ok(Taint {
        key: key.into(),
        value: Some(value.to_owned()).filter(|value| !value.is_empty()),
        effect: effect.into(),
    })
}

/// Kubernetes' rule for a label, which is also that for a taint.
pub fn check_pair(key: &str, value: &str) -> Result<(), String> {
    const RULE: &str =
        "up to 63 letters, digits, `-`, `_` and `.`, with a letter or digit at each end";
    let (prefix, name) = match key.split_once('/') {
        Some((prefix, name)) => (Some(prefix), name),
        None => (None, key),
    };
    let is_domain = |domain: &str| {
        domain.len() <= 253
            && !domain.contains(|c: char| c.is_ascii_uppercase())
            && domain.split('.').all(|part| is_word(part, "-"))
    };
    let is_name = |name: &str| name.len() <= 63 && is_word(name, "-_.");
    if prefix.is_some_and(|prefix| !is_domain(prefix)) {
        Err("the key's prefix must be a domain name in lower case".into())
    } else if !is_name(name) {
        Err(format!("the key's name must be {RULE}"))
    } else if !value.is_empty() && !is_name(value) {
        Err(format!("the value must be {RULE}"))
    } else {
        Ok(())
    }
}

fn is_word(text: &str, inside: &str) -> bool {
    let alphanumeric = |c: char| c.is_ascii_alphanumeric();
    text.starts_with(alphanumeric)
        && text.ends_with(alphanumeric)
        && text.chars().all(|c| alphanumeric(c) || inside.contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backslashes_act_as_under_the_peers() {
        let words = split("--a=\\\"b c\\\" \\\n --d=e\\<5% --f=g\\h").unwrap();
        assert_eq!(words, ["--a=b c", "--d=e<5%", "--f=g\\h"]);
    }

    #[test]
    fn a_value_may_be_the_next_word() {
        let words = split("--max_pods 5 --oom-score-adj -999 -v=2 --bare --b=c stray").unwrap();
        let (flags, strays): (Vec<_>, Vec<_>) =
            group(&words).into_iter().partition(|flag| flag.1.is_ok());
        let flags: Vec<_> = flags.into_iter().flat_map(|flag| flag.1).collect();
        let values = ["max-pods", "oom-score-adj", "v", "bare"].map(|name| last(&flags, name));
        assert_eq!(values, [Some("5"), Some("-999"), Some("2"), None]);
        assert_eq!(strays.len(), 1);
    }
}
