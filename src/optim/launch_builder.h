#pragma once

#include <array>
#include <span>
#include <vector>

#include "chunk/model_state.h"

namespace chunktide {

// One tensor's scheduled update. [begin, end) is its range in the chunk group.
struct PendingUpdate {
  TensorId tensor;
  int64_t begin = 0;
  int64_t end = 0;
  UpdateScalars scalars;
};

// For each tensor, the squared norms of its weights and of its step direction.
using SquaredNorms = IdVector<TensorId, std::array<float, 2>>;

// Converts pending updates to kernel launches, and owns the scratch memory for trust ratios.
//
// A trust ratio covers the entire tensor however the group is sliced, and is computed where the
// update runs, with no copy to the host. If tensors are sharded, only the norms are computed, and
// the caller applies the ratio.
class LaunchBuilder {
 public:
  // Elements [begin, end) of a chunk group. `data` points at element `begin` of each state type.
  struct Slice {
    int64_t begin = 0;
    int64_t end = 0;
    PerState<std::byte*> data{};
  };

  LaunchBuilder(const ModelState& state, bool uses_trust_ratio, bool is_sharded);
  absl::Status AllocateScratch();
  Bytes device_bytes() const { return device_scratch_.size(); }

  // Every slice but a group's last must have at least this many elements.
  int64_t GetMinSliceSize() const;
  // Returns the last offset up to `max_end` at which a slice may end.
  int64_t FindSliceEnd(std::span<const PendingUpdate> updates, int64_t max_end) const;

  // Returns the launches of an UpdateJob's `phase`, for operands in `tier`.
  std::vector<StreamOperation> BuildLaunches(std::span<const PendingUpdate> updates,
                                             UpdatePhase phase, const Slice& slice, Tier tier);
  // The norm launches must have completed.
  absl::StatusOr<SquaredNorms> ReadSquaredNorms();

 private:
  bool uses_trust_ratio() const { return !host_scratch_.empty(); }

  const ModelState& state_;
  const bool is_sharded_;
  IdVector<TensorId, Tier> norm_tiers_;
  // Each tensor has its trust ratio, its weights' block norms and its direction's, in that order.
  IdVector<TensorId, int64_t> scratch_offsets_;
  std::vector<float> host_scratch_;
  Allocation device_scratch_;
};

}  // namespace chunktide
