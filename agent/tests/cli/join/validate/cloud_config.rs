//! cloud-config's commands and files are checked like any others.

use std::io::Write;

use base64::prelude::*;

use super::{CALL, ERROR, WARNING, finds, finds_nothing, indented, script};
use crate::join::{mime, node_config};

const TYPE: &str = "text/cloud-config";

/// `lines` start on line 2.
fn config(lines: &str) -> String {
    format!("#cloud-config\n{lines}\n")
}

/// The content starts on line 5.
fn file(path: &str, content: &str, more: &str) -> String {
    config(&format!(
        "write_files:\n- path: {path}\n  content: |\n{}{more}",
        indented(content, "    ")
    ))
}

#[test]
fn commands_are_checked_in_every_form() {
    let words = "unknown flag \"--odd\"";
    finds([
        (ERROR, 3, words, config(&format!("runcmd:\n- {CALL} --odd"))),
        (
            ERROR,
            2,
            words,
            config("bootcmd: [[/etc/eks/bootstrap.sh, heron, --odd]]"),
        ),
        (
            ERROR,
            5,
            words,
            config("runcmd:\n- - /etc/eks/bootstrap.sh\n  - heron\n  - --odd"),
        ),
        (
            ERROR,
            3,
            words,
            config(&format!("runcmd:\n- [sh, -c, '{CALL} --odd']")),
        ),
        (
            ERROR,
            6,
            words,
            config(&format!("runcmd:\n- |\n  sync\n  {CALL} \\\n    --odd")),
        ),
        (
            ERROR,
            3,
            words,
            config(&format!("runcmd:\n- \"{CALL}\n  --odd\"")),
        ),
        (
            ERROR,
            4,
            words,
            config(&format!("runcmd:\n- A=--odd\n- {CALL} $A")),
        ),
        (
            ERROR,
            8,
            words,
            mime(&[(TYPE, &format!("runcmd:\n- {CALL} --odd"))]),
        ),
        (
            ERROR,
            4,
            words,
            format!(
                "## template: jinja\n{}",
                config("runcmd:\n- [/etc/eks/bootstrap.sh, {{ v1.region }}, --odd]")
            ),
        ),
        (
            ERROR,
            3,
            "\"True\", which counts as false",
            config("runcmd:\n- [/etc/eks/bootstrap.sh, a, --use-max-pods, true]"),
        ),
        (
            ERROR,
            4,
            "`set -e` will end",
            config(&format!(
                "runcmd:\n- set -e\n- [service, docker, restart]\n- {CALL}"
            )),
        ),
        (
            ERROR,
            3,
            "backslash",
            config(&format!("runcmd:\n- {CALL}\n- --use-max-pods false")),
        ),
    ]);
    finds_nothing([
        config(
            "runcmd:\n- [/etc/eks/bootstrap.sh, heron, --kubelet-extra-args, --v=2 --max-pods=9, --use-max-pods, false]",
        ),
        config(&format!(
            "runcmd:\n- >-\n  {CALL}\n  --use-max-pods false\n-\n- [echo, /etc/eks/bootstrap.sh, --odd]"
        )),
        config(&format!(
            "packages: [docker]\nwrite_files:\nruncmd:\n- systemctl start docker\n- {CALL}"
        )),
        config(&format!("runcmd: [\n/bin/true,\n'{CALL}'\n]")),
        config(&format!("runcmd:\n- '{CALL}\n--use-max-pods false'")),
    ]);
}

#[test]
fn what_cloud_init_would_drop_is_an_error() {
    let runs = config(&format!("runcmd:\n- {CALL}"));
    let merged = config("merge_how: list(append)+dict(recurse_array)\nruncmd: [sync]");
    finds([
        (
            ERROR,
            4,
            "runs none of the list",
            format!("{runs}- echo state: done\n"),
        ),
        (
            ERROR,
            2,
            "must be a list",
            config(&format!("runcmd: {CALL}")),
        ),
        (
            ERROR,
            2,
            "did you mean `runcmd`",
            runs.replace("runcmd", "run_cmd"),
        ),
        (
            ERROR,
            3,
            "cannot read this as YAML",
            format!("{runs}\t- sync\n"),
        ),
        (
            ERROR,
            3,
            "U+00A0",
            runs.replace("- ", "\u{a0}\u{a0}-\u{a0}"),
        ),
        (
            ERROR,
            8,
            "drops this runcmd",
            mime(&[(TYPE, &runs), (TYPE, &config("runcmd: [sync]"))]),
        ),
    ]);
    finds_nothing([mime(&[(TYPE, &runs), (TYPE, &merged)])]);
}

#[test]
fn written_files_are_checked_by_what_reads_them() {
    let odd = script(&format!("{CALL} --odd"));
    let call = format!("runcmd: [{CALL}]");
    finds([
        (
            ERROR,
            6,
            "unknown flag",
            file("/opt/a", &odd, "  permissions: 0755\nruncmd: [/opt/a]"),
        ),
        (
            ERROR,
            6,
            "unknown flag",
            file(
                "/var/lib/cloud/scripts/per-boot/a",
                &odd,
                "  permissions: '755'",
            ),
        ),
        (
            ERROR,
            7,
            "not executable",
            file("/opt/a", &script(CALL), "runcmd: [/opt/a]"),
        ),
        (
            ERROR,
            13,
            "unknown field",
            file("/etc/eks/nodeadm.d/a.yaml", &node_config("odd: 1"), ""),
        ),
        (
            ERROR,
            6,
            "unknown setting",
            file("/etc/gpu-node-agent/config.toml", "[drain]\nodd = 1", &call),
        ),
        (
            ERROR,
            6,
            "not valid TOML",
            file(
                "/etc/containerd/config.d/a.toml",
                "version = 2\n[debug",
                &call,
            ),
        ),
        (
            WARNING,
            3,
            "daemon.json",
            file("/etc/docker/daemon.json", "{}", &call),
        ),
    ]);
    finds_nothing([
        file("/opt/a", &script(CALL), "runcmd: [bash /opt/a]"),
        file("/opt/a", &script(CALL), "runcmd: [chmod +x /opt/a, /opt/a]"),
        file(
            "/root/a.yaml",
            &node_config(""),
            "runcmd: [nodeadm init --config-source=file:///root/a.yaml]",
        ),
    ]);
}

#[test]
fn every_encoding_of_a_file_is_undone() {
    let content = node_config("odd: 1");
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(content.as_bytes()).unwrap();
    let (plain, packed) = (
        BASE64_STANDARD.encode(content),
        BASE64_STANDARD.encode(encoder.finish().unwrap()),
    );
    let encoded = |encoding: &str, content: &str| {
        config(&format!(
            "write_files:\n- path: /etc/eks/nodeadm.d/a.yaml\n  encoding: {encoding}\n  content: {content}"
        ))
    };
    finds([
        (ERROR, 9, "unknown field", encoded("b64", &plain)),
        (
            ERROR,
            9,
            "unknown field",
            encoded("Base64", &format!("|\n    {plain}")),
        ),
        (ERROR, 9, "unknown field", encoded("gz+b64", &packed)),
        (
            ERROR,
            9,
            "unknown field",
            encoded("gzip", &format!("!!binary |\n    {packed}")),
        ),
        (ERROR, 5, "damaged gzip", encoded("gzip+base64", &plain)),
        (ERROR, 5, "not valid base64", encoded("b64", "a")),
    ]);
}
