//! The C functions. Each one reads the scenario afresh, so a test can change
//! the hardware under a running agent.
//!
//! An output pointer is declared as `&mut T`, which has a pointer's ABI: as
//! with the real library, the caller must pass a valid one.

#![allow(
    unsafe_code,
    reason = "it stands in for a C library, and takes its callers' pointers"
)]

mod events;
mod meters;
mod usage;

use std::ffi::{c_char, c_int};
use std::io::Write;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{env, fs, process, slice, thread};

use nvml_wrapper_sys::bindings::field_id::*;
use nvml_wrapper_sys::bindings::*;

use crate::code::*;
use crate::{Gpu, Machine, SCENARIO_VARIABLE};

/// A device handle: the GPU's index in the scenario, plus one. That of a MIG instance has the
/// instance's index, plus one, above [`MIG_SHIFT`].
type Handle = usize;
const MIG_SHIFT: u32 = 16;
type Answer = Result<(), nvmlReturn_t>;

/// Parsing it for every call would cost more than all that the benchmarks measure.
fn load() -> Option<Arc<Machine>> {
    type Parsed = (Vec<u8>, Arc<Machine>);
    static LAST: Mutex<Option<Parsed>> = Mutex::new(None);
    let text = fs::read(env::var_os(SCENARIO_VARIABLE)?).ok()?;
    let mut last = LAST.lock().ok()?;
    if last.as_ref().is_none_or(|(known, _)| *known != text) {
        let machine = serde_json::from_slice(&text)
            .inspect_err(|error| eprintln!("bad NVML scenario: {error}"))
            .ok()?;
        *last = Some((text, Arc::new(machine)));
    }
    last.as_ref().map(|(_, machine)| machine.clone())
}

fn call(function: &str, answer: impl FnOnce(&Machine) -> Answer) -> nvmlReturn_t {
    loop {
        let Some(machine) = load() else {
            return DRIVER_NOT_LOADED;
        };
        if machine.crash_in.as_deref() == Some(function) {
            process::abort();
        }
        if machine.hang_in.as_deref() != Some(function) {
            return answer(&machine).err().unwrap_or(SUCCESS);
        }
        thread::sleep(Duration::from_millis(200));
    }
}

fn on_gpu(function: &str, handle: Handle, answer: impl FnOnce(&Gpu) -> Answer) -> nvmlReturn_t {
    on_gpu_or_instance(function, handle, |gpu, instance| match instance {
        None => answer(gpu),
        Some(_) => Err(INVALID_ARGUMENT),
    })
}

fn on_gpu_or_instance(
    function: &str,
    handle: Handle,
    answer: impl FnOnce(&Gpu, Option<usize>) -> Answer,
) -> nvmlReturn_t {
    call(function, |machine| {
        let index = (handle % (1 << MIG_SHIFT)).wrapping_sub(1);
        let gpu = machine.gpus.get(index).ok_or(GPU_IS_LOST)?;
        let error = gpu.error.or(gpu.failing.get(function).copied());
        error.map_or_else(|| answer(gpu, (handle >> MIG_SHIFT).checked_sub(1)), Err)
    })
}

fn put<T>(place: &mut T, value: Option<T>) -> Answer {
    *place = value.ok_or(NOT_SUPPORTED)?;
    Ok(())
}

fn put_text(buffer: *mut c_char, length: u32, text: &str) -> Answer {
    if text.len() >= length as usize {
        return Err(INSUFFICIENT_SIZE);
    }
    // SAFETY: the caller's buffer holds `length` bytes, which is more than the text.
    unsafe {
        buffer.copy_from(text.as_ptr().cast(), text.len());
        buffer.add(text.len()).write(0);
    }
    Ok(())
}

/// Appends the caller's process ID to `SCENARIO.KIND`, for tests that count children.
fn note_caller(kind: &str) {
    let Ok(scenario) = env::var(SCENARIO_VARIABLE) else {
        return;
    };
    if let Ok(mut file) = fs::File::options()
        .create(true)
        .append(true)
        .open(format!("{scenario}.{kind}"))
    {
        let _ = file.write_all(format!("{}\n", process::id()).as_bytes());
    }
}

