//! The commands and files of a cloud-config document, as cloud-init reads them.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use regex_lite::Regex;
use serde_json::Value as Json;

use super::encoding;
use super::traced::Traced;
use super::yaml::{self, Node, Value};
use crate::bootstrap::problem::{At, Place, Problems, Text, odd_space};
use crate::text::{self, is_odd_space};
use crate::text::{UNKNOWN, quoted};

const KEYS: [&str; 3] = ["bootcmd", "runcmd", "write_files"];

/// Each key is `None` if the document lacks it.
#[derive(Debug, Default)]
pub struct CloudConfig {
    /// The script that cloud-init makes of the list.
    pub bootcmd: Option<At<Traced>>,
    pub runcmd: Option<At<Traced>>,
    pub write_files: Option<At<Vec<WrittenFile>>>,
    /// Whether it says how to merge with earlier documents.
    pub merges: bool,
    pub packages: Vec<String>,
}

#[derive(Debug)]
pub struct WrittenFile {
    pub path: At<String>,
    pub content: Traced,
    pub append: bool,
    pub executable: bool,
}

/// The template with [`UNKNOWN`] for what Jinja fills in.
pub fn without_jinja(template: &Traced) -> Traced {
    static TAG: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(\{\{.*?\}\})|\{%.*?%\}|^## *template:.*").expect("a valid pattern")
    });
    template.map_lines(|line| {
        let fill = |tag: &regex_lite::Captures| String::from_iter(tag.get(1).map(|_| UNKNOWN));
        TAG.replace_all(line, fill).into()
    })
}

/// What gzip expands to is taken from `allowance`.
pub fn parse(source: &Traced, allowance: &mut usize, problems: &mut Problems) -> CloudConfig {
    let mut binary = BTreeSet::new();
    let mut named = false;
    let mut readable = Traced::default();
    for (index, (line, place)) in source.lines().enumerate() {
        let (structure, rest) = line.split_at(structure_length(line));
        if let Some(c) = structure
            .chars()
            .find(|&c| is_odd_space(c))
            .filter(|_| !named)
        {
            named = true;
            problems.error(place, odd_space(c, "cloud-init"));
        }
        // The tag would have the parser insist on text.
        let untagged = rest.strip_prefix("!!binary");
        binary.extend(untagged.map(|_| index + 1));
        readable.push(&text::with_plain_spaces(structure), place);
        readable.push(untagged.unwrap_or(rest), place);
    }
    let documents = readable.check(problems, yaml::parse);
    let mut reader = Reader {
        source: &readable,
        binary,
        allowance,
        problems,
    };
    match documents.as_slice() {
        [] => CloudConfig::default(),
        [document] => reader.document(document),
        [_, second, ..] => {
            let message = "cloud-init ignores a cloud-config with a second YAML document; remove the `---` above";
            reader.error(second, message);
            CloudConfig::default()
        }
    }
}

/// The length of a line's indentation, dashes and key.
fn structure_length(line: &str) -> usize {
    let spacing = |c: char| c == ' ' || is_odd_space(c);
    let item = line.trim_start_matches(|c| spacing(c) || c == '-');
    let value = item
        .trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '_')
        .strip_prefix(':');
    line.len()
        - value
            .map_or(item, |value| value.trim_start_matches(spacing))
            .len()
}

struct Reader<'a> {
    source: &'a Traced,
    /// The lines with the tag `!!binary`.
    binary: BTreeSet<usize>,
    allowance: &'a mut usize,
    problems: &'a mut Problems,
}

