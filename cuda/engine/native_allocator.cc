#include "cuda/engine/native_allocator.h"

#include <c10/core/AllocatorConfig.h>
#include <c10/cuda/CUDAGuard.h>

#include "absl/cleanup/cleanup.h"

namespace chunktide {
namespace {

thread_local bool is_internal_call = false;
thread_local bool is_cache_only = false;

auto SetFlagInScope(bool& flag) {
  return absl::Cleanup([&flag, previous = std::exchange(flag, true)] { flag = previous; });
}

struct CacheMiss : std::exception {};

// The native allocator calls it on a cache miss, before it changes any state.
struct CacheMissCallback : c10::FreeMemoryCallback {
  bool Execute() override {
    if (is_cache_only) throw CacheMiss();
    return false;
  }
};

}  // namespace

caching::CUDAAllocator& GetNativeAllocator() {
  static caching::CUDAAllocator* const kAllocator = [] {
    c10::FreeCudaMemoryCallbacksRegistry()->Register(
        "chunktide", [] { return std::make_unique<CacheMissCallback>(); });
    return caching::get();
  }();
  return *kAllocator;
}

Bytes GetReservedBytes(c10::DeviceIndex device) {
  return Bytes(GetNativeAllocator().getDeviceStats(device).reserved_bytes[0].current);
}

std::vector<caching::SegmentInfo> GetSegments(c10::DeviceIndex device) {
  std::vector<caching::SegmentInfo> segments =
      GetNativeAllocator().snapshot({0, 0}, /*include_traces=*/false).segments;
  std::erase_if(segments, [&](const auto& segment) { return segment.device != device; });
  return segments;
}

bool IsLargeBlock(Bytes size) { return size > ToBytes(c10::CachingAllocator::kSmallSize); }

Bytes GetLargePageSize() {
  return ToBytes(c10::CachingAllocator::AcceleratorAllocatorConfig::large_segment_size());
}

bool AllocateFromCache(absl::FunctionRef<void()> allocate) try {
  const auto scope = SetFlagInScope(is_cache_only);
  allocate();
  return true;
} catch (const CacheMiss&) {
  return false;
}

// The allocator queries NVML to format its OutOfMemoryError, and throws a different type if the
// query fails. So num_ooms identifies an out-of-memory error, and the exception type does not.
bool AllocateFromDriver(c10::DeviceIndex device, absl::FunctionRef<void()> allocate) {
  const int64_t oom_count = GetNativeAllocator().getDeviceStats(device).num_ooms;
  try {
    allocate();
    return true;
  } catch (const c10::Error&) {
    if (GetNativeAllocator().getDeviceStats(device).num_ooms == oom_count) throw;
    return false;
  }
}

std::byte* AllocateInternal(Bytes size, c10::cuda::CUDAStream stream) {
  const c10::cuda::CUDAGuard guard(stream.device_index());
  const auto scope = SetFlagInScope(is_internal_call);
  return static_cast<std::byte*>(GetNativeAllocator().raw_alloc_with_stream(size.size(), stream));
}

void FreeInternal(const std::byte* data) {
  const auto scope = SetFlagInScope(is_internal_call);
  GetNativeAllocator().raw_delete(const_cast<std::byte*>(data));
}

bool IsInternalCall() { return is_internal_call; }

}  // namespace chunktide
