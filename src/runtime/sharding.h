#pragma once

#include <algorithm>

#include "chunk/layout.h"
#include "optim/optimizer.h"
#include "runtime/rank_group.h"

namespace chunktide {

// Which part of a model one rank stores.
//
// Every tensor is split into one shard for each rank, by its size alone. A tensor's id names this
// rank's optimizer state: its shard, or at stage 0 the full tensor. With several ranks it also has
// unsharded buffers, for the all-gathered weights at stages 1 and 2, gradients that are not yet
// reduced, and OneBitAdam's compression errors. Those that are not needed are never allocated.
class Sharding {
 public:
  Sharding(const TensorSpecs& tensors, const Config& config, const RankInfo& rank_info);

  const RankInfo& rank_info() const { return rank_info_; }
  int stage() const { return stage_; }
  const Layout& layout() const { return layout_; }

  bool is_sharded() const { return stage_ > 0; }
  bool keeps_unsharded_weights() const { return stage_ == 1 || stage_ == 2; }
  bool gathers_on_use() const { return stage_ == 3; }
  // Whether gradients are reduced only at the accumulation boundary.
  bool defers_reduction() const { return defers_reduction_; }
  // Whether gradients ever wait in unsharded buffers for their reduction.
  bool accumulates_locally() const { return accumulates_locally_; }

  // These exclude the ids of unsharded buffers.
  auto tensor_ids() const { return MakeIdRange<TensorId>(tensor_count_); }
  auto chunk_group_ids() const { return MakeIdRange<ChunkGroupId>(group_count_); }

  ChunkGroupId GetChunkGroup(TensorId tensor) const { return layout_.locations()[tensor].group; }
  TensorId GetUnshardedId(TensorId id) const { return TensorId(tensor_count_ + id.index()); }
  ChunkGroupId GetUnshardedId(ChunkGroupId id) const {
    return ChunkGroupId(group_count_ + id.index());
  }

  // These count elements of the unsharded tensor.
  int64_t GetElementCount(TensorId tensor) const {
    return layout_.locations()[is_sharded() ? GetUnshardedId(tensor) : tensor].element_count;
  }
  int64_t GetShardStride(TensorId tensor) const {
    return Layout::GetShardCapacity(GetElementCount(tensor), rank_info_.world_size);
  }
  TensorSlice GetShard(TensorId tensor, int rank) const {
    const int64_t begin = std::min(GetShardStride(tensor) * rank, GetElementCount(tensor));
    return {tensor, begin, std::min(GetShardStride(tensor), GetElementCount(tensor) - begin)};
  }
  TensorSlice GetLocalShard(TensorId tensor) const {
    return is_sharded() ? GetShard(tensor, rank_info_.rank) : layout_.GetFullSlice(tensor);
  }

 private:
  const RankInfo rank_info_;
  Layout layout_;
  const size_t tensor_count_;
  const size_t group_count_;
  int stage_ = 0;
  bool defers_reduction_ = false;
  bool accumulates_locally_ = false;
};

inline Sharding::Sharding(const TensorSpecs& tensors, const Config& config,
                          const RankInfo& rank_info)
    : rank_info_(rank_info),
      layout_(config.chunk_size ? Layout(tensors, *config.chunk_size, rank_info.world_size)
                                : Layout::SearchChunkSize(tensors, rank_info.world_size)),
      tensor_count_(tensors.size()),
      group_count_(layout_.groups().size()) {
  if (rank_info.world_size == 1) return;
  stage_ = GetOptimizer(config.rule).compresses_momentum ? 0 : config.distribution.stage;
  defers_reduction_ = stage_ <= 1 && config.gradient_accumulation_steps > 1;
  accumulates_locally_ = defers_reduction_ || !config.distribution.overlap;
  const Layout unsharded = layout_;
  if (is_sharded()) layout_ = unsharded.GetShard(rank_info.rank, rank_info.world_size);
  layout_.AddUnshardedGroups(unsharded);
}

}  // namespace chunktide
