find_package(CUDAToolkit REQUIRED)

# The kernels must round as the CPU's do: no contraction, and IEEE division, roots and denormals.
add_library(chunktide_cuda STATIC cuda_backend.cc kernels.cu)
target_compile_options(
  chunktide_cuda
  PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--prec-div=true;--prec-sqrt=true;--ftz=false>")
set_target_properties(chunktide_cuda PROPERTIES CUDA_RUNTIME_LIBRARY Shared CUDA_STANDARD 20)
target_include_directories(chunktide_cuda PUBLIC "${PROJECT_SOURCE_DIR}")
target_link_libraries(chunktide_cuda PUBLIC chunktide_core CUDA::cudart)

# LibTorch's classes differ with NCCL's version, so the wheel's own header comes first.
find_path(NCCL_INCLUDE_DIR nccl.h HINTS "${LibTorch_INCLUDE_DIR}/../../nvidia/nccl/include" ${CUDAToolkit_INCLUDE_DIRS} REQUIRED)
target_include_directories(chunktide_engine SYSTEM PRIVATE "${NCCL_INCLUDE_DIR}")
file(GLOB engine_sources CONFIGURE_DEPENDS engine/*.cc)
list(FILTER engine_sources EXCLUDE REGEX "no_cuda.cc$")
target_sources(chunktide_engine PRIVATE ${engine_sources})
target_link_libraries(chunktide_engine PRIVATE chunktide_cuda PUBLIC LibTorch::CUDA)
