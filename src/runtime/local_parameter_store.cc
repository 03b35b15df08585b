#include "runtime/local_parameter_store.h"

#include <cmath>

namespace chunktide {

absl::Status LocalParameterStore::AcquireGroup(ChunkGroupId group) {
  GroupUse& use = uses_[group];
  const BufferId weights = context_.state.buffer(group, StateType::kWeight);
  if (use.count == 0) {
    BufferGuard guard(chunks_, weights);
    use.position = context_.executor.MatchEvent(EventType::kUse, ToItemId(group));
    context_.miss_count += chunks_.buffer(weights).data(Tier::kDevice) == nullptr ? 1 : 0;
    CT_RETURN_IF_ERROR(context_.optimizer.LaunchPendingUpdate(group, context_.executor.now()));
    CT_RETURN_IF_ERROR(chunks_.Fetch(weights, Tier::kDevice, context_.executor.now()));
    context_.executor.IssuePrefetches();
    use.event = context_.tracer.RecordEvent(EventType::kUse, ToItemId(group), 0);
    use.guard.emplace(std::move(guard));
  }
  ++use.count;
  return absl::OkStatus();
}

void LocalParameterStore::ReleaseGroup(ChunkGroupId group) {
  GroupUse& use = uses_[group];
  CT_CHECK(use.count > 0);
  if (--use.count > 0) return;
  const BufferId weights = context_.state.buffer(group, StateType::kWeight);
  use.guard.reset();
  context_.tracer.RecordRelease(use.event);
  context_.executor.OnRelease(use.position, weights);
}

absl::StatusOr<std::byte*> LocalParameterStore::AcquireWeight(TensorId tensor, Access access,
                                                              bool /*training*/) {
  const ChunkGroupId group = context_.sharding.GetChunkGroup(tensor);
  const BufferId weights = context_.state.buffer(group, StateType::kWeight);
  CT_RETURN_IF_ERROR(AcquireGroup(group));
  const auto wait = [&](const JobHandle& dependency) -> absl::StatusOr<JobHandle> {
    CT_RETURN_IF_ERROR(chunks_.jobs().Wait({dependency}));
    if (access == Access::kWrite) CT_RETURN_IF_ERROR(context_.accessor.BeginWeightWrite(tensor));
    return JobHandle();
  };
  const absl::StatusOr<JobHandle> job =
      chunks_.Submit({{weights, Tier::kDevice, access}}, kImmediately, wait);
  if (!job.ok()) {
    ReleaseGroup(group);
    return job.status();
  }
  return context_.state.data(tensor, StateType::kWeight, Tier::kDevice);
}

void LocalParameterStore::ReleaseWeight(TensorId tensor, bool ends_write) {
  // Only a fatal error can fail it, and the next call reports that.
  if (ends_write) LogIfError(context_.accessor.EndWeightWrite(tensor), "ending a weight write");
  ReleaseGroup(context_.sharding.GetChunkGroup(tensor));
}

absl::StatusOr<JobHandle> LocalParameterStore::SubmitWeightRead(
    ChunkGroupId group, ChunkManager::SubmitFunction submit) {
  const BufferId weights = context_.state.buffer(group, StateType::kWeight);
  CT_RETURN_IF_ERROR(AcquireGroup(group));
  absl::StatusOr<JobHandle> job =
      chunks_.Submit({{weights, Tier::kDevice, Access::kRead}}, kImmediately, submit);
  ReleaseGroup(group);
  return job;
}

absl::Status LocalParameterStore::AddGradient(TensorId tensor, Allocation gradient,
                                              Precision dtype) {
  const auto [group, offset, element_count] = context_.state.layout().locations()[tensor];
  context_.executor.MatchEvent(EventType::kGradient, ToItemId(group));
  // Allocate and prefetch first: when the memory of `gradient` is freed depends on timing.
  const BufferGuard guard(chunks_, context_.state.buffer(group, StateType::kGradient));
  if (element_count > 0 && context_.state.preferred_tier(group, StateType::kGradient)) {
    CT_RETURN_IF_ERROR(context_.gradients.EnsureAllocated(group).status());
  }
  context_.executor.IssuePrefetches();
  context_.tracer.RecordEvent(EventType::kGradient, ToItemId(group), element_count);
  return context_.gradients.AddGradient(tensor, std::move(gradient), dtype,
                                        context_.executor.now());
}

absl::StatusOr<double> LocalParameterStore::BeginStep() {
  CT_ASSIGN_OR_RETURN(const double squared_norm, ComputeSquaredNorm());
  // This allocates, so it runs while a failed Step can still be retried.
  if (std::isfinite(squared_norm)) CT_RETURN_IF_ERROR(context_.accessor.PrepareUpdates());
  return squared_norm;
}

absl::Status LocalParameterStore::ScheduleUpdates(GetHyperparameters get_group,
                                                  StepSettings settings) {
  for (const TensorId tensor : context_.gradients.ConsumeGradients()) {
    context_.optimizer.ScheduleUpdate(tensor, get_group(tensor), settings);
  }
  return absl::OkStatus();
}

absl::Status LocalParameterStore::ReadTensor(TensorId tensor, Part part, float* values) {
  return context_.ReadSlice(context_.state.layout().GetFullSlice(tensor), part, values);
}

absl::Status LocalParameterStore::WriteTensor(TensorId tensor, Part part, const float* values) {
  CT_RETURN_IF_ERROR(context_.LaunchPendingUpdate(tensor));
  return context_.accessor.Write(tensor, part, context_.loss_scaler.scale(), values);
}

absl::Status LocalParameterStore::LoadWeight(TensorId tensor, const void* weights, Tier source) {
  CT_RETURN_IF_ERROR(context_.LaunchPendingUpdate(tensor));
  return context_.accessor.LoadWeight(tensor, weights, source);
}

}  // namespace chunktide
