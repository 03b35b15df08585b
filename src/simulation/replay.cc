#include "simulation/replay.h"

#include <cstring>
#include <format>
#include <map>

#include "backend/simulated_backend.h"
#include "base/throw.h"
#include "chunk/policies.h"
#include "config/validate.h"
#include "distributed/sharded_parameter_store.h"
#include "plan/planner.h"
#include "report/runtime_reports.h"

namespace chunktide {
namespace {

using CallType = RecordedCall::Type;

// Rank 0 of `world_size` ranks that all send the same data.
class FakeCollectives final : public Collectives {
 public:
  explicit FakeCollectives(int world_size) : rank_info_{.world_size = world_size} {}

  const RankInfo& rank_info() const override { return rank_info_; }
  absl::Status AllGather(CommDevice /*device*/, void* destination, const void* source,
                         Bytes size) override {
    for (int rank = 0; rank < rank_info_.world_size; ++rank) {
      std::memmove(static_cast<std::byte*>(destination) + size * rank, source, size.size());
    }
    return absl::OkStatus();
  }
  absl::Status AllToAll(CommDevice device, void* destination, const void* source,
                        std::span<const Bytes> sizes) override {
    return AllGather(device, destination, source, sizes[0]);
  }
  absl::Status Broadcast(void* /*data*/, Bytes /*size*/) override { return absl::OkStatus(); }

 private:
  const RankInfo rank_info_;
};

struct SimulatedActivations final : ActivationOwner {
  explicit SimulatedActivations(Allocation charged_memory) : memory(std::move(charged_memory)) {}
  Allocation memory;
};

// Replaces the model: it takes the recorded time and memory, and computes nothing. Its plans may
// retain other regions than the recorded run's did.
class TraceReplayer {
 public:
  TraceReplayer(const RecordedTrace& trace, SimulatedBackend& backend, Runtime& runtime)
      : trace_(trace),
        backend_(backend),
        runtime_(runtime),
        device_(backend.budget(Tier::kDevice)) {}

  absl::StatusOr<ReplayResult> ReplayCalls() && {
    Bytes retained;  // In the recorded run.
    for (const RecordedCall& call : trace_.calls) {
      if (call.type == CallType::kRegion) {
        next_region_bytes_ = Bytes(call.size);
        continue;
      }
      // A region's activations exist before the call that retains them.
      CT_RETURN_IF_ERROR(
          SetActivations(call.activations - std::max(retained, call.retained_bytes)));
      CT_RETURN_IF_ERROR(ReplayCall(call));
      retained = call.retained_bytes;
      CT_RETURN_IF_ERROR(SetActivations(call.peak_activations - retained));
      const double seconds = static_cast<double>(call.nanoseconds) / 1e9;
      seconds_since_restore_ += seconds;
      if (restored_activations_ == nullptr) AdvanceCompute(seconds);
    }
    return std::move(result_);
  }

 private:
  void AdvanceCompute(double seconds) {
    backend_.simulator()->Advance(seconds);
    compute_seconds_ += seconds;
  }

  absl::Status ChargeActivations(Bytes growth) {
    if (growth <= Bytes()) device_.ChargeActivation(growth);
    while (growth > Bytes() && !device_.TryChargeActivation(growth)) {
      CT_RETURN_IF_ERROR(runtime_.EnsureFreeBytes(growth));
    }
    return absl::OkStatus();
  }

  // `total` excludes retained activations.
  absl::Status SetActivations(Bytes total) {
    if (restored_activations_ != nullptr) return absl::OkStatus();
    // A trace of several ranks includes their unsharded weights, which the runtime allocates again.
    const Bytes current =
        trace_.world_size > 1 ? device_.usage().activations - *retained_bytes_ : activation_bytes_;
    activation_bytes_ = std::max(total, Bytes());
    return ChargeActivations(activation_bytes_ - current);
  }

