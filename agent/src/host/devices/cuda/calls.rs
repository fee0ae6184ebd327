//! The driver's functions, types and constants, spelt as in `cuda.h`.

#![allow(non_camel_case_types, non_snake_case, clippy::too_many_arguments)]

use std::error::Error as _;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use libloading::Library;

use super::{Error, Result};

const LIBRARY_VARIABLE: &str = "GPU_NODE_AGENT_CUDA_LIBRARY";
const DEFAULT_LIBRARY: &str = "libcuda.so.1";

pub type CUresult = u32;
pub type CUdevice = c_int;
pub type CUdeviceptr = u64;
pub type CUuuid = [u8; 16];
pub type CUdevice_attribute = u32;
pub type CUjit_option = u32;
pub type CUcontext = *mut c_void;
pub type CUmodule = *mut c_void;
pub type CUfunction = *mut c_void;
pub type CUevent = *mut c_void;
pub type CUstream = *mut c_void;

pub const CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: u32 = 16;
pub const CU_JIT_ERROR_LOG_BUFFER: u32 = 5;
pub const CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES: u32 = 6;

/// Each follows `CUDA_ERROR_`.
pub mod code {
    pub const OUT_OF_MEMORY: u32 = 2;
    pub const DEVICE_UNAVAILABLE: u32 = 46;
    pub const ECC_UNCORRECTABLE: u32 = 214;
    pub const PEER_ACCESS_UNSUPPORTED: u32 = 217;
    pub const NVLINK_UNCORRECTABLE: u32 = 220;
    pub const TOO_MANY_PEERS: u32 = 711;
    pub const NOT_SUPPORTED: u32 = 801;
    pub const SYSTEM_NOT_READY: u32 = 802;
    pub const SYSTEM_DRIVER_MISMATCH: u32 = 803;
    pub const COMPAT_NOT_SUPPORTED_ON_DEVICE: u32 = 804;
    /// Newer than the header that the tests have.
    pub const FABRIC_NOT_READY: u32 = 919;
}

/// The library stays loaded until the process ends, since it starts threads of its own.
#[derive(Clone, Copy)]
pub struct Driver(&'static Library);

macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        impl Driver {$(
            pub(super) unsafe fn $name(self, $($argument: $type),*) -> Result<()> {
                let name = stringify!($name);
                // SAFETY: a test holds this signature to `cuda.h`, and the caller vouches for the arguments.
                let code = unsafe {
                    self.function::<unsafe extern "C" fn($($type),*) -> CUresult>(name)?($($argument),*)
                };
                self.outcome(name, code)
            }
        )*}
    };
}

// Where a name has a `_v2`, the plain one still resolves, to a call with 32-bit sizes.
functions! {
    cuInit(flags: c_uint);
    cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    cuDeviceGetUuid_v2(uuid: *mut CUuuid, device: CUdevice);
    cuDeviceGetAttribute(value: *mut c_int, attribute: CUdevice_attribute, device: CUdevice);
    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    cuCtxSetCurrent(context: CUcontext);
    cuCtxSynchronize();
    cuModuleLoadDataEx(module: *mut CUmodule, image: *const c_void, count: c_uint, options: *mut CUjit_option, values: *mut *mut c_void);
    cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    cuLaunchKernel(function: CUfunction, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, block_x: c_uint, block_y: c_uint, block_z: c_uint, shared_bytes: c_uint, stream: CUstream, parameters: *mut *mut c_void, extra: *mut *mut c_void);
    cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    cuMemAlloc_v2(address: *mut CUdeviceptr, bytes: usize);
    cuMemFree_v2(address: CUdeviceptr);
    cuMemAllocHost_v2(address: *mut *mut c_void, bytes: usize);
    cuMemFreeHost(address: *mut c_void);
    cuMemsetD8_v2(address: CUdeviceptr, value: u8, bytes: usize);
    cuMemcpyHtoD_v2(to: CUdeviceptr, from: *const c_void, bytes: usize);
    cuMemcpyDtoH_v2(to: *mut c_void, from: CUdeviceptr, bytes: usize);
    cuEventCreate(event: *mut CUevent, flags: c_uint);
    cuEventRecord(event: CUevent, stream: CUstream);
    cuEventSynchronize(event: CUevent);
    cuEventElapsedTime(milliseconds: *mut f32, start: CUevent, end: CUevent);
    cuDeviceCanAccessPeer(can: *mut c_int, device: CUdevice, peer: CUdevice);
    cuCtxEnablePeerAccess(peer: CUcontext, flags: c_uint);
    cuMemcpyPeer(to: CUdeviceptr, to_context: CUcontext, from: CUdeviceptr, from_context: CUcontext, bytes: usize);
}

impl Driver {
    /// Loads the library and starts it, for the GPUs in `CUDA_VISIBLE_DEVICES`.
    pub fn start() -> Result<Self> {
        let path = std::env::var_os(LIBRARY_VARIABLE).filter(|path| !path.is_empty());
        // SAFETY: this is the machine's own driver, or the one that the caller named.
        let library = unsafe { Library::new(path.unwrap_or(DEFAULT_LIBRARY.into())) };
        let driver = Self(Box::leak(Box::new(library.map_err(no_library)?)));
        // SAFETY: it takes no pointer.
        unsafe { driver.cuInit(0) }?;
        Ok(driver)
    }

    unsafe fn function<F: Copy>(self, name: &str) -> Result<F> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        let symbol = unsafe { self.0.get::<F>(name.as_bytes()) };
        symbol.map(|symbol| *symbol).map_err(no_library)
    }

    fn outcome(self, function: &str, code: CUresult) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        Err(Error::Call {
            function: function.into(),
            code,
            detail: self
                .name_of(code)
                .map(|name| format!(" ({name})"))
                .unwrap_or_default(),
        })
    }

    fn name_of(self, code: CUresult) -> Option<String> {
        type GetErrorName = unsafe extern "C" fn(CUresult, *mut *const c_char) -> CUresult;
        let mut name = std::ptr::null();
        // SAFETY: the driver points `name` at a constant string, or leaves it null.
        unsafe {
            self.function::<GetErrorName>("cuGetErrorName").ok()?(code, &mut name);
            (!name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy().into())
        }
    }
}

fn no_library(error: libloading::Error) -> Error {
    Error::NoLibrary(
        error
            .source()
            .map_or(error.to_string(), ToString::to_string),
    )
}
