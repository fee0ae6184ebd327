//! Judges each join with the inputs that it would have on the instance.

use super::habits;
use super::rehearsal::{File, Join, Record, Source};
use crate::bootstrap::input::call::{CLUSTER_NAME, Call};
use crate::bootstrap::input::traced::Traced;
use crate::bootstrap::input::yaml::{self, Node};
use crate::bootstrap::input::{Inputs, encoding};
use crate::bootstrap::problem::{At, Place, Problem, Problems, Severity, Text};
use crate::bootstrap::sources::DROP_INS;
use crate::bootstrap::{plan, spec};
use crate::text::UNKNOWN;

const CLUSTER_FIELDS: [&str; 4] = ["name", "apiServerEndpoint", "certificateAuthority", "cidr"];

const NO_CLUSTER: &str = "no NodeConfig here names the cluster, and nothing calls /etc/eks/bootstrap.sh. \
    In a managed node group EKS adds neither for a custom AMI: the node finds its cluster from its eks:cluster-name tag, \
    and gets the group's labels and taints only if its role allows eks:DescribeNodegroup. \
    Any other instance fails to join, unless Karpenter or another tool adds the cluster; give spec.cluster to be sure";

pub fn judge(whole: &Place, user_data: &[Text], record: &Record, problems: &mut Problems) {
    let mut judge = Judge {
        user_data,
        record,
        problems,
    };
    let mut named = false;
    for join in &record.joins {
        named |= judge.join(join);
    }
    // The run phase goes on from the last join, with the drop-ins that there are by then.
    let mut last = record.joins.last().cloned().unwrap_or(Join {
        sources: vec![Source::UserData],
        ..Join::default()
    });
    last.sources
        .retain(|source| !matches!(source, Source::File(path, _) if path.starts_with(DROP_INS)));
    last.sources.extend(record.drop_ins());
    named |= judge.join(&last);

    let reads_user_data = |join: &Join| {
        join.sources
            .iter()
            .any(|source| matches!(source, Source::UserData))
    };
    if !reads_user_data(&last) && !record.joins.iter().any(reads_user_data) {
        judge.alone(Source::UserData);
    }
    for (path, file) in &record.replaced {
        if is_node_config(file) {
            judge.alone(Source::File(path.clone(), file.content.clone()));
        }
    }
    for (path, file) in &record.files {
        if is_node_config(file) && !file.used && !record.is_drop_in(path) {
            judge.unread(path, file, named);
        }
    }
    if record.joins.iter().all(|join| join.call.is_none()) {
        for found in &record.needs_a_call {
            // Beside a cluster's details, no other tool is going to add a call.
            if named || found.habit == &habits::NO_CALL {
                problems.warning(&found.place, found.message(""));
            }
        }
    }
    let failed = problems
        .0
        .iter()
        .any(|problem| problem.severity != Severity::Warning);
    if named || failed {
        return;
    }
    let has_file = last
        .sources
        .iter()
        .any(|source| matches!(source, Source::File(..)));
    if record.joins.is_empty() || has_file || !user_data.is_empty() {
        problems.warning(whole, NO_CLUSTER);
    } else {
        let message = "this finds no NodeConfig and fails, in a managed node group too; give it one that names the cluster";
        problems.error(&last.place, message);
    }
}

fn is_node_config(file: &File) -> bool {
    let body = file.content.body();
    let declares = |line: &str| line.contains("kind") && line.contains("NodeConfig");
    !body.starts_with("#!") && body.contains("node.eks.aws") && body.lines().any(declares)
}

struct Judge<'a> {
    user_data: &'a [Text],
    record: &'a Record,
    problems: &'a mut Problems,
}

/// What the NodeConfigs of a join say about the cluster.
#[derive(Default)]
struct Cluster {
    missing: Vec<&'static str>,
    place: Place,
    /// Whether they hold lines that only the instance will know, or that cannot be read.
    open: bool,
}

