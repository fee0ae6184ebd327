//! Decides which inputs apply: the caller's, the user data's or the saved ones.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::Result;

use super::disk::{read, read_text};
use super::facts::Instance;
use super::input::call::Call;
use super::input::user_data::{self, Bare};
use super::input::{Group, Inputs};
use super::own_user_data::UserData;
use super::plan::containerd;
use super::problem::{At, Place, Problems, Text};
use super::saved::{Learned, Saved};
use super::spec;
use crate::error::{InvalidInput, invalid};
use crate::host::Root;

pub const DROP_INS: &str = "/etc/eks/nodeadm.d";
const AL2_CONTAINERD_CONFIG: &str = "/etc/eks/containerd/containerd-config.toml";
const AL2_CONTAINERD_DROP_INS: &str = "/etc/containerd/config.d";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    UserData,
    /// A file, or a folder of them.
    Path(PathBuf),
}

impl FromStr for Source {
    type Err = InvalidInput;

    fn from_str(uri: &str) -> Result<Self, InvalidInput> {
        match uri.split_once("://") {
            Some(("imds", _)) => Ok(Self::UserData),
            Some(("file", path)) if !path.is_empty() => Ok(Self::Path(path.into())),
            None if !uri.is_empty() => Ok(Self::Path(uri.into())),
            _ => Err(InvalidInput("give imds://user-data or file:///PATH".into())),
        }
    }
}

/// The inputs that apply, and where they came from.
#[derive(Default)]
pub struct Chosen {
    pub inputs: Inputs,
    /// Settings parts that came in files.
    pub settings: Vec<Text>,
    /// Variables of the script that gave the saved inputs.
    pub variables: BTreeMap<String, String>,
    /// `None` if it has not been read, or could not be.
    pub user_data: Option<UserData>,
}

impl Chosen {
    /// For a call of bootstrap.sh, with the user data's NodeConfig and the drop-ins over it.
    pub async fn from_call(
        root: &Root,
        arguments: &[String],
        instance: &Instance,
        problems: &mut Problems,
    ) -> Result<Self> {
        let place = Place::named("bootstrap.sh");
        let words: Vec<_> = arguments
            .iter()
            .map(|word| At::new(word.clone(), &place))
            .collect();
        let variable = |name: &str| {
            Some(At::new(
                std::env::var(name).ok()?,
                &Place::named(format!("${name}")),
            ))
        };
        let mut call = Call::parse(&words, variable, problems);
        call.name_places_after_flags();
        let mut chosen = Self::default();
        if let Some(At { value: path, place }) = call.get("CONTAINERD_CONFIG_FILE") {
            let text = read_text(root, path)?;
            let text = text.ok_or_else(|| {
                format!("there is no file {path}; write it before calling bootstrap.sh")
            });
            chosen.inputs.containerd_template = problems.accept(place, text);
        }
        chosen.inputs.call = Some(call);
        // A call that is wrong in itself is refused without a request.
        let mut alone = Problems::default();
        let gaps = spec::build(&chosen.inputs, &mut alone).gaps;
        if !(problems.has_errors() || alone.has_errors() || gaps.has_errors()) {
            chosen.user_data = UserData::glance(instance).await;
        }
        if let Some(user_data) = &chosen.user_data {
            if user_data.runs_scripts(root) {
                // A script may have given `init` a file before it came to this call.
                let saved = instance.saved(root).await?;
                let saved = saved.filter(|saved| !user_data.has_changed_since(saved));
                chosen.inputs.node_configs = saved.map_or(Vec::new(), |saved| saved.node_configs);
                chosen.add_user_datas_node_config(problems);
            } else if !user_data.node_configs.is_empty() {
                let message = "this call replaces the user data's NodeConfig; `gpu-node-agent init` brings that back";
                problems.warning(&place, message);
            }
        }
        chosen.add_drop_ins(root, problems)?;
        Ok(chosen)
    }

    /// For `init`. The saved inputs stand in when the sources hold nothing but
    /// drop-ins. When `resuming`, they give way only to changed user data.
    pub async fn from_sources(
        root: &Root,
        sources: &[Source],
        resuming: bool,
        instance: &Instance,
        problems: &mut Problems,
    ) -> Result<Self> {
        let usual = [Source::UserData, Source::Path(DROP_INS.into())];
        let sources = if sources.is_empty() { &usual } else { sources };
        let (mut chosen, mut found) = (Self::default(), Problems::default());
        for source in sources {
            match source {
                Source::UserData => {
                    let user_data = UserData::read(instance).await?;
                    found.0.extend(user_data.problems.iter().cloned());
                    let node_configs = user_data.node_configs.iter().cloned();
                    chosen.inputs.node_configs.extend(node_configs);
                    chosen.user_data = Some(user_data);
                }
                Source::Path(path) => chosen.add_path(root, path, &mut found)?,
            }
        }

        let fresh = found.has_errors() || chosen.has_node_config();
        if (resuming || !fresh)
            && sources.iter().all(|source| usual.contains(source))
            && let Some(saved) = instance.saved(root).await?
        {
            let user_data = chosen.user_data.as_ref();
            let edited = user_data.is_some_and(|data| data.has_changed_since(&saved));
            // cloud-init does not run a script again, so its call stays while the script does.
            let beside_call = saved.call.is_some()
                && user_data.is_some_and(|data| match edited {
                    true => data.calls_bootstrap && !data.node_configs.is_empty(),
                    false => data.runs_scripts(root),
                });
            if beside_call || !(fresh && edited) {
                let mut chosen = Self::from_saved(saved, chosen.user_data);
                if beside_call {
                    if edited {
                        chosen.inputs.node_configs.clear();
                    }
                    chosen.add_user_datas_node_config(problems);
                }
                chosen.add_drop_ins(root, problems)?;
                return Ok(chosen);
            }
        }
        problems.0.append(&mut found.0);
        Ok(chosen)
    }

