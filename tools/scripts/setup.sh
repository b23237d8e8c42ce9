# shellcheck shell=bash
# Sourced by tools/run, tools/test and tools/lint: finds or installs what they need, and configures
# a build. It writes only to standard error, so that the command's own output stays clean.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/nybble
venv=$cache/venv
PATH=$venv/bin:$PATH:/usr/local/cuda/bin

fail() {
  echo "nybble: $*" >&2
  exit 1
}

missing_packages=()

# need PACKAGE COMMAND...: the Debian package is missing unless the command succeeds.
need() {
  "${@:2}" >/dev/null 2>&1 || missing_packages+=("$1")
}

has_header() {
  echo "#include <$1>" | ${CXX:-g++} -E -x c++ -
}

install_missing_packages() {
  ((${#missing_packages[@]})) || return 0
  local as_root=()
  ((EUID == 0)) || as_root=(sudo)
  if ! command -v apt-get >/dev/null || ! command -v "${as_root[0]:-true}" >/dev/null; then
    fail "please install these Debian packages, or their equivalents: ${missing_packages[*]}"
  fi
  echo "Installing with apt-get: ${missing_packages[*]}" >&2
  "${as_root[@]}" apt-get update -qq >&2 || true
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq -y --no-install-recommends "${missing_packages[@]}" >&2 ||
    fail "could not install ${missing_packages[*]}"
  missing_packages=()
}

install_with_pip() {
  need python3-venv python3 -c 'import ensurepip'
  install_missing_packages
  echo "Installing with pip, in $venv: $1" >&2
  [[ -x $venv/bin/pip ]] || python3 -m venv "$venv" >&2
  "$venv/bin/pip" install -q "$1" >&2 || fail "could not install $1"
  hash -r
}

# need_python_tool NAME VERSION: installs it in a private environment, unless one as new is found.
need_python_tool() {
  local found
  found=$("$1" --version 2>/dev/null | grep -Eo '[0-9]+\.[0-9.]+' | head -n 1) || true
  if [[ -n $found ]] && printf '%s\n' "$2" "$found" | sort -CV; then return; fi
  install_with_pip "$1>=$2"
}

# What a build of the Python package needs.
need_python_headers() {
  need python3-venv python3 -c 'import ensurepip'
  need python3-dev has_header "$(python3 -c 'import sysconfig as s; print(s.get_path("include"))')/Python.h"
  install_missing_packages
}

install_build_tools() {
  need g++ command -v "${CXX:-g++}"
  need ninja-build command -v ninja
  need ccache command -v ccache # The wheel and a subproject reuse the objects of build/.
  need pkg-config command -v pkg-config
  need python3 command -v python3
  need libabsl-dev pkg-config --exists absl_status
  need nlohmann-json3-dev pkg-config --exists nlohmann_json
  need libcli11-dev pkg-config --exists CLI11
  need libpcre2-dev pkg-config --exists libpcre2-8
  need libicu-dev pkg-config --exists icu-uc
  need libgtest-dev pkg-config --exists gtest
  need libgmock-dev pkg-config --exists gmock
  install_missing_packages
  need_python_tool meson 1.7
}

# configure FOLDER OPTION...: a folder that exists keeps the options that it was given. Meson finds
# ccache by itself, but does not notice when an nvcc, a GPU or what only the tests need comes or goes.
configure() {
  local stamp=$1/nvcc-path nvcc extras_stamp=$1/extras extras
  nvcc=$(command -v nvcc) || true
  extras=$(
    command -v mpicxx mpirun cuobjdump nvdisasm
    ls /usr/include/boost/context/fiber.hpp 2>&1
    for vendor in nvidia amd; do "$root/backends/gpu/find-chips" $vendor; done
  ) || true
  if [[ ! -f $1/build.ninja ]]; then
    meson setup "$1" "$root" "${@:2}" >&2
  elif [[ -f $stamp && $(<"$stamp") != "$nvcc" ]]; then
    meson setup --wipe "$1" "$root" >&2
  elif [[ -f $extras_stamp && $(<"$extras_stamp") != "$extras" ]]; then
    meson setup --reconfigure --clearcache "$1" "$root" >&2
  fi
  echo "$nvcc" >"$stamp"
  echo "$extras" >"$extras_stamp"
}

# The tests compile every format for this machine's GPUs and for Hopper, and one of each kind for
# Turing, Ampere and RDNA.
configure_for_tests() {
  local targets=("-Dnvidia_targets=native,sm_90a" "-Dsampled_targets=sm_75,sm_80,gfx1151")
  configure "$root/build" "${targets[@]}"
  if meson introspect --buildoptions "$root/build" | grep -F '"nvidia_targets", "value": ["native"]' >/dev/null; then
    meson setup --reconfigure "$root/build" "$root" "${targets[@]}" >&2
  fi
}
