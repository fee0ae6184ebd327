//! The installed bootstrap.sh, with the lines that user data adds to it.

use stand_ins::Instance;

use super::BINARY;
use crate::node::{AGENT, Node, Run};

const SCRIPT: &str = "/etc/eks/bootstrap.sh";
const ENDPOINT: &str = "https://heron.eks.example";

/// A node whose EKS knows the cluster, with `lines` appended to its script.
fn appended(lines: &str) -> Node {
    let node = Node::new(Instance {
        describe_cluster: Some(serde_json::json!({
            "name": "heron",
            "status": "ACTIVE",
            "endpoint": ENDPOINT,
            "certificateAuthority": {"data": crate::join::ca()},
            "kubernetesNetworkConfig": {"ipFamily": "ipv4", "serviceIpv4Cidr": "172.20.0.0/16"},
        })),
        ..Instance::default()
    });
    node.instance.write_machine(node.root()).unwrap();
    node.run(&["install"]).exits(0);
    node.write(SCRIPT, node.read(SCRIPT).replace(BINARY, AGENT) + lines);
    node
}

fn call(node: &Node, arguments: &[&str]) -> Run {
    Run::of(
        node.command_for("bash")
            .arg(node.path(SCRIPT))
            .args(arguments),
    )
}

#[test]
fn appended_lines_run_after_a_join_and_after_nothing_else() {
    let node = appended("test -s \"$GPU_NODE_AGENT_ROOT/var/lib/kubelet/kubeconfig\"\necho ran\n");
    assert_eq!(call(&node, &["heron"]).exits(0).stdout, "ran\n");
    for (arguments, code) in [
        (&["heron", "--ip-family", "ipv5"][..], 2),
        (&["heron", "--dry-run"], 0),
        (&["--help"], 0),
    ] {
        let run = call(&node, arguments).exits(code);
        assert!(!run.stdout.ends_with("ran\n"), "{arguments:?}");
    }
}

#[test]
fn appended_lines_have_the_variables_and_the_log_function_of_al2() {
    let node = appended(
        r#"printf '%s\n' "$1" "$CLUSTER_NAME" "$APISERVER_ENDPOINT" "$B64_CLUSTER_CA" \
            "$KUBELET_EXTRA_ARGS" "$KUBELET_CONFIG" "$KUBELET_VERSION" "$DNS_CLUSTER_IP" "$MAX_PODS" \
            "$INTERNAL_IP" "$INSTANCE_TYPE" "$AWS_DEFAULT_REGION" "$USE_MAX_PODS" "[$LOCAL_DISKS]"
        log "INFO: done"
        sh -c 'echo "${AWS_DEFAULT_REGION:-not exported}"'
        "#,
    );
    let flags = "--node-labels='a=b' --manifest-url-header=\"x:$(false)\"";
    let run = call(&node, &["--kubelet-extra-args", flags, "heron"]).exits(0);
    assert_eq!(
        Vec::from_iter(run.stdout.lines()),
        [
            "heron",
            "heron",
            ENDPOINT,
            &crate::join::ca(),
            flags,
            "/etc/kubernetes/kubelet/kubelet-config.json",
            "1.34.3",
            "172.20.0.10",
            "29",
            "10.20.3.17",
            "g4dn.xlarge",
            "us-west-2",
            "true",
            "[]",
            "not exported"
        ]
    );
    run.says("[eks-bootstrap] INFO: done");
}

#[test]
fn an_appended_line_that_fails_ends_the_script_as_on_al2() {
    for line in ["false", "false | true", "echo $ECR_URI"] {
        let node = appended(&format!("{line}\necho went on\n"));
        assert_eq!(call(&node, &["heron"]).exits(1).stdout, "");
    }
}

#[test]
fn lines_inserted_near_the_top_run_once_and_before_the_join() {
    let node = appended("echo \"$DNS_CLUSTER_IP\"\n");
    let edit = "/^set -o errexit/a\\\\nDNS_CLUSTER_IP=10.0.0.9; echo \"inserted$UNSET\"";
    Run::of(
        node.command_for("sed")
            .args(["-i", edit])
            .arg(node.path(SCRIPT)),
    )
    .exits(0);
    assert_eq!(
        call(&node, &["heron"]).exits(0).stdout,
        "inserted\n10.0.0.9\n"
    );
    assert!(
        node.read("/etc/kubernetes/kubelet/config.json")
            .contains("10.0.0.9")
    );
}
