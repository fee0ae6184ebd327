//! Calls of bootstrap.sh, wherever a script makes them, and what breaks them.

use super::{CALL, ERROR, WARNING, finds, finds_nothing, script};
use crate::join::{NODE_CONFIG, SCRIPT, ca, fragment, mime, node_config};

#[test]
fn a_broken_continuation_is_named_on_the_line_to_change() {
    let cut = |between: &str| script(&format!("{CALL}{between}  --use-max-pods false"));
    finds([
        (ERROR, 2, "does not end in a backslash", cut("\n")),
        (ERROR, 2, "\"--use-max-pods\" on line 4", cut("\n\n")),
        (ERROR, 2, "a space follows this backslash", cut(" \\ \n")),
        (ERROR, 2, "a space follows this backslash", cut("\\\t\n")),
        (
            ERROR,
            2,
            "a space follows this backslash",
            cut(" \\\u{a0}\n"),
        ),
        (
            ERROR,
            2,
            "a comment follows this backslash",
            cut(" \\ # why\n"),
        ),
        (ERROR, 2, "does not end in a backslash", cut(" # why \\\n")),
        (
            ERROR,
            3,
            "this blank line follows a backslash",
            cut(" \\\n\n"),
        ),
        (
            ERROR,
            3,
            "this comment follows a backslash",
            cut(" \\\n  # --ip-family ipv4 \\\n"),
        ),
        (
            ERROR,
            2,
            "backslash",
            script("/etc/eks/bootstrap.sh --use-max-pods false\n'heron'"),
        ),
        (
            ERROR,
            2,
            "backslash",
            script(&format!("{CALL}\n  $MORE_FLAGS")),
        ),
        (
            ERROR,
            2,
            "backslash",
            script(&format!("dnf install htop\n  -y\n{CALL}")),
        ),
        (
            ERROR,
            3,
            "\"sync\" is ignored",
            script(&format!("{CALL} \\\nsync")),
        ),
    ]);
    finds_nothing([
        script(&format!("{CALL} \\\n\nsync")),
        script(&format!("{CALL} \\ \nsync")),
        script(&format!("{CALL}\n  sync\n\"$HOOK\" now\n'/opt/my hook'")),
        script(&format!(
            "{CALL} --kubelet-extra-args '--v=4\n  --node-labels=a=b'"
        )),
        script(&format!(
            "flags=(\n  --use-max-pods false\n)\n{CALL} \"${{flags[@]}}\""
        )),
        script(&format!(
            "case $1 in\n  --odd) ;;\nesac\ncat <<E\n--odd\nE\n{CALL}"
        )),
    ]);
}

#[test]
fn a_no_break_space_is_named_where_bash_would_trip_on_it() {
    let pasted = |text: &str| text.replace('~', "\u{a0}");
    finds([
        (
            ERROR,
            2,
            "no-break space",
            script(&pasted("/etc/eks/bootstrap.sh~heron")),
        ),
        (
            ERROR,
            3,
            "U+00A0",
            script(&pasted(&format!("{CALL} \\\n~~--use-max-pods false"))),
        ),
        (
            ERROR,
            2,
            "U+00A0",
            script(&pasted(&format!("echo~hello\n{CALL}"))),
        ),
        (ERROR, 2, "U+00A0", script(&pasted(&format!("~\n{CALL}")))),
        (
            ERROR,
            2,
            "U+202F",
            script(&format!("set\u{202f}-e\n{CALL}")),
        ),
        (
            ERROR,
            1,
            "U+00A0",
            pasted(&format!("#!/bin/bash~-e\n{CALL}\n")),
        ),
    ]);
    finds_nothing([
        script(&pasted(&format!(
            "#~a~b\necho a~b\nlogger 'a~b'\n{CALL} --kubelet-extra-args '--v=2~--max-pods=9'"
        ))),
        node_config("kubelet:\n  flags:\n    - --v=2").replace(' ', "\u{a0}"),
    ]);
}

