//! The rules for what connects GPUs: switches, fabric manager and the fabric.

use nvml_wrapper_sys::bindings as sys;

use super::models::Wiring;
use super::{Judgement, each, found};
use crate::health::observe::{Observation, Units};
use crate::health::report::{Check, Class, Suspect, counted};
use crate::host::devices::nvml::{Fabric, Gpu};
use crate::host::systemd::Progress;
use crate::settings::Reason;

const MANAGER: &str = "fabric-manager";
const FABRIC: &str = "fabric";
const SWITCHES: &str = "nvswitch-count";
const SEE_MANAGER: &str =
    "See `journalctl -u nvidia-fabricmanager`. Its version must equal the driver's.";

const SEE_RACK: &str =
    "AWS runs this fabric. See `nvidia-smi -q`, and if it lasts, open a support case.";

/// What nvml.h has and the bindings lack.
const PARTITION_ASSIGNED_SHIFT: u32 = 12;
const PARTITION_ASSIGNED_FALSE: u32 = 2;
/// The configuration errors that lie in a GPU: too few links, its firmware and its state.
const ERRORS_OF_A_GPU: [u32; 3] = [5, 6, 8];

/// The two-bit fields of the health mask, in which 1 is a fault and 2 is health.
const MASK_FIELDS: [(u32, Class, Reason, &str); 4] = [
    (
        sys::NVML_GPU_FABRIC_HEALTH_MASK_SHIFT_ROUTE_UNHEALTHY,
        Class::Reboot,
        Reason::NvidiaFabricError,
        "a route is unhealthy",
    ),
    (
        sys::NVML_GPU_FABRIC_HEALTH_MASK_SHIFT_DEGRADED_BW,
        Class::Transient,
        Reason::FabricDegraded,
        "bandwidth is degraded",
    ),
    (
        sys::NVML_GPU_FABRIC_HEALTH_MASK_SHIFT_ROUTE_RECOVERY,
        Class::Transient,
        Reason::FabricRecovering,
        "a route is recovering",
    ),
    (
        sys::NVML_GPU_FABRIC_HEALTH_MASK_SHIFT_ACCESS_TIMEOUT_RECOVERY,
        Class::Transient,
        Reason::FabricRecovering,
        "it is recovering from a timeout",
    ),
];

/// What one GPU's state is held against.
struct Context {
    wiring: Option<Wiring>,
    /// Some GPU has registered, and fabric manager has not stopped since.
    others_register: bool,
    manager_failed: bool,
}

pub fn judge(seen: &Observation) -> Vec<Check> {
    let (gpus, switched) = (seen.gpus(), seen.has_switches());
    let any_registered = gpus.iter().filter_map(|gpu| gpu.fabric).any(is_registered);
    let mut checks = Vec::from_iter(switch_count(seen));
    if switched {
        checks.push(manager(seen.units, any_registered));
    }
    // One GPU cut from a larger board has a fabric that nobody starts.
    if seen.gpu_count() == 1 && !switched {
        checks.push(Check::unsupported(FABRIC, "not judged with one GPU"));
        return checks;
    }
    let manager_failed = checks.iter().any(Check::is_finding);
    let context = Context {
        wiring: seen
            .model()
            .map(|model| model.wiring)
            .filter(|_| seen.gpu_count() > 1),
        others_register: any_registered && !manager_failed,
        manager_failed,
    };
    checks.extend(each(
        gpus,
        FABRIC,
        "every GPU is registered and healthy",
        |gpu| state(gpu, &context),
    ));
    checks
}

/// Links are down as a matter of course until the fabric is up. One that is degraded is up.
pub fn is_ready(checks: &[Check]) -> bool {
    let waits = |check: &Check| check.is_finding() && !check.is_urgent();
    !checks
        .iter()
        .any(|check| waits(check) && check.reason != Reason::FabricDegraded)
}

fn switch_count(seen: &Observation) -> Option<Check> {
    let Wiring::Board {
        switches: Some(expected),
        ..
    } = seen.model()?.wiring
    else {
        return None;
    };
    let shown = seen.pci_switches();
    (seen.host.pci.is_some() && seen.gpu_count() > 1 && shown != expected).then(|| {
        let message = format!(
            "the PCI bus shows {}; expected {expected}",
            counted(shown, "NVSwitch device")
        );
        Check::warn(SWITCHES, Reason::UnexpectedSwitchCount, message)
    })
}

