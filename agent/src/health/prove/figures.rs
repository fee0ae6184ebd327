//! How fast each GPU was, and which was slow beside its like. Pure.

use serde::Serialize;

use super::judge::{Peers, Target};
use super::trial::Test;
use crate::health::report::Check;
use crate::settings::Reason;

/// What was not measured, or came out wrong, is `None`.
#[derive(Clone, Debug, Serialize)]
pub struct Figures {
    pub device: String,
    pub uuid: String,
    pub sms: Option<u64>,
    pub tested_mib: Option<u64>,
    pub memory_gb_per_second: Option<f64>,
    pub fp32_tflops: Option<f64>,
    pub tensor_tflops: Option<f64>,
    pub from_host_gb_per_second: Option<f64>,
    pub to_host_gb_per_second: Option<f64>,
    /// The slowest of its copies to a peer.
    pub to_peer_gb_per_second: Option<f64>,
}

impl Figures {
    pub fn of(target: &Target, peers: Option<&Peers>) -> Self {
        let score = |test| {
            target
                .attempts
                .last()
                .score(test)
                .filter(|it| it.wrong.is_none())
        };
        let rate = |test, way: usize, unit: f64| Some(score(test)?.rates.get(way)? / unit);
        let to_peers = peers.into_iter().flat_map(|peers| {
            let own = peers.labels.iter().position(|label| *label == target.label);
            let is_own =
                move |test| matches!(test, Test::PeerCopy { from, .. } if Some(from) == own);
            let scores = peers.attempts.last().scores.iter();
            scores.filter(move |it| is_own(it.test) && it.wrong.is_none())
        });
        Self {
            device: target.label.clone(),
            uuid: target.uuid.clone(),
            sms: score(Test::Arithmetic).map(|it| it.covered),
            tested_mib: score(Test::Memory).map(|it| it.covered >> 20),
            memory_gb_per_second: rate(Test::Memory, 0, 1e9),
            fp32_tflops: rate(Test::Arithmetic, 0, 1e12),
            tensor_tflops: rate(Test::Tensor, 0, 1e12),
            from_host_gb_per_second: rate(Test::HostCopy, 0, 1e9),
            to_host_gb_per_second: rate(Test::HostCopy, 1, 1e9),
            to_peer_gb_per_second: to_peers
                .flat_map(|it| &it.rates)
                .map(|rate| rate / 1e9)
                .min_by(f64::total_cmp),
        }
    }
}

/// Only whole GPUs of one machine are alike enough to compare.
pub fn slowness(whole: &[&Figures]) -> Vec<Check> {
    type Figure = fn(&Figures) -> Option<f64>;
    // GPUs share their ways to the host, and their ways to each other differ in length.
    let limits: [(&str, Figure, f64); _] = [
        ("memory", |it| it.memory_gb_per_second, 0.5),
        ("arithmetic", |it| it.fp32_tflops, 0.5),
        ("tensor cores", |it| it.tensor_tflops, 0.5),
        ("copies from the host", |it| it.from_host_gb_per_second, 0.2),
        ("copies to the host", |it| it.to_host_gb_per_second, 0.2),
        ("copies to a peer", |it| it.to_peer_gb_per_second, 0.2),
    ];
    let slow = |gpu: &&Figures| {
        let parts = limits.iter().filter_map(|(what, figure, least)| {
            let mut all: Vec<_> = whole.iter().filter_map(|it| figure(it)).collect();
            all.sort_by(f64::total_cmp);
            let share = figure(gpu)? / all[all.len() / 2];
            (share < *least).then(|| format!("{what} at {:.0}%", share * 100.0))
        });
        let parts: Vec<_> = parts.collect();
        let message = format!(
            "slower than this machine's median GPU: {}",
            parts.join(", ")
        );
        (!parts.is_empty())
            .then(|| Check::warn("proof-speed", Reason::GpuSlow, message).on(&gpu.device))
    };
    whole.iter().filter_map(slow).collect()
}
