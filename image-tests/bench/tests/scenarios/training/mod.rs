//! The files of `docs/examples`, with the real frameworks on CPU, through real drains.

mod cluster;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bench::{Node, repository, run, tool_set};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use tokio::process::Command;

use self::cluster::{Cluster, STEPS};

const NOTICE: Duration = Duration::from_secs(120);
const SLOW_DISK: &str = "import os, time
def fsync(descriptor, real=os.fsync):
    if os.path.exists('/checkpoints/slow'):
        os.remove('/checkpoints/slow')
        time.sleep(45)
    real(descriptor)
os.fsync = fsync
";

/// A job that is some steps in.
struct Run {
    cluster: Cluster,
    /// Those of an undisturbed run.
    weights: Option<String>,
    first_pods: Vec<Value>,
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn rank_of(pod: &Value) -> &str {
    text(&pod["metadata"]["labels"]["batch.kubernetes.io/job-completion-index"])
}

impl Run {
    async fn start(example: &'static str, ranks: usize, spares: usize) -> Result<Self> {
        let cluster = Cluster::new(example, ranks, spares).await?;
        // Beyond two ranks a sum's order, and so its last bit, depends on where a run began.
        let weights = match ranks {
            2 => Some(cluster.undisturbed().await?),
            _ => None,
        };
        std::fs::write(cluster.volume.join("sitecustomize.py"), SLOW_DISK)?;
        cluster.submit("PYTHONPATH=/checkpoints").await?;
        cluster.wait_steps(10).await?;
        let first_pods = cluster.pods().await?;
        Ok(Self {
            cluster,
            weights,
            first_pods,
        })
    }

    fn pod(&self, rank: usize) -> &Value {
        let mut pods = self.first_pods.iter();
        pods.find(|pod| rank_of(pod) == rank.to_string())
            .expect("a pod")
    }

    fn node(&self, rank: usize) -> &Node {
        let mut nodes = self.cluster.nodes.iter();
        nodes
            .find(|node| self.pod(rank)["spec"]["nodeName"] == node.name())
            .expect("a node")
    }

    async fn rank_process(&self, rank: usize) -> Result<String> {
        self.node(rank)
            .sh("pgrep --oldest --full -- '-[u] /code/train_'")
            .await
    }

    async fn event(&self, rank: usize, reason: &str) -> Result<String> {
        self.cluster
            .bench
            .wait_pod_event(text(&self.pod(rank)["metadata"]["name"]), reason)
            .await
    }

    /// Sees the job to its end, after the nodes of the ranks in `lost` were hit at `start`.
    /// Returns how long the Job took to replace its pods once the last of them had ended.
    async fn finish(&self, case: &str, start: Instant, lost: &[usize]) -> Result<SignedDuration> {
        let cluster = &self.cluster;
        let is_first = |pod: &Value| {
            self.first_pods
                .iter()
                .any(|it| it["metadata"]["uid"] == pod["metadata"]["uid"])
        };
        let ended = cluster.wait("the first pods to end", async || {
            let runs = |pod: &Value| is_first(pod) && pod["status"]["phase"] == "Running";
            ensure!(!cluster.pods().await?.iter().any(runs), "one still runs");
            Ok(Timestamp::now())
        });
        let (ended, stopped_at) = (ended.await?, cluster.steps().len());
        assert!(
            stopped_at < STEPS as usize,
            "training ended before the drain"
        );
        cluster.wait_steps(stopped_at + 1).await?;
        let resumed = start.elapsed().as_secs_f64();
        let weights = cluster.wait_complete().await?;
        assert_eq!(cluster.steps(), Vec::from_iter(1..=STEPS));
        assert!(
            self.weights.as_ref().is_none_or(|it| *it == weights),
            "{weights} for {:?}",
            self.weights
        );

        let mut replacements = cluster.pods().await?;
        replacements.retain(|pod| !is_first(pod));
        assert_eq!(replacements.len(), self.first_pods.len());
        assert!(
            replacements
                .iter()
                .all(|pod| pod["status"]["phase"] == "Succeeded")
        );
        for node in &cluster.nodes {
            let is_lost = lost
                .iter()
                .any(|rank| self.node(*rank).name() == node.name());
            assert_eq!(
                json!(node.object().await?.spec)["unschedulable"] == true,
                is_lost
            );
            assert_eq!(
                replacements
                    .iter()
                    .any(|pod| pod["spec"]["nodeName"] == node.name()),
                !is_lost
            );
        }
        let last = replacements.last().context("no replacement")?;
        let wait = ended.duration_until(text(&last["metadata"]["creationTimestamp"]).parse()?);
        println!(
            "\n{case}: stopped at step {stopped_at} of {STEPS} and lost 0; {resumed:.1} s to the first resumed step, {:.0} s of them waiting for replacements",
            wait.as_secs_f64()
        );
        Ok(wait)
    }

