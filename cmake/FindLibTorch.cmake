# Finds LibTorch, from a wheel or a release archive, and defines LibTorch::CPU and, if it has CUDA
# libraries, LibTorch::CUDA. LibTorch's own package file insists on nvcc whenever they are there,
# which would rule out a build without CUDA against the usual wheel.
#
# CMAKE_PREFIX_PATH may name LibTorch's root, or its share/cmake, as torch.utils.cmake_prefix_path does.

list(TRANSFORM CMAKE_PREFIX_PATH APPEND "/../../include" OUTPUT_VARIABLE _libtorch_hints)
find_path(LibTorch_INCLUDE_DIR torch/headeronly/version.h HINTS ${_libtorch_hints} PATHS ${LibTorch_LAST_RESORT})
if(LibTorch_INCLUDE_DIR)
  cmake_path(SET LibTorch_LIBRARY_DIR NORMALIZE "${LibTorch_INCLUDE_DIR}/../lib")
  file(STRINGS "${LibTorch_INCLUDE_DIR}/torch/headeronly/version.h" _libtorch_parts
       REGEX "#define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
  list(TRANSFORM _libtorch_parts REPLACE "[^0-9]" "")
  list(JOIN _libtorch_parts "." LibTorch_VERSION)
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(
  LibTorch
  REQUIRED_VARS LibTorch_INCLUDE_DIR
  VERSION_VAR LibTorch_VERSION
  REASON_FAILURE_MESSAGE "Add LibTorch 2.11 or newer, or a torch wheel's directory, to CMAKE_PREFIX_PATH.")

if(LibTorch_FOUND AND NOT TARGET LibTorch::CPU)
  add_library(LibTorch::CPU INTERFACE IMPORTED GLOBAL)
  target_include_directories(LibTorch::CPU INTERFACE "${LibTorch_INCLUDE_DIR}"
                                                     "${LibTorch_INCLUDE_DIR}/torch/csrc/api/include")
  target_link_libraries(LibTorch::CPU INTERFACE "${LibTorch_LIBRARY_DIR}/libtorch_cpu.so"
                                                "${LibTorch_LIBRARY_DIR}/libc10.so")
  if(EXISTS "${LibTorch_LIBRARY_DIR}/libtorch_cuda.so")
    # Its operators register themselves, so the linker must keep it even if nothing names them.
    add_library(LibTorch::CUDA INTERFACE IMPORTED GLOBAL)
    target_link_libraries(
      LibTorch::CUDA
      INTERFACE LibTorch::CPU "${LibTorch_LIBRARY_DIR}/libc10_cuda.so"
                "-Wl,--push-state,--no-as-needed,${LibTorch_LIBRARY_DIR}/libtorch_cuda.so,--pop-state")
  endif()
endif()
