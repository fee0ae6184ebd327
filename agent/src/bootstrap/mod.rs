//! Joining the cluster: inputs, then one spec, then a plan of files, then the services.

mod apply;
mod disk;
mod edits;
mod facts;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod handover;
mod input;
mod managed;
mod own_user_data;
mod plan;
mod problem;
mod registration;
mod runtime;
mod saved;
mod sources;
mod spec;
mod start;
mod systemd_text;
mod validate;
mod variables;

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

pub use input::call::{FLAGS, variable_of};
pub use plan::{
    Content, LEGACY_CONFIG as KUBELET_CONFIG_SEED_PATH, Plan, seed as kubelet_config_seed,
};
pub use problem::{Problem, Severity};
pub use sources::Source;
pub use validate::validate;
pub use variables::{of_call as variables_of_call, saved as saved_variables};

use crate::error::{InvalidInput, invalid};
use crate::host::{Root, boot, state, system};
use edits::Edits;
use facts::Instance;
use handover::Handover;
use own_user_data::UserData;
use plan::PlanInputs;
use plan::{Disk, Facts};
use problem::Problems;
use saved::{Learned, Written};
use sources::Chosen;
use spec::Spec;
use start::Services;

/// Interfaces that appear after this file does are left to the VPC CNI.
const RUN_MARKER: &str = "/run/nodeadm/init";
/// The drop-in, below a folder of units, that orders the run phase after cloud-final.
pub const AFTER_USER_SCRIPTS: &str = "gpu-node-agent-run.service.d/after-user-scripts.conf";
const LOCK_TIME_LIMIT: Duration = Duration::from_secs(900);
/// All of cloud-init waits for the early phase, and a script may be what makes AWS reachable.
const EARLY_TIME_LIMIT: Duration = Duration::from_secs(20);

pub enum Origin {
    /// bootstrap.sh's arguments.
    Call(Vec<String>),
    /// NodeConfig; none means the usual ones.
    Sources(Vec<Source>),
}

pub struct Request {
    pub origin: Origin,
    /// Go on from the saved inputs, as the units do at boot.
    pub resume: bool,
    pub skip_config: bool,
    pub skip_run: bool,
    pub dry_run: bool,
}

impl Request {
    /// Whether this is the unit that runs before user scripts, which may supply what is missing.
    fn is_early(&self) -> bool {
        self.resume && self.skip_run
    }

    fn keeps_edits(&self) -> bool {
        self.resume || self.skip_config
    }

    fn edits(&self, root: &Root, chosen: &Chosen, written: &Written) -> Edits {
        let has_run = root.exists(RUN_MARKER) && written.boot_id == boot::id(root);
        // Under nodeadm a leftover call did nothing, so it is no fresh start.
        let leftover = matches!(self.origin, Origin::Call(_)) && chosen.has_node_config();
        if self.is_early() && !has_run {
            Edits::SetAside
        } else if self.keeps_edits() || leftover {
            Edits::Keep
        } else {
            Edits::Drop
        }
    }
}

/// Returns the plan, or `None` if the inputs are still to come.
pub async fn join(root: &Root, request: &Request) -> Result<Option<Plan>> {
    let started = Instant::now();
    let _lock = match request.dry_run {
        true => None,
        false => system::lock(root, LOCK_TIME_LIMIT).await?,
    };
    let mut instance = Instance::from_env()?;
    let (chosen, spec, complete) = read(root, request, &mut instance).await?;
    let handover = Handover::from(&chosen)?;
    let settings = handover.settings(root)?;
    let gathered = match complete {
        true => gather(root, request, &spec, &instance).await?,
        false => None,
    };
    let Some((mut facts, learned)) = gathered else {
        tracing::info!("leaving the join to user scripts and the run phase");
        if !request.dry_run {
            handover.write(root)?;
            if request.is_early() && !chosen.leaves_all_to_a_script() {
                configure_containerd_alone(root, request, &chosen, &spec).await?;
            }
        }
        return Ok(None);
    };

    let keep_edits = request.keeps_edits();
    let edits = request.edits(root, &chosen, &facts.disk.written);
    let make_plan = async |facts: &Facts| {
        let given = PlanInputs {
            spec: &spec,
            facts,
            settings: &settings.bootstrap,
            keep_edits,
            edits,
        };
        let mut problems = Problems::default();
        let plan = plan::make(&given, &mut problems);
        problems.settle()?;
        if !request.skip_run {
            runtime::try_config(root, &plan, &facts.machine).await?;
        }
        anyhow::Ok(plan)
    };
    let mut planned = make_plan(&facts).await;
    // No file shows an edit that is set aside, so nobody could mend it. nodeadm would drop it too.
    if let Err(error) = &planned
        && facts.disk.written.containerd.untried.take().is_some()
        && let Ok(plan) = make_plan(&facts).await
    {
        let error = format!("{error:#}");
        tracing::warn!(
            error,
            "dropping the last boot's edit to containerd's configuration"
        );
        planned = Ok(plan);
    }
    let written = &facts.disk.written;
    let mut plan = planned.inspect_err(|_| {
        if edits == Edits::Keep && written.containerd.edit.is_some() {
            tracing::info!(
                "earlier edits to containerd's configuration count too; `gpu-node-agent init` drops them"
            );
        }
    })?;
    if request.dry_run {
        plan.files = apply::pending(root, &plan, written, edits).files;
        return Ok(Some(plan));
    }

    // The inputs go first, so that a reboot can finish what a killed run began.
    let mut saved = chosen.to_saved(&facts.identity.instance_id, learned);
    if !keep_edits {
        saved.variables = variables::exported(&spec);
    }
    state::save(root, &saved)?;
    let changed_files = apply::apply(root, &plan, written, edits)?;
    handover.write(root)?;
    let node = &plan.node_name;
    tracing::info!(
        step = "configured",
        node,
        changed_files,
        duration_ms = started.elapsed().as_millis() as u64,
        "configured containerd and kubelet"
    );

    if !request.skip_run {
        root.write(RUN_MARKER, "", 0o644)?;
    }
    let hastened = request.is_early() && stop_waiting_for_scripts(root, &chosen)?;
    if root.is_live() {
        let has_units = plan
            .files
            .iter()
            .any(|file| file.path.starts_with("/etc/systemd/"));
        // User scripts write unit files too, and bootstrap.sh always reloaded.
        let reload = !request.skip_run || hastened || changed_files > 0 && has_units;
        let services = Services::prepare(root, &plan, reload).await?;
        if !request.skip_run {
            services.start(&facts, &settings, &instance.imds).await?;
        }
    }
    Ok(Some(plan))
}

