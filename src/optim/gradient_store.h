#pragma once

#include <optional>
#include <vector>

#include "chunk/model_state.h"
#include "chunk/staging_ring.h"

namespace chunktide {

// The accumulated gradients of the current step, and their norm. Each gradient is added in the tier
// that has its chunk group's buffer, and the same kernel computes the norm of the result.
// A group's pending update must be launched before its gradients are accessed. Thread-compatible.
class GradientStore {
 public:
  explicit GradientStore(ModelState& state);
  absl::Status AllocateScratch();
  Bytes device_bytes() const { return device_norms_.size(); }
  StagingRing& staging() { return staging_; }

  // Allocates the gradient buffer of `group` if necessary, and returns its tier.
  absl::StatusOr<Tier> EnsureAllocated(ChunkGroupId group) {
    is_touched_[group] = true;
    return state_.EnsureAllocated(group, StateType::kGradient);
  }

  // `gradient` is device memory that the compute stream can read, accounted as an activation.
  // `dtype` is the weight dtype or the gradient dtype.
  absl::Status AddGradient(TensorId tensor, Allocation gradient, Precision dtype, Deadline now);
  // Adds, on the host, a gradient that is zero outside `rows`.
  absl::Status AddRows(TensorId tensor, const RowSelection& rows, const std::byte* values);
  // `values` is host memory in the gradient dtype.
  absl::Status ReplaceGradient(TensorId tensor, const void* values);
  void DropGradient(TensorId tensor) { tensors_[tensor].norm_tier.reset(); }
  bool HasGradient(TensorId tensor) const { return tensors_[tensor].norm_tier.has_value(); }
  // Frees the buffer of `group` if it has no gradient left. The group must have no pending update.
  void FreeIfEmpty(ChunkGroupId group);

  // Of all gradients together. Waits for backward and for the additions on the host.
  absl::StatusOr<double> ComputeSquaredNorm();
  // Ends the step, and returns the tensors that have a gradient, in layout order. The caller then
  // discards their groups' buffers.
  std::vector<TensorId> ConsumeGradients();
  // Ends the step without an update.
  void DiscardGradients();

 private:
  struct TensorState {
    int64_t first_block = 0;
    std::optional<Tier> norm_tier;  // Set while there is a gradient.
  };

  // Both return the last job that reads `args.source`.
  absl::StatusOr<JobHandle> CopyToHost(BufferId id, AccumulateArgs args, Deadline now);
  absl::StatusOr<JobHandle> AddOnHost(BufferId buffer, const AccumulateArgs& args, Deadline now);
  void ScatterAddRows(TensorId tensor, const RowSelection& rows, const std::byte* values);
  float* GetBlockNorms(TensorId tensor, Tier tier);

  ModelState& state_;
  ChunkManager& chunks_;
  const int64_t slice_size_;  // The elements in a staging slot.
  StagingRing staging_;
  IdVector<TensorId, TensorState> tensors_;
  IdVector<ChunkGroupId, bool> is_touched_;
  Allocation device_norms_;
  PerTier<std::vector<float>> block_norms_;  // ComputeSquaredNorm copies the device's here.
  JobHandle last_host_addition_;
};

}  // namespace chunktide
