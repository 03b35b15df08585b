#pragma once

#include <map>
#include <vector>

#include "chunk/model_state.h"
#include "chunktide/part.h"
#include "optim/gradient_store.h"

namespace chunktide {

inline bool IsMoment(Part part) { return part == Part::kMoment1 || part == Part::kMoment2; }
inline StateType GetMomentType(Part part) {
  return part == Part::kMoment1 ? StateType::kMoment1 : StateType::kMoment2;
}

// Converts one tensor's stored state to and from fp32, and keeps each weight consistent with its
// master. The chunk group's pending update must have been launched. Thread-compatible.
class StateAccessor {
 public:
  StateAccessor(ModelState& state, GradientStore& gradients)
      : state_(state), gradients_(gradients), weight_dtype_(state.dtypes().weight) {}

  // `loss_scale` is the factor that stored gradients include.
  absl::Status Read(TensorSlice slice, Part part, double loss_scale, float* values);
  absl::Status Write(TensorId tensor, Part part, double loss_scale, const float* values);
  // Sets the masters to `values`, and the weights as an update would round them.
  absl::Status WriteMaster(TensorSlice slice, const float* values);
  // Sets only the weights, with the same rounding.
  absl::Status WriteRoundedWeight(TensorId tensor, const float* values);
  // Sets the weight and its master from values in the weights' dtype.
  absl::Status LoadWeight(TensorId tensor, const void* weights, Tier source);
  // Whether the tensor's masters may differ from its weights.
  bool HasMaster(TensorId tensor) const;

  // Call these around a write to the weight alone. An element keeps its master whenever it has the
  // value that it had after the last update, so neither clamping nor a reverted swap loses
  // precision. Any other element's master equals its weight.
  absl::Status BeginWeightWrite(TensorId tensor);
  absl::Status EndWeightWrite(TensorId tensor);

  // Makes the master buffers valid for every tensor that has a gradient. Call it before scheduling
  // updates, which read those buffers directly.
  absl::Status PrepareUpdates();
  // Frees what this class stores for the tensor's masters.
  void DiscardMaster(TensorId tensor);

 private:
  using ByteArray = std::vector<std::byte>;

  TensorSlice GetSlice(TensorId tensor) const { return state_.layout().GetFullSlice(tensor); }
  ChunkGroupId GetChunkGroup(TensorId id) const { return state_.layout().locations()[id].group; }
  ByteArray MakeZeros(TensorSlice slice, StateType type) const {
    return ByteArray(state_.GetByteSize(type, slice.element_count).size());
  }
  absl::StatusOr<ByteArray> ReadBytes(TensorSlice slice, StateType type);

  bool UsesFrozenStore(TensorId tensor) const;
  // Returns the StateType::kMaster bytes that belong to the slice's current `weights`.
  absl::StatusOr<ByteArray> ReadMasterBytes(TensorSlice slice, const ByteArray& weights);
  absl::Status WriteMasterBytes(TensorSlice slice, const ByteArray& masters);
  // Clears the remainders of overwritten elements, and frees the tensor's original weights.
  absl::Status CommitWeightWrites(TensorId tensor);

  ModelState& state_;
  GradientStore& gradients_;
  const Precision weight_dtype_;
  // The bf16 weights that the stored remainders belong to, for tensors that were overwritten since
  // the last update.
  std::map<TensorId, ByteArray> original_weights_;
  // The StateType::kMaster bytes of frozen tensors that `weight_dtype_` cannot represent. No
  // micro-batch reads them, so they are in pageable memory and outside the plan.
  std::map<TensorId, ByteArray> frozen_masters_;
};

}  // namespace chunktide
