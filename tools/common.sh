# shellcheck shell=bash
# Functions that the scripts share: installing missing dependencies, and building.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
wheels=${XDG_DATA_HOME:-$HOME/.local/share}/kiln/cuda

say() { echo "$*" >&2; }

# Installs the named Debian packages that are missing.
need_packages() {
  local package missing=() as_root=()
  if ! command -v dpkg-query >/dev/null; then
    say "This is not Debian or Ubuntu. Continuing; the build needs the equivalents of these packages: $*"
    return
  fi
  for package; do
    [[ $(dpkg-query -W -f '${Status}' "$package" 2>/dev/null) == *"ok installed"* ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  say "Installing with apt: ${missing[*]}"
  ((EUID == 0)) || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq >&2
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

# need_wheels DIRECTORY REQUIREMENT...: DIRECTORY is created atomically, once the installation is complete.
need_wheels() {
  local directory=$1
  shift
  [[ -d $directory ]] && return
  need_packages python3-pip ca-certificates
  say "Installing from PyPI into $directory: $*"
  rm -rf "$directory.partial"
  /usr/bin/env python3 -m pip install --quiet --no-cache-dir --target "$directory.partial" "$@" >&2
  mv "$directory.partial" "$directory"
}

# Prints the include directory of CUDA 12.3 or later, and installs NVIDIA's wheels if there is none.
find_cuda_headers() {
  local directory
  for directory in "${CUDA_HOME:-}/include" "${CUDA_PATH:-}/include" "${CONDA_PREFIX:-}/targets/$(uname -m)-linux/include" \
    /usr/local/cuda/include /opt/cuda/include /usr/include; do
    if [[ -f $directory/nvrtc.h && -f $directory/cublasLt.h && -d $directory/nvtx3 ]] && grep -qsE '^#define CUDA_VERSION (120[3-9]|1[3-9])' "$directory/cuda.h"; then
      echo "$directory"
      return
    fi
  done
  need_wheels "$wheels/13" 'nvidia-cuda-nvrtc==13.0.*' 'nvidia-cublas==13.1.*' 'nvidia-cuda-runtime==13.0.*' \
    'nvidia-cuda-crt==13.0.*' 'nvidia-cuda-cccl==13.0.*' 'nvidia-nvtx==13.0.*'
  echo "$wheels/13/nvidia/cu13/include"
}

need_libraries() {
  need_packages g++ cmake ninja-build nlohmann-json3-dev doctest-dev libcli11-dev libfmt-dev libopenblas-openmp-dev \
    libxxhash-dev libpcre2-dev zlib1g-dev libzstd-dev libssl-dev libcurl4-openssl-dev ca-certificates
}

configure() {
  local headers
  need_libraries
  headers=$(find_cuda_headers)
  if [[ $(nvidia-smi 2>/dev/null) == *"CUDA Version: 12."* ]] && ! grep -qE '^#define CUDA_VERSION 12' "$headers/cuda.h"; then
    need_wheels "$wheels/12" nvidia-cuda-nvrtc-cu12 nvidia-cublas-cu12 # this driver cannot run CUDA 13's
  fi
  if [[ ! -f $root/build/build.ninja ]] || ! grep -qsF "KILN_CUDA_INCLUDE:PATH=$headers" "$root/build/CMakeCache.txt"; then
    cmake -S "$root" -B "$root/build" -G Ninja "-DKILN_CUDA_INCLUDE:PATH=$headers" --log-level=WARNING >&2
  fi
}

build() {
  configure
  cmake --build "$root/build" --parallel "$(nproc)" --target "$@" >&2
}
