//! The services' environment, the resolver and the hosts file.

use super::Service::{self, Containerd, Kubelet, Resolver, Watch};
use super::{File, Plan, PlanInputs};
use crate::bootstrap::spec::EVERY_SERVICE;
use crate::bootstrap::systemd_text::assignment;

pub const HOSTS: &str = "/etc/hosts";
pub const RESOLVER_CONFIG: &str = "/run/systemd/resolved.conf.d/40-eks.conf";
const DEFAULT_ENVIRONMENT: &str = "/etc/systemd/system.conf.d/environment.conf";

pub fn add(given: &PlanInputs<'_>, plan: &mut Plan) {
    let instance = &given.spec.instance;
    for (service, variables) in &instance.environment {
        let unit = format!("{service}.service");
        let mut readers: Vec<Service> = vec![Containerd, Kubelet, Watch];
        let (path, section, directive) = if service == EVERY_SERVICE {
            (
                DEFAULT_ENVIRONMENT.to_owned(),
                "Manager",
                "DefaultEnvironment",
            )
        } else {
            readers.retain(|reader| reader.unit() == unit);
            (
                format!("/etc/systemd/system/{unit}.d/environment.conf"),
                "Service",
                "Environment",
            )
        };
        let lines = variables
            .iter()
            .map(|(name, value)| format!("{directive}={}\n", assignment(name, value)));
        let text = format!("[{section}]\n{}", lines.collect::<String>());
        plan.files.push(File::new(path, text, &readers));
    }

    let resolver: String = [
        ("DNS", &instance.name_servers),
        ("Domains", &instance.search_domains),
    ]
    .into_iter()
    .filter(|(_, words)| !words.is_empty())
    .map(|(directive, words)| format!("{directive}={}\n", words.join(" ")))
    .collect();
    if !resolver.is_empty() {
        plan.files.push(File::new(
            RESOLVER_CONFIG,
            format!("[Resolve]\n{resolver}"),
            &[Resolver],
        ));
    }
    hosts(given, plan);
}

/// Pins an Outpost's endpoint, and unpins that of an earlier cluster.
fn hosts(given: &PlanInputs<'_>, plan: &mut Plan) {
    let facts = given.facts;
    let host = facts
        .membership
        .endpoint
        .host_str()
        .filter(|_| !facts.api_addresses.is_empty());
    let earlier = facts.disk.written.pinned_host.as_deref();
    if host.is_none() && earlier.is_none() {
        return;
    }
    let is_stale = |line: &str| {
        earlier != host
            && line
                .split_once('\t')
                .is_some_and(|(_, name)| Some(name) == earlier)
    };
    let mut lines: Vec<_> = facts
        .disk
        .hosts
        .lines()
        .filter(|line| !is_stale(line))
        .map(str::to_owned)
        .collect();
    if let Some(host) = host {
        let has_entry = |line: &String| {
            !line.starts_with('#') && line.split_whitespace().any(|word| word == host)
        };
        if !lines.iter().any(has_entry) {
            lines.extend(
                facts
                    .api_addresses
                    .iter()
                    .map(|address| format!("{address}\t{host}")),
            );
        }
    }
    let text: String = lines.into_iter().map(|line| line + "\n").collect();
    plan.files.push(File {
        shared: true,
        ..File::new(HOSTS, text, &[])
    });
    plan.pinned_host = host.map(str::to_owned);
}
