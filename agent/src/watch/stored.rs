//! The machine's memory on the disk. Nothing waits for a write.

use futures::future::join_all;
use jiff::Timestamp;
use tokio::sync::watch;

use super::decide::{Memory, NoticeMemory, Start};
use crate::health::memory::{self as of_boot, OfBoot};
use crate::host::state::{self, Encoded, encode};
use crate::host::{Root, boot};
use crate::settings::Files;

pub fn recall(root: &Root, dry_run: bool, now: Timestamp) -> Start {
    let (boot, booted) = (boot::id(root), boot::time(root).unwrap_or_default());
    Start {
        memory: Memory {
            notices: state::recall::<NoticeMemory>(root).in_boot(boot.clone(), booted, now),
            findings: of_boot::recall(root).unwrap_or_default(),
            xids: of_boot::recall(root).unwrap_or_default(),
            last_good: state::recall(root),
            node_settings: state::recall(root),
        },
        boot,
        last_reboot: state::load(root).ok().flatten(),
        files: Files::read(root),
        dry_run,
    }
}

/// Keeps the files as the memory is. A file that would not change is not written.
pub async fn keep(root: &Root, memory: &watch::Sender<Memory>) {
    let boot = boot::id(root);
    let findings = |it: &Memory| {
        encode(&OfBoot {
            boot_id: boot.clone(),
            value: it.findings.clone(),
        })
    };
    let xids = |it: &Memory| {
        encode(&OfBoot {
            boot_id: boot.clone(),
            value: it.xids.clone(),
        })
    };
    let parts: [&dyn Fn(&Memory) -> Encoded; _] = [
        &|it| encode(&it.notices),
        &findings,
        &xids,
        &|it| encode(&it.last_good),
        &|it| encode(&it.node_settings),
    ];
    join_all(parts.map(|part| state::mirror(root, memory.subscribe(), move |it| Some(part(it)))))
        .await;
}