/// Boot hooks edit containerd's configuration, and may also be what makes AWS reachable.
async fn configure_containerd_alone(
    root: &Root,
    request: &Request,
    chosen: &Chosen,
    spec: &Spec,
) -> Result<()> {
    let (machine, disk) = (system::Machine::read(root).await?, Disk::read(root, spec)?);
    let sources = plan::containerd::Sources {
        spec,
        machine: &machine,
        disk: &disk,
        edits: request.edits(root, chosen, &disk.written),
    };
    let mut problems = Problems::default();
    let plan = plan::make_part(&sources, &mut problems);
    problems.settle()?;
    apply::apply(root, &plan, &disk.written, sources.edits).map(drop)
}

/// Frees this boot's run phase from cloud-final if that has nothing to run, and says whether it did.
fn stop_waiting_for_scripts(root: &Root, chosen: &Chosen) -> Result<bool> {
    let user_data = chosen.user_data.as_ref();
    if user_data.is_none_or(|data| data.runs_scripts(root)) {
        return Ok(false);
    }
    root.write(
        format!("/run/systemd/system/{AFTER_USER_SCRIPTS}"),
        "",
        0o644,
    )
}

/// The inputs, their spec, and whether that is complete. If it is not, more may yet come.
async fn read(
    root: &Root,
    request: &Request,
    instance: &mut Instance,
) -> Result<(Chosen, Spec, bool)> {
    let mut problems = Problems::default();
    let mut chosen = match &request.origin {
        Origin::Call(arguments) => {
            Chosen::from_call(root, arguments, instance, &mut problems).await?
        }
        Origin::Sources(sources) => {
            Chosen::from_sources(root, sources, request.resume, instance, &mut problems).await?
        }
    };
    let before_building = problems.0.len();
    let mut outcome = spec::build(&chosen.inputs, &mut problems);
    let mut why_no_group = None;
    if !problems.has_errors() {
        variables::adopt(&outcome.spec, &chosen.variables)?;
        if outcome.lacks_cluster && chosen.may_need_a_group() {
            let unhurried = !request.skip_run && !outcome.names_cluster;
            match managed::find(instance, &chosen, &outcome.spec, unhurried).await {
                Ok(group) => {
                    chosen.add_group(root, group)?;
                    problems.0.truncate(before_building);
                    outcome = spec::build(&chosen.inputs, &mut problems);
                }
                Err(cause) => why_no_group = Some(cause),
            }
        }
    }
    let spec::BuiltSpec { spec, mut gaps, .. } = outcome;
    let complete = !gaps.has_errors();
    if !request.is_early() && !chosen.inputs.is_empty() {
        problems.0.append(&mut gaps.0);
    }
    let has_script = chosen.user_data.as_ref().is_some_and(|data| !data.is_empty);
    let mut verdict = problems.settle();
    if verdict.is_ok() && !(complete || request.is_early() || request.skip_run && has_script) {
        verdict = Err(invalid!(
            "nothing says which cluster to join: there is no NodeConfig in the user data or in {}, \
             and no call of bootstrap.sh has succeeded; add one, or see \
             /var/log/cloud-init-output.log for why it failed{}",
            sources::DROP_INS,
            match chosen.leaves_all_to_a_script() {
                true =>
                    ". A managed node group's tags are not used, since a script is meant to join the node",
                false => "",
            }
        ));
    }
    verdict.map_err(|error| match why_no_group {
        Some(cause) => cause.explain(&error),
        None => error,
    })?;

    if let Some(time_limit) = spec.time_limits.metadata {
        instance.imds = instance.imds.with_time_limit(time_limit);
    }
    if chosen.user_data.is_none() {
        chosen.user_data = UserData::glance(instance).await;
    }
    Ok((chosen, spec, complete))
}

/// `None` if the early phase cannot get the facts, which the run phase then does.
async fn gather(
    root: &Root,
    request: &Request,
    spec: &Spec,
    instance: &Instance,
) -> Result<Option<(Facts, Learned)>> {
    let work = match request.dry_run {
        true => "planning a join, as a dry run",
        false => "joining the cluster",
    };
    tracing::info!(step = "user-data", cluster = spec.cluster.name, "{work}");
    let gathering = facts::gather(root, spec, instance, request.keeps_edits());
    if !request.is_early() {
        return gathering.await.map(Some);
    }
    let late = |_| Err(anyhow!("no answer within {} s", EARLY_TIME_LIMIT.as_secs()));
    match tokio::time::timeout(EARLY_TIME_LIMIT, gathering)
        .await
        .unwrap_or_else(late)
    {
        Err(error) if !InvalidInput::caused(&error) => {
            let error = format!("{error:#}");
            tracing::warn!(
                error,
                "cannot configure yet; trying again after user scripts"
            );
            Ok(None)
        }
        gathered => gathered.map(Some),
    }
}
