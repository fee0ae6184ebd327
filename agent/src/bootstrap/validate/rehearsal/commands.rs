//! One simple command: its words, its redirections, and the shell's own commands.

use super::variables::Argument;
use super::{Context, Rehearsal};
use crate::bootstrap::input::shell::{Redirect, Simple};
use crate::bootstrap::input::traced::Traced;
use crate::bootstrap::problem::{Place, odd_space};
use crate::bootstrap::validate::continuation::{self, Previous};
use crate::bootstrap::validate::habits;
use crate::text::UNKNOWN;

/// Programs that run the rest of their arguments: how many of their own come
/// first, and the options that take a value.
const WRAPPERS: [(&str, usize, &[&str]); 14] = [
    ("sudo", 0, &["-u", "-g"]),
    ("env", 0, &["-u"]),
    ("exec", 0, &[]),
    ("nohup", 0, &[]),
    ("time", 0, &[]),
    ("command", 0, &[]),
    ("nice", 0, &["-n"]),
    ("timeout", 1, &["-s", "-k"]),
    ("ionice", 0, &["-c", "-n"]),
    ("setsid", 0, &[]),
    ("stdbuf", 0, &["-o", "-e", "-i"]),
    (
        "systemd-run",
        0,
        &["-u", "--unit", "-p", "--property", "-E"],
    ),
    ("flock", 1, &["-w"]),
    ("cloud-init-per", 2, &[]),
];

const DECLARATIONS: [&str; 5] = ["export", "local", "declare", "readonly", "typeset"];

/// A command that is ready to run.
pub struct Invocation<'a> {
    pub program: &'a Argument,
    pub arguments: &'a [Argument],
    pub input: Option<Traced>,
    pub context: Context,
}

impl<'a> Invocation<'a> {
    /// The program's name without its folder.
    pub fn name(&self) -> &'a str {
        self.program.as_str().rsplit('/').next().unwrap_or_default()
    }

    pub fn place(&self) -> &'a Place {
        &self.program.place
    }

    pub fn words(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.arguments.iter().map(Argument::as_str)
    }

    /// The arguments that are not options.
    pub fn operands(&self) -> impl Iterator<Item = &'a Argument> + use<'a> {
        self.arguments
            .iter()
            .filter(|word| !word.as_str().starts_with('-'))
    }

    pub fn has_option(&self, letter: char, long: &str) -> bool {
        self.words().any(|word| match word.strip_prefix("--") {
            Some(name) => name.split('=').next() == Some(long),
            None => word.strip_prefix('-').is_some_and(|letters| {
                letters
                    .chars()
                    .take_while(char::is_ascii_alphabetic)
                    .any(|c| c == letter)
            }),
        })
    }

    /// Every value of an option, whether `=` or a space comes before it.
    pub fn values_of(&self, names: &[&str]) -> Vec<Argument> {
        let mut values = Vec::new();
        for (index, word) in self.arguments.iter().enumerate() {
            match word.as_str().split_once('=') {
                Some((name, value)) if names.contains(&name) => {
                    values.push(Argument::new(value, &word.place))
                }
                None if names.contains(&word.as_str()) => {
                    values.extend(self.arguments.get(index + 1).cloned())
                }
                _ => {}
            }
        }
        values
    }

    pub fn unknown_output(&self) -> Traced {
        Traced::unknown(self.place())
    }
}

