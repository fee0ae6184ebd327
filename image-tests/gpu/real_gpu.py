"""Runs `check`, `prove` and the daemon's metrics on this machine's GPUs, beside `nvidia-smi`.

The agent gets a scratch root with copies of the kernel's files, so it stores nothing on the
machine. No setting of a GPU is changed. It needs only the standard library of Python 3.9,
which is what AL2023 has.
"""

import argparse
import csv
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

KERNEL_FILES = [
    "sys/bus/pci/devices/*/vendor",
    "sys/bus/pci/devices/*/device",
    "sys/bus/pci/devices/*/class",
    "sys/module/nvidia/version",
    "proc/driver/nvidia/version",
]
FIELDS = [
    "index",
    "uuid",
    "name",
    "pci.bus_id",
    "memory.total",
    "driver_version",
    "mig.mode.current",
]
LABELS = {
    "gpu": "index",
    "modelName": "name",
    "pci_bus_id": "pci.bus_id",
    "DCGM_FI_DRIVER_VERSION": "driver_version",
}
RANGES = {
    "DEV_SM_CLOCK": (50, 5000),
    "DEV_GPU_TEMP": (5, 110),
    "DEV_POWER_USAGE": (2, 2500),
}
TIME_LIMIT = 300
GOAL_SECONDS = 10
# The driver and the context keep the rest.
LEAST_TESTED = 0.8

Listing = list[dict[str, str]]


def nvidia_smi() -> Listing:
    command = [
        "nvidia-smi",
        f"--query-gpu={','.join(FIELDS)}",
        "--format=csv,noheader,nounits",
    ]
    try:
        text = subprocess.check_output(command, text=True, timeout=TIME_LIMIT)
    except (OSError, subprocess.SubprocessError) as error:
        sys.exit(f"this machine has no NVIDIA GPU that nvidia-smi can list: {error}")
    rows = csv.DictReader(text.splitlines(), FIELDS, skipinitialspace=True)
    return list(rows) or sys.exit(
        "this machine has no NVIDIA GPU: nvidia-smi lists none"
    )


def copy_kernel_files(machine: Path, root: Path, gpus: Listing) -> None:
    """Of the PCI bus, a container may see GPUs that it has not been given."""
    addresses = {gpu["pci.bus_id"].lower()[4:] for gpu in gpus}
    for path in (path for pattern in KERNEL_FILES for path in machine.glob(pattern)):
        is_device = path.parent.parent.name == "devices"
        if not is_device or path.parent.name in addresses:
            copy = root / path.relative_to(machine)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
    (root / "dev").mkdir()
    (root / "dev/kmsg").touch()


def report(agent: list[str], command: str) -> dict[str, Any]:
    started = time.monotonic()
    environment = os.environ | {"AWS_EC2_METADATA_DISABLED": "true"}
    arguments = [*agent, command, "--output=json"]
    run = subprocess.run(
        arguments, env=environment, capture_output=True, timeout=TIME_LIMIT, check=False
    )
    seconds = time.monotonic() - started
    if not run.stdout:
        sys.exit(f"`{command}` printed no report: {run.stderr.decode()}")
    result: dict[str, Any] = json.loads(run.stdout)
    goal = f"; the goal is {GOAL_SECONDS} s" if command == "prove" else ""
    print(f"\n{command}: {result['verdict']}, in {seconds:.2f} s{goal}")
    for check in result["checks"]:
        print(
            f"  {check['name']:18} {check['status']:12} {check.get('device', '')} {check['message']}"
        )
    return result


def try_check(agent: list[str], gpus: Listing) -> Iterator[str]:
    result = report(agent, "check")
    if result["verdict"] != "healthy":
        yield f"`check` says {result['verdict']}"
    ours = [
        (
            gpu["uuid"],
            gpu["name"],
            gpu["pci"],
            str(gpu["memory_mib"]),
            result["driver_version"],
            gpu["mig"],
        )
        for gpu in result["gpus"]
    ]
    theirs = [
        (
            gpu["uuid"],
            gpu["name"],
            gpu["pci.bus_id"].lower()[4:-2],
            gpu["memory.total"],
            gpu["driver_version"],
            gpu["mig.mode.current"] == "Enabled",
        )
        for gpu in gpus
    ]
    if ours != theirs:
        yield f"`check` and nvidia-smi differ: {ours} and {theirs}"


