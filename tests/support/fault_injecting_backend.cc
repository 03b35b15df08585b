#include "support/fault_injecting_backend.h"

#include <cstring>
#include <thread>

#include "base/status.h"

namespace chunktide {
namespace {

class FaultInjectingTier final : public MemoryTier {
 public:
  FaultInjectingTier(MemoryTier& inner, FaultInjector& faults, bool is_cpu_addressable)
      : MemoryTier(inner.budget()),
        inner_(inner),
        faults_(faults),
        is_cpu_addressable_(is_cpu_addressable) {}

  absl::StatusOr<Allocation> Allocate(Bytes size) override {
    CT_ASSIGN_OR_RETURN(Allocation memory, inner_.Allocate(size));
    CT_RETURN_IF_ERROR(faults_.InjectAllocationFault());
    if (!is_cpu_addressable_ || !faults_.options().poison) return memory;
    std::byte* const data = memory.data();
    const Bytes footprint = memory.size();
    std::memset(data, 0xff, footprint.size());
    return Allocation(data, footprint, [memory = std::move(memory)](std::byte* /*data*/) {
      std::memset(memory.data(), 0xff, memory.size().size());
    });
  }
  QueueId GetQueue(CopyDirection direction) const override { return inner_.GetQueue(direction); }
  absl::Status Copy(CopyDirection direction, const CopyArgs& args) override {
    return inner_.Copy(direction, args);
  }

 private:
  MemoryTier& inner_;
  FaultInjector& faults_;
  const bool is_cpu_addressable_;
};

}  // namespace

void FaultInjector::SetOptions(const Options& options) {
  const MutexLock lock(mutex_);
  options_ = options;
  std::seed_seq seed{options.seed};
  random_.seed(seed);
}

FaultInjector::Options FaultInjector::options() const {
  const MutexLock lock(mutex_);
  return options_;
}

double FaultInjector::DrawUniform() { return std::uniform_real_distribution<>()(random_); }

absl::Status FaultInjector::InjectAllocationFault() {
  const MutexLock lock(mutex_);
  if (DrawUniform() >= options_.allocation_failure_rate) return absl::OkStatus();
  return absl::UnavailableError("injected allocation failure");
}

absl::Status FaultInjector::InjectJobFault() {
  std::chrono::duration<double> delay{};
  {
    const MutexLock lock(mutex_);
    if (DrawUniform() < options_.job_failure_rate) {
      return absl::InternalError("injected job failure");
    }
    // Most jobs have no delay, so that they can overtake the delayed ones.
    if (DrawUniform() < 0.25) delay = options_.max_delay * DrawUniform();
  }
  std::this_thread::sleep_for(delay);
  return absl::OkStatus();
}

FaultInjectingBackend::FaultInjectingBackend(Backend& inner, std::shared_ptr<FaultInjector> faults)
    : Backend(inner), inner_(inner), faults_(std::move(faults)) {
  for (size_t index = 0; index < tiers_.size(); ++index) {
    const bool is_cpu_addressable =
        kTiers[index] == Tier::kHost || (kTiers[index] == Tier::kDevice && inner.shares_cores());
    tiers_[index] =
        std::make_shared<FaultInjectingTier>(*inner.tiers()[index], *faults_, is_cpu_addressable);
  }
}

absl::Status FaultInjectingBackend::RunJob(QueueId queue, const Event* event,
                                           absl::FunctionRef<absl::Status()> job) {
  CT_RETURN_IF_ERROR(faults_->InjectJobFault());
  return inner_.RunJob(queue, event, job);
}

}  // namespace chunktide
