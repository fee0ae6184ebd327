#!/bin/bash
# Leaves what the stock script of this name does: on a machine with a GPU, one
# driver tree becomes /opt/nvidia/current and the other is deleted.
set -euo pipefail
grep -qsx 0x10de /sys/bus/pci/devices/*/vendor || exit 0

tree=${NVIDIA_DRIVER_TREE:-lts} flavor=open
# The T4 and the A10G, of g4dn and g5.
if grep -qsxE '0x(1eb8|2237)' /sys/bus/pci/devices/*/device; then
    flavor=proprietary
    mkdir -p /etc/modprobe.d
    echo 'options nvidia NVreg_EnableGpuFirmware=0' >/etc/modprobe.d/nvidia-disable-gsp.conf
fi

cd /opt/nvidia
[ -d current ] || mv "$tree" current
rm -rf lts pb
echo "$flavor" >current/.driver-flavor
