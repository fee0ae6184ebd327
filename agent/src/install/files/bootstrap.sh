#!/bin/bash
# Written by `gpu-node-agent install`.
# A script, not a link: user data runs this file through bash, and adds lines to it.
set -o allexport
set -o errexit
/usr/bin/gpu-node-agent bootstrap "$@" || exit
eval "$(/usr/bin/gpu-node-agent after-bootstrap -- "$@")" # What lines below this one had on AL2.
