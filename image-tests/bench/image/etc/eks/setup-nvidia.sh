#!/bin/bash
# The stock script of this name loads the modules, which here the test's machine
# stands for. Only then does it give systemd the driver's daemons, once.
set -euo pipefail
cd /opt/nvidia/current
[ ! -e .daemons-installed ] || exit 0

daemons=(nvidia-{persistenced,fabricmanager}.service)
for unit in "${daemons[@]}"; do cp "usr/lib/systemd/system/$unit" /usr/lib/systemd/system/; done
systemctl enable "${daemons[@]}"
systemctl start --no-block "${daemons[@]}"
touch .daemons-installed
