//! `prove`, with its real kernels, which the CUDA stand-in interprets.

mod errors;
mod faults;
mod healthy;
mod real_cuda;

use std::path::PathBuf;
use std::process::Command;

use cuda_stand_in::{Fault, Machine as Cuda, SCENARIO_VARIABLE};
use nvml_stand_in::Machine;

use super::{Report, node_with};
use crate::node::Node;

const LIBRARY: &str = "GPU_NODE_AGENT_CUDA_LIBRARY";
const ONE: &str = "g5.xlarge";
const FOUR: &str = "g4dn.12xlarge";
const EIGHT_PEERS: &str = "p5.48xlarge";

struct Rig {
    node: Node,
    machine: Machine,
}

impl Rig {
    fn new(instance_type: &str) -> Self {
        Self::with(instance_type, |_| {})
    }

    fn with(instance_type: &str, change: impl FnOnce(&mut Machine)) -> Self {
        let mut machine = Machine::of_type(instance_type);
        change(&mut machine);
        let node = node_with(instance_type, &machine);
        Self { node, machine }.computing(|_| {})
    }

    fn scenario(&self) -> PathBuf {
        self.node.path("/cuda.json")
    }

    /// Healthy GPUs, after `change`, which gets them in NVML's order.
    fn computing(self, change: impl FnOnce(&mut Cuda)) -> Self {
        let mut cuda = stand_ins::as_cuda_sees(&self.machine);
        cuda.gpus.reverse();
        change(&mut cuda);
        cuda.gpus.reverse();
        cuda.write(&self.scenario()).unwrap();
        self
    }

    fn faulty(self, gpu: usize, fault: Fault) -> Self {
        self.computing(|cuda| cuda.gpus[gpu].faults.push(fault))
    }

    fn all_faulty(self, fault: Fault) -> Self {
        self.computing(|cuda| {
            cuda.gpus
                .iter_mut()
                .for_each(|gpu| gpu.faults.push(fault.clone()))
        })
    }

    fn configured(self, health: &str) -> Self {
        super::configure(&self.node, &format!("[health]\n{health}"));
        self
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = super::agent(&self.node);
        command
            .env(LIBRARY, cuda_stand_in::library())
            .env(SCENARIO_VARIABLE, self.scenario());
        command.args(arguments);
        command
    }

    fn prove_command(&self) -> Command {
        self.command(&["prove", "--output", "json"])
    }

    #[track_caller]
    fn prove(&self) -> Report {
        Report::of(&mut self.prove_command())
    }

    #[track_caller]
    fn check(&self) -> Report {
        Report::of(&mut self.command(&["check", "--output", "json"]))
    }

    /// How many processes have started CUDA on this GPU alone.
    fn starts(&self, gpu: usize) -> usize {
        let uuid = self.machine.gpus[gpu].uuid();
        Cuda::starts(&self.scenario())
            .iter()
            .filter(|it| **it == uuid)
            .count()
    }
}

fn error(function: &str, code: u32) -> Fault {
    Fault::Error {
        function: function.into(),
        code,
    }
}

impl Report {
    /// Everything out of the ordinary is on this GPU.
    #[track_caller]
    fn only_on(self, gpu: usize) -> Self {
        let device = format!("GPU {gpu} (0000:{:02x}:00)", 0x10 + gpu);
        for check in self.checks() {
            let is_ordinary = check["status"] == "pass" || check["status"] == "unsupported";
            assert!(is_ordinary || check["device"] == *device, "{:#}", self.0);
        }
        self
    }
}
