#include "runtime/training_state.h"

namespace chunktide {

Progress TrainingState::GetProgress() const {
  const MutexLock lock(context_.mutex);
  Progress progress = context_.progress;
  progress.loss_scale = context_.loss_scaler.state();
  return progress;
}

void TrainingState::SetProgress(const Progress& progress) {
  const MutexLock lock(context_.mutex);
  context_.progress = progress;
  context_.loss_scaler.Restore(progress.loss_scale);
}

absl::Status TrainingState::ReadLocalShard(TensorSlice slice, Part part, float* values) {
  const MutexLock lock(context_.mutex);
  slice.begin -= context_.sharding.GetLocalShard(slice.tensor).begin;
  return context_.ReadSlice(slice, part, values);
}

absl::Status TrainingState::WriteLocalShard(TensorSlice slice, Part part, const float* values) {
  const MutexLock lock(context_.mutex);
  slice.begin -= context_.sharding.GetLocalShard(slice.tensor).begin;
  return part == Part::kMaster ? context_.accessor.WriteMaster(slice, values)
                               : context_.state.Write(slice, GetMomentType(part), values);
}

bool TrainingState::HasState(Part part, std::optional<TensorId> tensor) const {
  const MutexLock lock(context_.mutex);
  if (tensor && part == Part::kMaster) return context_.accessor.HasMaster(*tensor);
  const StateType type = IsMoment(part) ? GetMomentType(part) : StateType::kWeight;
  const auto exists = [&](ChunkGroupId id) { return context_.state.GetBuffer(id, type).exists(); };
  return tensor ? exists(context_.sharding.GetChunkGroup(*tensor))
                : std::ranges::any_of(context_.sharding.chunk_group_ids(), exists);
}

void TrainingState::ClearState(Part part) {
  const MutexLock lock(context_.mutex);
  const auto types = IsMoment(part) ? std::vector{GetMomentType(part)}
                                    : std::vector{StateType::kWeight, StateType::kMaster};
  for (const ChunkGroupId group : context_.state.layout().groups().ids()) {
    for (const StateType type : types) context_.chunks.Discard(context_.state.buffer(group, type));
  }
  if (part != Part::kMaster) return;
  for (const TensorId tensor : context_.tensors.ids()) context_.accessor.DiscardMaster(tensor);
}

void TrainingState::FreeState(ChunkGroupId group, StateType type) {
  const MutexLock lock(context_.mutex);
  const BufferId buffer = context_.state.buffer(group, type);
  // A peer rank may still read this rank's shard.
  if (context_.chunks.buffer(buffer).use_count > 0 || context_.sharding.is_sharded()) return;
  context_.chunks.SetKeepHostAllocation(buffer, false);
  context_.chunks.Discard(buffer);
  if (type != StateType::kMaster) return;
  for (const TensorId tensor : context_.state.layout().groups()[group].tensors) {
    context_.accessor.DiscardMaster(tensor);
  }
}

}  // namespace chunktide
