// The null GPU's memory and copies. Device addresses are host mappings that reserve no RAM.

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <map>
#include <mutex>
#include <thread>

#include "null_gpu/settings.h"

namespace {

using chunktide::null_gpu::GetTotalBytes;
using chunktide::null_gpu::IsExecuting;

// Gives the planner a plausible interconnect.
constexpr double kCopyBytesPerSecond = 40e9;
// Scalars and indices that the host reads are zeroed. Larger copies only take time.
constexpr size_t kMaxZeroedBytes = 4096;

std::atomic<size_t> used_bytes = 0;
std::atomic<int64_t> pin_call_count = 0;
std::mutex allocations_mutex;
auto* const allocation_sizes = new std::map<void*, size_t>;  // Tensors outlive static objects.

void* MapAddresses(size_t size) {
  return mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
              -1, 0);
}

bool TryReserve(size_t size) {
  if (used_bytes.fetch_add(size) + size <= GetTotalBytes()) return true;
  used_bytes -= size;
  return false;
}

}  // namespace

// NOLINTBEGIN(*-identifier-naming, *-inconsistent-declaration-parameter-name,
// misc-use-internal-linkage, google-runtime-int)
extern "C" {

// For tests: the number of calls that have pinned or unpinned host memory.
int64_t null_gpu_get_pin_call_count() { return pin_call_count; }

cudaError_t cudaHostRegister(void*, size_t, unsigned) {
  ++pin_call_count;
  return cudaSuccess;
}
cudaError_t cudaHostUnregister(void*) {
  ++pin_call_count;
  return cudaSuccess;
}
cudaError_t cudaHostAlloc(void** data, size_t size, unsigned) {
  ++pin_call_count;
  *data = MapAddresses(size);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void*) {
  *attributes = {.type = cudaMemoryTypeUnregistered};
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  *total_bytes = GetTotalBytes();
  *free_bytes = *total_bytes - used_bytes;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** data, size_t size) {
  if (!TryReserve(size)) return cudaErrorMemoryAllocation;
  *data = MapAddresses(size);
  const std::scoped_lock lock(allocations_mutex);
  allocation_sizes->emplace(*data, size);
  return cudaSuccess;
}

cudaError_t cudaFree(void* data) {
  const std::scoped_lock lock(allocations_mutex);
  const auto allocation = allocation_sizes->extract(data);
  if (!allocation) return data == nullptr ? cudaSuccess : cudaErrorInvalidValue;
  munmap(data, allocation.mapped());
  used_bytes -= allocation.mapped();
  return cudaSuccess;
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t size, size_t, CUdeviceptr,
                             unsigned long long) {
  *address = reinterpret_cast<CUdeviceptr>(MapAddresses(size));
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
  munmap(reinterpret_cast<void*>(address), size);  // NOLINT(performance-no-int-to-ptr)
  return CUDA_SUCCESS;
}

// A physical allocation's handle is its size.
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size, const CUmemAllocationProp*,
                     unsigned long long) {
  *handle = size;
  return TryReserve(size) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  used_bytes -= handle;
  return CUDA_SUCCESS;
}

cudaError_t cudaMemcpyAsync(void* destination, const void* source, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  if (IsExecuting()) {
    std::memmove(destination, source, size);
  } else if (size <= kMaxZeroedBytes) {
    std::memset(destination, 0, size);
  } else if (stream != nullptr) {  // A launch on the compute stream does not block its thread.
    std::this_thread::sleep_for(
        std::chrono::duration<double>(static_cast<double>(size) / kCopyBytesPerSecond));
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* destination, const void* source, size_t size, cudaMemcpyKind kind) {
  return cudaMemcpyAsync(destination, source, size, kind, nullptr);
}

cudaError_t cudaMemsetAsync(void* data, int value, size_t size, cudaStream_t) {
  if (IsExecuting()) std::memset(data, value, size);
  return cudaSuccess;
}
}
// NOLINTEND(*-identifier-naming, *-inconsistent-declaration-parameter-name,
// misc-use-internal-linkage, google-runtime-int)
