#include "distributed/weight_gatherer.h"

namespace chunktide {

WeightGatherer::WeightGatherer(RuntimeContext& context, Communicator& communicator,
                               LocalParameterStore& local)
    : context_(context), communicator_(communicator), local_(local) {
  for (const ChunkGroupId group : sharding_.chunk_group_ids()) {
    sizes_.Add(state_.GetBuffer(sharding_.GetUnshardedId(group), StateType::kWeight).size);
  }
  gathered_.resize(sizes_.size());
}

Bytes WeightGatherer::GetUnshardedOffset(TensorId tensor) const {
  const int64_t offset = state_.layout().locations()[sharding_.GetUnshardedId(tensor)].offset;
  return state_.GetByteSize(StateType::kWeight, offset);
}

JobHandle WeightGatherer::SubmitAllGather(ChunkGroupId group, std::byte* destination,
                                          JobHandles dependencies) {
  std::vector<CopyArgs> gathers;
  Bytes sent_bytes;
  for (const TensorId tensor : state_.layout().groups()[group].tensors) {
    const Bytes size = state_.GetByteSize(StateType::kWeight, sharding_.GetShardStride(tensor));
    if (size == Bytes()) continue;
    gathers.push_back({destination + GetUnshardedOffset(tensor),
                       state_.data(tensor, StateType::kWeight, Tier::kDevice), size});
    sent_bytes += size * (communicator_.world_size() - 1);
  }
  return communicator_.SubmitOnDevice(
      "gather", {sent_bytes, state_.buffer(group, StateType::kWeight)}, dependencies,
      [gathers = std::move(gathers)](Collectives& collectives) {
        for (const auto& [unsharded, shard, size] : gathers) {
          CT_RETURN_IF_ERROR(collectives.AllGather(CommDevice::kDevice, unsharded, shard, size));
        }
        return absl::OkStatus();
      });
}

absl::Status WeightGatherer::GatherUpdatedWeights(ChunkGroupId group) {
  const BufferId shard = state_.buffer(group, StateType::kWeight);
  const BufferId unsharded = state_.buffer(sharding_.GetUnshardedId(group), StateType::kWeight);
  // Chunk groups are laid out approximately in order of use.
  const Deadline deadline = context_.executor.now() + static_cast<Deadline>(group.index());
  CT_RETURN_IF_ERROR(context_.optimizer.LaunchPendingUpdate(group, deadline));
  const auto submit = [&](const JobHandle& dependency) {
    return SubmitAllGather(group, chunks_.buffer(unsharded).data(Tier::kDevice), {dependency});
  };
  const BufferAccess read{shard, Tier::kDevice, Access::kRead};
  const BufferAccess write{unsharded, Tier::kDevice, Access::kOverwrite};
  CT_RETURN_IF_ERROR(chunks_.Submit({read, write}, deadline, submit).status());
  for (const ChunkGroupId id : {group, sharding_.GetUnshardedId(group)}) {
    if (state_.preferred_tier(id, StateType::kWeight) != Tier::kHost) continue;
    LogIfError(chunks_.Evict(state_.buffer(id, StateType::kWeight), Tier::kDevice, deadline),
               "evicting updated weights");
  }
  return absl::OkStatus();
}

absl::Status WeightGatherer::Unshard(ChunkGroupId group, bool retain) {
  GatheredWeights weights{.retained = true};
  CT_ASSIGN_OR_RETURN(weights.memory, chunks_.allocator().AllocateScratch(sizes_[group]));
  CT_ASSIGN_OR_RETURN(weights.job, local_.SubmitWeightRead(group, [&](const JobHandle& dependency) {
    return SubmitAllGather(group, weights.memory.data(), {dependency});
  }));
  // Weights that are already unsharded are valid, and may be in use.
  if (retain && !IsUnsharded(group)) std::swap(weights, gathered_[group]);
  gathered_[group].retained |= retain;
  DeferFree(std::move(weights));
  return absl::OkStatus();
}

void WeightGatherer::Reshard(ChunkGroupId group) {
  gathered_[group].retained = false;
  if (!IsInUse(group)) DeferFree(std::exchange(gathered_[group], {}));
}

void WeightGatherer::DeferFree(GatheredWeights weights) {
  if (!weights.memory) return;
  chunks_.allocator().DeferFree(
      Tier::kDevice, chunks_.budget(Tier::kDevice).ReclassifyAsBuffer(std::move(weights.memory)),
      weights.job);
}

absl::StatusOr<std::byte*> WeightGatherer::AcquireWeight(TensorId tensor) {
  GatheredWeights& weights = gathered_[sharding_.GetChunkGroup(tensor)];
  CT_RETURN_IF_ERROR(chunks_.jobs().Wait({weights.job}));
  ++weights.use_count;
  return data(tensor);
}

void WeightGatherer::ReleaseWeight(TensorId tensor) {
  const ChunkGroupId group = sharding_.GetChunkGroup(tensor);
  CT_CHECK(gathered_[group].use_count-- > 0);
  if (!gathered_[group].retained) Reshard(group);
}

}  // namespace chunktide
