#pragma once

#include <optional>
#include <vector>

#include "chunk/chunk_manager.h"
#include "chunk/layout.h"

namespace chunktide {

// Rows of a matrix, in increasing order.
struct RowSelection {
  absl::Span<const int64_t> indices;
  int64_t width = 0;
};

// A model's weights, gradients and optimizer state, as one managed buffer for each state type of
// each chunk group. Nothing is allocated until it is written, so a frozen group costs only its
// weights. Thread-compatible.
class ModelState {
 public:
  struct Options {
    StateDtypes dtypes;
    bool offload_optimizer = true;
    bool offload_weights = true;
  };

  ModelState(ChunkManager& chunks, const Layout& layout, const Options& options);

  ChunkManager& chunks() const { return chunks_; }
  const Layout& layout() const { return layout_; }
  StateDtypes dtypes() const { return dtypes_; }
  // The types whose element size is not zero.
  const std::vector<StateType>& state_types() const { return state_types_; }
  BufferId buffer(ChunkGroupId group, StateType type) const { return buffers_[group][type]; }
  const ManagedBuffer& GetBuffer(ChunkGroupId group, StateType type) const {
    return chunks_.buffer(buffer(group, type));
  }
  Bytes GetByteSize(StateType type, int64_t element_count) const {
    return GetElementSize(dtypes_, type) * element_count;
  }
  std::byte* data(TensorId tensor, StateType type, Tier tier) const;

  // The tier in which a buffer is first allocated. Without one, it goes to the device as long as a
  // quarter of that stays free for activations of unknown size.
  void SetPreferredTier(ChunkGroupId group, StateType type, std::optional<Tier> tier) {
    preferred_tiers_[group][type] = tier;
  }
  std::optional<Tier> preferred_tier(ChunkGroupId group, StateType type) const {
    return preferred_tiers_[group][type];
  }

  // Returns the device or the host, whichever has a valid replica. A buffer without data is
  // allocated in its preferred tier or, if that is full, in the other one.
  absl::StatusOr<Tier> EnsureAllocated(ChunkGroupId group, StateType type);
  // Like EnsureAllocated, but zeroes a new allocation.
  absl::StatusOr<Tier> Materialize(ChunkGroupId group, StateType type, Deadline deadline);

  // Blocking copies to and from the caller's memory, which is on the host by default.
  absl::Status Read(TensorSlice slice, StateType type, void* destination);
  absl::Status Write(TensorSlice slice, StateType type, const void* source,
                     Tier source_tier = Tier::kHost);
  // Gathers rows of a weight on the host, for the caller to copy to the device.
  absl::Status ReadRows(TensorId tensor, const RowSelection& rows, std::byte* destination);

 private:
  absl::Status Copy(const CopyArgs& args, bool is_within_host);

  ChunkManager& chunks_;
  const Layout& layout_;
  const StateDtypes dtypes_;
  std::vector<StateType> state_types_;
  IdVector<ChunkGroupId, PerState<BufferId>> buffers_;
  IdVector<ChunkGroupId, PerState<std::optional<Tier>>> preferred_tiers_;
};

}  // namespace chunktide
