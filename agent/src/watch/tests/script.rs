//! Random notices, faults, settings, outages and restarts, and the record of a run through them.

use std::collections::BTreeMap;

use proptest::prelude::*;

use super::*;
use crate::cluster::Cordon;
use crate::health::control::{Clear, Orders};
use crate::health::{Check, Class, memory};
use crate::interruption::lifecycle::Target;
use crate::settings::Reason;
use crate::settings::health::HealthAction;
use crate::settings::interruption::Action;

/// A change of the settings holds after this many seconds.
pub const SETTLING: u64 = 4;

#[derive(Clone, Copy, Debug)]
pub struct Choices {
    pub dry_run: bool,
    pub repair: bool,
    pub health: HealthAction,
    pub spot: Action,
    pub rebalance: Action,
}

#[derive(Clone, Debug)]
pub enum Step {
    Spot,
    Rebalance(bool),
    /// In so many seconds, or called off.
    Maintenance(Option<u64>),
    ScaleIn,
    Xid(u32),
    Finding(Option<Class>),
    Clear,
    Configure(Choices),
    BreakFile,
    Annotate(Option<HealthAction>),
    BreakAnnotation,
    /// These four last so many seconds.
    Crash(u64),
    ApiOutage(u64),
    MetadataOutage(u64),
    Throttle(u64),
    RegisterAgain,
    Uncordon,
    AddPod(&'static str, u32),
}

/// The world in one second.
pub struct Moment {
    pub time: Timestamp,
    /// As the file and the annotation together have them.
    pub choices: Choices,
    /// The most that the notices and faults of this second allow, and the least that they call for.
    pub allowed: Action,
    pub demanded: Action,
    /// Something keeps the daemon from the Node, or from knowing that there is no notice.
    pub is_hindered: bool,
    pub is_cordoned: bool,
    pub has_traces: bool,
}

pub struct Run {
    pub node: Node,
    pub file: Choices,
    annotation: Option<HealthAction>,
    /// The gravest Xid since the last `health clear`.
    xid: Action,
    /// How often a hardware fault has come since then. The third may keep the node out.
    onsets: u32,
    /// When each outage ends, and when the last spot notice did.
    api_back: Timestamp,
    metadata_back: Timestamp,
    aws_back: Timestamp,
    spot_over: Timestamp,
    meddled: bool,
    pub moments: Vec<Moment>,
    /// When each pod came.
    pub arrivals: BTreeMap<String, Timestamp>,
    /// Each notice that ran to its deadline: when it came, and its kind and deadline.
    pub endings: Vec<(Timestamp, Notice)>,
    announced: BTreeMap<Feed, Timestamp>,
    pub starts: Vec<Timestamp>,
}

impl Choices {
    fn toml(self) -> String {
        let Self {
            dry_run,
            repair,
            health,
            spot,
            rebalance,
        } = self;
        let (health, spot, rebalance) = (serde_json::json!(health), spot.name(), rebalance.name());
        format!(
            "drain = {{ dry_run = {dry_run}, max_seconds = 150 }}
            health = {{ action = {health}, repair = {repair} }}
            notices = {{ spot = '{spot}', rebalance = '{rebalance}' }}
            lifecycle = {{ launch_hooks = ['launch'], termination_hooks = ['leave'] }}
            webhook.url = 'https://hooks.test/'"
        )
    }
}

impl Run {
    pub async fn new(file: Choices) -> Self {
        let node = Node::new(&file.toml());
        node.add_hook("leave", 60);
        let mut run = Self {
            starts: vec![node.now()],
            node,
            file,
            annotation: None,
            xid: Action::Ignore,
            onsets: 0,
            api_back: Timestamp::UNIX_EPOCH,
            metadata_back: Timestamp::UNIX_EPOCH,
            aws_back: Timestamp::UNIX_EPOCH,
            spot_over: Timestamp::UNIX_EPOCH,
            meddled: false,
            moments: Vec::new(),
            arrivals: BTreeMap::new(),
            endings: Vec::new(),
            announced: BTreeMap::new(),
        };
        for kind in ["job", "holder", "guarded"] {
            run.take(Step::AddPod(kind, 30)).await;
        }
        run.pass(1).await;
        run
    }

