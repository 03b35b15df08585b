#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "absl/functional/function_ref.h"
#include "backend/device_heap.h"
#include "backend/memory_tier.h"
#include "base/thread_pool.h"
#include "kernel/args.h"

namespace chunktide {

// The model's operators run on kCompute. Each other stream belongs to the QueueId of equal value.
enum class Stream : uint8_t { kH2d, kD2h, kUpdate, kCollective, kCompute };

struct ZeroArgs {
  void* destination = nullptr;
  Bytes size;
};
using StreamOperation = std::variant<CopyArgs, ZeroArgs, UpdateArgs, AccumulateArgs, SumArgs>;
void RunOnCpu(ParallelExecutor& executor, const StreamOperation& operation);

// A point in the compute stream. Only the backend that recorded it can read it.
struct Event {
  virtual ~Event() = default;
};

// A named range in the device profiler's timeline, which ends on destruction.
struct ProfilerRange {
  virtual ~ProfilerRange() = default;
};

class JobSimulator;

// A device and its host. A call that names a stream may return before its work is complete, and
// each stream runs in order. The default event functions suit a device whose calls are synchronous.
//
// Device memory is ordered by the compute stream: it may be freed while work there still uses it,
// so another stream may access a new allocation only after an event recorded since it was made.
class Backend {
 public:
  struct Options {
    Bytes device_capacity;
    Bytes host_capacity;
    int thread_count = 1;
    std::shared_ptr<DeviceHeap> device_heap;  // The device's allocator, if it can fragment.
  };

  virtual ~Backend() = default;

  virtual std::string name() const = 0;
  // Whether the model computes on the same cores as the CPU updates.
  virtual bool shares_cores() const { return false; }
  // Whether some host memory is pageable.
  virtual bool pinning_failed() const { return pinning_failed_; }
  // Null unless the machine is simulated.
  virtual JobSimulator* simulator() { return nullptr; }
  // The host's clock, in seconds.
  virtual double GetTime() const;
  virtual std::unique_ptr<ProfilerRange> Annotate(const char* /*name*/) { return nullptr; }

  virtual absl::Status Launch(Stream stream, const StreamOperation& operation) = 0;
  // Calls `job` on the worker thread of `queue`. Except on kCpu, the queue's stream first waits for
  // `event`, and is synchronized afterwards.
  virtual absl::Status RunJob(QueueId queue, const Event* event,
                              absl::FunctionRef<absl::Status()> job);

  virtual absl::StatusOr<std::shared_ptr<const Event>> RecordEvent();
  // Delays the later work of `stream`, and not the caller.
  virtual absl::Status WaitForEvent(Stream /*stream*/, const Event& /*event*/) { return {}; }
  // These two block the caller.
  virtual absl::Status Synchronize(Stream /*stream*/) { return {}; }
  virtual absl::StatusOr<double> GetElapsedSeconds(const Event& start, const Event& end);

  // Indexed by Tier.
  const std::vector<std::shared_ptr<MemoryTier>>& tiers() const { return tiers_; }
  BudgetedAllocator& budget(Tier tier) const { return *tiers_[std::to_underlying(tier)]->budget(); }
  DeviceHeap* device_heap() const { return device_heap_.get(); }
  ThreadPool& thread_pool() const { return *thread_pool_; }

 protected:
  // Without a `host_source`, host memory consists of huge pages that are pinned if possible, and
  // that a forked child does not inherit.
  Backend(const Options& options, MemorySource device_source, MemorySource host_source = {});
  // Shares the memory and threads of `other`, which must outlive it.
  Backend(const Backend& other)
      : tiers_(other.tiers_), device_heap_(other.device_heap_), thread_pool_(other.thread_pool_) {}

  std::vector<std::shared_ptr<MemoryTier>> tiers_;

 private:
  // Page-locks `mapping` until the result is destroyed. Moves from it only on success.
  virtual absl::StatusOr<Allocation> Pin(Allocation& mapping) { return std::move(mapping); }
  absl::StatusOr<Allocation> MapHostMemory(Bytes size);

  const std::shared_ptr<DeviceHeap> device_heap_;
  const std::shared_ptr<ThreadPool> thread_pool_;
  std::atomic<bool> pinning_failed_ = false;
};

}  // namespace chunktide
