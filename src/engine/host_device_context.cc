#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>
#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>

#include "absl/container/flat_hash_map.h"
#include "backend/block_cache.h"
#include "backend/host_backend.h"
#include "base/system.h"
#include "base/throw.h"
#include "engine/device_context.h"

namespace chunktide {
namespace {

// Applies `advice` to the huge pages that lie entirely within `block`.
void* AdviseHugePages(void* block, Bytes size, int advice) {
  constexpr size_t kHugePage = MiB(2).size();
  void* first = block;
  if (size_t space = size.size(); std::align(kHugePage, kHugePage, first, space) != nullptr) {
    madvise(first, space - space % kHugePage, advice);
  }
  return block;
}

// The allocator's state for one engine's emulated device. Tensors keep it alive after the engine.
struct DeviceBudget {
  explicit DeviceBudget(c10::Allocator& source)
      : block_cache(
            [&source](Bytes size) {
              return AdviseHugePages(source.raw_allocate(size.size()), size, MADV_HUGEPAGE);
            },
            [&source](void* block, Bytes size) {
              source.raw_deallocate(AdviseHugePages(block, size, MADV_DONTNEED));
            }) {}

  BlockCache block_cache;
  std::shared_ptr<BudgetedAllocator> allocator;
  Mutex mutex;
  Runtime* runtime ABSL_GUARDED_BY(mutex) = nullptr;

