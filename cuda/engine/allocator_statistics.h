#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include <algorithm>
#include <array>
#include <atomic>

#include "cuda/engine/native_allocator.h"

namespace chunktide {

// Corrects one device's native statistics for CachingHeap's hidden blocks and retries. Thread-safe.
class AllocatorStatistics {
 public:
  static AllocatorStatistics& GetInstance(c10::DeviceIndex device) {
    static constinit std::array<AllocatorStatistics, C10_COMPILE_TIME_MAX_GPUS> instances;
    return instances.at(device);
  }

  // Tensors and chunks. `change` is negative for a deallocation.
  void RecordUse(Bytes change) {
    const int64_t used_bytes = used_bytes_ += change.count();
    for (int64_t peak = peak_bytes_; peak < used_bytes;) {
      if (peak_bytes_.compare_exchange_weak(peak, used_bytes)) break;
    }
  }
  // Free blocks that the native allocator counts as allocated.
  void RecordHidden(Bytes change) {
    hidden_bytes_ += change.count();
    is_peak_inflated_ = true;
  }
  // A release of the cache synchronizes the device, so it counts as a retry.
  void RecordRetry() { ++retry_count_; }

  void ResetRetryCount() { retry_count_ = 0; }
  void ResetPeak() {
    peak_bytes_ = used_bytes_.load();
    is_peak_inflated_ = hidden_bytes_ != 0;
  }

  void ApplyCorrections(c10::CachingDeviceAllocator::DeviceStats& stats) const {
    using c10::CachingAllocator::StatType;
    stats.num_alloc_retries += retry_count_;
    for (auto* by_pool : {&stats.allocated_bytes, &stats.active_bytes, &stats.requested_bytes}) {
      for (const StatType pool : {StatType::AGGREGATE, StatType::LARGE_POOL}) {
        auto& stat = by_pool->at(std::to_underlying(pool));
        stat.current -= hidden_bytes_;
        if (is_peak_inflated_) {
          stat.peak = std::max(stat.current, std::min(stat.peak, peak_bytes_.load()));
        }
      }
    }
  }

 private:
  std::atomic<int64_t> used_bytes_ = 0;
  std::atomic<int64_t> peak_bytes_ = 0;
  std::atomic<int64_t> hidden_bytes_ = 0;
  std::atomic<int64_t> retry_count_ = 0;
  std::atomic<bool> is_peak_inflated_ = false;
};

}  // namespace chunktide
