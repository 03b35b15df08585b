# Sourced by the scripts in this directory. Its messages go to standard error.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
# The oldest PyTorch that the source supports, and the NCCL of its wheel.
oldest_torch=(torch==2.11.0 nvidia-nccl-cu13==2.28.9)
# pip would choose g++ by that name, and ccache hashes the name.
export CXX=${CXX:-g++} CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_CUDA_COMPILER_LAUNCHER=ccache
# Python compiles the few modules that it imports, so pip need not compile all of PyTorch's.
export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_COMPILE=0
# Older versions of clang-tidy spend most of their time in LibTorch's headers.
llvm_version=22

# Installs those of the named Debian or Ubuntu packages that are missing. On other systems the user
# installs them, and CMake names any that it cannot find.
install_packages() {
  command -v apt-get >/dev/null || return 0
  local package missing=() sudo=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || sudo=(sudo)
  "${sudo[@]}" apt-get update -qq >&2
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-remove --no-install-recommends "${missing[@]}" >&2
}

install_dependencies() {
  install_packages ninja-build ccache pkg-config python3-venv python3-dev libabsl-dev libhwy-dev \
    libjsoncpp-dev libisal-dev libprotozero-dev libgloo-dev libcli11-dev libgtest-dev libgmock-dev libbenchmark-dev
  cmp -s "$root/requirements.txt" "$venv/requirements.txt" && return
  echo "Installing PyTorch and transformers into .venv" >&2
  python3 -m venv "$venv"
  "$venv/bin/pip" install --quiet -r "$root/requirements.txt" >&2
  cp "$root/requirements.txt" "$venv/"
}

install_llvm() {
  install_packages {clang,clang-format,clang-tidy}-$llvm_version libclang-rt-$llvm_version-dev
}

# build DIRECTORY TARGETS [CMAKE OPTION...]. The options, and those in CMAKE_ARGS, apply only when the
# directory is new.
build() {
  local directory=$root/$1 targets=$2
  shift 2
  if [[ ! -f $directory/build.ninja ]]; then
    local packages
    packages=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
    # The environment's CMAKE_PREFIX_PATH comes first, so a user's own LibTorch takes precedence.
    cmake -S "$root" -B "$directory" -G Ninja --log-level=WARNING \
      -DCMAKE_PREFIX_PATH="${CMAKE_PREFIX_PATH:+${CMAKE_PREFIX_PATH//:/;};}$packages/torch" \
      -DPython_EXECUTABLE="$venv/bin/python" -DCHUNKTIDE_PYTHON=ON -Wno-unused-cli ${CMAKE_ARGS:-} "$@" >&2
  fi
  cmake --build "$directory" --target $targets --parallel "$(nproc)" >&2
}

# install_wheel BUILD_DIRECTORY [PIP OPTION...]. With the flags of build(), objects come from ccache.
install_wheel() {
  CMAKE_BUILD_PARALLEL_LEVEL=$(nproc) "$venv/bin/pip" install --quiet --no-build-isolation --no-deps "${@:2}" \
    --config-settings build-dir="$root/$1" --config-settings cmake.define.CMAKE_COMPILE_WARNING_AS_ERROR=ON "$root"
}
