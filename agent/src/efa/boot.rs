//! What an EFA node needs done at boot, before kubelet starts.

use anyhow::Result;

use super::{Options, Request, Source, install};
use crate::host::Root;
use crate::host::devices::efa;
use crate::settings::health::Efa;

/// Each step is taken at most once, when a device that needs it has appeared.
#[derive(Default)]
pub struct Preparation {
    installed: bool,
    relaxed: bool,
}

impl Preparation {
    /// A failure is only logged: the checks then say what is lacking.
    pub async fn advance(&mut self, root: &Root, settings: &Efa) {
        if settings.relax_ptrace && !self.relaxed && efa::is_attached(root) {
            self.relaxed = true;
            match efa::relax_ptrace(root) {
                Ok(()) => tracing::info!("relaxed ptrace_scope for libfabric"),
                Err(error) => tracing::warn!(%error, "cannot set kernel.yama.ptrace_scope to 0"),
            }
        }
        if !self.installed && efa::lacks_driver(root) {
            self.installed = true;
            tracing::warn!(
                "there is an EFA device but no driver; installing it now, which belongs in the image build"
            );
            if let Err(error) = install_from(root, settings).await {
                tracing::error!(error = format!("{error:#}"), "cannot install EFA");
            }
        }
    }
}

async fn install_from(root: &Root, settings: &Efa) -> Result<()> {
    let source = settings.mirror.clone().map_or(Source::Aws, Source::Mirror);
    let request = Request {
        version: settings.version.as_deref(),
        sha256: settings.sha256.as_deref(),
        source,
    };
    install(root, request, Options::default()).await
}

#[cfg(test)]
mod tests {
    use nvml_stand_in::Machine;

    use super::*;

    #[tokio::test]
    async fn ptrace_is_relaxed_only_on_request_and_only_with_efa() {
        const SCOPE: &str = "/proc/sys/kernel/yama/ptrace_scope";
        for (relax_ptrace, efas, scope) in [(true, 1, "0\n"), (true, 0, "1\n"), (false, 1, "1\n")] {
            let folder = tempfile::tempdir().unwrap();
            let root = Root::new(Some(folder.path().into()));
            Machine::t4(1).with_efas(efas).write(&folder).unwrap();
            root.write(SCOPE, "1\n", 0o644).unwrap();
            let mut preparation = Preparation::default();
            preparation
                .advance(
                    &root,
                    &Efa {
                        relax_ptrace,
                        ..Efa::default()
                    },
                )
                .await;
            assert_eq!(root.read_text(SCOPE).unwrap().unwrap(), scope);
            assert!(!preparation.installed);
        }
    }
}