impl Judge<'_> {
    /// Returns whether the join may know its cluster.
    fn join(&mut self, join: &Join) -> bool {
        let call = join.call.as_ref().map(|given| {
            let mut found = Problems::default();
            let call = Call::parse(
                &given.words,
                |name| given.variables.get(name).cloned(),
                &mut found,
            );
            found.0.retain(|problem| !problem.message.contains(UNKNOWN));
            self.problems.0.append(&mut found.0);
            call
        });
        let (mut cluster, mut gaps) = self.build(call.clone(), &join.sources);
        let (Some(call), Some(given)) = (call, &join.call) else {
            return self.without_call(&cluster, gaps);
        };
        if !self.user_data.is_empty() {
            // A call that is wrong in itself is refused before the user data is read.
            let mut files = join.sources.clone();
            files.retain(|source| !matches!(source, Source::UserData));
            (cluster, gaps) = self.build(Some(call.clone()), &files);
        }
        let mut values = given.words.iter().chain(call.0.values());
        let literal = values.all(|word| !word.value.contains(UNKNOWN));
        let named = call.0.contains_key(CLUSTER_NAME);
        if (literal || !named) && !cluster.open && !join.is_cut {
            for gap in gaps {
                self.problems.error(&join.place, gap.message);
            }
        }
        if let Some(template) = &given.containerd_template {
            super::check_known(template, super::check_toml, self.problems);
            self.pause_image(template);
        }
        if describe(self.user_data, &[]).missing.is_empty() {
            let message = "this call is a leftover beside a complete NodeConfig. The two are merged, \
                           and the NodeConfig wins; move what you need into it and remove the call";
            self.problems.warning(&join.place, message);
        }
        true
    }

    fn without_call(&mut self, cluster: &Cluster, gaps: Vec<Problem>) -> bool {
        if cluster.open {
            return true;
        } else if cluster.missing.len() == CLUSTER_FIELDS.len() {
            return false;
        } else if cluster.missing.is_empty() {
            self.problems.0.extend(gaps);
        }
        let (severity, doubt) = match self.record.runs_unseen_code && self.record.joins.is_empty() {
            true => (
                Severity::Warning,
                ", unless a script that is not in this file adds it",
            ),
            false => (Severity::Error, ""),
        };
        for field in &cluster.missing {
            let message = format!(
                "spec.cluster.{field} is missing{doubt}; `aws eks describe-cluster` gives it"
            );
            self.problems.add(severity, &cluster.place, message);
        }
        true
    }

    fn pause_image(&mut self, toml: &Traced) {
        for found in habits::in_lines("containerd", toml, false) {
            self.problems.warning(&found.place, found.message(""));
        }
    }

    /// Checks a NodeConfig's own values, whatever it lacks.
    fn alone(&mut self, source: Source) {
        self.build(None, &[source]);
    }

    fn unread(&mut self, path: &str, file: &File, named: bool) {
        self.alone(Source::File(path.to_owned(), file.content.clone()));
        let mut sources = self.record.joins.iter().flat_map(|join| &join.sources);
        if path.contains(UNKNOWN) || sources.any(|source| matches!(source, Source::Unseen)) {
            return;
        }
        let severity = match named || self.record.runs_unseen_code {
            true => Severity::Warning,
            false => Severity::Error,
        };
        let message = format!(
            "nothing here reads the NodeConfig in {path:.200}; write it to a .yaml file in {DROP_INS}/, or name it to `nodeadm init -c`"
        );
        self.problems.add(severity, &file.place, message);
    }

    /// Reports what the boot would, and returns the gaps.
    fn build(&mut self, call: Option<Call>, sources: &[Source]) -> (Cluster, Vec<Problem>) {
        let mut inputs = Inputs {
            call,
            ..Inputs::default()
        };
        let mut written = Vec::new();
        let mut open = false;
        for source in sources {
            match source {
                Source::UserData => {
                    self.user_data
                        .iter()
                        .for_each(|text| self.pause_image(&Traced::of(text)));
                    inputs.node_configs.extend_from_slice(self.user_data);
                }
                Source::Unseen => open = true,
                Source::File(path, content) => {
                    self.pause_image(content);
                    open |= content.has_unknown_lines();
                    let content = content.with_unknown_lines_blank();
                    let body = encoding::tidy(content.body().as_bytes());
                    let origin = format!("{UNKNOWN}{path}");
                    inputs.node_configs.push(Text::new(&origin, body));
                    written.push((origin, content));
                }
            }
        }
        let mut found = Problems::default();
        let outcome = spec::build(&inputs, &mut found);
        if let Some(At { value, place }) = &outcome.spec.kubelet.max_pods_expression {
            found.accept(place, plan::check_expression(value));
        }
        let traced = |problems: Problems| {
            problems
                .0
                .into_iter()
                .filter_map(|problem| trace(problem, &written))
        };
        self.problems.0.extend(traced(found));
        let mut cluster = describe(&inputs.node_configs, &written);
        cluster.open |= open;
        (cluster, traced(outcome.gaps).collect())
    }
}

/// Moves a problem in a written file to the user's line, or drops it if it is about an unknown value.
fn trace(mut problem: Problem, written: &[(String, Traced)]) -> Option<Problem> {
    if problem.message.contains(UNKNOWN) {
        return None;
    }
    let Some((_, content)) = written.iter().find(|file| file.0 == problem.place.origin()) else {
        return Some(problem);
    };
    let indent = |line: &str| line.len() - line.trim_start().len();
    let mut lines = content
        .body()
        .lines()
        .skip(problem.place.line().unwrap_or(1) - 1);
    let line = lines.next().unwrap_or_default();
    let mut below = lines.take_while(|next| indent(next) > indent(line));
    let unknown = line.contains(UNKNOWN) || below.any(|next| next.contains(UNKNOWN));
    // Kubelet's flags are judged item by item, and the unknown ones are left out there.
    let stands = problem.message.starts_with("unknown field")
        || problem.message.starts_with("kubelet will refuse") && line.contains("--");
    if unknown && !stands {
        return None;
    } else if line.contains('$') && problem.severity == Severity::Error {
        problem.message +=
            ". Nothing expands the `$` on this line, as in a heredoc whose delimiter is quoted";
    }
    problem.place = content.trace(&problem.place);
    Some(problem)
}

fn describe(node_configs: &[Text], written: &[(String, Traced)]) -> Cluster {
    let mut cluster = Cluster {
        missing: CLUSTER_FIELDS.to_vec(),
        ..Cluster::default()
    };
    let mut unreadable = Problems::default();
    for document in node_configs
        .iter()
        .flat_map(|text| yaml::parse(text, &mut unreadable))
    {
        let Some(node) = document.get("spec").and_then(|spec| spec.get("cluster")) else {
            continue;
        };
        let given = |field| node.get(field).map(Node::text);
        cluster.missing.retain(|field| {
            given(*field).is_none_or(|text| text.is_some_and(|text| text.trim().is_empty()))
        });
        let file = written.iter().find(|file| file.0 == node.place.origin());
        cluster.place = file.map_or(node.place.clone(), |file| file.1.trace(&node.place));
    }
    cluster.open = unreadable.has_errors();
    cluster
}
