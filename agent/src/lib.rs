//! gpu-node-agent joins an EKS GPU node to its cluster, checks its GPUs, and
//! drains it before it goes. `CONTRIBUTING.md` describes the layers.

mod aws;
mod bootstrap;
mod cli;
mod cluster;
mod controller;
mod diagnose;
mod drain;
mod efa;
mod error;
mod fleet;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod health;
mod host;
mod install;
mod interruption;
mod kubelet;
mod logging;
mod merge;
mod proxy;
mod retry;
mod settings;
mod text;
#[cfg(test)]
mod unsafety;
mod version;
mod watch;

pub use cli::main;

/// Property tests take the same course on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
