//! What the scripts would leave behind.

use std::collections::BTreeMap;

use crate::bootstrap::input::traced::Traced;
use crate::bootstrap::problem::{At, Place};
use crate::bootstrap::sources::DROP_INS;
use crate::bootstrap::validate::habits::Found;

#[derive(Default)]
pub struct Record {
    /// By path.
    pub files: BTreeMap<String, File>,
    /// Files of one branch that another has written anew.
    pub replaced: Vec<(String, File)>,
    pub joins: Vec<Join>,
    /// Habits that work only if something calls bootstrap.sh.
    pub needs_a_call: Vec<Found>,
    /// Such as a script that is downloaded, or one in another language.
    pub runs_unseen_code: bool,
    /// Whether the scripts were too much work to follow to their end.
    pub gave_up: bool,
}

#[derive(Clone, Default)]
pub struct File {
    pub content: Traced,
    /// Where it is written.
    pub place: Place,
    /// Whether something has read or run it.
    pub used: bool,
    pub(super) executable: bool,
    pub(super) branch: usize,
}

/// A call of bootstrap.sh or `init`.
#[derive(Clone, Default)]
pub struct Join {
    pub place: Place,
    pub call: Option<GivenCall>,
    pub sources: Vec<Source>,
    /// Whether a broken line continuation, which has been reported, took some of its words.
    pub is_cut: bool,
}

#[derive(Clone)]
pub struct GivenCall {
    pub words: Vec<At<String>>,
    pub variables: BTreeMap<String, At<String>>,
    pub containerd_template: Option<Traced>,
}

/// Where NodeConfig comes from.
#[derive(Clone)]
pub enum Source {
    UserData,
    File(String, Traced),
    Unseen,
}

impl File {
    pub(super) fn installed(content: Traced) -> Self {
        Self {
            content,
            used: true,
            executable: true,
            ..Self::default()
        }
    }

    /// The content, for something that reads or runs it.
    pub(super) fn take(&mut self) -> Traced {
        self.used = true;
        self.content.clone()
    }
}

impl Record {
    /// The files of a folder that `init` reads, in its order.
    pub fn node_configs_in(&self, folder: &str) -> Vec<Source> {
        let files = self
            .files
            .iter()
            .filter(|(path, _)| is_read_in(folder, path));
        files
            .map(|(path, file)| Source::File(path.clone(), file.content.clone()))
            .collect()
    }

    pub fn drop_ins(&self) -> Vec<Source> {
        self.node_configs_in(DROP_INS)
    }

    pub fn is_drop_in(&self, path: &str) -> bool {
        is_read_in(DROP_INS, path)
    }
}

fn is_read_in(folder: &str, path: &str) -> bool {
    let name = path
        .strip_prefix(folder)
        .and_then(|rest| rest.strip_prefix('/'));
    name.is_some_and(|name| {
        let endings = [".yaml", ".yml", ".json", "\u{fffc}"];
        !name.contains('/')
            && endings
                .iter()
                .any(|ending| name.to_lowercase().ends_with(ending))
    })
}