fn manager(units: Option<Units>, any_registered: bool) -> Check {
    let Some(units) = units else {
        return Check::unsupported(MANAGER, "systemd could not be asked");
    };
    let (reason, state) = match units.fabric_manager {
        Progress::Active => return Check::pass(MANAGER, "fabric manager is running"),
        Progress::Missing => (Reason::FabricManagerNotInstalled, "not installed"),
        Progress::Starting => (Reason::FabricManagerNotRunning, "still starting"),
        Progress::Failed | Progress::Off => (Reason::FabricManagerNotRunning, "not running"),
    };
    let fail = |class, cause: &str| {
        let message = format!(
            "nvidia-fabricmanager.service is {state}{cause}; expected it to run, or CUDA fails with error 802"
        );
        Check::fail(MANAGER, class, reason, message)
    };
    match (units.fabric_manager, units.setup) {
        (Progress::Starting, _) => fail(Class::Transient, "").remedy(SEE_MANAGER),
        // The driver's own unit installs and starts fabric manager, as its last step.
        (_, Some((unit, progress))) => {
            let (class, cause) = match progress {
                Progress::Starting => (Class::Transient, "has not finished"),
                _ => (Class::Image, "has failed"),
            };
            fail(class, &format!(", and {unit} {cause}"))
                .remedy(format!("See `journalctl -u {unit}`."))
        }
        // It runs where we cannot see it.
        (Progress::Missing, None) if any_registered => Check::warn(
            MANAGER,
            reason,
            "there is no nvidia-fabricmanager.service, though this machine has NVSwitches",
        ),
        (Progress::Missing, None) => fail(Class::Image, ", and no container runs it")
            .remedy("Install fabric manager in the image, or run it in a DaemonSet."),
        (_, None) => fail(Class::Image, "").remedy(SEE_MANAGER),
    }
}

fn is_registered(fabric: Fabric) -> bool {
    fabric.state == sys::NVML_GPU_FABRIC_STATE_COMPLETED
        && fabric.status == sys::nvmlReturn_enum_NVML_SUCCESS
}

fn state(gpu: &Gpu, context: &Context) -> Judgement {
    let has_mig = gpu.mig == Some(true);
    let problem = match gpu.fabric {
        Some(fabric) if is_registered(fabric) => health(fabric, context),
        Some(fabric) if fabric.state != sys::NVML_GPU_FABRIC_STATE_NOT_SUPPORTED => {
            Some(unregistered(fabric, context))
        }
        // MIG takes a GPU off the fabric, and one that does not answer is another check's.
        _ if has_mig || !gpu.errors.is_empty() => return None,
        said => Some(absent(said.is_some(), context)?),
    };
    let Some(mut check) = problem else {
        return Some(Ok(()));
    };
    if !check.is_urgent() {
        let is_rack = context.wiring == Some(Wiring::Rack);
        check = check.remedy(if is_rack { SEE_RACK } else { SEE_MANAGER });
    }
    let is_suspect = check.class == Some(Class::Transient) && !has_mig && !context.manager_failed;
    found(check.suspecting(is_suspect.then_some(Suspect::OneOfSeveral)))
}

/// For a GPU that says that it has no fabric, or that does not say.
fn absent(says_so: bool, context: &Context) -> Option<Check> {
    if context.others_register {
        let message = "it has no fabric, while other GPUs have registered; expected it to register";
        return Some(Check::fail(
            FABRIC,
            Class::Reboot,
            Reason::FabricRegistrationFailed,
            message,
        ));
    }
    let should_have_one = match context.wiring? {
        Wiring::Rack => true,
        Wiring::Board { registers, .. } => registers && says_so,
        Wiring::None | Wiring::Direct { .. } => false,
    };
    let message = "it has no fabric; expected this model to register with one";
    should_have_one.then(|| Check::fail(FABRIC, Class::Transient, Reason::FabricNotReady, message))
}

fn unregistered(fabric: Fabric, context: &Context) -> Check {
    let progress = match fabric.state {
        sys::NVML_GPU_FABRIC_STATE_NOT_STARTED => "has not started",
        sys::NVML_GPU_FABRIC_STATE_COMPLETED => {
            let (class, others) = match context.others_register {
                true => (Class::Reboot, ", as on other GPUs"),
                false => (Class::Image, ""),
            };
            let message = format!(
                "registration with the fabric ended with NVML code {}; expected success{others}",
                fabric.status
            );
            return Check::fail(FABRIC, class, Reason::FabricRegistrationFailed, message);
        }
        _ => "is in progress",
    };
    let message = format!("registration with the fabric {progress}; expected it to be complete");
    Check::fail(FABRIC, Class::Transient, Reason::FabricNotReady, message)
}

