//! Measures a release build, and prints each figure beside its peer's.
//! docs/figures.md gives the method.

mod boot;
mod commands;
mod daemon;
mod fleet;
mod gangs;
mod metrics;
mod relay;
mod told;
mod usage;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use bench::Bench;
use clap::{Parser, ValueEnum};

#[derive(Parser)]
struct Arguments {
    binary: PathBuf,
    /// Run this nodeadm in turn with the agent
    #[arg(long)]
    nodeadm: Option<PathBuf>,
    /// Run this AWS CLI in turn with the agent
    #[arg(long)]
    aws_cli: Option<PathBuf>,
    /// Measure these parts alone
    #[arg(long, value_delimiter = ',')]
    only: Vec<Part>,
}

/// In order. The relay is last, since its Nodes keep the controllers busy.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Size,
    Config,
    Token,
    Idle,
    Metrics,
    Drain,
    Gangs,
    Told,
    Boot,
    Controller,
    Fleet,
    Relay,
}

#[tokio::main]
async fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let binary = &arguments.binary.canonicalize()?;
    usage::uncache(binary)?;
    let bench = &Bench::start().await?;
    println!(
        "A peer's figure marked * was recorded on another two-core machine, and not run here.\n"
    );
    row("WORK", "MEASURED", "TARGET", "PEER");
    let wanted = |part: &&Part| arguments.only.is_empty() || arguments.only.contains(part);
    for part in Part::value_variants().iter().filter(wanted) {
        match part {
            Part::Size => size(binary)?,
            Part::Config => config(bench, binary, arguments.nodeadm.as_deref()).await?,
            Part::Token => token(bench, binary, arguments.aws_cli.as_deref()).await?,
            Part::Idle => idle(bench, binary).await?,
            Part::Metrics => metrics(bench, binary).await?,
            Part::Drain => drain(bench, binary).await?,
            Part::Gangs => gangs(bench, binary).await?,
            Part::Told => told(bench, binary).await?,
            Part::Controller => controller(binary).await?,
            Part::Fleet => fleet(binary).await?,
            Part::Boot => boot(bench, binary).await?,
            Part::Relay => relay(bench, binary).await?,
        }
    }
    Ok(())
}

fn size(binary: &Path) -> Result<()> {
    let size = binary.metadata()?.len() as f64 / 1e6;
    figure(
        "Stripped binary",
        size,
        Some(40.0),
        "MB",
        "nodeadm 48 MB*, and the handler 68 MB*",
    );
    Ok(())
}

/// Over plain HTTP nodeadm skips the system's certificates, which the AWS SDK for Rust always
/// reads. So a peer sets the target only over HTTPS, where both do what they do on EC2.
async fn config(bench: &Bench, binary: &Path, nodeadm: Option<&Path>) -> Result<()> {
    let (ours, theirs) = commands::write_config(bench, binary, nodeadm, false).await?;
    let here = theirs.map_or(String::new(), |it| {
        format!(", {:.0} ms here", millis(it.time))
    });
    let peer = format!("nodeadm 48 ms*{here}; bootstrap.sh 1560 ms*");
    figure(
        "Write a node's config",
        millis(ours.time),
        Some(24.0),
        "ms",
        &peer,
    );

    let (ours, theirs) = commands::write_config(bench, binary, nodeadm, true).await?;
    let time = theirs.as_ref().map(|it| millis(it.time));
    let peer = time.map_or(String::new(), |time| format!("nodeadm {time:.0} ms"));
    figure(
        "  with EC2 over HTTPS",
        millis(ours.time),
        time.map(|time| time / 2.0),
        "ms",
        &peer,
    );
    let peer = theirs.map_or("nodeadm 27 MiB*".into(), |it| {
        format!("nodeadm {:.0} MiB", it.memory)
    });
    figure("  peak memory", ours.memory, Some(20.0), "MiB", &peer);
    Ok(())
}

async fn fleet(binary: &Path) -> Result<()> {
    let figures = fleet::measure(binary, 5000).await?;
    let kubectl = millis(figures.kubectl);
    figure(
        "fleet status, 5000 Nodes",
        millis(figures.status),
        Some(2.0 * kubectl),
        "ms",
        &format!("kubectl get nodes {kubectl:.0} ms"),
    );
    figure(
        "  marking them all",
        figures.marks.as_secs_f64(),
        None,
        "s",
        "",
    );
    Ok(())
}

async fn token(bench: &Bench, binary: &Path, aws_cli: Option<&Path>) -> Result<()> {
    let (ours, theirs) = commands::token(bench, binary, aws_cli).await?;
    let (mark, time) = theirs.map_or(("*", 530.0), |time| ("", millis(time)));
    let peer = format!("aws eks get-token {time:.0} ms{mark}");
    figure("One token", millis(ours), Some(time / 20.0), "ms", &peer);
    Ok(())
}

fn handler(figure: &str) -> String {
    format!("node-termination-handler {figure}*")
}

