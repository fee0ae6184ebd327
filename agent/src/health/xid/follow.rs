//! Keeps the ledger current. Events are counted where they are read, so a storm
//! fills no queue and wakes nobody.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{io, thread};

use tokio::sync::Notify;

use super::culprit::Culprits;
use super::{Culprit, Ledger, catch_up};
use crate::host::Root;
use crate::host::devices::kmsg::{self, KernelLog, Record};
use crate::host::devices::nvml;

#[derive(Clone)]
pub struct Follower(Arc<Shared>);

struct Shared {
    ledger: Mutex<Ledger>,
    culprits: Mutex<Culprits>,
    news: Notify,
    has_log: AtomicBool,
}

impl Follower {
    /// One that nothing feeds yet.
    pub fn new(ledger: Ledger) -> Self {
        Self(Arc::new(Shared {
            ledger: Mutex::new(ledger),
            culprits: Mutex::default(),
            news: Notify::new(),
            has_log: AtomicBool::new(true),
        }))
    }

    /// For a record that has just been logged. An older one's process ID may be another's by now.
    pub fn read(&self, root: &Root, record: &Record) {
        let names_a_pod = self.culprits().read(root, record);
        if self.ledger().read(record) || names_a_pod {
            self.0.news.notify_one();
        }
    }

    /// Returns once this boot's log has been read up to now.
    pub async fn start(root: &Root) -> Self {
        let (ledger, log) = catch_up(root).await;
        let follower = Self::new(ledger);
        let (reader, root) = (follower.clone(), root.clone());
        let started = log.and_then(|log| {
            thread::Builder::new()
                .name("kernel-log".into())
                .spawn(move || reader.give_up(&reader.follow(&root, log)))
        });
        if let Err(error) = started {
            follower.give_up(&error);
        }
        follower
    }

    fn follow(&self, root: &Root, mut log: KernelLog) -> io::Error {
        loop {
            let read = log.read(|record| self.read(root, &record));
            if let Err(error) = read.and_then(|()| log.wait()) {
                return error;
            }
        }
    }

    fn give_up(&self, error: &io::Error) {
        tracing::warn!(path = kmsg::PATH, %error, "cannot read the kernel log, so only NVML can report Xids");
        self.0.has_log.store(false, Ordering::Relaxed);
    }

    /// Counts NVML's events too, and keeps the GPUs open for as long as it is polled.
    pub async fn listen(&self, root: &Root) {
        let listened = nvml::listen(root, |event| {
            if self.ledger().hear(event) {
                self.0.news.notify_one();
            }
        });
        if let Err(error) = listened.await {
            tracing::debug!(%error, "cannot listen for NVML events");
        }
    }

    pub fn has_log(&self) -> bool {
        self.0.has_log.load(Ordering::Relaxed)
    }

    /// Waits for an event of a kind that the ledger did not have.
    pub async fn news(&self) {
        self.0.news.notified().await;
    }

    /// The Xids that have been put down to a pod since the last call.
    pub fn new_culprits(&self) -> Vec<Culprit> {
        self.culprits().take_new()
    }

    fn culprits(&self) -> MutexGuard<'_, Culprits> {
        self.0
            .culprits
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    pub fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.0.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
