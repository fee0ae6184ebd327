//! Gathers everything that the checks judge, without ever blocking the runtime.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::{Instant, timeout};

use super::gpu::growth::{Growth, Trends};
use super::gpu::models::{self, Model, Wiring};
use crate::aws::imds::Imds;
use crate::aws::instance_types;
use crate::host::Root;
use crate::host::devices::efa::{self, Libfabric};
use crate::host::devices::nvidia;
use crate::host::devices::nvml::{self, Gpu, NoSample, Sample};
use crate::host::devices::pci::{self, PciDevice};
use crate::host::systemd::{Progress, Systemd};
use crate::settings::Settings;

const HOST_TIMEOUT: Duration = Duration::from_secs(30);
const METADATA_TIMEOUT: Duration = Duration::from_secs(3);
const UNITS_TIMEOUT: Duration = Duration::from_secs(5);
const FABRIC_MANAGER: &str = "nvidia-fabricmanager.service";
/// Loads the driver where the EKS AMI holds two, and then installs fabric manager.
const SETUP: &str = "nvidia-setup.service";
/// Loads it where the AMI holds one. It also fails if the module was loaded already.
const KMOD_LOAD: &str = "nvidia-kmod-load.service";

/// What the instance type promises, as far as that is known.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Expected {
    pub instance_type: Option<String>,
    pub gpus: Option<u32>,
    pub max_efa: Option<u32>,
}

impl Expected {
    /// From the metadata service and the built-in table. Without an answer,
    /// the PCI bus and NVML are only compared with each other.
    pub async fn discover(imds: &Imds) -> Self {
        let imds = imds.with_time_limit(Duration::ZERO);
        let asked = timeout(METADATA_TIMEOUT, imds.text("meta-data/instance-type")).await;
        let instance_type = asked.ok().and_then(Result::ok).flatten();
        let known = instance_type.as_deref().and_then(instance_types::lookup);
        Self {
            gpus: known.as_ref().map(|known| known.gpus),
            max_efa: known.map(|known| known.max_efas),
            instance_type,
        }
    }
}

/// What systemd says of the units around the driver.
#[derive(Clone, Copy, Debug)]
pub struct Units {
    /// The unit that sets up the driver at boot, if it is still at work or has failed.
    pub setup: Option<(&'static str, Progress)>,
    /// `Active` also where it runs outside its unit, as in a container.
    pub fabric_manager: Progress,
}

/// What the kernel's files say.
#[derive(Clone, Debug, Default)]
pub struct Host {
    pub pci: Option<Vec<PciDevice>>,
    pub module: nvidia::Module,
    pub efas: Vec<efa::Device>,
    pub huge_pages: Option<u64>,
    pub memlock_limit: Option<u64>,
}

/// EFA error counters, by device and name.
pub type Counters = BTreeMap<(String, &'static str), u64>;

#[derive(Clone, Debug)]
pub struct Observation {
    pub expected: Expected,
    pub host: Host,
    /// Why `host` is empty, if it could not be read.
    pub host_error: Option<String>,
    pub nvml: Result<Sample, NoSample>,
    /// `None` if systemd could not be asked, or nothing turns on its answer.
    pub units: Option<Units>,
    pub libfabric: Libfabric,
    /// By how much each counter has grown since the observation before, if there was one.
    pub counter_growth: Option<Counters>,
    /// The same for the GPUs' error counters.
    pub gpu_growth: Vec<Growth>,
}

impl Observation {
    pub fn gpus(&self) -> &[Gpu] {
        self.nvml.as_ref().map_or(&[], |sample| &sample.gpus)
    }

    pub fn pci_gpus(&self) -> impl Iterator<Item = &PciDevice> {
        self.host
            .pci
            .iter()
            .flatten()
            .filter(|device| device.is_nvidia_gpu())
    }

    /// False only where something says that there is no GPU, and nothing says otherwise.
    pub fn has_gpus(&self) -> bool {
        let none_said =
            self.host.pci.is_some() || self.expected.gpus == Some(0) || self.nvml.is_ok();
        !none_said
            || self.expected.gpus > Some(0)
            || self.pci_gpus().next().is_some()
            || !self.gpus().is_empty()
    }

    pub fn model(&self) -> Option<&'static Model> {
        let name = self.gpus().iter().find_map(|gpu| gpu.name.as_deref());
        models::find(name, self.pci_gpus().next().map(|device| device.device))
    }

    /// How many GPUs there should be: the most that the instance type, the PCI bus or NVML has.
    pub fn gpu_count(&self) -> usize {
        let by_type = self.expected.gpus.unwrap_or(0) as usize;
        by_type.max(self.pci_gpus().count()).max(self.gpus().len())
    }

    pub fn pci_switches(&self) -> usize {
        let devices = self.host.pci.iter().flatten();
        devices.filter(|device| device.is_nvswitch()).count()
    }

    /// Whether there are switches for a fabric manager on this machine to run. Not all show on the bus.
    pub fn has_switches(&self) -> bool {
        match self.model().map(|model| model.wiring) {
            Some(Wiring::Rack) => false,
            Some(Wiring::Board { .. }) if self.gpu_count() > 1 => true,
            _ => self.pci_switches() > 0,
        }
    }

    pub fn driver_version(&self) -> Option<&str> {
        let from_nvml = self
            .nvml
            .as_ref()
            .ok()
            .and_then(|sample| sample.driver_version.as_deref());
        from_nvml.or(self.host.module.version.as_deref())
    }
}

pub struct Observer {
    root: Root,
    pub expected: Expected,
    pub probe_timeout: Duration,
    /// A read that outlasted its deadline is awaited again, not joined by another.
    reading: Option<JoinHandle<Result<(Host, Counters)>>>,
    counters: Option<Counters>,
    trends: Trends,
    /// Fabric manager's process, where it is not the unit's.
    manager_pid: Option<u32>,
    libfabric: Libfabric,
}

impl Observer {
    pub fn new(root: &Root, settings: &Settings, expected: Expected) -> Self {
        Self {
            root: root.clone(),
            expected,
            probe_timeout: settings.health.probe_timeout_seconds.duration(),
            reading: None,
            counters: None,
            trends: Trends::default(),
            manager_pid: None,
            libfabric: Libfabric::default(),
        }
    }