  absl::Status SaveInput(const RecordedCall& call) {
    const Bytes size = std::exchange(next_region_bytes_, Bytes());
    RegionActivations region{size};
    if (size > Bytes() && runtime_.activations().ShouldRetainActivations() &&
        ChargeActivations(size).ok()) {
      *retained_bytes_ += size;
      region.owner = std::make_shared<SimulatedActivations>(
          Allocation(SimulatedBackend::GetDummyAddress(), size,
                     [size, retained = retained_bytes_, &device = device_](std::byte*) {
                       *retained -= size;
                       device.ChargeActivation(-size);
                     }));
    }
    CT_ASSIGN_OR_RETURN(inputs_[call.id],
                        runtime_.activations().SaveInput(SimulatedBackend::GetDummyAddress(),
                                                         Bytes(call.size), std::move(region)));
    return absl::OkStatus();
  }

  absl::Status RestoreInput(const CheckpointInput& input) {
    seconds_since_restore_ = 0;
    CT_ASSIGN_OR_RETURN(restored_activations_, runtime_.activations().RestoreInput(
                                                   input, SimulatedBackend::GetDummyAddress()));
    return absl::OkStatus();
  }

  // A region that only the recorded run retained takes as long as when it was last recomputed.
  void EndRecompute(bool retained_in_trace) {
    double& seconds = recompute_seconds_[region_index_++];
    if (!retained_in_trace) seconds = seconds_since_restore_;
    if (restored_activations_ == nullptr && retained_in_trace) AdvanceCompute(seconds);
    restored_activations_ = nullptr;
    runtime_.activations().EndRecompute();
  }

  absl::Status ReplayCall(const RecordedCall& call) {
    const TensorId tensor(call.id);
    const auto input = inputs_.find(call.id);
    switch (call.type) {
      case CallType::kAcquire:
        return runtime_.AcquireWeight(tensor, Access::kRead, call.size != 0).status();
      case CallType::kRelease:
        runtime_.ReleaseWeight(tensor, Access::kRead);
        break;
      case CallType::kSaveInput:
        return SaveInput(call);
      case CallType::kRestoreInput:  // An input may have been saved before recording began.
        return input != inputs_.end() ? RestoreInput(input->second) : absl::OkStatus();
      case CallType::kFreeInput:
        if (input == inputs_.end()) break;
        runtime_.activations().DiscardInput(inputs_.extract(input).mapped());
        break;
      case CallType::kRegion:
        break;
      case CallType::kRecomputed:
        EndRecompute(/*retained_in_trace=*/call.size != 0);
        break;
      case CallType::kBackward:
        region_index_ = 0;
        return runtime_.BeginBackward().status();
      case CallType::kGradient: {
        const Bytes size =
            GetByteSize(trace_.config.precision) * trace_.tensors[tensor].element_count;
        activation_bytes_ -= size;
        const auto free = [size, &device = device_](std::byte*) { device.ChargeActivation(-size); };
        return runtime_.AddGradient(tensor, {SimulatedBackend::GetDummyAddress(), size, free});
      }
      case CallType::kEndBackward:
        ++micro_batch_count_;
        return runtime_.EndBackward();
      case CallType::kStep:
        return ReplayStep(/*skipped=*/call.size != 0);
      case CallType::kDiscard:
        restored_activations_ = nullptr;
        runtime_.DiscardGradients();
        break;
    }
    return absl::OkStatus();
  }

  // For one micro-batch, and zero without a plan.
  Bytes GetMinWeightTraffic() const {
    const MutexLock lock(runtime_.context().mutex);
    const ActivePlan* plan = runtime_.context().executor.active_plan();
    return plan != nullptr ? ComputeMinWeightTraffic(plan->input, plan->liveness) : Bytes();
  }

  absl::Status ReplayStep(bool skipped) {
    for (const TensorId tensor : trace_.tensors.ids()) {
      if (skipped) runtime_.state().DropGradient(tensor);
    }
    const Hyperparameters group;
    CT_ASSIGN_OR_RETURN(const StepReport report,
                        runtime_.Step([&](TensorId) -> const Hyperparameters& { return group; }));
    const Bytes min_traffic = GetMinWeightTraffic() * std::exchange(micro_batch_count_, 0);
    const double time = backend_.GetTime();
    result_.steps.push_back(report);
    result_.step_seconds.push_back(time - std::exchange(step_start_time_, time));
    result_.plan = GetPlanReport(runtime_);
    result_.last_step = {
        .bytes_to_device = report.bytes_to_device,
        .bytes_to_host = report.bytes_to_host,
        .bytes_to_ranks = report.bytes_to_ranks,
        .misses = report.misses,
        .stall_seconds = report.stall_seconds,
        .step_seconds = result_.step_seconds.back(),
        .least_bytes_to_device = min_traffic.count(),
        .least_step_seconds = std::max(std::exchange(compute_seconds_, 0),
                                       min_traffic.ToDouble() / trace_.machine.h2d)};
    return absl::OkStatus();
  }

