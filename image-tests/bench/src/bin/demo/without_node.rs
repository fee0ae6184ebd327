//! The story where no node can boot: the agent runs under a root folder, against the
//! real control plane, and the demo does kubelet's part, with a plain process for the job.

use std::process::Command;

use anyhow::{Context, Result};
use bench::{Bench, Beside, child};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;

use crate::{NOTICE, job, progress};

pub async fn tell(bench: &Bench) -> Result<()> {
    progress("Registering a Node and a pod, as kubelet and the scheduler would");
    let node = Beside::new(bench, "gpu-node", "").await?;
    node.pod("job", json!({})).await?;
    for arguments in [&["check"][..], &["bootstrap", Bench::CLUSTER]] {
        progress(&format!("gpu-node-agent {}", arguments.join(" ")));
        let output = node.run(arguments).await?;
        println!("{}{}", output.stderr, output.stdout);
        output.stdout_if_ok()?;
    }

    progress("gpu-node-agent watch, and a spot notice");
    let _watch = node.start(&["watch"])?;
    node.wait_log("step=\"watching\"").await?;
    let folder = bench.folder();
    let start_job = || {
        let mut command = Command::new("sh");
        command.args(["-c", job::SCRIPT, "job"]).arg(folder);
        child(command, &folder.join("job.log"))
    };
    let mut first = start_job()?;
    job::reach(folder, 30).await?;
    node.metadata.spot_notice(NOTICE);
    node.wait_stopping("job").await?;
    kill(
        Pid::from_raw(first.id().context("the job has ended")? as i32),
        Signal::SIGTERM,
    )?;
    first.wait().await?;
    node.finish("job").await?;
    node.wait_log("step=\"drained\"").await?;
    let before = job::steps(folder).len();
    let _second = start_job()?;
    let verdict = job::verdict(folder, before).await?;
    println!("{}", node.log());
    println!("{}", bench.kubectl(&["get", "nodes"], "").await?);
    println!("That ran with no kubelet. As root, the demo boots nodes and runs the job in pods.");
    println!("\n{verdict}");
    Ok(())
}
