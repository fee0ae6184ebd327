//! `bootstrap`, `init` and `validate`.

mod again;
mod aws;
mod cases;
mod edits;
mod effective;
mod forms;
mod habits;
mod managed;
mod mixed;
mod refusals;
mod validate;

use std::path::{Path, PathBuf};

use serde_json::Value as Json;
use stand_ins::Instance;

use crate::node::{Node, Run};

const NODE_CONFIG: &str = "application/node.eks.aws";
const SCRIPT: &str = "text/x-shellscript";
const ENDPOINT: &str = "https://heron.eks.example";

fn case_folder(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/cases/join")
        .join(name)
}

fn case_json(name: &str, file: &str) -> Option<Json> {
    let text = std::fs::read_to_string(case_folder(name).join(file)).ok()?;
    Some(serde_json::from_str(&text).unwrap())
}

pub fn ca() -> String {
    let expected = case_json("b-g4dn-xlarge", "expected.json").unwrap();
    expected["caBase64"].as_str().unwrap().to_owned()
}

/// A root folder with what the EKS NVIDIA image has on this instance.
fn image(instance: Instance) -> Node {
    let node = Node::new(instance);
    let instance = &node.instance;
    node.write(
        "/etc/eks/kubelet-version.txt",
        format!("Kubernetes {}\n", instance.kubelet_version),
    );
    node.write(
        "/etc/eks/containerd-version.txt",
        &instance.containerd_version,
    );
    node.write("/etc/hosts", "127.0.0.1 localhost\n");
    node.write("/usr/bin/nvidia-container-runtime", "");
    node.write(
        "/sys/devices/system/cpu/online",
        format!("0-{}\n", instance.vcpus - 1),
    );
    node.write(
        "/proc/meminfo",
        format!("MemTotal: {} kB\n", instance.memory_gib << 20),
    );
    for gpu in 0..instance.nvidia_gpus {
        node.write(
            &format!("/sys/bus/pci/devices/0000:00:1{gpu}.0/vendor"),
            "0x10de\n",
        );
    }
    node
}

fn g4dn() -> Node {
    image(Instance::default())
}

/// `bootstrap heron` with its CA and endpoint, and `more`.
fn bootstrap(node: &Node, more: &[&str]) -> Run {
    let ca = ca();
    let base = [
        "bootstrap",
        "heron",
        "--b64-cluster-ca",
        &ca,
        "--apiserver-endpoint",
        ENDPOINT,
    ];
    node.run(&[&base, more].concat())
}

/// A NodeConfig whose `spec` is `lines`, which are indented here.
fn fragment(lines: &str) -> String {
    let lines: String = lines.lines().map(|line| format!("  {line}\n")).collect();
    format!("apiVersion: node.eks.aws/v1alpha1\nkind: NodeConfig\nspec:\n{lines}")
}

/// A complete NodeConfig, with `more` of its spec from line 9 on.
fn node_config(more: &str) -> String {
    let ca = ca();
    fragment(&format!(
        "cluster:\n  name: heron\n  apiServerEndpoint: {ENDPOINT}\n  certificateAuthority: {ca}\n  cidr: 172.20.0.0/16\n{more}"
    ))
}

/// The first part's body starts on line 7.
fn mime(parts: &[(&str, &str)]) -> String {
    let parts = parts
        .iter()
        .map(|(kind, body)| format!("--//\nContent-Type: {kind}\n\n{body}\n"));
    let parts: String = parts.collect();
    format!("MIME-Version: 1.0\nContent-Type: multipart/mixed; boundary=\"//\"\n\n{parts}--//--\n")
}

fn init(node: &Node, user_data: impl AsRef<[u8]>) -> Run {
    node.metadata.set_user_data(user_data.as_ref());
    node.run(&["init"])
}

/// Asserts that the run exits 2, says `cause` and writes nothing.
#[track_caller]
fn refused(node: &Node, cause: &str, run: impl FnOnce() -> Run) {
    let before = node.files();
    run().exits(2).says(cause);
    assert!(node.files() == before, "a refused run changed files");
}
