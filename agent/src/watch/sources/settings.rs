//! Noticing that a settings file has changed.

use std::time::Duration;

use tokio::time::sleep;

use super::{Inbox, TICK, ticks};
use crate::host::Root;
use crate::settings::Files;
use crate::watch::decide::Event;

/// A file that is saved in place is empty for a moment, and an empty file is a valid one.
const SETTLING: Duration = Duration::from_millis(700);

/// `known` are the files that the machine started with.
pub async fn watch(root: &Root, mut known: Files, inbox: &Inbox) {
    let mut ticks = ticks(TICK);
    loop {
        ticks.tick().await;
        let files = Files::read(root);
        if files != known {
            sleep(SETTLING).await;
            if Files::read(root) == files {
                known = files.clone();
                inbox.send(Event::Settings(files)).await;
            }
        }
    }
}
