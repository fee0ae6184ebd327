//! The settings as they change under the running daemon.

use std::rc::Rc;

use super::News;
use crate::settings::{Effective, Files, LastGood, NodeSettings, Settings};

pub struct LiveSettings {
    files: Files,
    pub last_good: LastGood,
    pub from_node: NodeSettings,
    /// `--dry-run` was given.
    dry_run: bool,
    effective: Effective,
    pub now: Rc<Settings>,
}

impl LiveSettings {
    /// Also returns what there is to say of them.
    pub fn new(
        files: Files,
        last_good: LastGood,
        from_node: NodeSettings,
        dry_run: bool,
    ) -> (Self, Vec<News>) {
        let mut settings = Self {
            files,
            last_good,
            from_node,
            dry_run,
            effective: Effective::default(),
            now: Rc::default(),
        };
        let mut news = settings.refresh();
        news.retain(|news| !matches!(news, News::SettingsChanged(_)));
        (settings, news)
    }

    pub fn problems(&self) -> Vec<String> {
        self.effective.problems()
    }

    pub fn read_files(&mut self, files: Files) -> Vec<News> {
        self.files = files;
        self.refresh()
    }

    pub fn read_annotation(&mut self, node: &str, annotation: Option<&str>) -> Vec<News> {
        let before = self.from_node.clone();
        self.from_node.follow(node, annotation);
        if self.from_node == before {
            Vec::new()
        } else {
            self.refresh()
        }
    }

    fn refresh(&mut self) -> Vec<News> {
        let new = Effective::of(&self.files, &mut self.last_good, &self.from_node);
        let old = std::mem::replace(&mut self.effective, new);
        let mut settings = self.effective.settings.clone();
        settings.drain.dry_run |= self.dry_run;
        self.now = Rc::new(settings);

        let new = &self.effective;
        let fresh = |new: Vec<String>, old: Vec<String>| {
            new.into_iter().filter(move |it| !old.contains(it))
        };
        let unknown =
            fresh(new.unknown_names.clone(), old.unknown_names.clone()).map(News::UnknownSetting);
        let rejected = fresh(new.problems(), old.problems()).map(News::SettingRejected);
        let changed =
            (new.settings != old.settings).then(|| News::SettingsChanged(new.keys_unlike(&old)));
        unknown.chain(rejected).chain(changed).collect()
    }
}
