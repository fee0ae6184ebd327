//! The demo, as a user runs it, and what it leaves on the host.

use std::collections::HashMap;
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use bench::{repository, run, wait_for};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::process::Command;

const DEMO: &str = env!("CARGO_BIN_EXE_demo");

fn isolated() -> Command {
    Command::new(repository().join("image-tests/isolate"))
}

#[track_caller]
fn assert_in_order(text: &str, parts: &[&str]) {
    let mut rest = text;
    for part in parts {
        let found = rest.split_once(part);
        (_, rest) = found.unwrap_or_else(|| panic!("no {part:?} in its place:\n{text}"));
    }
}

#[track_caller]
fn assert_no_step_was_lost(printed: &str) {
    let last = printed.lines().last().unwrap_or_default();
    assert!(last.starts_with("Steps lost: 0 of "), "{printed}");
}

#[tokio::test]
async fn the_demo_prints_the_story_whatever_aws_variables_are_set() -> Result<()> {
    let mut demo = isolated();
    demo.env("AWS_PROFILE", "absent")
        .env("AWS_REGION", "eu-west-1");
    let printed = run(demo.arg(DEMO), b"").await?.stdout_if_ok()?;
    let story = [
        "From the journal",
        "user-data",
        "VERDICT=healthy",
        "the Node is Ready",
        "training started",
        "KIND=spot",
        "cordon",
        "got SIGTERM",
        "checkpoint saved",
        "drained",
        "Ready,SchedulingDisabled",
    ];
    assert_in_order(&printed, &story);
    assert_no_step_was_lost(&printed);
    Ok(())
}

#[tokio::test]
async fn without_root_the_demo_says_so_and_drains_with_no_kubelet() -> Result<()> {
    let mut demo = Command::new("unshare");
    demo.arg("--map-root-user")
        .arg(isolated().as_std().get_program());
    let printed = run(demo.arg(DEMO), b"").await?.stdout_if_ok()?;
    let story = [
        "needs root",
        "no kubelet",
        "healthy",
        "evict",
        "drained",
        "SchedulingDisabled",
    ];
    assert_in_order(&printed, &story);
    assert_no_step_was_lost(&printed);
    Ok(())
}

#[tokio::test]
async fn the_bench_refuses_a_network_that_has_a_route_of_its_own() -> Result<()> {
    let script = "ip link add uplink up type bridge && ip route add default dev uplink && \"$0\"";
    let output = run(isolated().args(["sh", "-c", script, DEMO]), b"").await?;
    assert_eq!(output.code, Some(1));
    assert!(output.stderr.contains("image-tests/isolate"), "{output:?}");
    Ok(())
}

#[tokio::test]
async fn ctrl_c_leaves_nothing_behind() -> Result<()> {
    let mut demo = isolated();
    // A shell's background jobs ignore SIGINT, and so would their children.
    demo.args(["env", "--default-signal=INT", DEMO]);
    demo.stdout(Stdio::null()).kill_on_drop(true);
    demo.as_std_mut().process_group(0);
    let mut demo = demo.spawn()?;
    let pid = demo.id().context("the demo has ended")?;

    let (folder, processes) = wait_for("the node to run containerd", async || {
        let processes = descendants(pid);
        let named = |name: &str| {
            let comm =
                |pid: &u32| fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
            let found = processes.iter().find(|pid| comm(pid).trim() == name);
            found.copied().with_context(|| format!("no {name}"))
        };
        // Before the node boots, the bench runs containerd to ask for its version.
        named("systemd")?;
        named("containerd")?;
        let folder = fs::read_link(format!("/proc/{}/cwd", named("etcd")?))?;
        Ok((folder, processes))
    })
    .await?;
    let cgroups = fs::read_to_string(folder.join("node-100/cgroups"))?;
    let mut traces: Vec<PathBuf> = cgroups.lines().map(PathBuf::from).collect();
    traces.push(folder.clone());
    assert!(traces.iter().all(|path| path.exists()));
    let mounts = fs::read_to_string("/proc/self/mountinfo")?;
    assert!(!mounts.contains(&*folder.to_string_lossy()));

    // A terminal signals the whole foreground group. The demo has no handler, so this is also a kill.
    killpg(Pid::from_raw(pid as i32), Signal::SIGINT)?;
    assert!(!demo.wait().await?.success());
    wait_for("the clean-up", async || {
        let left: Vec<_> = traces.iter().filter(|path| path.exists()).collect();
        let alive: Vec<_> = processes.iter().filter(|pid| is_alive(**pid)).collect();
        ensure!(left.is_empty() && alive.is_empty(), "{left:?} {alive:?}");
        Ok(())
    })
    .await
}

fn descendants(ancestor: u32) -> Vec<u32> {
    let with_parent = |entry: fs::DirEntry| {
        let status = fs::read_to_string(entry.path().join("status")).ok()?;
        let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"))?;
        Some((
            entry.file_name().to_str()?.parse().ok()?,
            parent.trim().parse().ok()?,
        ))
    };
    let entries = fs::read_dir("/proc").expect("/proc").flatten();
    let parents: HashMap<u32, u32> = entries.filter_map(with_parent).collect();
    let line = |pid| std::iter::successors(parents.get(pid), |pid| parents.get(pid));
    let below = parents
        .keys()
        .filter(|pid| line(*pid).any(|up| *up == ancestor));
    below.copied().collect()
}

/// An ended process that nobody has collected yet has no program.
fn is_alive(pid: u32) -> bool {
    Path::new(&format!("/proc/{pid}/exe")).read_link().is_ok()
}
