//! A daemon's dealings with whoever runs it. Outside systemd the messages go nowhere.

use anyhow::{Context, Result};
use sd_notify::{NotifyState, notify};
use tokio::signal::unix::{SignalKind, signal};

/// Whether systemd runs this process as a unit that reports to it.
pub fn is_supervised() -> bool {
    std::env::var_os("NOTIFY_SOCKET").is_some()
}

pub fn ready() {
    let _ = notify(&[NotifyState::Ready]);
}

/// Feeds the unit's watchdog.
pub fn alive() {
    let _ = notify(&[NotifyState::Watchdog]);
}

/// Sets the line that `systemctl status` shows.
pub fn status(line: &str) {
    // A line break would start another directive.
    let _ = notify(&[NotifyState::Status(&line.replace(char::is_control, " "))]);
}

/// Starts listening for SIGTERM and SIGINT, and gives a future that ends with the first.
pub fn stop_request() -> Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate()).context("cannot listen for SIGTERM")?;
    let mut interrupt = signal(SignalKind::interrupt()).context("cannot listen for SIGINT")?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
