//! The rules for one GPU on its own.

use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper_sys::bindings as sys;

use super::{Judgement, each, found};
use crate::health::report::{Check, Class, Suspect, counted};
use crate::host::devices::nvml::{ErrorKind, Gpu};
use crate::settings::Reason;

/// NVIDIA takes a GPU back at this many retired pages. Its table holds 64.
const RETIRED_PAGE_LIMIT: u32 = 60;

/// Recovery actions that are newer than the bindings.
const RECOVER_IMEX_DOMAIN: u32 = 5;
const BUS_RESET: u32 = 6;
const SYSTEM_REBOOT: u32 = 7;

const REACHABLE: &str = "gpu-reachable";
const ECC: &str = "ecc";
const PAGES: &str = "retired-pages";
const REMAP: &str = "row-remap";
const RECOVERY: &str = "recovery-action";
const SLOWDOWN: &str = "slowdown";

pub fn judge(gpus: &[Gpu]) -> Vec<Check> {
    [
        each(gpus, REACHABLE, "every GPU answers", |gpu| {
            reachable(gpu, gpus.len() == 1)
        }),
        each(
            gpus,
            ECC,
            "no uncorrected errors since the driver loaded",
            ecc,
        ),
        each(
            gpus,
            PAGES,
            "none pending, and fewer than the limit",
            retired_pages,
        ),
        each(gpus, REMAP, "none pending or failed", row_remap),
        each(gpus, RECOVERY, "the driver asks for none", recovery),
        each(gpus, SLOWDOWN, "no hardware slowdown", slowdown),
    ]
    .concat()
}

fn reachable(gpu: &Gpu, is_alone: bool) -> Judgement {
    let Some(error) = gpu
        .errors
        .iter()
        .min_by_key(|error| std::cmp::Reverse(error.kind))
    else {
        return Some(Ok(()));
    };
    let message = format!(
        "asked for {}, NVML said \"{}\"; expected an answer",
        error.asked_for, error.text
    );
    found(match error.kind {
        ErrorKind::Lost => Check::fail(REACHABLE, Class::Replace, Reason::GpuLost, message),
        ErrorKind::NoPower => {
            Check::fail(REACHABLE, Class::Replace, Reason::NvidiaPowerError, message)
        }
        ErrorKind::ResetRequired => {
            Check::fail(REACHABLE, Class::Reboot, Reason::GpuResetRequired, message)
        }
        ErrorKind::Other | ErrorKind::Denied => {
            Check::unknown(REACHABLE, Reason::NvmlCallFailed, message)
                .suspecting(match error.kind {
                    ErrorKind::Denied => None,
                    _ if is_alone => Some(Suspect::LoneGpu),
                    _ => Some(Suspect::OneOfSeveral),
                })
                .remedy("Run `nvidia-smi -q`, and look for NVRM lines in the kernel log.")
        }
    })
}

fn ecc(gpu: &Gpu) -> Judgement {
    if gpu.sram_threshold_exceeded == Some(true) {
        let message = "uncorrected SRAM errors have passed NVIDIA's limit for a GPU in service";
        return found(Check::fail(
            ECC,
            Class::Replace,
            Reason::SramErrorThresholdExceeded,
            message,
        ));
    }
    let errors = gpu.uncorrected_ecc?;
    if errors == 0 {
        return Some(Ok(()));
    }
    // The GPUs that have MIG also confine such an error to the process that met
    // it. When they cannot, Xid 48 or 95 or the recovery action says so.
    let class = if gpu.mig.is_some() {
        Class::Deferred
    } else {
        Class::Reboot
    };
    let message = format!(
        "{} since the driver loaded; expected none",
        counted(errors as usize, "uncorrected ECC error")
    );
    found(Check::fail(
        ECC,
        class,
        Reason::NvidiaDoubleBitError,
        message,
    ))
}

fn retired_pages(gpu: &Gpu) -> Judgement {
    match (gpu.retired_pages, gpu.retirement_pending) {
        (None, None) => None,
        (Some(count @ RETIRED_PAGE_LIMIT..), _) => {
            let message = format!(
                "{count} memory pages are retired; expected fewer than {RETIRED_PAGE_LIMIT}"
            );
            found(Check::fail(
                PAGES,
                Class::Replace,
                Reason::RetiredPageLimitReached,
                message,
            ))
        }
        (_, Some(true)) => {
            let message = "a faulty memory page is waiting to be retired; expected none";
            found(Check::fail(
                PAGES,
                Class::Deferred,
                Reason::PageRetirementPending,
                message,
            ))
        }
        _ => Some(Ok(())),
    }
}

