//! The rules for what connects GPUs: fabric manager, fabric state and NVLinks.

use nvml_wrapper_sys::bindings as sys;

use super::{Judgement, each, found};
use crate::health::observe::{Observation, Units};
use crate::health::report::{Check, Class};
use crate::host::devices::nvml::Gpu;
use crate::host::systemd::Progress;
use crate::settings::Reason;

const MANAGER: &str = "fabric-manager";
const FABRIC: &str = "fabric";
const NVLINK: &str = "nvlink";
const SEE_MANAGER: &str =
    "See `journalctl -u nvidia-fabricmanager`. Its version must equal the driver's.";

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

pub fn judge(seen: &Observation) -> Vec<Check> {
    let gpus = seen.gpus();
    let switched = seen.has_switches();
    let mut checks = Vec::new();
    if switched {
        checks.push(manager(seen.units));
    }
    // One GPU cut from a larger board has a fabric that nobody starts.
    if switched || gpus.len() > 1 || seen.expected.instance_type.as_deref() != Some("p5.4xlarge") {
        checks.extend(each(
            gpus,
            FABRIC,
            "every GPU is registered and healthy",
            state,
        ));
    }
    // Links are down as a matter of course until the fabric is up.
    if checks
        .iter()
        .any(|check| check.is_finding() && !check.is_urgent())
    {
        checks.push(Check::unsupported(
            NVLINK,
            "not judged while the fabric is not ready",
        ));
    } else {
        let any_up = gpus.iter().flat_map(|gpu| &gpu.links).any(|&(_, up)| up);
        checks.extend(each(gpus, NVLINK, "every link is up", |gpu| {
            links(gpu, switched, any_up)
        }));
    }
    checks
}

fn manager(units: Option<Units>) -> Check {
    let Some(units) = units else {
        return Check::unsupported(MANAGER, "systemd could not be asked");
    };
    let (reason, state) = match units.fabric_manager {
        Progress::Active => return Check::pass(MANAGER, "nvidia-fabricmanager.service is running"),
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
        (Progress::Missing, None) => Check::warn(
            MANAGER,
            reason,
            "there is no nvidia-fabricmanager.service, though this machine has NVSwitches",
        )
        .remedy("Install fabric manager in the image, unless it runs in a container."),
        (_, None) => fail(Class::Image, "").remedy(SEE_MANAGER),
    }
}

fn state(gpu: &Gpu) -> Judgement {
    let fabric = gpu
        .fabric
        .filter(|fabric| fabric.state != sys::NVML_GPU_FABRIC_STATE_NOT_SUPPORTED)?;
    let fail = |class, reason, message: String| {
        found(Check::fail(FABRIC, class, reason, message).remedy(SEE_MANAGER))
    };
    if fabric.state != sys::NVML_GPU_FABRIC_STATE_COMPLETED {
        let progress = if fabric.state == sys::NVML_GPU_FABRIC_STATE_NOT_STARTED {
            "has not started"
        } else {
            "is in progress"
        };
        return fail(
            Class::Transient,
            Reason::FabricNotReady,
            format!("registration with the fabric {progress}; expected it to be complete"),
        );
    }
    if fabric.status != sys::nvmlReturn_enum_NVML_SUCCESS {
        let message = format!(
            "registration with the fabric ended with NVML code {}; expected success",
            fabric.status
        );
        return fail(Class::Image, Reason::FabricRegistrationFailed, message);
    }
    let mask = fabric.health_mask;
    if let Some((_, class, reason, what)) = MASK_FIELDS
        .into_iter()
        .find(|(shift, ..)| mask >> shift & 0b11 == 1)
    {
        let message =
            format!("the fabric's health mask {mask:#x} says that {what}; expected no fault");
        return found(Check::fail(FABRIC, class, reason, message));
    }
    let configuration = mask >> sys::NVML_GPU_FABRIC_HEALTH_MASK_SHIFT_INCORRECT_CONFIGURATION
        & sys::NVML_GPU_FABRIC_HEALTH_MASK_WIDTH_INCORRECT_CONFIGURATION;
    if configuration > sys::NVML_GPU_FABRIC_HEALTH_MASK_INCORRECT_CONFIGURATION_NONE {
        let message = format!(
            "the fabric's health mask {mask:#x} gives configuration error {configuration}; expected none"
        );
        return fail(Class::Image, Reason::FabricMisconfigured, message);
    }
    Some(Ok(()))
}

fn links(gpu: &Gpu, switched: bool, any_up_on_machine: bool) -> Judgement {
    let down: Vec<_> = gpu
        .links
        .iter()
        .filter(|(_, up)| !up)
        .map(|(link, _)| link.to_string())
        .collect();
    let total = gpu.links.len();
    // MIG turns NVLink off, and without switches a GPU's links may lead nowhere.
    if total == 0 || gpu.mig == Some(true) || (down.len() == total && !switched) {
        return None;
    }
    if down.is_empty() {
        return Some(Ok(()));
    }
    if !any_up_on_machine {
        let message =
            format!("all {total} NVLinks are down, as on every other GPU; expected all to be up");
        return found(Check::fail(NVLINK, Class::Image, Reason::NvLinksDisabled, message)
            .remedy("Check fabric manager, and that the driver is not loaded with NVreg_NvLinkDisable=1."));
    }
    let message = format!(
        "NVLinks down: {} of {total} (number {}); expected all to be up",
        down.len(),
        down.join(", ")
    );
    found(Check::fail(
        NVLINK,
        Class::Reboot,
        Reason::NvidiaNVLinkError,
        message,
    ))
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
            (Missing, None, Status::Warn, None),
            (Active, Some(Failed), Status::Pass, None),
        ] {
            let units = Units {
                setup: setup.map(|progress| ("nvidia-setup.service", progress)),
                fabric_manager,
            };
            let check = manager(Some(units));
            assert_eq!((check.status, check.class), (status, class), "{units:?}");
        }
    }
}
