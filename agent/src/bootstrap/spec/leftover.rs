//! Makes NodeConfig win over a call of bootstrap.sh, where coming later is not enough.

use super::draft::Draft;
use crate::bootstrap::input::yaml::Value;
use crate::bootstrap::problem::Problems;
use crate::kubelet::flags;
use crate::text::quoted;

/// What the call alone said.
pub struct Called {
    name: Option<String>,
    kubelet_words: usize,
}

impl Called {
    pub fn of(draft: &Draft) -> Self {
        Self {
            name: draft.name.as_ref().map(|name| name.value.clone()),
            kubelet_words: draft.kubelet_words.len(),
        }
    }

    pub fn give_way(self, draft: &mut Draft, problems: &mut Problems) {
        if let (Some(called), Some(name)) = (&self.name, &draft.name)
            && *called != name.value
            && !called.contains(crate::text::UNKNOWN)
        {
            let message = format!(
                "this cluster is joined, and not {} that bootstrap.sh is given; drop the call",
                quoted(called)
            );
            problems.warning(&name.place, message);
            if draft.cidr.is_some() {
                draft.spec.cluster.dns.clear();
            }
        }
        self.drop_overriding_flags(draft, problems);
    }

    /// To kubelet, any flag beats the configuration.
    fn drop_overriding_flags(&self, draft: &mut Draft, problems: &mut Problems) {
        let mut fields = Vec::new();
        if let Some(Value::Map(config)) = draft.kubelet_config.as_ref().map(|node| &node.value) {
            fields.extend(
                config
                    .iter()
                    .map(|(field, node)| (field.as_str(), &node.place)),
            );
        }
        if let Some(expression) = &draft.spec.kubelet.max_pods_expression {
            fields.push(("maxPods", &expression.place));
            draft.spec.kubelet.omit_max_pods = false;
        }
        let words = draft.kubelet_words[..self.kubelet_words].iter();
        let words: Vec<_> = words.map(|word| word.value.clone()).collect();
        for (index, flag) in flags::group(&words).into_iter().rev() {
            let Ok(flag) = flag else { continue };
            // Kubelet merges the gates of both.
            let name = Some(flag.name.replace('-', "")).filter(|name| name != "featuregates");
            let same = |field: &str| {
                name.as_ref()
                    .is_some_and(|name| field.eq_ignore_ascii_case(name))
            };
            if let Some((field, place)) = fields.iter().find(|(field, _)| same(field)) {
                let message = format!(
                    "{field} stands, and the --{} that bootstrap.sh is given does not; drop one",
                    flag.name
                );
                problems.warning(place, message);
                draft.kubelet_words.drain(index..index + flag.words.len());
            }
        }
    }
}