fn row_remap(gpu: &Gpu) -> Judgement {
    let (class, reason, message) = match (gpu.remap_failed, gpu.remap_pending, gpu.repair_pending) {
        (None, None, None) => return None,
        (Some(true), _, _) => (
            Class::Replace,
            Reason::RowRemapFailed,
            "a faulty memory row could not be remapped",
        ),
        (_, Some(true), _) => (
            Class::Deferred,
            Reason::RowRemapPending,
            "a faulty memory row is waiting to be remapped",
        ),
        (_, _, Some(true)) => (
            Class::Deferred,
            Reason::GpuRepairPending,
            "a faulty channel or TPC is waiting for its spare",
        ),
        _ => return Some(Ok(())),
    };
    found(Check::fail(
        REMAP,
        class,
        reason,
        format!("{message}; expected none"),
    ))
}

fn recovery(gpu: &Gpu) -> Judgement {
    let (class, action) = match u32::try_from(gpu.recovery_action?).unwrap_or(u32::MAX) {
        sys::nvmlDeviceGpuRecoveryAction_s_NVML_GPU_RECOVERY_ACTION_NONE => return Some(Ok(())),
        sys::nvmlDeviceGpuRecoveryAction_s_NVML_GPU_RECOVERY_ACTION_GPU_RESET => {
            (Class::Reboot, "a GPU reset")
        }
        sys::nvmlDeviceGpuRecoveryAction_s_NVML_GPU_RECOVERY_ACTION_NODE_REBOOT => {
            (Class::Reboot, "a reboot")
        }
        sys::nvmlDeviceGpuRecoveryAction_s_NVML_GPU_RECOVERY_ACTION_DRAIN_P2P => {
            (Class::Transient, "peer-to-peer traffic to stop")
        }
        sys::nvmlDeviceGpuRecoveryAction_s_NVML_GPU_RECOVERY_ACTION_DRAIN_AND_RESET => {
            (Class::Deferred, "a reset once its work has finished")
        }
        BUS_RESET => (Class::Reboot, "a reset of its bus"),
        SYSTEM_REBOOT => (Class::Reboot, "a reboot of the system"),
        RECOVER_IMEX_DOMAIN => {
            let message = "the driver asks for the IMEX domain to be recovered";
            return found(
                Check::warn(RECOVERY, Reason::GpuRecoveryRequired, message)
                    .remedy("Restart nvidia-imex on the nodes of the domain."),
            );
        }
        other => {
            let message = format!(
                "the driver asks for recovery action {other}, which this agent does not know"
            );
            return found(
                Check::warn(RECOVERY, Reason::UnknownRecoveryAction, message)
                    .remedy("See `nvidia-smi -q`."),
            );
        }
    };
    let message = format!("the driver asks for {action}; expected no recovery action");
    found(Check::fail(
        RECOVERY,
        class,
        Reason::GpuRecoveryRequired,
        message,
    ))
}

/// Idling, power caps and the driver's own thermal limit are ordinary, and not looked at.
fn slowdown(gpu: &Gpu) -> Judgement {
    let reasons = ThrottleReasons::from_bits_truncate(gpu.clock_event_reasons?);
    let (reason, cause) = if reasons.contains(ThrottleReasons::HW_THERMAL_SLOWDOWN) {
        (Reason::ThermalSlowdown, "it is too hot")
    } else if reasons.contains(ThrottleReasons::HW_POWER_BRAKE_SLOWDOWN) {
        (Reason::PowerBrakeSlowdown, "its power supply demands it")
    } else if reasons.contains(ThrottleReasons::HW_SLOWDOWN) {
        (Reason::HardwareSlowdown, "of heat or power")
    } else {
        return Some(Ok(()));
    };
    let message = format!("the hardware has cut its clocks because {cause}; expected full speed");
    found(Check::fail(SLOWDOWN, Class::Transient, reason, message))
}