    pub async fn take(&mut self, step: Step) {
        let (node, now) = (
            &mut self.node,
            self.moments.last().map_or(self.starts[0], |it| it.time),
        );
        let api_is_up = *node.api_is_up.borrow();
        let mut announce = |feed, notice: Option<Notice>| {
            if notice.is_none() || !node.notices.borrow().contains_key(&feed) {
                self.announced.insert(feed, now);
                node.announce(feed, notice);
            }
        };
        match step {
            Step::Spot => announce(
                Feed::Spot,
                Some(Notice::new(
                    Kind::SpotInterruption,
                    "stop",
                    Some(now + seconds(120)),
                )),
            ),
            Step::Rebalance(stands) => announce(
                Feed::Rebalance,
                stands.then(|| Notice::new(Kind::Rebalance, "", None)),
            ),
            Step::Maintenance(lead) => {
                let notice = |lead| {
                    Notice::maintenance(
                        &now.to_string(),
                        "system-reboot",
                        Some(now + seconds(lead)),
                    )
                };
                announce(Feed::Maintenance, lead.map(notice));
            }
            Step::ScaleIn => node.target.set(Target::Terminated),
            Step::Xid(code) => {
                node.log_xid(code);
                self.xid = self.xid.max(match code {
                    13 => Action::Notify,
                    63 => Action::Cordon,
                    _ => Action::Drain,
                });
            }
            Step::Finding(class) => {
                let new = class.map(|class| Check::fail("ecc", class, Reason::GpuLost, "seen"));
                let is_urgent = |it: &Option<Check>| it.as_ref().is_some_and(Check::is_urgent);
                self.onsets += u32::from(is_urgent(&new) && !is_urgent(&node.finding.borrow()));
                node.finding.replace(new);
            }
            Step::Clear => {
                let sequence = node
                    .kernel_log
                    .borrow()
                    .last()
                    .map(|record| record.sequence);
                memory::keep(
                    &node.root,
                    Orders {
                        paused_until: None,
                        clear: Some(Clear { at: now, sequence }),
                    },
                )
                .unwrap();
                self.xid = Action::Ignore;
                self.onsets = node
                    .finding
                    .borrow()
                    .iter()
                    .filter(|it| it.is_urgent())
                    .count() as u32;
            }
            Step::Configure(choices) => {
                node.configure(&choices.toml());
                self.file = choices;
                self.pass(SETTLING).await;
            }
            Step::BreakFile => node.configure("health.action = 'everything'"),
            Step::Annotate(action) if api_is_up => {
                if action.is_some() || node.node.borrow().settings.is_some() {
                    self.annotation = action;
                }
                node.annotate(
                    action
                        .map(|action| format!("health.action = {}", serde_json::json!(action)))
                        .as_deref(),
                );
                self.pass(SETTLING).await;
            }
            Step::BreakAnnotation if api_is_up => node.annotate(Some("health.action = drain")),
            Step::Crash(length) => {
                node.daemon = None;
                self.pass(length).await;
                self.node.restart();
                self.starts.push(self.node.now());
            }
            Step::ApiOutage(length) => {
                self.api_back = now + seconds(length);
                node.api_is_up.send_replace(false);
            }
            // One after another, they could hide a notice altogether.
            Step::MetadataOutage(length) if now > self.metadata_back + seconds(30) => {
                self.metadata_back = now + seconds(length);
                node.metadata_is_up.set(false);
            }
            Step::Throttle(length) => {
                self.aws_back = now + seconds(length);
                node.aws_error.set(Some("Throttling"));
            }
            Step::RegisterAgain if api_is_up => {
                node.register_again();
                self.meddled = true;
            }
            Step::Uncordon if api_is_up => {
                node.node
                    .send_modify(|node| node.cordon = Cordon::default());
                self.meddled = true;
            }
            Step::AddPod(kind, grace) if api_is_up && !node.is_cordoned() => {
                let name = format!("{kind}-{}", self.arrivals.len());
                node.add_pod(&name, grace);
                self.arrivals.insert(name, now);
            }
            _ => {}
        }
    }

    pub async fn pass(&mut self, count: u64) {
        for _ in 0..count {
            self.node.pass(1).await;
            let moment = self.moment();
            let (node, now) = (&self.node, moment.time);
            self.moments.push(moment);
            node.api_is_up.send_replace(now >= self.api_back);
            node.metadata_is_up.set(now >= self.metadata_back);
            node.aws_error
                .set(Some("Throttling").filter(|_| now < self.aws_back));
            // The instance is spared each time, so that the run can go on.
            let mut notices = node.notices.borrow_mut();
            for (feed, notice) in
                notices.extract_if(.., |_, notice| notice.deadline.is_some_and(|at| at <= now))
            {
                self.endings.push((self.announced[&feed], notice));
                if feed == Feed::Spot {
                    self.spot_over = now;
                }
            }
        }
    }

