//! Takes user data apart. Users edit MIME by hand, so this reads it line by
//! line and forgives what a mail parser would not.

use super::encoding::{self, SIZE_LIMIT};
use crate::bootstrap::problem::{Place, Problems, Text};
use crate::settings::USER_DATA_TYPE;
use crate::text::{decode, with_plain_line_ends, with_plain_spaces};

pub const NODE_CONFIG_TYPE: &str = "application/node.eks.aws";
const NESTING_LIMIT: usize = 8;

#[derive(Debug, Default)]
pub struct Parts {
    pub node_configs: Vec<Text>,
    pub settings: Vec<Text>,
    /// Scripts and the like, which are cloud-init's.
    pub foreign: Vec<Foreign>,
}

#[derive(Debug)]
pub struct Foreign {
    /// With its indentation and its spaces as they are, since no other tool forgives them.
    pub text: Text,
    /// Empty without MIME.
    pub media_type: String,
    /// Whether a header tells cloud-init how to merge the part.
    pub merges: bool,
    /// The first line that is not blank, as it was written.
    pub opening: String,
    /// The first line that ends in CRLF, counted from zero. The last may be MIME's, and is left out.
    pub crlf_line: Option<usize>,
}

/// What text without MIME headers is taken for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Bare {
    /// A file that was named as a NodeConfig.
    NodeConfig,
    /// User data, which may be anyone's.
    ByContent,
}

pub fn unpack(origin: &str, bytes: &[u8], bare: Bare, problems: &mut Problems) -> Parts {
    let mut unpacker = Unpacker {
        parts: Parts::default(),
        problems,
        allowance: SIZE_LIMIT,
        foreign_allowance: SIZE_LIMIT,
    };
    let whole = Span {
        origin,
        first_line: 1,
        bytes,
    };
    unpacker.whole(whole, bare);
    unpacker.parts
}

#[derive(Clone, Copy)]
struct Span<'a> {
    origin: &'a str,
    first_line: usize,
    bytes: &'a [u8],
}

impl<'a> Span<'a> {
    fn lines(self) -> impl Iterator<Item = &'a [u8]> {
        self.bytes.split_inclusive(|&byte| byte == b'\n')
    }

    fn after(self, lines: usize) -> Self {
        let length: usize = self.lines().take(lines).map(<[u8]>::len).sum();
        Self {
            first_line: self.first_line + lines,
            bytes: &self.bytes[length..],
            ..self
        }
    }

    fn text(self) -> Text {
        Text {
            origin: self.origin.to_owned(),
            first_line: self.first_line,
            body: encoding::tidy(self.bytes),
        }
    }

    fn place(self) -> Place {
        Place::within(self.text()).down(0)
    }
}

#[derive(Default)]
struct Headers {
    content_type: String,
    transfer_encoding: String,
    merges: bool,
}

/// The headers and the body. They end at a blank line, or where that was forgotten.
fn split_headers(span: Span<'_>) -> (Headers, Span<'_>) {
    let mut fields: Vec<(String, String)> = Vec::new();
    let mut taken = 0;
    for line in span.lines() {
        let line = with_plain_spaces(&decode(line).0);
        let trimmed = line.trim();
        if trimmed.is_empty() {
            taken += 1;
            if fields.is_empty() {
                continue;
            }
            break;
        }
        let (name, value) = trimmed.split_once(':').unwrap_or_default();
        let name = name.trim_end().to_ascii_lowercase();
        let is_name = name.starts_with(|c: char| c.is_ascii_alphabetic())
            && name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-')
            && !["apiversion", "kind", "metadata", "spec"].contains(&name.as_str());
        match fields.last_mut() {
            _ if is_name => fields.push((name, value.trim().to_owned())),
            Some((_, folded)) if folded.ends_with(';') && trimmed.contains('=') => {
                folded.push_str(trimmed);
            }
            _ => break,
        }
        taken += 1;
    }
    let field = |name| fields.iter().find(|field| field.0 == name);
    let Some((_, content_type)) = field("content-type") else {
        return (Headers::default(), span);
    };
    let headers = Headers {
        content_type: content_type.clone(),
        transfer_encoding: field("content-transfer-encoding")
            .map(|field| field.1.to_ascii_lowercase())
            .unwrap_or_default(),
        merges: field("merge-type").or(field("x-merge-type")).is_some(),
    };
    (headers, span.after(taken))
}

pub fn runs_as_script(media_type: &str) -> bool {
    media_type.contains("shellscript") || media_type == "text/cloud-boothook"
}

fn is_cloud_inits(text: &str) -> bool {
    let mut marks = ["#cloud-", "#include", "## template"].into_iter();
    marks.any(|mark| text.trim_start().starts_with(mark))
}

