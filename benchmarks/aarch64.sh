#!/usr/bin/env bash
# Runs `npufit.verify` on a cross-compiled bundle in an aarch64 Python under qemu.
#
#     benchmarks/aarch64.sh BUNDLE FOLDER
#
# It needs Debian's qemu-user and g++-aarch64-linux-gnu, and keeps the Arm packages in FOLDER.
set -euo pipefail
bundle=$1 root=$2 source=$(cd "$(dirname "$0")/../src" && pwd)
if [ ! -d "$root/wheels" ]; then
    mkdir -p "$root"/apt/{lists/partial,archives/partial} && touch "$root/apt/status"
    apt=(-qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::Cache="$root/apt"
        -o Dir::State="$root/apt" -o Dir::State::status="$root/apt/status")
    apt-get "${apt[@]}" update
    apt-get "${apt[@]}" install -y --download-only --no-install-recommends python3 libstdc++6
    for package in "$root"/apt/archives/*.deb; do dpkg -x "$package" "$root"; done
    version=$(basename "$(readlink "$root/usr/bin/python3")")
    pip install -q --no-deps --only-binary :all: --platform manylinux_2_28_aarch64 \
        --python-version "${version#python}" --target "$root/wheels" \
        numpy typing_extensions 'apache-tvm==0.27.*' 'apache-tvm-ffi==0.1.14.*'
fi
PYTHONHOME="$root/usr" PYTHONPATH="$source:$root/wheels" qemu-aarch64 -L "$root" "$root/usr/bin/python3" \
    -c 'import npufit, sys; r = npufit.verify(sys.argv[1]); print(r); sys.exit(not r.ok)' "$bundle"
