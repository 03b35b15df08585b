#pragma once

#include "distributed/negotiator.h"
#include "runtime/runtime.h"

namespace chunktide {

// Creates a Runtime with a ShardedParameterStore if `collectives` has several ranks, and otherwise
// with a LocalParameterStore. `collectives` may be null, and must outlive the result.
absl::StatusOr<std::unique_ptr<Runtime>> CreateRuntime(Backend& backend, const TensorSpecs& tensors,
                                                       const Config& config,
                                                       const RuntimeOptions& options,
                                                       Collectives* collectives);

// Data parallelism at ZeRO stages 0 to 3, over a LocalParameterStore of this rank's shards.
class ShardedParameterStore final : public ParameterStore {
 public:
  ShardedParameterStore(RuntimeContext& context, Collectives& collectives);

  absl::StatusOr<std::byte*> AcquireWeight(TensorId tensor, Access access, bool training) override;
  void ReleaseWeight(TensorId tensor, bool ends_write) override;

  absl::Status BeginBackward(bool is_last_micro_batch, bool variance_frozen) override;
  absl::Status AddGradient(TensorId tensor, Allocation gradient) override;
  absl::Status FinalizeBackward() override;
  absl::Status EscalateError(const absl::Status& status) override {
    return context_.RecordFatalError(status);
  }
  bool HasGradient(TensorId tensor) const override { return has_gradient_[tensor.index()] != 0; }
  void DropGradient(TensorId tensor) override;
  void DiscardGradients() override;

  absl::StatusOr<double> ComputeSquaredNorm() override;
  absl::StatusOr<double> BeginStep() override;
  absl::Status ScheduleUpdates(GetHyperparameters get_group, StepSettings settings) override;

  absl::Status ReadTensor(TensorId tensor, Part part, float* values) override;
  absl::Status WriteTensor(TensorId tensor, Part part, const float* values) override;
  absl::Status LoadWeight(TensorId tensor, const void* weights, Tier source) override;
  absl::Status AllGatherWeights() override;

  absl::Status FlushCollectives() override;
  Bytes TakeSentBytes() override { return negotiator_.TakeSentBytes(); }
  RankGroup& rank_group() override { return negotiator_; }

 private:
  // Takes part in a selected request that has no arguments or results on this rank.
  absl::Status ExecuteRequest(CollectiveRequest request);
  absl::Status ExecuteRead(TensorId tensor, Part part, float* values);
  absl::StatusOr<double> AllReduceSquaredNorm();
  absl::Status UnshardGroup(ChunkGroupId group);
  absl::Status ReduceAndMergeSchedules();
  absl::Status ScheduleShardUpdates(GetHyperparameters get_group, const StepSettings& settings);
  // Waits until all ranks write the same `part`, and sets `values` to rank 0's.
  absl::Status NegotiateWrite(TensorId tensor, Part part, std::span<float> values);
  absl::Status WriteOnAllRanks(TensorId tensor, Part part, std::vector<float> values);
  absl::Status CommitOperatorWrite(TensorId tensor);
  // Below stage 3: the local tensor whose weights the model uses.
  TensorId GetModelTensor(TensorId tensor) const {
    return sharding_.keeps_unsharded_weights() ? sharding_.GetUnshardedId(tensor) : tensor;
  }

  RuntimeContext& context_;
  const Sharding& sharding_ = context_.sharding;
  LocalParameterStore local_{context_};
  Communicator communicator_;
  WeightGatherer gatherer_{context_, communicator_, local_};
  // The minimum that lets any chunk group be transferred while the previous one is in use.
  const Bytes overlap_bytes_ = std::ranges::max(gatherer_.sizes());
  GradientReducer reducer_{context_, communicator_, local_, overlap_bytes_};
  CollectiveScheduler scheduler_{gatherer_, reducer_};
  Negotiator negotiator_{context_, communicator_, scheduler_,
                         std::bind_front(&ShardedParameterStore::ExecuteRequest, this)};
  CollectiveSchedule forward_{gatherer_.sizes(), overlap_bytes_, /*backward=*/false};
  CollectiveSchedule backward_{gatherer_.sizes(), overlap_bytes_, /*backward=*/true};

  bool in_backward_ = false;
  bool reduce_gradients_ = false;  // In this micro-batch.
  bool compress_momentum_ = false;
  std::vector<uint8_t> has_gradient_;
};

}  // namespace chunktide
