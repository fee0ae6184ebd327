//! NodeConfig that a script writes, or that needs a script to complete it.

use base64::prelude::*;

use super::{ERROR, WARNING, finds, finds_nothing, indented, script};
use crate::join::{NODE_CONFIG, SCRIPT, ca, fragment, mime, node_config};

const INIT: &str = "nodeadm init -c file:///root/node.yaml";

fn without_range() -> String {
    node_config("").replace("    cidr: 172.20.0.0/16\n", "")
}

/// The document starts on line 3.
fn written(document: &str) -> String {
    script(&format!(
        "cat >/root/node.yaml <<END\n{document}END\n{INIT}"
    ))
}

#[test]
fn a_node_config_is_checked_however_it_is_written() {
    let partial = without_range();
    let words = "spec.cluster.cidr is missing";
    let by = |opening: &str, body: &str, closing: &str| {
        script(&format!("{opening}\n{body}{closing}\n{INIT}"))
    };
    let encoded = BASE64_STANDARD.encode(&partial);
    finds([
        (ERROR, 2, "finds no NodeConfig", script("nodeadm init")),
        (ERROR, 6, words, written(&partial)),
        (
            ERROR,
            6,
            words,
            by("cat <<'END' >/root/node.yaml", &partial, "END"),
        ),
        (
            ERROR,
            6,
            words,
            by(
                "cat <<-END | sudo tee /root/node.yaml >/dev/null",
                &indented(&partial, "\t"),
                "\tEND",
            ),
        ),
        (
            ERROR,
            6,
            words,
            by(
                "tee /root/node.yaml << \"END\"",
                &indented(&partial, "  "),
                "END",
            ),
        ),
        (
            ERROR,
            6,
            words,
            by("f=/root/node.yaml; echo '", &partial, "' >$f"),
        ),
        (
            ERROR,
            6,
            words,
            by(
                "cat >/tmp/a <<END",
                &partial,
                "END\ninstall -m 600 /tmp/a /root/node.yaml",
            ),
        ),
        (
            ERROR,
            6,
            words,
            script(&format!(
                "cat >/etc/eks/nodeadm.d/a.yaml <<END\n{partial}END"
            )),
        ),
        (
            ERROR,
            4,
            words,
            script(&format!(
                "echo {encoded} | base64 -d >/root/node.yaml\n{INIT}"
            )),
        ),
        (
            ERROR,
            6,
            words,
            written(&partial.replace(&ca(), "$(cat /ca)")),
        ),
        (
            ERROR,
            12,
            "did you mean `flags`",
            written(&node_config("kubelet:\n  flag: [$A]")),
        ),
        (
            ERROR,
            12,
            "may not label itself",
            written(&node_config(
                "kubelet:\n  flags: ['--node-labels=a=$A,k8s.io/b=c']",
            )),
        ),
        (
            ERROR,
            10,
            "not a CIDR range",
            by(
                "range=ten; cat >/root/node.yaml <<END",
                &format!("{partial}    cidr: $range\n"),
                "END",
            ),
        ),
        (
            ERROR,
            10,
            "delimiter is quoted",
            by(
                "cat >/root/node.yaml <<'END'",
                &format!("{partial}    cidr: $range\n"),
                "END",
            ),
        ),
        (
            ERROR,
            3,
            "nothing here reads",
            written(&node_config(""))
                .replace(INIT, "")
                .replace("bash\n", "bash\n\n"),
        ),
        (
            WARNING,
            2,
            "nothing here writes /root/node.yaml",
            script(INIT),
        ),
    ]);
}

#[test]
fn what_the_instance_fills_in_is_not_held_against_it() {
    let partial = without_range();
    let computed = "kubelet:\n  maxPodsExpression: $E\n  config:\n    maxPods: $((2 * 9))\n    registerWithTaints:\n      - key: a\n        \
                    value: ${B}\n        effect: NoSchedule\nfeatureGates: {FastImagePull: $C}\ncontainerd:\n  config: |\n    oom_score = $D";
    let template = format!("{partial}    cidr: RANGE\n");
    let edited = |edit: &str| written(&template).replace(INIT, &format!("{edit}\n{INIT}"));
    finds_nothing([
        written(
            &node_config(computed)
                .replace(&ca(), "`cat /ca`")
                .replace("heron", "$NAME"),
        ),
        written(&format!("{partial}$(more_yaml)\n")),
        edited("sed -i \"s|RANGE|$range|\" /root/node.yaml"),
        edited("yq -i \".spec.cluster.cidr = $range\" /root/node.yaml"),
        script(&format!(
            "envsubst >/root/node.yaml <<'END'\n{partial}    cidr: ${{R}}\nEND\n{INIT}"
        )),
        script(&format!(
            "cat >/root/node.yaml <<END\n{partial}END\necho '    cidr: 10.0.0.0/16' >>/root/node.yaml\n{INIT}"
        )),
        script(&format!(
            "aws s3 cp s3://bucket/node.yaml /root/node.yaml\n{INIT}"
        )),
    ]);
}

#[test]
fn only_a_script_that_completes_a_node_config_excuses_it() {
    let beside = |lines: &str| mime(&[(NODE_CONFIG, &without_range()), (SCRIPT, &script(lines))]);
    let drop_in = |name: &str, spec: &str| {
        beside(&format!(
            "cat >/etc/eks/nodeadm.d/{name} <<END\n{}END",
            fragment(spec)
        ))
    };
    let words = "spec.cluster.cidr is missing";
    finds([
        (ERROR, 10, words, beside("echo nodeadm comes next")),
        (ERROR, 10, words, beside("nodeadm init")),
        (
            ERROR,
            10,
            words,
            drop_in("a.yaml", "kubelet: {flags: [--v=$V]}"),
        ),
        (
            WARNING,
            10,
            "unless a script",
            beside("curl https://a.example/more.sh | bash"),
        ),
    ]);
    finds_nothing([
        drop_in("a.yaml", "cluster:\n  cidr: $(find_range)"),
        beside("aws s3 sync s3://bucket/ /etc/eks/nodeadm.d/"),
    ]);
}
