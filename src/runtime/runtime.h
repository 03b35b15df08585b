#pragma once

#include <memory>

#include "chunktide/report.h"
#include "runtime/activation_cache.h"
#include "runtime/training_state.h"

namespace chunktide {

// The engine without LibTorch: the state machine of a training step, over a ParameterStore.
//
// Thread-safe. A call that fails leaves the runtime usable, unless the error is ErrorKind::kFatal,
// which all later calls return too. With several ranks, see ShardedParameterStore.
class Runtime {
 public:
  using StoreFactory = absl::FunctionRef<std::unique_ptr<ParameterStore>(RuntimeContext&)>;

  // `config` must be valid, and `backend` must outlive the runtime. Weights start as zeros.
  // CreateRuntime in src/distributed selects `make_store` for the world size.
  Runtime(Backend& backend, const TensorSpecs& tensors, const Config& config,
          const RuntimeOptions& options, const RankInfo& rank_info, StoreFactory make_store);
  ~Runtime();
  // Checks the budgets and makes the first allocations. Call it once, before any other method.
  absl::Status Prepare();

  // Returns the tensor's current weights on the device, valid in the compute stream until
  // ReleaseWeight. `training` says that a backward will follow, so that evaluation is not traced.
  absl::StatusOr<std::byte*> AcquireWeight(TensorId tensor, Access access, bool training);
  void ReleaseWeight(TensorId tensor, Access access);

  // For CPU embeddings. `values` is host memory, in the weights' dtype.
  absl::Status ReadRows(TensorId tensor, const RowSelection& rows, std::byte* values,
                        bool training);
  absl::Status AddGradientRows(TensorId tensor, const RowSelection& rows, const std::byte* values);

  // Returns the factor for the loss. Gradients may be added until EndBackward or DiscardGradients.
  absl::StatusOr<double> BeginBackward();
  absl::Status AddGradient(TensorId tensor, Allocation gradient);
  absl::Status EndBackward();
  // Discards the micro-batches of the current step.
  void DiscardGradients();
  // Returns the norm of the accumulated gradients, without the loss scale.
  absl::StatusOr<double> ComputeGradientNorm();

  // Schedules the update, which then overlaps the next forward.
  absl::StatusOr<StepReport> Step(GetHyperparameters get_group);
  // Waits for every pending update.
  absl::Status Synchronize();
  // Fails while a weight is in use, or if `between_steps` while there are gradients. The message
  // names the call as `call_name`.
  absl::Status CheckIdle(const char* call_name, bool between_steps);

  // For the allocator of activations: evicts until `requested_bytes` are free on the device.
  absl::Status EnsureFreeBytes(Bytes requested_bytes);
  // For the same allocator, if its heap is fragmented. Calls `allocate` with the mutex locked.
  absl::Status AllocateInHeap(absl::FunctionRef<absl::Status(HeapClient&)> allocate);

  ActivationCache& activations() { return activations_; }
  TrainingState& state() { return state_; }
  RankGroup& rank_group() { return store_->rank_group(); }
  const Config& config() const { return context_.config; }
  const Sharding& sharding() const { return context_.sharding; }
  // For observers such as the profiler, which must lock its mutex.
  RuntimeContext& context() { return context_; }

 private:
  absl::Status CheckInBackward() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(context_.mutex);
  absl::Status CheckIdleLocked(const char* call_name, bool between_steps) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(context_.mutex);
  bool IsVarianceFrozen() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(context_.mutex);
  void FillStepReport(StepReport& report) ABSL_EXCLUSIVE_LOCKS_REQUIRED(context_.mutex);

  RuntimeContext context_;
  ActivationCache activations_{context_};
  const std::unique_ptr<ParameterStore> store_;
  TrainingState state_{context_, *store_};

  IdVector<TensorId, int> write_use_counts_ ABSL_GUARDED_BY(context_.mutex);
  bool in_backward_ ABSL_GUARDED_BY(context_.mutex) = false;
  int micro_batch_count_ ABSL_GUARDED_BY(context_.mutex) = 0;  // In this step.
  // The job queue's total at the last step.
  double wait_seconds_ ABSL_GUARDED_BY(context_.mutex) = 0;
};

}  // namespace chunktide
