//! The habits of `docs/migration.md`, and their near relations that work.

use super::{CALL, ERROR, WARNING, finds, finds_nothing, g4dn, script, validate};
use crate::join::{NODE_CONFIG, SCRIPT, mime, node_config};

/// `lines` start on line 2, and the call follows.
fn before_call(lines: &str) -> String {
    script(&format!("{lines}\n{CALL}"))
}

/// `lines` start on line 8.
fn beside_node_config(lines: &str) -> String {
    mime(&[(SCRIPT, &script(lines)), (NODE_CONFIG, &node_config(""))])
}

#[test]
fn every_habit_in_the_guide_is_named_with_its_line_and_replacement() {
    let examples = [
        (
            2,
            before_call("pods=$(/etc/eks/max-pods-calculator.sh --instance-type-from-imds)"),
        ),
        (
            2,
            before_call("echo 'g9.large 50' >>/etc/eks/eni-max-pods.txt"),
        ),
        (
            2,
            before_call("sed -i 's/^MAX_PODS=.*/MAX_PODS=9/' /etc/eks/bootstrap.sh"),
        ),
        (
            4,
            before_call(
                "cat >/etc/systemd/system/kubelet.service.d/a.conf <<E\n[Service]\nEnvironment=KUBELET_EXTRA_ARGS=-v=4\nE",
            ),
        ),
        (
            2,
            before_call("sed -i s/true/false/ /etc/eks/containerd/containerd-config.toml"),
        ),
        (2, before_call("sed -i s/a/b/ /var/lib/kubelet/kubeconfig")),
        (2, before_call("systemctl restart sandbox-image")),
        (
            2,
            before_call("/usr/bin/aws-iam-authenticator token -i heron"),
        ),
        (2, before_call("bash /etc/eks/bootstrap-gpu.sh")),
        (2, before_call("echo {} | sudo tee /etc/docker/daemon.json")),
        (2, before_call("sudo amazon-linux-extras install -y lustre")),
        (
            2,
            before_call("sed -i s/a/b/ /etc/eks/containerd/kubelet-containerd.service"),
        ),
        (
            2,
            before_call("registry=`/etc/eks/get-ecr-uri.sh us-west-2 amazonaws.com`"),
        ),
        (
            3,
            script(&format!(
                "# Another tool joins with: {CALL}\nexport USE_MAX_PODS=false"
            )),
        ),
        (
            7,
            mime(&[("text/cloud-boothook", "sync"), (SCRIPT, &script(CALL))]),
        ),
        (
            8,
            beside_node_config("systemctl restart nodeadm-run.service"),
        ),
        (
            9,
            beside_node_config(
                "systemctl start kubelet\nuntil kubectl get node $HOSTNAME; do sleep 1; done",
            ),
        ),
        (
            8,
            beside_node_config("jq .spec /run/eks/nodeadm/config.json"),
        ),
        (8, beside_node_config("nodeadm config check")),
        (
            8,
            beside_node_config("sed -i s/a/b/ /etc/kubernetes/kubelet/kubelet-config.json"),
        ),
    ];
    let link = regex_lite::Regex::new(r"\[([^]]*)\]\([^)]*\)").unwrap();
    let page = link.replace_all(include_str!("../../../../../docs/migration.md"), "$1");
    let rows = page.split("| Habit | Replacement |").skip(1);
    let rows = rows.flat_map(|table| table.lines().skip(2).take_while(|row| !row.is_empty()));
    let replacements: Vec<_> = rows
        .map(|row| row.split('|').nth(2).unwrap().trim())
        .collect();
    assert_eq!(replacements.len(), examples.len());

    let node = g4dn();
    for ((line, content), replacement) in examples.iter().zip(replacements) {
        let report = validate(&node, content, "json").json();
        let mut placed = report["problems"].as_array().unwrap().clone();
        placed.retain(|problem| !problem["line"].is_null());
        assert_eq!(placed.len(), 1, "{content}{report}");
        assert_eq!(placed[0]["line"], *line, "{content}{report}");
        assert!(
            placed[0]["message"]
                .as_str()
                .unwrap()
                .ends_with(replacement),
            "{report}"
        );
    }
}