/// What is wrong with a GPU that has registered.
fn health(fabric: Fabric, context: &Context) -> Option<Check> {
    let mask = fabric.health_mask;
    let by_mask = |class, reason, what: &str| {
        let message =
            format!("the fabric's health mask {mask:#x} says that {what}; expected no fault");
        Some(Check::fail(FABRIC, class, reason, message))
    };
    if let Some((_, class, reason, what)) = MASK_FIELDS
        .into_iter()
        .find(|(shift, ..)| mask >> shift & 0b11 == 1)
    {
        return by_mask(class, reason, what);
    }
    let configuration = mask >> sys::NVML_GPU_FABRIC_HEALTH_MASK_SHIFT_INCORRECT_CONFIGURATION
        & sys::NVML_GPU_FABRIC_HEALTH_MASK_WIDTH_INCORRECT_CONFIGURATION;
    if configuration > sys::NVML_GPU_FABRIC_HEALTH_MASK_INCORRECT_CONFIGURATION_NONE {
        let class = match ERRORS_OF_A_GPU.contains(&configuration) {
            true => Class::Transient,
            false => Class::Image,
        };
        return by_mask(
            class,
            Reason::FabricMisconfigured,
            &format!("it has configuration error {configuration}"),
        );
    }
    let is_unhealthy = fabric.summary == sys::NVML_GPU_FABRIC_HEALTH_SUMMARY_UNHEALTHY;
    // Only a rack is known to need a partition.
    if mask >> PARTITION_ASSIGNED_SHIFT & 0b11 == PARTITION_ASSIGNED_FALSE
        && (is_unhealthy || context.wiring == Some(Wiring::Rack))
    {
        return by_mask(
            Class::Image,
            Reason::FabricMisconfigured,
            "it is in no partition",
        );
    }
    let (reason, word) = match fabric.summary {
        _ if is_unhealthy => (Reason::FabricUnhealthy, "unhealthy"),
        sys::NVML_GPU_FABRIC_HEALTH_SUMMARY_LIMITED_CAPACITY => {
            (Reason::FabricDegraded, "limited capacity")
        }
        _ => return None,
    };
    let message = format!(
        "the fabric's health summary is \"{word}\", with mask {mask:#x}; expected \"healthy\""
    );
    Some(Check::fail(FABRIC, Class::Transient, reason, message))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::health::report::Status;

    #[test]
    fn a_fabric_manager_that_is_not_up_is_judged_by_the_unit_that_brings_it() {
        use Progress::{Active, Failed, Missing, Off, Starting};
        let (transient, image) = (Some(Class::Transient), Some(Class::Image));
        for (fabric_manager, setup, status, class) in [
            (Missing, Some(Starting), Status::Fail, transient),
            (Off, Some(Starting), Status::Fail, transient),
            (Starting, None, Status::Fail, transient),
            (Missing, Some(Failed), Status::Fail, image),
            (Off, None, Status::Fail, image),
            (Failed, None, Status::Fail, image),
            (Missing, None, Status::Fail, image),
            (Active, Some(Failed), Status::Pass, None),
        ] {
            let units = Units {
                setup: setup.map(|progress| ("nvidia-setup.service", progress)),
                fabric_manager,
            };
            let check = manager(Some(units), false);
            assert_eq!((check.status, check.class), (status, class), "{units:?}");
        }
    }

    #[test]
    fn gpus_that_have_registered_show_that_a_fabric_manager_runs_somewhere() {
        let units = Units {
            setup: None,
            fabric_manager: Progress::Missing,
        };
        assert_eq!(manager(Some(units), true).status, Status::Warn);
    }

    #[test]
    fn a_gpu_that_cannot_register_for_want_of_a_fabric_manager_is_not_blamed() {
        let context = Context {
            wiring: None,
            others_register: false,
            manager_failed: true,
        };
        for (state, status) in [(1, 0), (2, 0), (3, 999)] {
            let fabric = Fabric {
                state,
                status,
                health_mask: 0,
                summary: 0,
            };
            let gpu = Gpu {
                fabric: Some(fabric),
                ..Gpu::default()
            };
            let check = super::state(&gpu, &context).unwrap().unwrap_err();
            assert!(!check.is_urgent() && check.suspect.is_none(), "{check}");
        }
    }
}
