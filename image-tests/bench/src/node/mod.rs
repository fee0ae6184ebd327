//! One instance: its metadata service, its view of AWS, its hardware and its disk.

mod access;
mod disk;
mod journal;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use nvml_stand_in::Machine;
use stand_ins::{Aws, Instance, Metadata};

pub(crate) use self::access::log_xid;
use self::disk::Layer;
pub use self::journal::Entry;
use crate::cluster::Bench;
use crate::process::{Daemon, ip, run};
use crate::tools::{agent_binary, is_real_root, node_root, source};

/// What is on a node's disk when it first boots.
#[derive(Clone, Debug, Default)]
pub enum Disk {
    /// The stock image after `gpu-node-agent install`.
    #[default]
    Installed,
    /// The stock image, without the agent.
    Stock,
    /// What [`Node::snapshot`] saved of another node.
    Snapshot(PathBuf),
}

#[derive(Clone, Debug)]
pub struct NodeSpec {
    /// The bench gives it an ID, an address and a name of its own.
    pub instance: Instance,
    pub machine: Machine,
    /// containerd's major version: 1 or 2.
    pub containerd: u8,
    /// Without a network plugin the Node does not become Ready.
    pub network_plugin: bool,
    pub disk: Disk,
}

impl NodeSpec {
    /// An instance with healthy hardware. See [`Instance::of_type`].
    pub fn of_type(instance_type: &str) -> Self {
        Self {
            instance: Instance::of_type(instance_type),
            machine: Machine::of_type(instance_type),
            containerd: 2,
            network_plugin: true,
            disk: Disk::default(),
        }
    }
}

impl Default for NodeSpec {
    fn default() -> Self {
        Self::of_type("g4dn.xlarge")
    }
}

/// A node, which is off until [`Node::boot`]. If the test panics, its logs are printed.
pub struct Node {
    power: Option<Daemon>,
    pub metadata: Metadata,
    pub aws: Aws,
    pub instance: Instance,
    host: u8,
    folder: PathBuf,
    root: PathBuf,
    layer: Layer,
    reported: AtomicBool,
    bench: Bench,
}

impl Bench {
    /// Prepares a node, without booting it.
    pub async fn node(&self, spec: NodeSpec) -> Result<Node> {
        ensure!(is_real_root(), "a node needs root: run this with sudo");
        let (site, host) = (self.site(), self.next_host());
        let mut instance = spec.instance;
        instance.instance_id = format!("i-0be9c40000000{:02x}{host:02x}", site.number);
        instance.local_ipv4 = site.address(host).to_string();
        let short = format!("ip-{}", instance.local_ipv4.replace('.', "-"));
        instance.private_dns_name = format!("{short}.{}.compute.internal", instance.region);
        let domain = instance.hostname.split_once('.');
        instance.hostname = domain.map_or(short.clone(), |(_, rest)| format!("{short}.{rest}"));
        self.enrol(&mut instance);

        let folder = self.folder().join(format!("node-{host}"));
        let node = Node {
            power: None,
            metadata: Metadata::serve(self.listener()?, &instance),
            aws: Aws::serve(self.listener()?, &instance),
            instance,
            host,
            layer: Layer(folder.join("layer")),
            folder,
            root: node_root().await?,
            reported: AtomicBool::new(false),
            bench: self.clone(),
        };
        let layer = &node.layer;
        layer
            .stock(self.tools(), &node.root, spec.containerd)
            .await?;
        if spec.network_plugin {
            let pods = node.pod_range();
            let reachable = [
                format!("{}/24", site.address(0)),
                format!("10.{}.0.0/16", site.number),
            ];
            layer.network_plugin(&pods, &reachable)?;
            ip(&format!("route add {pods} via {}", site.address(host))).await?;
        }
        node.connect_stand_ins()?;
        node.set_machine(&spec.machine)?;
        match spec.disk {
            Disk::Stock => {}
            Disk::Snapshot(saved) => copy_disk(&saved, &node.folder).await?,
            Disk::Installed => {
                layer.share(&agent_binary()?, "usr/bin/gpu-node-agent")?;
                node.bake("gpu-node-agent install >/dev/null")?;
            }
        }
        Ok(node)
    }

