#include "runtime/plan_manager.h"

#include <algorithm>
#include <format>

#include "base/system.h"
#include "chunk/policies.h"
#include "runtime/machine_probe.h"
#include "runtime/runtime_context.h"

namespace chunktide {
namespace {

struct StateSizes {
  Bytes weights;
  Bytes training;       // Gradients, masters and moments.
  Bytes largest_group;  // Its weights and, if it is trainable, autograd's gradient for them.
  Bytes total() const { return weights + training; }
};

StateSizes ComputeStateSizes(const PlannerInput& input) {
  StateSizes sizes;
  for (const ChunkGroupId group : input.groups.ids()) {
    const Bytes weights = input.GetStateBytes(group, StateType::kWeight);
    const bool trainable = input.groups[group].trainable;
    sizes.weights += weights;
    if (!input.groups[group].cpu_embedding) {
      sizes.largest_group = std::max(sizes.largest_group, weights * (trainable ? 2 : 1));
    }
    if (!trainable) continue;
    sizes.training +=
        input.GetStateBytes(group, StateType::kGradient) + input.GetOptimizerBytes(group, Bytes(1));
  }
  return sizes;
}

absl::Status CheckBudgets(const StateSizes& sizes, const Config& config, Bytes device, Bytes host) {
  const Bytes resident = (config.offload_weights ? Bytes() : sizes.weights) +
                         (config.offload_optimizer ? Bytes() : sizes.training);
  std::string message;
  if (resident > device) {
    message = std::format(
        "the device budget is too small: the state that may not be offloaded takes {}, and {} is "
        "available. Raise device_budget, or set the device of offload_optimizer and offload_param "
        "to \"cpu\"",
        ToString(resident), ToString(device));
  } else if (sizes.largest_group >= device) {
    message = std::format(
        "the device budget is too small: the largest chunk group takes {} while it is in use, "
        "excluding activations, and {} is available. Raise device_budget",
        ToString(sizes.largest_group), ToString(device));
  } else if (sizes.total() > device + host) {
    message = std::format(
        "the budgets are too small: the model's state takes {}, and {} of device and {} of host "
        "memory are available. Raise host_budget or device_budget",
        ToString(sizes.total()), ToString(device), ToString(host));
  }
  return message.empty() ? absl::OkStatus() : MakeError(ErrorKind::kOutOfBudget, message);
}

void ApplyPlacementLimits(const Placement& placement, PlannerInput& input) {
  if (placement.static_partition) {
    input.min_activations = input.device_capacity.ScaleBy(1 - placement.warmup_share.value_or(1));
  }
  if (placement.margin_share) {
    const Bytes margin = input.device_capacity - input.trace.GetPeak(&TraceEvent::activations) -
                         ComputeStateSizes(input).weights;
    input.max_device_state = std::max(margin, Bytes()).ScaleBy(*placement.margin_share);
  }
}

}  // namespace

PlanManager::PlanManager(RuntimeContext& context)
    : context_(context),
      config_(context.config),
      state_(context.state),
      chunks_(context.chunks),
      machine_(context.options.machine),
      // Activations may exceed the planned ones by 1% of the budget. The first micro-batch of
      // several ranks has no collective schedule, and so prefetches no all-gathers.
      drift_detector_(chunks_.budget(Tier::kDevice).capacity() / 100,
                      /*first_differs=*/context.sharding.rank_info().world_size > 1),
      micro_batch_count_(config_.gradient_accumulation_steps) {}

absl::Status PlanManager::Prepare() {
  const PlannerInput input = BuildPlannerInput({});
  const StateSizes sizes = ComputeStateSizes(input);
  const Bytes device = chunks_.budget(Tier::kDevice).capacity();
  CT_RETURN_IF_ERROR(CheckBudgets(sizes, config_, device, chunks_.budget(Tier::kHost).capacity()));

  // If offloading is likely, masters stay on the host until the first plan. So do frozen weights,
  // which then never have to be written back.
  const bool expects_offload = sizes.total() > device / 2;
  for (const ChunkGroupId group : input.groups.ids()) {
    const bool embedding = input.groups[group].cpu_embedding;
    if (embedding) state_.SetPreferredTier(group, StateType::kGradient, Tier::kHost);
    if (!embedding && !expects_offload) continue;
    state_.SetPreferredTier(group, StateType::kMaster, Tier::kHost);
    if (embedding || !input.groups[group].trainable) {
      state_.SetPreferredTier(group, StateType::kWeight, Tier::kHost);
    }
  }
  CT_ASSIGN_OR_RETURN(auto policy, MakeEvictionPolicy(config_.eviction_policy));
  on_demand_ = policy != nullptr;
  if (on_demand_) chunks_.allocator().SetPolicy(std::move(policy));
  if (const std::optional<double> fraction = config_.placement.warmup_share) {
    chunks_.allocator().SetDeviceLimit(device.ScaleBy(*fraction));
  }
  chunks_.mover().SetBlocking(!config_.placement.async_move);
  return absl::OkStatus();
}

bool PlanManager::NeedsTiming() const {
  return context_.executor.active_plan() == nullptr || drift_detector_.NeedsTiming();
}

// The process's other memory may have grown since the budget was set, and peaks in a micro-batch.
Bytes PlanManager::GetHostCapacity(const Trace& trace) const {
  const BudgetedAllocator& host = chunks_.budget(Tier::kHost);
  if (!context_.options.uses_physical_memory) return host.capacity();
  const Bytes chunk_bytes = host.usage().total();
  const Bytes other_growth = std::max(
      trace.GetPeak(&TraceEvent::host_non_chunk_bytes) - (GetResidentMemory() - chunk_bytes),
      Bytes());
  const Bytes available =
      (GetAvailableMemory() - other_growth) / context_.sharding.rank_info().local_world_size;
  return std::min(host.capacity(), chunk_bytes + available);
}

PlannerInput PlanManager::BuildPlannerInput(Trace trace) const {
  const BudgetedAllocator& device = chunks_.budget(Tier::kDevice);
  const BudgetedAllocator& host = chunks_.budget(Tier::kHost);
  const DeviceHeap* heap = chunks_.backend().device_heap();
  const Bytes reserved_bytes =
      context_.gradients.device_bytes() + context_.optimizer.device_bytes() +
      (heap != nullptr ? heap->GetStrandedBytes() + fragmentation_margin_ : Bytes());
  const Bytes host_capacity = GetHostCapacity(trace);
  PlannerInput input{
      .update = context_.optimizer.traits(),
      .trace = std::move(trace),
      .micro_batch_count = micro_batch_count_,
      .device_capacity = device.capacity() - reserved_bytes,
      .host_capacity = host_capacity - unplanned_.host_bytes,
      .device_granularity = device.GetFootprint(Bytes(1)),
      .host_granularity = host.GetFootprint(Bytes(1)),
      .device_staging = device.GetFootprint(context_.optimizer.staging().size()),
      .host_staging = host.GetFootprint(context_.gradients.staging().size()),
      .offload_optimizer = config_.offload_optimizer,
      .offload_weights = config_.offload_weights,
      .forced_mode = config_.placement.update_on_cpu ? offload_mode::kCpuUpdate
                                                     : context_.options.offload_mode,
  };
  for (const ChunkGroupId id : state_.layout().groups().ids()) {
    const Layout::ChunkGroup& group = state_.layout().groups()[id];
    if (group.unsharded_of) {
      const bool has_weights = context_.sharding.keeps_unsharded_weights();
      input.groups.Add({has_weights ? group.element_count : 0, /*trainable=*/false});
      if (has_weights) input.groups[*group.unsharded_of].unsharded_group = id;
    } else {
      const bool was_trained = state_.GetBuffer(id, StateType::kMoment1).exists() ||
                               state_.GetBuffer(id, StateType::kGradient).exists();
      input.groups.Add(
          {group.element_count, group.trainable || was_trained, group.is_cpu_embedding});
    }
  }
  ApplyPlacementLimits(config_.placement, input);
  return input;
}

absl::Status PlanManager::UpdatePlan(Trace trace) {
  if (trace.events.empty()) return absl::OkStatus();
  const ActivePlan* active = context_.executor.active_plan();
  if (active == nullptr) return Replan(std::move(trace), "the first trace is complete");
  const bool accumulation_changed =
      (micro_batch_count_ > 1) != (active->input.micro_batch_count > 1);
  if (std::optional<Trace> drifted = drift_detector_.ObserveTrace(
          active->original_trace, std::move(trace), accumulation_changed)) {
    LogIfError(Replan(*std::move(drifted), "execution differs from the trace"), "replanning");
  } else if (GrowFragmentationMargin()) {
    LogIfError(Replan(active->original_trace, "the device heap is fragmented"), "replanning");
  }
  return absl::OkStatus();
}

// Returns true if the current plan leaves too few free bytes for compacting the device heap.
bool PlanManager::GrowFragmentationMargin() {
  // The heap's layout adapts to a new plan during its first micro-batch.
  constexpr int kMinBatchCount = 2;
  constexpr int kMaxMarginPercent = 4;
  fragmented_batch_count_ =
      chunks_.allocator().ResetFragmentationEventCount() > 0 ? fragmented_batch_count_ + 1 : 0;
  const Bytes one_percent = chunks_.budget(Tier::kDevice).capacity() / 100;
  if (fragmented_batch_count_ < kMinBatchCount ||
      fragmentation_margin_ >= one_percent * kMaxMarginPercent) {
    return false;
  }
  fragmentation_margin_ += one_percent;
  return true;
}

absl::Status PlanManager::Replan(Trace trace, std::string_view reason) {
  Log(std::format("planning for {} trace events, because {}", trace.size(), reason));
  PlannerInput input = BuildPlannerInput(std::move(trace));
  const auto search = std::bind_front(&PlanManager::SearchPlan, this);
  const bool may_retain = config_.keep_regions && !on_demand_;
  CT_ASSIGN_OR_RETURN(ActivePlan plan,
                      may_retain ? PlanWithRetainedActivations(input, search) : search(input));
  plan.original_trace = std::move(input.trace);
  const Tier tier = GetUnplannedGradientTier(plan.resident);
  for (const ChunkGroupId group : unplanned_.gradient_groups) {
    state_.SetPreferredTier(group, StateType::kGradient, tier);
    chunks_.SetKeepHostAllocation(state_.buffer(group, StateType::kGradient), tier == Tier::kHost);
  }
  if (!config_.placement.static_partition) chunks_.allocator().SetDeviceLimit(std::nullopt);
  context_.executor.InstallPlan(std::make_unique<const ActivePlan>(std::move(plan)));
  fragmented_batch_count_ = 0;
  chunks_.allocator().ResetFragmentationEventCount();
  return absl::OkStatus();
}

// They are on the device only if all other optimizer state is too.
Tier PlanManager::GetUnplannedGradientTier(bool resident) const {
  return resident || !config_.offload_optimizer ? Tier::kDevice : Tier::kHost;
}

absl::StatusOr<ActivePlan> PlanManager::SearchPlan(PlannerInput input) {
  LivenessAnalysis liveness(input);
  input.device_capacity -= unplanned_.gradient_bytes;
  CT_ASSIGN_OR_RETURN(input.machine.device_update, GetDeviceUpdateBandwidth());
  std::optional<VerifiedPlan> verified = PlanResident(input, liveness);
  const bool resident = verified.has_value();
  if (GetUnplannedGradientTier(resident) == Tier::kHost) {
    input.device_capacity += unplanned_.gradient_bytes;
    input.host_capacity -= unplanned_.gradient_bytes;
  }
  if (!verified) {
    CT_ASSIGN_OR_RETURN(input.machine, GetBandwidths());
    const ActivePlan* active = context_.executor.active_plan();
    const Plan* current_plan = active != nullptr ? &active->verified.plan : nullptr;
    CT_ASSIGN_OR_RETURN(verified, on_demand_ ? PlanOnDemand(input, liveness)
                                             : PlanOffloaded(input, liveness, current_plan));
  }
  return ActivePlan{std::move(input), std::move(liveness), *std::move(verified), resident};
}

absl::StatusOr<double> PlanManager::GetDeviceUpdateBandwidth() {
  if (machine_) return machine_->device_update;
  if (device_update_bandwidth_) return *device_update_bandwidth_;
  PlannerInput input = BuildPlannerInput({});
  std::erase_if(input.groups, [](const auto& group) { return group.cpu_embedding; });
  const Bytes size = ComputeStateSizes(input).total();
  CT_ASSIGN_OR_RETURN(const double bandwidth, MeasureDeviceUpdate(chunks_, state_.dtypes(), size));
  return device_update_bandwidth_.emplace(bandwidth);
}

absl::StatusOr<MachineBandwidths> PlanManager::GetBandwidths() {
  if (!machine_) {
    const Bytes state_size = ComputeStateSizes(BuildPlannerInput({})).total();
    CT_ASSIGN_OR_RETURN(machine_, MeasureMachine(chunks_, state_.dtypes(), state_size));
  }
  MachineBandwidths machine = machine_.value();
  machine.device_update = device_update_bandwidth_.value_or(machine.device_update);
  // A trace stores these bandwidths and no hyperparameters, so its replay needs this to match.
  if (!context_.optimizer.traits().allows_two_phase) machine.cpu_master_phase = 0;
  return machine;
}

}  // namespace chunktide
