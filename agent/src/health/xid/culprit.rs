//! Putting an Xid down to the pod whose process it names. That is done as the line is read,
//! since the process seldom outlives its Xid for long.

use std::collections::VecDeque;

use super::parse::{Kind, parse};
use crate::host::devices::kmsg::Record;
use crate::host::{Root, process};
use crate::settings::health::XidClass;

/// How many are remembered, so as not to tell of them again.
const LIMIT: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Culprit {
    pub pod_uid: String,
    pub pid: i32,
    pub code: u32,
    /// The GPU's PCI address.
    pub device: String,
    /// The built-in class.
    pub class: XidClass,
}

/// One for each pod, Xid and GPU, oldest first.
#[derive(Default)]
pub struct Culprits {
    known: VecDeque<Culprit>,
    untold: usize,
    /// The process, Xid and GPU of the last line, which a storm repeats.
    last: Option<(i32, u32, String)>,
}

impl Culprits {
    /// Says whether the record names a new one.
    pub fn read(&mut self, root: &Root, record: &Record) -> bool {
        let Some(culprit) = self.find(root, record) else {
            return false;
        };
        let is_same = |it: &Culprit| {
            (&it.pod_uid, it.code, &it.device) == (&culprit.pod_uid, culprit.code, &culprit.device)
        };
        if self.known.iter().any(is_same) {
            return false;
        }
        if self.known.len() == LIMIT {
            self.known.pop_front();
        }
        self.known.push_back(culprit);
        self.untold = LIMIT.min(self.untold + 1);
        true
    }

    fn find(&mut self, root: &Root, record: &Record) -> Option<Culprit> {
        let event = parse(&record.text).filter(|it| record.from_kernel && it.kind == Kind::Xid)?;
        let line = (event.pid()?, event.code?, event.device?);
        let (pid, code, device) =
            Some(line.clone()).filter(|_| self.last.replace(line) != self.last)?;
        Some(Culprit {
            pod_uid: process::pod_of(root, pid)?,
            pid,
            code,
            device,
            class: event.class,
        })
    }

    pub fn take_new(&mut self) -> Vec<Culprit> {
        let told = self.known.len() - std::mem::take(&mut self.untold);
        self.known.range(told..).cloned().collect()
    }
}