    /// A g4dn.xlarge that has joined through `bootstrap.sh`, is Ready and is being watched.
    pub async fn joined_node(&self) -> Result<Node> {
        let mut node = self.node(NodeSpec::default()).await?;
        node.boot(self.bootstrap_script("")).await?;
        node.wait_cloud_init().await?;
        node.wait_ready().await?;
        node.wait_entry(&["STEP=watching"]).await?;
        Ok(node)
    }
}

impl Node {
    /// The Node object's name.
    pub fn name(&self) -> &str {
        &self.instance.private_dns_name
    }

    /// Expects the node under another name, as an access entry for instance ID names would.
    pub fn rename(&mut self, name: &str) {
        self.instance.private_dns_name = name.to_owned();
        let credentials = self.instance.credentials();
        self.bench.webhook().allow_node(credentials, name);
    }

    /// Puts a file into the image, before the first boot. One that starts with `#!` is made executable.
    pub fn place(&self, path: &str, content: impl AsRef<[u8]>) -> Result<()> {
        ensure!(self.power.is_none(), "a running node needs `write`");
        self.layer.write(path, content)
    }

    /// Shows a folder of the host at `/run/bench/lent/NAME`, read-only, from the next boot on.
    pub fn lend(&self, name: &str, folder: &Path) -> Result<()> {
        let links = self.folder.join("lent");
        fs::create_dir_all(&links)?;
        Ok(std::os::unix::fs::symlink(folder, links.join(name))?)
    }

    /// Runs a script in the image, before systemd starts at the next boot.
    pub fn bake(&self, script: &str) -> Result<()> {
        let path = self.shared().join("bake");
        let earlier = fs::read_to_string(&path).unwrap_or_default();
        Ok(fs::write(path, format!("{earlier}{script}\n"))?)
    }

    /// The folder whose `sys/{bus,class,module}`, `proc/driver` and `dev` the node sees, live.
    pub fn hardware(&self) -> PathBuf {
        self.shared().join("hardware")
    }

    /// Changes the GPUs and EFA devices, also while the node runs.
    pub fn set_machine(&self, machine: &Machine) -> Result<()> {
        std::fs::create_dir_all(self.hardware())?;
        self.set_cuda(&stand_ins::as_cuda_sees(machine))?;
        Ok(machine.write(self.hardware())?)
    }

    /// How its GPUs compute, until [`Self::set_machine`] makes them healthy again.
    pub fn set_cuda(&self, machine: &cuda_stand_in::Machine) -> Result<()> {
        Ok(machine.write(&self.hardware().join("cuda.json"))?)
    }

    /// Boots, and returns once systemd answers. cloud-init and the metadata service
    /// both have `user_data`; empty means that there is none.
    pub async fn boot(&mut self, user_data: impl AsRef<[u8]>) -> Result<()> {
        ensure!(self.power.is_none(), "the node is running already");
        let seed = Layer(self.shared().join("seed"));
        seed.write("user-data", &user_data)?;
        let (id, name) = (&self.instance.instance_id, &self.instance.hostname);
        let identity = format!("instance-id: {id}\nlocal-hostname: {name}\n");
        seed.write("meta-data", identity)?;
        match user_data.as_ref() {
            [] => self.metadata.remove("user-data"),
            bytes => self.metadata.set_user_data(bytes),
        }

        let site = self.bench.site();
        let bench_name = site.folder.file_name().unwrap_or_default().display();
        let mut command = Command::new("unshare");
        command.arg("--net").arg(source("scripts/node"));
        command.arg(&self.folder);
        command.arg(format!("{bench_name}-{}", self.host));
        command.args([&site.bridge, &self.instance.local_ipv4]);
        command.arg(self.root.join("root"));
        let log = self.folder.join("node.log");
        self.power = Some(Daemon::script(&mut command, Some(log))?);
        self.wait_boot_after("").await
    }

    pub async fn boot_id(&self) -> Result<String> {
        let id = self.read("/proc/sys/kernel/random/boot_id").await?;
        Ok(id.trim().to_owned())
    }

