//! What AWS support asks for about a condemned node. It outlives a reboot, which clears the fault.

use std::fs;
use std::io::Read;

use anyhow::{Context, Result};
use flate2::read::MultiGzDecoder;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Board, Check};
use crate::host::Root;
use crate::host::devices::nvidia::bug_report;

const FOLDER: &str = "/var/lib/gpu-node-agent/evidence";
const RECORD: &str = "evidence.json";
const RECORD_LIMIT: u64 = 8 << 20;
const UNPACKED_LIMIT: u64 = 128 << 20;
/// How many condemnations are kept.
const KEPT: usize = 3;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Evidence {
    pub condemned_at: Timestamp,
    pub fault: Check,
    pub findings: Vec<Check>,
    pub instance_type: Option<String>,
    pub driver_version: Option<String>,
    /// Those that have since been lost too.
    pub gpus: Vec<Board>,
    /// Each Xid and SXid of this boot.
    pub kernel_log: Vec<String>,
    /// Whether a check has had its chance to name them.
    #[serde(skip)]
    pub knows_gpus: bool,
}

/// How far the evidence of one condemnation has come.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    pub bug_report_tries: u32,
    /// What came of `nvidia-bug-report.sh`, once that is known.
    pub bug_report: Option<String>,
}

impl Evidence {
    pub fn folder(&self) -> String {
        format!(
            "{FOLDER}/{}",
            self.condemned_at.strftime("%Y%m%dT%H%M%S%.3fZ")
        )
    }

    /// `None` if nothing of this condemnation has been kept.
    pub fn progress(&self, root: &Root) -> Option<Progress> {
        let record = root.read(format!("{}/{RECORD}", self.folder()), RECORD_LIMIT);
        serde_json::from_slice(&record.ok()??).ok()
    }

    /// Also drops the oldest condemnations.
    pub fn save(&self, root: &Root, progress: &Progress) -> Result<()> {
        #[derive(Serialize)]
        struct Record<'a> {
            #[serde(flatten)]
            evidence: &'a Evidence,
            #[serde(flatten)]
            progress: &'a Progress,
        }
        let folder = self.folder();
        let names = root.list(FOLDER)?.into_iter();
        let others = names
            .map(|name| format!("{FOLDER}/{name}"))
            .filter(|it| *it != folder);
        for old in others.rev().skip(KEPT - 1) {
            // One that will not go is no reason to keep nothing new.
            let _ = fs::remove_dir_all(root.entry(old));
        }
        let record = serde_json::to_vec_pretty(&Record {
            evidence: self,
            progress,
        })?;
        root.write(format!("{folder}/{RECORD}"), record, 0o600)
            .map(drop)
    }

    /// "0000:53:00 has serial 1650000000001, …"
    pub fn serials(&self) -> String {
        let known = self
            .gpus
            .iter()
            .filter_map(|gpu| Some(format!("{} has serial {}", gpu.pci, gpu.serial.as_ref()?)));
        known.collect::<Vec<_>>().join(", ")
    }
}

/// Every file that has been kept, as text under a name such as `evidence/TIME/evidence.json`.
pub fn files(root: &Root) -> Vec<(String, Result<String>)> {
    let cases = match root.list(FOLDER) {
        Ok(cases) => cases,
        Err(error) => return vec![("evidence".into(), Err(error))],
    };
    let mut files = Vec::new();
    for case in cases.iter().rev().take(KEPT) {
        let packed = format!("{}.gz", bug_report::FILE);
        for (name, limit) in [
            (RECORD, RECORD_LIMIT),
            (bug_report::FILE, bug_report::SIZE_LIMIT),
            (&packed, bug_report::SIZE_LIMIT),
        ] {
            let content = root
                .read(format!("{FOLDER}/{case}/{name}"), limit)
                .transpose();
            let name = format!("evidence/{case}/{}", name.trim_end_matches(".gz"));
            files.extend(content.map(|content| (name, content.and_then(unpack))));
        }
    }
    files
}

/// A report that was cut short gives what it has.
fn unpack(content: Vec<u8>) -> Result<String> {
    if !content.starts_with(&[0x1f, 0x8b]) {
        return Ok(String::from_utf8_lossy(&content).into_owned());
    }
    let mut text = Vec::new();
    let read = MultiGzDecoder::new(&content[..])
        .take(UNPACKED_LIMIT)
        .read_to_end(&mut text);
    if text.is_empty() {
        read.context("the report is damaged")?;
    }
    Ok(String::from_utf8_lossy(&text).into_owned())
}
