//! The merged inputs before their values are judged.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use toml::Table;

use super::{BuiltSpec, Spec, cluster, kubelet_config};
use crate::bootstrap::input::yaml::Node;
use crate::bootstrap::problem::{At, Place, Problems};
use crate::kubelet::flags;
use crate::text::quoted;

type Given = Option<At<String>>;

#[derive(Default)]
pub struct Draft {
    /// What needs no further judging.
    pub spec: Spec,
    /// Where a missing field of the cluster belongs.
    pub cluster_place: Place,
    /// Whether a name is enough, since EKS may be asked for the rest.
    pub can_ask_eks: bool,
    pub name: Given,
    pub endpoint: Given,
    pub authority: Given,
    pub cidr: Given,
    pub id: Given,
    pub kubelet_words: Vec<At<String>>,
    pub kubelet_config: Option<Node>,
    pub base_runtime_spec: Option<Node>,
    pub disk_strategy: Given,
    pub disk_folder: Given,
    pub unbound_folders: Vec<At<String>>,
    pub environment: BTreeMap<(String, String), At<String>>,
    pub name_servers: Vec<At<String>>,
    pub search_domains: Vec<At<String>>,
}

impl Draft {
    pub fn add_kubelet_flags(&mut self, flags: &At<String>, problems: &mut Problems) {
        let words = problems.accept(&flags.place, flags::split(&flags.value));
        let words = words.into_iter().flatten();
        self.kubelet_words
            .extend(words.map(|word| At::new(word, &flags.place)));
    }

    /// `place` is that of the text's first line.
    pub fn add_containerd_config(&mut self, text: &str, place: &Place, problems: &mut Problems) {
        let config = parse_toml(text, place, problems);
        self.spec.containerd.configs.extend(config);
    }

    pub fn finish(mut self, problems: &mut Problems) -> BuiltSpec {
        let gaps = self.judge_cluster(problems);
        self.judge_kubelet(problems);
        self.judge_instance(problems);
        self.spec.containerd.base_runtime_spec = self.base_runtime_spec.as_ref().map(Node::to_json);
        let given = [&self.name, &self.endpoint, &self.authority, &self.cidr];
        BuiltSpec {
            names_cluster: given.iter().any(|field| field.is_some()),
            lacks_cluster: given.iter().any(|field| field.is_none()),
            spec: self.spec,
            gaps,
        }
    }

    fn judge_cluster(&mut self, problems: &mut Problems) -> Problems {
        let judged = &mut self.spec.cluster;
        judged.name = judge(&self.name, cluster::name, problems).unwrap_or_default();
        judged.id = judge(&self.id, cluster::name, problems);
        judged.endpoint = judge(&self.endpoint, cluster::endpoint, problems);
        judged.authority = judge(&self.authority, cluster::authority, problems);
        if let Some(range) = judge(&self.cidr, cluster::cidr, problems) {
            judged.ipv6 = Some(range.addr().is_ipv6());
            judged.service_cidrs = vec![range];
        }

        let mut gaps = Problems::default();
        if !self.can_ask_eks {
            for (field, given) in [
                ("name", &self.name),
                ("apiServerEndpoint", &self.endpoint),
                ("certificateAuthority", &self.authority),
                ("cidr", &self.cidr),
            ] {
                if given.is_none() {
                    let message = format!(
                        "spec.cluster.{field} is missing; `aws eks describe-cluster` gives it"
                    );
                    gaps.error(&self.cluster_place, message);
                }
            }
        } else if self.name.is_none() {
            let message = "the cluster name is missing; give it as in `bootstrap.sh my-cluster`";
            gaps.error(&self.cluster_place, message);
        }
        if !gaps.has_errors() && !problems.has_errors() && !judged.needs_describing() {
            gaps.accept(&self.cluster_place, judged.resolve());
        }
        gaps
    }

    fn judge_kubelet(&mut self, problems: &mut Problems) {
        let words: Vec<_> = self
            .kubelet_words
            .iter()
            .map(|word| word.value.clone())
            .collect();
        let flags = flags::group(&words);
        for (index, flag) in flags {
            let place = &self.kubelet_words[index].place;
            if let Some(flag) = problems.accept(place, flag) {
                for fault in flag.faults() {
                    problems.error(place, fault);
                }
                if let Some(minor) = flag.removed_in() {
                    let name = &flag.name;
                    let message = format!(
                        "kubelet has no --{name} since 1.{minor}, where it is dropped; remove it"
                    );
                    problems.warning(place, message);
                }
                self.spec.kubelet.flags.push(flag);
            }
        }
        // Kubelet would take the host's name, which need not be the one that EKS expects.
        let (flags, name) = (&mut self.spec.kubelet.flags, "hostname-override");
        if flags::last(flags, name).is_none_or(|value| value.trim().is_empty()) {
            flags.retain(|flag| flag.name != name);
        }
        let config = self.kubelet_config.as_ref();
        self.spec.kubelet.config = config.map(|config| kubelet_config::judge(config, problems));
    }

