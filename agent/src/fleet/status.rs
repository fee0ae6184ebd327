//! One row for each node, from what its Node shows.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde::Serialize;

use crate::cluster::brake::{Answer, StoredTally, Ticket};
use crate::cluster::fleet::Fleet;
use crate::cluster::{Cause, Condition, ConditionStatus, NamedNode, NodeView, Note, Trouble};
use crate::interruption::{CONDITION as NOTICE_CONDITION, progress};
use crate::settings::health::ConditionName;

/// Worst first.
const STANDINGS: [&str; 6] = [
    "waiting",
    "evacuating",
    "unhealthy",
    "quarantined",
    "faulty",
    "unknown",
];
const FIT: &str = "fit";
/// For an agent from before the version label.
pub const OLDER: &str = "older";

#[derive(Debug, Serialize)]
pub struct Status {
    pub nodes: Vec<Row>,
    pub summary: Summary,
    /// `None` if no controller has run, or if the user may not read the tally.
    pub brake: Option<Brake>,
}

#[derive(Debug, Default, PartialEq, Eq, Serialize)]
pub struct Row {
    pub name: String,
    pub instance_type: Option<String>,
    pub gpu_count: Option<u32>,
    pub gpu_model: Option<String>,
    pub ready: bool,
    pub cordoned: bool,
    /// As in `status`. `None` on a node without the agent.
    pub health: Option<String>,
    pub reason: Option<String>,
    pub message: Option<String>,
    /// The reason of the `InterruptionPending` condition.
    pub notice: Option<String>,
    /// `draining`, `blocked`, `drained`, `manual`, or at the brake `asked` or `waiting`.
    pub drain: Option<String>,
    pub driver: Option<String>,
    pub agent: Option<String>,
    #[serde(skip)]
    is_marked: bool,
}

#[derive(Debug, Default, Serialize)]
pub struct Summary {
    pub nodes: usize,
    pub agents: usize,
    pub gpus: u64,
    /// Those on nodes that are cordoned, or not Ready.
    pub gpus_out_of_service: u64,
    pub health: BTreeMap<String, usize>,
    pub notices: usize,
    pub not_ready: usize,
    pub drivers: BTreeMap<String, usize>,
    pub agent_versions: BTreeMap<String, usize>,
    /// Nodes with the controller's mark.
    pub marked: usize,
}

#[derive(Debug, Serialize)]
pub struct Brake {
    pub on: bool,
    pub on_since: Option<Timestamp>,
    /// `None` until a controller has seen the last `fleet resume`.
    pub cap: Option<usize>,
    /// In the last 30 minutes.
    pub drains: usize,
}

pub async fn gather(fleet: &Fleet) -> Result<Status> {
    let (nodes, stored) = tokio::join!(fleet.nodes(Row::of), fleet.tally());
    let mut nodes = nodes.context("cannot list the Nodes")?;
    nodes.sort_by(|a, b| (a.rank(), &a.name).cmp(&(b.rank(), &b.name)));
    let summary = Summary::of(&nodes);
    let asking = summary.agents - summary.agent_versions.get(OLDER).unwrap_or(&0);
    let brake = stored.ok().flatten().filter(|_| summary.marked > 0);
    let brake = brake.map(|StoredTally { tally, .. }| Brake {
        on: tally.as_ref().is_none_or(|it| it.refused.is_some()),
        on_since: tally.as_ref().and_then(|it| Some(it.refused.as_ref()?.at)),
        cap: tally.as_ref().and_then(|it| Some(it.limit?.cap(asking))),
        drains: tally.map_or(0, |it| it.recent_drains(Timestamp::now()).count()),
    });
    Ok(Status {
        nodes,
        summary,
        brake,
    })
}

pub(super) fn condition<'a>(node: &'a NodeView, name: &str) -> Option<&'a Condition> {
    node.conditions.iter().find(|it| it.name == name)
}