impl Reader<'_> {
    fn place(&self, node: &Node) -> Place {
        self.source.trace(&node.place)
    }

    fn error(&mut self, node: &Node, message: impl Into<String>) {
        self.problems.error(&self.place(node), message);
    }

    fn document(&mut self, document: &Node) -> CloudConfig {
        let Value::Map(entries) = &document.value else {
            self.error(
                document,
                "a cloud-config must be a map of `key: value` lines",
            );
            return CloudConfig::default();
        };
        for (key, node) in entries {
            let near = |known: &&str| strsim::damerau_levenshtein(key, known) == 1;
            if let Some(meant) = KEYS.into_iter().find(near) {
                let key = quoted(key);
                self.error(
                    node,
                    format!("cloud-init ignores {key}; did you mean `{meant}`?"),
                );
            }
        }
        let [bootcmd, runcmd, write_files] = KEYS.map(|key| self.list(document, key));
        let packages = self.list(document, "packages").unwrap_or_default().value;
        CloudConfig {
            bootcmd: bootcmd.map(|items| At::new(self.script(items.value), &items.place)),
            runcmd: runcmd.map(|items| At::new(self.script(items.value), &items.place)),
            write_files: write_files.map(|items| {
                let files = items.value.iter().filter_map(|item| self.file(item));
                At::new(files.collect(), &items.place)
            }),
            merges: entries.contains_key("merge_how") || entries.contains_key("merge_type"),
            packages: packages
                .iter()
                .filter_map(|package| match &package.value {
                    Value::List(name_and_version) => name_and_version.first()?.text(),
                    _ => package.text(),
                })
                .map(str::to_owned)
                .collect(),
        }
    }

    fn list<'n>(&mut self, document: &'n Node, key: &str) -> Option<At<&'n [Node]>> {
        let node = document.get(key).filter(|node| !node.is_null())?;
        if let Value::List(items) = &node.value {
            return Some(At::new(items, &self.place(node)));
        } else if KEYS.contains(&key) {
            self.error(
                node,
                format!("{key} must be a list; start each item with `- `"),
            );
        }
        None
    }

    /// A scalar's text. The lines of a `|` block have their own places.
    fn text(&self, node: &Node, text: &str) -> Traced {
        let index = node.place.line().unwrap_or(1) - 1;
        let opens_block = node.place.excerpt().is_some_and(|line| {
            let line = line.split(" #").next().unwrap_or_default();
            line.trim_end_matches(|c: char| " +-".contains(c) || c.is_ascii_digit())
                .ends_with(" |")
        });
        let in_block = opens_block || index > 0 && self.after_bar(index);
        let mut traced = Traced::default();
        for (offset, line) in text.split_inclusive('\n').enumerate() {
            let down = if in_block {
                offset + usize::from(opens_block)
            } else {
                0
            };
            traced.push(line, &self.source.place(index + down));
        }
        traced
    }

    /// The parser places an item that is a block at its first line, below the `|`.
    fn after_bar(&self, index: usize) -> bool {
        let above = self
            .source
            .body()
            .lines()
            .nth(index - 1)
            .unwrap_or_default();
        above.trim_end_matches([' ', '+', '-']).ends_with("- |")
    }

    /// A string is a line of the script. A list is one command, with each item quoted.
    fn script(&mut self, items: &[Node]) -> Traced {
        let mut script = Traced::default();
        for item in items {
            let place = self.place(item);
            match &item.value {
                Value::Scalar(Json::Null, _) => continue,
                Value::Scalar(Json::String(line), _) => script.append(&self.text(item, line)),
                Value::List(words) => {
                    for (index, word) in words.iter().enumerate() {
                        let quoted = as_python_prints(word).replace('\'', r"'\''");
                        script.push(if index == 0 { "" } else { " \\\n" }, &place);
                        script.append(&self.text(word, &format!("'{quoted}'")));
                    }
                }
                _ => self.error(
                    item,
                    "YAML does not read this command as text, so cloud-init runs none of the list; \
                     put it in quotes",
                ),
            }
            script.push("\n", &place);
        }
        script
    }

    fn file(&mut self, entry: &Node) -> Option<WrittenFile> {
        let field = |key| entry.get(key).and_then(Node::text).unwrap_or_default();
        let Some(path) = entry.get("path") else {
            self.error(entry, "this entry of write_files has no path; give one");
            return None;
        };
        let path = At::new(field("path").to_owned(), &self.place(path));
        let content = match entry.get("content") {
            Some(node) => self.content(node, field("encoding"), &path.value),
            None if entry.get("source").is_some() => Traced::unknown(&path.place),
            None => Traced::default(),
        };
        // Without quotes or a leading zero, the number is decimal.
        let mode = match entry.get("permissions").map(|node| &node.value) {
            Some(Value::Scalar(Json::Number(number), written)) if !written.starts_with('0') => {
                number.as_u64()
            }
            _ => u64::from_str_radix(field("permissions").trim_start_matches("0o"), 8).ok(),
        };
        Some(WrittenFile {
            path,
            content,
            append: ["true", "yes", "on", "1"].contains(&field("append").to_lowercase().as_str()),
            executable: mode.is_some_and(|mode| mode & 0o111 != 0)
                || field("permissions").contains(['$', UNKNOWN]),
        })
    }

    fn content(&mut self, node: &Node, encoding: &str, path: &str) -> Traced {
        let place = self.place(node);
        let Some(written) = node.text() else {
            self.error(
                node,
                "a file's content must be text; write `content: |` and indent it below",
            );
            return Traced::unknown(&place);
        };
        let encoding = encoding.trim().to_lowercase();
        let (gzip, base64) = match encoding.split_once('+') {
            Some(("gz" | "gzip", "b64" | "base64")) => (true, true),
            _ => (
                ["gz", "gzip"].contains(&encoding.as_str()),
                ["b64", "base64"].contains(&encoding.as_str()),
            ),
        };
        let tagged = node
            .place
            .line()
            .is_some_and(|line| self.binary.contains(&line));
        if !(gzip || base64 || tagged) {
            if !["", "text/plain"].contains(&encoding.as_str()) {
                let message = format!(
                    "cloud-init knows no encoding {}, and writes this as it stands; use b64 or gz+b64",
                    quoted(&encoding)
                );
                self.problems.warning(&place, message);
            }
            return self.text(node, written);
        } else if written.contains(['$', UNKNOWN]) {
            return Traced::unknown(&place);
        }
        let mut bytes = Ok(written.as_bytes().to_vec());
        for _ in 0..usize::from(tagged) + usize::from(base64) {
            let refusal = "this content is not valid base64; encode it again";
            bytes = bytes.and_then(|bytes| encoding::base64(&bytes).ok_or(refusal.to_owned()));
        }
        if gzip {
            bytes = bytes.and_then(|bytes| encoding::gunzip(&bytes, self.allowance));
        }
        match self.problems.accept(&place, bytes) {
            Some(bytes) => decoded(&bytes, &format!("{place}, {path:.200}")),
            None => Traced::unknown(&place),
        }
    }
}

