//! What `fleet` prints for people.

use std::collections::BTreeMap;

use crate::cli::output;
use crate::fleet::rehearsal::Cast;
use crate::fleet::resume::Outcome;
use crate::fleet::status::{Row, Status};

fn cell(value: &Option<String>) -> String {
    value.as_deref().unwrap_or("-").replace('\n', " ")
}

pub fn describe_cast(node: &str, cast: &Cast) -> String {
    if cast.pods.is_empty() {
        return format!(
            "{node} will be cordoned, and out of load balancers, for two minutes. It has no pod to stop.\n"
        );
    }
    let rows = cast.pods.iter().map(|(it, gang)| {
        [
            it.pod.title(),
            cell(&Some(it.node.clone()).filter(|node| !node.is_empty())),
            cell(&gang.as_ref().map(|(_, _, name)| name.clone())),
            if it.pod.asks_to_hold() {
                "hold"
            } else {
                "evict"
            }
            .into(),
            cell(&it.pod.wanted_signal().map(|signal| signal.to_string())),
            format!("{} s", it.pod.grace_seconds),
        ]
    });
    let headings = ["POD", "NODE", "GANG", "ON NOTICE", "SIGNAL", "GRACE"];
    let table = output::table(headings, &Vec::from_iter(rows));
    format!(
        "{node} will be cordoned, and out of load balancers, for two minutes.\nThese pods will be stopped, unless a disruption budget forbids it:\n\n{table}\n"
    )
}

pub fn describe_outcome(outcome: &Outcome) -> String {
    let (freed, waiting) = (outcome.freed.len(), outcome.waiting.len());
    let lines = outcome.freed.iter();
    let lines: String = lines
        .map(|node| format!("{node} may go ahead.\n"))
        .collect();
    match (outcome.controller, waiting) {
        (true, 0) => format!("{lines}The brake is off, and no node waits.\n"),
        (true, _) => {
            format!("{lines}That is the cap, so the brake is on again. Still waiting: {waiting}.\n")
        }
        (false, _) => format!(
            "{lines}No controller runs, so every node acts alone from now on. Freed: {freed}.\n"
        ),
    }
}

fn describe_row(row: &Row) -> [String; 9] {
    let gpus = row.gpu_count.map(|count| match &row.gpu_model {
        Some(model) => format!("{count} x {model}"),
        None => count.to_string(),
    });
    let health = match (&row.health, &row.reason) {
        (Some(health), Some(reason)) => Some(format!("{health} ({reason})")),
        (health, _) => health.clone(),
    };
    let ready = if row.ready { "Ready" } else { "NotReady" };
    let cordoned = if row.cordoned { ",cordoned" } else { "" };
    [
        row.name.clone(),
        format!("{ready}{cordoned}"),
        cell(&row.instance_type),
        cell(&gpus),
        cell(&health),
        cell(&row.notice),
        cell(&row.drain),
        cell(&row.driver),
        cell(&row.agent),
    ]
}

pub fn describe_status(status: &Status) -> String {
    let headings = [
        "NODE", "STATUS", "TYPE", "GPUS", "HEALTH", "NOTICE", "DRAIN", "DRIVER", "AGENT",
    ];
    let rows = Vec::from_iter(status.nodes.iter().map(describe_row));
    let counts = |counts: &BTreeMap<String, usize>| {
        let each = counts
            .iter()
            .map(|(name, count)| format!("{name} ({count})"));
        cell(&Some(Vec::from_iter(each).join(", ")).filter(|it| !it.is_empty()))
    };
    let summary = &status.summary;
    let waiting = summary.health.get("waiting").unwrap_or(&0);
    let brake = match &status.brake {
        Some(brake) if brake.on => {
            let since = brake.on_since.map(|at| format!(" since {at:.0}"));
            let since = since.unwrap_or_default();
            format!("ON{since}, with {waiting} waiting; `fleet resume` allows more drains")
        }
        Some(brake) => {
            let cap = cell(&brake.cap.map(|cap| cap.to_string()));
            format!("off; {} of {cap} drains in 30 minutes", brake.drains)
        }
        None if summary.marked > 0 => format!(
            "{waiting} waiting; its ConfigMap cannot be read. If the controller is gone, run `fleet resume`"
        ),
        None if *waiting > 0 => format!("{waiting} waiting, and no controller; see `fleet resume`"),
        None => "none; deploy the controller to have one".into(),
    };
    let lines = [
        format!(
            "Nodes:    {}, and {} with the agent. Of those, {} not Ready and {} with a notice",
            summary.nodes, summary.agents, summary.not_ready, summary.notices
        ),
        format!(
            "GPUs:     {}, and {} out of service",
            summary.gpus, summary.gpus_out_of_service
        ),
        format!("Health:   {}", counts(&summary.health)),
        format!("Drivers:  {}", counts(&summary.drivers)),
        format!("Agents:   {}", counts(&summary.agent_versions)),
        format!("Brake:    {brake}"),
    ];
    format!("{}\n{}\n", output::table(headings, &rows), lines.join("\n"))
}
