//! NVIDIA's own stub library and header, from conda-forge, keep the agent and
//! the stand-in from agreeing on something that NVML does not.

#![allow(unsafe_code, reason = "it loads NVIDIA's stub of NVML")]

use std::fmt::Write;
use std::mem::offset_of;
use std::path::PathBuf;
use std::process::Command;

use nvml_wrapper_sys::bindings::{self as sys, NvmlLib};
use regex_lite::Regex;

use super::{LIBRARY, Report, check_command, node, tool};

/// The code that uses the raw bindings.
const SOURCES: [&str; 7] = [
    include_str!("../../../src/host/devices/nvml/gpm.rs"),
    include_str!("../../../src/host/devices/nvml/meters.rs"),
    include_str!("../../../src/host/devices/nvml/links.rs"),
    include_str!("../../../src/host/devices/nvml/usage.rs"),
    include_str!("../../../src/host/devices/nvml/calls.rs"),
    include_str!("../../../src/health/gpu/device.rs"),
    include_str!("../../../src/health/gpu/fabric.rs"),
];
/// It exports what the agent calls through the wrapper.
const STAND_IN: &str = concat!(
    include_str!("../../../../image-tests/nvml/src/exports/mod.rs"),
    include_str!("../../../../image-tests/nvml/src/exports/events.rs"),
    include_str!("../../../../image-tests/nvml/src/exports/usage.rs"),
    include_str!("../../../../image-tests/nvml/src/exports/meters.rs"),
);

fn package() -> PathBuf {
    let install = concat!(env!("CARGO_MANIFEST_DIR"), "/../image-tests/tools/install");
    let targets = PathBuf::from(tool(Command::new(install).arg("nvml")).trim()).join("targets");
    targets.read_dir().unwrap().next().unwrap().unwrap().path()
}

#[test]
fn the_real_library_says_that_no_driver_is_loaded() {
    let node = node("g4dn.xlarge", |machine| machine.driver = None);
    Report::of(check_command(&node).env(LIBRARY, package().join("lib/stubs/libnvidia-ml.so")))
        .is("unhealthy DriverNotLoaded/image")
        .says("the NVIDIA driver is not loaded");
}

#[test]
fn the_real_library_has_every_function_that_is_called() {
    // SAFETY: the stub has no initialisers that do anything.
    let library = unsafe { NvmlLib::new(package().join("lib/stubs/libnvidia-ml.so")) }.unwrap();
    let function =
        Regex::new(r"\bnvml((Init|Shutdown|System|DeviceGet|DeviceRegister|EventSet)\w*|Gpm\w*(Get|Alloc|Free|Support)\b)").unwrap();
    let text = SOURCES.concat() + STAND_IN;
    let names: std::collections::BTreeSet<_> = function
        .find_iter(&text)
        .map(|name| name.as_str())
        .collect();
    assert!(names.len() >= 25, "{names:?}");
    for name in names {
        // SAFETY: the symbol is only looked up.
        let symbol = unsafe { library.__library.get::<*const ()>(name.as_bytes()) };
        assert!(symbol.is_ok(), "{name}");
    }
}