def try_prove(agent: list[str], gpus: Listing) -> Iterator[str]:
    result = report(agent, "prove")
    if result["verdict"] != "healthy":
        yield f"`prove` says {result['verdict']}"
    for figures in result["figures"]:
        print(f"  {figures['device']}")
        for name, value in figures.items():
            if isinstance(value, (int, float)):
                print(f"    {name:26} {value:10.1f}")
    tested = {
        figures["uuid"]: figures["tested_mib"] or 0 for figures in result["figures"]
    }
    for gpu in (gpu for gpu in gpus if gpu["mig.mode.current"] != "Enabled"):
        mib, total = tested.get(gpu["uuid"], 0), int(gpu["memory.total"])
        if not LEAST_TESTED * total <= mib <= total:
            yield f"GPU {gpu['index']}: {mib} of {total} MiB were tested"


def unused_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def scrape(address: str) -> list[str]:
    """Empty until the daemon listens, has judged, and has read the GPUs."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://{address}/metrics", timeout=5) as answer:
            page: str = answer.read().decode()
    except OSError:
        return []
    if 'standing="unknown"' in page or '{source="nvml"} 1' not in page:
        return []
    return [line for line in page.splitlines() if not line.startswith("#")]


def compare_metrics(lines: list[str], gpu: dict[str, str]) -> Iterator[str]:
    """Labels and sizes must be nvidia-smi's. What changes by the moment must be plausible."""
    values, labels = {}, {}
    for line in lines:
        if line.startswith("DCGM_FI_") and f'UUID="{gpu["uuid"]}"' in line:
            name = line.partition("{")[0].removeprefix("DCGM_FI_")
            values[name] = float(line.rpartition(" ")[2])
            labels = dict(re.findall(r'(\w+)="([^"]*)"', line))
    print(f"  GPU {gpu['index']}:", *(f"{k}={v:g}" for k, v in values.items()))
    for label, field in LABELS.items():
        if labels.get(label) != gpu[field]:
            yield f"GPU {gpu['index']}: the metrics' {label} is {labels.get(label)}, not {gpu[field]}"
    ranges = RANGES | {name: (0, 1) for name in values if name.endswith("_ACTIVE")}
    if gpu["mig.mode.current"] != "Enabled":
        total = int(gpu["memory.total"])
        ranges |= {
            "DEV_GPU_UTIL": (0, 100),
            "DEV_FB_USED": (0, total),
            "DEV_FB_TOTAL": (total - 1, total + 1),
        }
    for name, (least, most) in ranges.items():
        if name not in values or not least <= values[name] <= most:
            yield f"GPU {gpu['index']}: {name} is {values.get(name)}, not {least} to {most}"


def try_metrics(agent: list[str], root: Path, gpus: Listing) -> Iterator[str]:
    address, settings = unused_address(), root / "etc/gpu-node-agent/config.toml"
    settings.parent.mkdir(parents=True)
    settings.write_text(f'metrics.listen = "{address}"\n')
    # The daemon needs a metadata address, and does without its answers.
    environment = os.environ | {
        "AWS_EC2_METADATA_DISABLED": "false",
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": f"http://{unused_address()}",
    }
    with subprocess.Popen(
        [*agent, "watch"], env=environment, stderr=subprocess.DEVNULL
    ) as daemon:
        deadline = time.monotonic() + TIME_LIMIT
        try:
            while (
                not (lines := scrape(address))
                and daemon.poll() is None
                and time.monotonic() < deadline
            ):
                time.sleep(0.2)
        finally:
            daemon.kill()
    health = [line for line in lines if line.startswith("gpu_node_agent_health{")]
    print("\nmetrics:", *health, sep="\n  ")
    if not any('standing="fit"' in line for line in health):
        yield "the daemon's metrics do not show a fit node and its GPUs"
    for gpu in gpus:
        yield from compare_metrics(lines, gpu)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "agent", nargs="?", help="the binary; without one, only look for a GPU"
    )
    parser.add_argument(
        "machine",
        nargs="?",
        type=Path,
        default=Path("/"),
        help="where /sys and /proc are",
    )
    arguments, gpus = parser.parse_args(), nvidia_smi()
    if arguments.agent is None:
        return
    for gpu in gpus:
        print(", ".join(gpu.values()))
    with tempfile.TemporaryDirectory() as folder:
        root, agent = Path(folder), [arguments.agent, "--root", folder]
        copy_kernel_files(arguments.machine, root, gpus)
        faults = [
            *try_check(agent, gpus),
            *try_prove(agent, gpus),
            *try_metrics(agent, root, gpus),
        ]
    if nvidia_smi() != gpus:
        faults.append("nvidia-smi lists other GPUs than before")
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
