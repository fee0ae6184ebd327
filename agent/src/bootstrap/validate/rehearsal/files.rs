//! Reading, writing and editing the instance's files.

use std::path::{Component, Path, PathBuf};

use super::commands::Invocation;
use super::record::File;
use super::variables::Argument;
use super::{BOOTSTRAP, Context, Rehearsal};
use crate::bootstrap::KUBELET_CONFIG_SEED_PATH;
use crate::bootstrap::input::call::FLAGS;
use crate::bootstrap::input::cloud_config::WrittenFile;
use crate::bootstrap::input::sed;
use crate::bootstrap::input::traced::Traced;
use crate::bootstrap::problem::Place;
use crate::bootstrap::sources::DROP_INS;
use crate::bootstrap::validate::habits::{self, Found};
use crate::text::UNKNOWN;

/// Files that every join writes anew, and that AL2 had from the start.
const WRITTEN_BY_THE_JOIN: [&str; 2] = [
    "/var/lib/kubelet/kubeconfig",
    "/etc/eks/image-credential-provider/config.json",
];

impl Rehearsal<'_> {
    pub fn write_file(&mut self, file: WrittenFile) {
        self.shell = Default::default();
        let path = Argument::new(&file.path.value, &file.path.place);
        self.write(&path, file.content, file.append, Context::default());
        if let Some(written) = self.record.files.get_mut(&self.resolve(path.as_str())) {
            written.executable = file.executable;
        }
    }

    pub(super) fn resolve(&self, path: &str) -> String {
        if path.starts_with(UNKNOWN) {
            return path.to_owned();
        }
        let mut resolved = PathBuf::from(self.shell.folder.as_deref().unwrap_or("/"));
        for part in Path::new(path).components() {
            match part {
                Component::CurDir => {}
                Component::ParentDir => drop(resolved.pop()),
                part => resolved.push(part),
            }
        }
        // No path on Linux is longer.
        resolved.to_string_lossy().chars().take(4096).collect()
    }

    pub(super) fn needs_a_call(&mut self, found: Found) {
        if self
            .record
            .needs_a_call
            .iter()
            .all(|other| other.habit != found.habit)
        {
            self.record.needs_a_call.push(found);
        }
    }

    /// Whether the user data installs what the habit lacks.
    pub(super) fn supplies(&self, found: &Found) -> bool {
        found.cause.contains("docker")
            && self
                .packages
                .iter()
                .any(|name| name.starts_with("docker") || name.starts_with(UNKNOWN))
            || self.record.files.keys().any(|path| {
                let name = path.rsplit('/').next().unwrap_or_default();
                path.contains("bin/") && found.cause.ends_with(&format!("has no {name}"))
            })
    }

    pub(super) fn report_unless_supplied(
        &mut self,
        found: Option<Found>,
        fails: bool,
        context: Context,
    ) {
        if let Some(found) = found.filter(|found| !self.supplies(found)) {
            self.report(&found, fails, context);
        }
    }

    /// The content of a file that has to be there.
    pub(super) fn read(&mut self, path: &Argument, context: Context) -> Traced {
        let (place, path) = (&path.place, self.resolve(path.as_str()));
        if let Some(content) = self.record.files.get_mut(&path).map(File::take) {
            return match self.spend(content.body().len() + content.lines().count() * 64) {
                true => content,
                false => Traced::unknown(place),
            };
        }
        let unwritten = !self.has_node_config && self.record.joins.is_empty();
        let found =
            match WRITTEN_BY_THE_JOIN.contains(&path.as_str()) && unwritten && !context.detached {
                true => Some(
                    habits::EARLY_EDIT.at(place, format!("there is no {path} before the join")),
                ),
                false => habits::absent(&path, place),
            };
        self.report_unless_supplied(found, true, context);
        Traced::unknown(place)
    }

    pub(super) fn write(
        &mut self,
        path: &Argument,
        content: Traced,
        append: bool,
        context: Context,
    ) {
        let (place, path) = (&path.place, self.resolve(path.as_str()));
        if path.starts_with("/dev/") || !self.spend(content.body().len() + self.record.files.len())
        {
            return;
        }
        self.judge_change(&path, place, &content, context);
        if path == BOOTSTRAP && append {
            self.judge_late_variables(&content);
        }
        match self.record.files.get_mut(&path) {
            Some(file) if append && [0, file.branch].contains(&context.branch) => {
                file.content.append(&content)
            }
            Some(file) if append => file.content.append(&Traced::unknown(place)),
            _ => {
                let file = File {
                    content,
                    place: place.clone(),
                    used: path == BOOTSTRAP,
                    executable: true,
                    branch: context.branch,
                };
                let old = self.record.files.insert(path.clone(), file);
                if let Some(old) = old.filter(|old| old.branch != context.branch && !old.used) {
                    self.record.replaced.push((path, old));
                }
            }
        }
    }

    /// Looks for habits in where `lines` go and in what they say.
    fn judge_change(&mut self, path: &str, place: &Place, lines: &Traced, context: Context) {
        // A command that has just failed on the file has said it all.
        let said = self.problems.0.last();
        if said.is_some_and(|said| said.place.line() == place.line() && said.message.contains(path))
        {
            return;
        }
        self.report_unless_supplied(habits::unread(path, place), false, context);
        let uses_variable =
            |text: &Traced| text.body().contains("ExecStart=") && text.body().contains("KUBELET_");
        let units = self
            .record
            .files
            .iter()
            .filter(|file| file.0.contains("/kubelet.service"));
        let own_command =
            uses_variable(lines) || units.into_iter().any(|unit| uses_variable(&unit.1.content));
        for found in habits::in_lines(path, lines, own_command) {
            self.report_unless_supplied(Some(found), false, context);
        }
        if WRITTEN_BY_THE_JOIN.contains(&path) && self.record.joins.is_empty() && !context.detached
        {
            let found =
                habits::EARLY_EDIT.at(place, format!("the join overwrites this edit of {path}"));
            match self.has_node_config {
                true => self.overwritable.push((found, context)),
                false => self.report(&found, false, context),
            }
        } else if path == KUBELET_CONFIG_SEED_PATH {
            let cause = format!("a join from NodeConfig does not read {path}");
            self.needs_a_call(habits::UNREAD_KUBELET_CONFIG.at(place, cause));
        } else if path == BOOTSTRAP {
            let cause = "this changes bootstrap.sh, and nothing here calls it";
            self.needs_a_call(habits::NO_CALL.at(place, cause));
        }
    }

    fn judge_late_variables(&mut self, appended: &Traced) {
        let joins = self
            .record
            .files
            .get(BOOTSTRAP)
            .is_some_and(|file| file.content.body().contains("gpu-node-agent"));
        for (line, place) in appended.lines().filter(|_| joins) {
            let name = line
                .trim_start()
                .trim_start_matches("export ")
                .split('=')
                .next();
            if let Some((flag, variable, _)) = FLAGS.iter().find(|flag| Some(flag.1) == name) {
                let message = format!(
                    "lines at the end of bootstrap.sh run after the join, too late to set {variable}; give {flag} to the call"
                );
                self.problems.warning(place, message);
            }
        }
    }

    /// Changes a file in place. `change` gives `None` if nobody can tell the result.
    pub(super) fn edit(
        &mut self,
        target: &Argument,
        words: &Traced,
        context: Context,
        change: impl FnOnce(&Traced) -> Option<sed::Edited>,
    ) {
        let (path, place) = (self.resolve(target.as_str()), words.place(0));
        let reported = self.problems.0.len();
        let was_used = self.record.files.get(&path).is_some_and(|file| file.used);
        let old = self.read(target, context);
        let edited = change(&old);
        if path == BOOTSTRAP {
            self.judge_patch(edited.as_ref(), &place, context);
        }
        if self.problems.0.len() == reported {
            self.judge_change(&path, &place, words, context);
        }
        if let Some(file) = self.record.files.get_mut(&path) {
            file.used = was_used;
            match edited {
                Some(edited) => file.content = edited.text,
                None if path == BOOTSTRAP => {}
                None => file.content = Traced::unknown(&place),
            }
        }
    }

    /// Lines can be added to bootstrap.sh, but it has none of AL2's logic to change.
    fn judge_patch(&mut self, edited: Option<&sed::Edited>, place: &Place, context: Context) {
        let (cause, forgiven) = match edited {
            Some(edited) if edited.missed => ("this sed finds nothing to patch", context.forgiven),
            Some(_) => return,
            None => ("this edit probably finds nothing to patch", true),
        };
        let cause = format!("{cause}, since {BOOTSTRAP} only hands its arguments to the agent");
        self.report(
            &habits::PATCH.at(place, cause),
            false,
            Context {
                forgiven,
                ..context
            },
        );
    }

    pub(super) fn sed(&mut self, call: &Invocation) -> Traced {
        let mut scripts = Vec::new();
        let mut files = Vec::new();
        let mut words = call.arguments.iter();
        while let Some(word) = words.next() {
            match word.as_str() {
                // Not `-ie`, where the `e` is the backup's ending.
                "-e" | "--expression" | "-re" | "-Ee" | "-ne" => {
                    scripts.extend(words.next().cloned())
                }
                text if text.starts_with("--expression=") => {
                    scripts.push(Argument::new(&text["--expression=".len()..], &word.place));
                }
                text if text.starts_with('-') => {}
                _ => files.push(word),
            }
        }
        if scripts.is_empty() && !files.is_empty() {
            scripts.push(files.remove(0).clone());
        }
        let script = Vec::from_iter(scripts.iter().map(Argument::as_str)).join("\n");
        let extended = call.has_option('E', "regexp-extended") || call.has_option('r', "");
        let plain = !['n', 'f', 'z']
            .iter()
            .any(|&letter| call.has_option(letter, "quiet"));
        let place = scripts.first().map_or(call.place(), |script| &script.place);
        let apply = |old: &Traced| sed::apply(&script, extended, old, place).filter(|_| plain);
        self.spend(script.len() * 256);

        if call.has_option('i', "in-place") {
            for file in files {
                if self.spend(script.len() * 256 + 4096) {
                    self.edit(file, &Traced::at(&script, place), call.context, apply);
                }
            }
            return Traced::default();
        }
        let Some(file) = files.first() else {
            let edited = call.input.as_ref().and_then(apply);
            return edited.map_or(call.unknown_output(), |edited| edited.text);
        };
        let edited = apply(&self.read(file, call.context));
        if plain && self.resolve(file.as_str()) == BOOTSTRAP {
            self.judge_patch(edited.as_ref(), place, call.context);
        }
        edited.map_or(call.unknown_output(), |edited| edited.text)
    }

    /// `cp`, `mv`, `install` and `ln`.
    pub(super) fn copy(&mut self, call: &Invocation) {
        let values = call.values_of(&["-m", "-o", "-g"]);
        let is_value = |word: &Argument| values.iter().any(|value| value.as_str() == word.as_str());
        let operands: Vec<_> = call.operands().filter(|word| !is_value(word)).collect();
        let Some((target, sources)) = operands.split_last() else {
            return;
        };
        let folder = self.resolve(target.as_str());
        let into_folder = sources.len() > 1
            || target.as_str().ends_with('/')
            || folder.ends_with(".d")
            || folder.ends_with("/bin");
        for source in sources {
            let from = self.resolve(source.as_str());
            let content = match call.name() {
                "ln" if !self.record.files.contains_key(&from) => call.unknown_output(),
                _ if from == "/dev/stdin" => call.input.clone().unwrap_or_default(),
                _ => self.read(source, call.context),
            };
            let name = from.rsplit('/').next().unwrap_or_default();
            let to = if into_folder {
                format!("{folder}/{name}")
            } else {
                folder.clone()
            };
            self.write(
                &Argument::new(&to, &target.place),
                content,
                false,
                call.context,
            );
            if call.name() == "mv" {
                self.record.files.remove(&from);
            }
        }
    }

    /// For a program that brings files from elsewhere.
    pub(super) fn download(&mut self, call: &Invocation) {
        let mut targets = call.values_of(&["-o", "--output", "--output-document"]);
        if call.name() == "wget" {
            targets.extend(call.values_of(&["-O"]));
        }
        targets.retain(|word| !word.as_str().starts_with(['/', '-']));
        targets.extend(
            call.operands()
                .filter(|word| word.as_str().starts_with('/'))
                .cloned(),
        );
        let keeps_name = call.name() == "wget" || call.has_option('O', "remote-name");
        if targets.is_empty() && keeps_name {
            let urls = call.operands().filter(|word| word.as_str().contains("://"));
            let name =
                |url: &Argument| Some(Argument::new(url.as_str().rsplit_once('/')?.1, &url.place));
            targets.extend(urls.filter_map(name));
        }
        for word in &targets {
            let target = match self.resolve(word.as_str()) {
                folder if folder == DROP_INS => {
                    Argument::new(&format!("{folder}/{UNKNOWN}"), &word.place)
                }
                _ => word.clone(),
            };
            // One that the script wrote is being sent, or replaced by who knows what.
            self.write(&target, call.unknown_output(), false, call.context);
        }
    }
}
