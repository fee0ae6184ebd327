//! Allocations and copies. Each waits no more than NVIDIA's "API synchronization behavior" promises.

use super::queue::Work;
use super::{Driver, Handle};
use crate::Fault;
use crate::code::*;

impl Driver {
    pub fn free_bytes(&self, device: usize) -> u64 {
        self.memory.free_bytes(device)
    }

    pub fn allocate(&mut self, device: usize, bytes: usize) -> Answer<u64> {
        require(bytes > 0, INVALID_VALUE)?;
        self.memory.allocate(device, bytes as u64)
    }

    pub fn allocate_on_host(&mut self, device: usize, bytes: usize) -> Answer<u64> {
        require(bytes > 0, INVALID_VALUE)?;
        self.memory.allocate_on_host(device, bytes as u64)
    }

    pub fn free(&mut self, device: usize, address: u64, on_host: bool) -> Answer {
        if address == 0 {
            return Ok(());
        }
        let allocation = self.memory.find(address, 1).ok_or(INVALID_VALUE)?;
        require(
            allocation.start == address && allocation.is_on_host() == on_host,
            INVALID_VALUE,
        )?;
        require(allocation.device == device, INVALID_HANDLE)?;
        self.synchronise(device)?;
        self.memory.free(address);
        Ok(())
    }

    fn check_device_range(&self, device: usize, address: u64, bytes: usize) -> Answer {
        let allocation = self.memory.find(address, bytes).ok_or(INVALID_VALUE)?;
        require(!allocation.is_on_host(), INVALID_VALUE)?;
        require(allocation.device == device, INVALID_HANDLE)
    }

    /// Checks both ends of a copy to or from the host, before the host's is touched.
    pub fn check_copy(&self, device: usize, address: u64, host: u64, bytes: usize) -> Answer {
        self.check_device_range(device, address, bytes)?;
        let known = self.memory.find(host, 1);
        let fits = known.is_none_or(|pinned| pinned.is_on_host() && pinned.holds(host, bytes));
        require(host != 0 && fits, INVALID_VALUE)
    }

    pub fn fill(&mut self, device: usize, to: u64, bytes: usize, value: u8) -> Answer {
        if bytes > 0 {
            self.check_device_range(device, to, bytes)?;
            self.submit(&[device], Work::Fill { to, bytes, value });
        }
        Ok(())
    }

    /// The device must be idle. A copy from pageable memory returns once it is staged.
    pub fn upload(&mut self, device: usize, to: u64, data: &[u8]) -> Answer {
        self.submit(
            &[device],
            Work::Upload {
                to,
                data: data.to_vec(),
            },
        );
        match self.memory.find(data.as_ptr() as u64, 1) {
            Some(_) => self.synchronise(device),
            None => Ok(()),
        }
    }

    /// The device must be idle.
    pub fn download(&mut self, device: usize, from: u64, data: &mut [u8]) -> Answer {
        let state = &mut self.devices[device];
        if !state.gpu.has(&Fault::ComputesNothing) {
            self.memory.read(from, data).ok_or(INVALID_VALUE)?;
            self.clock += data.len() as u64 * u64::from(state.gpu.slowdown);
            state.clock = self.clock;
        }
        Ok(())
    }

    /// It needs no peer access, for the driver falls back on staging through the host.
    pub fn copy_between(
        &mut self,
        device: usize,
        (to, to_context): (u64, Handle),
        (from, from_context): (u64, Handle),
        bytes: usize,
    ) -> Answer {
        let ends = [self.usable(to_context)?, self.usable(from_context)?];
        if bytes > 0 {
            self.check_device_range(ends[0], to, bytes)?;
            self.check_device_range(ends[1], from, bytes)?;
            self.submit(
                &[device, ends[0], ends[1]],
                Work::PeerCopy {
                    to,
                    from,
                    bytes,
                    ends,
                },
            );
        }
        Ok(())
    }
}
