//! A file for each pod that listens, which says when it will be stopped. It is written before the
//! pod's signal, and needs neither the API server nor kubelet.

use std::collections::BTreeMap;

use anyhow::Result;
use jiff::Timestamp;
use serde_json::json;

use crate::cluster::PodList;
use crate::host::Root;
use crate::retry::Outage;

const FOLDER: &str = "/run/gpu-node-agent/notice/pods";

pub struct PodFiles {
    root: Root,
    /// By pod UID, the reason and the second.
    written: BTreeMap<String, (String, i64)>,
    outage: Outage,
}

fn path(uid: &str) -> String {
    format!("{FOLDER}/{}.json", uid.replace('/', "_"))
}

pub fn remove(root: &Root, uid: &str) -> Result<()> {
    root.remove(path(uid)).map(drop)
}

impl PodFiles {
    pub fn new(root: &Root) -> Self {
        Self {
            root: root.clone(),
            written: BTreeMap::new(),
            outage: Outage::new("write the pods' notice files"),
        }
    }

    /// `notices` are each pod's UID, reason and time. What was written for other pods is removed.
    pub fn write(&mut self, notices: Vec<(&str, String, Timestamp)>) {
        let mut earlier = std::mem::take(&mut self.written);
        for (uid, reason, time) in notices {
            let notice = (reason, time.as_second());
            if earlier.remove(uid).as_ref() != Some(&notice) {
                let content = json!({ "reason": notice.0, "deadline": format!("{time:.0}") });
                if let Err(error) =
                    self.root
                        .write_unsynced(path(uid), format!("{content:#}\n"), 0o644)
                {
                    self.outage.failed(error);
                    continue;
                }
            }
            self.written.insert(uid.into(), notice);
        }
        earlier.keys().for_each(|uid| self.remove(uid));
    }

    /// Removes what another process left, once its pod is gone or no longer told.
    pub fn sweep(&mut self, pods: &PodList) {
        let names = self.root.list(FOLDER).unwrap_or_default();
        for uid in names.iter().filter_map(|name| name.strip_suffix(".json")) {
            let is_told = pods
                .by_uid
                .get(uid)
                .is_some_and(|pod| pod.told && !pod.finished);
            if !is_told && !self.written.contains_key(uid) {
                self.remove(uid);
            }
        }
    }

    fn remove(&mut self, uid: &str) {
        if let Err(error) = remove(&self.root, uid) {
            self.outage.failed(error);
        }
    }
}