/// Whether the text is a NodeConfig, rather than a script that writes one.
fn resembles_node_config(text: &str) -> bool {
    let opening = text.trim_start();
    if opening.starts_with("#!") || opening.starts_with("#cloud-boothook") {
        false
    } else if is_cloud_inits(text) {
        let mut lines = text.lines();
        lines.any(|line| line.starts_with("kind:") && line.contains("NodeConfig"))
    } else {
        text.contains("NodeConfig") || text.contains("node.eks.aws")
    }
}

struct Unpacker<'a> {
    parts: Parts,
    problems: &'a mut Problems,
    allowance: usize,
    /// Apart from ours, so that a large foreign part cannot stop the join.
    foreign_allowance: usize,
}

impl Unpacker<'_> {
    fn whole(&mut self, span: Span<'_>, bare: Bare) {
        let decoded = encoding::decode(span.bytes, &mut self.allowance);
        let Some((mut bytes, _)) = self.problems.accept(&Place::named(span.origin), decoded) else {
            return;
        };
        if !bytes.contains(&b'\n') {
            bytes
                .iter_mut()
                .filter(|byte| **byte == b'\r')
                .for_each(|byte| *byte = b'\n');
        }
        let span = Span {
            bytes: &bytes,
            ..span
        };
        if !split_headers(span).0.content_type.is_empty() {
            return self.entity(span, 0);
        }
        let text = span.text();
        let is_script = text.body.trim_start().starts_with("#!");
        if bare == Bare::NodeConfig && !is_script || resembles_node_config(&text.body) {
            // Both of us read a NodeConfig that stands under cloud-init's heading.
            if is_cloud_inits(&text.body) {
                self.keep_foreign(span, "", false);
            }
            self.parts.node_configs.push(text);
        } else {
            self.keep_foreign(span, "", false);
        }
    }

    fn entity(&mut self, span: Span<'_>, depth: usize) {
        let (headers, body) = split_headers(span);
        let content_type = mailparse::parse_content_type(&headers.content_type);
        let media_type = content_type.mimetype.trim_matches(['"', ' ']);
        if media_type.starts_with("multipart/") {
            if depth == NESTING_LIMIT {
                let message = format!("MIME is nested more than {depth} deep; flatten it");
                return self.problems.error(&span.place(), message);
            }
            let boundary = content_type.params.get("boundary");
            return self.multipart(span, body, boundary.map_or("", String::as_str), depth);
        }

        let ours = [NODE_CONFIG_TYPE, USER_DATA_TYPE].contains(&media_type);
        let allowance = match ours {
            true => &mut self.allowance,
            false => &mut self.foreign_allowance,
        };
        let decoded = match headers.transfer_encoding.as_str() {
            "quoted-printable" => unquote(body.bytes).map(|bytes| (bytes, true)),
            _ => encoding::decode(body.bytes, allowance),
        };
        let (bytes, moved) = match decoded {
            Ok(decoded) => decoded,
            Err(message) if ours => return self.problems.error(&body.place(), message),
            Err(message) => return self.problems.suspect(&body.place(), message),
        };
        let decoded_origin = format!("{} (decoded)", body.origin);
        let body = Span {
            origin: if moved { &decoded_origin } else { body.origin },
            first_line: if moved { 1 } else { body.first_line },
            bytes: &bytes,
        };
        match media_type {
            NODE_CONFIG_TYPE => self.parts.node_configs.push(body.text()),
            USER_DATA_TYPE => self.parts.settings.push(body.text()),
            _ => {
                self.doubt_type(span, media_type, &body.text().body);
                self.keep_foreign(body, media_type, headers.merges);
            }
        }
    }

    fn doubt_type(&mut self, span: Span<'_>, media_type: &str, body: &str) {
        let meant = if strsim::damerau_levenshtein(media_type, USER_DATA_TYPE) <= 5 {
            USER_DATA_TYPE
        } else if resembles_node_config(body) && !runs_as_script(media_type) {
            NODE_CONFIG_TYPE
        } else {
            return;
        };
        let message = format!("this part is ignored; did you mean `Content-Type: {meant}`?");
        self.problems.suspect(&span.place(), message);
    }

    fn multipart(&mut self, whole: Span<'_>, body: Span<'_>, boundary: &str, depth: usize) {
        let delimiter = format!("--{boundary}");
        // Each part's first line and its bytes.
        let mut parts: Vec<(usize, std::ops::Range<usize>)> = Vec::new();
        let (mut offset, mut open) = (0, false);
        for (index, line) in body.lines().enumerate() {
            offset += line.len();
            match decode(line).0.trim().strip_prefix(&delimiter) {
                // Parts after a closing boundary come from pasting two documents together.
                Some("") if !open && !parts.is_empty() => {
                    let message = "this part follows the closing boundary and is ignored; move that to the end";
                    self.problems.suspect(&body.after(index).place(), message);
                    break;
                }
                Some("") if !boundary.is_empty() => {
                    parts.push((body.first_line + index + 1, offset..offset));
                    open = true;
                }
                Some("--") => open = false,
                _ => {
                    if let Some((_, range)) = parts.last_mut().filter(|_| open) {
                        range.end = offset;
                    }
                }
            }
        }
        if parts.is_empty() {
            let message = match boundary {
                "" => "the multipart Content-Type names no boundary; add one".to_owned(),
                _ => format!(
                    "no line holds the boundary `{delimiter}`; make the header and the boundary lines agree"
                ),
            };
            let content = decode(body.bytes).0.to_lowercase();
            if content.contains(NODE_CONFIG_TYPE) || content.contains(USER_DATA_TYPE) {
                self.problems.error(&whole.place(), message);
            } else {
                self.problems.suspect(&whole.place(), message);
            }
        }
        for (index, (first_line, range)) in parts.into_iter().enumerate() {
            let origin = match depth {
                0 => format!("{}, part {}", whole.origin, index + 1),
                _ => format!("{}.{}", whole.origin, index + 1),
            };
            let part = Span {
                origin: &origin,
                first_line,
                bytes: &body.bytes[range],
            };
            self.entity(part, depth + 1);
        }
    }

    fn keep_foreign(&mut self, span: Span<'_>, media_type: &str, merges: bool) {
        let opening = span.lines().find(|line| !line.trim_ascii().is_empty());
        if let Some(opening) = opening {
            let mut lines = span
                .bytes
                .trim_ascii_end()
                .split_inclusive(|&byte| byte == b'\n');
            self.parts.foreign.push(Foreign {
                crlf_line: lines.position(|line| line.ends_with(b"\r\n")),
                text: Text {
                    body: with_plain_line_ends(&decode(span.bytes).0),
                    ..span.text()
                },
                media_type: media_type.to_owned(),
                merges,
                opening: decode(opening).0.into_owned(),
            });
        }
    }
}

