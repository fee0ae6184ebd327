//! `docs/trial.md`, word for word, in the playground.

use anyhow::Result;
use bench::{repository, run};
use tokio::process::Command;

use super::Page;

/// Begins each block that is not for the reader's own machine.
const ON_THE_NODE: &str = "# On the node";

#[tokio::test]
async fn a_stock_node_is_taken_over_drained_and_handed_back() -> Result<()> {
    let mut script = String::from("set -e\nNODE=$(instance launch --stock)\n");
    for block in Page::read("docs/trial.md")?.blocks {
        match (&*block.language, block.text) {
            ("sh", text) if text.starts_with(ON_THE_NODE) => {
                // The reboot ends the shell that asked for it.
                let end = if text.contains("reboot") {
                    "|| true"
                } else {
                    ""
                };
                let quoted = text.replace('\'', r"'\''");
                script += &format!("instance shell $NODE bash -ec '{quoted}' </dev/null {end}\n");
            }
            ("sh", text) if !text.starts_with("NODE=") => script += &text,
            _ => {}
        }
    }
    script += r#"
        handed_back='systemctl -q is-active kubelet && grep -q nodeadm-run <(journalctl -b) && ! test -e /run/gpu-node-agent'
        for _ in $(seq 240); do instance shell $NODE bash -c "$handed_back" </dev/null 2>/dev/null && break; sleep 1; done
        instance shell $NODE bash -c "$handed_back" </dev/null && echo "nodeadm has the node"
        gpu-node-agent fleet status
        instance xid elsewhere 79 2>&1 || true
        instance terminate $NODE
        kubectl get nodes 2>&1
    "#;
    let mut playground = Command::new(repository().join("image-tests/isolate"));
    playground
        .arg(env!("CARGO_BIN_EXE_playground"))
        .current_dir(repository());
    let printed = run(&mut playground, script.as_bytes())
        .await?
        .stdout_if_ok()?;
    let mut rest = printed.as_str();
    for part in [
        "Verdict: healthy",
        "proof-tensor",
        "gpu-node-agent-watch.service",
        "pod/trial condition met",
        "Phase:   running",
        "default/trial",
        "evicted default/trial",
        "nodeadm has the node\n",
        "1, and 0 with the agent",
        "there is no instance \"elsewhere\"",
        "No resources found",
    ] {
        let found = rest.split_once(part);
        (_, rest) = found.unwrap_or_else(|| panic!("no {part:?} in its place:\n{printed}"));
    }
    Ok(())
}