impl Rehearsal<'_> {
    pub(super) fn simple(
        &mut self,
        command: &Simple,
        mut input: Option<Traced>,
        context: Context,
    ) -> Traced {
        let previous = self.previous.take();
        self.last_straw = None;
        let first = command.words.iter().find(|word| !word.is_assignment());
        // Only an assignment by itself fails with the command whose output it takes.
        let inner = Context {
            tested: context.tested || first.is_some(),
            ..context
        };
        let declares = first.is_some_and(|word| DECLARATIONS.contains(&word.bare_start()));
        let (mut words, mut leading) = (Vec::new(), true);
        for word in &command.words {
            leading &= word.is_assignment();
            let split = !(word.is_assignment() && (leading || declares));
            words.extend(self.expand(word, split, inner));
        }
        for redirect in &command.redirects {
            match redirect {
                Redirect::Read(word) => {
                    let path = self.expand_whole(word, inner);
                    input = Some(self.read(&path, context));
                }
                Redirect::HereString(word) => {
                    let mut text = self.expand_whole(word, inner).text;
                    text.push("\n", &word.place);
                    input = Some(text);
                }
                Redirect::Heredoc(body) => {
                    input = body.get().map(|word| self.expand_whole(word, inner).text);
                }
                Redirect::Other(word) => drop(self.expand_whole(word, inner)),
                Redirect::Write(_) | Redirect::Append(_) => {}
            }
        }

        let program = words.first().map_or("", Argument::as_str);
        // Among the words that `echo` prints, it is only text.
        let prints = program == "echo"
            && command.place.excerpt().is_some_and(|line| {
                line.trim_start_matches([' ', '\t', '-'])
                    .starts_with("echo ")
            });
        if let Some(odd) = command.odd_space.as_ref().filter(|_| !prints) {
            self.problems
                .error(&odd.place, odd_space(odd.value, "bash"));
        }
        let joins = self.record.joins.len();
        let is_tail = first.is_some()
            && continuation::check(previous.as_ref(), command, program, self.problems);
        let output = if is_tail {
            if let Some(join) = self
                .record
                .joins
                .last_mut()
                .filter(|_| previous.is_some_and(|it| it.joins))
            {
                join.is_cut = true;
            }
            Traced::default()
        } else {
            self.words(&words, input, context)
        };
        let output = self.redirect_output(&command.redirects, output, context);
        self.previous = Some(Previous::new(command, self.record.joins.get(joins)));
        output
    }

    /// Writes the output where it is sent, and returns what is left of it.
    pub(super) fn redirect_output(
        &mut self,
        redirects: &[Redirect],
        mut output: Traced,
        context: Context,
    ) -> Traced {
        for redirect in redirects {
            if let Redirect::Write(word) | Redirect::Append(word) = redirect {
                let path = self.expand_whole(word, context);
                let appends = matches!(redirect, Redirect::Append(_));
                self.write(&path, std::mem::take(&mut output), appends, context);
            }
        }
        output
    }

    /// Takes off the variables and wrappers that stand before the program.
    fn words(&mut self, mut words: &[Argument], input: Option<Traced>, context: Context) -> Traced {
        if words.iter().all(|word| word.assignment().is_some()) {
            words.iter().for_each(|word| self.shell.assign(word, false));
            return Traced::default();
        }
        let (mut outer, mut replaces) = (None, false);
        let output = loop {
            let Some((program, arguments)) = words.split_first() else {
                replaces = false;
                break Traced::default();
            };
            let name = program.as_str().rsplit('/').next().unwrap_or_default();
            let wrapper = WRAPPERS.iter().find(|wrapper| wrapper.0 == name);
            if program.assignment().is_none() && wrapper.is_none() {
                break self.invoke(Invocation {
                    program,
                    arguments,
                    input,
                    context,
                });
            }
            if outer.is_none() {
                outer = Some(self.copy_of_shell());
            }
            words = arguments;
            let Some(&(_, own, valued)) = wrapper else {
                self.shell.assign(program, true);
                continue;
            };
            let mut options = Vec::new();
            while let Some(option) = words
                .first()
                .map(Argument::as_str)
                .filter(|word| word.starts_with('-'))
            {
                options.push(option);
                words = words
                    .get(1 + usize::from(valued.contains(&option))..)
                    .unwrap_or_default();
            }
            words = words.get(own..).unwrap_or_default();
            match name {
                "exec" => replaces = true,
                "command" if !options.is_empty() => break Traced::unknown(&program.place),
                "sudo"
                    if !options
                        .iter()
                        .any(|it| *it == "-E" || it.starts_with("--preserve")) =>
                {
                    self.shell.exported.clear();
                }
                _ => {}
            }
        };
        if let Some(outer) = outer {
            self.shell = outer;
        }
        self.shell.ended |= replaces;
        output
    }

    fn invoke(&mut self, call: Invocation) -> Traced {
        let name = call.program.as_str();
        if let Some(body) = self.shell.functions.get(name).cloned() {
            if self.running.iter().any(|running| running == name) {
                return call.unknown_output();
            }
            let arguments = call.arguments.iter().map(Argument::to_word).collect();
            let outer = self.shell.arguments.replace(arguments);
            let guarded = self.shell.guarded;
            self.running.push(name.to_owned());
            let output = self.node(&body, call.input, call.context);
            self.running.pop();
            (self.shell.arguments, self.shell.ended) = (outer, false);
            self.shell.guarded = guarded;
            return output;
        }
        let unknown = call.words().any(|word| word.contains(UNKNOWN));
        if unknown && ["eval", ":"].contains(&name) || name == "printf" && call.has_option('v', "")
        {
            self.shell.forget_empty_variables();
        }
        match name {
            _ if DECLARATIONS.contains(&name) => self.declare(&call),
            "set" if call.words().any(|word| word == "--") => self.shell.arguments = None,
            "set" => self.shell.set_options(call.words()),
            "shift" => {
                let count = call.words().next().map_or(Ok(1), str::parse::<usize>).ok();
                let all = self.shell.arguments.take().zip(count);
                self.shell.arguments =
                    all.map(|(all, count)| all.into_iter().skip(count).collect());
            }
            "unset" | "read" | "mapfile" | "readarray" | "getopts" => {
                call.words()
                    .for_each(|name| drop(self.shell.variables.remove(name)));
            }
            "cd" | "pushd" | "popd" => {
                let folder = call
                    .operands()
                    .next()
                    .map(|folder| self.resolve(folder.as_str()));
                self.shell.folder = folder.or(Some(UNKNOWN.into()));
            }
            "exit" | "return" => {
                self.shell.ended = true;
                self.shell.guarded |= call.words().all(|status| status == "0");
            }
            "source" | "." => {
                if let Some(path) = call.arguments.first() {
                    return self.run_file(path, &call, &call.arguments[1..], None);
                }
            }
            "eval" => {
                let line = Vec::from_iter(call.words()).join(" ");
                return self.source(&Traced::at(&line, call.place()), call.context);
            }
            ":" | "true" | "false" | "test" | "[" | "[[" | "trap" | "sleep" | "mkdir" => {}
            _ => return self.program(call),
        }
        Traced::default()
    }

    fn declare(&mut self, call: &Invocation) {
        const FOR_BOOTSTRAP: [&str; 4] = [
            "KUBELET_EXTRA_ARGS",
            "USE_MAX_PODS",
            "LOCAL_DISKS",
            "DNS_CLUSTER_IP",
        ];
        let exports = call.name() == "export" || call.has_option('x', "");
        for word in call.operands() {
            self.shell.assign(word, exports);
            let name = word.as_str().split('=').next().unwrap_or_default();
            // With a NodeConfig, the script may well use the name for itself.
            if exports && FOR_BOOTSTRAP.contains(&name) && !self.has_node_config {
                let cause = format!("only bootstrap.sh reads {name}, and nothing here calls it");
                self.needs_a_call(habits::NO_CALL.at(&word.place, cause));
            }
        }
    }
}
