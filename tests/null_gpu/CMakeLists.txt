# A stub implementation of the CUDA runtime, the driver, NVML and cuBLAS. tools/null-gpu preloads it.

find_package(CUDAToolkit REQUIRED)

# Each of these libraries' functions that the sources do not define returns 0, which means success.
execute_process(
  COMMAND "${CMAKE_NM}" --dynamic --format=just-symbols "${CUDA_cudart_LIBRARY}" libc10_cuda.so libtorch_cuda.so
          libtorch_python.so
  WORKING_DIRECTORY "${LibTorch_LIBRARY_DIR}"
  OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "\n(cuda[A-Z]|__cuda[A-Z]|cublas)[A-Za-z0-9_]*@" functions "${symbols}")
list(TRANSFORM functions REPLACE "[\n@]" "")
list(FILTER functions EXCLUDE REGEX "GetError|GetStatus")
list(APPEND functions nvmlInit_v2 nvmlDeviceGetHandleByPciBusId_v2 nvmlDeviceGetNvLinkRemoteDeviceType
     nvmlDeviceGetNvLinkRemotePciInfo_v2 nvmlSystemGetCudaDriverVersion_v2)
list(REMOVE_DUPLICATES functions)
foreach(function IN LISTS functions)
  string(APPEND stubs "extern \"C\" [[gnu::weak]] int ${function}() { return 0; }\n")
endforeach()
file(CONFIGURE OUTPUT stubs.cc CONTENT "${stubs}")

add_library(null_gpu SHARED device.cc kernels.cc memory.cc "${CMAKE_CURRENT_BINARY_DIR}/stubs.cc")
target_include_directories(null_gpu PRIVATE "$<TARGET_PROPERTY:chunktide_core,INTERFACE_INCLUDE_DIRECTORIES>")
target_include_directories(null_gpu SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
# PyTorch opens the driver and NVML by these names.
set_target_properties(null_gpu PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                                          LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/null_gpu")
file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/null_gpu")
file(CREATE_LINK libcuda.so.1 "${PROJECT_BINARY_DIR}/null_gpu/libnvidia-ml.so.1" SYMBOLIC)

# The null GPU cannot execute PyTorch's kernels, so only the backend's tests can check values.
add_test(NAME null_gpu_backend_contract
         COMMAND "${PROJECT_SOURCE_DIR}/tools/null-gpu" $<TARGET_FILE:core_tests> --gtest_brief=1
                 --gtest_filter=BackendContract.*/cuda)
set_tests_properties(
  null_gpu_backend_contract
  PROPERTIES ENVIRONMENT "NULL_GPU_EXECUTE=1;CHUNKTIDE_REQUIRE_GPU=1;CHUNKTIDE_BUILD_DIRECTORY=${PROJECT_BINARY_DIR}")
