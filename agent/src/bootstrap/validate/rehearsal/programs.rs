//! The programs whose effect on the join is known.

use super::commands::Invocation;
use super::variables::Argument;
use super::{BOOTSTRAP, Context, Rehearsal, output};
use crate::bootstrap::input::traced::Traced;
use crate::bootstrap::validate::habits;
use crate::text::UNKNOWN;

pub fn is_shell(program: &str) -> bool {
    ["sh", "bash", "dash", "zsh"].contains(&program.rsplit('/').next().unwrap_or_default())
}

impl Rehearsal<'_> {
    pub(super) fn program(&mut self, call: Invocation) -> Traced {
        let context = call.context;
        let in_place =
            call.has_option('i', "inplace") || call.words().any(|word| word == "inplace");
        self.judge_wait(&call);
        match call.name() {
            "echo" => return output::echo(&call),
            "printf" => return output::printf(&call),
            "logger" => {}
            "cat" if call.operands().next().is_none() => return call.input.unwrap_or_default(),
            "cat" => {
                let mut output = Traced::default();
                call.operands()
                    .for_each(|file| output.append(&self.read(file, context)));
                return output;
            }
            "tee" => {
                let input = call.input.clone().unwrap_or(call.unknown_output());
                let appends = call.has_option('a', "append");
                for file in call.operands() {
                    if self.spend(input.body().len()) {
                        self.write(file, input.clone(), appends, context);
                    }
                }
                return input;
            }
            "touch" => call
                .operands()
                .for_each(|file| self.write(file, Traced::default(), true, context)),
            "rm" => self.remove(&call),
            "chmod" => {
                call.operands().for_each(|file| self.require(file, context));
                self.record
                    .files
                    .values_mut()
                    .for_each(|file| file.executable = true);
            }
            "sed" => return self.sed(&call),
            "cp" | "mv" | "install" | "ln" => self.copy(&call),
            "curl" | "wget" | "aws" | "tar" | "unzip" | "rsync" => {
                self.download(&call);
                return call.unknown_output();
            }
            name @ ("perl" | "yq" | "awk" | "patch" | "ed" | "ex")
                if in_place || matches!(name, "patch" | "ed" | "ex") =>
            {
                let words = Traced::at(&Vec::from_iter(call.words()).join(" "), call.place());
                for file in call.operands().filter(|word| is_path(word.as_str())) {
                    self.edit(file, &words, context, |_| None);
                }
            }
            "base64" if call.has_option('d', "decode") => return output::base64(&call),
            "envsubst" => return output::envsubst(&call),
            "systemctl" | "service" => self.service(&call),
            "yum" | "dnf" | "rpm" | "amazon-linux-extras" => {
                self.report_unless_supplied(
                    habits::absent(call.name(), call.place()),
                    true,
                    context,
                );
                if call.name() != "amazon-linux-extras"
                    && call.words().any(|word| word == "install")
                {
                    self.packages.extend(call.words().map(str::to_owned));
                }
                return call.unknown_output();
            }
            "nodeadm" | "gpu-node-agent" => return self.agent(&call),
            "su" | "runuser" => {
                if let Some(script) = call.values_of(&["-c", "--command"]).first() {
                    return self.process(&script.text, None, Vec::new(), context);
                }
            }
            name if is_shell(name) => return self.shell_program(&call),
            _ => return self.other(&call),
        }
        Traced::default()
    }

    /// Reports a file that is absent, without counting it as read.
    fn require(&mut self, file: &Argument, context: Context) {
        if !self.record.files.contains_key(&self.resolve(file.as_str())) {
            self.read(file, context);
        }
    }

    fn remove(&mut self, call: &Invocation) {
        for file in call.operands() {
            if !call.has_option('f', "force") {
                self.require(file, call.context);
            }
            let path = self.resolve(file.as_str());
            if call.context.branch == 0 && path != BOOTSTRAP {
                self.record.files.remove(&path);
            }
        }
    }

    fn other(&mut self, call: &Invocation) -> Traced {
        let program = call.program.as_str();
        let path = self.resolve(program);
        let on_path = ["/usr/local/bin/", "/usr/bin/"].map(|folder| format!("{folder}{program}"));
        if let Some(path) = on_path
            .iter()
            .find(|path| self.record.files.contains_key(*path))
        {
            let path = Argument::new(path, call.place());
            return self.run_file(&path, call, call.arguments, Some(Vec::new()));
        } else if let Some(file) = self
            .record
            .files
            .get(&path)
            .filter(|_| program.contains('/'))
        {
            if !file.executable {
                let message = format!(
                    "{path} is not executable; give it `permissions: '0755'` in write_files"
                );
                self.problems.error(call.place(), message);
            }
            return self.run_file(call.program, call, call.arguments, Some(Vec::new()));
        } else if program.contains('/') && (program.ends_with(".sh") || !path.contains("bin/")) {
            return self.run_file(call.program, call, call.arguments, Some(Vec::new()));
        }
        self.report_unless_supplied(
            habits::absent(call.name(), call.place()),
            true,
            call.context,
        );
        self.record.runs_unseen_code |=
            call.name().starts_with("python") || call.name().starts_with(UNKNOWN);
        for (index, word) in call.arguments.iter().enumerate() {
            // A helper such as `retry` that is defined elsewhere.
            if word.as_str() == BOOTSTRAP
                && index + 1 < call.arguments.len()
                && call.name().contains("retry")
            {
                return self.run_file(word, call, &call.arguments[index + 1..], Some(Vec::new()));
            } else if word.as_str().starts_with('/') || self.shell.folder.is_some() {
                self.read(word, call.context);
            }
        }
        call.unknown_output()
    }

    fn shell_program(&mut self, call: &Invocation) -> Traced {
        let names = ["allexport", "errexit", "nounset", "pipefail", "xtrace"];
        let is_option = |word: &&Argument| {
            word.as_str().starts_with(['-', '+']) || names.contains(&word.as_str())
        };
        let count = call.arguments.iter().take_while(is_option).count();
        let (options, rest) = call.arguments.split_at(count);
        let options: Vec<_> = options.iter().map(Argument::as_str).collect();
        let has = |letter| {
            options
                .iter()
                .filter_map(|word| word.strip_prefix('-'))
                .any(|word| !word.starts_with('-') && word.contains(letter))
        };
        let script = match rest.split_first() {
            Some((script, _)) if has('c') => script.text.clone(),
            Some((path, arguments)) if !has('s') => {
                return self.run_file(path, call, arguments, Some(options));
            }
            _ => call.input.clone().unwrap_or_default(),
        };
        self.process(&script, None, options, call.context)
    }

    /// Runs a file in a new shell with these options, or without any in the present one.
    pub(super) fn run_file(
        &mut self,
        file: &Argument,
        call: &Invocation,
        arguments: &[Argument],
        options: Option<Vec<&str>>,
    ) -> Traced {
        let path = self.resolve(file.as_str());
        let reported = self.problems.0.len();
        let mut script = Traced::default();
        for (line, place) in self.read(file, call.context).lines() {
            script.push(
                line,
                if place.line().is_some() {
                    place
                } else {
                    &file.place
                },
            );
        }
        if options.is_none() && script.body().contains(UNKNOWN) {
            self.shell.forget_empty_variables();
        }
        // An absent file runs nothing, and the image's own files of variables join nothing.
        let harmless = self.problems.0.len() > reported
            || options.is_none()
                && path.starts_with("/etc/")
                && !self.record.files.contains_key(&path);
        if harmless || self.running.contains(&path) {
            return call.unknown_output();
        }
        let joins = self.record.joins.len();
        self.running.push(path.clone());
        let words = Some(arguments.iter().map(Argument::to_word).collect());
        let output = match options {
            Some(options) => self.process(&script, words, options, call.context),
            None => {
                let outer = (!arguments.is_empty())
                    .then(|| std::mem::replace(&mut self.shell.arguments, words));
                let output = self.source(&script, call.context);
                if let Some(outer) = outer {
                    self.shell.arguments = outer;
                }
                self.shell.ended = false;
                output
            }
        };
        self.running.pop();
        if path == BOOTSTRAP && self.record.joins.len() == joins && script.has_unknown_lines() {
            self.bootstrap(call, arguments);
        }
        output
    }

    fn service(&mut self, call: &Invocation) {
        const STARTS: [&str; 6] = [
            "start",
            "restart",
            "enable",
            "reload",
            "reload-or-restart",
            "try-restart",
        ];
        let operands: Vec<_> = call.operands().collect();
        let fails = operands.iter().any(|word| STARTS.contains(&word.as_str()));
        let stops = operands.iter().any(|word| word.as_str() == "stop");
        for unit in operands {
            let own = format!(
                "/etc/systemd/system/{}.service",
                unit.as_str().trim_end_matches(".service")
            );
            // A masked unit can be stopped, and an absent one cannot.
            let affected = fails || stops && !unit.as_str().starts_with("nodeadm");
            if affected && !self.record.files.contains_key(&own) {
                self.report_unless_supplied(
                    habits::started(unit.as_str(), &unit.place),
                    true,
                    call.context,
                );
            }
        }
    }
}

fn is_path(word: &str) -> bool {
    word.starts_with('/') && !word.contains([' ', '{', ';'])
}
