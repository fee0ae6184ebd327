//! The run phase: disks, the GPU gate, and the services.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use tokio::sync::OnceCell;

use super::plan::Facts;
use super::plan::containerd::{PAUSE_IMAGE, Summary};
use super::plan::{KUBELET_DROP_INS, Plan, RESOLVER_CONFIG, Service};
use super::saved::digest;
use super::{registration, runtime};
use crate::aws::imds::Imds;
use crate::health::Expected;
use crate::health::gate::{self, Admission};
use crate::host::system::containerd;
use crate::host::systemd::{Job, Systemd};
use crate::host::{Root, system};
use crate::interruption::lifecycle;
use crate::settings::{self, Settings};

/// For each unit that we started in this boot, the digest of its files at that time.
const STARTED: &str = "/run/gpu-node-agent/started";
/// Kubelet cannot start without this file; see `units/kubelet-after-gpu-check.conf`.
const ADMITTED: &str = "/run/gpu-node-agent/admitted";
const START_TIME_LIMIT: Duration = Duration::from_secs(300);

pub struct Services<'a> {
    root: &'a Root,
    plan: &'a Plan,
    /// Connected on first use; the config phase often has none.
    systemd: OnceCell<Systemd>,
}

impl<'a> Services<'a> {
    /// Puts the environment and the name servers into effect, which user scripts may need.
    pub async fn prepare(root: &'a Root, plan: &'a Plan, reload: bool) -> Result<Self> {
        let services = Self {
            root,
            plan,
            systemd: OnceCell::new(),
        };
        if reload {
            services.systemd().await?.reload().await?;
        }
        let resolver = Service::Resolver;
        if (root.exists(RESOLVER_CONFIG) || services.record(resolver)?.is_some())
            && let Err(error) = services.converge(resolver).await
        {
            tracing::warn!(
                error = format!("{error:#}"),
                "the name servers are not in effect"
            );
        }
        Ok(services)
    }

    pub async fn start(&self, facts: &Facts, settings: &Settings, imds: &Imds) -> Result<()> {
        let Self { root, plan, .. } = *self;
        let began = Instant::now();
        let warming = lifecycle::is_warming(root, imds)
            .await
            .unwrap_or_else(|error| {
                tracing::warn!(
                    error = format!("{error:#}"),
                    "cannot tell whether this is a warm pool; joining"
                );
                false
            });
        if warming {
            tracing::info!("bound for a warm pool; the node joins when it is called into service");
            return self.watch().await;
        }

        // The run unit follows bootstrap.sh in the same boot, and by then jobs may be running.
        let admitted = root.exists(ADMITTED) && self.is_active(Service::Kubelet).await?;
        let gate =
            (!admitted).then(|| gate::start(root.clone(), settings.clone(), expected(facts)));
        if let Some(arguments) = &plan.local_disks {
            system::set_up_local_disks(root, arguments).await?;
        }
        if plan.mount_bpf
            && let Err(error) = system::mount_bpf(root)
        {
            tracing::warn!(
                error = format!("{error:#}"),
                "eBPF programs cannot be pinned"
            );
        }
        let mut started = self.converge(Service::Containerd).await?;
        let Summary {
            soci,
            baked_pause_image,
            socket,
            ..
        } = &plan.containerd;
        if let Err(error) = runtime::check_cri(socket).await {
            // Only a restart loads a plugin, so the next try must make one.
            self.remember(Service::Containerd, "")?;
            return Err(error);
        }
        if *baked_pause_image
            && let Err(error) =
                containerd::ensure_pause_image(root, socket, PAUSE_IMAGE, *soci && started).await
        {
            tracing::warn!(
                error = format!("{error:#}"),
                "pods cannot start without the pause image"
            );
        }

        if let Some(gate) = gate
            && let Admission::StayOut { reason } = gate.admit(registration::read(root)?).await?
        {
            root.remove(ADMITTED)?;
            // It still completes the instance's termination hooks.
            self.watch().await?;
            bail!("{reason}");
        }
        root.write(ADMITTED, "", 0o644)?;
        started |= self.converge(Service::Kubelet).await?;
        if started {
            tracing::info!(
                step = "started",
                node = plan.node_name,
                duration_ms = began.elapsed().as_millis() as u64,
                "started containerd and kubelet"
            );
        } else {
            tracing::info!(
                node = plan.node_name,
                "containerd and kubelet already run as configured"
            );
        }
        self.watch().await
    }

    /// Not waited for: the unit follows network-online.target, which a boot hook
    /// that calls bootstrap.sh holds up. It restarts by itself until it runs.
    async fn watch(&self) -> Result<()> {
        let (service, files) = (Service::Watch, self.digest(Service::Watch)?);
        let job = match self.record(service)? {
            Some(earlier) if earlier != files => Job::Restart,
            _ => Job::Start,
        };
        self.systemd().await?.queue(job, service.unit()).await?;
        self.remember(service, &files)
    }

    /// Makes sure that the unit runs with its present files, and says whether that took a start.
    async fn converge(&self, service: Service) -> Result<bool> {
        let files = self.digest(service)?;
        if self.record(service)?.as_ref() == Some(&files) && self.is_active(service).await? {
            return Ok(false);
        }
        self.systemd()
            .await?
            .run(Job::Restart, service.unit(), START_TIME_LIMIT)
            .await?;
        self.remember(service, &files)?;
        Ok(true)
    }

    async fn systemd(&self) -> Result<&Systemd> {
        self.systemd
            .get_or_try_init(|| Systemd::connect(self.root))
            .await
    }

    fn remember(&self, service: Service, files: &str) -> Result<()> {
        let path = format!("{STARTED}/{}", service.unit());
        self.root.write(path, files, 0o600).map(drop)
    }

    fn record(&self, service: Service) -> Result<Option<String>> {
        self.root.read_text(format!("{STARTED}/{}", service.unit()))
    }

    async fn is_active(&self, service: Service) -> Result<bool> {
        Ok(self
            .systemd()
            .await?
            .active_state(service.unit())
            .await?
            .as_deref()
            == Some("active"))
    }

    /// Of the files as they are, so that a script's edits count as changes too.
    fn digest(&self, service: Service) -> Result<String> {
        let planned = self
            .plan
            .files
            .iter()
            .filter(|file| file.readers.contains(&service));
        let mut paths: Vec<_> = planned.map(|file| file.path.clone()).collect();
        match service {
            Service::Kubelet => {
                let names = self
                    .root
                    .list(KUBELET_DROP_INS)?
                    .into_iter()
                    .filter(|name| name.ends_with(".conf"));
                paths.extend(names.map(|name| format!("{KUBELET_DROP_INS}/{name}")));
            }
            Service::Watch => paths.push(settings::USER_DATA_FILE.into()),
            Service::Containerd => paths.extend(self.plan.containerd.imported.clone()),
            Service::Resolver => {}
        }
        let mut digests = String::new();
        for path in paths {
            digests += &digest(self.root.read(&path, 16 << 20)?.unwrap_or_default());
        }
        Ok(digest(digests))
    }
}

fn expected(facts: &Facts) -> Expected {
    Expected {
        instance_type: Some(facts.identity.instance_type.clone()),
        gpus: facts.instance_type.as_ref().map(|limits| limits.gpus),
        max_efa: facts.instance_type.as_ref().map(|limits| limits.max_efas),
    }
}
