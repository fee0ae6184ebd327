//! Signals, Events and logs of pods on a real node.

use std::time::Duration;

use anyhow::{Result, ensure};
use bench::{Bench, shell_pod};
use serde_json::{Value, json};

use super::is_marked;

const IDLE: &str = "echo started; while :; do sleep 1 & wait $!; done";

fn holding(name: &str, script: &str) -> Value {
    let mut pod = shell_pod(name, &format!("{script}\n{IDLE}"));
    pod["metadata"]["annotations"] =
        json!({"gpu-node-agent/on-notice": "hold", "gpu-node-agent/signal": "SIGUSR1"});
    pod["spec"]["restartPolicy"] = json!("Never");
    pod
}

/// Its main container reads its deadline in its handler, and then leaves. Its other one only listens.
fn listener() -> Value {
    let mut pod = holding(
        "listener",
        "trap 'cat /notice/pods/$POD_UID.json; sleep 2; exit 1' USR1",
    );
    pod["metadata"]["annotations"]["gpu-node-agent/signal-containers"] = json!("main");
    let mut sidecar =
        holding("sidecar", "trap 'echo USR1' USR1; trap exit TERM")["spec"]["containers"][0].take();
    (sidecar["name"], sidecar["restartPolicy"]) = (json!("sidecar"), json!("Always"));
    let spec = &mut pod["spec"];
    spec["initContainers"] = json!([sidecar]);
    let folder = json!({"path": "/run/gpu-node-agent/notice", "type": "DirectoryOrCreate"});
    spec["volumes"] = json!([spec["volumes"][0], {"name": "notice", "hostPath": folder}]);
    let main = &mut spec["containers"][0];
    main["volumeMounts"] = json!([main["volumeMounts"][0], {"name": "notice", "mountPath": "/notice", "readOnly": true}]);
    main["env"] =
        json!([{"name": "POD_UID", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}}]);
    pod
}

#[tokio::test]
async fn an_owner_learns_of_a_missing_handler_early_and_keeps_finished_pods() -> Result<()> {
    let bench = Bench::start().await?;
    let node = bench.joined_node().await?;
    let mut finished = holding("finished", "");
    finished["spec"]["containers"][0]["command"] = json!(["sh", "-c", "echo the result"]);
    let mut deaf = holding("deaf", "trap exit TERM");
    deaf["metadata"]["annotations"]["gpu-node-agent/on-notice"] = json!("evict");
    for pod in [finished, listener(), deaf] {
        bench.create_pod(pod).await?;
    }
    let warning = bench.wait_pod_event("deaf", "SignalNotHandled").await?;
    assert!(
        warning.contains("will not hear") && warning.contains("no handler for SIGUSR1"),
        "{warning}"
    );

    node.metadata.spot_notice(Duration::from_secs(120));
    node.wait_entry(&["STEP=drained"]).await?;
    let listener = json!(bench.pods().get("listener").await?);
    assert!(
        listener["status"]["phase"] == "Failed" && is_marked(&listener),
        "{}",
        listener["status"]
    );
    let deadline = listener["metadata"]["annotations"]["gpu-node-agent/deadline"].to_string();
    assert!(
        node.pod_output("listener")
            .contains(&format!("\"deadline\": {deadline}"))
    );
    assert_eq!(node.pod_output("sidecar"), "started\n");
    assert_eq!(
        bench.kubectl(&["logs", "finished"], "").await?,
        "the result\n"
    );

    let told = bench.wait_pod_event("listener", "DrainNotice").await?;
    let stopped = bench.wait_pod_event("deaf", "DrainEviction").await?;
    assert!(told.contains(deadline.trim_matches('"')), "{told}");
    for message in [told, stopped] {
        assert!(
            message.contains(&format!("spot_interruption on {}", node.name())),
            "{message}"
        );
    }
    for entry in node.agent_journal().await? {
        let pod = entry.field("POD");
        ensure!(
            entry.message().contains(pod),
            "{pod} is not in: {}",
            entry.message()
        );
        ensure!(
            entry.field("STEP") != "unhandled" || pod == "default/deaf",
            "{}",
            entry.message()
        );
    }
    Ok(())
}