    async fn spot(&self, case: &str, lost: &[usize]) -> Result<SignedDuration> {
        for rank in lost {
            self.node(*rank).metadata.spot_notice(NOTICE);
        }
        self.finish(case, Instant::now(), lost).await
    }
}

/// `make test` runs this one.
#[tokio::test]
async fn torchrun_loses_no_step_to_a_spot_notice() -> Result<()> {
    let run = Run::start("torchrun", 2, 1).await?;
    run.spot("torchrun, spot", &[1]).await?;
    for rank in [0, 1] {
        let told = run.event(rank, "DrainNotice").await?;
        assert!(
            told.contains("spot_interruption") && told.contains(run.node(1).name()),
            "{told}"
        );
        run.node(rank)
            .wait_entry(&["STEP=signal", "SIGNAL=SIGTERM"])
            .await?;
    }
    Ok(())
}

#[tokio::test]
async fn only_whole_checkpoints_count_and_a_step_may_be_published_twice() -> Result<()> {
    let script = "
import sys, torch.distributed as dist, gang_stop
dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)
saved = gang_stop.Checkpoints(sys.argv[1])
for step, name in [(1, 'a'), (9, 'a'), (10, 'a'), (10, 'b')]:
    (saved.draft(step) / name).touch()
    saved.publish(step)
(saved.draft(11) / 'half').touch()
print(saved.step(), *sorted(path.relative_to(saved.root) for path in saved.root.glob('step-*/*')))";
    let (folder, mut python) = (
        tempfile::tempdir()?,
        Command::new(tool_set("training").await?.join("bin/python")),
    );
    python
        .args(["-B", "-c", script])
        .arg(folder.path())
        .current_dir(repository().join("docs/examples"));
    let printed = run(python.env("GLOO_SOCKET_IFNAME", "lo"), b"")
        .await?
        .stdout_if_ok()?;
    assert!(
        printed.ends_with("\n10 step-0000000009/a step-0000000010/a step-0000000010/b\n"),
        "{printed}"
    );
    Ok(())
}

mod long {
    use super::*;

    #[tokio::test]
    async fn lightning_loses_no_step_to_a_spot_notice() -> Result<()> {
        let run = Run::start("lightning", 2, 1).await?;
        run.spot("Lightning, spot", &[1]).await.map(drop)
    }

    #[tokio::test]
    async fn transformers_loses_no_step_to_a_spot_notice() -> Result<()> {
        let run = Run::start("transformers", 2, 1).await?;
        run.spot("Transformers, spot", &[0]).await.map(drop)
    }

    #[tokio::test]
    async fn both_nodes_get_a_notice_at_once() -> Result<()> {
        let run = Run::start("torchrun", 2, 2).await?;
        run.spot("torchrun, spot on both nodes", &[0, 1])
            .await
            .map(drop)
    }

    #[tokio::test]
    async fn a_save_takes_45_seconds() -> Result<()> {
        let run = Run::start("torchrun", 2, 1).await?;
        let slow = run.cluster.volume.join("slow");
        std::fs::write(&slow, "")?;
        run.spot("torchrun, a save of 45 s", &[1]).await?;
        assert!(!slow.exists());
        Ok(())
    }

