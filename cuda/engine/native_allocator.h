#pragma once

// Calls into PyTorch's caching allocator that bypass EvictingAllocator.

#include <c10/cuda/CUDACachingAllocator.h>

#include <vector>

#include "absl/functional/function_ref.h"
#include "base/bytes.h"

namespace chunktide {

namespace caching = c10::cuda::CUDACachingAllocator;

// The first call must precede the installation of another allocator.
caching::CUDAAllocator& GetNativeAllocator();

inline Bytes ToBytes(size_t size) { return Bytes(static_cast<int64_t>(size)); }
Bytes GetReservedBytes(c10::DeviceIndex device);
std::vector<caching::SegmentInfo> GetSegments(c10::DeviceIndex device);

// The allocator serves blocks of up to 1 MiB from a separate pool, with smaller pages.
bool IsLargeBlock(Bytes size);
Bytes GetLargePageSize();

// Each calls `allocate`, which makes one request to the native allocator. They return false on a
// cache miss and on an out-of-memory error, respectively.
bool AllocateFromCache(absl::FunctionRef<void()> allocate);
bool AllocateFromDriver(c10::DeviceIndex device, absl::FunctionRef<void()> allocate);

// For memory that is not an activation. IsInternalCall is true on this thread during these calls.
std::byte* AllocateInternal(Bytes size, c10::cuda::CUDAStream stream);
void FreeInternal(const std::byte* data);
bool IsInternalCall();

}  // namespace chunktide
