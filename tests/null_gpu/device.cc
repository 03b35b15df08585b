// The null GPU's properties, streams, events and library handles.

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <atomic>
#include <chrono>
#include <cstring>

#include "null_gpu/settings.h"

namespace {

using Clock = std::chrono::steady_clock;

// An A100, for which PyTorch selects kernels that need neither cuDNN nor tensor maps.
constexpr int kComputeCapabilityMajor = 8;
constexpr int kMultiprocessorCount = 108;
constexpr int kMaxSharedBytes = 163 * 1024;
constexpr int kMaxThreadsPerBlock = 1024;

template <typename Handle>
void CreateHandle(Handle* handle) {
  static std::atomic<uintptr_t> next_value = 4096;
  *handle = reinterpret_cast<Handle>(next_value += 64);  // NOLINT(performance-no-int-to-ptr)
}

Clock::time_point& GetEventTime(cudaEvent_t event) {
  return *reinterpret_cast<Clock::time_point*>(event);
}

int ReturnSuccess() { return 0; }

}  // namespace

// NOLINTBEGIN(*-identifier-naming, *-inconsistent-declaration-parameter-name,
// misc-use-internal-linkage)
extern "C" {

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}
cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}
cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}
cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

cudaError_t cudaDeviceGetPCIBusId(char* bus_id, int size, int /*device*/) {
  std::strncpy(bus_id, "0000:00:00.0", size);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  *properties = {.name = "Null GPU",
                 .totalGlobalMem = chunktide::null_gpu::GetTotalBytes(),
                 .sharedMemPerBlock = 48 * 1024,
                 .regsPerBlock = 1 << 16,
                 .warpSize = 32,
                 .maxThreadsPerBlock = kMaxThreadsPerBlock,
                 .maxThreadsDim = {kMaxThreadsPerBlock, kMaxThreadsPerBlock, 64},
                 .maxGridSize = {INT32_MAX, UINT16_MAX, UINT16_MAX},
                 .major = kComputeCapabilityMajor,
                 .multiProcessorCount = kMultiprocessorCount};
  properties->maxThreadsPerMultiProcessor = 2 * kMaxThreadsPerBlock;
  properties->sharedMemPerMultiprocessor = kMaxSharedBytes;
  properties->sharedMemPerBlockOptin = kMaxSharedBytes;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*device*/) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      *value = kComputeCapabilityMajor;
      break;
    case cudaDevAttrComputeCapabilityMinor:
      *value = 0;
      break;
    case cudaDevAttrMultiProcessorCount:
      *value = kMultiprocessorCount;
      break;
    default:
      *value = kMaxSharedBytes;  // The others that PyTorch reads are upper limits.
  }
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* /*kernel*/) {
  *attributes = {.maxThreadsPerBlock = kMaxThreadsPerBlock,
                 .ptxVersion = 10 * kComputeCapabilityMajor,
                 .binaryVersion = 10 * kComputeCapabilityMajor};
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* block_count, const void*,
                                                                   int, size_t, unsigned) {
  *block_count = 2;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 0;
  *highest = -3;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  CreateHandle(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long*,  // NOLINT(google-runtime-int)
                                     cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}

// All work is complete when its call returns, so an event stores a host timestamp.
cudaError_t cudaEventCreate(cudaEvent_t* event) {
  *event = reinterpret_cast<cudaEvent_t>(new Clock::time_point);
  return cudaSuccess;
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return cudaEventCreate(event);
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete &GetEventTime(event);
  return cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) {
  GetEventTime(event) = Clock::now();
  return cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  using Milliseconds = std::chrono::duration<float, std::milli>;
  *milliseconds = Milliseconds(GetEventTime(end) - GetEventTime(start)).count();
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,  // NOLINT(google-runtime-int)
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (*function == nullptr) *function = reinterpret_cast<void*>(&ReturnSuccess);
  if (result != nullptr) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute, CUdevice) {
  *value = 0;
  return CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext* context) {
  CreateHandle(context);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = 1;
  return CUDA_SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses(void* /*device*/, unsigned* process_count, void*) {
  *process_count = 0;
  return 0;
}

int cublasCreate_v2(void** handle) {
  CreateHandle(handle);
  return 0;
}
int cublasLtCreate(void** handle) { return cublasCreate_v2(handle); }

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*,
                                   int* algorithm_count) {
  *algorithm_count = 1;
  return 0;
}
}
// NOLINTEND(*-identifier-naming, *-inconsistent-declaration-parameter-name,
// misc-use-internal-linkage)
