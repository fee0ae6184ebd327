//! `validate` points at each mistake's line, without a network.

mod cloud_config;
mod habits;
mod indirect;
mod node_config;
mod scripts;

use serde_json::json;

use super::{NODE_CONFIG, SCRIPT, ca, case_folder, fragment, g4dn, mime, node_config};
use crate::node::{Node, Run};

fn validate(node: &Node, content: &str, format: &str) -> Run {
    node.write("/user-data", content);
    let run = node.run(&["validate", "/user-data", "--output", format]);
    assert!(node.metadata.requests().is_empty() && node.aws.calls().is_empty());
    run
}

const ERROR: &str = "error";
const WARNING: &str = "warning";
const CALL: &str = "/etc/eks/bootstrap.sh heron";

/// A script whose `lines` start on line 2.
fn script(lines: &str) -> String {
    format!("#!/bin/bash\n{lines}\n")
}

fn indented(text: &str, margin: &str) -> String {
    text.lines()
        .map(|line| format!("{margin}{line}\n"))
        .collect()
}

/// Asserts the one problem of each content: its severity, its line (0 for none) and some of its words.
#[track_caller]
fn finds<const N: usize>(cases: [(&str, u64, &str, String); N]) {
    let node = g4dn();
    let mut wrong = String::new();
    for (severity, line, words, content) in cases {
        let run = validate(&node, &content, "json");
        let report = run.json();
        let right = match report["problems"].as_array().unwrap().as_slice() {
            [problem] => {
                problem["severity"] == severity
                    && problem["line"].as_u64().unwrap_or(0) == line
                    && problem["message"].as_str().unwrap().contains(words)
            }
            _ => false,
        };
        if !right || run.code != Some(if severity == ERROR { 2 } else { 0 }) {
            wrong += &format!(
                "{content}\nwanted {severity} on line {line} with {words:?}, got {report}\n\n"
            );
        }
    }
    assert!(wrong.is_empty(), "{wrong}");
}

#[track_caller]
fn finds_nothing<const N: usize>(contents: [String; N]) {
    let node = g4dn();
    let mut wrong = String::new();
    for content in contents {
        let report = validate(&node, &content, "json").json();
        if report != json!({"valid": true, "problems": []}) {
            wrong += &format!("{content}\ngot {report}\n\n");
        }
    }
    assert!(wrong.is_empty(), "{wrong}");
}

#[test]
fn each_mistake_is_found_on_its_line() {
    let node = g4dn();
    let call =
        |rest: &str| format!("#!/bin/bash\nset -e\n/etc/eks/bootstrap.sh heron \\\n  {rest}\n");
    let taint = "kubelet:\n  config:\n    registerWithTaints:\n      - {key: a, effect: Never}";
    for (line, message, content) in [
        (
            10,
            "did you mean `flags`?",
            node_config("kubelet:\n  flag: []"),
        ),
        (9, "it belongs in spec.kubelet", node_config("flags: []")),
        (
            10,
            "did you mean `maxPods`?",
            node_config("kubelet:\n  config: {maxpods: 5}"),
        ),
        (
            10,
            "did you mean `FastImagePull`?",
            node_config("featureGates:\n  FastImagePul: true"),
        ),
        (10, "given twice", node_config("kubelet: {}\nkubelet: {}")),
        (
            7,
            "CA certificate",
            node_config("").replace(&ca(), "aGVsbG8="),
        ),
        (
            4,
            "spec.cluster.cidr is missing",
            node_config("").replace("cidr", "#"),
        ),
        (
            10,
            "may not label itself",
            node_config("kubelet:\n  flags: [--node-labels=kubernetes.io/role=gpu]"),
        ),
        (12, "is no effect", node_config(taint)),
        (
            10,
            "maxPodsExpression fails",
            node_config("kubelet:\n  maxPodsExpression: enis * 2"),
        ),
        (
            4,
            "did you mean --use-max-pods?",
            call("--use-maxpods=false"),
        ),
        (4, "counts as false", call("--use-max-pods True")),
        (4, "CA certificate", call("--b64-cluster-ca abc")),
        (
            4,
            "write it as key=value:NoSchedule",
            call("--kubelet-extra-args \"--node-labels=a=$B --register-with-taints=a=b\""),
        ),
        (3, "never closed", call("--kubelet-extra-args '--v=2")),
        (
            2,
            "cluster name is missing",
            "#!/bin/sh\n/etc/eks/bootstrap.sh --b64-cluster-ca $CA\n".into(),
        ),
        (
            3,
            "unknown flag",
            "#cloud-config\nruncmd:\n  - /etc/eks/bootstrap.sh heron --odd\n".into(),
        ),
        (
            9,
            "did you mean `Content-Type",
            mime(&[
                (SCRIPT, "#!/bin/sh\n/etc/eks/bootstrap.sh a"),
                ("text/yaml", &fragment("")),
            ])
            .replace("\n\n#!", "\n#!"),
        ),
        (
            2,
            "did you mean `bootstrap.prefix_delegation`?",
            "[bootstrap]\nprefix_delegaton = true\n".into(),
        ),
        (
            8,
            "unknown setting",
            mime(&[
                ("application/gpu-node-agent+toml", "[drain]\nodd = 1"),
                (NODE_CONFIG, &node_config("")),
            ]),
        ),
    ] {
        let report = validate(&node, &content, "json").exits(2).json();
        let [problem] = report["problems"].as_array().unwrap().as_slice() else {
            panic!("{message}: {report}");
        };
        assert!(
            problem["message"].as_str().unwrap().contains(message),
            "{message}: {report}"
        );
        assert_eq!(
            json!([report["valid"], problem["line"]]),
            json!([false, line]),
            "{message}"
        );
    }
}

