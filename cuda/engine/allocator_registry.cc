#include "cuda/engine/allocator_registry.h"

#include <algorithm>

#include "base/log.h"
#include "cuda/engine/allocator_statistics.h"
#include "runtime/runtime.h"

namespace chunktide {

AllocatorRegistry& AllocatorRegistry::GetInstance(c10::DeviceIndex device) {
  // Never destroyed, because tensors are freed until the process ends.
  static const auto* const kRegistries = [] {
    auto* registries = new std::vector<AllocatorRegistry*>;
    for (c10::DeviceIndex index = 0; index < c10::cuda::device_count(); ++index) {
      registries->push_back(new AllocatorRegistry(index));
    }
    return registries;
  }();
  return *kRegistries->at(device);
}

std::shared_ptr<CachingHeap> AllocatorRegistry::GetHeap(c10::cuda::CUDAStream stream) {
  const auto new_heap = std::make_shared<CachingHeap>(stream);
  const MutexLock lock(mutex_);
  std::weak_ptr<CachingHeap>& heap = heaps_[stream];
  if (heap.expired()) heap = new_heap;
  return heap.lock();
}

Bytes AllocatorRegistry::GetTotalBudget() const {
  const MutexLock lock(mutex_);
  return total_budget_;
}

std::shared_ptr<AllocatorClient> AllocatorRegistry::GetActiveClient() const {
  const MutexLock lock(mutex_);
  return active_;
}

std::vector<std::shared_ptr<AllocatorClient>> AllocatorRegistry::GetAttachedClients() const {
  const MutexLock lock(mutex_);
  std::vector clients = attached_;
  std::ranges::rotate(clients, std::ranges::find(clients, active_));
  return clients;
}

void AllocatorRegistry::RecordEvent(const c10::CachingDeviceAllocator::TraceEntry& event) {
  using Event = c10::CachingDeviceAllocator::TraceEntry;
  const bool is_allocation = event.action_ == Event::ALLOC;
  if (IsInternalCall() || (!is_allocation && event.action_ != Event::FREE_REQUESTED)) return;
  const Bytes size = ToBytes(event.size_);
  AllocatorStatistics::GetInstance(device_).RecordUse(is_allocation ? size : -size);
  const MutexLock lock(mutex_);
  if (attached_.empty()) return;
  if (is_allocation) {
    active_->allocator->ChargeActivation(size);
    if (active_ != attached_.front()) charged_allocators_[event.addr_] = active_->allocator.get();
  } else {
    const auto entry = charged_allocators_.extract(event.addr_);
    (entry ? *entry.mapped() : *attached_.front()->allocator).ChargeActivation(-size);
  }
}

// The first engine sets no limit until it is attached, since its model may still be on the GPU.
void AllocatorRegistry::UpdateMemoryFraction() {
  const double current_fraction = GetNativeAllocator().getMemoryFraction(device_);
  const Bytes total_bytes = ToBytes(GetNativeAllocator().getMemoryInfo(device_).second);
  double fraction = 0;
  {
    const MutexLock lock(mutex_);
    const double original_fraction =
        std::exchange(original_fraction_, std::nullopt).value_or(current_fraction);
    if (!attached_.empty()) original_fraction_ = original_fraction;
    fraction = attached_.empty() ? original_fraction
                                 : std::min(1.0, total_budget_.ToDouble() / total_bytes.ToDouble());
  }
  GetNativeAllocator().setMemoryFraction(fraction, device_);
}

AllocatorRegistry::Registration::Registration(c10::DeviceIndex device,
                                              std::shared_ptr<AllocatorClient> client)
    : registry_(GetInstance(device)), client_(std::move(client)) {
  client_->heap->SetLoading(true);
  {
    const MutexLock lock(registry_.mutex_);
    registry_.total_budget_ += client_->budget;
  }
  registry_.UpdateMemoryFraction();
}

void AllocatorRegistry::Registration::Attach(Runtime& runtime) {
  const c10::DeviceIndex device = registry_.device_;
  // The weights' original memory is cached, and would count against the budget.
  client_->heap->SetLoading(false);
  client_->heap->RevealFreeBlocks();
  caching::emptyCache();
  const Bytes allocated_bytes(caching::getDeviceStats(device).requested_bytes[0].current);
  const MutexLock client_lock(client_->mutex);
  client_->runtime = &runtime;
  {
    const MutexLock lock(registry_.mutex_);
    if (registry_.attached_.empty()) {
      client_->allocator->SetActivations(allocated_bytes - client_->allocator->usage().buffers);
    }
    registry_.attached_.push_back(registry_.active_ = client_);
  }
  registry_.UpdateMemoryFraction();
  // If the caller's tensors alone exceed the budget, the next allocation reports it.
  LogIfError(runtime.EnsureFreeBytes(Bytes()), "evicting chunks to fit the device capacity");
  const auto is_within_limit = [&] {
    return GetReservedBytes(device) <= registry_.GetTotalBudget();
  };
  if (is_within_limit()) return;
  const absl::Status status = runtime.AllocateInHeap([&](HeapClient& heap_client) {
    return client_->heap->ReleaseAndRetry(Bytes(), is_within_limit, heap_client);
  });
  LogIfError(status, "releasing reserved memory above device_budget");
}

void AllocatorRegistry::Registration::Activate() {
  const MutexLock lock(registry_.mutex_);
  if (std::ranges::contains(registry_.attached_, client_)) registry_.active_ = client_;
}

AllocatorRegistry::Registration::~Registration() {
  client_->heap->SetLoading(false);
  {
    const MutexLock client_lock(client_->mutex);
    client_->runtime = nullptr;
  }
  {
    const MutexLock lock(registry_.mutex_);
    auto& attached = registry_.attached_;
    registry_.total_budget_ -= client_->budget;
    const bool was_attached = std::erase(attached, client_) > 0;
    if (registry_.active_ == client_) registry_.active_ = attached.empty() ? nullptr : attached[0];
    if (was_attached && !attached.empty()) {
      attached.front()->allocator->ChargeActivation(client_->allocator->usage().activations);
    }
    absl::erase_if(registry_.charged_allocators_,
                   [&](const auto& entry) { return entry.second == client_->allocator.get(); });
  }
  try {
    registry_.UpdateMemoryFraction();
  } catch (const c10::Error& error) {
    TORCH_WARN("chunktide could not restore the CUDA memory fraction: ", error.msg());
  }
}

}  // namespace chunktide