    pub async fn observe(&mut self) -> Observation {
        let root = self.root.clone();
        let (probe_timeout, no_gpu_type) = (self.probe_timeout, self.expected.gpus == Some(0));
        let probe = async {
            // Where no driver is loaded, initialising NVML tries to load one.
            if no_gpu_type && !pci::has_nvidia_gpu(&root) && nvidia::module(&root).version.is_none()
            {
                return Err(NoSample::DriverNotLoaded);
            }
            nvml::sample(&root, probe_timeout).await
        };
        let (nvml, host) = tokio::join!(probe, self.read_host());
        let host_error = host.as_ref().err().map(|error| format!("{error:#}"));
        let (host, counters) = host.unwrap_or_default();
        let counter_growth = self.counters.take().map(|earlier| {
            let growth = counters
                .iter()
                .filter_map(|(key, now)| Some((key.clone(), now.checked_sub(*earlier.get(key)?)?)));
            growth.collect()
        });
        self.counters = Some(counters);
        let gpu_growth = match &nvml {
            Ok(sample) => self.trends.read(&sample.gpus, Instant::now()),
            Err(_) => Vec::new(),
        };
        let named = self.expected.instance_type.as_deref();
        let mut seen = Observation {
            expected: Expected {
                gpus: self
                    .expected
                    .gpus
                    .or_else(|| instance_types::gpus_by_name(named?)),
                ..self.expected.clone()
            },
            gpu_growth,
            host,
            host_error,
            nvml,
            units: None,
            libfabric: self.libfabric.clone(),
            counter_growth,
        };
        if seen.has_gpus() && (seen.has_switches() || seen.gpus().is_empty()) {
            let asked = timeout(UNITS_TIMEOUT, units(&root)).await;
            seen.units = asked.ok().and_then(Result::ok);
        }
        if seen.has_switches()
            && let Some(units) = &mut seen.units
            && !matches!(units.fabric_manager, Progress::Active | Progress::Starting)
        {
            let last = self.manager_pid;
            let search = spawn_blocking(move || nvidia::fabric_manager(&root, last));
            match timeout(UNITS_TIMEOUT, search).await {
                Ok(Ok(None)) => self.manager_pid = None,
                Ok(Ok(pid)) => (self.manager_pid, units.fabric_manager) = (pid, Progress::Active),
                _ => seen.units = None,
            }
        }
        seen
    }

    async fn read_host(&mut self) -> Result<(Host, Counters)> {
        let root = self.root.clone();
        let reading = self
            .reading
            .get_or_insert_with(|| spawn_blocking(move || read_host(&root)));
        let Ok(read) = timeout(HOST_TIMEOUT, reading).await else {
            anyhow::bail!(
                "reading the devices in /sys took over {} s",
                HOST_TIMEOUT.as_secs()
            );
        };
        self.reading = None;
        let (host, counters) = read??;
        // It opens every device, so it is left alone once it has worked or has hung.
        if matches!(
            self.libfabric,
            Libfabric::NotInstalled | Libfabric::Fails(_)
        ) && host.efas.iter().any(|device| device.has_verbs)
        {
            self.libfabric = efa::ask_libfabric(&self.root).await;
        }
        Ok((host, counters))
    }
}

fn read_host(root: &Root) -> Result<(Host, Counters)> {
    let pci = pci::scan(root)?;
    let efas = efa::devices(root, pci.as_deref().unwrap_or_default());
    let mut counters = Counters::new();
    for name in efas.iter().filter_map(|device| device.name.as_ref()) {
        counters.extend(
            efa::error_counters(root, name)
                .map(|(counter, value)| ((name.clone(), counter), value)),
        );
    }
    let host = Host {
        module: nvidia::module(root),
        huge_pages: efa::huge_pages(root),
        memlock_limit: efa::memlock_limit(root),
        pci,
        efas,
    };
    Ok((host, counters))
}

async fn units(root: &Root) -> Result<Units> {
    let systemd = Systemd::connect(root).await?;
    // This is read first: once it has ended, it has installed and queued fabric manager.
    let setup = match systemd.progress(SETUP).await? {
        progress @ (Progress::Starting | Progress::Failed) => Some((SETUP, progress)),
        _ => (systemd.progress(KMOD_LOAD).await? == Progress::Starting)
            .then_some((KMOD_LOAD, Progress::Starting)),
    };
    Ok(Units {
        setup,
        fabric_manager: systemd.progress(FABRIC_MANAGER).await?,
    })
}
