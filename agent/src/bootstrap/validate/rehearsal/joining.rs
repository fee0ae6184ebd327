//! The commands that join, and those that wait for a join.

use super::commands::Invocation;
use super::record::{GivenCall, Join, Source};
use super::variables::Argument;
use super::{Context, Rehearsal};
use crate::bootstrap::input::traced::Traced;
use crate::bootstrap::sources;
use crate::bootstrap::validate::habits;
use crate::text::UNKNOWN;

impl Rehearsal<'_> {
    /// Kubelet starts only after cloud-init's scripts, unless one of them joins.
    pub(super) fn judge_wait(&mut self, call: &Invocation) {
        let has = |wanted: &[&str]| {
            call.words()
                .any(|word| wanted.iter().any(|it| word.starts_with(it)))
        };
        let in_loop = call.context.in_loop;
        let waits = match call.name() {
            "kubectl" => has(&["node"]) && (in_loop || has(&["wait"])),
            "systemctl" => in_loop && has(&["kubelet"]) && has(&["is-active", "status"]),
            "pgrep" | "pidof" => in_loop && has(&["kubelet"]),
            "curl" | "wget" | "nc" => {
                in_loop
                    && call
                        .words()
                        .any(|word| word.contains("10248") || word.contains("10250"))
            }
            _ => false,
        };
        if waits && self.record.joins.is_empty() && !call.context.detached {
            let cause = "this waits for kubelet, which does not start until the script has ended";
            self.report(
                &habits::EARLY_WAIT.at(call.place(), cause),
                false,
                Context::default(),
            );
        }
    }

    pub(super) fn agent(&mut self, call: &Invocation) -> Traced {
        if call.words().next() == Some("after-bootstrap") {
            return Traced::default();
        }
        let position = |command| call.words().position(|word| word == command);
        if call
            .words()
            .any(|word| ["--dry-run", "--help", "-h"].contains(&word))
            && position("bootstrap").is_none()
        {
            // It changes nothing.
        } else if let Some(index) = position("bootstrap").filter(|_| call.name() != "nodeadm") {
            self.bootstrap(call, &call.arguments[index + 1..]);
        } else if position("init").is_some() {
            self.init(call);
        } else if position("config").is_some() && position("check").is_some() {
            let cause =
                "`nodeadm config check` judges by nodeadm's rules, not by those of this join";
            self.report(
                &habits::CONFIG_CHECK.at(call.place(), cause),
                false,
                call.context,
            );
        }
        call.unknown_output()
    }

    pub(super) fn bootstrap(&mut self, call: &Invocation, arguments: &[Argument]) {
        let variables = self.shell.environment();
        let from_variable = variables
            .get("CONTAINERD_CONFIG_FILE")
            .map(|given| Argument::new(&given.value, &given.place));
        let template = call
            .values_of(&["--containerd-config-file"])
            .pop()
            .or(from_variable);
        // bootstrap.sh looks at the exit status, but only to pass it on.
        let needed = Context {
            forgiven: false,
            ..call.context
        };
        let words = arguments.iter().filter(|word| word.as_str() != "--dry-run");
        let given = GivenCall {
            words: words.map(Argument::to_word).collect(),
            containerd_template: template.map(|path| self.read(&path, needed)),
            variables,
        };
        let sources = [vec![Source::UserData], self.record.drop_ins()].concat();
        self.join(call, Some(given), sources);
    }

    fn init(&mut self, call: &Invocation) {
        let given = call.values_of(&["-c", "--config-source"]);
        let mut sources = match given.is_empty() {
            true => [vec![Source::UserData], self.record.drop_ins()].concat(),
            false => Vec::new(),
        };
        for list in &given {
            for uri in list.as_str().split(',') {
                match uri.parse() {
                    Ok(sources::Source::UserData) => sources.push(Source::UserData),
                    Ok(sources::Source::Path(path)) => {
                        sources.extend(
                            self.node_configs_at(&Argument::new(
                                &path.to_string_lossy(),
                                &list.place,
                            )),
                        );
                    }
                    Err(error) => {
                        self.problems.error(
                            &list.place,
                            format!("`init` cannot read this source; {error}"),
                        );
                        sources.push(Source::Unseen);
                    }
                }
            }
        }
        self.join(call, None, sources);
    }

    fn node_configs_at(&mut self, given: &Argument) -> Vec<Source> {
        let path = self.resolve(given.as_str());
        let mut found = self.record.node_configs_in(&path);
        found.extend(
            self.record
                .files
                .get(&path)
                .map(|file| Source::File(path.clone(), file.content.clone())),
        );
        for source in &found {
            if let Source::File(path, _) = source {
                self.record
                    .files
                    .entry(path.clone())
                    .and_modify(|file| file.used = true);
            }
        }
        if !found.is_empty() || path == sources::DROP_INS {
            return found;
        }
        let vague = path.contains(UNKNOWN)
            || self
                .record
                .files
                .keys()
                .any(|path| path.starts_with(UNKNOWN));
        if !vague && !self.record.runs_unseen_code {
            let message = format!(
                "nothing here writes {path:.200} before this, so the join fails unless your image has it; write it first"
            );
            self.problems.warning(&given.place, message);
        }
        vec![Source::Unseen]
    }

    fn join(&mut self, call: &Invocation, given: Option<GivenCall>, sources: Vec<Source>) {
        for (found, context) in std::mem::take(&mut self.overwritable) {
            self.report(&found, false, context);
        }
        let size = |source: &Source| match source {
            Source::File(_, content) => content.body().len(),
            _ => 0,
        };
        // Each one is judged with all of its inputs.
        if self.spend((1 << 18) + sources.iter().map(size).sum::<usize>() * 4) {
            self.record.joins.push(Join {
                place: call.place().clone(),
                call: given,
                sources,
                is_cut: false,
            });
        }
    }
}