    fn judge_instance(&mut self, problems: &mut Problems) {
        let instance = &mut self.spec.instance;
        let strategy = judge(&self.disk_strategy, disk_strategy, problems);
        let mut options = Vec::new();
        if let Some(folder) = judge(&self.disk_folder, disk_folder, problems) {
            options.extend(["--dir".to_owned(), folder]);
        }
        for At { value, place } in &self.unbound_folders {
            match value.to_lowercase().as_str() {
                "containerd" => options.push("--no-bind-containerd".into()),
                "podlogs" => options.push("--no-bind-pods-logs".into()),
                "soci" => options.push("--no-bind-soci".into()),
                _ => problems.suspect(
                    place,
                    format!(
                        "unknown mount {}; use Containerd, PodLogs or SOCI",
                        quoted(value)
                    ),
                ),
            }
        }
        let strategy = strategy.filter(|strategy| strategy != "none");
        instance.local_disks = strategy.map(|strategy| [vec![strategy], options].concat());

        for ((service, name), At { value, place }) in &self.environment {
            if problems
                .accept(place, check_variable(service, name, value))
                .is_some()
            {
                let variables = instance.environment.entry(service.clone()).or_default();
                variables.insert(name.clone(), value.clone());
            }
        }
        instance.name_servers = judge_words(&self.name_servers, name_server, problems);
        instance.search_domains = judge_words(&self.search_domains, search_domain, problems);
    }
}

pub fn judge<T>(
    given: &Given,
    parse: fn(&str) -> Result<T, String>,
    problems: &mut Problems,
) -> Option<T> {
    let given = given.as_ref()?;
    problems.accept(&given.place, parse(&given.value))
}

fn judge_words(
    given: &[At<String>],
    check: fn(&str) -> Result<(), String>,
    problems: &mut Problems,
) -> Vec<String> {
    let mut words = Vec::new();
    for At { value, place } in given {
        for word in value.split(' ').filter(|word| !word.is_empty()) {
            words.extend(
                problems
                    .accept(place, check(word))
                    .map(|()| word.to_owned()),
            );
        }
    }
    words
}

fn made_of(text: &str, punctuation: &str) -> bool {
    !text.is_empty()
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

fn disk_strategy(text: &str) -> Result<String, String> {
    Some(text.to_lowercase())
        .filter(|strategy| ["raid0", "raid10", "mount", "none"].contains(&strategy.as_str()))
        .ok_or_else(|| {
            format!(
                "unknown strategy {} for local disks; use RAID0, RAID10 or Mount",
                quoted(text)
            )
        })
}

/// `setup-local-disks` writes the path into mount units unquoted.
fn disk_folder(text: &str) -> Result<String, String> {
    if text.starts_with('/') && made_of(text, "/._-") {
        Ok(text.to_owned())
    } else {
        Err(format!(
            "mountPath is {}; give an absolute path of letters, digits and `/._-`",
            quoted(text)
        ))
    }
}

/// The value is never quoted back: it may hold a proxy's password.
fn check_variable(service: &str, name: &str, value: &str) -> Result<(), String> {
    if !made_of(service, ":_.@-") || service.starts_with('.') || service.len() > 200 {
        Err(format!(
            "{} cannot name a service; give one such as containerd, or default",
            quoted(service)
        ))
    } else if !made_of(name, "_") || name.starts_with(|c: char| c.is_ascii_digit()) {
        Err(format!(
            "{} cannot name a variable; use letters, digits and `_`",
            quoted(name)
        ))
    } else if value.contains(|c: char| c.is_control() && c != '\n' && c != '\t') {
        Err(format!(
            "the value of {name} holds a control character; remove it"
        ))
    } else {
        Ok(())
    }
}

/// systemd-resolved takes `ADDRESS[:PORT][%INTERFACE][#NAME]`.
fn name_server(text: &str) -> Result<(), String> {
    let address = text.split(['%', '#']).next().unwrap_or_default();
    let valid = address.parse::<IpAddr>().is_ok() || address.parse::<SocketAddr>().is_ok();
    (valid && made_of(text, ".:[]%#-_"))
        .then_some(())
        .ok_or_else(|| format!("{} is not a name server; give an IP address", quoted(text)))
}

fn search_domain(text: &str) -> Result<(), String> {
    made_of(text.strip_prefix('~').unwrap_or(text), ".-_")
        .then_some(())
        .ok_or_else(|| {
            format!(
                "{} is not a domain; give one such as corp.example",
                quoted(text)
            )
        })
}

pub fn parse_toml(text: &str, place: &Place, problems: &mut Problems) -> Option<At<Table>> {
    let refuse = |error: toml::de::Error| {
        let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start.min(text.len()))];
        let lines = before.iter().filter(|&&byte| byte == b'\n').count();
        let cause = error.message().trim_end();
        problems.error(
            &place.down(lines),
            format!("containerd's configuration is not valid TOML: {cause}"),
        );
    };
    Some(At::new(text.parse().map_err(refuse).ok()?, place))
}
