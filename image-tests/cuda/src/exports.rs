//! The C functions, as `cuda.h` declares them.
//!
//! An output pointer is declared as `Option<&mut T>` and a handle as `usize`,
//! which both have a pointer's ABI.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::path::Path;
use std::sync::Mutex;
use std::{env, ptr, slice, thread};

use crate::code::{self, *};
use crate::driver::{Driver, Handle, device_of, unusable_scenario};
use crate::interpret::Launch;
use crate::{Machine, SCENARIO_VARIABLE};

type Out<'a, T> = Option<&'a mut T>;

const VERSION: c_int = 12090;

/// What the first `cuInit` found. A second finds the same.
static DRIVER: Mutex<Option<Answer<Driver>>> = Mutex::new(None);

thread_local! {
    static CURRENT: Cell<Handle> = const { Cell::new(0) };
}

fn locked(answer: impl FnOnce(&mut Option<Answer<Driver>>) -> Answer) -> Code {
    let answer = answer(&mut DRIVER.lock().expect("a panic in a C function aborts"));
    if answer == Err(NEVER) {
        loop {
            thread::park();
        }
    }
    answer.err().unwrap_or(SUCCESS)
}

/// A call that concerns these devices or, given none, all of them.
fn call(name: &str, devices: &[usize], answer: impl FnOnce(&mut Driver) -> Answer) -> Code {
    locked(|state| match state {
        Some(Ok(driver)) if driver.initialised => {
            driver.inject(name, |device| {
                devices.is_empty() || devices.contains(&device)
            })?;
            answer(driver)
        }
        _ => Err(NOT_INITIALIZED),
    })
}

/// A call that needs a current context, and gets its device.
fn in_context(name: &str, answer: impl FnOnce(&mut Driver, usize) -> Answer) -> Code {
    among(name, &[], answer)
}

/// The same, for a call that concerns other contexts too.
fn among(name: &str, others: &[Handle], answer: impl FnOnce(&mut Driver, usize) -> Answer) -> Code {
    let current = CURRENT.get();
    let devices: Vec<_> = [current]
        .iter()
        .chain(others)
        .map(|&one| device_of(one))
        .collect();
    call(name, &devices, |driver| {
        let device = driver.usable(current)?;
        answer(driver, device)
    })
}

fn give<T>(out: Out<T>, value: impl FnOnce() -> Answer<T>) -> Answer {
    let out = out.ok_or(INVALID_VALUE)?;
    *out = value()?;
    Ok(())
}

