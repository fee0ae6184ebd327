//! The scenario, and the files beside it in which processes leave their traces.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Machine {
    pub gpus: Vec<Gpu>,
    /// Chooses the garbage in fresh memory, the order of the SMs, and where a fault strikes.
    pub seed: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Gpu {
    /// `GPU-…` or, for a MIG instance, `MIG-…`.
    pub uuid: String,
    /// The values of `%smid`, which need not be contiguous.
    pub sms: Vec<u32>,
    pub memory_bytes: u64,
    /// Held by other processes, at the top of the memory.
    pub used_bytes: u64,
    /// Two GPUs are peers if both have this.
    pub peers: bool,
    /// Multiplies the times that events measure. 1 is normal.
    pub slowdown: u32,
    pub faults: Vec<Fault>,
    /// The faults show only in this many processes: the first to see this GPU
    /// after [`Machine::write`].
    pub faulty_processes: Option<u32>,
}

/// Where `sm` is `None`, every SM has the fault. A `function` may leave out its `_v2`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fault {
    /// One cell, by its physical byte address. Allocations take the lowest free range.
    StuckBit { address: u64, bit: u8, value: bool },
    /// This line of the physical address is stuck at 0.
    AliasedAddress { line: u8 },
    /// In one lane, every seventh `fma.f32` of a warp has its lowest bit flipped.
    WrongFloat { sm: Option<u32> },
    /// The same for `mul` and `mad`. Their `.wide` forms are spared: those compute
    /// addresses, and would end the kernel before it gave a wrong answer.
    WrongInteger { sm: Option<u32> },
    /// One element of each result of `wmma.mma` is too large by one.
    WrongTensor { sm: Option<u32> },
    /// A bit is flipped in each copy of 4 KiB or more from the host.
    CorruptHostCopy,
    /// The same for peer copies to or from this GPU.
    CorruptPeerCopy,
    /// The SM is counted, but never given a block.
    IdleSm { sm: u32 },
    /// The call returns this whenever it concerns this GPU. A call that names
    /// no device and needs no context concerns every visible GPU.
    Error { function: String, code: u32 },
    /// The call blocks for ever.
    Hang { function: String },
    /// No kernel ends, so whatever waits for one blocks for ever.
    HangingKernel,
    /// The call aborts the process.
    Crash { function: String },
    /// Launches, memsets and copies succeed and do nothing.
    ComputesNothing,
}

impl Gpu {
    /// A healthy GPU with 2 SMs, 256 KiB and no peers.
    pub fn new(uuid: &str) -> Self {
        Self {
            uuid: uuid.to_owned(),
            sms: vec![0, 1],
            memory_bytes: 256 << 10,
            used_bytes: 0,
            peers: false,
            slowdown: 1,
            faults: Vec::new(),
            faulty_processes: None,
        }
    }

    pub(crate) fn has(&self, fault: &Fault) -> bool {
        self.faults.contains(fault)
    }

    /// Counts this process among those that saw the GPU, and drops the faults if they have passed.
    pub(crate) fn count_process(&mut self, scenario: &Path) -> io::Result<()> {
        let Some(limit) = self.faulty_processes else {
            return Ok(());
        };
        let mut file = append_to(&beside(scenario, SEEN))?;
        file.lock()?;
        let mut seen = String::new();
        file.read_to_string(&mut seen)?;
        if seen.lines().filter(|uuid| *uuid == self.uuid).count() >= limit as usize {
            self.faults.clear();
        }
        file.write_all(format!("{}\n", self.uuid).as_bytes())
    }
}

const SEEN: &str = "seen";
const STARTS: &str = "starts";

impl Machine {
    /// Replaces the scenario atomically, and restarts the counts for [`Gpu::faulty_processes`].
    pub fn write(&self, path: &Path) -> io::Result<()> {
        let draft = beside(path, "draft");
        fs::write(&draft, serde_json::to_vec(self)?)?;
        fs::write(beside(path, SEEN), "")?;
        fs::rename(draft, path)
    }

    /// `CUDA_VISIBLE_DEVICES` at each `cuInit` so far, and an empty string where it was not set.
    pub fn starts(path: &Path) -> Vec<String> {
        let starts = fs::read_to_string(beside(path, STARTS)).unwrap_or_default();
        starts.lines().map(str::to_owned).collect()
    }

    pub(crate) fn read(path: &Path) -> io::Result<Self> {
        Ok(serde_json::from_slice(&fs::read(path)?)?)
    }

    pub(crate) fn note_start(path: &Path, visible: &str) -> io::Result<()> {
        // One write, so that the lines of processes that start together do not mix.
        append_to(&beside(path, STARTS))?.write_all(format!("{visible}\n").as_bytes())
    }
}

fn beside(scenario: &Path, extension: &str) -> PathBuf {
    scenario.with_added_extension(extension)
}

fn append_to(path: &Path) -> io::Result<File> {
    File::options()
        .read(true)
        .append(true)
        .create(true)
        .open(path)
}
