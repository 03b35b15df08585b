#include "optim/hybrid_optimizer.h"

#include <algorithm>
#include <ranges>

#include "base/log.h"
#include "base/status.h"
#include "kernel/cpu.h"

namespace chunktide {
namespace {

// Every state type but the weights can be staged.
Bytes GetStagedElementSize(const ModelState& state) {
  return BuildUpdateJobs(offload_mode::kOptimizerOffload, {state.dtypes()}).front().h2d_bytes;
}

// Slices are long enough to copy at full bandwidth, if the ring then takes little of the budget.
int64_t ChooseSliceSize(const ModelState& state, const Placement& placement, int64_t min_size) {
  constexpr int64_t kMaxSize = 1 << 23;
  constexpr int64_t kBudgetDivisor = 32;
  const double fraction = placement.static_partition ? placement.warmup_share.value_or(1) : 1;
  const Bytes budget = state.chunks().budget(Tier::kDevice).capacity().ScaleBy(fraction);
  const int64_t size =
      std::min(budget / (GetStagedElementSize(state) * StagingRing::kSlotCount * kBudgetDivisor),
               state.layout().GetMaxTrainableGroupSize());
  return RoundUp(std::clamp(size, min_size, kMaxSize), Layout::kAlignment);
}

JobInfo DescribeLaunches(const std::vector<StreamOperation>& launches, UpdatePhase phase,
                         const ModelState& state, ChunkGroupId group) {
  JobInfo info{Bytes(), state.buffer(group, StateType::kWeight), phase == UpdatePhase::kMaster};
  for (const auto& launch : launches) info.bytes += GetTraffic(std::get<UpdateArgs>(launch));
  return info;
}

absl::Status LaunchAll(Backend& backend, Stream stream, std::span<const StreamOperation> launches) {
  for (const StreamOperation& launch : launches) CT_RETURN_IF_ERROR(backend.Launch(stream, launch));
  return absl::OkStatus();
}

}  // namespace

HybridOptimizer::HybridOptimizer(ModelState& state, const Config& config, bool is_sharded)
    : state_(state),
      chunks_(state.chunks()),
      is_sharded_(is_sharded),
      traits_{state.dtypes(), GetOptimizer(config.rule).uses_trust_ratio,
              AllowsTwoPhase(ComputeScalars(config.optimizer, 1, {config.rule}))},
      builder_(state, traits_.uses_trust_ratio, is_sharded),
      slice_size_(ChooseSliceSize(state, config.placement, builder_.GetMinSliceSize())),
      staging_(chunks_, Tier::kDevice, GetStagedElementSize(state) * slice_size_),
      step_counts_(state.layout().locations().size()),
      pending_(state.layout().groups().size()),
      assignments_(state.layout().groups().size()) {}

void HybridOptimizer::SetAssignments(std::vector<Assignment> order) {
  order_ = std::move(order);
  next_index_ = order_.size();
  for (const Assignment& assignment : order_) assignments_[assignment.group] = assignment;
}

void HybridOptimizer::ScheduleUpdate(TensorId tensor, const Hyperparameters& group,
                                     const StepSettings& settings) {
  const Layout::TensorLocation& location = state_.layout().locations()[tensor];
  ++step_counts_[tensor];
  if (location.element_count == 0) return;
  std::vector<PendingUpdate>& updates = pending_[location.group];
  CT_CHECK(updates.empty() || updates.back().end <= location.offset);
  updates.push_back({tensor, location.offset, location.offset + location.element_count,
                     ComputeScalars(group, step_counts_[tensor], settings)});
  traits_.allows_two_phase &= AllowsTwoPhase(updates.back().scalars);
}

absl::StatusOr<SquaredNorms> HybridOptimizer::ComputeShardNorms(Deadline deadline) {
  absl::Status status;
  for (const ChunkGroupId group : pending_.ids()) {
    if (pending_[group].empty()) continue;
    status.Update(SubmitWithFallback({group, deadline, /*computes_only_norms=*/true}));
  }
  status.Update(chunks_.jobs().Drain());
  CT_RETURN_IF_ERROR(status);
  return builder_.ReadSquaredNorms();
}

void HybridOptimizer::ApplyTrustRatios(const std::vector<SquaredNorms>& shard_norms) {
  // Each shard is passed as one block in the kTrustRatio phase.
  const size_t shard_count = shard_norms.size();
  std::vector<float> block_norms(2 * shard_count);
  for (PendingUpdate& update : std::views::join(pending_)) {
    for (size_t i = 0; i < block_norms.size(); ++i) {
      block_norms[i] = shard_norms[i % shard_count][update.tensor][i / shard_count];
    }
    float trust_ratio = 1;
    RunOnCpu(chunks_.backend().thread_pool(),
             UpdateArgs{.scalars = update.scalars,
                        .element_count = kNormBlockSize * std::ssize(shard_norms),
                        .phase = UpdatePhase::kTrustRatio,
                        .block_norms = block_norms.data(),
                        .trust_ratio = &trust_ratio});
    update.scalars.step_size *= trust_ratio;
  }
}

void HybridOptimizer::BeginUpdates(Deadline deadline_base) {
  for (const auto& [group, on_cpu, first_use, delay] : order_) {
    if (!on_cpu) continue;
    LogIfError(LaunchPendingUpdate(group, deadline_base + first_use), "an early update");
  }
  next_index_ = 0;
  ContinueUpdates(deadline_base);
}

void HybridOptimizer::ContinueUpdates(Deadline deadline_base) {
  for (; next_index_ < order_.size(); ++next_index_) {
    const auto& [group, on_cpu, first_use, delay] = order_[next_index_];
    const auto is_on_device = [&](StateType type) {
      return state_.GetBuffer(group, type).is_valid(Tier::kDevice);
    };
    if (pending_[group].empty() || is_on_device(StateType::kGradient)) continue;
    if (!is_on_device(StateType::kWeight)) return;
    LogIfError(LaunchPendingUpdate(group, deadline_base + first_use), "an early update");
  }
}

absl::Status HybridOptimizer::LaunchPendingUpdates(Deadline deadline) {
  for (const ChunkGroupId group : pending_.ids()) {
    CT_RETURN_IF_ERROR(LaunchPendingUpdate(group, deadline));
  }
  return absl::OkStatus();
}

absl::Status HybridOptimizer::LaunchPendingUpdate(ChunkGroupId group, Deadline deadline) {
  if (pending_[group].empty()) return absl::OkStatus();
  CT_RETURN_IF_ERROR(SubmitWithFallback({group, deadline}));
  pending_[group].clear();
  chunks_.Discard(state_.buffer(group, StateType::kGradient));

  const BufferId weights = state_.buffer(group, StateType::kWeight);
  if (chunks_.buffer(weights).data(Tier::kDevice) != nullptr) {
    CT_RETURN_IF_ERROR(chunks_.Fetch(weights, Tier::kDevice, deadline));
  }
  for (const StateType type : state_.state_types()) {
    if (type == StateType::kWeight || state_.preferred_tier(group, type) != Tier::kHost) continue;
    LogIfError(chunks_.Evict(state_.buffer(group, type), Tier::kDevice, deadline),
               "evicting optimizer state");
  }
  return absl::OkStatus();
}

// If neither processor has the memory, the error describes the planned one.
absl::Status HybridOptimizer::SubmitWithFallback(Submission submission) {
  const bool on_cpu = assignments_[submission.group].on_cpu;
  absl::Status status = Submit(submission, on_cpu);
  if (!IsOutOfBudget(status)) return status;
  LogIfError(status, "an update on the planned processor");
  const absl::Status fallback_status = Submit(std::move(submission), !on_cpu);
  return IsOutOfBudget(fallback_status) ? status : fallback_status;
}

// Allocates all that the update needs before it submits any kernel.
absl::Status HybridOptimizer::Submit(Submission submission, bool on_cpu) {
  std::vector<BufferGuard> guards;
  StatePlacement& placement = submission.placement;
  for (const StateType type : state_.state_types()) {
    guards.emplace_back(chunks_, state_.buffer(submission.group, type));
    CT_ASSIGN_OR_RETURN(placement.tiers[type], PrepareOperand(submission, type, on_cpu));
  }
  placement.is_two_phase = on_cpu && assignments_[submission.group].moment_phase_delay > 0;

  UpdateJobs jobs = BuildUpdateJobs(placement, traits_);
  if (submission.computes_only_norms) {
    jobs.resize(1);
  } else if (is_sharded_ && traits_.uses_trust_ratio) {
    jobs.erase(jobs.begin());  // ComputeShardNorms has run it.
  }
  if (placement.NeedsStaging()) return SubmitStaged(submission, jobs);
  for (const UpdateJob& job : jobs) CT_RETURN_IF_ERROR(SubmitInPlace(submission, job));
  return absl::OkStatus();
}

// Makes a replica valid, and returns its tier.
absl::StatusOr<Tier> HybridOptimizer::PrepareOperand(const Submission& submission, StateType type,
                                                     bool on_cpu) {
  const BufferId id = state_.buffer(submission.group, type);
  const bool can_return_to_device =
      state_.preferred_tier(submission.group, type) == Tier::kDevice &&
      chunks_.allocator().GetAvailableBytes(Tier::kDevice) >= chunks_.buffer(id).size;
  if (!on_cpu && type != StateType::kWeight && !can_return_to_device) {
    return state_.Materialize(submission.group, type, submission.deadline);
  }
  const Tier tier = on_cpu ? Tier::kHost : Tier::kDevice;
  CT_RETURN_IF_ERROR(chunks_.Fetch(id, tier, submission.deadline));
  return tier;
}

std::vector<BufferAccess> HybridOptimizer::ListAccesses(const Submission& submission,
                                                        UpdatePhase phase, Tier tier) const {
  std::vector<BufferAccess> accesses;
  for (const StateType type : state_.state_types()) {
    const std::optional<Access> access = GetAccesses(phase)[type];
    if (!access || submission.placement.tiers[type] != tier) continue;
    accesses.push_back({state_.buffer(submission.group, type), tier, *access});
  }
  return accesses;
}

absl::Status HybridOptimizer::SubmitInPlace(const Submission& submission, const UpdateJob& job) {
  const ChunkGroupId group = submission.group;
  const Tier tier = submission.placement.updates_on_cpu() ? Tier::kHost : Tier::kDevice;
  LaunchBuilder::Slice slice{0, pending_[group].back().end};
  for (const StateType type : state_.state_types()) {
    slice.data[type] = state_.GetBuffer(group, type).data(tier);
  }
  auto launches = builder_.BuildLaunches(pending_[group], job.phase, slice, tier);
  const std::vector<BufferAccess> accesses = ListAccesses(submission, job.phase, tier);
  if (tier == Tier::kDevice) {
    return chunks_.RunInline(
        accesses, [&] { return LaunchAll(chunks_.backend(), Stream::kCompute, launches); });
  }
  Deadline deadline = submission.deadline;
  if (job.phase == UpdatePhase::kMoments) deadline += assignments_[group].moment_phase_delay;
  const JobInfo info = DescribeLaunches(launches, job.phase, state_, group);
  const auto submit = [&](const JobHandle& dependency) {
    return chunks_.jobs().SubmitToCpu(deadline, {dependency}, std::move(launches), info);
  };
  return chunks_.Submit(accesses, deadline, submit).status();
}

// The device's operands are ready after the last kernel, and the host's after the last store.
absl::Status HybridOptimizer::SubmitStaged(Submission& submission, const UpdateJobs& jobs) {
  CT_ASSIGN_OR_RETURN(const BufferGuard staging_guard, staging_.Acquire());
  const std::vector<PendingUpdate>& updates = pending_[submission.group];
  // The last job's accesses include those of any earlier one.
  const auto host_accesses = ListAccesses(submission, jobs.back().phase, Tier::kHost);
  const auto device_accesses = ListAccesses(submission, jobs.back().phase, Tier::kDevice);
  const auto submit = [&](const JobHandle& host_dependency) -> absl::StatusOr<JobHandle> {
    const auto submit_slices = [&](const JobHandle& device_dependency) {
      const JobHandle dependency = chunks_.jobs().Join({host_dependency, device_dependency});
      for (const UpdateJob& job : jobs) {
        for (int64_t begin = updates.front().begin; begin < updates.back().end;) {
          const int64_t end = builder_.FindSliceEnd(updates, begin + slice_size_);
          SubmitSlice(submission, job, {std::exchange(begin, end), end}, dependency);
        }
      }
      return submission.last_kernel;
    };
    CT_RETURN_IF_ERROR(chunks_.Submit(device_accesses, kImmediately, submit_slices).status());
    return submission.last_store;
  };
  return chunks_.Submit(host_accesses, kImmediately, submit).status();
}

void HybridOptimizer::SubmitSlice(Submission& submission, const UpdateJob& job,
                                  LaunchBuilder::Slice slice, const JobHandle& dependency) {
  auto& [group, deadline, computes_only_norms, placement, last_kernel, last_store] = submission;
  staging_.Submit([&](std::byte* slot, const JobHandle& slot_last_use) {
    std::vector<CopyArgs> loads;
    std::vector<CopyArgs> stores;
    for (const StateType type : state_.state_types()) {
      const Tier tier = placement.IsStaged(type) ? Tier::kHost : Tier::kDevice;
      std::byte* data =
          state_.GetBuffer(group, type).data(tier) + state_.GetByteSize(type, slice.begin);
      slice.data[type] = tier == Tier::kDevice ? data : slot;
      if (tier == Tier::kDevice) continue;
      const Bytes size = state_.GetByteSize(type, slice.end - slice.begin);
      loads.push_back({slot, data, size});
      if (GetAccesses(job.phase)[type] == Access::kWrite) stores.push_back({data, slot, size});
      slot = slot + state_.GetByteSize(type, slice_size_);
    }
    // Profiles attribute the copies to this buffer.
    const BufferId buffer =
        state_.buffer(group, loads.size() > 1 ? StateType::kMoment1 : StateType::kGradient);
    const JobHandle load =
        chunks_.mover().SubmitCopies(Tier::kHost, Tier::kDevice, std::move(loads), deadline,
                                     {dependency, slot_last_use}, buffer);
    std::vector<StreamOperation> launches =
        builder_.BuildLaunches(pending_[group], job.phase, slice, Tier::kDevice);
    const JobInfo info = DescribeLaunches(launches, job.phase, state_, group);
    auto launch_all = [&backend = chunks_.backend(), launches = std::move(launches)] {
      return LaunchAll(backend, Stream::kUpdate, launches);
    };
    last_kernel = chunks_.jobs().Submit(QueueId::kUpdate, deadline, {load, last_kernel},
                                        std::move(launch_all), info);
    if (stores.empty()) return last_store = last_kernel;
    return last_store = chunks_.mover().SubmitCopies(Tier::kDevice, Tier::kHost, std::move(stores),
                                                     deadline, {last_kernel, last_store}, buffer);
  });
}

}  // namespace chunktide
