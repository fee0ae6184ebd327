//! Reaching into a running node.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1;
use kube::api::Patch;
use serde_json::json;

use super::Node;
use crate::image::Image;
use crate::process::{Output, run};
use crate::wait::wait_for;

/// Appends an Xid to the `dev/kmsg` below `root`.
pub(crate) fn log_xid(root: &Path, gpu: u8, code: u32) -> Result<()> {
    let path = root.join("dev/kmsg");
    let sequence = std::fs::read_to_string(&path)?.lines().count() + 1;
    let bus = 0x10 + gpu;
    let record = format!("4,{sequence},0,-;NVRM: Xid (PCI:0000:{bus:02x}:00): {code}, stand-in\n");
    let mut log = std::fs::File::options().append(true).open(path)?;
    Ok(log.write_all(record.as_bytes())?)
}

impl Node {
    /// The way in. `/run/bench/exec` exists only in a node, so a stale process ID runs nothing.
    pub fn command(&self, arguments: &[&str]) -> Result<Command> {
        let mut command = Command::new("nsenter");
        command.args(["--target", &self.init_pid()?.to_string()]);
        command.args(["--mount", "--uts", "--ipc", "--net", "--pid", "--cgroup"]);
        // A shutdown stops every process for a moment. nsenter would stop with its child and stay
        // so, and the child that it never reaps would keep the node from ending. A shell just waits.
        command.args([
            "--no-fork",
            "/bin/sh",
            "-c",
            r#"/run/bench/exec "$@"; exit"#,
            "sh",
        ]);
        command.args(arguments);
        Ok(command)
    }

    /// Runs a command as root in the node. A non-zero exit code is not an error.
    pub async fn exec(&self, arguments: &[&str]) -> Result<Output> {
        run(&mut self.command(arguments)?.into(), b"").await
    }

    /// Runs a bash script that must succeed, and returns what it printed, trimmed.
    pub async fn sh(&self, script: &str) -> Result<String> {
        let output = self
            .exec(&["bash", "-euo", "pipefail", "-c", script])
            .await?;
        let printed = output.stdout_if_ok();
        let printed = printed.with_context(|| format!("in the node: {script}"))?;
        Ok(printed.trim().to_owned())
    }

    /// Where the host sees the running node's `/`, sockets included.
    pub fn files(&self) -> Result<PathBuf> {
        let files = PathBuf::from(format!("/proc/{}/root", self.init_pid()?));
        ensure!(files.join("run/bench/exec").exists(), "the node is off");
        Ok(files)
    }

    pub async fn read(&self, path: &str) -> Result<String> {
        self.exec(&["cat", "--", path]).await?.stdout_if_ok()
    }

    /// Writes a file and its folders. A file that starts with `#!` is made executable.
    pub async fn write(&self, path: &str, content: impl AsRef<[u8]>) -> Result<()> {
        let content = content.as_ref();
        let mode = if content.starts_with(b"#!") {
            "755"
        } else {
            "644"
        };
        let script = r#"install -D -m "$1" /dev/stdin "$2.new" && mv "$2.new" "$2""#;
        let command = self.command(&["sh", "-c", script, "sh", mode, path])?;
        let output = run(&mut command.into(), content).await?;
        output.stdout_if_ok().map(drop)
    }

    /// Adds an image to containerd, which must be running.
    pub async fn import(&self, image: Image) -> Result<()> {
        let command = self.command(&["ctr", "-n", "k8s.io", "images", "import", "-"])?;
        let output = run(&mut command.into(), &Image::archive(&[image])?).await?;
        output.stdout_if_ok().map(drop)
    }

    /// Appends records, each ending in a newline, to the node's `/dev/kmsg`.
    pub fn kmsg(&self, records: &str) -> Result<()> {
        let path = self.hardware().join("dev/kmsg");
        let mut log = std::fs::File::options().append(true).open(path)?;
        Ok(log.write_all(records.as_bytes())?)
    }

    /// Has the kernel log an Xid for the GPU with this index.
    pub fn xid(&self, gpu: u8, code: u32) -> Result<()> {
        log_xid(&self.hardware(), gpu, code)
    }

    /// Writes the count that the device plugin would report.
    pub async fn advertise_gpus(&self, count: usize) -> Result<()> {
        let gpus = json!({"nvidia.com/gpu": count.to_string()});
        let status = Patch::Merge(json!({"status": {"capacity": gpus, "allocatable": gpus}}));
        let (nodes, options) = (self.bench.nodes(), Default::default());
        nodes.patch_status(self.name(), &options, &status).await?;
        Ok(())
    }

