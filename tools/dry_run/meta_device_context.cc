#include "dry_run/meta_device_context.h"

#include <c10/core/Allocator.h>

#include "backend/simulated_backend.h"
#include "dry_run/meta_kernels.h"
#include "engine/flops.h"

namespace chunktide::dry_run {
namespace {

constexpr Bytes kUnlimitedCapacity(int64_t{1} << 56);
// An output is written once. An operator reads about twice as much as it writes.
constexpr int kTrafficPerByte = 3;

class MetaDeviceContext final : public DeviceContext {
 public:
  explicit MetaDeviceContext(const MachineDescription& machine)
      : machine_(machine),
        backend_({kUnlimitedCapacity, kUnlimitedCapacity}, machine.bandwidths),
        flop_counter_([this](const at::RecordFunction& /*op*/, double flops) {
          backend_.simulator()->Advance(flops / machine_.flops);
        }) {
    RegisterMetaKernels(machine.gpu);
  }

  c10::Device device() const override { return c10::kMeta; }
  Backend& backend() override { return backend_; }
  void AttachRuntime(Runtime& /*runtime*/) override {
    Allocator::GetInstance().device_context = this;
  }
  void DetachRuntime() override { Allocator::GetInstance().device_context = nullptr; }
  ModelScopeGuard EnterModelScope() override { return nullptr; }
  void ResetModelScope() override {}

 private:
  struct Allocator final : c10::Allocator {
    struct Charge {
      std::shared_ptr<BudgetedAllocator> allocator;
      Bytes size;
    };

    static Allocator& GetInstance() {
      static auto* allocator = new Allocator;
      return *allocator;
    }
    Allocator() { c10::SetAllocator(c10::kMeta, this, /*priority=*/1); }

    c10::DataPtr allocate(size_t count) override {
      if (device_context == nullptr) return {nullptr, c10::Device(c10::kMeta)};
      const Bytes size(static_cast<int64_t>(count));
      device_context->backend_.budget(Tier::kDevice).ChargeActivation(size);
      device_context->backend_.simulator()->Advance(
          kTrafficPerByte * size.ToDouble() / device_context->machine_.bandwidths.device_update);
      return {SimulatedBackend::GetDummyAddress(),
              new Charge{device_context->backend_.tiers().front()->budget(), size}, &Free,
              c10::Device(c10::kMeta)};
    }
    void copy_data(void* /*destination*/, const void* /*source*/, size_t /*count*/) const override {
    }
    static void Free(void* context) {
      const std::unique_ptr<Charge> charge(static_cast<Charge*>(context));
      charge->allocator->ChargeActivation(-charge->size);
    }

    MetaDeviceContext* device_context = nullptr;
  };

  const MachineDescription machine_;
  SimulatedBackend backend_;
  FlopCounter flop_counter_;
};

}  // namespace

std::shared_ptr<DeviceContext> MakeMetaDeviceContext(const MachineDescription& machine) {
  return std::make_shared<MetaDeviceContext>(machine);
}

}  // namespace chunktide::dry_run
