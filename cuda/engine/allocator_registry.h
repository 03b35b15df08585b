#pragma once

#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/mutex.h"
#include "cuda/engine/caching_heap.h"

namespace chunktide {

class Runtime;

// The state of one engine that EvictingAllocator needs.
struct AllocatorClient {
  const Bytes budget;
  const std::shared_ptr<BudgetedAllocator> allocator;
  const std::shared_ptr<CachingHeap> heap;
  Mutex mutex;  // Keeps the runtime alive during a call.
  Runtime* runtime ABSL_GUARDED_BY(mutex) = nullptr;
};

// The engines on one GPU. It limits the native allocator to the sum of their budgets, and charges
// each activation to the engine whose model ran last.
//
// The native allocator calls RecordEvent with its mutex locked, so no method calls that allocator
// or a runtime with `mutex_` locked. Thread-safe.
class AllocatorRegistry {
 public:
  // Adds the client's budget to the limit for this object's lifetime.
  class Registration {
   public:
    Registration(c10::DeviceIndex device, std::shared_ptr<AllocatorClient> client);
    Registration(const Registration&) = delete;
    Registration& operator=(const Registration&) = delete;
    ~Registration();

    // Makes `runtime` evict chunks for activations. It must outlive this object.
    void Attach(Runtime& runtime);
    // Charges later activations to this client.
    void Activate();

   private:
    AllocatorRegistry& registry_;
    const std::shared_ptr<AllocatorClient> client_;
  };

  static AllocatorRegistry& GetInstance(c10::DeviceIndex device);

  // Engines that compute on the same stream share a heap.
  std::shared_ptr<CachingHeap> GetHeap(c10::cuda::CUDAStream stream);
  Bytes GetTotalBudget() const;
  // Null if no engine is attached.
  std::shared_ptr<AllocatorClient> GetActiveClient() const;
  // The active client is first.
  std::vector<std::shared_ptr<AllocatorClient>> GetAttachedClients() const;
  void RecordEvent(const c10::CachingDeviceAllocator::TraceEntry& event);

 private:
  explicit AllocatorRegistry(c10::DeviceIndex device) : device_(device) {}
  void UpdateMemoryFraction();

  const c10::DeviceIndex device_;
  mutable Mutex mutex_;
  Bytes total_budget_ ABSL_GUARDED_BY(mutex_);
  std::optional<double> original_fraction_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::shared_ptr<AllocatorClient>> attached_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<AllocatorClient> active_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<cudaStream_t, std::weak_ptr<CachingHeap>> heaps_ ABSL_GUARDED_BY(mutex_);
  // By address. Every other activation is charged to the first attached client.
  absl::flat_hash_map<size_t, BudgetedAllocator*> charged_allocators_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace chunktide
