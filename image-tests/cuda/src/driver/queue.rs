//! Work that was accepted and has not run. It runs only when the host waits for it.

use std::mem;

use super::{Driver, Handle};
use crate::Fault;
use crate::code::*;
use crate::interpret::{self, Hardware, Launch};
use crate::random::draw;

const NANOSECONDS_PER_INSTRUCTION: u64 = 10;
const SMALLEST_CORRUPT_COPY: usize = 4096;

pub enum Work {
    Kernel(Launch),
    Fill {
        to: u64,
        bytes: usize,
        value: u8,
    },
    Upload {
        to: u64,
        data: Vec<u8>,
    },
    PeerCopy {
        to: u64,
        from: u64,
        bytes: usize,
        ends: [usize; 2],
    },
    Record(Handle),
}

pub struct Job {
    number: u64,
    /// It follows all earlier work of these devices, and precedes all later work.
    devices: Vec<usize>,
    issued: u64,
    work: Work,
}

impl Driver {
    /// Returns the job's number.
    pub(super) fn submit(&mut self, devices: &[usize], work: Work) -> u64 {
        self.next_job += 1;
        self.queue.push(Job {
            number: self.next_job,
            devices: devices.to_vec(),
            issued: self.clock,
            work,
        });
        self.next_job
    }

    pub fn synchronise(&mut self, device: usize) -> Answer {
        self.wait(device, u64::MAX)
    }

    /// Runs the device's jobs up to number `last`, and only those of other devices that they follow.
    pub(super) fn wait(&mut self, device: usize, last: u64) -> Answer {
        let mut awaited = vec![false; self.devices.len()];
        awaited[device] = true;
        let mut due = Vec::new();
        for job in mem::take(&mut self.queue).into_iter().rev() {
            if job.number <= last && job.devices.iter().any(|&one| awaited[one]) {
                job.devices.iter().for_each(|&one| awaited[one] = true);
                due.push(job);
            } else {
                self.queue.push(job);
            }
        }
        self.queue.reverse();
        for job in due.iter().rev() {
            if let Err(code) = self.run(job) {
                for &one in &job.devices {
                    self.devices[one].failure = Some(code);
                }
            }
        }
        self.clock = self.clock.max(self.devices[device].clock);
        self.devices[device].failure.map_or(Ok(()), Err)
    }

    fn run(&mut self, job: &Job) -> Answer {
        let mut start = job.issued;
        for &device in &job.devices {
            self.devices[device].failure.map_or(Ok(()), Err)?;
            start = start.max(self.devices[device].clock);
        }
        let end = start + self.perform(job, start)?;
        job.devices
            .iter()
            .for_each(|&device| self.devices[device].clock = end);
        Ok(())
    }

    /// Returns the nanoseconds that the work took.
    fn perform(&mut self, job: &Job, start: u64) -> Answer<u64> {
        let device = job.devices[0];
        let workers = match &job.work {
            Work::PeerCopy { ends, .. } => ends.as_slice(),
            _ => &job.devices,
        };
        let gpus = || workers.iter().map(|&worker| &self.devices[worker].gpu);
        let has = |fault| gpus().any(|gpu| gpu.has(&fault));
        let slowdown = gpus().map(|gpu| gpu.slowdown).max().unwrap_or(1);
        // Each job gets its own, so that the errors of a copy there and back do not cancel.
        let chance = draw(self.seed, job.number);
        let time = match &job.work {
            Work::Record(event) => {
                self.stamp(device, *event, job.number, start);
                0
            }
            Work::Kernel(_) if has(Fault::HangingKernel) => return Err(NEVER),
            _ if has(Fault::ComputesNothing) => 0,
            Work::Kernel(launch) => {
                let hardware = Hardware {
                    gpu: &self.devices[device].gpu,
                    device,
                    peers: &self.devices[device].enabled_peers,
                    memory: &mut self.memory,
                    seed: self.seed,
                };
                interpret::run(launch, hardware, chance)? * NANOSECONDS_PER_INSTRUCTION
            }
            Work::Fill { to, bytes, value } => {
                self.memory
                    .fill(*to, *bytes, *value)
                    .ok_or(ILLEGAL_ADDRESS)?;
                *bytes as u64
            }
            Work::Upload { to, data } => {
                let damage = has(Fault::CorruptHostCopy).then_some(chance);
                self.deliver(*to, data.clone(), damage)?
            }
            Work::PeerCopy {
                to, from, bytes, ..
            } => {
                let damage = has(Fault::CorruptPeerCopy).then_some(chance);
                let mut data = vec![0; *bytes];
                self.memory.read(*from, &mut data).ok_or(ILLEGAL_ADDRESS)?;
                self.deliver(*to, data, damage)?
            }
        };
        Ok(time * u64::from(slowdown))
    }

    /// `damage` chooses a bit to flip.
    fn deliver(&mut self, to: u64, mut data: Vec<u8>, damage: Option<u64>) -> Answer<u64> {
        let bytes = data.len();
        if let Some(bit) = damage.filter(|_| bytes >= SMALLEST_CORRUPT_COPY) {
            data[(bit / 8) as usize % bytes] ^= 1 << (bit % 8);
        }
        self.memory.write(to, &data).ok_or(ILLEGAL_ADDRESS)?;
        Ok(bytes as u64)
    }
}
