//! The node's services and devices.

use super::{Examiner, Finding, broken, holds};
use crate::health::{self, Expected, Report, Verdict};
use crate::host::journal;
use crate::host::systemd::Systemd;
use crate::proxy;

impl Examiner {
    pub(super) async fn unit(&self, unit: &str) -> Finding {
        let state = async {
            Systemd::connect(&self.root)
                .await?
                .active_state(&format!("{unit}.service"))
                .await
        };
        match state.await {
            Ok(Some(state)) if state == "active" => holds("running"),
            Ok(state) => broken(
                format!(
                    "{unit} is {}{}",
                    state.as_deref().unwrap_or("not installed"),
                    self.last_complaint(unit).await
                ),
                format!("See `journalctl -u {unit} -u gpu-node-agent-run`."),
            ),
            Err(error) => Finding::Unknown(format!("{error:#}")),
        }
    }

    /// The unit's own last line that speaks of an error.
    async fn last_complaint(&self, unit: &str) -> String {
        let lines = journal::read(
            &self.root,
            &[&format!("_SYSTEMD_UNIT={unit}.service")],
            100,
            "cat",
        )
        .await
        .unwrap_or_default();
        let is_complaint = |line: &&str| {
            ["err", "fail", "unknown"]
                .iter()
                .any(|word| line.to_lowercase().contains(word))
        };
        // Before a line is cut, which could hide that a password is one.
        proxy::mask(&lines)
            .lines()
            .rfind(is_complaint)
            .map_or(String::new(), |line| {
                format!("; it said: {}", &line[..line.floor_char_boundary(400)])
            })
    }

    pub(super) async fn kubelet(&mut self) -> Finding {
        if let stopped @ Finding::Broken { .. } = self.unit("kubelet").await {
            let held_back = self.report().await.verdict != Verdict::Healthy
                && self.last_complaint("kubelet").await.is_empty();
            return if held_back {
                Finding::Skipped("the GPU check is holding it back".into())
            } else {
                stopped
            };
        }
        let remedy = "See `journalctl -u kubelet`.";
        match self.node.view().await.map(|node| node.unreadiness()) {
            Ok(Some(why)) if !why.to_lowercase().contains("network") => {
                broken(format!("the Node is not Ready: {why}"), remedy)
            }
            Ok(unreadiness) => {
                self.unreadiness = Some(unreadiness);
                holds("it has registered the Node")
            }
            Err(error) => broken(
                format!(
                    "it has no Node ({error}){}",
                    self.last_complaint("kubelet").await
                ),
                remedy,
            ),
        }
    }

    pub(super) fn cni(&self) -> Finding {
        match &self.unreadiness {
            None => Finding::Skipped("kubelet is not running".into()),
            Some(None) => holds("the Node is Ready"),
            Some(Some(why)) => broken(
                why,
                "See the aws-node pod on this node: it must tolerate the node's taints, and have AmazonEKS_CNI_Policy and free addresses.",
            ),
        }
    }

    async fn report(&self) -> &Report {
        self.health
            .get_or_init(|| async {
                health::check(
                    &self.root,
                    &self.settings,
                    Expected::discover(&self.imds).await,
                )
                .await
            })
            .await
    }

    pub(super) async fn devices(&self, efa: bool) -> Finding {
        let report = self.report().await;
        match report
            .checks
            .iter()
            .find(|check| check.is_finding() && check.name.starts_with("efa") == efa)
        {
            Some(check) => broken(
                format!("{}: {}", check.reason, check.message),
                check
                    .remedy
                    .as_deref()
                    .unwrap_or("See `gpu-node-agent check`."),
            ),
            None => holds(format!(
                "{} found, and no fault",
                if efa {
                    report.inventory.efa_devices.len()
                } else {
                    report.inventory.gpus.len()
                }
            )),
        }
    }
}