/// Text that the user data holds in an encoding, and that so has line numbers of its own.
pub fn decoded(bytes: &[u8], origin: &str) -> Traced {
    Traced::of(&Text::new(
        format!("{origin} (decoded)"),
        text::decode(bytes).0,
    ))
}

fn as_python_prints(node: &Node) -> String {
    match &node.value {
        Value::Scalar(Json::Bool(true), _) => "True".into(),
        Value::Scalar(Json::Bool(false), _) => "False".into(),
        Value::Scalar(Json::Null, _) => "None".into(),
        Value::Scalar(_, written) => written.clone(),
        _ => UNKNOWN.into(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn read(text: &str) -> (CloudConfig, Problems) {
        let mut problems = Problems::default();
        let source = Traced::of(&Text::new("data", text));
        (parse(&source, &mut 1000, &mut problems), problems)
    }

    #[test]
    fn each_line_of_the_script_knows_its_line_of_yaml() {
        let (config, problems) =
            read("runcmd:\n- a\n- |\n  b\n  c\n- - d\n  - true\n- >\n  e\n  f\n- \"g\\nh\"\n-\n");
        assert!(problems.0.is_empty(), "{problems:?}");
        let script = config.runcmd.unwrap().value;
        let lines = script.lines().filter(|line| line.0 != "\n");
        let lines = lines.map(|(line, place)| format!("{} {line}", place.line().unwrap()));
        assert_eq!(
            String::from_iter(lines),
            "2 a\n4 b\n5 c\n6 'd' \\\n7 'True'\n9 e f\n11 g\n11 h\n"
        );
    }

    proptest! {
        #![proptest_config(crate::seeded(128))]

        #[test]
        fn the_words_of_a_list_reach_the_shell_unchanged(
            words in prop::collection::vec("[ -~\n]{0,10}", 1..5),
        ) {
            let (config, _) = read(&format!("runcmd:\n- {}\n", Json::from(words.clone())));
            let script = config.runcmd.unwrap().value;
            prop_assert_eq!(shlex::split(script.body()), Some(words));
        }
    }
}
