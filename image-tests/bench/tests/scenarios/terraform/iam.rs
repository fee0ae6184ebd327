//! The policies as applied, against the calls in the agent's source.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use bench::repository;
use regex_lite::Regex;
use serde_json::Value;

use super::eks::cluster_arn;
use super::root::{State, list, node_group};

pub fn every_call_is_allowed_and_no_more(state: &State) -> Result<()> {
    let policy = |within: &str| -> Result<Value> {
        Ok(serde_json::from_str(state.text(
            within,
            "aws_iam_role_policy",
            "policy",
        )?)?)
    };
    let (node, relay) = (
        policy(&node_group("t4"))?,
        policy("module.addons.module.relay_role")?,
    );
    let own_group = state.text(&node_group("t4"), "aws_autoscaling_group", "arn")?;
    let other_group = state.text(&node_group("p5"), "aws_autoscaling_group", "arn")?;
    let queue = state.text("module.addons", "aws_sqs_queue", "arn")?;

    let calls = calls_in_source()?;
    for call in &calls {
        let holds = match call.split_once(':').unwrap_or_default() {
            ("sqs", _) => {
                allows(&relay, call, queue)
                    && !allows(&relay, call, &format!("{queue}2"))
                    && !allows(&node, call, queue)
            }
            // Only a managed node group's instance asks this, and these groups are not managed.
            ("eks", "DescribeNodegroup") => !allows(&node, call, "*"),
            ("eks", _) => allows(&node, call, &cluster_arn()),
            ("ec2", "DescribeInstances") => allows(&node, call, "*") && allows(&relay, call, "*"),
            (_, action) if action.starts_with("Describe") => allows(&node, call, "*"),
            _ => allows(&node, call, own_group) && !allows(&node, call, other_group),
        };
        ensure!(
            holds,
            "{call} is not allowed as it should be\nnode: {node}\nrelay: {relay}"
        );
    }

    let statements = list(&node["Statement"])
        .iter()
        .chain(list(&relay["Statement"]));
    let for_us = statements.filter(|statement| statement["Sid"] != "CniAssignsIpv6");
    for action in for_us.flat_map(|statement| list(&statement["Action"])) {
        let called = calls.contains(action.as_str().unwrap_or_default());
        ensure!(
            called,
            "{action} is granted, but the agent calls only {calls:?}"
        );
    }
    Ok(())
}

pub fn only_named_services_are_trusted(state: &State) -> Result<()> {
    for (kind, attribute) in [
        ("aws_iam_role", "assume_role_policy"),
        ("aws_sqs_queue_policy", "policy"),
    ] {
        let resources = state.all("", kind);
        ensure!(!resources.is_empty(), "there is no {kind}");
        for resource in resources {
            let policy: Value =
                serde_json::from_str(resource[attribute].as_str().unwrap_or_default())?;
            for allow in list(&policy["Statement"])
                .iter()
                .filter(|statement| statement["Effect"] != "Deny")
            {
                let principal = &allow["Principal"];
                let one_kind = principal.as_object().is_some_and(|kinds| kinds.len() == 1);
                let service = principal["Service"].as_str().unwrap_or_default();
                ensure!(
                    one_kind && service.ends_with(".amazonaws.com") && !service.contains('*'),
                    "{kind} allows {principal}"
                );
            }
        }
    }
    Ok(())
}

/// Whether a statement allows this with no condition.
fn allows(policy: &Value, action: &str, resource: &str) -> bool {
    let matches = |patterns: &Value, text: &str| {
        list(patterns)
            .iter()
            .filter_map(Value::as_str)
            .any(|pattern| {
                let pattern = regex_lite::escape(pattern).replace(r"\*", ".*");
                Regex::new(&format!("^{pattern}$")).is_ok_and(|pattern| pattern.is_match(text))
            })
    };
    list(&policy["Statement"]).iter().any(|statement| {
        statement["Effect"] == "Allow"
            && statement["Condition"].is_null()
            && matches(&statement["Action"], action)
            && matches(&statement["Resource"], resource)
    })
}

/// The agent names each call's IAM action for its errors. Counting the requests
/// that it sends through the SDK shows that no call goes without such a name.
/// Its calls to EC2 are made from that name.
fn calls_in_source() -> Result<BTreeSet<String>> {
    let mut source = String::new();
    for path in rust_files(&repository().join("agent/src/aws"))? {
        // The metadata service is not an IAM matter.
        if !path.iter().any(|part| part == "imds" || part == "imds.rs") {
            let text = fs::read_to_string(path)?;
            source += text.split("#[cfg(test)]").next().unwrap_or_default();
        }
    }
    let name = Regex::new(r#""([a-z0-9]+:(?:[A-Z][a-z]+)+)""#)?;
    let calls: BTreeSet<_> = name
        .captures_iter(&source)
        .map(|found| found[1].to_owned())
        .collect();

    let capital = Regex::new("([a-z])([A-Z])")?;
    let mut named = 0;
    for (_, action) in calls.iter().filter_map(|call| call.split_once(':')) {
        let method = capital.replace_all(action, "${1}_$2").to_lowercase();
        named += source.matches(&format!(".{method}()")).count();
    }
    let sent = source.matches(".send()").count();
    ensure!(
        sent > 0 && sent == named,
        "agent/src/aws sends {sent} requests, but {named} are among {calls:?}"
    );
    Ok(calls)
}

fn rust_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            files.extend(rust_files(&path)?);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.push(path);
        }
    }
    Ok(files)
}
