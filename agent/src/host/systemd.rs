//! systemd's manager, over D-Bus.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::StreamExt;
use tokio::time::timeout;
use zbus::proxy::CacheProperties;
use zbus_systemd::systemd1::{ManagerProxy, UnitProxy};

use super::Root;

pub const RUN_UNIT: &str = "gpu-node-agent-run.service";
pub const WATCH_UNIT: &str = "gpu-node-agent-watch.service";

/// A reload takes seconds while a fresh EBS volume is still cold.
const CALL_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Job {
    Start,
    Restart,
    Stop,
}

impl Job {
    fn verb(self) -> &'static str {
        match self {
            Self::Start => "start",
            Self::Restart => "restart",
            Self::Stop => "stop",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Missing,
    /// Queued, running its start commands, or about to be restarted.
    Starting,
    Active,
    Failed,
    Off,
}

#[derive(Clone)]
pub struct Systemd {
    manager: ManagerProxy<'static>,
}

impl Systemd {
    /// Refuses under a root folder, where the host's units are not ours to touch.
    pub async fn connect(root: &Root) -> Result<Self> {
        ensure!(root.is_live(), "systemd is not used under a root folder");
        let manager = call("reach systemd on the system bus", async {
            let bus = zbus::Connection::system().await?;
            let manager = ManagerProxy::builder(&bus)
                .cache_properties(CacheProperties::No)
                .build()
                .await?;
            manager.subscribe().await?;
            Ok(manager)
        });
        Ok(Self {
            manager: manager.await?,
        })
    }

    /// `systemctl daemon-reload`
    pub async fn reload(&self) -> Result<()> {
        call("reload systemd", self.manager.reload()).await
    }

    /// Runs a job to its end. The unit must not be ordered after the caller's own.
    pub async fn run(&self, job: Job, unit: &str, time_limit: Duration) -> Result<()> {
        // Listening starts first, since a quick job ends before its ID arrives.
        let mut ended = call("listen to systemd", self.manager.receive_job_removed()).await?;
        let ours = self.enqueue(job, unit).await?;
        let result = timeout(time_limit, async {
            while let Some(signal) = ended.next().await {
                if let Ok(signal) = signal.args()
                    && signal.job == ours
                {
                    return signal.result;
                }
            }
            "disconnected".to_owned()
        });
        let verb = job.verb();
        match result.await {
            Ok(result) if result == "done" => Ok(()),
            Ok(result) => bail!("cannot {verb} {unit} ({result}); see `journalctl -u {unit}`"),
            Err(_) => bail!(
                "{unit} did not {verb} within {} s; see `systemctl list-jobs` and `journalctl -u {unit}`",
                time_limit.as_secs()
            ),
        }
    }

    /// Queues a job without waiting for it.
    pub async fn queue(&self, job: Job, unit: &str) -> Result<()> {
        self.enqueue(job, unit).await.map(drop)
    }

    async fn enqueue(&self, job: Job, unit: &str) -> Result<zbus::OwnedObjectPath> {
        let (name, mode) = (unit.to_owned(), "replace".to_owned());
        call(&format!("{} {unit}", job.verb()), async {
            match job {
                Job::Start => self.manager.start_unit(name, mode).await,
                Job::Restart => self.manager.restart_unit(name, mode).await,
                Job::Stop => self.manager.stop_unit(name, mode).await,
            }
        })
        .await
    }

    /// The unit's `ActiveState`, such as `active` or `failed`; `None` if there is no such unit.
    pub async fn active_state(&self, unit: &str) -> Result<Option<String>> {
        call(&format!("read the state of {unit}"), async {
            match self.unit(unit).await? {
                Some(unit) => unit.active_state().await.map(Some),
                None => Ok(None),
            }
        })
        .await
    }

    /// How far the unit has come. Unlike `ActiveState`, this tells one that awaits its turn from one that is off.
    pub async fn progress(&self, unit: &str) -> Result<Progress> {
        call(&format!("read the state of {unit}"), async {
            let Some(unit) = self.unit(unit).await? else {
                return Ok(Progress::Missing);
            };
            // In this order, a job that ends between the two reads is not taken for none.
            let (job, _) = unit.job().await?;
            Ok(match unit.active_state().await?.as_str() {
                "active" | "reloading" => Progress::Active,
                "activating" => Progress::Starting,
                "inactive" | "failed" if job != 0 => Progress::Starting,
                "failed" => Progress::Failed,
                _ => Progress::Off,
            })
        })
        .await
    }

    async fn unit(&self, name: &str) -> zbus::Result<Option<UnitProxy<'static>>> {
        let path = self.manager.load_unit(name.to_owned()).await?;
        let unit = UnitProxy::builder(self.manager.inner().connection())
            .path(path)
            .cache_properties(CacheProperties::No)
            .build()
            .await?;
        Ok((unit.load_state().await? != "not-found").then_some(unit))
    }

    /// An orderly reboot, which stops every unit first.
    pub async fn reboot(&self) -> Result<()> {
        let start = self
            .manager
            .start_unit("reboot.target".into(), "replace-irreversibly".into());
        call("reboot", start).await.map(drop)
    }
}

async fn call<T>(what: &str, call: impl Future<Output = zbus::Result<T>>) -> Result<T> {
    match timeout(CALL_TIMEOUT, call).await {
        Ok(result) => result.with_context(|| format!("cannot {what}")),
        Err(_) => Err(anyhow!(
            "cannot {what}: no answer within {} s",
            CALL_TIMEOUT.as_secs()
        )),
    }
}
