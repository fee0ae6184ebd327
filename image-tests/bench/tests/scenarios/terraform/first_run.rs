//! `make first-run`, with the real Terraform, Packer, AWS CLI and kubectl.

mod ssm;
mod user;

use std::fs;
use std::io::Read;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use bench::{Bench, Image, Node, NodeSpec, PATIENCE, repository, wait_for};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde_json::json;
use stand_ins::{Fault, Reply};

use self::user::{RPM, User, ends_with};
use super::account::element;
use super::leftovers::Inventory;
use super::node_group::user_data;

const DENIED: Fault = Fault::Error(403, "UnauthorizedOperation");

#[tokio::test(flavor = "multi_thread")]
async fn it_asks_first_and_a_failure_still_destroys() -> Result<()> {
    let user = User::new().await?;
    let before = Inventory::take(&user.world).await?;
    let ami = format!("AMI={}", user.world.account.publish_ami("1.34").await?);
    let images = user.images().await?;
    for (variables, remedy) in [
        ("KEEP=yes", "set it to 1"),
        ("AMI=ami-1", "give an ID"),
        (&format!("{ami} {RPM}"), "only one of them"),
        ("VARS=mine.pkrvars.hcl", "PKR_VAR_name"),
        ("AGENT=missing", "cannot run `fleet rehearse`"),
        (&format!("{ami} AWS_REGION=us-west-2a"), "set AWS_REGION"),
    ] {
        user.types(&format!("YES=1 {variables} first-run/run"), 2, &[remedy])
            .await?;
    }
    let agreed = format!("YES=1 {ami} first-run/run");
    user.aws
        .fail("GetCallerIdentity", 1, Fault::Error(403, "ExpiredToken"));
    user.types(&agreed, 1, &["ExpiredToken", "aws sso login"])
        .await?;
    user.set_quota(0);
    user.types(
        &agreed,
        1,
        &["is 0 vCPUs in us-west-2", "--desired-value 4"],
    )
    .await?;
    user.set_quota(4);
    let price = ["$0.600 an hour  an EKS 1.34", "$1.29 an hour", "Set YES=1"];
    user.types(&format!("yes | make first-run {ami}"), 2, &price)
        .await?;
    let mut changes = user.aws.actions();
    changes.retain(|action| !action.starts_with("Describe") && !action.starts_with("Get"));
    ensure!(
        changes.is_empty() && !user.runs().exists(),
        "it did {changes:?}"
    );

    user.aws.fail("DescribeAvailabilityZones", 9, DENIED);
    let checklist = [
        "about $1.09",
        "passed   ami\nFAILED   cluster\nskipped  gpu-pod",
        "passed   destroy",
    ];
    user.types(&format!("YES=1 {RPM} first-run/run"), 1, &checklist)
        .await?;
    let log = fs::read_to_string(user.result("cluster.log")?)?;
    ensure!(log.contains("UnauthorizedOperation"), "{log}");
    ensure!(
        user.aws
            .actions()
            .iter()
            .any(|action| action == "CreateImage")
    );
    nothing_is_left(&user, &before, &images).await
}

