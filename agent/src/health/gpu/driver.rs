//! Is a driver loaded, of one version throughout, and right for these GPUs?

use super::models::Model;
use crate::health::observe::Observation;
use crate::health::report::{Check, Class, Suspect};
use crate::host::devices::nvml::{NoSample, Sample};
use crate::host::systemd::Progress;
use crate::settings::Reason;
use crate::version::Version;

pub const NAME: &str = "driver";
/// The EKS AMI has the first two where it holds two drivers, and the last where it holds one.
const SEE_SETUP: &str =
    "See `journalctl -u nvidia-driver-resolve -u nvidia-setup -u nvidia-kmod-load`";

pub fn judge(seen: &Observation) -> Check {
    let model = seen.model();
    // A driver that cannot work explains whatever else is wrong.
    if let Some(unsuitable) = model.and_then(|model| unsuitable(seen, model)) {
        return unsuitable;
    }
    match (&seen.nvml, seen.units.and_then(|units| units.setup)) {
        (Ok(sample), _) => loaded(seen, sample, model),
        // A library that is half copied, or a module that is half loaded, can fail in any way.
        (Err(failure), Some((unit, Progress::Starting)))
            if !matches!(failure, NoSample::GpuLost) =>
        {
            let message =
                format!("{failure}, and {unit} has not finished; expected it to load the driver");
            Check::fail(NAME, Class::Transient, Reason::DriverNotLoaded, message)
                .remedy(format!("{SEE_SETUP}."))
        }
        (Err(failure), _) => without_sample(seen, failure, model),
    }
}

fn unsuitable(seen: &Observation, model: &Model) -> Option<Check> {
    let gpu = model.name;
    if let (Some(needed), Some(loaded)) = (model.flavour, seen.host.module.flavour)
        && needed != loaded
        && seen.gpus().is_empty()
    {
        let message =
            format!("the {loaded} kernel module is loaded, but the {gpu} needs the {needed} one");
        return Some(Check::fail(
            NAME,
            Class::Image,
            Reason::WrongKernelModule,
            message,
        ));
    }
    let version = seen.driver_version()?;
    let older = model.older_driver.filter(|_| !seen.gpus().is_empty());
    (Version::parse(version)? < Version::parse(older.unwrap_or(model.oldest_driver))?).then(|| {
        let message = format!(
            "the driver is {version}, but the {gpu} needs {} or newer",
            model.oldest_driver
        );
        Check::fail(NAME, Class::Image, Reason::DriverTooOld, message)
    })
}

fn loaded(seen: &Observation, sample: &Sample, model: Option<&Model>) -> Check {
    if let (Some(library), Some(module)) = (&sample.driver_version, &seen.host.module.version)
        && Version::parse(library)
            .zip(Version::parse(module))
            .is_some_and(|(library, module)| library != module)
    {
        return mismatch(Some(library), Some(module));
    }
    let version = seen.driver_version().unwrap_or("of unknown version");
    let flavour = seen
        .host
        .module
        .flavour
        .map(|flavour| format!(" ({flavour} module)"))
        .unwrap_or_default();
    if sample.gpus.is_empty() && seen.pci_gpus().next().is_some() {
        // When no GPU at all starts, the driver is likelier at fault than each of them.
        let gpu = model.map_or("NVIDIA", |model| model.name);
        let message = format!(
            "driver {version}{flavour} started none of the {gpu} GPUs on the PCI bus; expected all"
        );
        return Check::fail(NAME, Class::Image, Reason::DriverStartedNoGpu, message)
            .suspecting(lone_gpu(seen))
            .remedy("Look for NVRM lines in the kernel log. If other nodes from this image work, replace the instance.");
    }
    Check::pass(NAME, format!("driver {version}{flavour} is loaded"))
}

/// One that was handed to another driver, as for a virtual machine, is not at fault.
fn lone_gpu(seen: &Observation) -> Option<Suspect> {
    let driver = seen.pci_gpus().next()?.driver.as_deref();
    (seen.gpu_count() == 1 && driver.is_none_or(|it| it == "nvidia")).then_some(Suspect::LoneGpu)
}

fn without_sample(seen: &Observation, failure: &NoSample, model: Option<&Model>) -> Check {
    let kernel_log = "Look for NVRM lines in the kernel log. If it lasts, reboot the node.";
    match failure {
        NoSample::DriverNotLoaded => {
            let flavour = model.and_then(|model| model.flavour).map(|flavour| format!("{flavour} ")).unwrap_or_default();
            let gpu = model.map_or("GPU", |model| model.name);
            let message = format!("{failure}; expected the {flavour}nvidia kernel module for the {gpu}");
            Check::fail(NAME, Class::Image, Reason::DriverNotLoaded, message)
                .remedy(format!("{SEE_SETUP}, and check that the image has a driver for this kernel."))
        }
        NoSample::VersionMismatch { library } => mismatch(library.as_deref(), seen.host.module.version.as_deref()),
        NoSample::GpuLost => Check::fail(NAME, Class::Replace, Reason::GpuLost, format!("{failure}; expected every GPU to answer")),
        NoSample::NoLibrary(_) => Check::unknown(NAME, Reason::NvmlUnavailable, failure.to_string())
            .remedy(format!("{SEE_SETUP}. On another image, install the NVIDIA driver's libraries, or name the library in GPU_NODE_AGENT_NVML_LIBRARY.")),
        NoSample::Failed(_) => Check::unknown(NAME, Reason::NvmlFailed, failure.to_string()).suspecting(lone_gpu(seen)).remedy(kernel_log),
        NoSample::Hung { .. } => Check::unknown(NAME, Reason::DriverHung, failure.to_string()).remedy(kernel_log),
        NoSample::Crashed { .. } => Check::unknown(NAME, Reason::ProbeCrashed, failure.to_string()).remedy(kernel_log),
    }
}

fn mismatch(library: Option<&str>, module: Option<&str>) -> Check {
    let message = format!(
        "version mismatch: the NVML library is {} and the kernel module is {}; expected the same",
        library.unwrap_or("one version"),
        module.unwrap_or("another"),
    );
    Check::fail(NAME, Class::Image, Reason::DriverVersionMismatch, message).remedy(
        "Build the image with one driver version, and keep updates from changing it at boot.",
    )
}