#[test]
fn a_habit_is_found_however_it_is_spelt() {
    let absent = "has no /etc/eks/containerd/containerd-config.toml";
    let unit = "cat >/etc/systemd/system/warm.service <<E\n[Unit]\nAfter=network.target nodeadm-run.service\nE";
    let pause = "echo 'sandbox_image = \"1.dkr.ecr.us-west-2.amazonaws.com/pause\"' >/etc/containerd/config.d/a.toml";
    let provider = "f=/etc/eks/image-credential-provider/config.json\ncp /opt/mine.json $f";
    finds([
        (
            ERROR,
            3,
            absent,
            before_call("dir=/etc/eks/containerd\nsed -i s/a/b/ \"${dir}/containerd-config.toml\""),
        ),
        (
            ERROR,
            2,
            absent,
            before_call("cd /etc/eks && cp containerd/containerd-config.toml /tmp/a"),
        ),
        (
            ERROR,
            2,
            absent,
            before_call(
                "edit() { perl -pi -e s/a/b/ \"$1\"; }; edit /etc/eks/containerd/containerd-config.toml",
            ),
        ),
        (
            ERROR,
            2,
            absent,
            before_call("sudo bash -c 'grep a </etc/eks/containerd/containerd-config.toml'"),
        ),
        (
            ERROR,
            2,
            absent,
            script(&format!(
                "{CALL} --containerd-config-file /etc/eks/containerd/containerd-config.toml"
            )),
        ),
        (
            ERROR,
            3,
            "10-kubelet-args.conf",
            script(&format!(
                "{CALL}\nsed -i s/a/b/ /etc/systemd/system/kubelet.service.d/10-kubelet-args.conf"
            )),
        ),
        (
            ERROR,
            2,
            "KUBELET_EXTRA_ARGS",
            before_call("printf 'KUBELET_EXTRA_ARGS=%s\\n' -v=4 >/etc/sysconfig/kubelet"),
        ),
        (
            ERROR,
            2,
            "nothing to patch",
            before_call("sed -i -e '2i A=1' -e '/^CONTAINER_RUNTIME=/d' /etc/eks/bootstrap.sh"),
        ),
        (
            ERROR,
            2,
            "nothing to patch",
            before_call("sed -i '400i A=1' /etc/eks/bootstrap.sh"),
        ),
        (
            WARNING,
            2,
            "probably finds nothing",
            before_call("patch /etc/eks/bootstrap.sh /opt/mine.diff"),
        ),
        (
            WARNING,
            2,
            "too late to set USE_MAX_PODS",
            before_call("echo export USE_MAX_PODS=false >>/etc/eks/bootstrap.sh"),
        ),
        (ERROR, 3, "overwrites this edit", before_call(provider)),
        (
            ERROR,
            9,
            "overwrites this edit",
            beside_node_config(&format!("{provider}\nnodeadm init")),
        ),
        (WARNING, 2, "private ECR", before_call(pause)),
        (
            WARNING,
            12,
            "private ECR",
            node_config(
                "containerd:\n  config: |\n    [plugins.cri]\n    sandbox_image = '1.dkr.ecr.us-west-2.amazonaws.com/pause'",
            ),
        ),
        (WARNING, 10, "After= cannot work", beside_node_config(unit)),
        (
            WARNING,
            8,
            "gpu-node-agent-run",
            beside_node_config("echo >/etc/systemd/system/nodeadm-run.service.d/a.conf"),
        ),
        (
            ERROR,
            8,
            "waits for kubelet",
            beside_node_config("while ! curl -s localhost:10248/healthz; do sleep 1; done"),
        ),
    ]);
}

