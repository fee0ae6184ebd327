//! What cloud-init does with its parts of the user data, and in which order.
//!
//! The order is: boot hooks, `bootcmd`, `write_files`, the folders of `/var/lib/cloud/scripts`,
//! script parts, `runcmd`.

use super::habits;
use super::rehearsal::{Record, Rehearsal};
use crate::bootstrap::input::cloud_config::{self, CloudConfig};
use crate::bootstrap::input::encoding::SIZE_LIMIT;
use crate::bootstrap::input::traced::Traced;
use crate::bootstrap::input::user_data::{Foreign, Parts, runs_as_script};
use crate::bootstrap::problem::{At, Place, Problems, Severity, Text, odd_space};
use crate::text::{self, is_odd_space};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    BootHook,
    CloudConfig,
    Script,
    /// What it leads to cannot be seen from here.
    Indirect,
    Ignored,
}

/// The first characters decide, unless a media type is more definite than plain text or a script.
fn kind(media_type: &str, body: &str) -> Kind {
    const MARKS: [(&str, &str, Kind); 7] = [
        ("#cloud-config-", "text/cloud-config-", Kind::Indirect),
        ("#include", "text/x-include", Kind::Indirect),
        ("#part-handler", "text/part-handler", Kind::Indirect),
        ("#cloud-config", "text/cloud-config", Kind::CloudConfig),
        ("#cloud-boothook", "text/cloud-boothook", Kind::BootHook),
        ("#!", "text/x-shellscript", Kind::Script),
        ("", "", Kind::Ignored),
    ];
    let opening: String = body.trim_start().chars().take(20).collect();
    let by_content = MARKS
        .iter()
        .find(|mark| opening.to_lowercase().starts_with(mark.0));
    let by_type = MARKS.iter().find(|mark| media_type.starts_with(mark.1));
    let vague = ["", "text/plain", "text/x-shellscript", "text/jinja2"].contains(&media_type)
        || media_type.contains("gzip");
    let by_content = by_content.filter(|mark| vague && mark.2 != Kind::Ignored);
    by_content.or(by_type).map_or(Kind::Ignored, |mark| mark.2)
}

pub fn rehearse(parts: &Parts, problems: &mut Problems) -> Record {
    let (mut hooks, mut scripts) = (Vec::new(), Vec::new());
    let mut config = CloudConfig::default();
    let mut allowance = SIZE_LIMIT;
    let mut indirect = false;
    for part in &parts.foreign {
        let mut body = Traced::of(&part.text);
        let is_template = part.opening.starts_with("## template:");
        if is_template {
            body = cloud_config::without_jinja(&body);
        }
        match kind(&part.media_type, body.body()) {
            Kind::BootHook => {
                // cloud-init removes the heading, and the white space after it.
                let code = body
                    .body()
                    .trim_start()
                    .trim_start_matches("#cloud-boothook");
                require_shebang(code, &part.text, problems);
                hooks.push(body);
            }
            Kind::Script => {
                require_shebang(body.body(), &part.text, problems);
                if !is_template {
                    check_shebang(part, problems);
                }
                scripts.push(body);
            }
            Kind::CloudConfig => {
                let mut found = Problems::default();
                let later = cloud_config::parse(&body, &mut allowance, &mut found);
                // With every branch of a template at once, the YAML may well be unsound.
                if is_template && part.text.body.contains("{%") && !found.0.is_empty() {
                    indirect = true;
                } else {
                    problems.0.append(&mut found.0);
                }
                merge(&mut config, later, part.merges, problems);
            }
            Kind::Indirect => indirect = true,
            Kind::Ignored => {
                check_ignored(part, problems);
                // Its other faults are worth knowing before the second try.
                if part.text.body.contains("/etc/eks/bootstrap.sh") {
                    scripts.push(body);
                }
            }
        }
    }

    let mut rehearsal = Rehearsal::new(!parts.node_configs.is_empty(), problems);
    for hook in hooks
        .iter()
        .chain(config.bootcmd.as_ref().map(|list| &list.value))
    {
        rehearsal.script(hook);
    }
    rehearsal.install(&config.packages);
    for file in config.write_files.unwrap_or_default().value {
        rehearsal.write_file(file);
    }
    rehearsal.scripts_in(&["per-once", "per-boot", "per-instance"]);
    for script in scripts
        .iter()
        .chain(config.runcmd.as_ref().map(|list| &list.value))
    {
        rehearsal.script(script);
    }
    let mut record = rehearsal.finish();
    record.runs_unseen_code |= indirect;
    record
}

