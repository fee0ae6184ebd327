//! The agent under a root folder, with a node's identity on the real control
//! plane. There is no kubelet, so the test says when a pod runs and when it has gone.

mod node;
mod pods;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nvml_stand_in::Machine;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use stand_ins::{Aws, Instance, Metadata};

use crate::{Bench, Daemon, Output, agent_binary, process, run, wait_for};

pub struct Beside {
    pub bench: Bench,
    pub name: String,
    pub instance: Instance,
    pub metadata: Metadata,
    pub aws: Aws,
    pub root: PathBuf,
    /// The agent to run; at first, the one built with the bench.
    pub binary: PathBuf,
    /// Words before the binary, for programs that set something up and then `exec` it.
    pub launcher: Vec<OsString>,
}

impl Beside {
    pub async fn new(bench: &Bench, name: &str, settings: &str) -> Result<Self> {
        let mut instance = Instance {
            instance_id: format!("i-{:0>17.17}", hex::encode(Sha256::digest(name))),
            private_dns_name: name.into(),
            ..Instance::default()
        };
        bench.enrol(&mut instance);
        let node = Self {
            metadata: Metadata::start(&instance),
            aws: Aws::start(&instance),
            root: bench.folder().join(name),
            binary: agent_binary()?,
            launcher: Vec::new(),
            bench: bench.clone(),
            name: name.into(),
            instance,
        };
        node.instance.write_machine(&node.root)?;
        Machine::t4(1).write(&node.root)?;
        node.write("var/lib/kubelet/kubeconfig", &bench.node_kubeconfig(name)?)?;
        node.write("etc/gpu-node-agent/config.toml", settings)?;
        bench
            .apply(
                &json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}})
                    .to_string(),
            )
            .await?;
        Ok(node)
    }

    pub fn write(&self, path: &str, text: &str) -> Result<()> {
        let path = self.root.join(path);
        std::fs::create_dir_all(path.parent().unwrap())?;
        Ok(std::fs::write(path, text)?)
    }

    pub fn read(&self, path: &str) -> Result<String> {
        std::fs::read_to_string(self.root.join(path)).with_context(|| format!("reading {path}"))
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let words = [&self.launcher[..], &[self.binary.clone().into()]].concat();
        let mut command = Command::new(&words[0]);
        command
            .args(&words[1..])
            .args(arguments)
            .env_remove("AWS_EC2_METADATA_DISABLED")
            .env("AWS_EC2_METADATA_SERVICE_ENDPOINT", self.metadata.url())
            .env("AWS_ENDPOINT_URL", self.aws.url())
            .env("GPU_NODE_AGENT_ROOT", &self.root)
            .env("GPU_NODE_AGENT_NVML_LIBRARY", nvml_stand_in::library())
            .env(
                nvml_stand_in::SCENARIO_VARIABLE,
                Machine::scenario(&self.root),
            );
        command
    }

    pub async fn run(&self, arguments: &[&str]) -> Result<Output> {
        run(&mut self.command(arguments).into(), b"").await
    }

    pub fn watch(&self) -> Result<Daemon> {
        self.bench
            .spawn(&format!("watch-{}", self.name), &self.command(&["watch"]))
    }

    /// The agent as a direct child, to be measured or killed. It adds to [`Self::log`].
    pub fn start(&self, arguments: &[&str]) -> Result<tokio::process::Child> {
        process::child(self.command(arguments), &self.root.with_extension("log"))
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.root.with_extension("log")).unwrap_or_default()
    }

    pub async fn wait_log(&self, text: &str) -> Result<()> {
        wait_for(&format!("the log to say {text}"), async || {
            let log = self.log();
            ensure!(log.contains(text), "{log}");
            Ok(())
        })
        .await
    }

    /// Has the kernel log an Xid for the GPU with this index.
    pub fn xid(&self, gpu: u8, code: u32) -> Result<()> {
        crate::node::log_xid(&self.root, gpu, code)
    }

    /// What a reporting command, such as `status`, prints as JSON.
    pub async fn report(&self, command: &str) -> Result<Value> {
        let output = self.run(&[command, "--output", "json"]).await?;
        serde_json::from_str(&output.stdout).with_context(|| format!("{command}: {output:?}"))
    }

    /// Waits until `status` reports something for which `holds` is true, and returns it.
    pub async fn wait_status(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Result<Value> {
        wait_for(&format!("status to show {what}"), async || {
            let status = self.report("status").await?;
            ensure!(holds(&status), "{status}");
            Ok(status)
        })
        .await
    }
}