#[test]
fn a_call_is_followed_through_variables_functions_and_files() {
    let taint = "--register-with-taints=a=b";
    let words = "write it as key=value:NoSchedule";
    let flag = format!("--kubelet-extra-args {taint}");
    let profile = format!(
        "echo 'KUBELET_EXTRA_ARGS={taint}' >/etc/a.sh\nsed -i '/^set -o errexit/a source /etc/a.sh' /etc/eks/bootstrap.sh\n{CALL}"
    );
    let wrapped = format!(
        "mv /etc/eks/bootstrap.sh /etc/eks/real.sh\ncat >/etc/eks/bootstrap.sh <<'E'\n#!/bin/sh\n/etc/eks/real.sh \"$@\"\nE\n{CALL} {flag}"
    );
    let unit =
        format!("cat >/etc/systemd/system/join.service <<E\n[Service]\nExecStart={CALL} {flag}\nE");
    finds([
        (
            ERROR,
            4,
            words,
            script(&format!(
                "A=--v=2\nA+=' {taint}'\n{CALL} --kubelet-extra-args \"$A\""
            )),
        ),
        (ERROR, 3, words, script(&format!("A='{flag}'\n{CALL} $A"))),
        (
            ERROR,
            2,
            words,
            script(&format!("export KUBELET_EXTRA_ARGS={taint}\n{CALL}")),
        ),
        (
            ERROR,
            2,
            words,
            script(&format!(
                "KUBELET_EXTRA_ARGS={taint} sudo -E timeout 60 bash -x {CALL}"
            )),
        ),
        (
            ERROR,
            3,
            words,
            script(&format!(
                "again() {{ until \"$@\"; do sleep 1; done; }}\nagain {CALL} {flag}"
            )),
        ),
        (
            ERROR,
            2,
            words,
            script(&format!(
                "cd /etc/eks; ./bootstrap.sh heron {flag} 2>&1 | tee /var/log/a"
            )),
        ),
        (
            ERROR,
            2,
            words,
            script(&format!("gpu-node-agent bootstrap heron {flag}")),
        ),
        (ERROR, 2, words, script(&profile)),
        (ERROR, 7, words, script(&wrapped)),
        (ERROR, 4, words, script(&unit)),
        (
            ERROR,
            3,
            words,
            format!("#cloud-boothook\n#!/bin/sh\n{CALL} {flag}\n"),
        ),
    ]);
    finds_nothing([
        script(&format!("KUBELET_EXTRA_ARGS={taint}\n{CALL}")),
        script(&format!(
            "A=maybe\nif [ -e /b ]; then A=true; fi\n{CALL} --use-max-pods $A"
        )),
        script(&format!(
            "{CALL} --service-$FAMILY-cidr $RANGE ${{ID:+--cluster-id \"$ID\"}}"
        )),
        script(&format!("{CALL}\nexit\n{CALL} --odd\nit's a payload")),
        script(&format!("eval \"a='$(rest)\"\n{CALL}")),
    ]);
}

#[test]
fn a_script_that_bash_stops_reading_is_an_error() {
    finds([
        (
            ERROR,
            2,
            "`if` here is never closed",
            script(&format!("if true; then\n{CALL}")),
        ),
        (
            ERROR,
            3,
            "does not expect `fi`",
            script(&format!("{CALL}\nfi")),
        ),
        (
            ERROR,
            4,
            "does not end the heredoc",
            script(&format!("cat >/a <<-E\n  b\n  E\n{CALL}")),
        ),
    ]);
}

#[test]
fn a_call_and_a_node_config_are_judged_together() {
    let both = |call: &str, config: &str| mime(&[(SCRIPT, &script(call)), (NODE_CONFIG, config)]);
    finds([
        (WARNING, 8, "leftover", both(CALL, &node_config(""))),
        (
            ERROR,
            8,
            "CA certificate",
            both(
                &format!("{CALL} --b64-cluster-ca stale"),
                &fragment(&format!("cluster: {{certificateAuthority: {}}}", ca())),
            ),
        ),
        (
            ERROR,
            16,
            "unknown field",
            both(CALL, &fragment("kubelt: {}")),
        ),
    ]);
    finds_nothing([both(CALL, &fragment("cluster: {name: heron}"))]);
}

#[test]
fn a_script_that_grows_without_bound_is_given_up_on() {
    let doubling = "a=$a$a$a$a\n".repeat(40);
    let calls: String = (0..30)
        .map(|n| format!("f{n}() {{ f{0}; f{0}; }}\n", n + 1))
        .collect();
    finds([
        (
            WARNING,
            0,
            "only their start",
            script(&format!("{CALL}\na=b\n{doubling}")),
        ),
        (
            WARNING,
            0,
            "only their start",
            script(&format!("{CALL}\n{calls}f0")),
        ),
    ]);
}