#[test]
fn a_leftover_is_an_error_only_where_it_ends_the_script() {
    let docker = "systemctl restart docker";
    let edit = "sed -i s/a/b/ /etc/eks/containerd/containerd-config.toml";
    let plain = "on this image. Replacement";
    finds([
        (WARNING, 2, plain, before_call(docker)),
        (
            ERROR,
            3,
            "`set -e` will end the script here, before any join",
            before_call(&format!("set -e\n{docker}")),
        ),
        (
            ERROR,
            2,
            "`set -e` will end",
            before_call(docker).replace("bash", "bash -xe"),
        ),
        (
            ERROR,
            3,
            "`set -e` will end",
            before_call("set -euo pipefail\ndocker ps | wc -l"),
        ),
        (
            WARNING,
            3,
            "has no docker. ",
            before_call("set -e\ndocker ps | wc -l"),
        ),
        (
            WARNING,
            3,
            plain,
            before_call(&format!("set -o errexit\n{docker} || true")),
        ),
        (
            WARNING,
            4,
            plain,
            before_call(&format!("set -e\nset +e\n{docker}")),
        ),
        (
            WARNING,
            3,
            "if it gets here",
            before_call(&format!("set -e\nif [ -n \"$A\" ]; then {edit}; fi")),
        ),
        (
            WARNING,
            2,
            "containerd-config.toml",
            before_call(&format!("{edit} || true")),
        ),
        (
            ERROR,
            3,
            "`set -e` will end",
            before_call(&format!("set -e\n{edit}")),
        ),
        (
            ERROR,
            3,
            "`set -e` will end",
            before_call("set -e\nn=$(/etc/eks/max-pods-calculator.sh)"),
        ),
        (
            ERROR,
            3,
            "calculator.sh. ",
            before_call("set -e\nexport n=$(/etc/eks/max-pods-calculator.sh)"),
        ),
        (
            WARNING,
            4,
            "`set -e` will end",
            script(&format!("set -e\n{CALL}\n{docker}")),
        ),
        (
            ERROR,
            4,
            "`set -e` will end",
            script(&format!("set -e\n{CALL}\n{docker}\nsysctl -p")),
        ),
    ]);
}

#[test]
fn mentions_and_habits_that_work_are_left_alone() {
    let own_unit = "cat >/etc/systemd/system/kubelet.service.d/a.conf <<'E'\n[Service]\n\
                    Environment=KUBELET_EXTRA_ARGS=-v=4\nExecStart=\nExecStart=/usr/bin/kubelet $KUBELET_EXTRA_ARGS\nE";
    finds_nothing([
        before_call("# sed -i s/a/b/ /etc/eks/bootstrap.sh\ntrue # amazon-linux-extras"),
        before_call(
            "echo no docker, and no /etc/eks/eni-max-pods.txt; logger /etc/docker/daemon.json",
        ),
        before_call("cat >/etc/motd <<E\nsystemctl restart docker\n/etc/eks/bootstrap.sh --odd\nE"),
        before_call(
            "test -f /etc/docker/daemon.json; command -v docker; rm -f /etc/eks/eni-max-pods.txt",
        ),
        before_call(
            "sed -i '/^set -o errexit/a\\\\nsource /etc/profile.d/mine.sh' /etc/eks/bootstrap.sh",
        ),
        before_call("echo 'sysctl -p' >>/etc/eks/bootstrap.sh"),
        before_call("set -e\ndnf install -y docker\nsystemctl start docker\ndocker ps"),
        before_call(
            "curl -o /etc/eks/max-pods-calculator.sh https://a.example\n/etc/eks/max-pods-calculator.sh",
        ),
        before_call(
            "f=/etc/eks/containerd/containerd-config.toml\necho 'oom_score = 1' >>$f\nsed -i s/1/2/ $f",
        ),
        before_call(
            "nvidia-ctk runtime configure --runtime=containerd\nsed -i s/a/b/ /etc/containerd/config.toml",
        ),
        before_call("sed -i s/a/b/ /etc/kubernetes/kubelet/kubelet-config.json"),
        before_call(own_unit),
        script(&format!(
            "{CALL}\nsed -i s/a/b/ /var/lib/kubelet/kubeconfig\nuntil kubectl get nodes; do :; done"
        )),
        beside_node_config("sed -i s/a/b/ /etc/eks/image-credential-provider/config.json"),
        beside_node_config("systemctl disable --now nodeadm-run\nsystemctl restart kubelet"),
        beside_node_config("(until kubectl get nodes; do sleep 1; done) &"),
        beside_node_config("nodeadm init --config-cache /run/eks/nodeadm/config.json"),
    ]);
}
