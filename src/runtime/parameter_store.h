#pragma once

#include "absl/functional/function_ref.h"
#include "chunk/chunk_manager.h"
#include "chunktide/part.h"
#include "optim/optimizer.h"
#include "runtime/rank_group.h"

namespace chunktide {

using GetHyperparameters = absl::FunctionRef<const Hyperparameters&(TensorId)>;

// Presents a model's weights, gradients and optimizer state as unsharded tensors, however the ranks
// store them. Compare FSDP2's FSDPParamGroup. A method with a default body has nothing to do on one
// rank. Callers lock RuntimeContext::mutex, except for rank_group().
class ParameterStore {
 public:
  virtual ~ParameterStore() = default;

  // As in Runtime. `ends_write` says that this is the last of the tensor's uses for writing.
  virtual absl::StatusOr<std::byte*> AcquireWeight(TensorId tensor, Access access,
                                                   bool training) = 0;
  virtual void ReleaseWeight(TensorId tensor, bool ends_write) = 0;

  // `variance_frozen` is as in StepSettings.
  virtual absl::Status BeginBackward(bool /*is_last_micro_batch*/, bool /*variance_frozen*/) {
    return absl::OkStatus();
  }
  virtual absl::Status AddGradient(TensorId tensor, Allocation gradient) = 0;
  virtual absl::Status FinalizeBackward() { return absl::OkStatus(); }
  // Makes an error after backward fatal if peer ranks, which keep their gradients, cannot retry.
  virtual absl::Status EscalateError(const absl::Status& status) { return status; }
  // Whether any rank has a gradient for the tensor, as of the last backward.
  virtual bool HasGradient(TensorId tensor) const = 0;
  virtual void DropGradient(TensorId tensor) = 0;
  virtual void DiscardGradients() = 0;

  // Both return the squared norm of all gradients, which include the loss scale. BeginStep is
  // followed by ScheduleUpdates if the norm is finite, and otherwise by DiscardGradients.
  virtual absl::StatusOr<double> ComputeSquaredNorm() = 0;
  virtual absl::StatusOr<double> BeginStep() = 0;
  virtual absl::Status ScheduleUpdates(GetHyperparameters get_group, StepSettings settings) = 0;

  // As in TrainingState.
  virtual absl::Status ReadTensor(TensorId tensor, Part part, float* values) = 0;
  virtual absl::Status WriteTensor(TensorId tensor, Part part, const float* values) = 0;
  virtual absl::Status LoadWeight(TensorId tensor, const void* weights, Tier source) = 0;
  virtual absl::Status AllGatherWeights() { return absl::OkStatus(); }

  // Issues the remaining scheduled collectives, so that every submitted job can complete.
  virtual absl::Status FlushCollectives() { return absl::OkStatus(); }
  // Called once a step. Returns the bytes sent to peer ranks since the previous call.
  virtual Bytes TakeSentBytes() { return {}; }
  virtual RankGroup& rank_group() = 0;
};

}  // namespace chunktide