#[tokio::test(flavor = "multi_thread")]
async fn the_checks_run_on_the_node_beside_its_daemon() -> Result<()> {
    let user = User::new().await?;
    let node = gpu_node(&user.world.bench, user.world.bench.node_config().as_bytes()).await?;
    let id = &node.instance.instance_id;
    let group = format!(
        "<AutoScalingGroups><member><Instances><member><InstanceId>{id}</InstanceId>\
         <LifecycleState>InService</LifecycleState></member></Instances></member></AutoScalingGroups>"
    );
    user.aws.on("DescribeAutoScalingGroups", move |call| {
        Reply::xml(call, &group)
    });
    user.aws.on("GetConsoleOutput", |call| {
        Reply::xml(call, "<output>Ym9vdA==</output>")
    });
    let (live, results) = (user.runs().join("live"), user.runs().join("results"));
    fs::create_dir_all(&live)?;
    fs::create_dir_all(&results)?;
    fs::copy(user.world.bench.admin_kubeconfig(), live.join("kubeconfig"))?;
    fs::write(
        live.join("run.env"),
        format!("export RUN=bench RESULTS={}", results.display()),
    )?;

    let checks = async {
        let daemon = "systemctl show --property MainPID gpu-node-agent-watch";
        let before = node.sh(daemon).await?;
        user.types(
            "first-run/steps/test-gpu",
            0,
            &["prove: healthy", "standing=\"fit\""],
        )
        .await?;
        ensure!(node.sh(daemon).await? == before, "the daemon was restarted");
        ensure!(json!(node.object().await?)["spec"]["unschedulable"].is_null());

        // Noise makes the bundle longer than one answer of SSM's.
        node.sh("head -c 30000 /dev/urandom | base64 -w 60 | sed 's/..../& /g' | systemd-run --pipe --unit noise systemd-cat -t gpu-node-agent; systemctl stop kubelet").await?;
        user.types(
            "first-run/steps/acceptance",
            1,
            &["ok      the GPUs", "FAILED  kubelet is running"],
        )
        .await?;
        user.types("first-run/steps/record", 0, &[]).await
    };
    tokio::select! {
        outcome = checks => outcome?,
        failure = user.ssm.serve(id, &node) => return failure,
    }
    let size = fs::metadata(user.result("node.tar.gz")?)?.len();
    ensure!(size > 24_000, "the bundle has only {size} bytes");
    the_record_is_of(&user, &node)
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "slow: `make test-first-run` runs it"]
async fn a_whole_run_passes_and_leaves_nothing() -> Result<()> {
    let user = User::new().await?;
    let (world, images) = (&user.world, user.images().await?);
    let before = Inventory::take(world).await?;
    let line = format!("make first-run YES=1 {RPM}");
    let run = user.types(&line, 0, &["passed   rehearse", "passed   destroy"]);
    let launch = async {
        let id = wait_for("the group's instance", async || {
            let form = "Action=DescribeAutoScalingGroups&AutoScalingGroupNames.member.1=bench-gpu";
            let group = world.account.query("autoscaling", form).await?;
            Ok((
                element(&group, "InstanceId")?,
                element(&group, "LaunchTemplateId")?,
            ))
        });
        let (id, template) = id.await?;
        let form = format!("Action=DescribeLaunchTemplateVersions&LaunchTemplateId={template}");
        let template = world.account.query("ec2", &form).await?;
        let node = gpu_node(&world.bench, &user_data(&template)?).await?;
        offer_a_gpu(&node).await?;
        anyhow::Ok((id, node))
    };
    tokio::pin!(run);
    let (id, node) = tokio::select! {
        early = &mut run => return early.and(Err(anyhow::anyhow!("it needed no node"))),
        launched = launch => launched?,
    };
    tokio::select! {
        outcome = run => outcome?,
        failure = user.ssm.serve(&id, &node) => return failure,
    }
    for (name, text) in [
        ("gpu-pod.log", "a stand-in GPU"),
        ("acceptance.log", " passed, 0 failed"),
        ("test-gpu.log", "prove: healthy"),
        ("rehearse.log", "is told, with SIGUSR1"),
        ("rehearse.log", "resumed from step"),
    ] {
        let log = fs::read_to_string(user.result(name)?)?;
        ensure!(log.contains(text), "{name} has no {text:?}: {log}");
    }
    the_record_is_of(&user, &node)?;
    // The bench outlives its EKS cluster, and so would these.
    world
        .bench
        .kubectl(&["delete", "jobs,pods", "--all"], "")
        .await?;
    nothing_is_left(&user, &before, &images).await
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "slow: `make test-first-run` runs it"]
async fn ctrl_c_in_the_apply_still_destroys() -> Result<()> {
    let user = User::new().await?;
    let before = Inventory::take(&user.world).await?;
    let ami = user.world.account.publish_ami("1.36").await?;
    let images = user.images().await?;
    // If the tests run as a shell's background job, they inherit an ignored SIGINT.
    let line = format!("YES=1 AMI={ami} exec env --default-signal=INT first-run/run");
    let mut command = user.command(&line)?;
    command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let child = command.process_group(0).kill_on_drop(true).spawn()?;
    let group = Pid::from_raw(child.id().context("it has ended")?.try_into()?);
    for action in ["CreateNatGateway", "DeleteNatGateway"] {
        wait_for(action, async || {
            ensure!(
                user.aws.actions().iter().any(|made| made == action),
                "no such call"
            );
            Ok(())
        })
        .await?;
        killpg(group, Signal::SIGINT)?;
    }
    let output = tokio::time::timeout(PATIENCE, child.wait_with_output()).await??;
    let output = bench::Output {
        code: output.status.code(),
        stdout: String::from_utf8(output.stdout)?,
        stderr: String::from_utf8(output.stderr)?,
    };
    ends_with(&output, 3, &["stopped  cluster", "passed   destroy"])?;
    nothing_is_left(&user, &before, &images).await
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "slow: `make test-first-run` runs it"]
async fn what_is_kept_is_destroyed_later_or_named() -> Result<()> {
    let user = User::new().await?;
    let (before, images) = (Inventory::take(&user.world).await?, user.images().await?);
    let answering =
        |answer| format!("echo {answer} | KEEP=1 {RPM} script -qec first-run/run /dev/null");
    user.types(&answering("n"), 1, &["Go ahead?", "Nothing was created"])
        .await?;
    user.aws.fail("DescribeAvailabilityZones", 9, DENIED);
    user.types(&answering("y"), 1, &["FAILED   cluster", "is billed until"])
        .await?;
    let kept = user.images().await?;
    ensure!(kept.len() == images.len() + 2, "{kept:?}");
    let findable = "Action=DescribeImages&Filter.1.Name=tag-key&Filter.1.Value.1=gpu-node-agent/kubernetes-version";
    let findable = user.world.account.query("ec2", findable).await?;
    ensure!(
        !findable.contains("<imageId>"),
        "other clusters would take it"
    );
    user.types("YES=1 first-run/run", 2, &["has not been destroyed"])
        .await?;

    let destroy = "first-run/run destroy";
    let other = "<GetCallerIdentityResponse><GetCallerIdentityResult><Account>444455556666</Account></GetCallerIdentityResult></GetCallerIdentityResponse>";
    user.aws
        .fail("GetCallerIdentity", 1, Fault::Garbage(other.into()));
    user.types(
        destroy,
        3,
        &["for the account 444455556666", "still billed"],
    )
    .await?;
    user.aws.fail("DeleteSnapshot", 9, DENIED);
    user.types(
        destroy,
        1,
        &["still billed in us-west-2:\n    snapshot snap-"],
    )
    .await?;
    user.aws.clear_faults();
    user.types("make first-run-destroy", 0, &["passed   destroy"])
        .await?;
    user.types("make first-run-destroy", 0, &["No first run has left"])
        .await?;
    nothing_is_left(&user, &before, &images).await
}