    /// Silently drops everything that the node and its pods send to the API server.
    pub async fn cut_off_api_server(&self) -> Result<()> {
        let address = self.bench.site().address(1);
        let nobody = "lladdr 02:00:00:00:00:00 nud permanent";
        let script = format!("ip neighbour replace {address} dev eth0 {nobody}");
        self.sh(&script).await.map(drop)
    }

    pub async fn reconnect_api_server(&self) -> Result<()> {
        let address = self.bench.site().address(1);
        let script = format!("ip neighbour delete {address} dev eth0");
        self.sh(&script).await.map(drop)
    }

    /// [`wait_for`], with the node's logs in the error.
    pub async fn wait_for<T>(
        &self,
        what: &str,
        mut probe: impl AsyncFnMut() -> Result<T>,
    ) -> Result<T> {
        let outcome = wait_for(what, async || {
            self.ensure_running()?;
            probe().await
        });
        let outcome = outcome.await;
        outcome.inspect_err(|_| self.report())
    }

    /// The Node object.
    pub async fn object(&self) -> Result<v1::Node> {
        Ok(self.bench.nodes().get(self.name()).await?)
    }

    /// Waits until this boot's kubelet reports Ready and the passing taints have gone.
    /// The node may still be cordoned.
    pub async fn wait_ready(&self) -> Result<v1::Node> {
        let boot_id = self.boot_id().await?;
        self.wait_for("the Node to be Ready", async || {
            let node = self.object().await?;
            let status = json!(node.status);
            let booted = &status["nodeInfo"]["bootID"];
            ensure!(*booted == boot_id, "kubelet has not reported this boot");
            let mut conditions = status["conditions"].as_array().into_iter().flatten();
            let ready = conditions.find(|condition| condition["type"] == "Ready");
            let ready = ready.context("it has no Ready condition")?;
            ensure!(ready["status"] == "True", "{}", ready["message"]);
            let taints = json!(node.spec)["taints"].to_string();
            let passing = ["/not-ready", "/unreachable", "/uninitialized"];
            let tainted = passing.iter().any(|key| taints.contains(key));
            ensure!(!tainted, "its taints are {taints}");
            Ok(node)
        })
        .await
    }

    /// Waits for cloud-init to end. Fails if the user data did.
    pub async fn wait_cloud_init(&self) -> Result<()> {
        let result = async || self.read("/run/cloud-init/result.json").await;
        let result = self.wait_for("cloud-init to end", result).await?;
        let errors = &serde_json::from_str::<serde_json::Value>(&result)?["v1"]["errors"];
        if *errors != json!([]) {
            self.report();
            anyhow::bail!("cloud-init failed: {errors}");
        }
        Ok(())
    }

    /// Waits until a unit's `ActiveState` is `state`, such as `active` or `failed`.
    pub async fn wait_unit(&self, unit: &str, state: &str) -> Result<()> {
        self.wait_for(&format!("{unit} to be {state}"), async || {
            let found = self.exec(&["systemctl", "is-active", unit]).await?.stdout;
            ensure!(found.trim() == state, "it is {found}");
            Ok(())
        })
        .await
    }

    /// What the [`crate::shell_pod`] of this name has printed on this node, in any boot.
    pub fn pod_output(&self, name: &str) -> String {
        let path = self.shared().join(format!("output/{name}.log"));
        std::fs::read_to_string(path).unwrap_or_default()
    }

    /// Waits until that output holds `text`, and returns all of it.
    pub async fn wait_pod_output(&self, name: &str, text: &str) -> Result<String> {
        self.wait_for(&format!("the pod {name} to print {text:?}"), async || {
            let output = self.pod_output(name);
            ensure!(output.contains(text), "it printed {output:?}");
            Ok(output)
        })
        .await
    }

    /// Shows that a new pod is scheduled here and runs. It tolerates the node's taints, but not a cordon.
    pub async fn run_pod(&self, name: &str) -> Result<()> {
        let taints = self.object().await?.spec.and_then(|spec| spec.taints);
        let keys = taints.into_iter().flatten().map(|taint| taint.key);
        let own = keys.filter(|key| !key.starts_with("node.kubernetes.io/"));
        let tolerations = own.map(|key| json!({"key": key, "operator": "Exists"}));
        let mut pod = crate::pod::shell_pod(name, "echo ran");
        pod["spec"]["restartPolicy"] = json!("Never");
        pod["spec"]["tolerations"] = tolerations.collect();
        pod["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": self.name()});
        self.bench.create_pod(pod).await?;
        self.wait_pod_output(name, "ran").await.map(drop)
    }
}
