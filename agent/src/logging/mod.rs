//! Sends log entries to the journal with their fields, and to stderr for people.
//! Neither gets the password of an address.

mod journal;
mod steps;

use std::fmt;
use std::os::fd::AsFd;

use nix::sys::stat::fstat;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

use crate::proxy;

pub use steps::step_counts;

/// Entries with this target are printed to stderr in another form.
const JOURNAL_ONLY: &str = "gpu_node_agent::journal_only";

pub struct Log {
    stderr_is_journal: bool,
}

impl Log {
    /// `journal` is false under a root folder, where the host is left alone.
    pub fn start(level: Level, journal: bool) -> Self {
        let journal = journal.then(journal::Journal::connect).flatten();
        let stderr_is_journal = journal.is_some() && stderr_is_journal();
        let stderr = (!stderr_is_journal).then(|| {
            tracing_subscriber::fmt::layer()
                .with_writer(std::io::stderr)
                .log_internal_errors(false)
                .event_format(Line)
                .with_filter(tracing_subscriber::filter::filter_fn(|entry| {
                    entry.target() != JOURNAL_ONLY
                }))
        });
        // Libraries stay silent at every level: their entries can hold
        // credentials, and their errors reach us as values.
        let ours = |level| Targets::new().with_target(env!("CARGO_CRATE_NAME"), level);
        tracing_subscriber::registry()
            .with(journal.with_filter(ours(level)))
            .with(stderr.with_filter(ours(level)))
            .with(steps::Counter.with_filter(ours(Level::INFO)))
            .init();
        Self { stderr_is_journal }
    }

    pub fn is_under_systemd(&self) -> bool {
        self.stderr_is_journal
    }

    /// Reports the error that ends the command.
    pub fn fatal(&self, error: &anyhow::Error) {
        use std::io::Write;
        let text = proxy::mask(&format!("{error:#}")).into_owned();
        if self.stderr_is_journal {
            // `systemctl status` shows the message alone, so it carries the cause.
            tracing::error!(step = "failed", error = text, "failed: {text}");
        } else {
            tracing::error!(target: JOURNAL_ONLY, step = "failed", error = text, "failed: {text}");
            let _ = writeln!(std::io::stderr(), "gpu-node-agent: {text}");
        }
    }
}

/// Children inherit `JOURNAL_STREAM` even when their stderr is redirected, as
/// it is under cloud-init, so the stream itself has to be compared.
fn stderr_is_journal() -> bool {
    let Ok(stream) = std::env::var("JOURNAL_STREAM") else {
        return false;
    };
    fstat(std::io::stderr().as_fd())
        .is_ok_and(|stat| stream == format!("{}:{}", stat.st_dev, stat.st_ino))
}

/// `10:00:05.123 warning: message key=value`
struct Line;

impl<S, N> FormatEvent<S, N> for Line
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let level = match *event.metadata().level() {
            Level::ERROR => "error: ",
            Level::WARN => "warning: ",
            Level::INFO => "",
            _ => "debug: ",
        };
        let time = jiff::Timestamp::now().strftime("%H:%M:%S%.3f");
        let mut fields = String::new();
        context.format_fields(Writer::new(&mut fields), event)?;
        writeln!(writer, "{time} {level}{}", proxy::mask(&fields))
    }
}
