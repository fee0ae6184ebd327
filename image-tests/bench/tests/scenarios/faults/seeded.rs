//! Seeded runs from bootstrap to an empty node, with faults thrown in. The agent is
//! beside the control plane, which it reaches through a link that can be broken
//! and a gateway that can throttle or delay.
//!
//! `FAULT_SEEDS=FIRST..END` chooses the runs; `make test-faults` does 200.

use std::collections::BTreeMap;
use std::io::Write;
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bench::{Bench, Beside, Gateway, Treatment, wait_for};
use fastrand::Rng;
use futures::{StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::ReplicaSet;
use kube::Api;
use nvml_stand_in::Machine;
use serde_json::{Value, json};
use stand_ins::{ALWAYS, Fault};
use tokio::process::Child;
use tokio::time::sleep;

use super::proxy::{Link, Proxy};
use super::{Disk, HOUR, launch_with, set_clock};

const RUNS_AT_ONCE: usize = 8;
const DAMAGE: &str = "{\"format\": 1, \"sta";
const STATE: &str = "var/lib/gpu-node-agent";

struct Run {
    random: Rng,
    node: Beside,
    proxy: Proxy,
    gateway: Gateway,
    /// How often the daemon was killed, and so may have forgotten what it had evicted.
    restarts: usize,
    /// What was done to it, for the report of a failure.
    story: Vec<String>,
}

impl Run {
    async fn pause(&mut self, longest_millis: u64) {
        sleep(Duration::from_millis(self.random.u64(..longest_millis))).await;
    }

    fn metadata_fault(&mut self) -> Fault {
        let faults = [
            Fault::Status(401),
            Fault::Status(429),
            Fault::Status(503),
            Fault::Delay(Duration::from_millis(1500)),
            Fault::Hang,
            Fault::Garbage(b"<html>\xff".to_vec()),
        ];
        let fault = self.random.choice(faults).unwrap();
        self.story.push(format!("metadata {fault:?}"));
        fault
    }

    async fn bootstrap(&mut self) -> Result<()> {
        let (endpoint, ca) = (self.proxy.endpoint.clone(), self.node.bench.ca_base64());
        let arguments = [
            "bootstrap",
            Bench::CLUSTER,
            "--apiserver-endpoint",
            &endpoint,
            "--b64-cluster-ca",
            &ca,
        ];
        for _ in 0..self.random.usize(1..3) {
            let fault = self.metadata_fault();
            self.node.metadata.fail("*", self.random.usize(..3), fault);
            let error = self.random.choice([
                Fault::Error(503, "RequestLimitExceeded"),
                Fault::Error(403, "UnauthorizedOperation"),
            ]);
            self.node
                .aws
                .fail("*", self.random.usize(..2), error.unwrap());
            let mut process = self.node.start(&arguments)?;
            self.pause(600).await;
            process.kill().await?;
            assert_whole(&self.node.root)?;
        }
        self.mend()?;
        self.node.run(&arguments).await?.stdout_if_ok().map(drop)
    }

    async fn throw_fault(&mut self, watch: &mut Child) -> Result<()> {
        let root = self.node.root.clone();
        let faults = [
            "metadata",
            "token",
            "reset",
            "partition",
            "kill",
            "corrupt",
            "full disk",
            "read-only disk",
            "clock",
            "driver",
            "throttling",
            "slow API server",
            "new Node",
        ];
        let fault = self.random.choice(faults).unwrap();
        self.story.push(fault.into());
        match fault {
            "metadata" => {
                let fault = self.metadata_fault();
                self.node.metadata.fail("*", ALWAYS, fault);
            }
            "token" => self.node.metadata.expire_tokens(),
            "reset" => drop(self.proxy.link.send_replace(Link::Reset)),
            "partition" => drop(self.proxy.link.send_replace(Link::Silent)),
            "clock" => set_clock(&self.node, if self.random.bool() { HOUR } else { -HOUR })?,
            "driver" => Machine {
                hang_in: Some("nvmlInit_v2".into()),
                ..Machine::t4(1)
            }
            .write(&root)?,
            "throttling" => {
                let (mut random, share) = (self.random.fork(), self.random.u8(1..=4));
                self.gateway
                    .treat(Treatment::Refuse(429), move |_| random.u8(..4) < share);
            }
            "slow API server" => {
                let delay = Duration::from_millis(self.random.u64(500..8000));
                self.gateway.treat(Treatment::Delay(delay), |_| true);
            }
            "new Node" => self.node.register_again().await?,
            _ => {
                ensure!(watch.try_wait()?.is_none(), "the daemon ended by itself");
                self.restarts += 1;
                watch.kill().await?;
                assert_whole(&root)?;
                if fault == "full disk" {
                    launch_with(&mut self.node, Disk::Full)?;
                } else if fault == "read-only disk" {
                    launch_with(&mut self.node, Disk::ReadOnly)?;
                } else if fault == "corrupt" {
                    for file in [
                        format!("{STATE}/notices.json"),
                        "run/gpu-node-agent/pods.json".into(),
                        "run/gpu-node-agent/signals.json".into(),
                    ] {
                        let _ = std::fs::write(root.join(file), DAMAGE);
                    }
                }
                *watch = self.node.start(&["watch"])?;
            }
        }
        Ok(())
    }

    /// Ends the faults that pass. A bad disk and a hung driver last, and must not stop a drain.
    fn mend(&self) -> Result<()> {
        self.node.metadata.clear_faults();
        self.node.aws.clear_faults();
        self.proxy.link.send_replace(Link::Open);
        self.gateway.pass_all();
        set_clock(&self.node, 0)
    }

    /// Creates the node's pods, and returns those that the drain has to stop.
    async fn add_pods(&mut self) -> Result<Vec<String>> {
        let (node, mut pods) = (&self.node, Vec::new());
        for number in 0..3 {
            let name = format!("{}-{number}", node.name);
            node.pod(&name, json!({})).await?;
            pods.push(name);
        }
        let kept = json!({"metadata": {"finalizers": ["example.com/keep"]}});
        for kind in ["ordinary", "kept", "ended", "returning"] {
            if self.random.bool() {
                continue;
            }
            self.story.push(format!("{kind} pod"));
            let mut name = format!("{}-{kind}", node.name);
            match kind {
                "ordinary" => node.ordinary_pod(&name, json!({})).await?,
                "kept" => node.ordinary_pod(&name, kept.clone()).await?,
                "returning" => name = node.tolerating_replica_set(&name).await?,
                _ => {
                    node.ordinary_pod(&name, kept.clone()).await?;
                    node.set_phase(&name, "Succeeded").await?;
                    node.bench.pods().delete(&name, &Default::default()).await?;
                    continue;
                }
            }
            pods.push(name);
        }
        Ok(pods)
    }

    /// Plays kubelet until the node is drained. Returns when each pod was to be gone.
    async fn finish_drain(&self, pods: &[String]) -> Result<BTreeMap<String, Timestamp>> {
        let mut stopped = BTreeMap::new();
        wait_for("the drain to end", async || {
            stopped.extend(self.node.finish_all().await?);
            let running = pods.iter().find(|pod| !stopped.contains_key(*pod));
            ensure!(running.is_none(), "{running:?} was not stopped");
            let shown = self.node.condition("InterruptionPending").await?;
            let drained = shown["message"].to_string().contains("drained");
            ensure!(shown["reason"] == "SpotInterruption" && drained, "{shown}");
            Ok(())
        })
        .await?;
        Ok(stopped)
    }

    async fn leave_cluster(&self) -> Result<()> {
        let (bench, name) = (&self.node.bench, &self.node.name);
        let sets = Api::<ReplicaSet>::default_namespaced(bench.client());
        let own =
            kube::api::ListParams::default().fields(&format!("metadata.name={name}-returning"));
        sets.delete_collection(&Default::default(), &own).await?;
        bench.nodes().delete(name, &Default::default()).await?;
        Ok(())
    }

    async fn play(&mut self) -> Result<()> {
        self.bootstrap().await?;
        let pods = self.add_pods().await?;
        launch_with(&mut self.node, Disk::Sound)?;
        let mut watch = self.node.start(&["watch"])?;
        let mut deadline = None;
        let faults = self.random.usize(2..6);
        let notice_before = self.random.usize(..faults);
        for turn in 0..faults {
            self.pause(1000).await;
            if turn == notice_before {
                deadline = Some(self.node.metadata.spot_notice(Duration::from_secs(120)));
                self.story.push("notice".into());
                self.pause(400).await;
            }
            self.throw_fault(&mut watch).await?;
        }
        self.pause(3000).await;
        self.mend()?;

        let mut stopped = self.finish_drain(&pods).await?;
        let set = format!("{}-returning", self.node.name);
        if pods.iter().any(|pod| pod.starts_with(&set)) {
            self.node.wait_replica(&set).await?;
            sleep(Duration::from_secs(2)).await;
            stopped.extend(self.finish_drain(&[]).await?);
        }
        for (pod, gone_by) in &stopped {
            ensure!(Some(*gone_by) < deadline, "{pod} outlives the deadline");
        }
        ensure!(
            stopped.len() <= pods.len() + self.restarts,
            "replacements were evicted: {stopped:?}"
        );
        // The cordon is a write of its own. A drain goes on while that one is held up, and a new Node
        // gets it and the condition in either order.
        let may_delay = [
            "new Node",
            "slow API server",
            "throttling",
            "reset",
            "partition",
        ];
        if self.story.iter().any(|fault| may_delay.contains(&&**fault)) {
            self.node.wait_cordoned(true).await?;
        }
        ensure!(self.node.is_cordoned().await?);
        if self.random.u8(..4) == 0 {
            self.story.push("new Node once drained".into());
            self.node.register_again().await?;
            self.node.wait_cordoned(true).await?;
            self.node
                .wait_condition("SpotInterruption", "drained")
                .await?;
        }
        ensure!(watch.try_wait()?.is_none(), "the daemon ended by itself");
        watch.kill().await?;
        ensure!(!self.node.log().contains("panicked"));
        assert_whole(&self.node.root)?;
        self.leave_cluster().await
    }
}

/// Every JSON or TOML file parses, unless we damaged it ourselves.
fn assert_whole(folder: &Path) -> Result<()> {
    for entry in std::fs::read_dir(folder)? {
        let (path, kind) = entry.and_then(|entry| Ok((entry.path(), entry.file_type()?)))?;
        let torn = || format!("{} is torn", path.display());
        match path.extension().and_then(|extension| extension.to_str()) {
            _ if kind.is_dir() => assert_whole(&path)?,
            Some("json") if kind.is_file() && std::fs::read(&path)? != DAMAGE.as_bytes() => {
                serde_json::from_slice::<Value>(&std::fs::read(&path)?).with_context(torn)?;
            }
            Some("toml") => drop(
                std::fs::read_to_string(&path)?
                    .parse::<toml::Table>()
                    .with_context(torn)?,
            ),
            _ => {}
        }
    }
    Ok(())
}

fn seeds() -> Result<Range<u64>> {
    let text = std::env::var("FAULT_SEEDS").unwrap_or("0..8".into());
    let (first, end) = text
        .split_once("..")
        .context("FAULT_SEEDS must be FIRST..END")?;
    Ok(first.parse()?..end.parse()?)
}

#[tokio::test]
async fn every_node_converges_once_its_faults_end() -> Result<()> {
    let bench = &Bench::start().await?;
    let seeds = seeds()?;
    // Straight to the terminal, since the test harness shows a passing test's output to nobody.
    writeln!(std::io::stderr(), "FAULT_SEEDS={seeds:?}")?;
    let runs = stream::iter(seeds).map(async |seed| {
        let node = Beside::new(bench, &format!("seed-{seed}"), "").await?;
        let gateway = Gateway::start(&node).await?;
        let mut run = Run {
            random: Rng::with_seed(seed),
            proxy: Proxy::start(bench, &gateway.endpoint).await?,
            gateway,
            restarts: 0,
            node,
            story: Vec::new(),
        };
        let outcome = run.play().await;
        outcome.with_context(|| {
            format!(
                "seed {seed}, after {}:\n{}",
                run.story.join(", "),
                run.node.log()
            )
        })
    });
    let outcomes: Vec<Result<()>> = runs.buffer_unordered(RUNS_AT_ONCE).collect().await;
    let failures = outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
    let failures: Vec<String> = failures.map(|error| format!("{error:#}")).collect();
    assert!(
        failures.is_empty(),
        "{}\n{} of {} runs failed",
        failures.join("\n\n"),
        failures.len(),
        outcomes.len()
    );
    Ok(())
}
