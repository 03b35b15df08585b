#pragma once

#include "distributed/communicator.h"
#include "runtime/local_parameter_store.h"

namespace chunktide {

// All-gathers the ranks' shards into unsharded weights. Thread-compatible.
class WeightGatherer {
 public:
  WeightGatherer(RuntimeContext& context, Communicator& communicator, LocalParameterStore& local);

  // The unsharded weights' size, for each chunk group.
  const IdVector<ChunkGroupId, Bytes>& sizes() const { return sizes_; }

  // A collective for stages 1 and 2: launches the group's update, and then gathers the weights into
  // its unsharded buffer.
  absl::Status GatherUpdatedWeights(ChunkGroupId group);

  // A collective for stage 3: gathers into scratch memory. That stays allocated while it is in use,
  // and if `retain` until Reshard.
  absl::Status Unshard(ChunkGroupId group, bool retain);
  void Reshard(ChunkGroupId group);
  bool IsUnsharded(ChunkGroupId group) const { return static_cast<bool>(gathered_[group].memory); }
  bool IsInUse(ChunkGroupId group) const { return gathered_[group].use_count > 0; }
  absl::StatusOr<std::byte*> AcquireWeight(TensorId tensor);
  void ReleaseWeight(TensorId tensor);
  std::byte* data(TensorId tensor) const {
    return gathered_[sharding_.GetChunkGroup(tensor)].memory.data() + GetUnshardedOffset(tensor);
  }

 private:
  struct GatheredWeights {
    Allocation memory;
    JobHandle job;
    int use_count = 0;
    bool retained = false;
  };

  JobHandle SubmitAllGather(ChunkGroupId group, std::byte* destination, JobHandles dependencies);
  void DeferFree(GatheredWeights weights);
  Bytes GetUnshardedOffset(TensorId tensor) const;

  RuntimeContext& context_;
  ModelState& state_ = context_.state;
  ChunkManager& chunks_ = context_.chunks;
  const Sharding& sharding_ = context_.sharding;
  Communicator& communicator_;
  LocalParameterStore& local_;
  IdVector<ChunkGroupId, Bytes> sizes_;
  IdVector<ChunkGroupId, GatheredWeights> gathered_;
};

}  // namespace chunktide