/// By default a later document's list replaces an earlier one's.
fn merge(config: &mut CloudConfig, later: CloudConfig, by_header: bool, problems: &mut Problems) {
    let appends = by_header || later.merges;
    let mut replaced = |key: &str, earlier: &Place, later: &Place| {
        let message = format!(
            "cloud-init drops this {key} for the one in {later}; join the two, or give that part a `merge_how`"
        );
        problems.suspect(earlier, message);
    };
    for (key, ours, theirs) in [
        ("bootcmd", &mut config.bootcmd, later.bootcmd),
        ("runcmd", &mut config.runcmd, later.runcmd),
    ] {
        match (ours, theirs) {
            (_, None) => {}
            (Some(ours), Some(theirs)) => {
                if !appends {
                    replaced(key, &ours.place, &theirs.place);
                }
                ours.value.append(&theirs.value);
            }
            (none, theirs) => *none = theirs,
        }
    }
    if let Some(At { value, place }) = later.write_files {
        if let Some(ours) = config.write_files.as_ref().filter(|_| !appends) {
            replaced("write_files", &ours.place, &place);
        }
        let ours = config
            .write_files
            .get_or_insert(At::new(Vec::new(), &place));
        ours.value.extend(value);
    }
    config.packages.extend(later.packages);
}

fn opening_place(text: &Text) -> Place {
    let blank_lines = text.body.lines().take_while(|line| line.trim().is_empty());
    Place::within(text.clone()).down(blank_lines.count())
}

fn require_shebang(code: &str, text: &Text, problems: &mut Problems) {
    let code = code.trim_start();
    if !code.is_empty() && !code.starts_with("#!") {
        let cause = "this has no shebang, so AL2023's cloud-init cannot run it";
        let found = habits::NO_SHEBANG.at(&opening_place(text), cause);
        problems.suspect(&found.place, found.message(""));
    }
}

fn check_shebang(part: &Foreign, problems: &mut Problems) {
    let Foreign { text, opening, .. } = part;
    let place = opening_place(text);
    if !opening.trim_start().starts_with("#!") {
        return;
    }
    if part.crlf_line == Some(0) {
        problems.warning(&place, "this script has CRLF line ends, and runs only because cloud-init converts them; save it with LF");
    } else if let Some(index) = part.crlf_line {
        let message = "this line ends in CRLF, which bash reads as part of it, and cloud-init converts only \
                       a script whose first line does too; save it with LF line ends";
        problems.suspect(&Place::within(text.clone()).down(index), message);
    } else if let Some(c) = opening.chars().find(|&c| is_odd_space(c)) {
        problems.error(&place, odd_space(c, "Linux"));
    } else if !text.body.starts_with("#!") {
        problems.warning(
            &place,
            "a shebang counts only at the very start of its script; remove the space before it",
        );
    }
}

fn check_ignored(part: &Foreign, problems: &mut Problems) {
    let place = opening_place(&part.text);
    let misnamed = part.opening.starts_with("#!") || part.opening.starts_with("#cloud-");
    if part.media_type.is_empty() {
        let message = "there is no NodeConfig here, and cloud-init ignores text that does not start with \
                       `#!`, `#cloud-config` or a MIME header; put one on the first line";
        // A boundary that is followed by stray text loses nothing.
        let severity = match part.text.first_line {
            1 => Severity::Error,
            _ => Severity::Warning,
        };
        problems.add(severity, &place, message);
    } else if misnamed && !part.text.body.contains("\nkind:") {
        let message = format!(
            "cloud-init ignores a part of type {:.60}; use text/x-shellscript or text/cloud-config",
            part.media_type
        );
        problems.suspect(&place, message);
    }
}

/// Forms of the whole that the agent forgives, and with which cloud-init runs nothing.
pub fn check_envelope(
    name: &str,
    given: &[u8],
    decoded: &[u8],
    parts: &Parts,
    record: &Record,
    problems: &mut Problems,
) {
    let is_cloud_inits = |part: &Foreign| {
        runs_as_script(&part.media_type) || kind(&part.media_type, &part.text.body) != Kind::Ignored
    };
    if !parts.foreign.iter().any(is_cloud_inits) {
        return;
    }
    let text = Text::new(name, text::decode(decoded).0);
    let start = Place::within(text.clone()).down(0);
    if encoding_rs::Encoding::for_bom(given).is_some() {
        let message = "cloud-init does not read user data that starts with a byte-order mark; \
                       unless your tools remove it, save this as plain UTF-8";
        problems.warning(&start, message);
    }
    if parts.foreign.iter().all(|part| part.media_type.is_empty()) {
        return;
    }
    // Where a NodeConfig does the joining, the node is only without its scripts.
    let severity = match record.joins.is_empty() {
        true => Severity::Warning,
        false => Severity::Suspect,
    };
    let lower = text.body.to_lowercase();
    if lower
        .find("mime-version:")
        .is_none_or(|offset| offset > 4096)
    {
        let message =
            "without the header `MIME-Version: 1.0`, cloud-init runs none of these parts; add it";
        problems.add(severity, &start, message);
    } else if text.body.starts_with(char::is_whitespace) {
        let message = "with white space before the first header, cloud-init runs none of these parts; remove it";
        problems.add(severity, &start, message);
    }
    for (index, line) in lower.lines().enumerate() {
        let odd = line.chars().find(|&c| is_odd_space(c));
        if let Some(c) =
            odd.filter(|_| line.starts_with("content-type:") && !line.contains("application/"))
        {
            problems.add(severity, &start.down(index), odd_space(c, "cloud-init"));
        }
    }
}