    fn moment(&mut self) -> Moment {
        let (node, time) = (&self.node, self.node.now());
        let health = self
            .file
            .health
            .min(self.annotation.unwrap_or(HealthAction::Drain));
        let choices = Choices {
            health,
            ..self.file
        };
        let finding = node.finding.borrow().as_ref().map(|it| {
            if it.is_urgent() {
                Action::Drain
            } else {
                Action::Cordon
            }
        });
        let most = match health {
            HealthAction::Notify => Action::Notify,
            HealthAction::Cordon => Action::Cordon,
            HealthAction::Drain => Action::Drain,
        };
        let fault = self.xid.max(finding.unwrap_or(Action::Ignore)).min(most);
        let flapping = if self.onsets >= 3 {
            most
        } else {
            Action::Ignore
        };
        let stands = |feed| node.notices.borrow().contains_key(&feed);
        let causes = [
            (stands(Feed::Spot), choices.spot),
            (stands(Feed::Rebalance), choices.rebalance),
            (
                stands(Feed::Maintenance) || node.target.get() == Target::Terminated,
                Action::Drain,
            ),
        ];
        let demanded = causes
            .iter()
            .filter(|(stands, _)| *stands)
            .fold(fault, |most, (_, action)| most.max(*action));
        let spot_lingers = time < self.spot_over + seconds(60);
        let is_told = node
            .pods
            .borrow()
            .values()
            .any(|pod| pod.told && pod.deleted_by.is_none());
        Moment {
            time,
            choices,
            allowed: if spot_lingers {
                demanded.max(choices.spot)
            } else {
                demanded
            }
            .max(flapping),
            demanded,
            is_hindered: std::mem::take(&mut self.meddled)
                || choices.dry_run
                || node.daemon.is_none()
                || !*node.api_is_up.borrow()
                || !node.metadata_is_up.get(),
            is_cordoned: node.is_cordoned(),
            has_traces: is_told || node.root.exists(NOTICE_FILE),
        }
    }
}

fn health_actions() -> impl Strategy<Value = HealthAction> {
    prop::sample::select(vec![
        HealthAction::Notify,
        HealthAction::Cordon,
        HealthAction::Drain,
        HealthAction::Drain,
    ])
}

pub fn choices() -> impl Strategy<Value = Choices> {
    let action = || prop_oneof![1 => Just(Action::Ignore), 1 => Just(Action::Notify), 1 => Just(Action::Cordon), 4 => Just(Action::Drain)];
    let parts = (
        prop::bool::weighted(0.25),
        any::<bool>(),
        health_actions(),
        action(),
        action(),
    );
    parts.prop_map(|(dry_run, repair, health, spot, rebalance)| Choices {
        dry_run,
        repair,
        health,
        spot,
        rebalance,
    })
}

pub fn steps() -> impl Strategy<Value = Step> {
    use prop::sample::select;
    let classes = select(vec![
        Class::Transient,
        Class::Image,
        Class::Deferred,
        Class::Reboot,
        Class::Replace,
    ]);
    prop_oneof![
        4 => Just(Step::Spot),
        2 => any::<bool>().prop_map(Step::Rebalance),
        2 => prop::option::of(100..200u64).prop_map(Step::Maintenance),
        1 => Just(Step::ScaleIn),
        3 => select(vec![13, 48, 63, 79]).prop_map(Step::Xid),
        3 => prop::option::of(classes).prop_map(Step::Finding),
        2 => Just(Step::Clear),
        3 => choices().prop_map(Step::Configure),
        1 => Just(Step::BreakFile),
        2 => prop::option::of(health_actions()).prop_map(Step::Annotate),
        1 => Just(Step::BreakAnnotation),
        4 => (0..4u64).prop_map(Step::Crash),
        2 => (1..150u64).prop_map(Step::ApiOutage),
        1 => (1..15u64).prop_map(Step::MetadataOutage),
        1 => (1..60u64).prop_map(Step::Throttle),
        1 => Just(Step::RegisterAgain),
        1 => Just(Step::Uncordon),
        3 => (select(vec!["job", "holder", "guarded"]), select(vec![30, 600])).prop_map(|(kind, grace)| Step::AddPod(kind, grace)),
    ]
}