/// Whether any agent has ever run there.
pub(super) fn has_agent(node: &NodeView) -> bool {
    let ours = [ConditionName::OWN, NOTICE_CONDITION];
    node.agent_version().is_some() || ours.iter().any(|name| condition(node, name).is_some())
}

impl Row {
    fn of(NamedNode { name, view, .. }: NamedNode) -> Self {
        let label = |key: &str| view.labels.get(key).cloned();
        let trouble = view.notes.read::<Trouble>(Note::Trouble);
        let verdict = condition(&view, ConditionName::OWN);
        let finding = verdict.filter(|it| it.status != ConditionStatus::True);
        let health = match (&trouble, verdict.map(|it| it.status)) {
            (Some(trouble), _) => &trouble.standing,
            (None, Some(ConditionStatus::True)) => FIT,
            _ if view.cordon.is_placed_for(Cause::Health) => "unhealthy",
            (None, Some(ConditionStatus::False)) => "faulty",
            (None, _) => "unknown",
        };
        let notice =
            condition(&view, NOTICE_CONDITION).filter(|it| it.status == ConditionStatus::True);
        let at_the_brake = match view.notes.read::<Ticket>(Note::Ticket).map(|it| it.state) {
            Some(Answer::Asked) => Some("asked"),
            Some(Answer::Waiting) => Some("waiting"),
            _ => None,
        };
        let drain = notice
            .and_then(|it| progress::in_message(&it.message))
            .and_then(progress::drain_state)
            .or(trouble.as_ref().and_then(|it| it.drain.as_deref()))
            .or(view.cordon.is_placed_for(Cause::Manual).then_some("manual"))
            .or(at_the_brake);
        let has_agent = has_agent(&view);
        Self {
            name,
            instance_type: label("node.kubernetes.io/instance-type"),
            gpu_count: label("gpu-node-agent/gpu-count").and_then(|it| it.parse().ok()),
            gpu_model: label("gpu-node-agent/gpu-model"),
            ready: view.ready_in_boot.is_some(),
            cordoned: view.cordon.is_placed(),
            health: has_agent.then(|| health.into()),
            reason: finding.map(|it| it.reason.clone()),
            message: finding.map(|it| it.message.clone()),
            notice: notice.map(|it| it.reason.clone()),
            drain: drain.map(Into::into),
            driver: label("gpu-node-agent/driver-version"),
            agent: has_agent.then(|| view.agent_version().unwrap_or(OLDER).into()),
            is_marked: view.notes.has(Note::Brake),
        }
    }

    fn rank(&self) -> impl Ord {
        let standing = |it: &&str| Some(*it) == self.health.as_deref();
        let health = STANDINGS.iter().position(standing);
        (
            self.agent.is_none(),
            health.unwrap_or(STANDINGS.len()),
            self.ready,
            self.drain.as_deref() != Some("blocked"),
            self.drain.is_none(),
            self.notice.is_none(),
            !self.cordoned,
        )
    }
}

impl Summary {
    fn of(rows: &[Row]) -> Self {
        let mut summary = Self {
            nodes: rows.len(),
            marked: rows.iter().filter(|row| row.is_marked).count(),
            ..Self::default()
        };
        let count = |counts: &mut BTreeMap<String, usize>, value: &Option<String>| {
            if let Some(value) = value {
                *counts.entry(value.clone()).or_default() += 1;
            }
        };
        for row in rows.iter().filter(|row| row.agent.is_some()) {
            let gpus = u64::from(row.gpu_count.unwrap_or(0));
            summary.agents += 1;
            summary.gpus += gpus;
            summary.gpus_out_of_service += if row.cordoned || !row.ready { gpus } else { 0 };
            summary.notices += usize::from(row.notice.is_some());
            summary.not_ready += usize::from(!row.ready);
            count(&mut summary.health, &row.health);
            count(&mut summary.drivers, &row.driver);
            count(&mut summary.agent_versions, &row.agent);
        }
        summary
    }
}
