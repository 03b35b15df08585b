#include "cuda/engine/evicting_allocator.h"

#include <ATen/Context.h>
#include <c10/core/AllocatorConfig.h>

#include <format>

#include "base/log.h"
#include "base/throw.h"
#include "cuda/engine/allocator_registry.h"
#include "cuda/engine/allocator_statistics.h"
#include "cuda/engine/forwarding_allocator.h"
#include "runtime/runtime.h"

namespace chunktide {
namespace {

// The active engine evicts `size` bytes from its budget. Any engine may then have to defragment.
absl::Status EvictAndAllocate(const AllocatorRegistry& registry, Bytes size, cudaStream_t stream,
                              CachingHeap::AllocateFunction allocate) {
  absl::Status first_error;
  for (const std::shared_ptr<AllocatorClient>& client : registry.GetAttachedClients()) {
    const MutexLock lock(client->mutex);
    if (client->runtime == nullptr) continue;
    // If this fails, the margin between the device capacity and the budget may still suffice.
    if (first_error.ok()) LogIfError(client->runtime->EnsureFreeBytes(size), "evicting chunks");
    absl::Status status = client->runtime->AllocateInHeap([&](HeapClient& heap_client) {
      return client->heap->Allocate(size, stream, allocate, heap_client);
    });
    if (status.ok()) return status;
    first_error.Update(status);
  }
  if (first_error.ok()) allocate();  // The last engine has just been destroyed.
  return first_error;
}

class EvictingAllocator final : public ForwardingAllocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    c10::DataPtr data;
    Allocate(size, c10::cuda::getCurrentCUDAStream(),
             [&](size_t block_size) { data = inner().allocate(block_size); });
    return data;
  }

  void* raw_alloc(size_t size) override {
    return raw_alloc_with_stream(size, c10::cuda::getCurrentCUDAStream());
  }

  void* raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
    void* data = nullptr;
    Allocate(size, stream,
             [&](size_t block_size) { data = inner().raw_alloc_with_stream(block_size, stream); });
    return data;
  }

  void beginAllocateToPool(c10::DeviceIndex device, c10::MempoolId_t pool_id,
                           std::function<bool(cudaStream_t)> filter) override {
    inner().beginAllocateToPool(device, pool_id, std::move(filter));
    ++private_pool_scope_count_;
  }

  void endAllocateToPool(c10::DeviceIndex device, c10::MempoolId_t pool_id) override {
    inner().endAllocateToPool(device, pool_id);
    --private_pool_scope_count_;
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    c10::CachingDeviceAllocator::DeviceStats stats = inner().getDeviceStats(device);
    AllocatorStatistics::GetInstance(device).ApplyCorrections(stats);
    return stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex device) override {
    inner().resetAccumulatedStats(device);
    AllocatorStatistics::GetInstance(device).ResetRetryCount();
  }

  void resetPeakStats(c10::DeviceIndex device) override {
    inner().resetPeakStats(device);
    AllocatorStatistics::GetInstance(device).ResetPeak();
  }

  void emptyCache(c10::MempoolId_t pool_id) override {
    for (c10::DeviceIndex device = 0; device < c10::cuda::device_count(); ++device) {
      for (const auto& client : AllocatorRegistry::GetInstance(device).GetAttachedClients()) {
        client->heap->RevealFreeBlocks();
      }
    }
    inner().emptyCache(pool_id);
  }

 private:
  void Allocate(size_t byte_count, cudaStream_t stream,
                absl::FunctionRef<void(size_t)> allocate_block) {
    const AllocatorRegistry& registry = AllocatorRegistry::GetInstance(c10::cuda::current_device());
    const std::shared_ptr<AllocatorClient> client = registry.GetActiveClient();
    Bytes size = ToBytes(byte_count);
    const auto allocate = [&] { allocate_block(size.size()); };
    // A private pool may belong to a graph capture, during which nothing may synchronize.
    if (client == nullptr || size <= Bytes() || private_pool_scope_count_ > 0) return allocate();

    const BudgetedAllocator& allocator = *client->allocator;
    if (allocator.free_bytes() >= size && client->heap->TryAllocate(size, stream, allocate)) return;
    // A short batch shrinks tensors to small blocks. While the budget has free bytes, they are
    // padded to fit the main pool, since moving pages between the pools synchronizes the device.
    if (!IsLargeBlock(size) && stream == client->heap->stream() &&
        allocator.free_bytes() >= std::max(allocator.capacity() / 50, MiB(8))) {
      size = ToBytes(c10::CachingAllocator::kSmallSize + c10::CachingAllocator::kMinBlockSize);
    }
    interpreter_hooks.run_without_gil(
        [&] { OrThrow(EvictAndAllocate(registry, size, stream, allocate)); });
  }

  std::atomic<int> private_pool_scope_count_ = 0;
};

// Compaction needs one contiguous heap whose blocks can all be split. The user's other settings are
// preserved, and so is an explicit expandable_segments:False.
void ConfigureNativeAllocator() {
  std::string settings = c10::CachingAllocator::getAllocatorSettings();
  if (settings.contains("expandable_segments:False")) return;
  if (settings.contains("max_split_size_mb")) {
    settings += std::format(",max_split_size_mb:{}", std::numeric_limits<int>::max());
  }
  c10::CachingAllocator::setAllocatorSettings(
      std::format("{}{}expandable_segments:True", settings, settings.empty() ? "" : ","));
}

}  // namespace

void InstallEvictingAllocator() {
  [[maybe_unused]] static const bool kInstalled = [] {
    if (caching::name() != "native") {
      throw Error(std::format(
          "the CUDA allocator's backend is {}, but chunktide needs the native one to enforce "
          "device_budget. Remove `backend:` from PYTORCH_ALLOC_CONF",
          caching::name()));
    }
    ConfigureNativeAllocator();
    at::globalContext().lazyInitDevice(at::kCUDA);
    for (c10::DeviceIndex device = 0; device < c10::cuda::device_count(); ++device) {
      AllocatorStatistics::GetInstance(device).RecordUse(
          Bytes(caching::getDeviceStats(device).requested_bytes[0].current));
    }
    GetNativeAllocator().attachAllocatorTraceTracker([](const auto& event) {
      AllocatorRegistry::GetInstance(event.device_).RecordEvent(event);
    });
    caching::allocator = new EvictingAllocator;
    c10::SetAllocator(at::kCUDA, caching::get());
    return true;
  }();
}

}  // namespace chunktide
