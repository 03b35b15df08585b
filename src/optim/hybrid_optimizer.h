#pragma once

#include <vector>

#include "chunk/staging_ring.h"
#include "optim/launch_builder.h"
#include "optim/optimizer.h"
#include "optim/update_jobs.h"

namespace chunktide {

// Runs any Optimizer wherever the state is. An update is scheduled at the end of a step, and
// launched later, before the chunk group's next use. ChunkManager then orders it before any other
// access.
//
// The plan decides only whether the CPU or the device computes. On the device, any operands that
// are on the host are staged, which covers every offload mode and any mixture that evictions have
// left. Thread-compatible.
class HybridOptimizer {
 public:
  struct Assignment {
    ChunkGroupId group;
    bool on_cpu = false;
    int first_use = 0;
    // If positive, the update has two phases, and the moment phase is due this much later.
    int moment_phase_delay = 0;
  };

  // `is_sharded` means that peer ranks have the rest of each tensor.
  HybridOptimizer(ModelState& state, const Config& config, bool is_sharded);
  absl::Status AllocateScratch() { return builder_.AllocateScratch(); }
  Bytes device_bytes() const { return builder_.device_bytes(); }
  StagingRing& staging() { return staging_; }
  // Those of the updates scheduled so far, or before the first step those of the config.
  const UpdateTraits& traits() const { return traits_; }

  // The number of updates that `tensor` has had, for the bias correction.
  int64_t step_count(TensorId tensor) const { return step_counts_[tensor]; }
  void SetStepCount(TensorId tensor, int64_t count) { step_counts_[tensor] = count; }

  // `order` is sorted by first use.
  void SetAssignments(std::vector<Assignment> order);
  // The tensor's gradient must be stored, and a group's tensors must be scheduled in layout order.
  void ScheduleUpdate(TensorId tensor, const Hyperparameters& group, const StepSettings& settings);

  // For trust ratios of sharded tensors, before any pending update is launched. ComputeShardNorms
  // blocks, and ApplyTrustRatios takes its results from every rank.
  absl::StatusOr<SquaredNorms> ComputeShardNorms(Deadline deadline);
  void ApplyTrustRatios(const std::vector<SquaredNorms>& shard_norms);

  // BeginUpdates launches the CPU's updates. Both launch staged updates in order, as far as their
  // weights are on the device. `deadline_base` is the deadline of the micro-batch's first event. An
  // update that fails to launch stays pending.
  void BeginUpdates(Deadline deadline_base);
  void ContinueUpdates(Deadline deadline_base);
  // Launches the update of `group` if it has one. On failure it stays pending.
  absl::Status LaunchPendingUpdate(ChunkGroupId group, Deadline deadline);
  absl::Status LaunchPendingUpdates(Deadline deadline);

 private:
  // One chunk group's update while it is being submitted.
  struct Submission {
    ChunkGroupId group;
    Deadline deadline = 0;
    bool computes_only_norms = false;
    StatePlacement placement;
    // For a staged update: the last kernel and the last copy to the host.
    JobHandle last_kernel;
    JobHandle last_store;
  };

  absl::Status SubmitWithFallback(Submission submission);
  absl::Status Submit(Submission submission, bool on_cpu);
  absl::StatusOr<Tier> PrepareOperand(const Submission& submission, StateType type, bool on_cpu);
  std::vector<BufferAccess> ListAccesses(const Submission& submission, UpdatePhase phase,
                                         Tier tier) const;
  absl::Status SubmitInPlace(const Submission& submission, const UpdateJob& job);
  absl::Status SubmitStaged(Submission& submission, const UpdateJobs& jobs);
  void SubmitSlice(Submission& submission, const UpdateJob& job, LaunchBuilder::Slice slice,
                   const JobHandle& dependency);

  ModelState& state_;
  ChunkManager& chunks_;
  const bool is_sharded_;
  UpdateTraits traits_;
  LaunchBuilder builder_;
  const int64_t slice_size_;  // The elements in a staging slot.
  StagingRing staging_;
  IdVector<TensorId, int64_t> step_counts_;
  IdVector<ChunkGroupId, std::vector<PendingUpdate>> pending_;
  IdVector<ChunkGroupId, Assignment> assignments_;
  std::vector<Assignment> order_;
  size_t next_index_ = 0;  // In `order_`.
};

}  // namespace chunktide
