//! Nodes that can run the example manifests, and a run of one as its own output shows it.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use bench::{
    Bench, Controller, Daemon, Image, Node, NodeSpec, agent_binary, repository, tool_set, wait_for,
};
use futures::future::try_join_all;
use kube::api::ListParams;
use serde_json::{Value, json};

pub const STEPS: u32 = 150;
const IMAGE: &str = "localhost/training:bench";

/// It keeps each rank's output beyond its pod's life, and takes the test's variables.
const LAUNCHER: &str = r#"#!/bin/sh
set -a
. /checkpoints/environment
exec "$FRAMEWORKS/bin/torchrun" "$@" >>"/checkpoints/rank-$JOB_COMPLETION_INDEX.log" 2>&1
"#;

pub struct Cluster {
    pub nodes: Vec<Node>,
    pub controllers: Vec<Controller>,
    /// The claim's folder.
    pub volume: PathBuf,
    /// The example's name, and its Job's.
    name: &'static str,
    ranks: usize,
    _dns: Daemon,
    pub bench: Bench,
}

impl Cluster {
    /// The job takes two nodes, and `spares` more stand by.
    pub async fn new(name: &'static str, ranks: usize, spares: usize) -> Result<Self> {
        let (bench, frameworks) = (Bench::start().await?, tool_set("training").await?);
        let (dns, address) = bench.dns().await?;
        let volume = bench.shared_claim("checkpoints").await?;
        let boot = async |_| {
            let mut node = bench.node(NodeSpec::default()).await?;
            node.lend("frameworks", &frameworks)?;
            node.boot(bench.bootstrap_script(&format!("--dns-cluster-ip {address}")))
                .await?;
            node.wait_ready().await?;
            node.wait_entry(&["STEP=watching"]).await?;
            node.import(Image::training(IMAGE, &frameworks, LAUNCHER)?)
                .await?;
            node.advertise_gpus(ranks / 2).await?;
            anyhow::Ok(node)
        };
        let nodes = try_join_all((0..2 + spares).map(boot)).await?;
        for node in &nodes {
            try_join_all(
                nodes
                    .iter()
                    .filter(|it| it.name() != node.name())
                    .map(|other| node.route_to(other)),
            )
            .await?;
            // Kubelet refuses a pod until it has seen the capacity too.
            node.run_pod(&format!("probe-{}", node.instance.instance_id))
                .await?;
        }
        let code = format!(
            "--from-file={}",
            repository().join("docs/examples").display()
        );
        bench
            .kubectl(&["create", "configmap", "training-code", &code], "")
            .await?;
        let mut cluster = Self {
            nodes,
            controllers: Vec::new(),
            volume,
            name,
            ranks,
            _dns: dns,
            bench,
        };
        cluster.add_controller().await?;
        cluster.add_controller().await?;
        Ok(cluster)
    }

    pub async fn add_controller(&mut self) -> Result<()> {
        self.controllers
            .push(Controller::start(&self.bench, Command::new(agent_binary()?), &[]).await?);
        Ok(())
    }

    /// Applies the example, with the bench's image.
    pub async fn submit(&self, variables: &str) -> Result<()> {
        fs::write(
            self.volume.join("environment"),
            format!("STEPS={STEPS} {variables}\n"),
        )?;
        let text =
            fs::read_to_string(repository().join(format!("docs/examples/{}.yaml", self.name)))?;
        let text = text.replace("--nnodes=2", &format!("--nnodes={}", self.ranks));
        let (service, job) = text.split_once("\n---\n").context("no Service")?;
        let mut job: Value = serde_saphyr::from_str(&job.replace("IMAGE", IMAGE))?;
        for count in ["completions", "parallelism"] {
            job["spec"][count] = json!(self.ranks);
        }
        self.bench.apply(service).await?;
        self.bench.apply(&job.to_string()).await
    }

    /// Runs the job to its end, removes all of it, and returns its weights.
    pub async fn undisturbed(&self) -> Result<String> {
        self.submit("STEP_SECONDS=0").await?;
        let weights = self.wait_complete().await?;
        self.bench
            .kubectl(&["delete", "job", self.name, "--cascade=foreground"], "")
            .await?;
        fs::remove_dir_all(self.volume.join(self.name))?;
        (0..self.ranks)
            .try_for_each(|rank| fs::remove_file(self.volume.join(format!("rank-{rank}.log"))))?;
        Ok(weights)
    }

    pub fn output(&self, rank: usize) -> String {
        fs::read_to_string(self.volume.join(format!("rank-{rank}.log"))).unwrap_or_default()
    }

    /// Every step that was taken, in order.
    pub fn steps(&self) -> Vec<u32> {
        let number = |line: &str| line.strip_prefix("step ")?.parse().ok();
        self.output(0).lines().filter_map(number).collect()
    }

    /// The Job's pods, oldest first.
    pub async fn pods(&self) -> Result<Vec<Value>> {
        let pods = self
            .bench
            .pods()
            .list(&ListParams::default().labels("gpu-node-agent/gang"))
            .await?;
        let mut pods = Vec::from_iter(pods.iter().map(|pod| json!(pod)));
        pods.sort_by_key(|pod| pod["metadata"]["creationTimestamp"].to_string());
        Ok(pods)
    }

    pub async fn status(&self) -> Result<Value> {
        let status = self
            .bench
            .kubectl(&["get", "job", self.name, "-o", "jsonpath={.status}"], "")
            .await?;
        Ok(serde_json::from_str(&status)?)
    }

    /// A failed Job ends the wait at once, and any error shows what the pods and the controllers said.
    pub async fn wait<T>(
        &self,
        what: &str,
        mut probe: impl AsyncFnMut() -> Result<T>,
    ) -> Result<T> {
        let failure = async {
            loop {
                match self.status().await {
                    Ok(status) if status["failed"].is_number() => {
                        break anyhow::anyhow!("a retry was spent: {status}");
                    }
                    _ => tokio::time::sleep(std::time::Duration::from_secs(3)).await,
                }
            }
        };
        let error = tokio::select! {
            error = failure => error,
            result = wait_for(what, &mut probe) => match result {
                Ok(value) => return Ok(value),
                Err(error) => error,
            },
        };
        let events = self
            .bench
            .kubectl(&["get", "pods", "-o", "wide"], "")
            .await?;
        let logs = self
            .controllers
            .iter()
            .map(Controller::log)
            .chain((0..2).map(|rank| self.output(rank)));
        Err(error.context(format!(
            "{events}\n{}",
            Vec::from_iter(logs).join("\n----\n")
        )))
    }

    pub async fn wait_steps(&self, count: usize) -> Result<()> {
        self.wait(&format!("{count} steps"), async || {
            ensure!(
                self.steps().len() >= count,
                "there were {}",
                self.steps().len()
            );
            Ok(())
        })
        .await
    }

    /// Returns the weights, once it is sure that no retry was spent.
    pub async fn wait_complete(&self) -> Result<String> {
        let status = self.wait("the Job to complete", async || {
            let status = self.status().await?;
            ensure!(status["completionTime"].is_string(), "{status}");
            Ok(status)
        });
        let (status, output) = (status.await?, self.output(0));
        assert_eq!(
            (&status["succeeded"], &status["failed"]),
            (&json!(self.ranks), &Value::Null)
        );
        let weights = output
            .lines()
            .find_map(|line| line.strip_prefix("finished with weights "));
        weights
            .map(str::to_owned)
            .with_context(|| format!("Complete too soon: {output}"))
    }
}
