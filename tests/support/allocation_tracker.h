#pragma once

#include "base/bytes.h"

namespace chunktide {

// Measures memory usage relative to its construction, independently of the engine's counters:
// device memory in LibTorch's allocator, and host memory by intercepting mmap and munmap.
class AllocationTracker {
 public:
  AllocationTracker();

  Bytes GetPeakDeviceBytes() const;
  Bytes GetCurrentDeviceBytes() const;
  Bytes GetPeakHostBytes() const;
  Bytes GetCurrentHostBytes() const;

 private:
  Bytes device_baseline_;
  Bytes host_baseline_;
};

}  // namespace chunktide
