//! One GPU's context, its memory and its clock.

use std::ffi::c_void;
use std::ptr::null_mut;

use super::calls::*;
use super::{Error, Result};

/// Far more than any GPU has. It bounds what is allocated for each SM.
const SM_LIMIT: i32 = 4096;

/// It lasts until the process ends.
pub struct Context {
    driver: Driver,
    device: CUdevice,
    handle: CUcontext,
    events: [CUevent; 2],
    pub sms: u32,
}

/// Memory on a GPU.
pub struct Buffer<'a> {
    context: &'a Context,
    pub(super) address: CUdeviceptr,
    pub bytes: usize,
}

/// Memory on the host that a GPU can copy at full speed.
pub struct Pinned<'a> {
    context: &'a Context,
    words: &'a mut [u64],
}

/// A number for which any bits are a value.
pub trait Plain: Copy + Default {}
impl Plain for u16 {}
impl Plain for u32 {}
impl Plain for u64 {}
impl Plain for f32 {}

impl Driver {
    /// Whether any of so many visible GPUs can reach another. Asking needs no context, and
    /// starting one takes a good part of a second.
    pub fn has_peers(self, count: usize) -> Result<bool> {
        let devices = (0..count).map(|ordinal| self.device(ordinal));
        let devices = devices.collect::<Result<Vec<_>>>()?;
        for &device in &devices {
            for &peer in devices.iter().filter(|&&peer| peer != device) {
                if self.are_peers(device, peer)? {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    fn device(self, ordinal: usize) -> Result<CUdevice> {
        let mut device = 0;
        // SAFETY: it points to a local.
        unsafe { self.cuDeviceGet(&mut device, ordinal as i32) }?;
        Ok(device)
    }

    fn are_peers(self, device: CUdevice, peer: CUdevice) -> Result<bool> {
        let mut can = 0;
        // SAFETY: it points to a local.
        unsafe { self.cuDeviceCanAccessPeer(&mut can, device, peer) }?;
        Ok(can != 0)
    }
}

impl Context {
    /// Starts one on the visible GPU at `ordinal`, which has to be the one that NVML calls `uuid`.
    pub fn start(driver: Driver, ordinal: usize, uuid: &str) -> Result<Self> {
        let (device, mut seen, mut sms) = (driver.device(ordinal)?, CUuuid::default(), 0);
        let (mut handle, mut events) = (null_mut(), [null_mut(); 2]);
        // SAFETY: each pointer is to a local of the type that is written through it.
        unsafe {
            driver.cuDevicePrimaryCtxRetain(&mut handle, device)?;
            driver.cuCtxSetCurrent(handle)?;
            driver.cuDeviceGetUuid_v2(&mut seen, device)?;
            driver.cuDeviceGetAttribute(
                &mut sms,
                CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                device,
            )?;
            for event in &mut events {
                driver.cuEventCreate(event, 0)?;
            }
        }
        let seen = hex::encode(seen);
        if !uuid.replace('-', "").to_lowercase().ends_with(&seen) {
            return Err(Error::Nonsense(format!(
                "CUDA offers the GPU {seen} in place of {uuid}"
            )));
        }
        if !(1..=SM_LIMIT).contains(&sms) {
            return Err(Error::Nonsense(format!("CUDA says that it has {sms} SMs")));
        }
        Ok(Self {
            driver,
            device,
            handle,
            events,
            sms: sms as u32,
        })
    }

    /// The driver, with this context made the current one.
    pub(super) fn current(&self) -> Result<Driver> {
        // SAFETY: the context is never released.
        unsafe { self.driver.cuCtxSetCurrent(self.handle) }?;
        Ok(self.driver)
    }

    /// The free bytes, and all of them.
    pub fn memory(&self) -> Result<(usize, usize)> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: both point to locals.
        unsafe { self.current()?.cuMemGetInfo_v2(&mut free, &mut total) }?;
        Ok((free, total))
    }

    pub fn allocate(&self, bytes: usize) -> Result<Buffer<'_>> {
        let mut address = 0;
        // SAFETY: it points to a local.
        unsafe { self.current()?.cuMemAlloc_v2(&mut address, bytes) }?;
        Ok(Buffer {
            context: self,
            address,
            bytes,
        })
    }

    pub fn allocate_pinned(&self, words: usize) -> Result<Pinned<'_>> {
        let mut address = null_mut();
        // SAFETY: it points to a local.
        unsafe { self.current()?.cuMemAllocHost_v2(&mut address, words * 8) }?;
        let address = address.cast::<u64>();
        if address.is_null() || !address.is_aligned() {
            return Err(Error::Nonsense("CUDA gave no memory on the host".into()));
        }
        // SAFETY: the driver has given us that many words, until `Pinned` frees them.
        let words = unsafe {
            address.write_bytes(0, words);
            std::slice::from_raw_parts_mut(address, words)
        };
        Ok(Pinned {
            context: self,
            words,
        })
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: it takes no pointer.
        unsafe { self.current()?.cuCtxSynchronize() }
    }

    /// Waits for what `work` starts, and returns the seconds that it took by the GPU's own clock.
    pub fn time(&self, work: impl FnOnce() -> Result<()>) -> Result<f64> {
        let ([start, end], mut milliseconds) = (self.events, 0.0);
        // SAFETY: the event is this context's, and the null stream is its default one.
        unsafe { self.current()?.cuEventRecord(start, null_mut()) }?;
        work()?;
        let driver = self.current()?;
        // SAFETY: as above, and the time is written to a local.
        unsafe {
            driver.cuEventRecord(end, null_mut())?;
            driver.cuCtxSynchronize()?;
            driver.cuEventSynchronize(end)?;
            driver.cuEventElapsedTime(&mut milliseconds, start, end)?;
        }
        Ok(f64::from(milliseconds) / 1e3)
    }

    /// Lets this GPU reach the other's memory directly, and says whether it can.
    pub fn reach(&self, peer: &Self) -> Result<bool> {
        let driver = self.current()?;
        if !driver.are_peers(self.device, peer.device)? {
            return Ok(false);
        }
        let refusals = [
            code::PEER_ACCESS_UNSUPPORTED,
            code::TOO_MANY_PEERS,
            code::NOT_SUPPORTED,
        ];
        // SAFETY: the peer's context is never released.
        match unsafe { driver.cuCtxEnablePeerAccess(peer.handle, 0) } {
            Err(error) if error.code().is_some_and(|code| refusals.contains(&code)) => Ok(false),
            enabled => enabled.map(|()| true),
        }
    }
}

impl Buffer<'_> {
    pub fn clear(&self) -> Result<()> {
        // SAFETY: the range is this buffer's.
        unsafe {
            self.context
                .current()?
                .cuMemsetD8_v2(self.address, 0, self.bytes)
        }
    }

