//! A rehearsal, as the operator sees it: whom it will stop, and what then happens to each.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use super::errand::Errand;
use super::status::condition;
use crate::cluster::request::Step;
use crate::cluster::{Cause, ConditionStatus, LabelledPod, NodeView, Note, Pod};
use crate::controller::gangs::OWN_LABEL;
use crate::interruption::{CONDITION, Kind, SPOT_NOTICE, progress};

const POLL: Duration = Duration::from_millis(500);
/// How long after the notice the node may take to be back.
const RETURN_WAIT: Duration = Duration::from_secs(60);

/// A namespace, and the label that its members have.
type Gang = (String, String, String);

/// The pods that a rehearsal stops.
pub struct Cast {
    /// The node's own first.
    pub pods: Vec<(LabelledPod, Option<Gang>)>,
    gangs: BTreeSet<Gang>,
}

impl Cast {
    pub async fn of(errand: &Errand<'_>) -> Result<Self> {
        // Only a controller stops gangs. It leaves its labels in the tally, and its mark on the Node.
        let mut keys = Vec::new();
        if errand.view().await?.notes.has(Note::Brake) {
            let stored = errand.fleet.tally().await;
            let stored = stored.context("cannot find out which labels make gangs")?;
            let tally = stored.and_then(|it| it.tally).unwrap_or_default();
            keys = [vec![OWN_LABEL.into()], tally.gang_labels].concat();
        }
        let gang_of = |it: &LabelledPod| {
            let (key, value) = keys.iter().find_map(|key| it.labels.get_key_value(key))?;
            (!value.is_empty()).then(|| (it.pod.namespace.clone(), key.clone(), value.clone()))
        };
        let is_at_work = |it: &LabelledPod| !it.pod.stays && !it.pod.finished;
        let own = look(errand, &BTreeSet::new()).await?;
        let gangs = own.iter().filter(|it| is_at_work(it)).filter_map(gang_of);
        let gangs = gangs.collect();
        let pods = look(errand, &gangs).await?.into_iter().filter(is_at_work);
        let pods = pods.filter_map(|it| {
            let gang = gang_of(&it).filter(|gang| gangs.contains(gang));
            (it.node == errand.node || gang.is_some()).then_some((it, gang))
        });
        Ok(Self {
            pods: pods.collect(),
            gangs,
        })
    }

    /// Says each change, until the node is back in service.
    pub async fn follow(&self, errand: &Errand<'_>, mut say: impl FnMut(&str)) -> Result<()> {
        let (node, mut said) = (errand.node, BTreeSet::new());
        let deadline = Instant::now() + SPOT_NOTICE.unsigned_abs() + RETURN_WAIT;
        let mut stories = BTreeMap::<_, Story>::new();
        let mut say_once = |line: String| {
            if !said.contains(&line) {
                say(&line);
                said.insert(line);
            }
        };
        while Instant::now() < deadline {
            let (view, pods) = match tokio::try_join!(errand.view(), look(errand, &self.gangs)) {
                Ok(seen) => seen,
                Err(error) => {
                    say_once(format!("{error:#}"));
                    sleep(POLL).await;
                    continue;
                }
            };
            let notice = condition(&view, CONDITION);
            let notice = notice.filter(|it| it.reason == Kind::Rehearsal.reason());
            if view.cordon.is_placed_for(Cause::Notice) {
                say_once(format!("{node} is cordoned"));
            }
            for (it, _) in &self.pods {
                let now = pods.iter().find(|other| other.pod.uid == it.pod.uid);
                let story = stories.entry(&it.pod.uid).or_default();
                for words in story.describe(&it.pod, now.map(|now| &now.pod)) {
                    say_once(format!("{} {words}", it.pod.title()));
                }
            }
            if let Some(progress) = notice.and_then(|it| progress::in_message(&it.message)) {
                say_once(format!("{node} is {progress}"));
            }
            match errand.among(&view) {
                Some(it) if it.step == Step::Refused => {
                    errand.withdraw().await;
                    bail!("{node} has ended the rehearsal: {}", it.why)
                }
                None if notice.is_none() && has_only_real_causes(&view) => {
                    for it in pods.iter().filter(|it| is_yet_to_stop(&it.pod)) {
                        say_once(format!(
                            "{} has lost a member of its gang, and is still evicted if its budget allows that within ten minutes",
                            it.pod.title()
                        ));
                    }
                    say_once(farewell(node, &view));
                    return Ok(());
                }
                _ => sleep(POLL).await,
            }
        }
        bail!("{node} is not back in service, though the rehearsal is over; see `fleet status`")
    }
}

