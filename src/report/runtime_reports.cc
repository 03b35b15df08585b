#include "report/runtime_reports.h"

namespace chunktide {
namespace {

PlanReport BuildPlanReport(const RuntimeContext& context) {
  const Layout& layout = context.state.layout();
  const ChunkManager& chunks = context.chunks;
  PlanReport report{
      .version = context.executor.plan_version(),
      .device = chunks.backend().name(),
      .device_budget = chunks.budget(Tier::kDevice).capacity().count(),
      .host_budget = chunks.budget(Tier::kHost).capacity().count(),
      .chunk_size = layout.chunk_size(),
      .chunks = layout.chunk_count(),
      .padding = layout.padding_fraction(),
      .ranks = context.sharding.rank_info().world_size,
      .stage = context.sharding.stage(),
      .pageable = chunks.backend().pinning_failed(),
  };
  const ActivePlan* active = context.executor.active_plan();
  if (active == nullptr) return report;
  const auto& [plan, footprint, estimate, cost] = active->verified;
  for (const ChunkGroupId group : context.sharding.chunk_group_ids()) {
    const int64_t count = layout.groups()[group].parameter_count;
    const StatePlacement mode = plan.offload_modes[group];
    if (mode == offload_mode::kFrozen) report.frozen += count;
    if (mode == offload_mode::kResident) report.resident += count;
    if (mode == offload_mode::kGradientOffload) report.parked += count;
    if (mode == offload_mode::kOptimizerOffload) report.streamed += count;
    if (mode.updates_on_cpu()) report.cpu += count;
    if (mode.is_two_phase) report.split += count;
    const ItemId item = ToItemId(active->input.groups[group].unsharded_group.value_or(group));
    if (footprint.offloaded[item]) report.cached += count;
  }
  for (const ItemId item : footprint.offloaded.ids()) {
    if (active->liveness.IsChunkGroup(item) || !footprint.offloaded[item]) continue;
    report.offloaded_input_bytes += active->liveness.items()[item].size.count();
  }
  for (const TraceEvent& event : active->input.trace.events) {
    report.regions += event.retainable_bytes > Bytes() ? 1 : 0;
    report.kept_regions += event.retained ? 1 : 0;
  }
  report.activation_bytes = active->input.trace.GetPeak(&TraceEvent::activations).count();
  const Bytes norm_bytes = context.gradients.device_bytes() + context.optimizer.device_bytes();
  report.device_bytes = (footprint.device_peak + norm_bytes).count();
  report.host_bytes = footprint.host.count();
  report.predicted_step_seconds = estimate.seconds;
  return report;
}

}  // namespace

PlanReport GetPlanReport(Runtime& runtime) {
  const MutexLock lock(runtime.context().mutex);
  return BuildPlanReport(runtime.context());
}

void StartProfile(Runtime& runtime) {
  RuntimeContext& context = runtime.context();
  const MutexLock lock(context.mutex);
  context.on_next_micro_batch = [&context] {
    CT_RETURN_IF_ERROR(context.tracer.StartCallLog());
    context.chunks.StartLog();
    context.chunks.jobs().StartLog();
    return absl::OkStatus();
  };
}

bool IsProfiling(Runtime& runtime) {
  const MutexLock lock(runtime.context().mutex);
  return runtime.context().tracer.logging();
}

absl::StatusOr<Profile> TakeProfile(Runtime& runtime) {
  RuntimeContext& context = runtime.context();
  ChunkManager& chunks = context.chunks;
  const MutexLock lock(context.mutex);
  CT_RETURN_IF_ERROR(context.tracer.Pause());
  CT_ASSIGN_OR_RETURN(MemoryTracer::CallLog log, context.tracer.TakeCallLog());
  Profile profile{.recorded_trace = {.config = context.config,
                                     .world_size = context.sharding.rank_info().world_size,
                                     .device_capacity = chunks.budget(Tier::kDevice).capacity(),
                                     .host_capacity = chunks.budget(Tier::kHost).capacity(),
                                     .tensors = context.tensors,
                                     .calls = std::move(log.calls)},
                  .compute = std::move(log.compute),
                  .jobs = chunks.jobs().StopLog(),
                  .changes = chunks.StopLog(),
                  .plan = BuildPlanReport(context),
                  .simulated = chunks.backend().simulator() != nullptr};
  CT_ASSIGN_OR_RETURN(profile.recorded_trace.machine, context.plan_manager.GetBandwidths());
  const auto& groups = context.state.layout().groups();
  for (const ChunkGroupId id : groups.ids()) {
    if (!groups[id].unsharded_of) profile.group_tensors.Add(groups[id].tensors);
    for (const StateType type : context.state.state_types()) {
      profile.owners[context.state.buffer(id, type)] = {groups[id].unsharded_of.value_or(id), type};
    }
  }
  profile.staging_buffers = {context.optimizer.staging().buffer(),
                             context.gradients.staging().buffer()};
  return profile;
}

}  // namespace chunktide
