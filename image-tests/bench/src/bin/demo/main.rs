//! `make demo`: a node joins, runs a job, gets a spot notice and drains itself. The job resumes.

mod job;
mod with_node;
mod without_node;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use bench::Bench;

/// What EC2 gives a spot instance.
const NOTICE: Duration = Duration::from_secs(120);

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match demo().await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("demo: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn demo() -> Result<()> {
    progress("Starting etcd, kube-apiserver, the controllers and the scheduler");
    let bench = Bench::start().await?;
    match with_node::boot(&bench).await {
        Ok(node) => with_node::tell(&bench, &node).await,
        Err(error) => {
            println!("\nNo node can boot here: {error:#}");
            println!(
                "Going on with the real control plane and no kubelet, so no container runs.\n"
            );
            without_node::tell(&bench).await
        }
    }
}

fn progress(step: &str) {
    println!("... {step}");
}
