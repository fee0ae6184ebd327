//! The files as they are when the user changes nothing.

use serde_json::{Value as Json, json};

use super::schema::{IMAGES, RUNTIME};
use super::{BASE_RUNTIME_SPEC, SOCI_SOCKET, SOCKET};
use crate::host::system::Machine;
use crate::merge::merge_json;

pub const REGISTRY_FOLDERS: &str = "/etc/containerd/certs.d:/etc/docker/certs.d";
pub const NVIDIA: &str = "nvidia";
pub const RUNC: &str = "runc";
pub const RUNC_SHIM: &str = "io.containerd.runc.v2";

/// The definition of [`NVIDIA`] or [`RUNC`].
pub fn runtime(name: &str) -> Json {
    let binary = match name {
        NVIDIA => Machine::NVIDIA_RUNTIME,
        _ => "/usr/sbin/runc",
    };
    json!({
        "runtime_type": RUNC_SHIM,
        "base_runtime_spec": BASE_RUNTIME_SPEC,
        "options": {"BinaryName": binary, "SystemdCgroup": true},
    })
}

/// In schema 3, without a version or a pause image.
pub fn config(soci: bool, machine: &Machine) -> Json {
    let name = if machine.nvidia_runtime { NVIDIA } else { RUNC };
    let mut config = json!({
        "root": "/var/lib/containerd",
        "state": "/run/containerd",
        "grpc": {"address": SOCKET},
        "plugins": {
            RUNTIME: {
                "enable_cdi": machine.kubelet_minor >= 32,
                "cni": {"bin_dir": "/opt/cni/bin", "conf_dir": "/etc/cni/net.d"},
                "containerd": {"default_runtime_name": name, "runtimes": {name: runtime(name)}},
            },
            IMAGES: {
                "discard_unpacked_layers": true,
                "registry": {"config_path": REGISTRY_FOLDERS},
            },
        },
    });
    if soci {
        let snapshotter = json!({
            "plugins": {IMAGES: {"snapshotter": "soci", "disable_snapshot_annotations": false}},
            "proxy_plugins": {"soci": {
                "type": "snapshot",
                "address": SOCI_SOCKET,
                "exports": {"root": "/var/lib/soci-snapshotter-grpc"},
            }},
        });
        merge_json(&mut config, &snapshotter);
    }
    config
}

pub fn soci_config() -> Json {
    json!({
        "content_store": {"type": "containerd"},
        "cri_keychain": {"enable_keychain": true, "image_service_path": SOCKET},
        "pull_modes": {"parallel_pull_unpack": {
            "enable": true,
            "discard_unpacked_layers": true,
            "concurrent_download_chunk_size": "16mb",
            "max_concurrent_downloads": -1,
            "max_concurrent_downloads_per_image": 20,
            "max_concurrent_unpacks": -1,
            "max_concurrent_unpacks_per_image": 12,
            "decompress_streams": {"gzip": {"path": "/usr/bin/unpigz", "args": ["-d", "-c"]}},
        }},
    })
}

/// containerd's default OCI spec, with the EKS AMI's limit on open files.
pub fn base_runtime_spec() -> Json {
    let each = |prefix: &str, names: &str| -> Json {
        names
            .split(' ')
            .map(|name| format!("{prefix}{name}"))
            .collect()
    };
    let mount = |destination: &str, kind: &str, options: &str| json!({"destination": destination, "type": kind, "source": kind, "options": each("", options)});
    let capabilities = each(
        "CAP_",
        "AUDIT_WRITE CHOWN DAC_OVERRIDE FOWNER FSETID KILL MKNOD NET_BIND_SERVICE NET_RAW SETFCAP SETGID SETPCAP SETUID SYS_CHROOT",
    );
    let masked = "proc/acpi proc/asound proc/kcore proc/keys proc/latency_stats proc/sched_debug proc/scsi \
                  proc/timer_list proc/timer_stats sys/firmware";
    let namespaces = ["ipc", "mount", "network", "pid", "uts"].map(|kind| json!({"type": kind}));
    json!({
        "ociVersion": "1.1.0",
        "root": {"path": "rootfs"},
        "process": {
            "cwd": "/",
            "user": {"uid": 0, "gid": 0},
            "noNewPrivileges": true,
            "capabilities": {"bounding": capabilities, "effective": capabilities, "permitted": capabilities},
            "rlimits": [{"type": "RLIMIT_NOFILE", "soft": 65536, "hard": 1048576}],
        },
        "mounts": [
            mount("/dev", "tmpfs", "nosuid strictatime mode=755 size=65536k"),
            mount("/dev/mqueue", "mqueue", "nosuid noexec nodev"),
            mount("/dev/pts", "devpts", "nosuid noexec newinstance ptmxmode=0666 mode=0620 gid=5"),
            mount("/proc", "proc", "nosuid noexec nodev"),
            mount("/sys", "sysfs", "nosuid noexec nodev ro"),
        ],
        "linux": {
            "namespaces": namespaces,
            "resources": {"devices": [{"allow": false, "access": "rwm"}]},
            "maskedPaths": each("/", masked),
            "readonlyPaths": each("/proc/", "bus fs irq sys sysrq-trigger"),
        },
    })
}