/// A node with what the AMI has beyond the bench's disk, and a GPU as small as the stand-in's.
async fn gpu_node(bench: &Bench, user_data: &[u8]) -> Result<Node> {
    let mut spec = NodeSpec::default();
    let gpu = &mut spec.machine.gpus[0];
    gpu.memory_mib = 1;
    let listing = format!(
        "0, {}, {}, 0000{}, 1",
        gpu.uuid(),
        gpu.name,
        gpu.address.to_uppercase()
    );
    let mut cuda = stand_ins::as_cuda_sees(&spec.machine);
    cuda.gpus[0].memory_bytes = 3 << 19;

    let mut node = bench.node(spec).await?;
    node.place(
        "/usr/bin/nvidia-smi",
        format!("#!/bin/sh\necho '{listing}, 580.95.05, [N/A]'\n"),
    )?;
    let acceptance = fs::read(repository().join("image-tests/acceptance"))?;
    node.place("/usr/libexec/gpu-node-agent/acceptance", acceptance)?;
    node.boot(user_data).await?;
    node.wait_ready().await?;
    node.wait_entry(&["STEP=watching"]).await?;
    node.set_cuda(&cuda)?;
    Ok(node)
}

/// In place of the registry, and of NVIDIA's device plugin and runtime.
async fn offer_a_gpu(node: &Node) -> Result<()> {
    let name = "public.ecr.aws/amazonlinux/amazonlinux:2023-minimal";
    let image = Image::new(name, json!({"Env": ["PATH=/bin"]}))
        .copy(node.files()?.join("usr/bin/busybox"), "bin/busybox")?
        .link("bin/sh", "busybox")
        .link("bin/cat", "busybox")
        .file("bin/nvidia-smi", "#!/bin/sh\necho a stand-in GPU\n");
    node.import(image).await?;
    node.advertise_gpus(1).await
}

fn the_record_is_of(user: &User, node: &Node) -> Result<()> {
    let mut bundle = Vec::new();
    flate2::read::GzDecoder::new(fs::File::open(user.result("node.tar.gz")?)?)
        .read_to_end(&mut bundle)?;
    for record in [bundle, fs::read(user.result("nodes.txt")?)?] {
        ensure!(
            String::from_utf8_lossy(&record).contains(node.name()),
            "a record does not name the node"
        );
    }
    Ok(())
}

async fn nothing_is_left(user: &User, before: &Inventory, images: &[String]) -> Result<()> {
    let now = Inventory::take(&user.world).await?;
    let (mut kinds, same) = (before.unchanged_since(before), now.unchanged_since(before));
    kinds.retain(|kind| !same.contains(kind));
    ensure!(kinds.is_empty(), "something is left in {kinds:?}");
    assert_eq!(user.images().await?, images);
    ensure!(
        !user.runs().join("live").exists(),
        "the run's state is left"
    );
    user.own_files_are_untouched()
}