async fn idle(bench: &Bench, binary: &Path) -> Result<()> {
    let (share, requests) = daemon::idle(bench, binary).await?;
    figure(
        "Idle, share of a core",
        share * 100.0,
        Some(0.2),
        "%",
        &handler("0.06 %"),
    );
    figure("  metadata requests", requests, Some(10.0), "/s", "");
    Ok(())
}

async fn metrics(bench: &Bench, binary: &Path) -> Result<()> {
    let scraped = metrics::run(bench, binary).await?;
    let share = scraped.share * 100.0;
    figure("Eight GPUs, scraped every 15 s", share, Some(0.5), "%", "");
    figure("  peak memory", scraped.peak_memory, Some(24.0), "MiB", "");
    figure("  one scrape", millis(scraped.scrape), None, "ms", "");
    Ok(())
}

async fn drain(bench: &Bench, binary: &Path) -> Result<()> {
    let cordon = millis(daemon::notice_to_cordon(bench, binary).await?);
    figure(
        "Spot notice to cordon",
        cordon,
        Some(250.0),
        "ms",
        &handler("2100 ms"),
    );
    for (pods, runs) in [(110, 7), (1100, 1)] {
        let drain = daemon::drain(bench, binary, pods, runs).await?;
        let target = 2.0 * millis(drain.server_alone) + millis(daemon::POLL);
        let peer = |figure| {
            if pods == 110 {
                handler(figure)
            } else {
                String::new()
            }
        };
        figure(
            &format!("Notice to {pods} pods evicted"),
            millis(drain.agent),
            Some(target),
            "ms",
            &peer("22000 ms"),
        );
        figure(
            "  the API server alone",
            millis(drain.server_alone),
            None,
            "ms",
            "",
        );
        figure(
            "  peak memory",
            drain.peak_memory,
            (pods == 110).then_some(24.0),
            "MiB",
            &peer("55 MiB"),
        );
    }
    Ok(())
}

async fn gangs(bench: &Bench, binary: &Path) -> Result<()> {
    for pods in [2, 16, 256] {
        let stop = gangs::stop(bench, binary, pods, 7).await?;
        let floor = millis(stop.server_alone);
        let target = 2.0 * floor + millis(daemon::POLL);
        figure(
            &format!("Notice to a gang of {pods} stopped"),
            millis(stop.agent),
            Some(target),
            "ms",
            "",
        );
        figure("  the API server alone", floor, None, "ms", "");
        figure(
            "  the controller's peak memory",
            stop.peak_memory,
            None,
            "MiB",
            "",
        );
    }
    Ok(())
}

async fn told(bench: &Bench, binary: &Path) -> Result<()> {
    let late = told::run(bench, binary).await?;
    for (way, late, target) in [
        ("Deadline over 1 s late, own file", late.own_file, Some(0.0)),
        ("  downward API", late.downward, None),
        ("  the same, by one plain patch", late.downward_alone, None),
    ] {
        figure(
            way,
            100.0 * late as f64 / told::TRIES as f64,
            target,
            "%",
            "",
        );
    }
    Ok(())
}

async fn controller(binary: &Path) -> Result<()> {
    let memory = gangs::memory(binary, 1000, 30_000).await?;
    figure(
        "Controller, 1000 Nodes, 30000 pods",
        memory,
        Some(50.0),
        "MiB",
        "",
    );
    Ok(())
}

async fn boot(bench: &Bench, binary: &Path) -> Result<()> {
    for (name, user_data) in [
        ("NodeConfig", bench.node_config()),
        ("script", bench.bootstrap_script("")),
    ] {
        let boot = boot::to_first_pod(bench, binary, &user_data).await?;
        figure(
            &format!("Boot to first pod, {name}"),
            millis(boot.total),
            None,
            "ms",
            "",
        );
        figure("  in the agent", millis(boot.agent), None, "ms", "");
    }
    Ok(())
}

async fn relay(bench: &Bench, binary: &Path) -> Result<()> {
    for nodes in [100, 1000] {
        let (time, memory) = relay::run(bench, binary, nodes).await?;
        figure(
            &format!("Relay, {nodes} Nodes, {} messages", nodes * relay::EACH),
            millis(time),
            None,
            "ms",
            "",
        );
        figure("  peak memory", memory, None, "MiB", "");
    }
    Ok(())
}

fn figure(work: &str, measured: f64, target: Option<f64>, unit: &str, peer: &str) {
    let target = target.map_or(String::new(), |target| {
        let verdict = if measured <= target { "met" } else { "MISSED" };
        format!("{target:.1} {unit}: {verdict}")
    });
    row(work, &format!("{measured:.2} {unit}"), &target, peer);
}

fn row(work: &str, measured: &str, target: &str, peer: &str) {
    println!(
        "{}",
        format!("{work:34}{measured:>12}  {target:20}{peer}").trim_end()
    );
}

fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1000.0
}

fn median(times: impl IntoIterator<Item = Duration>) -> Duration {
    let mut times = Vec::from_iter(times);
    times.sort();
    times[times.len() / 2]
}
