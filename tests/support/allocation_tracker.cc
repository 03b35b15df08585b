#include "support/allocation_tracker.h"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <sys/mman.h>

#include <map>

#include "base/mutex.h"

namespace chunktide {
namespace {

class AllocationCounter {
 public:
  void RecordAllocation(void* data, size_t size) {
    const MutexLock lock(mutex_);
    current_bytes_ += sizes_[data] = Bytes(static_cast<int64_t>(size));
    peak_bytes_ = std::max(peak_bytes_, current_bytes_);
  }
  void RecordFree(void* data) {
    const MutexLock lock(mutex_);
    if (const auto entry = sizes_.extract(data)) current_bytes_ -= entry.mapped();
  }
  void ResetPeak() {
    const MutexLock lock(mutex_);
    peak_bytes_ = current_bytes_;
  }
  Bytes GetBytes(bool is_peak) {
    const MutexLock lock(mutex_);
    return is_peak ? peak_bytes_ : current_bytes_;
  }

 private:
  Mutex mutex_;
  std::map<void*, Bytes> sizes_;
  Bytes current_bytes_;
  Bytes peak_bytes_;
};

AllocationCounter& GetTensorCounter() {
  static auto* counter = new AllocationCounter;
  return *counter;
}
AllocationCounter& GetMmapCounter() {
  static auto* counter = new AllocationCounter;
  return *counter;
}

struct CountingAllocator final : c10::Allocator {
  static void Free(void* data) {
    GetTensorCounter().RecordFree(data);
    c10::free_cpu(data);
  }
  c10::DataPtr allocate(size_t size) override {
    void* data = c10::alloc_cpu(size);
    GetTensorCounter().RecordAllocation(data, size);
    return {data, data, &Free, c10::Device(c10::kCPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &Free; }
  void copy_data(void* destination, const void* source, size_t size) const override {
    default_copy_data(destination, source, size);
  }
};

// Installed during static initialization, so that an engine's allocator wraps this one.
[[maybe_unused]] const bool kInstalled = (c10::SetCPUAllocator(new CountingAllocator), true);

// On a GPU the budget covers all that the allocator reserves.
Bytes GetDeviceBytes(bool is_peak) {
  if (!at::hasCUDA()) return GetTensorCounter().GetBytes(is_peak);
  const auto reserved = at::accelerator::getDeviceStats(0).reserved_bytes[0];
  return Bytes(is_peak ? reserved.peak : reserved.current);
}

}  // namespace

AllocationTracker::AllocationTracker() {
  if (at::hasCUDA()) {
    at::globalContext().lazyInitDevice(at::kCUDA);
    at::accelerator::emptyCache();
    at::accelerator::resetPeakStats(0);
  }
  GetTensorCounter().ResetPeak();
  GetMmapCounter().ResetPeak();
  device_baseline_ = GetDeviceBytes(/*is_peak=*/false);
  host_baseline_ = GetMmapCounter().GetBytes(/*is_peak=*/false);
}

Bytes AllocationTracker::GetPeakDeviceBytes() const {
  return GetDeviceBytes(/*is_peak=*/true) - device_baseline_;
}
Bytes AllocationTracker::GetPeakHostBytes() const {
  return GetMmapCounter().GetBytes(/*is_peak=*/true) - host_baseline_;
}
Bytes AllocationTracker::GetCurrentHostBytes() const {
  return GetMmapCounter().GetBytes(/*is_peak=*/false) - host_baseline_;
}
Bytes AllocationTracker::GetCurrentDeviceBytes() const {
  if (at::hasCUDA()) at::accelerator::emptyCache();
  return GetDeviceBytes(/*is_peak=*/false) - device_baseline_;
}

}  // namespace chunktide

// The linker's --wrap option redirects this executable's mmap and munmap calls here.
// NOLINTBEGIN(*-reserved-identifier, *-identifier-naming, misc-use-internal-linkage)
extern "C" {
decltype(mmap) __real_mmap;
decltype(munmap) __real_munmap;

void* __wrap_mmap(void* address, size_t size, int protection, int flags, int descriptor,
                  off_t offset) {
  void* data = __real_mmap(address, size, protection, flags, descriptor, offset);
  if (data != MAP_FAILED) chunktide::GetMmapCounter().RecordAllocation(data, size);
  return data;
}

int __wrap_munmap(void* address, size_t size) {
  chunktide::GetMmapCounter().RecordFree(address);
  return __real_munmap(address, size);
}
}
// NOLINTEND(*-reserved-identifier, *-identifier-naming, misc-use-internal-linkage)
