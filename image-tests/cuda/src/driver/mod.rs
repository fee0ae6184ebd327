//! The driver's state in one process: devices, their primary contexts, and what those own.
//!
//! A device has one context, so the device's index stands for both.

mod copies;
mod events;
mod modules;
mod queue;
mod visible;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::{io, process};

use crate::code::*;
use crate::memory::Memory;
use crate::ptx::Kernel;
use crate::{Fault, Gpu, Machine};

pub type Handle = usize;

/// No small number is a handle, so an ordinal passed in place of one is refused.
const FIRST_CONTEXT: Handle = 0xc0_0000;
const FIRST_OBJECT: Handle = 0xd0_0000;

/// Every GPU has a T4's.
const COMPUTE_CAPABILITY: u32 = 75;
const MAX_THREADS: u32 = 1024;
const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
const MAX_SHARED_BYTES: u32 = 48 << 10;

struct Device {
    gpu: Gpu,
    retained: u32,
    /// A kernel's fault, which lasts as long as the process.
    failure: Option<Code>,
    /// The devices whose memory its kernels may reach.
    enabled_peers: Vec<usize>,
    /// When its last job ended, in virtual nanoseconds.
    clock: u64,
}

enum Object {
    /// Each kernel's name and handle.
    Module(Vec<(String, Handle)>),
    Function(Arc<Kernel>),
    Event(events::Event),
}

pub struct Driver {
    /// Whether `cuInit` has succeeded.
    pub initialised: bool,
    seed: u64,
    devices: Vec<Device>,
    memory: Memory,
    /// Each with the device that owns it.
    objects: HashMap<Handle, (usize, Object)>,
    next_object: Handle,
    queue: Vec<queue::Job>,
    next_job: u64,
    /// The host's virtual time, which passes only while it waits for a device.
    clock: u64,
}

/// The device of a context's handle. For any other number, an index that no device has.
pub fn device_of(context: Handle) -> usize {
    context.wrapping_sub(FIRST_CONTEXT)
}

pub fn unusable_scenario(error: io::Error) -> Code {
    eprintln!("bad CUDA scenario: {error}");
    UNKNOWN
}

impl Driver {
    pub fn new(scenario: &Path, visible: Option<&str>) -> Answer<Self> {
        let machine = Machine::read(scenario).map_err(unusable_scenario)?;
        let mut gpus = visible::select(&machine.gpus, visible)?;
        for gpu in &mut gpus {
            gpu.count_process(scenario).map_err(unusable_scenario)?;
        }
        let device = |gpu| Device {
            gpu,
            retained: 0,
            failure: None,
            enabled_peers: Vec::new(),
            clock: 0,
        };
        Ok(Self {
            initialised: false,
            seed: machine.seed,
            memory: Memory::new(&gpus, machine.seed),
            devices: gpus.into_iter().map(device).collect(),
            objects: HashMap::new(),
            next_object: FIRST_OBJECT,
            queue: Vec::new(),
            next_job: 0,
            clock: 0,
        })
    }

    /// Plays the faults that the devices a call concerns have for it.
    pub fn inject(&self, call: &str, concerns: impl Fn(usize) -> bool) -> Answer {
        let is_call = |name: &str| name == call || Some(name) == call.strip_suffix("_v2");
        let devices = (0..self.devices.len()).filter(|&device| concerns(device));
        for fault in devices.flat_map(|device| &self.devices[device].gpu.faults) {
            match fault {
                Fault::Error { function, code } if is_call(function) => return Err(*code),
                Fault::Hang { function } if is_call(function) => return Err(NEVER),
                Fault::Crash { function } if is_call(function) => process::abort(),
                _ => {}
            }
        }
        Ok(())
    }

    pub fn device_count(&self) -> usize {
        self.devices.len()
    }

    pub fn gpu(&self, device: usize) -> Answer<&Gpu> {
        Ok(&self.devices.get(device).ok_or(INVALID_DEVICE)?.gpu)
    }

    pub fn uuid(&self, device: usize) -> Answer<[u8; 16]> {
        let digits = self
            .gpu(device)?
            .uuid
            .chars()
            .filter_map(|digit| digit.to_digit(16));
        Ok(digits
            .fold(0, |uuid, digit| uuid << 4 | u128::from(digit))
            .to_be_bytes())
    }

    /// The numbers are those of `CUdevice_attribute`.
    pub fn attribute(&self, device: usize, attribute: u32) -> Answer<u32> {
        let gpu = self.gpu(device)?;
        Ok(match attribute {
            1 | 39 => MAX_THREADS,
            2..=4 => MAX_BLOCK[attribute as usize - 2],
            5..=7 => MAX_GRID[attribute as usize - 5],
            8 => MAX_SHARED_BYTES,
            10 => 32,
            16 => gpu.sms.len() as u32,
            // No time limit on kernels, not integrated, the default compute mode.
            17 | 18 | 20 => 0,
            // Mapped host memory, ECC, unified addressing.
            19 | 32 | 41 => 1,
            75 => COMPUTE_CAPABILITY / 10,
            76 => COMPUTE_CAPABILITY % 10,
            _ => return Err(INVALID_VALUE),
        })
    }

    pub fn retain(&mut self, device: usize) -> Answer<Handle> {
        let state = self.devices.get_mut(device).ok_or(INVALID_DEVICE)?;
        state.failure.map_or(Ok(()), Err)?;
        state.retained += 1;
        Ok(FIRST_CONTEXT + device)
    }

    pub fn release(&mut self, device: usize) -> Answer {
        let retained = self.devices.get(device).ok_or(INVALID_DEVICE)?.retained;
        require(retained > 0, INVALID_CONTEXT)?;
        if retained == 1 {
            require(self.synchronise(device) != Err(NEVER), NEVER)?;
            self.memory.free_all(device);
            self.objects.retain(|_, (owner, _)| *owner != device);
            self.devices[device].enabled_peers.clear();
            for other in &mut self.devices {
                other.enabled_peers.retain(|&peer| peer != device);
            }
        }
        self.devices[device].retained -= 1;
        Ok(())
    }

    /// The device of a context that can take work.
    pub fn usable(&self, context: Handle) -> Answer<usize> {
        let device = self
            .devices
            .get(device_of(context))
            .ok_or(INVALID_CONTEXT)?;
        require(device.retained > 0, CONTEXT_IS_DESTROYED)?;
        device.failure.map_or(Ok(device_of(context)), Err)
    }

    pub fn are_peers(&self, device: usize, peer: usize) -> Answer<bool> {
        let (one, other) = (self.gpu(device)?, self.gpu(peer)?);
        Ok(device != peer && one.peers && other.peers)
    }

    pub fn enable_peer(&mut self, device: usize, context: Handle) -> Answer {
        let peer = self.usable(context)?;
        require(peer != device, INVALID_CONTEXT)?;
        require(self.are_peers(device, peer)?, PEER_ACCESS_UNSUPPORTED)?;
        let enabled = &mut self.devices[device].enabled_peers;
        require(!enabled.contains(&peer), PEER_ACCESS_ALREADY_ENABLED)?;
        enabled.push(peer);
        Ok(())
    }

    fn add(&mut self, device: usize, object: Object) -> Handle {
        self.next_object += 1;
        self.objects.insert(self.next_object, (device, object));
        self.next_object
    }

    fn object(&mut self, device: usize, handle: Handle) -> Answer<&mut Object> {
        match self.objects.get_mut(&handle) {
            Some((owner, object)) if *owner == device => Ok(object),
            _ => Err(INVALID_HANDLE),
        }
    }
}
