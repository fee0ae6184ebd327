//! GPUs whose counters are clean, and whose answers may not be.

use anyhow::{Context, Result, ensure};
use bench::{Bench, Node, shell_pod};
use cuda_stand_in::{Fault, Machine as Cuda};
use nvml_stand_in::Machine;
use stand_ins::as_cuda_sees;

use super::gate::cordon_history;
use super::{FOR_REPAIR, JOB, OWN, is_cordoned, node, wait_condition, wait_cordoned, wait_events};

const FOUR: &str = "g4dn.12xlarge";
const MISCALCULATION: Fault = Fault::WrongFloat { sm: Some(1) };

/// Four T4s, with this fault on those that NVML numbers so.
fn faulty(gpus: &[usize], fault: Fault) -> Cuda {
    let machine = Machine::t4(4);
    let mut cuda = as_cuda_sees(&machine);
    for gpu in &mut cuda.gpus {
        if gpus
            .iter()
            .any(|&index| machine.gpus[index].uuid() == gpu.uuid)
        {
            gpu.faults.push(fault.clone());
        }
    }
    cuda
}

fn error(code: u32) -> Fault {
    Fault::Error {
        function: "cuInit".into(),
        code,
    }
}

/// Leaves a job pending, and returns the version of the Nodes from before there is one.
async fn pending_job(bench: &Bench) -> Result<String> {
    bench.create_pod(shell_pod("job", JOB)).await?;
    let nodes = bench.nodes().list(&Default::default()).await?;
    nodes.metadata.resource_version.context("no version")
}

async fn has_never_taken_work(bench: &Bench, since: &str, node: &Node) -> Result<()> {
    let history = cordon_history(bench, since, node).await?;
    ensure!(
        history.len() > 2 && history.iter().all(|&it| it),
        "{history:?}"
    );
    let spec = bench.pods().get("job").await?.spec;
    ensure!(
        spec.and_then(|spec| spec.node_name).is_none(),
        "the job has a node"
    );
    Ok(())
}

