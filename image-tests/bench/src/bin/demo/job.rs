//! The demo's job, which counts steps in a folder that outlives its node.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Result, ensure};
use bench::wait_for;

/// Its first argument is the folder.
pub const SCRIPT: &str = r#"
trap 'stopping=yes' TERM
step=$(cat "$1/checkpoint" 2>/dev/null || echo 0)
echo "training started at step $step"
until [ "$stopping" ]; do
    sleep 0.1
    step=$((step + 1))
    echo "$step" >>"$1/steps"
done
echo "got SIGTERM at step $step, saving a checkpoint"
echo "$step" >"$1/draft" && mv "$1/draft" "$1/checkpoint"
echo "checkpoint saved"
exit 143
"#;

pub fn steps(folder: &Path) -> Vec<u32> {
    let output = std::fs::read_to_string(folder.join("steps")).unwrap_or_default();
    output
        .lines()
        .filter_map(|line| line.parse().ok())
        .collect()
}

/// Waits until the job has reached this step.
pub async fn reach(folder: &Path, step: u32) -> Result<()> {
    wait_for(&format!("the job to take step {step}"), async || {
        ensure!(steps(folder).contains(&step), "it has not");
        Ok(())
    })
    .await
}

/// Waits until a job that had taken `before` steps is past them. Those that it took twice were lost.
pub async fn verdict(folder: &Path, before: usize) -> Result<String> {
    reach(folder, before as u32 + 1).await?;
    let steps = steps(folder);
    let lost = steps.len() - HashSet::<&u32>::from_iter(&steps).len();
    Ok(format!(
        "Steps lost: {lost} of {before}. The job went on with step {}.",
        steps[before]
    ))
}
