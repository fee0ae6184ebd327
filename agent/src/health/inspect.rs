//! One check after another, for the daemon.

use std::cell::Cell;
use std::collections::BTreeMap;

use super::observe::Observer;
use super::{Check, Expected, Inventory};
use crate::aws::imds::Imds;
use crate::host::Root;
use crate::settings::Settings;

/// What one round of checks saw.
#[derive(Clone, Debug, Default)]
pub struct Inspection {
    pub checks: Vec<Check>,
    pub labels: BTreeMap<String, String>,
    pub inventory: Inventory,
    pub expected: Expected,
    /// Whether the machine has, or should have, a GPU.
    pub has_gpus: bool,
    /// Whether NVML lists one, and whether any that it lists can do MIG.
    pub nvml_lists_gpus: bool,
    pub has_mig: bool,
}

#[derive(Default)]
pub struct Inspector {
    /// Away while a check runs.
    observer: Cell<Option<Observer>>,
}

impl Inspector {
    /// It runs in a task of its own, so that nothing in it can end a drain. `None` if it crashed.
    pub async fn inspect(
        &self,
        root: &Root,
        imds: &Imds,
        settings: &Settings,
        expected: &Expected,
    ) -> Option<Inspection> {
        let new = || Observer::new(root, settings, Expected::default());
        let mut observer = self.observer.take().unwrap_or_else(new);
        observer.expected = expected.clone();
        observer.probe_timeout = settings.health.probe_timeout_seconds.duration();
        let (imds, settings) = (imds.clone(), settings.clone());
        let task = tokio::spawn(async move {
            if observer.expected.instance_type.is_none() {
                observer.expected = Expected::discover(&imds).await;
            }
            let seen = observer.observe().await;
            let inspection = Inspection {
                checks: super::judge(&seen, &settings),
                labels: Inventory::of(&seen).labels(),
                inventory: Inventory::of(&seen),
                has_gpus: seen.has_gpus(),
                nvml_lists_gpus: !seen.gpus().is_empty(),
                has_mig: seen.gpus().iter().any(|gpu| gpu.mig.is_some()),
                expected: seen.expected,
            };
            (observer, inspection)
        });
        let ended = task
            .await
            .inspect_err(|error| tracing::error!(%error, "a health check crashed"));
        let (observer, inspection) = ended.ok()?;
        self.observer.set(Some(observer));
        Some(inspection)
    }
}
