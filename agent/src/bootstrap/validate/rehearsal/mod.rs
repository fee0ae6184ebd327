//! Follows scripts command by command without running any, and keeps a record of what they would do.
//!
//! Every branch is taken once. A value that only the instance can know is [`UNKNOWN`].

mod commands;
mod files;
mod joining;
mod output;
mod programs;
mod record;
mod variables;

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

pub use record::{File, Join, Record, Source};

use super::continuation::Previous;
use super::habits::Found;
use crate::bootstrap::input::shell::{self, Node};
use crate::bootstrap::input::traced::Traced;
use crate::bootstrap::problem::{At, Place, Problems, Severity};
use crate::text::UNKNOWN;

const BOOTSTRAP: &str = "/etc/eks/bootstrap.sh";
/// In bytes handled, roughly. Real user data needs a hundredth of it.
const WORK_LIMIT: usize = 16 << 20;
const DEPTH_LIMIT: usize = 64;

pub struct Rehearsal<'p> {
    problems: &'p mut Problems,
    record: Record,
    shell: Shell,
    /// Whether the boot writes the node's files before any script runs.
    has_node_config: bool,
    packages: BTreeSet<String>,
    /// Edits that a join from here on would overwrite.
    overwritable: Vec<(Found, Context)>,
    /// The scripts and functions that are under way.
    running: Vec<String>,
    previous: Option<Previous>,
    /// The last command's problem, if it is an error only because of the commands that follow.
    last_straw: Option<usize>,
    branches: usize,
    depth: usize,
    work: usize,
}

/// The state of one shell process.
#[derive(Clone, Default)]
struct Shell {
    variables: BTreeMap<String, Rc<At<String>>>,
    exported: BTreeSet<String>,
    functions: BTreeMap<String, Rc<Node>>,
    arguments: Option<Vec<At<String>>>,
    folder: Option<String>,
    errexit: bool,
    pipefail: bool,
    allexport: bool,
    /// After `exit` or `return`.
    ended: bool,
    /// A branch may have left in good order, so what follows need not run.
    guarded: bool,
}

/// What surrounds a command.
#[derive(Clone, Copy, Default)]
struct Context {
    /// Zero for what surely runs, and otherwise a number for each branch.
    branch: usize,
    /// `set -e` lets its failure pass.
    tested: bool,
    /// Its author has allowed for its failure.
    forgiven: bool,
    in_loop: bool,
    /// cloud-init does not wait for it.
    detached: bool,
}

impl<'p> Rehearsal<'p> {
    pub fn new(has_node_config: bool, problems: &'p mut Problems) -> Self {
        let mut record = Record::default();
        // Scripts edit and wrap it, so it is followed like one of their own.
        let ours = Traced::at(
            include_str!("../../../install/files/bootstrap.sh"),
            &Place::default(),
        );
        record.files.insert(BOOTSTRAP.into(), File::installed(ours));
        Self {
            problems,
            record,
            shell: Shell::default(),
            has_node_config,
            packages: BTreeSet::new(),
            overwritable: Vec::new(),
            running: Vec::new(),
            previous: None,
            last_straw: None,
            branches: 0,
            depth: 0,
            work: 0,
        }
    }

    /// A script that cloud-init starts.
    pub fn script(&mut self, script: &Traced) {
        self.shell = Shell::default();
        self.process(script, None, Vec::new(), Context::default());
        if let Some(index) = self.last_straw.take() {
            self.problems.0[index].severity = Severity::Warning;
        }
    }

    /// The scripts that were written into these folders of cloud-init's.
    pub fn scripts_in(&mut self, folders: &[&str]) {
        for folder in folders {
            let folder = format!("/var/lib/cloud/scripts/{folder}/");
            let files = self.record.files.iter_mut();
            let files = files.filter(|(path, file)| path.starts_with(&folder) && file.executable);
            let scripts: Vec<_> = files.map(|(_, file)| file.take()).collect();
            scripts.iter().for_each(|script| self.script(script));
        }
    }

    pub fn install(&mut self, packages: &[String]) {
        self.packages.extend(packages.iter().cloned());
    }