/// Returns once the daemon has begun, and so also ended, some more passive checks.
async fn more_checks(node: &Node) -> Result<()> {
    let noted = node.hardware().join("nvml.json.callers");
    let count = || anyhow::Ok(std::fs::read_to_string(&noted)?.lines().count());
    let before = count()?;
    node.wait_for("more checks", async || {
        ensure!(count()? > before + 3, "there are too few");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_gpu_that_miscalculates_never_runs_a_pod_until_a_proof_passes() -> Result<()> {
    let bench = Bench::start().await?;
    let before = pending_job(&bench).await?;
    let mut node = node(&bench, FOUR, &Machine::t4(4), "").await?;
    node.set_cuda(&faulty(&[3], MISCALCULATION))?;
    node.boot(bench.bootstrap_script("")).await?;
    node.wait_entry(&["STEP=gpu-proof", "VERDICT=unhealthy", "GPUS=3"])
        .await?;
    node.wait_ready().await?;
    wait_condition(&node, FOR_REPAIR, "False", "GpuMiscalculates").await?;
    wait_events(&bench, &node, "NodeCondemned").await?;
    let described = bench
        .kubectl(&["describe", "node", node.name()], "")
        .await?;
    let why = "GPU 3 (0000:13:00): 8 of 16 blocks of arithmetic came out wrong, on SM 1";
    assert!(described.contains(why), "{described}");

    // Neither passive checks, nor a reboot whose proof cannot tell, let it in.
    node.set_cuda(&faulty(&[0, 1, 2, 3], error(999)))?;
    more_checks(&node).await?;
    node.reboot().await?;
    node.wait_entry(&["MESSAGE=quarantined the node before kubelet starts"])
        .await?;
    node.wait_entry(&["STANDING=condemned"]).await?;
    more_checks(&node).await?;
    has_never_taken_work(&bench, &before, &node).await?;

    node.set_machine(&Machine::t4(4))?;
    node.sh("gpu-node-agent prove").await?;
    node.wait_pod_output("job", "training").await?;
    wait_condition(&node, FOR_REPAIR, "True", "NoHardwareFault").await?;

    // A proof by hand takes a node out of service as well.
    node.set_cuda(&faulty(&[0], MISCALCULATION))?;
    node.sh("! gpu-node-agent prove").await?;
    node.wait_pod_output("job", "saving").await?;
    assert!(is_cordoned(&node).await?);
    node.sh("gpu-node-agent health clear").await?;
    wait_cordoned(&node, false).await
}

#[tokio::test]
async fn a_node_that_was_quarantined_before_its_proof_is_proved_before_it_takes_a_pod() -> Result<()>
{
    let bench = Bench::start().await?;
    let before = pending_job(&bench).await?;
    let mut late = Machine::t4(4);
    late.driver = None;
    let mut node = node(&bench, FOUR, &late, "wait_seconds = 0").await?;
    node.set_cuda(&faulty(&[2], MISCALCULATION))?;
    node.boot(bench.bootstrap_script("")).await?;
    node.wait_ready().await?;
    wait_condition(&node, OWN, "False", "DriverNotLoaded").await?;

    Machine::t4(4).write(node.hardware())?;
    wait_condition(&node, FOR_REPAIR, "False", "GpuMiscalculates").await?;
    has_never_taken_work(&bench, &before, &node).await
}

#[tokio::test]
async fn a_node_that_stays_out_gets_no_second_proof_until_it_is_cleared() -> Result<()> {
    let bench = Bench::start().await?;
    let mut node = node(&bench, FOUR, &Machine::t4(4), "on_failure = 'stay-out'").await?;
    node.set_cuda(&faulty(&[1], MISCALCULATION))?;
    node.boot(bench.bootstrap_script("")).await?;
    node.wait_unit("cloud-final", "failed").await?;
    node.exec(&["systemctl", "is-system-running", "--wait"])
        .await?;

    node.set_machine(&Machine::t4(4))?;
    node.sh("! systemctl restart gpu-node-agent-run").await?;
    assert!(bench.nodes().get_opt(node.name()).await?.is_none());
    node.sh("gpu-node-agent health clear; systemctl restart gpu-node-agent-run")
        .await?;
    node.wait_ready().await?;
    node.run_pod("job").await?;
    Ok(())
}

#[tokio::test]
async fn a_node_whose_fabric_comes_after_the_gate_takes_pods_by_itself() -> Result<()> {
    let bench = Bench::start().await?;
    pending_job(&bench).await?;
    let mut node = node(&bench, FOUR, &Machine::t4(4), "wait_seconds = 1").await?;
    node.set_cuda(&faulty(&[0, 1, 2, 3], error(802)))?;
    node.boot(bench.bootstrap_script("")).await?;
    wait_condition(&node, OWN, "False", "CudaNotReady").await?;
    more_checks(&node).await?;
    assert!(is_cordoned(&node).await?);
    node.set_machine(&Machine::t4(4))?;
    node.wait_pod_output("job", "training").await?;
    node.wait_entry(&["STEP=gpu-proof", "PHASE=gate"]).await?;
    let passed = |phase| ["STEP=gpu-proof", "VERDICT=healthy", phase];
    node.wait_entry(&passed("PHASE=watch")).await?;
    assert!(node.journal(&passed("PHASE=gate")).await?.is_empty());
    Ok(())
}

#[tokio::test]
async fn the_gate_lets_in_what_it_cannot_tell_and_keeps_out_a_faulty_image() -> Result<()> {
    let bench = Bench::start().await?;
    let mut node = node(&bench, FOUR, &Machine::t4(4), "").await?;
    node.set_cuda(&faulty(&[0, 1, 2, 3], MISCALCULATION))?;
    node.boot(bench.bootstrap_script("")).await?;
    node.wait_entry(&["STEP=gpu-proof", "VERDICT=unknown", "PRIORITY=4"])
        .await?;
    node.wait_ready().await?;
    node.run_pod("job").await?;
    wait_condition(&node, OWN, "True", "ChecksPassed").await?;
    wait_events(&bench, &node, "ProofInconclusive").await?;

    node.set_cuda(&faulty(&[0, 1, 2, 3], error(803)))?;
    node.reboot().await?;
    wait_condition(&node, OWN, "False", "CudaDriverMismatch").await?;
    wait_condition(&node, FOR_REPAIR, "Unknown", "CudaDriverMismatch").await?;
    more_checks(&node).await?;
    assert!(is_cordoned(&node).await?);

    // The annotation turns the proof off for the next gate too.
    let annotation = "gpu-node-agent/settings=health.prove = false";
    bench
        .kubectl(&["annotate", "node", node.name(), annotation], "")
        .await?;
    wait_events(&bench, &node, "SettingsChanged").await?;
    node.sh("gpu-node-agent health clear").await?;
    wait_cordoned(&node, false).await?;
    more_checks(&node).await?;
    let scenario = node.hardware().join("cuda.json");
    let before = Cuda::starts(&scenario).len();
    node.reboot().await?;
    node.wait_entry(&["STEP=gpu-check", "VERDICT=healthy"])
        .await?;
    assert_eq!(Cuda::starts(&scenario).len(), before);
    Ok(())
}