    /// Waits until systemd answers in a boot other than `earlier`, which [`Node::boot_id`] gave.
    pub async fn wait_boot_after(&self, earlier: &str) -> Result<()> {
        self.wait_for("systemd to start", async || {
            ensure!(self.boot_id().await? != earlier, "it is the same boot");
            let script = "systemctl is-active dbus.socket systemd-journal-flush.service";
            ensure!(self.sh(script).await? == "active\nactive", "it is starting");
            Ok(())
        })
        .await
    }

    /// Shuts down in good order and boots again from the same disk.
    pub async fn reboot(&self) -> Result<()> {
        let earlier = self.boot_id().await?;
        // The shutdown may kill the command itself, so its exit code says nothing.
        self.exec(&["systemctl", "reboot", "--check-inhibitors=no"])
            .await?;
        self.wait_boot_after(&earlier).await
    }

    /// Cuts the power and boots again from the same disk.
    pub async fn reset(&self) -> Result<()> {
        let earlier = self.boot_id().await?;
        fs::write(self.folder.join("reset"), "")?;
        kill(self.init_pid()?, Signal::SIGKILL)?;
        self.wait_boot_after(&earlier).await
    }

    /// Cuts the power. [`Node::boot`] starts it again from the same disk.
    pub fn power_off(&mut self) {
        self.power = None;
    }

    /// Powers off and saves the disk, as EC2 does to make an AMI.
    pub async fn snapshot(mut self) -> Result<Disk> {
        self.power_off();
        let saved = self.folder.with_extension("snapshot");
        copy_disk(&self.folder, &saved).await?;
        Ok(Disk::Snapshot(saved))
    }

    fn pod_range(&self) -> String {
        format!("10.{}.{}.0/24", self.bench.site().number, self.host)
    }

    /// Lets this running node's pods reach those of another.
    pub async fn route_to(&self, other: &Node) -> Result<()> {
        let (pods, address) = (other.pod_range(), &other.instance.local_ipv4);
        self.sh(&format!("ip route add {pods} via {address}"))
            .await
            .map(drop)
    }

    /// The folder that the node sees as `/run/bench`.
    fn shared(&self) -> PathBuf {
        self.folder.join("shared")
    }

    fn connect_stand_ins(&self) -> Result<()> {
        let environment = [
            ("AWS_EC2_METADATA_SERVICE_ENDPOINT", self.metadata.url()),
            ("AWS_ENDPOINT_URL", self.aws.url()),
            ("NVML_STAND_IN_SCENARIO", "/run/bench/hardware/nvml.json"),
            ("CUDA_STAND_IN_SCENARIO", "/run/bench/hardware/cuda.json"),
        ];
        self.layer.identify(&self.instance, &environment)?;
        let pairs = environment.map(|(name, value)| format!("{name}={value}"));
        let path = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin HOME=/root";
        let exec = format!(
            "#!/bin/sh\nexec /usr/bin/env -i {path} {} \"$@\"\n",
            pairs.join(" ")
        );
        let shared = Layer(self.shared());
        shared.write("exec", exec)?;
        shared.write("images.tar", disk::images(&self.root)?)?;
        shared.write("hardware/dev/kmsg", "")?;
        Ok(fs::create_dir(self.shared().join("output"))?)
    }

    fn init_pid(&self) -> Result<Pid> {
        let text = fs::read_to_string(self.shared().join("pid")).context("the node is off")?;
        Ok(Pid::from_raw(text.trim().parse()?))
    }

    fn boot_log(&self) -> String {
        self.power.as_ref().map(Daemon::log).unwrap_or_default()
    }

    fn ensure_running(&self) -> Result<()> {
        self.power.iter().try_for_each(Daemon::ensure_running)?;
        self.bench.ensure_running()
    }

    /// Prints the node's logs, once.
    fn report(&self) {
        if !self.reported.swap(true, Ordering::Relaxed) {
            eprintln!("{}", self.diagnostics());
        }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.report();
        }
    }
}

/// `cp --archive` keeps the marks with which an overlay records deletions.
async fn copy_disk(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to)?;
    let mut copy = tokio::process::Command::new("cp");
    copy.arg("--archive");
    copy.args([from.join("upper"), from.join("containerd"), to.to_owned()]);
    run(&mut copy, b"").await?.stdout_if_ok().map(drop)
}
