//! Scripts that come to a habit, or to the call, by a detour.

use super::{CALL, ERROR, WARNING, finds, finds_nothing, script, validate};
use crate::join::g4dn;

fn before_the_call(line: &str) -> String {
    script(&format!("set -e\n{line}\n{CALL}"))
}

#[test]
fn a_habit_behind_a_guard_or_in_a_loop_is_a_warning_and_one_after_cd_an_error() {
    let (docker, table) = ("daemon.json", "eni-max-pods.txt");
    finds([
        (
            WARNING,
            3,
            docker,
            before_the_call(
                "f() { [ -f /etc/docker/daemon.json ] || return 0; jq . /etc/docker/daemon.json; }; f",
            ),
        ),
        (
            WARNING,
            3,
            "amazon-linux-extras",
            before_the_call("if command -v dnf; then exit 0; fi; amazon-linux-extras install a"),
        ),
        (
            ERROR,
            3,
            "amazon-linux-extras",
            before_the_call("id || exit 1; amazon-linux-extras install a"),
        ),
        (
            WARNING,
            3,
            table,
            before_the_call("for f in /etc/hosts /etc/eks/eni-max-pods.txt; do grep a $f; done"),
        ),
        (
            ERROR,
            3,
            table,
            before_the_call("cd /etc/eks; grep g5 eni-max-pods.txt"),
        ),
    ]);
}

#[test]
fn what_a_script_brings_itself_is_not_missed() {
    let named = |line: &str| script(&format!("N=''\n{line}\n/etc/eks/bootstrap.sh \"$N\""));
    finds_nothing([
        before_the_call(
            "cd /etc/eks; wget https://a.example/max-pods-calculator.sh; ./max-pods-calculator.sh",
        ),
        before_the_call(
            "cd /usr/local/bin; curl -O https://a.example/aws-iam-authenticator; aws-iam-authenticator help",
        ),
        before_the_call("for p in jq docker; do dnf -y install $p; done; systemctl start docker"),
        format!(
            "#cloud-config\npackages: [[docker, '25']]\nruncmd: [systemctl start docker, {CALL}]\n"
        ),
        named("source /etc/cluster.env"),
        named("eval \"$(aws ssm get-parameter --name a)\""),
        named(": \"${N:=heron}\""),
        named("printf -v N %s heron"),
    ]);
}

#[test]
fn a_wrapped_call_is_checked() {
    let call = format!("{CALL} --use-max-pods True");
    let wrapped = [
        "systemd-run --wait {}",
        "stdbuf -oL {}",
        "su -c '{}'",
        "bash -o errexit {}",
        "bash +x {}",
    ];
    finds(wrapped.map(|line| {
        (
            ERROR,
            2,
            "counts as false",
            script(&line.replace("{}", &call)),
        )
    }));
}

/// cloud-init converts a script's line ends if its first line has CRLF, and not otherwise.
#[test]
fn only_a_mixture_of_line_ends_is_a_mistake() {
    let windows = before_the_call("id").replace('\n', "\r\n");
    finds([
        (ERROR, 2, "CRLF", windows.replacen('\r', "", 1)),
        (WARNING, 1, "CRLF", windows),
    ]);
}

#[test]
fn a_script_that_multiplies_its_text_is_given_up_on() {
    let doubling = "cat /f /f >/g; cat /g /g >/f\n".repeat(14);
    let run = validate(
        &g4dn(),
        &script(&format!("{CALL}\necho >/f\n{doubling}")),
        "json",
    );
    assert_eq!(run.exits(0).json()["problems"][0]["severity"], WARNING);
}