    /// Also follows what units run, and the scripts that nothing was seen to start.
    pub fn finish(mut self) -> Record {
        let mut commands = Vec::new();
        for (_, unit) in self
            .record
            .files
            .iter()
            .filter(|file| file.0.contains("/systemd/"))
        {
            for (line, place) in unit
                .content
                .lines()
                .filter(|line| line.0.starts_with("ExecStart"))
            {
                let command = line.split_once('=').unwrap_or_default().1;
                let rest = if command.ends_with("\\\n") {
                    "$REST\n"
                } else {
                    ""
                };
                commands.push(Traced::at(
                    &format!("{}{rest}", command.trim_start_matches(['-', '+', '@'])),
                    place,
                ));
            }
        }
        for command in commands {
            // systemd's syntax is not quite the shell's.
            let (nodes, _) = shell::parse(&command, &mut Problems::default());
            let context = self.unseen_start();
            self.nodes(&nodes, context);
        }
        for path in Vec::from_iter(self.record.files.keys().cloned()) {
            let file = self.record.files.get_mut(&path);
            if let Some(file) =
                file.filter(|file| !file.used && file.content.body().starts_with("#!"))
            {
                let script = file.take();
                let context = self.unseen_start();
                self.process(&script, None, Vec::new(), context);
            }
        }
        if self.work > WORK_LIMIT {
            self.record.runs_unseen_code = true;
            self.record.gave_up = true;
        }
        self.record
    }

    fn unseen_start(&mut self) -> Context {
        self.shell = Shell::default();
        self.previous = None;
        Context {
            detached: true,
            ..self.in_branch(Context::default())
        }
    }

    fn in_branch(&mut self, context: Context) -> Context {
        self.branches += 1;
        Context {
            branch: self.branches,
            ..context
        }
    }

    /// Counts work, and says whether there is room for more.
    fn spend(&mut self, work: usize) -> bool {
        self.work += work;
        self.work <= WORK_LIMIT
    }

    fn copy_of_shell(&mut self) -> Shell {
        let Shell {
            variables,
            functions,
            arguments,
            ..
        } = &self.shell;
        let arguments = arguments.iter().flatten().map(|word| word.value.len() + 32);
        self.work += (variables.len() + functions.len()) * 32 + arguments.sum::<usize>();
        self.shell.clone()
    }

    /// A script in a shell of its own, which has the exported variables. Returns its output.
    fn process(
        &mut self,
        script: &Traced,
        arguments: Option<Vec<At<String>>>,
        options: Vec<&str>,
        context: Context,
    ) -> Traced {
        let code = script
            .body()
            .trim_start()
            .trim_start_matches("#cloud-boothook")
            .trim_start();
        let shebang = code.lines().next().and_then(|line| line.strip_prefix("#!"));
        let shebang: Vec<_> = shebang.unwrap_or("sh").split_whitespace().collect();
        if !shebang.iter().any(|word| programs::is_shell(word)) {
            self.record.runs_unseen_code = true;
            return Traced::unknown(&script.place(0));
        }
        let outer = self.copy_of_shell();
        self.shell
            .variables
            .retain(|name, _| outer.exported.contains(name));
        self.shell = Shell {
            variables: std::mem::take(&mut self.shell.variables),
            exported: outer.exported.clone(),
            folder: outer.folder.clone(),
            arguments,
            ..Shell::default()
        };
        self.shell.set_options(shebang.into_iter().chain(options));
        let inner = Context {
            tested: false,
            ..context
        };
        let output = self.source(script, inner);
        self.shell = outer;
        output
    }

    /// A script in the present shell.
    fn source(&mut self, script: &Traced, context: Context) -> Traced {
        if !self.spend(script.body().len() * 4) {
            return Traced::default();
        }
        self.previous = None;
        let (nodes, fault) = shell::parse(script, self.problems);
        let output = self.nodes(&nodes, context);
        // What follows `exit` may be any payload, and what is unknown may hold the missing quote.
        if let Some(fault) = fault.filter(|_| !self.shell.ended && !script.body().contains(UNKNOWN))
        {
            self.problems.error(&fault.place, fault.value);
        }
        output
    }

