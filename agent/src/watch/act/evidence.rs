//! Keeping the evidence of a condemnation, beside the cordon and the drain.

use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::health::evidence::{Evidence, Progress};
use crate::host::Root;
use crate::watch::decide::Intent;
use crate::watch::world::Host;

const FIRST_CHECK_TIME: Duration = Duration::from_secs(10);
const BUG_REPORT_TIME: Duration = Duration::from_secs(120);
/// The longest that a repair waits, should the disk hang too.
const LONGEST_WAIT: Duration = Duration::from_secs(135);
/// The script may be what ended the daemon.
const BUG_REPORT_TRIES: u32 = 2;

/// The condemnation whose evidence is as complete as it will be.
pub type Kept = watch::Sender<Option<Timestamp>>;

pub async fn keep(root: &Root, host: &impl Host, intent: &watch::Sender<Intent>, kept: &Kept) {
    let case = |intent: &Intent| Some((intent.evidence.as_ref()?.condemned_at, intent.is_paused));
    super::follow(intent, case, async |&wanted| {
        // A failed proof condemns as soon as the daemon starts.
        if let Some((_, false)) = wanted {
            let is_early = |it: &Intent| it.evidence.as_ref().is_some_and(|it| !it.knows_gpus);
            let _ = timeout(
                FIRST_CHECK_TIME,
                intent.subscribe().wait_for(|it| !is_early(it)),
            )
            .await;
        }
        let latest = || {
            let intent = intent.borrow();
            intent.evidence.clone().filter(|_| case(&intent) == wanted)
        };
        let (Some((since, is_paused)), Some(evidence)) = (wanted, latest()) else {
            return;
        };
        let mut progress = evidence.progress(root).unwrap_or_else(|| {
            // The journal may be shipped off the node, whose disk goes with the instance.
            let (path, serials) = (evidence.folder(), evidence.serials());
            tracing::warn!(
                path,
                serials,
                "keeping the evidence for AWS support in {path}; {serials}"
            );
            Progress::default()
        });
        // The script opens the GPUs, so a pause puts it off.
        if is_paused {
            return save(root, &evidence, &progress).await;
        }
        if progress.bug_report.is_none() && progress.bug_report_tries < BUG_REPORT_TRIES {
            progress.bug_report_tries += 1;
            save(root, &evidence, &progress).await;
            let outcome = host.report_bug(&evidence.folder(), BUG_REPORT_TIME).await;
            progress.bug_report = Some(outcome.unwrap_or_else(|error| format!("{error:#}")));
            // One Xid brings others.
            save(root, &latest().unwrap_or(evidence), &progress).await;
        }
        kept.send_replace(Some(since));
    })
    .await
}

/// Returns once the evidence of the condemnation that stands, if one does, has had its time.
pub async fn wait(intent: &watch::Sender<Intent>, kept: &Kept) {
    let since = intent.borrow().evidence.as_ref().map(|it| it.condemned_at);
    let mut kept = kept.subscribe();
    let _ = timeout(
        LONGEST_WAIT,
        kept.wait_for(|it| since.is_none() || *it == since),
    )
    .await;
}

async fn save(root: &Root, evidence: &Evidence, progress: &Progress) {
    let (root, evidence, progress) = (root.clone(), evidence.clone(), progress.clone());
    if let Ok(Err(error)) = spawn_blocking(move || evidence.save(&root, &progress)).await {
        tracing::warn!(error = format!("{error:#}"), "cannot keep the evidence");
    }
}
