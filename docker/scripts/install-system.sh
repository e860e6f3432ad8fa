#!/bin/sh
# Prepare a bare Debian root: Python, the compilers, the user and its folders.
set -eu

# The compilers stay in the image. The CPU kernels are built for the processor that they run on,
# and Triton builds its launchers with a C compiler against Python's headers.
apt-get update -q
DEBIAN_FRONTEND=noninteractive apt-get install -q -y --no-install-recommends \
    ca-certificates g++ python3-dev python3-venv
apt-get clean
rm -rf /var/lib/apt/lists/*

python3 -m venv /opt/venv

# Group 0 may write too, for platforms that run a container under a user id of their own choice.
useradd --uid 10001 --no-log-init --no-create-home --home-dir /cache --shell /usr/sbin/nologin worker
install -d -o worker -g 0 -m 775 /cache /models