  const RecordedTrace& trace_;
  SimulatedBackend& backend_;
  Runtime& runtime_;
  BudgetedAllocator& device_;
  std::map<int64_t, CheckpointInput> inputs_;
  ReplayResult result_;
  Bytes activation_bytes_;  // Allocated by the model, and not by the runtime.
  int micro_batch_count_ = 0;
  double step_start_time_ = 0;
  double compute_seconds_ = 0;

  Bytes next_region_bytes_;  // The activations of the region whose input is saved next.
  // Shared with retained activations, which the runtime may destroy after this object.
  const std::shared_ptr<Bytes> retained_bytes_ = std::make_shared<Bytes>();
  // Set during the calls that would recompute a retained region.
  std::shared_ptr<ActivationOwner> restored_activations_;
  double seconds_since_restore_ = 0;  // In the recorded run.
  int region_index_ = 0;              // In this backward.
  std::map<int, double> recompute_seconds_;
};

}  // namespace

absl::StatusOr<ReplayResult> ReplayTrace(const RecordedTrace& trace,
                                         const SimulationOptions& options, bool record_profile) {
  const int world_size = options.ranks.value_or(trace.world_size);
  if (options.ranks && (trace.world_size > 1 || world_size < 1 || world_size > 1 << 16)) {
    return absl::InvalidArgumentError(
        std::format("cannot simulate {} ranks from a trace of {}: the trace must have 1 rank, and "
                    "ranks must be from 1 to 65536",
                    world_size, trace.world_size));
  }
  Config config = trace.config;
  config.distribution.stage = options.stage.value_or(config.distribution.stage);
  config.eviction_policy = options.policy.value_or(config.eviction_policy);
  config.chunk_size = options.chunk_size ? options.chunk_size : config.chunk_size;
  config.device_budget = options.device_budget.value_or(trace.device_capacity.count());
  config.host_budget = options.host_budget.value_or(trace.host_capacity.count());
  config.reports = {};
  config.freeze_step = std::numeric_limits<int64_t>::max();  // Compression needs real values.
  CT_RETURN_IF_ERROR(ValidateSettings(config));

  SimulatedBackend backend({Bytes(*config.device_budget), Bytes(*config.host_budget)},
                           trace.machine);
  FakeCollectives collectives(world_size);
  const RuntimeOptions runtime_options{.machine = trace.machine, .uses_physical_memory = false};
  CT_ASSIGN_OR_RETURN(const auto runtime,
                      CreateRuntime(backend, trace.tensors, config, runtime_options, &collectives));
  if (record_profile) StartProfile(*runtime);
  absl::StatusOr<ReplayResult> result = TraceReplayer(trace, backend, *runtime).ReplayCalls();
  // The runtime rejects calls that are out of order with a recoverable error.
  if (!result.ok() && GetErrorKind(result.status()) == ErrorKind::kRecoverable) {
    return MakeInputError("the trace is corrupt: ", result.status().message());
  }
  CT_RETURN_IF_ERROR(result.status());
  Simulation& last_step = result->last_step;
  last_step.policy = config.eviction_policy.empty() ? kPlannerPolicy : config.eviction_policy;
  last_step.device_budget = backend.budget(Tier::kDevice).capacity().count();
  last_step.chunk_size = result->plan.chunk_size;
  if (IsProfiling(*runtime)) {
    CT_ASSIGN_OR_RETURN(result->profile, TakeProfile(*runtime));
  }
  return result;
}

TraceFile::TraceFile(const std::filesystem::path& path)
    : recording_(std::make_shared<RecordedTrace>(OrThrow(RecordedTrace::Read(path)))) {}

Simulation TraceFile::Simulate(const SimulationOptions& options) const {
  const ReplayResult result = OrThrow(ReplayTrace(*recording_, options, !options.profile.empty()));
  if (result.profile) OrThrow(WriteProfile(*result.profile, options.profile));
  return result.last_step;
}

}  // namespace chunktide