    fn nodes(&mut self, nodes: &[Node], context: Context) -> Traced {
        let mut output = Traced::default();
        for node in nodes {
            output.append(&self.node(node, None, context));
        }
        output
    }

    fn node(&mut self, node: &Node, input: Option<Traced>, context: Context) -> Traced {
        if self.depth == DEPTH_LIMIT {
            self.work = WORK_LIMIT;
        }
        if self.shell.ended || !self.spend(64) {
            return Traced::default();
        }
        self.depth += 1;
        let tested = Context {
            tested: true,
            ..context
        };
        let output = match node {
            Node::Simple(command) => self.simple(command, input, context),
            Node::Pipeline(stages) => {
                let mut flowing = input;
                for (index, stage) in stages.iter().enumerate() {
                    let counts = self.shell.pipefail || index + 1 == stages.len();
                    flowing =
                        Some(self.node(stage, flowing, if counts { context } else { tested }));
                }
                flowing.unwrap_or_default()
            }
            Node::Group {
                nodes,
                redirects,
                subshell,
            } => {
                let output = match subshell {
                    true => self.subshell(nodes, context),
                    false => self.nodes(nodes, context),
                };
                self.redirect_output(redirects, output, context)
            }
            Node::Tested(node) => self.node(node, input, tested),
            Node::Forgiven(node) => self.node(
                node,
                input,
                Context {
                    forgiven: true,
                    ..tested
                },
            ),
            Node::Maybe(nodes) => self.maybe(nodes, context),
            Node::Loop {
                variable,
                condition,
                body,
            } => {
                let context = Context {
                    in_loop: true,
                    ..context
                };
                self.nodes(condition, context);
                match variable {
                    Some((name, items)) => self.for_each(name, items, body, context),
                    None => self.maybe(body, context),
                }
            }
            Node::Background(node) => self.subshell(
                std::slice::from_ref(node),
                Context {
                    detached: true,
                    ..tested
                },
            ),
            Node::Function(name, body) => {
                self.shell.functions.insert(name.clone(), body.clone());
                Traced::default()
            }
        };
        self.depth -= 1;
        self.spend(output.body().len());
        output
    }

    fn subshell(&mut self, nodes: &[Node], context: Context) -> Traced {
        let outer = self.copy_of_shell();
        let output = self.nodes(nodes, context);
        self.shell = outer;
        output
    }

    /// Afterwards nobody knows the variables that the branch changed, or what it printed.
    fn maybe(&mut self, nodes: &[Node], context: Context) -> Traced {
        let before = self.copy_of_shell();
        let context = self.in_branch(context);
        let output = self.nodes(nodes, context);
        for (name, now) in &mut self.shell.variables {
            if before
                .variables
                .get(name)
                .is_none_or(|then| !Rc::ptr_eq(then, now))
            {
                *now = Rc::new(At::new(UNKNOWN.into(), &now.place));
            }
        }
        if self.shell.arguments.as_ref().map(Vec::len) != before.arguments.as_ref().map(Vec::len) {
            self.shell.arguments = None;
        }
        self.shell.ended = false;
        match output.body().is_empty() {
            true => output,
            false => Traced::unknown(&output.place(0)),
        }
    }

    /// Reports a habit. It is an error if it surely loses a setting, or `fails` and ends the script.
    fn report(&mut self, found: &Found, fails: bool, context: Context) {
        let ends = fails && self.shell.errexit && !context.tested;
        let sure = context.branch == 0 && !context.forgiven && !(fails && self.shell.guarded);
        let joined = self.has_node_config || !self.record.joins.is_empty();
        let consequence = match (ends, sure, joined) {
            (false, ..) => "",
            (true, false, _) => ", and `set -e` will end the script if it gets here",
            (true, true, true) => ", and `set -e` will end the script here",
            (true, true, false) => ", and `set -e` will end the script here, before any join",
        };
        let loses = found.habit.loses_a_setting;
        if sure && ends && joined && !loses {
            self.last_straw = Some(self.problems.0.len());
        }
        let severity = match sure && (ends || loses) {
            true => Severity::Suspect,
            false => Severity::Warning,
        };
        self.problems
            .add(severity, &found.place, found.message(consequence));
    }
}