    #[tokio::test]
    async fn a_fatal_xid_is_put_down_to_its_pod() -> Result<()> {
        let run = Run::start("torchrun", 2, 1).await?;
        let pid = run.rank_process(1).await?;
        let xid = format!(
            "4,1,0,-;NVRM: Xid (PCI:0000:10:00): 48, pid={pid}, name=python, An uncorrectable double bit error\n"
        );
        run.node(1).kmsg(&xid)?;
        run.finish("torchrun, Xid 48", Instant::now(), &[1]).await?;
        let (event, entry) = (
            run.event(1, "GpuXid").await?,
            run.node(1).wait_entry(&["STEP=pod_xid"]).await?,
        );
        assert!(event.contains("Xid 48") && event.contains(&pid), "{event}");
        assert!(
            entry
                .message()
                .contains(text(&run.pod(1)["metadata"]["name"])),
            "{}",
            entry.message()
        );
        Ok(())
    }

    /// As on real GPUs: the rank dies of its fault, and rank 0 hangs in a collective through its grace.
    #[tokio::test]
    async fn a_rank_that_crashes_and_one_that_hangs_spend_no_retry() -> Result<()> {
        let run = Run::start("torchrun", 2, 1).await?;
        let (hung, crashed) = (run.rank_process(0).await?, run.rank_process(1).await?);
        run.node(0).sh(&format!("kill -STOP {hung}")).await?;
        run.node(1)
            .kmsg("4,1,0,-;NVRM: Xid (PCI:0000:10:00): 79, GPU has fallen off the bus.\n")?;
        run.node(1).sh(&format!("kill -KILL {crashed}")).await?;
        let (start, taken) = (Instant::now(), run.cluster.steps().len());
        run.cluster.wait_steps(taken + 2).await?;
        let resumed = start.elapsed().as_secs_f64();
        assert_eq!(Some(run.cluster.wait_complete().await?), run.weights);
        let lost = run.cluster.steps().len() - STEPS as usize;
        println!(
            "\ntorchrun, a crash and a hang: lost the {lost} steps since the last save; {resumed:.1} s to the first resumed step"
        );
        Ok(())
    }

    #[tokio::test]
    async fn kubectl_drain_stops_the_gang_too() -> Result<()> {
        let run = Run::start("torchrun", 2, 1).await?;
        let (start, node) = (Instant::now(), run.node(1).name());
        let drain = ["drain", node, "--delete-emptydir-data", "--force"];
        let finish = run.finish("torchrun, kubectl drain", start, &[1]);
        tokio::try_join!(run.cluster.bench.kubectl(&drain, ""), finish).map(drop)
    }

    #[tokio::test]
    async fn a_drain_that_is_called_off_during_the_save_spends_no_retry() -> Result<()> {
        let run = Run::start("torchrun", 2, 0).await?;
        std::fs::write(run.cluster.volume.join("slow"), "")?;
        run.node(1)
            .sh("(gpu-node-agent drain </dev/null &>/dev/null &)")
            .await?;
        run.node(0).wait_entry(&["STEP=signal"]).await?;
        run.node(1).sh("gpu-node-agent uncordon").await?;
        run.finish("torchrun, a drain called off", Instant::now(), &[])
            .await
            .map(drop)
    }

    /// Both replicas die before the notice, and one is back only when the first pod has ended.
    #[tokio::test]
    async fn the_controller_is_killed() -> Result<()> {
        let mut run = Run::start("torchrun", 2, 1).await?;
        run.cluster.controllers.clear();
        let start = Instant::now();
        run.node(0).metadata.spot_notice(NOTICE);
        run.node(0).wait_entry(&["STEP=drained"]).await?;
        run.cluster.add_controller().await?;
        run.cluster.controllers.clear();
        run.cluster.add_controller().await?;
        run.finish("torchrun, kill -9 of the controller", start, &[0])
            .await
            .map(drop)
    }

    /// A Job that backs off for all its pods together would take minutes for eight.
    #[tokio::test]
    async fn eight_wait_no_longer_for_replacements_than_two() -> Result<()> {
        let two = Run::start("torchrun", 2, 1)
            .await?
            .spot("torchrun, a gang of 2", &[0])
            .await?;
        let eight = Run::start("torchrun", 8, 1)
            .await?
            .spot("torchrun, a gang of 8", &[0])
            .await?;
        // Half of the least that one more round of back-off would add.
        assert!(
            eight < two + SignedDuration::from_secs(5),
            "{eight:#} against {two:#}"
        );
        Ok(())
    }
}