    pub fn write<T: Plain>(&self, values: &[T]) -> Result<()> {
        let (from, bytes) = (values.as_ptr().cast(), size_of_val(values).min(self.bytes));
        // SAFETY: both sides have that many bytes, and the host's have been read when it returns.
        unsafe {
            self.context
                .current()?
                .cuMemcpyHtoD_v2(self.address, from, bytes)
        }
    }

    pub fn read_into<T: Plain>(&self, values: &mut [T]) -> Result<()> {
        let (bytes, to) = (
            size_of_val(values).min(self.bytes),
            values.as_mut_ptr().cast(),
        );
        // SAFETY: both sides have that many bytes, and the copy is complete when it returns.
        unsafe {
            self.context
                .current()?
                .cuMemcpyDtoH_v2(to, self.address, bytes)
        }
    }

    pub fn read<T: Plain>(&self) -> Result<Vec<T>> {
        let mut values = vec![T::default(); self.bytes / size_of::<T>()];
        self.read_into(&mut values)?;
        Ok(values)
    }

    /// Starts a copy to another GPU.
    pub fn copy_to(&self, other: &Buffer) -> Result<()> {
        let (driver, bytes) = (self.context.current()?, self.bytes.min(other.bytes));
        let (from, to) = (self.context.handle, other.context.handle);
        // SAFETY: both buffers have that many bytes, each in its own context.
        unsafe { driver.cuMemcpyPeer(other.address, to, self.address, from, bytes) }
    }
}

impl Pinned<'_> {
    pub fn words(&mut self) -> &mut [u64] {
        self.words
    }
}

impl Drop for Buffer<'_> {
    fn drop(&mut self) {
        if let Ok(driver) = self.context.current() {
            // SAFETY: the address is ours, and the driver first waits for whatever uses it.
            let _ = unsafe { driver.cuMemFree_v2(self.address) };
        }
    }
}

impl Drop for Pinned<'_> {
    fn drop(&mut self) {
        if let Ok(driver) = self.context.current() {
            // SAFETY: the address is ours, and is not used again.
            let _ = unsafe { driver.cuMemFreeHost(self.words.as_mut_ptr().cast::<c_void>()) };
        }
    }
}