  // Returns false if the engine has been destroyed.
  bool ChargeBytes(Bytes size) {
    const MutexLock lock(mutex);
    if (runtime == nullptr) return false;
    while (!allocator->TryChargeActivation(size)) OrThrow(runtime->EnsureFreeBytes(size));
    return true;
  }
};

// Both tiers use the CPU allocator, so only the time of allocation distinguishes activations from
// the caller's tensors. A scope begins at the first operator that has a weight and another tensor.
// It ends with Backward or, as after an evaluation, when all its allocations have been freed.
struct AccountingScope {
  std::shared_ptr<DeviceBudget> budget;
  std::atomic<int> use_count = 0;  // Running operators, and live allocations.
};
thread_local std::shared_ptr<AccountingScope> current_scope;

// Wraps LibTorch's CPU allocator. Charges are in a hash map, because oneDNN needs a block's
// address to be its own context, and may free blocks that were allocated before this was installed.
class CountingAllocator final : public c10::Allocator {
 public:
  static CountingAllocator& GetInstance() {
    static auto* allocator = new CountingAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t count) override {
    const Bytes size(static_cast<int64_t>(count));
    if (count == 0 || current_scope == nullptr || current_scope->use_count == 0 ||
        !current_scope->budget->ChargeBytes(size)) {
      return base_allocator_->allocate(count);
    }
    void* data = nullptr;
    try {
      data = current_scope->budget->block_cache.Allocate(size);
    } catch (...) {
      current_scope->budget->allocator->ChargeActivation(-size);
      throw;
    }
    ++current_scope->use_count;
    const MutexLock lock(mutex_);
    charges_[data] = {current_scope, size};
    return {data, data, &Free, c10::Device(c10::kCPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &Free; }
  void copy_data(void* destination, const void* source, size_t count) const override {
    default_copy_data(destination, source, count);
  }

  c10::Allocator& base_allocator() const { return *base_allocator_; }

 private:
  struct Charge {
    std::shared_ptr<AccountingScope> scope;
    Bytes size;
  };

  // A forked child, such as a data loader's worker, has no engine to charge.
  CountingAllocator() {
    c10::SetCPUAllocator(this, /*priority=*/1);
    pthread_atfork([]() ABSL_NO_THREAD_SAFETY_ANALYSIS { GetInstance().mutex_.Lock(); },
                   []() ABSL_NO_THREAD_SAFETY_ANALYSIS { GetInstance().mutex_.Unlock(); },
                   []() ABSL_NO_THREAD_SAFETY_ANALYSIS {
                     current_scope = nullptr;
                     GetInstance().charges_.clear();
                     GetInstance().mutex_.Unlock();
                   });
  }

  static void Free(void* data) {
    CountingAllocator& self = GetInstance();
    Charge charge;
    {
      const MutexLock lock(self.mutex_);
      if (auto entry = self.charges_.extract(data)) charge = std::move(entry.mapped());
    }
    if (charge.scope == nullptr) return self.base_allocator_->raw_deallocate(data);
    charge.scope->budget->block_cache.Free(data, charge.size);
    charge.scope->budget->allocator->ChargeActivation(-charge.size);
    --charge.scope->use_count;
  }

  c10::Allocator* const base_allocator_ = c10::GetCPUAllocator();
  Mutex mutex_;
  absl::flat_hash_map<void*, Charge> charges_ ABSL_GUARDED_BY(mutex_);
};

// Both tiers are RAM. By default the device gets most of it, since offloading gains nothing. A
// budget that is given as a fraction refers to half of the total RAM.
Backend::Options MakeBackendOptions(const Config& config, const EngineOptions& options,
                                    C10dCollectives* collectives) {
  const int local_world_size = collectives ? collectives->rank_info().local_world_size : 1;
  const int core_count =
      collectives ? collectives->ComputeLocalCoreCount() : GetAvailableCoreCount();
  const Bytes usable_ram = GetAvailableMemory().ScaleBy(kUsableRamFraction);
  const Bytes rank_ram = usable_ram / local_world_size;
  const Bytes host =
      GetRequestedBudget(config.host_budget, config.placement.host_share, GetTotalMemory() / 2)
          .value_or(usable_ram) /
      local_world_size;
  const std::optional<Bytes> requested =
      GetRequestedBudget(config.device_budget, config.placement.device_share, GetTotalMemory() / 2);
  const Bytes device = std::min(
      rank_ram, requested ? *requested / (config.distribution.share_gpu ? local_world_size : 1)
                          : rank_ram - std::min(rank_ram / 8, host));
  WarnIfBudgetLowered("device_budget", config.device_budget,
                      config.distribution.share_gpu ? usable_ram : rank_ram);
  WarnIfBudgetLowered("host_budget", config.host_budget,
                      requested ? usable_ram - device * local_world_size : usable_ram);
  return {options.device_capacity.value_or(device), std::min(host, rank_ram - device),
          config.cpu_threads.value_or(core_count)};
}

// The backend's BudgetedAllocator accounts for these allocations.
absl::StatusOr<Allocation> AllocateChunks(BlockCache& block_cache, Bytes size) try {
  return Allocation(static_cast<std::byte*>(block_cache.Allocate(size)), size,
                    [&block_cache, size](std::byte* data) { block_cache.Free(data, size); });
} catch (const c10::Error& error) {
  return absl::UnavailableError(error.what_without_backtrace());
}

// Between the model's operators, LibTorch's threads are still spinning on the cores, so kernels in
// the compute stream use them rather than compete with them.
class TorchHostBackend final : public HostBackend, ParallelExecutor {
 public:
  TorchHostBackend(const Options& options, BlockCache& block_cache)
      : HostBackend(options,
                    [&block_cache](Bytes size) { return AllocateChunks(block_cache, size); }) {}

 protected:
  ParallelExecutor& GetExecutor(Stream stream) override {
    const bool has_same_size = at::get_num_threads() == thread_pool().thread_count();
    if (stream == Stream::kCompute && has_same_size) return *this;
    return thread_pool();
  }

 private:
  void ParallelFor(int64_t count, int64_t tile_size, Body body) override {
    at::parallel_for(0, CeilDiv(count, tile_size), 1, [&](int64_t first, int64_t last) {
      body(first * tile_size, std::min(last * tile_size, count));
    });
  }
};

struct HostModelScope final : ModelScope {
  HostModelScope() { ++scope->use_count; }
  ~HostModelScope() override { --scope->use_count; }
  const std::shared_ptr<AccountingScope> scope = current_scope;
};

class HostDeviceContext final : public DeviceContext {
 public:
  explicit HostDeviceContext(const Backend::Options& options)
      : backend_(options, budget_->block_cache) {
    budget_->allocator = backend_.tiers().front()->budget();
  }

  c10::Device device() const override { return c10::kCPU; }
  Backend& backend() override { return backend_; }
  void AttachRuntime(Runtime& runtime) override { SetRuntime(&runtime); }
  void DetachRuntime() override {
    SetRuntime(nullptr);
    budget_->block_cache.Close();
  }

  ModelScopeGuard EnterModelScope() override {
    if (current_scope == nullptr || current_scope->budget != budget_) {
      current_scope = std::make_shared<AccountingScope>(budget_);
    }
    return std::make_unique<HostModelScope>();
  }
  void ResetModelScope() override { current_scope = nullptr; }

 private:
  void SetRuntime(Runtime* runtime) {
    const MutexLock lock(budget_->mutex);
    budget_->runtime = runtime;
  }

  const std::shared_ptr<DeviceBudget> budget_ =
      std::make_shared<DeviceBudget>(CountingAllocator::GetInstance().base_allocator());
  TorchHostBackend backend_;
};

}  // namespace

std::unique_ptr<DeviceContext> MakeHostDeviceContext(const Config& config,
                                                     const EngineOptions& options,
                                                     C10dCollectives* collectives) {
  if (collectives != nullptr) collectives->UseGlooForDevice();
  return std::make_unique<HostDeviceContext>(MakeBackendOptions(config, options, collectives));
}

}  // namespace chunktide