    fn from_saved(saved: Saved, user_data: Option<UserData>) -> Self {
        Self {
            inputs: Inputs {
                group: saved.group,
                call: saved.call.as_ref().map(Call::from_values),
                containerd_template: saved.containerd_template,
                containerd_drop_ins: Vec::new(),
                node_configs: saved.node_configs,
            },
            settings: saved.settings,
            variables: saved.variables,
            user_data,
        }
    }

    /// What to keep of these inputs.
    pub fn to_saved(&self, instance_id: &str, learned: Learned) -> Saved {
        let lasting = |texts: &[Text]| {
            texts
                .iter()
                .filter(|text| !is_drop_in(text))
                .cloned()
                .collect()
        };
        Saved {
            user_data: self
                .user_data
                .as_ref()
                .map(|user_data| user_data.digest.clone()),
            call: self.inputs.call.as_ref().map(Call::values),
            containerd_template: self.inputs.containerd_template.clone(),
            node_configs: lasting(&self.inputs.node_configs),
            settings: lasting(&self.settings),
            instance_id: instance_id.to_owned(),
            variables: self.variables.clone(),
            group: self.inputs.group.clone(),
            learned,
        }
    }

    /// Whether there is a NodeConfig besides the drop-ins.
    pub fn has_node_config(&self) -> bool {
        !self.inputs.node_configs.iter().all(is_drop_in)
    }

    /// Whether a script that joins the node is the only input there will be.
    pub fn leaves_all_to_a_script(&self) -> bool {
        let user_data = self.user_data.as_ref();
        self.inputs.is_empty() && user_data.is_some_and(|data| data.joins_by_script)
    }

    /// A script's failed join is not made good without the labels and taints that it had.
    pub fn may_need_a_group(&self) -> bool {
        self.inputs.call.is_none() && self.inputs.group.is_none() && !self.leaves_all_to_a_script()
    }

    pub fn add_group(&mut self, root: &Root, group: Group) -> Result<()> {
        let has_scripts = self
            .user_data
            .as_ref()
            .is_some_and(|data| !data.is_all_ours);
        self.inputs.group = Some(Group {
            scripted: has_scripts && !self.has_node_config(),
            ..group
        });
        self.add_al2_files(root)
    }

    /// Unless a script has given `init` another.
    fn add_user_datas_node_config(&mut self, problems: &mut Problems) {
        if let Some(user_data) = &self.user_data
            && !user_data.node_configs.is_empty()
            && self.inputs.node_configs.is_empty()
        {
            self.inputs.node_configs.clone_from(&user_data.node_configs);
            problems.0.extend(user_data.problems.iter().cloned());
        }
    }

    fn add_drop_ins(&mut self, root: &Root, problems: &mut Problems) -> Result<()> {
        self.add_al2_files(root)?;
        self.add_path(root, Path::new(DROP_INS), problems)
    }

    fn add_al2_files(&mut self, root: &Root) -> Result<()> {
        // A replaced configuration imports what it likes.
        if self.inputs.honours_al2() && self.inputs.containerd_template.is_none() {
            let names = root.list(AL2_CONTAINERD_DROP_INS)?.into_iter();
            let names = names.filter(|name| name.ends_with(".toml"));
            let paths = names.map(|name| format!("{AL2_CONTAINERD_DROP_INS}/{name}"));
            for path in std::iter::once(AL2_CONTAINERD_CONFIG.to_owned()).chain(paths) {
                self.inputs
                    .containerd_drop_ins
                    .extend(read_text(root, &path)?.map(containerd::without_repeats));
            }
        }
        Ok(())
    }

    fn add_path(&mut self, root: &Root, path: &Path, problems: &mut Problems) -> Result<()> {
        let mut files = vec![path.to_owned()];
        if root.path(path).is_dir() || path == Path::new(DROP_INS) {
            let is_config = |name: &&String| {
                let name = name.to_lowercase();
                [".yaml", ".yml", ".json"]
                    .iter()
                    .any(|ending| name.ends_with(ending))
            };
            files = root
                .list(path)?
                .iter()
                .filter(is_config)
                .map(|name| path.join(name))
                .collect();
            files.retain(|file| root.path(file).is_file());
        }
        for file in files {
            let origin = file.display().to_string();
            let bytes = read(root, &file)?
                .ok_or_else(|| invalid!("there is no file {origin}; correct --config-source"))?;
            let parts = user_data::unpack(&origin, &bytes, Bare::NodeConfig, problems);
            self.inputs.node_configs.extend(parts.node_configs);
            self.settings.extend(parts.settings);
        }
        Ok(())
    }
}

fn is_drop_in(text: &Text) -> bool {
    Path::new(&text.origin).starts_with(DROP_INS)
}
