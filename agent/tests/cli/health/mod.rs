//! `check`, `health` and `efa install`, against the NVML stand-in.

mod check;
mod efa_install;
mod fabric;
mod isolation;
mod prove;
mod real_nvml;
mod recovery;

use std::process::Command;

use nvml_stand_in::{Machine, SCENARIO_VARIABLE};
use serde_json::Value;
use stand_ins::Instance;

use crate::node::{Node, Run};

const LIBRARY: &str = "GPU_NODE_AGENT_NVML_LIBRARY";

fn node_with(instance_type: &str, machine: &Machine) -> Node {
    let node = Node::new(Instance {
        instance_type: instance_type.into(),
        ..Instance::default()
    });
    machine.write(node.root()).unwrap();
    node
}

/// A healthy machine of that type, after `change`.
fn node(instance_type: &str, change: impl FnOnce(&mut Machine)) -> Node {
    let mut machine = Machine::of_type(instance_type);
    change(&mut machine);
    node_with(instance_type, &machine)
}

fn configure(node: &Node, settings: &str) {
    node.write("/etc/gpu-node-agent/config.toml", settings);
}

fn agent(node: &Node) -> Command {
    let mut command = node.command();
    command
        .env(LIBRARY, nvml_stand_in::library())
        .env(SCENARIO_VARIABLE, Machine::scenario(node.root()));
    command
}

fn check_command(node: &Node) -> Command {
    let mut command = agent(node);
    command.args(["check", "--output", "json"]);
    command
}

fn check(node: &Node) -> Report {
    Report::of(&mut check_command(node))
}

struct Report(Value);

impl Report {
    /// Also holds every report to the rules that all of them share.
    #[track_caller]
    fn of(command: &mut Command) -> Self {
        let run = Run::of(command);
        let report = Self(run.json());
        let code = ["healthy", "unhealthy", "", "unknown"]
            .iter()
            .position(|verdict| report.0["verdict"] == *verdict);
        run.exits(code.unwrap() as i32);
        for check in report.checks() {
            for field in ["name", "status", "reason", "message"] {
                assert!(
                    check[field].as_str().is_some_and(|text| !text.is_empty()),
                    "{check}"
                );
            }
            assert!(
                check["remedy"].is_string()
                    || !["fail", "unknown"].contains(&check["status"].as_str().unwrap()),
                "{check}"
            );
        }
        report
    }

    fn checks(&self) -> &[Value] {
        self.0["checks"].as_array().unwrap()
    }

    /// The verdict, then `reason/class` or `reason/status` for all that is out of the ordinary.
    fn summary(&self) -> String {
        let notable = self
            .checks()
            .iter()
            .filter(|check| check["status"] != "pass" && check["status"] != "unsupported");
        let mut words: Vec<_> = notable
            .map(|check| {
                format!(
                    "{}/{}",
                    check["reason"].as_str().unwrap(),
                    check
                        .get("class")
                        .unwrap_or(&check["status"])
                        .as_str()
                        .unwrap()
                )
            })
            .collect();
        words.dedup();
        words.insert(0, self.0["verdict"].as_str().unwrap().into());
        words.join(" ")
    }

    #[track_caller]
    fn is(self, summary: &str) -> Self {
        assert_eq!(self.summary(), summary, "{:#}", self.0);
        self
    }

    #[track_caller]
    fn says(self, text: &str) -> Self {
        assert!(
            self.0["checks"].to_string().contains(text),
            "no {text:?} in {:#}",
            self.0
        );
        self
    }

    fn status(&self, name: &str) -> &str {
        self.checks()
            .iter()
            .find(|check| check["name"] == name)
            .map_or("absent", |check| check["status"].as_str().unwrap())
    }
}

/// Runs a program that a test needs, and returns its output.
#[track_caller]
fn tool(command: &mut Command) -> String {
    Run::of(command).exits(0).stdout
}
