#pragma once

#include <optional>

#include "runtime/parameter_store.h"
#include "runtime/runtime_context.h"

namespace chunktide {

// Reads and writes a runtime's state outside its steps, for users and checkpoints. Thread-safe.
class TrainingState {
 public:
  TrainingState(RuntimeContext& context, ParameterStore& store)
      : context_(context), store_(store) {}

  Progress GetProgress() const;
  void SetProgress(const Progress& progress);
  int64_t GetUpdateCount(TensorId id) const {
    return CallLocked(&HybridOptimizer::step_count, context_.optimizer, id);
  }
  void SetUpdateCount(TensorId id, int64_t count) {
    CallLocked(&HybridOptimizer::SetStepCount, context_.optimizer, id, count);
  }
  // On any rank.
  bool HasGradient(TensorId id) const {
    return CallLocked(&ParameterStore::HasGradient, store_, id);
  }
  void DropGradient(TensorId id) { CallLocked(&ParameterStore::DropGradient, store_, id); }

  // `values` is the unsharded tensor. All ranks must make the same writes, and get rank 0's values.
  absl::Status ReadTensor(TensorId id, Part part, float* values) {
    return CallLocked(&ParameterStore::ReadTensor, store_, id, part, values);
  }
  absl::Status WriteTensor(TensorId id, Part part, const float* values) {
    return CallLocked(&ParameterStore::WriteTensor, store_, id, part, values);
  }
  // `weights` has the weights' dtype. With several ranks, `source` must be the host.
  absl::Status LoadWeight(TensorId id, const void* weights, Tier source) {
    return CallLocked(&ParameterStore::LoadWeight, store_, id, weights, source);
  }

  // For checkpoints. `slice` is within Sharding::GetLocalShard, and peer ranks do not take part.
  // After weights are written, all ranks must call AllGatherWeights.
  absl::Status ReadLocalShard(TensorSlice slice, Part part, float* values);
  absl::Status WriteLocalShard(TensorSlice slice, Part part, const float* values);
  absl::Status AllGatherWeights() { return CallLocked(&ParameterStore::AllGatherWeights, store_); }

  // Whether `part` has ever been written, in the chunk group of `tensor` or else in any. For
  // kMaster and one tensor, that is whether the master may differ from the weight.
  bool HasState(Part part, std::optional<TensorId> tensor = std::nullopt) const;
  // Zeroes `part` in all tensors. No update may be pending, and no weight in use.
  void ClearState(Part part);
  // Frees a buffer permanently, while an engine is destroyed.
  void FreeState(ChunkGroupId group, StateType type);

 private:
  template <typename Method, typename... Args>
  std::invoke_result_t<Method, Args...> CallLocked(Method method, Args&&... args) const {
    const MutexLock lock(context_.mutex);
    return std::invoke(method, std::forward<Args>(args)...);
  }

  RuntimeContext& context_;
  ParameterStore& store_;
};

}  // namespace chunktide