#[test]
fn the_report_shows_the_line() {
    let user_data = mime(&[(NODE_CONFIG, &node_config("kubelet:\n  flag: []"))]);
    validate(&g4dn(), &user_data, "text")
        .exits(2)
        .says("error: /user-data, part 1, line 16: unknown field \"flag\" in spec.kubelet")
        .says("16 |     flag: []");
}

#[test]
fn ec2s_limit_applies_before_base64() {
    use base64::prelude::*;
    let node = g4dn();
    let of_size = |size| format!("{:#<size$}", node_config(""));
    validate(&node, &BASE64_STANDARD.encode(of_size(16384)), "text").exits(0);
    validate(&node, &of_size(16385), "text")
        .exits(2)
        .says("16 KiB");
}

#[test]
fn what_only_a_shell_or_another_tool_can_know_is_not_held_against_it() {
    let node = g4dn();
    let karpenter = std::fs::read_to_string(case_folder("b-karpenter").join("user-data")).unwrap();
    for content in [
        karpenter,
        node_config(""),
        fragment("kubelet: {config: {maxPods: 5}}"),
        "[drain]\nmax_seconds = 60\n".into(),
        "#!/bin/bash\n/etc/eks/bootstrap.sh ${name} $EXTRA --b64-cluster-ca \"$(cat /ca)\" --kubelet-extra-args \"$ARGS\"\n".into(),
        format!("#!/bin/bash\nexport DNS_CLUSTER_IP=fd00::a\n/etc/eks/bootstrap.sh a --ip-family ipv6 --b64-cluster-ca {} --apiserver-endpoint https://a.example\n", ca()),
    ] {
        validate(&node, &content, "text").exits(0);
    }
    validate(&node, "echo hello\n", "text")
        .exits(2)
        .says("no NodeConfig here");
}

#[test]
fn without_a_cluster_it_says_what_a_managed_node_group_does() {
    let words = "In a managed node group";
    let partial = mime(&[(NODE_CONFIG, &fragment("kubelet: {config: {maxPods: 5}}"))]);
    finds([
        (WARNING, 0, words, String::new()),
        (WARNING, 0, words, script("echo hello")),
        (WARNING, 0, "eks:DescribeNodegroup", partial),
        (
            WARNING,
            0,
            words,
            "#cloud-config\npackages: [htop]\n".into(),
        ),
        (
            ERROR,
            4,
            "spec.cluster.name is missing",
            node_config("").replace("name:", "#"),
        ),
    ]);
}

#[test]
fn an_unknown_health_reason_fails_validate_and_not_a_boot() {
    let settings = "[health]\nignore = [\n  'NvidiaXID63Error',\n  'ThermalSlowDown',\n]\n";
    let user_data = mime(&[
        ("application/gpu-node-agent+toml", settings),
        (NODE_CONFIG, &node_config("")),
    ]);
    let written = script(&format!(
        "cat >/etc/gpu-node-agent/config.d/a.toml <<E\n{settings}E\n{CALL}"
    ));
    let words = "the nearest is `ThermalSlowdown`";
    finds([
        (ERROR, 4, words, settings.into()),
        (ERROR, 10, words, user_data.clone()),
        (ERROR, 6, words, written),
    ]);
    super::init(&g4dn(), user_data).exits(0).says(words);
}

#[test]
fn what_cloud_init_would_not_run_is_named() {
    let parts = mime(&[(SCRIPT, &script(CALL))]);
    finds([
        (
            ERROR,
            1,
            "cloud-init ignores text",
            format!("# Joins.\n{}", script(CALL)),
        ),
        (
            ERROR,
            1,
            "MIME-Version",
            parts.replace("MIME-Version: 1.0\n", ""),
        ),
        (ERROR, 1, "before the first header", format!("\n{parts}")),
        (
            ERROR,
            7,
            "ignores a part of type",
            parts.replace("x-shellscript", "x-sh"),
        ),
        (ERROR, 5, "U+00A0", parts.replace(": text", ":\u{a0}text")),
        (
            WARNING,
            1,
            "byte-order mark",
            format!("\u{feff}{}", script(CALL)),
        ),
        (ERROR, 7, "no shebang", mime(&[(SCRIPT, CALL)])),
    ]);
}

#[test]
fn the_examples_in_the_docs_are_sound() {
    let page = include_str!("../../../../../docs/migration.md");
    let (_, example) = page.split_once("```yaml\n").unwrap();
    let (example, _) = example.split_once("```").unwrap();
    finds_nothing([example.replace("LS0tLS1CRUdJTi...", &ca())]);
}