fn unquote(body: &[u8]) -> Result<Vec<u8>, String> {
    let mail = [b"Content-Transfer-Encoding: quoted-printable\n\n", body].concat();
    mailparse::parse_mail(&mail)
        .and_then(|mail| mail.get_body_raw())
        .map_err(|error| format!("damaged quoted-printable text ({error}); encode it again"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn parts(text: &str) -> (Parts, Problems) {
        let mut problems = Problems::default();
        let parts = unpack("data", text.as_bytes(), Bare::ByContent, &mut problems);
        (parts, problems)
    }

    #[test]
    fn a_nested_part_knows_its_number_and_line() {
        let (parts, problems) = parts(
            "Content-Type: multipart/mixed;\n boundary=a\n\n--a\n\nplain\n--a\n\
             Content-Type: multipart/mixed; boundary=ab\n\n--ab\n\
             Content-Type: application/node.eks.aws\nkind: NodeConfig\n--ab--\n--a--\n",
        );
        assert!(problems.0.is_empty(), "{problems:?}");
        let expected = Text {
            origin: "data, part 2.1".into(),
            first_line: 12,
            body: "kind: NodeConfig\n".into(),
        };
        assert_eq!(parts.node_configs, [expected]);
    }

    #[test]
    fn a_script_that_writes_a_node_config_is_not_one() {
        for opening in ["#!/bin/bash", "#cloud-config", "#cloud-boothook"] {
            let (parts, _) = parts(&format!("{opening}\nx: |\n  kind: NodeConfig\n"));
            assert_eq!((parts.node_configs.len(), parts.foreign.len()), (0, 1));
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn no_foreign_part_disturbs_ours(foreign in "(?s).{0,200}", first in any::<bool>()) {
            let ours = "--edge\nContent-Type: application/node.eks.aws\n\nkind: NodeConfig\n";
            let foreign = format!("--edge\nContent-Type: text/x-shellscript\n{foreign}\n");
            let body = if first { foreign + ours } else { format!("{ours}{foreign}") };
            let (parts, problems) =
                parts(&format!("Content-Type: multipart/mixed; boundary=edge\n\n{body}"));
            prop_assert!(!problems.has_errors());
            prop_assert_eq!(parts.node_configs.len(), 1);
            prop_assert_eq!(&parts.node_configs[0].body, "kind: NodeConfig\n");
        }

        #[test]
        fn any_bytes_are_survived(bytes in prop::collection::vec(any::<u8>(), 0..200)) {
            let data = [b"Content-Type: multipart/mixed; boundary=b\n\n--b\n", &bytes[..]].concat();
            let parts = unpack("data", &data, Bare::ByContent, &mut Problems::default());
            prop_assert!(parts.node_configs.is_empty());
        }
    }
}
