//! The commands that run once and end. A peer runs in turn with the agent.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bench::{Bench, Beside, Disk, NodeSpec};

use crate::median;

const RUNS: usize = 31;

pub struct Cost {
    pub time: Duration,
    /// The highest peak, in MiB.
    pub memory: f64,
}

/// `init --skip run` on a booted node that has no configuration, for the agent and for nodeadm.
pub async fn write_config(
    bench: &Bench,
    binary: &Path,
    nodeadm: Option<&Path>,
    https: bool,
) -> Result<(Cost, Option<Cost>)> {
    let mut node = bench
        .node(NodeSpec {
            disk: Disk::Stock,
            ..NodeSpec::default()
        })
        .await?;
    let programs = [("time", Path::new("/usr/bin/time")), ("agent", binary)];
    for (name, path) in programs
        .into_iter()
        .chain(nodeadm.map(|path| ("peer", path)))
    {
        node.place(&format!("/opt/measured/{name}"), std::fs::read(path)?)?;
    }
    node.boot(bench.node_config()).await?;
    node.wait_cloud_init().await?;
    let endpoint = match https {
        true => bench::https_front(bench, node.aws.url()).await?,
        false => node.aws.url().into(),
    };
    let ca = bench.ca_base64();
    let script = format!(
        r#"cd /opt/measured; chmod +x *
        base64 -d <<<{ca} >>/etc/ssl/certs/ca-certificates.crt
        export AWS_ENDPOINT_URL={endpoint}
        forget() {{
            rm -rf /etc/kubernetes /etc/eks/kubelet /etc/containerd/* /var/lib/{{kubelet,gpu-node-agent}} /run/eks
        }}
        for _ in $(seq {RUNS}); do for program in agent peer; do
            [ -e $program ] || continue
            forget
            ./time --output /run/peak --format %M ./$program init --skip run >&2
            forget
            start=${{EPOCHREALTIME/./}}
            ./$program init --skip run &>/dev/null
            echo $program $((${{EPOCHREALTIME/./}} - start)) $(</run/peak)
            test -s /var/lib/kubelet/kubeconfig
        done; done"#
    );
    let printed = node.sh(&script).await?;
    let cost = |program: &str| {
        let (mut times, mut memory) = (Vec::new(), 0f64);
        let lines = printed
            .lines()
            .filter_map(|line| line.strip_prefix(program)?.trim().split_once(' '));
        for (microseconds, kibibytes) in lines {
            times.push(Duration::from_micros(microseconds.parse()?));
            memory = memory.max(kibibytes.parse::<f64>()? / 1024.0);
        }
        anyhow::Ok(Cost {
            time: median(times),
            memory,
        })
    };
    Ok((cost("agent")?, nodeadm.map(|_| cost("peer")).transpose()?))
}

pub async fn token(
    bench: &Bench,
    binary: &Path,
    aws_cli: Option<&Path>,
) -> Result<(Duration, Option<Duration>)> {
    let mut node = Beside::new(bench, "token", "").await?;
    let mut command = |program: &Path, verb: &[&str]| {
        node.binary = program.into();
        node.command(
            &[
                verb,
                &["--cluster-name", Bench::CLUSTER, "--region", "us-west-2"],
            ]
            .concat(),
        )
    };
    let mut agent = command(binary, &["token"]);
    let mut peer = aws_cli.map(|path| command(path, &["eks", "get-token"]));
    if let Some(peer) = &mut peer {
        // Older releases, such as Debian 12's, put the path straight after this.
        let address = format!("{}/", node.metadata.url());
        peer.env("AWS_EC2_METADATA_SERVICE_ENDPOINT", address);
    }
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..RUNS {
        ours.push(time(&mut agent)?);
        theirs.extend(peer.as_mut().map(time).transpose()?);
    }
    Ok((median(ours), peer.map(|_| median(theirs))))
}

fn time(command: &mut Command) -> Result<Duration> {
    let start = Instant::now();
    let output = command.output()?;
    ensure!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(start.elapsed())
}