/// Only the default stream exists, under its three names.
fn check_stream(stream: Handle) -> Answer {
    require(stream <= 2, INVALID_HANDLE)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuInit(flags: c_uint) -> Code {
    locked(|state| {
        let scenario = env::var_os(SCENARIO_VARIABLE).ok_or(NO_DEVICE)?;
        let scenario = Path::new(&scenario);
        let visible = env::var("CUDA_VISIBLE_DEVICES").ok();
        Machine::note_start(scenario, visible.as_deref().unwrap_or_default())
            .map_err(unusable_scenario)?;
        require(flags == 0, INVALID_VALUE)?;
        let found = state.get_or_insert_with(|| Driver::new(scenario, visible.as_deref()));
        let driver = found.as_mut().map_err(|code| *code)?;
        driver.inject("cuInit", |_| true)?;
        driver.initialised = true;
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDriverGetVersion(version: Out<c_int>) -> Code {
    locked(|state| {
        if let Some(Ok(driver)) = state {
            driver.inject("cuDriverGetVersion", |_| true)?;
        }
        give(version, || Ok(VERSION))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGetErrorName(error: Code, name: Out<*const c_char>) -> Code {
    locked(|state| {
        let name = name.ok_or(INVALID_VALUE)?;
        *name = ptr::null();
        if let Some(Ok(driver)) = state {
            driver.inject("cuGetErrorName", |_| true)?;
        }
        *name = code::name(error).ok_or(INVALID_VALUE)?.as_ptr().cast();
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetCount(count: Out<c_int>) -> Code {
    call("cuDeviceGetCount", &[], |driver| {
        give(count, || Ok(driver.device_count() as c_int))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGet(device: Out<c_int>, ordinal: c_int) -> Code {
    call("cuDeviceGet", &[ordinal as usize], |driver| {
        give(device, || driver.gpu(ordinal as usize).map(|_| ordinal))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetUuid_v2(uuid: Out<[u8; 16]>, device: c_int) -> Code {
    let device = device as usize;
    call("cuDeviceGetUuid_v2", &[device], |driver| {
        give(uuid, || driver.uuid(device))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetAttribute(
    value: Out<c_int>,
    attribute: c_uint,
    device: c_int,
) -> Code {
    let device = device as usize;
    call("cuDeviceGetAttribute", &[device], |driver| {
        give(value, || Ok(driver.attribute(device, attribute)? as c_int))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxRetain(context: Out<Handle>, device: c_int) -> Code {
    let device = device as usize;
    call("cuDevicePrimaryCtxRetain", &[device], |driver| {
        give(context, || driver.retain(device))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxRelease_v2(device: c_int) -> Code {
    let device = device as usize;
    call("cuDevicePrimaryCtxRelease_v2", &[device], |driver| {
        driver.release(device)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxSetCurrent(context: Handle) -> Code {
    let device = device_of(context);
    call("cuCtxSetCurrent", &[device], |driver| {
        require(
            context == 0 || device < driver.device_count(),
            INVALID_CONTEXT,
        )?;
        CURRENT.set(context);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxSynchronize() -> Code {
    in_context("cuCtxSynchronize", Driver::synchronise)
}

/// # Safety
///
/// `image` ends in a NUL. `options` and `values` have `count` entries, and a
/// log's buffer has the size given for it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuModuleLoadDataEx(
    module: Out<Handle>,
    image: *const c_void,
    count: c_uint,
    options: *mut c_uint,
    values: *mut *mut c_void,
) -> Code {
    const INFO_LOG: c_uint = 3;
    const ERROR_LOG: c_uint = 5;
    const LAST_OPTION: c_uint = 33;
    in_context("cuModuleLoadDataEx", |driver, device| {
        require(module.is_some() && !image.is_null(), INVALID_VALUE)?;
        let (options, values): (&[_], &mut [_]) = if count == 0 {
            (&[], &mut [])
        } else {
            require(!options.is_null() && !values.is_null(), INVALID_VALUE)?;
            let count = count as usize;
            // SAFETY: the caller gives `count` of each.
            unsafe {
                (
                    slice::from_raw_parts(options, count),
                    slice::from_raw_parts_mut(values, count),
                )
            }
        };
        require(
            options.iter().all(|&option| option <= LAST_OPTION),
            INVALID_VALUE,
        )?;
        // SAFETY: the caller gives a string.
        let loaded = driver.load(
            device,
            &unsafe { CStr::from_ptr(image.cast()) }.to_string_lossy(),
        );
        let errors = loaded.as_ref().err().map_or("", |(_, log)| log);
        for (log, text) in [(INFO_LOG, ""), (ERROR_LOG, errors)] {
            let place = |wanted| options.iter().position(|&option| option == wanted);
            // The option after a buffer's is its size, held in the pointer itself.
            if let Some((buffer, size)) = place(log).zip(place(log + 1))
                && let Some(room) = (values[size] as c_uint).checked_sub(1)
                && !values[buffer].is_null()
            {
                let length = text.len().min(room as usize);
                let buffer = values[buffer].cast::<u8>();
                // SAFETY: the text and its NUL are no longer than the size that the caller gave.
                unsafe {
                    buffer.copy_from(text.as_ptr(), length);
                    buffer.add(length).write(0);
                }
                values[size] = ptr::without_provenance_mut(length);
            }
        }
        give(module, || loaded.map_err(|(code, _)| code))
    })
}

/// # Safety
///
/// `name` ends in a NUL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuModuleGetFunction(
    function: Out<Handle>,
    module: Handle,
    name: *const c_char,
) -> Code {
    in_context("cuModuleGetFunction", |driver, device| {
        require(!name.is_null(), INVALID_VALUE)?;
        // SAFETY: the caller gives a string.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        give(function, || driver.function(device, module, &name))
    })
}

/// # Safety
///
/// `parameters` has a pointer for each of the kernel's, to a value of its size.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuLaunchKernel(
    function: Handle,
    grid_x: c_uint,
    grid_y: c_uint,
    grid_z: c_uint,
    block_x: c_uint,
    block_y: c_uint,
    block_z: c_uint,
    shared_bytes: c_uint,
    stream: Handle,
    parameters: *mut *mut c_void,
    extra: *mut *mut c_void,
) -> Code {
    in_context("cuLaunchKernel", |driver, device| {
        let kernel = driver.kernel(device, function)?;
        check_stream(stream)?;
        require(
            extra.is_null(),
            if parameters.is_null() {
                NOT_SUPPORTED
            } else {
                INVALID_VALUE
            },
        )?;
        require(
            !parameters.is_null() || kernel.parameters.is_empty(),
            INVALID_VALUE,
        )?;
        let mut arguments = Vec::new();
        for (index, parameter) in kernel.parameters.iter().enumerate() {
            // SAFETY: the caller gives a pointer for each parameter.
            let value = unsafe { *parameters.add(index) };
            require(!value.is_null(), INVALID_VALUE)?;
            // SAFETY: it points to a value of the parameter's size.
            arguments.push(
                unsafe { slice::from_raw_parts(value.cast::<u8>(), parameter.bytes) }.to_vec(),
            );
        }
        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        driver.launch(
            device,
            Launch {
                kernel,
                grid,
                block,
                arguments,
            },
            shared_bytes,
        )
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) -> Code {
    in_context("cuMemGetInfo_v2", |driver, device| {
        give(free, || Ok(driver.free_bytes(device) as usize))?;
        give(total, || Ok(driver.gpu(device)?.memory_bytes as usize))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAlloc_v2(address: Out<u64>, bytes: usize) -> Code {
    in_context("cuMemAlloc_v2", |driver, device| {
        give(address, || driver.allocate(device, bytes))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFree_v2(address: u64) -> Code {
    in_context("cuMemFree_v2", |driver, device| {
        driver.free(device, address, false)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAllocHost_v2(pointer: Out<*mut c_void>, bytes: usize) -> Code {
    in_context("cuMemAllocHost_v2", |driver, device| {
        give(pointer, || {
            Ok(driver.allocate_on_host(device, bytes)? as *mut c_void)
        })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFreeHost(pointer: *mut c_void) -> Code {
    in_context("cuMemFreeHost", |driver, device| {
        driver.free(device, pointer as u64, true)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemsetD8_v2(to: u64, value: u8, bytes: usize) -> Code {
    in_context("cuMemsetD8_v2", |driver, device| {
        driver.fill(device, to, bytes, value)
    })
}

/// # Safety
///
/// `from` points to that many bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyHtoD_v2(to: u64, from: *const c_void, bytes: usize) -> Code {
    in_context("cuMemcpyHtoD_v2", |driver, device| {
        if bytes == 0 {
            return Ok(());
        }
        driver.check_copy(device, to, from as u64, bytes)?;
        driver.synchronise(device)?;
        // SAFETY: the caller gives the bytes, and no kernel is left to write to them.
        driver.upload(device, to, unsafe {
            slice::from_raw_parts(from.cast(), bytes)
        })
    })
}

/// # Safety
///
/// `to` has room for that many bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyDtoH_v2(to: *mut c_void, from: u64, bytes: usize) -> Code {
    in_context("cuMemcpyDtoH_v2", |driver, device| {
        if bytes == 0 {
            return Ok(());
        }
        driver.check_copy(device, from, to as u64, bytes)?;
        driver.synchronise(device)?;
        // SAFETY: the caller gives the room, and no kernel is left to use it.
        driver.download(device, from, unsafe {
            slice::from_raw_parts_mut(to.cast(), bytes)
        })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventCreate(event: Out<Handle>, flags: c_uint) -> Code {
    in_context("cuEventCreate", |driver, device| {
        give(event, || driver.create_event(device, flags))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventRecord(event: Handle, stream: Handle) -> Code {
    in_context("cuEventRecord", |driver, device| {
        check_stream(stream)?;
        driver.record(device, event)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventSynchronize(event: Handle) -> Code {
    in_context("cuEventSynchronize", |driver, device| {
        driver.wait_for_event(device, event)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventElapsedTime(milliseconds: Out<f32>, start: Handle, end: Handle) -> Code {
    in_context("cuEventElapsedTime", |driver, device| {
        give(milliseconds, || driver.milliseconds(device, start, end))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceCanAccessPeer(can: Out<c_int>, device: c_int, peer: c_int) -> Code {
    let (device, peer) = (device as usize, peer as usize);
    call("cuDeviceCanAccessPeer", &[device, peer], |driver| {
        give(can, || driver.are_peers(device, peer).map(c_int::from))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxEnablePeerAccess(peer: Handle, flags: c_uint) -> Code {
    among("cuCtxEnablePeerAccess", &[peer], |driver, device| {
        require(flags == 0, INVALID_VALUE)?;
        driver.enable_peer(device, peer)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemcpyPeer(
    to: u64,
    to_context: Handle,
    from: u64,
    from_context: Handle,
    bytes: usize,
) -> Code {
    among(
        "cuMemcpyPeer",
        &[to_context, from_context],
        |driver, device| driver.copy_between(device, (to, to_context), (from, from_context), bytes),
    )
}
