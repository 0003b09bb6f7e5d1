#!/usr/bin/env bash
# Installs what building and testing need on Debian or Ubuntu, and does nothing where it is there already.
# System packages come from apt; Python's, and NVIDIA's where there is no CUDA toolkit, go into .venv.
set -euo pipefail
cd "$(dirname "$0")/.."

packages=(build-essential clang clang-format clang-tidy cmake ninja-build pkg-config python3-dev python3-venv
          libcmocka-dev libdlpack-dev libdnnl-dev libjansson-dev libpcre2-dev libxxhash-dev libzip-dev zlib1g-dev)
missing=()
for package in "${packages[@]}"; do
    dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
done

apt_get() {
    if [ "$(id -u)" = 0 ]; then DEBIAN_FRONTEND=noninteractive apt-get "$@"; else sudo apt-get "$@"; fi
}

if [ ${#missing[@]} -gt 0 ]; then
    echo "Installing ${missing[*]}"
    apt_get update -qq
    apt_get install -qq -y "${missing[@]}"
fi

# The sanitizers' and libFuzzer's runtimes are a package of their own on newer releases.
if ! compgen -G "$(clang -print-resource-dir)/lib/*/libclang_rt.fuzzer*" >/dev/null; then
    apt_get update -qq
    apt_get install -qq -y "libclang-rt-$(clang -dumpversion | cut -d. -f1)-dev"
fi

# A driver before 580 loads only CUDA 12's code. CUDA 13's headers serve either.
driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null || true)
cuda=13
if [[ $driver =~ ^([0-9]+)\. ]] && ((BASH_REMATCH[1] < 580)); then cuda=12; fi

requirements=(-r tests/requirements.txt)
if [ ! -e "${CUDA_HOME:-/usr/local/cuda}/include/nvrtc.h" ]; then
    requirements+=("nvidia-cuda-runtime>=13,<14" "nvidia-cuda-nvrtc>=13,<14")
    if [ -e /dev/nvidiactl ] || [ -e /dev/dxg ]; then
        requirements+=("nvidia-cublas>=13,<14" "nvidia-cudnn-cu$cuda>=9,<10" "nvidia-cuda-crt>=13,<14"
                       "nvidia-cuda-cccl>=13,<14")
    fi
fi
if [ "$cuda" = 12 ]; then
    requirements+=("nvidia-cuda-nvrtc-cu12>=12.4,<13" "nvidia-cublas-cu12>=12.4,<13")
fi
wanted="${requirements[*]} $(cat tests/requirements.txt)"
if [ "$wanted" != "$(cat .venv/installed 2>/dev/null)" ]; then
    echo "Installing Python packages into .venv"
    [ -x .venv/bin/pip ] || python3 -m venv .venv
    .venv/bin/pip install --quiet "${requirements[@]}"
    echo "$wanted" >.venv/installed
fi