/// The node's pods, and then the other pods that have a label of these gangs.
async fn look(errand: &Errand<'_>, gangs: &BTreeSet<Gang>) -> Result<Vec<LabelledPod>> {
    let here = format!("spec.nodeName={}", errand.node);
    let others = gangs.iter().map(|(namespace, key, value)| {
        let fields = format!(
            "metadata.namespace={namespace},spec.nodeName!={}",
            errand.node
        );
        (fields, format!("{key}={value}"))
    });
    let (mut pods, mut known) = (Vec::new(), BTreeSet::new());
    for (fields, labels) in std::iter::once((here, String::new())).chain(others) {
        let listed = errand.fleet.pods(&fields, &labels).await;
        let listed = listed.context("cannot list the pods")?.into_iter();
        pods.extend(listed.filter(|it| known.insert(it.pod.uid.clone())));
    }
    Ok(pods)
}

/// What has been seen of a pod, and may no longer show on it.
#[derive(Default)]
struct Story {
    grace_end: Option<Timestamp>,
    has_exited: bool,
}

impl Story {
    /// All that has happened to the pod so far, in order.
    fn describe(&mut self, before: &Pod, now: Option<&Pod>) -> Vec<String> {
        let Some(pod) = now else {
            return vec!["is gone".into()];
        };
        self.grace_end = pod.deleted_by.or(self.grace_end);
        let signal = pod.wanted_signal().map(|it| format!(", with {it}"));
        // Its gang's stop brings the time forward even for a pod that has exited.
        let is_running_on = pod.deleted_by.is_none() && !self.has_exited;
        let told = pod.told_of.as_ref().filter(|_| is_running_on);
        let told = told.map(|(_, time)| {
            let signal = signal.unwrap_or_default();
            format!("is told{signal}, and runs until {time:.0} at the latest")
        });
        let stopping = self.grace_end.filter(|_| !pod.finished);
        let stopping = stopping.map(|end| format!("is evicted, and has until {end:.0} to stop"));
        self.has_exited |= pod.exited_since > before.exited_since || pod.finished;
        let exited = self.has_exited.then(|| "has exited".into());
        [told, stopping, exited].into_iter().flatten().collect()
    }
}

/// Whether its gang's stop has yet to reach it.
fn is_yet_to_stop(pod: &Pod) -> bool {
    let is_to_stop = pod.gang_order.as_ref().is_some_and(|order| order.stop);
    is_to_stop && pod.deleted_by.is_none() && !pod.finished
}

/// A real notice has the same cause of a cordon as a rehearsal.
fn has_only_real_causes(view: &NodeView) -> bool {
    let notice = condition(view, CONDITION).filter(|it| it.status == ConditionStatus::True);
    let cordons = notice.is_some_and(|it| !it.message.ends_with(progress::IN_SERVICE));
    cordons || !view.cordon.is_placed_for(Cause::Notice)
}

fn farewell(node: &str, view: &NodeView) -> String {
    match view.cordon.is_placed() {
        false => format!("{node} is back in service"),
        true => {
            let causes = view.cordon.causes().join(", ");
            format!("the rehearsal is over, and {node} stays cordoned for: {causes}")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_that_has_exited_is_not_said_to_run_on() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let exited = |until| Pod {
            told_of: Some(("rehearsal".into(), at(until))),
            exited_since: Some(at(3)),
            ..Pod::default()
        };
        let (before, mut story) = (Pod::default(), Story::default());
        let told = "is told, and runs until 1970-01-01T00:00:44Z at the latest";
        let first = story.describe(&before, Some(&exited(44)));
        assert_eq!(first, [told, "has exited"]);
        assert_eq!(story.describe(&before, Some(&exited(4))), ["has exited"]);
    }
}