fn listed(machine: &Machine) -> impl Iterator<Item = Handle> {
    (1..)
        .zip(&machine.gpus)
        .filter(|(_, gpu)| !gpu.hidden)
        .map(|(handle, _)| handle)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlInit_v2() -> nvmlReturn_t {
    note_caller("callers");
    call("nvmlInit_v2", |machine| {
        match (&machine.driver, machine.init_error) {
            (_, Some(error)) => Err(error),
            (None, _) => Err(DRIVER_NOT_LOADED),
            (Some(driver), _) if driver.library_version != driver.module_version => {
                Err(VERSION_MISMATCH)
            }
            _ => Ok(()),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlShutdown() -> nvmlReturn_t {
    call("nvmlShutdown", |_| Ok(()))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlSystemGetDriverVersion(buffer: *mut c_char, length: u32) -> nvmlReturn_t {
    call("nvmlSystemGetDriverVersion", |machine| {
        let driver = machine.driver.as_ref().ok_or(DRIVER_NOT_LOADED)?;
        put_text(buffer, length, &driver.module_version)
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlSystemGetNVMLVersion(buffer: *mut c_char, length: u32) -> nvmlReturn_t {
    call("nvmlSystemGetNVMLVersion", |machine| {
        let driver = machine.driver.as_ref().ok_or(DRIVER_NOT_LOADED)?;
        put_text(buffer, length, &format!("13.{}", driver.library_version))
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetCount_v2(count: &mut u32) -> nvmlReturn_t {
    call("nvmlDeviceGetCount_v2", |machine| {
        put(count, Some(listed(machine).count() as u32))
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetHandleByIndex_v2(index: u32, device: &mut Handle) -> nvmlReturn_t {
    call("nvmlDeviceGetHandleByIndex_v2", |machine| {
        *device = listed(machine)
            .nth(index as usize)
            .ok_or(INVALID_ARGUMENT)?;
        machine.gpus[*device - 1].error.map_or(Ok(()), Err)
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetName(device: Handle, buffer: *mut c_char, length: u32) -> nvmlReturn_t {
    on_gpu_or_instance("nvmlDeviceGetName", device, |gpu, instance| {
        let profile = instance.map(|_| format!(" MIG 1g.{}gb", gpu.memory_mib.div_ceil(8 << 10)));
        put_text(
            buffer,
            length,
            &(gpu.name.clone() + &profile.unwrap_or_default()),
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetUUID(device: Handle, buffer: *mut c_char, length: u32) -> nvmlReturn_t {
    on_gpu_or_instance("nvmlDeviceGetUUID", device, |gpu, instance| {
        let uuid = instance.map_or_else(|| gpu.uuid(), |index| gpu.mig_uuid(index));
        put_text(buffer, length, &uuid)
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetSerial(
    device: Handle,
    buffer: *mut c_char,
    length: u32,
) -> nvmlReturn_t {
    on_gpu("nvmlDeviceGetSerial", device, |gpu| {
        put_text(buffer, length, &gpu.serial())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetPciInfo_v3(device: Handle, info: &mut nvmlPciInfo_t) -> nvmlReturn_t {
    on_gpu("nvmlDeviceGetPciInfo_v3", device, |gpu| {
        let mut parts = gpu
            .address
            .split([':', '.'])
            .map(|part| u32::from_str_radix(part, 16).ok());
        for place in [&mut info.domain, &mut info.bus, &mut info.device] {
            put(place, parts.next().flatten())?;
        }
        info.pciDeviceId = u32::from(gpu.pci_id) << 16 | 0x10de;
        let id = format!("0000{}", gpu.address.to_uppercase());
        put_text(info.busId.as_mut_ptr(), info.busId.len() as u32, &id)
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetTotalEccErrors(
    device: Handle,
    kind: u32,
    counter: u32,
    count: &mut u64,
) -> nvmlReturn_t {
    on_gpu("nvmlDeviceGetTotalEccErrors", device, |gpu| {
        let volatile = gpu.uncorrected_ecc.ok_or(NOT_SUPPORTED)?;
        *count = if kind != nvmlMemoryErrorType_enum_NVML_MEMORY_ERROR_TYPE_UNCORRECTED {
            // Corrected errors are part of a healthy GPU's life.
            17
        } else if counter == nvmlEccCounterType_enum_NVML_VOLATILE_ECC {
            volatile
        } else {
            volatile + gpu.lifetime_uncorrected_ecc
        };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetRetiredPages(
    device: Handle,
    cause: u32,
    count: &mut u32,
    _addresses: *mut u64,
) -> nvmlReturn_t {
    on_gpu("nvmlDeviceGetRetiredPages", device, |gpu| {
        let pages = gpu.retired_pages.as_ref().ok_or(NOT_SUPPORTED)?;
        let room = *count;
        let double_bit =
            cause == nvmlPageRetirementCause_enum_NVML_PAGE_RETIREMENT_CAUSE_DOUBLE_BIT_ECC_ERROR;
        *count = if double_bit {
            pages.double_bit
        } else {
            pages.single_bit
        };
        if *count > room {
            Err(INSUFFICIENT_SIZE)
        } else {
            Ok(())
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetRetiredPagesPendingStatus(
    device: Handle,
    pending: &mut u32,
) -> nvmlReturn_t {
    on_gpu("nvmlDeviceGetRetiredPagesPendingStatus", device, |gpu| {
        put(
            pending,
            gpu.retired_pages.as_ref().map(|pages| pages.pending.into()),
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetCurrentClocksThrottleReasons(
    device: Handle,
    reasons: &mut u64,
) -> nvmlReturn_t {
    on_gpu("nvmlDeviceGetCurrentClocksThrottleReasons", device, |gpu| {
        put(reasons, Some(gpu.clock_event_reasons))
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMigMode(
    device: Handle,
    current: &mut u32,
    pending: &mut u32,
) -> nvmlReturn_t {
    on_gpu("nvmlDeviceGetMigMode", device, |gpu| {
        put(current, gpu.mig.map(u32::from))?;
        put(pending, gpu.mig.map(u32::from))
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetNvLinkState(
    device: Handle,
    link: u32,
    active: &mut u32,
) -> nvmlReturn_t {
    on_gpu("nvmlDeviceGetNvLinkState", device, |gpu| {
        put(active, gpu.links.get(link as usize).map(|&up| up.into()))
    })
}

fn field(gpu: &Gpu, id: u32) -> Option<u32> {
    let remap = gpu.remap.as_ref().filter(|_| gpu.mig != Some(true));
    match id {
        NVML_FI_DEV_NVLINK_LINK_COUNT => Some(gpu.links.len() as u32).filter(|&count| count > 0),
        NVML_FI_DEV_MEMORY_TEMP => gpu.mig.map(|_| 35 + gpu.load.percent / 2),
        NVML_FI_DEV_REMAPPED_COR => remap.map(|_| 0),
        NVML_FI_DEV_REMAPPED_UNC => remap.map(|remap| remap.rows),
        NVML_FI_DEV_REMAPPED_PENDING => remap.map(|remap| remap.pending.into()),
        NVML_FI_DEV_REMAPPED_FAILURE => remap.map(|remap| remap.failed.into()),
        NVML_FI_DEV_GET_GPU_RECOVERY_ACTION => gpu.recovery_action,
        NVML_FI_DEV_PCIE_REPLAY_COUNTER => gpu.pcie_replays,
        _ => None,
    }
}

/// `scope` is a link, or all of them. The fields older than that convention are totals.
fn link_errors(gpu: &Gpu, id: u32, scope: u32) -> Result<u64, nvmlReturn_t> {
    let is_total = scope == u32::MAX || id <= NVML_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL;
    if !is_total && scope as usize >= gpu.links.len() {
        return Err(INVALID_ARGUMENT);
    }
    let counts = gpu.link_errors.iter();
    let counts = counts.filter(|(field, link, _)| *field == id && (is_total || *link == scope));
    Ok(counts.map(|(.., count)| count).sum())
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetPcieReplayCounter(device: Handle, count: &mut u32) -> nvmlReturn_t {
    on_gpu("nvmlDeviceGetPcieReplayCounter", device, |gpu| {
        put(count, gpu.pcie_replays)
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMaxPcieLinkGeneration(
    device: Handle,
    generation: &mut u32,
) -> nvmlReturn_t {
    on_gpu("nvmlDeviceGetMaxPcieLinkGeneration", device, |_| {
        put(generation, Some(4))
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMaxPcieLinkWidth(device: Handle, lanes: &mut u32) -> nvmlReturn_t {
    on_gpu("nvmlDeviceGetMaxPcieLinkWidth", device, |_| {
        put(lanes, Some(16))
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetFieldValues(
    device: Handle,
    count: c_int,
    values: *mut nvmlFieldValue_t,
) -> nvmlReturn_t {
    on_gpu("nvmlDeviceGetFieldValues", device, |gpu| {
        // SAFETY: the caller passes an array of `count` values.
        for value in unsafe { slice::from_raw_parts_mut(values, count as usize) } {
            let count = match value.fieldId {
                id if gpu.link_error_fields.contains(&id) => {
                    Some(link_errors(gpu, id, value.scopeId))
                }
                NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX | NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX => {
                    Some(meters::link_traffic(gpu, value.scopeId))
                }
                _ => None,
            };
            if let Some(count) = count {
                value.nvmlReturn = count.err().unwrap_or(SUCCESS);
                value.valueType = nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_LONG_LONG;
                value.value.ullVal = count.unwrap_or(0);
                continue;
            }
            let found = field(gpu, value.fieldId);
            value.nvmlReturn = found.map_or(NOT_SUPPORTED, |_| SUCCESS);
            value.valueType = nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_INT;
            value.value.uiVal = found.unwrap_or(0);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetSramEccErrorStatus(
    device: Handle,
    status: &mut nvmlEccSramErrorStatus_v1_t,
) -> nvmlReturn_t {
    on_gpu("nvmlDeviceGetSramEccErrorStatus", device, |gpu| {
        expect_version::<nvmlEccSramErrorStatus_v1_t>(status.version, 1)?;
        put(
            &mut status.bThresholdExceeded,
            gpu.sram_threshold_exceeded.map(u32::from),
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetRepairStatus(
    device: Handle,
    status: &mut nvmlRepairStatus_v1_t,
) -> nvmlReturn_t {
    on_gpu("nvmlDeviceGetRepairStatus", device, |gpu| {
        expect_version::<nvmlRepairStatus_v1_t>(status.version, 1)?;
        put(
            &mut status.bChannelRepairPending,
            gpu.repair_pending.map(u32::from),
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetGpuFabricInfoV(
    device: Handle,
    versioned: *mut nvmlGpuFabricInfo_v3_t,
) -> nvmlReturn_t {
    on_gpu("nvmlDeviceGetGpuFabricInfoV", device, |gpu| {
        let fabric = gpu.fabric.as_ref().ok_or(NOT_SUPPORTED)?;
        // SAFETY: version 3 starts as version 2 does, and is written only if the caller says that it has one.
        let info = unsafe {
            let version = (*versioned.cast::<nvmlGpuFabricInfo_v2_t>()).version;
            match (
                fabric.summary,
                expect_version::<nvmlGpuFabricInfo_v3_t>(version, 3),
            ) {
                (Some(summary), Ok(())) => (*versioned).healthSummary = summary,
                _ => expect_version::<nvmlGpuFabricInfo_v2_t>(version, 2)?,
            }
            &mut *versioned.cast::<nvmlGpuFabricInfo_v2_t>()
        };
        (info.state, info.status, info.healthMask) =
            (fabric.state, fabric.status, fabric.health_mask);
        Ok(())
    })
}

fn expect_version<T>(given: u32, version: u32) -> Answer {
    let expected = size_of::<T>() as u32 | version << 24;
    (given == expected)
        .then_some(())
        .ok_or(nvmlReturn_enum_NVML_ERROR_ARGUMENT_VERSION_MISMATCH)
}