#[test]
fn structs_and_constants_match_the_real_header() {
    let mut program = String::from("#include <stddef.h>\n#include <nvml.h>\n");
    let mut holds = |expression: &str, value: usize| {
        writeln!(
            program,
            "_Static_assert(({expression}) == {value}, \"{expression}\");"
        )
        .unwrap();
    };
    macro_rules! layout {
        ($($name:ident: $($field:ident)*;)*) => {$(
            holds(concat!("sizeof(", stringify!($name), ")"), size_of::<sys::$name>());
            $(holds(concat!("offsetof(", stringify!($name), ", ", stringify!($field), ")"), offset_of!(sys::$name, $field));)*
        )*};
    }
    layout! {
        nvmlMemory_t: total;
        nvmlMemory_v2_t: version total reserved free used;
        nvmlGpmSupport_t: version isSupportedDevice;
        nvmlGpmMetric_t: metricId nvmlReturn value;
        nvmlGridLicensableFeature_t: featureCode featureState;
        nvmlGridLicensableFeatures_t: isGridLicenseSupported licensableFeaturesCount gridLicensableFeatures;
        nvmlProcessInfo_t: pid;
        nvmlFieldValue_t: fieldId scopeId valueType nvmlReturn value;
        nvmlEventData_t: device eventType eventData;
        nvmlGpuFabricInfo_t: status state;
        nvmlGpuFabricInfo_v2_t: version status state healthMask;
        nvmlGpuFabricInfo_v3_t: version status state healthMask healthSummary;
        nvmlEccSramErrorStatus_v1_t: version bThresholdExceeded;
        nvmlRepairStatus_v1_t: version bChannelRepairPending bTpcRepairPending;
    }
    // Its last field has room for every metric there is, so its size grows from release to release.
    for (field, offset) in [
        (
            "numMetrics",
            offset_of!(sys::nvmlGpmMetricsGet_t, numMetrics),
        ),
        ("sample1", offset_of!(sys::nvmlGpmMetricsGet_t, sample1)),
        ("sample2", offset_of!(sys::nvmlGpmMetricsGet_t, sample2)),
        ("metrics", offset_of!(sys::nvmlGpmMetricsGet_t, metrics)),
    ] {
        holds(&format!("offsetof(nvmlGpmMetricsGet_t, {field})"), offset);
    }
    // To an older driver, the agent passes version 3's struct with version 2's number.
    holds(
        "offsetof(nvmlGpuFabricInfo_v2_t, state)",
        offset_of!(sys::nvmlGpuFabricInfo_v3_t, state),
    );
    holds(
        "offsetof(nvmlGpuFabricInfo_v2_t, healthMask)",
        offset_of!(sys::nvmlGpuFabricInfo_v3_t, healthMask),
    );
    holds(
        "nvmlGpuFabricInfo_v2",
        size_of::<sys::nvmlGpuFabricInfo_v2_t>() | 2 << 24,
    );
    holds(
        "nvmlGpuFabricInfo_v3",
        size_of::<sys::nvmlGpuFabricInfo_v3_t>() | 3 << 24,
    );
    // The bindings lack these, so the agent has the numbers.
    for (name, value) in [
        ("SHIFT_PARTITION_ASSIGNED", 12),
        ("PARTITION_ASSIGNED_FALSE", 2),
        ("INCORRECT_CONFIGURATION_INSUFFICIENT_NVLINKS", 5),
        ("INCORRECT_CONFIGURATION_INCOMPATIBLE_GPU_FW", 6),
        ("INCORRECT_CONFIGURATION_GPU_STATE_INVALID", 8),
    ] {
        holds(&format!("NVML_GPU_FABRIC_HEALTH_MASK_{name}"), value);
    }
    holds(
        "nvmlEccSramErrorStatus_v1",
        size_of::<sys::nvmlEccSramErrorStatus_v1_t>() | 1 << 24,
    );
    holds(
        "nvmlRepairStatus_v1",
        size_of::<sys::nvmlRepairStatus_v1_t>() | 1 << 24,
    );

    let mut checked = Vec::new();
    macro_rules! constants {
        ($($path:path),* $(,)?) => {$(
            let name = stringify!($path);
            checked.push(&name[name.find("NVML_").unwrap()..]);
            holds(checked.last().unwrap(), $path as usize);
        )*};
    }
    {
        use sys::field_id::*;
        use sys::*;
        constants! {
            NVML_DEVICE_MIG_ENABLE,
            NVML_FI_DEV_GET_GPU_RECOVERY_ACTION,
            NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS,
            NVML_FI_DEV_NVLINK_COUNT_RCV_ERRORS,
            NVML_FI_DEV_NVLINK_COUNT_SYMBOL_ERRORS,
            NVML_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL,
            NVML_FI_DEV_NVLINK_ERROR_DL_CRC,
            NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY,
            NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY,
            NVML_FI_DEV_NVLINK_LINK_COUNT,
            NVML_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL,
            NVML_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL,
            NVML_FI_DEV_PCIE_REPLAY_COUNTER,
            NVML_GPU_FABRIC_HEALTH_SUMMARY_LIMITED_CAPACITY,
            NVML_GPU_FABRIC_HEALTH_SUMMARY_UNHEALTHY,
            nvmlReturn_enum_NVML_ERROR_NOT_SUPPORTED,
            nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_INT,
            nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_LONG,
            nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_LONG_LONG,
            NVML_FI_DEV_REMAPPED_FAILURE,
            NVML_FI_DEV_REMAPPED_PENDING,
            NVML_GPU_FABRIC_HEALTH_MASK_INCORRECT_CONFIGURATION_NONE,
            NVML_GPU_FABRIC_HEALTH_MASK_SHIFT_ACCESS_TIMEOUT_RECOVERY,
            NVML_GPU_FABRIC_HEALTH_MASK_SHIFT_DEGRADED_BW,
            NVML_GPU_FABRIC_HEALTH_MASK_SHIFT_INCORRECT_CONFIGURATION,
            NVML_GPU_FABRIC_HEALTH_MASK_SHIFT_ROUTE_RECOVERY,
            NVML_GPU_FABRIC_HEALTH_MASK_SHIFT_ROUTE_UNHEALTHY,
            NVML_GPU_FABRIC_HEALTH_MASK_WIDTH_INCORRECT_CONFIGURATION,
            NVML_GPU_FABRIC_STATE_COMPLETED,
            NVML_GPU_FABRIC_STATE_NOT_STARTED,
            NVML_GPU_FABRIC_STATE_NOT_SUPPORTED,
            NVML_NVLINK_MAX_LINKS,
            NVML_SYSTEM_NVML_VERSION_BUFFER_SIZE,
            nvmlDeviceGpuRecoveryAction_s_NVML_GPU_RECOVERY_ACTION_DRAIN_AND_RESET,
            nvmlDeviceGpuRecoveryAction_s_NVML_GPU_RECOVERY_ACTION_DRAIN_P2P,
            nvmlDeviceGpuRecoveryAction_s_NVML_GPU_RECOVERY_ACTION_GPU_RESET,
            nvmlDeviceGpuRecoveryAction_s_NVML_GPU_RECOVERY_ACTION_NODE_REBOOT,
            nvmlDeviceGpuRecoveryAction_s_NVML_GPU_RECOVERY_ACTION_NONE,
            nvmlReturn_enum_NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
            nvmlReturn_enum_NVML_ERROR_DEPRECATED,
            nvmlReturn_enum_NVML_ERROR_GPU_NOT_FOUND,
            nvmlReturn_enum_NVML_SUCCESS,
            NVML_FI_DEV_MEMORY_TEMP,
            NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX,
            NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX,
            NVML_FI_DEV_REMAPPED_COR,
            NVML_FI_DEV_REMAPPED_UNC,
            NVML_GPM_METRICS_GET_VERSION,
            NVML_GPM_SUPPORT_VERSION,
            nvmlGpmMetricId_t_NVML_GPM_METRIC_ANY_TENSOR_UTIL,
            nvmlGpmMetricId_t_NVML_GPM_METRIC_DRAM_BW_UTIL,
            nvmlGpmMetricId_t_NVML_GPM_METRIC_FP16_UTIL,
            nvmlGpmMetricId_t_NVML_GPM_METRIC_FP32_UTIL,
            nvmlGpmMetricId_t_NVML_GPM_METRIC_FP64_UTIL,
            nvmlGpmMetricId_t_NVML_GPM_METRIC_GRAPHICS_UTIL,
            nvmlGpmMetricId_t_NVML_GPM_METRIC_PCIE_RX_PER_SEC,
            nvmlGpmMetricId_t_NVML_GPM_METRIC_PCIE_TX_PER_SEC,
            nvmlGpmMetricId_t_NVML_GPM_METRIC_SM_OCCUPANCY,
            nvmlGpmMetricId_t_NVML_GPM_METRIC_SM_UTIL,
            nvmlGridLicenseFeatureCode_t_NVML_GRID_LICENSE_FEATURE_CODE_VGPU,
        }
    }
    for used in Regex::new(r"(?:sys|field_id)::\w*?(NVML_\w+)")
        .unwrap()
        .captures_iter(&SOURCES.concat())
    {
        assert!(
            checked.contains(&&used[1]),
            "{} is not checked against the header",
            &used[1]
        );
    }

    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("layout.c"), program).unwrap();
    tool(
        Command::new("cc")
            .current_dir(&folder)
            .args(["-fsyntax-only", "layout.c", "-I"])
            .arg(package().join("include")),
    );
}
