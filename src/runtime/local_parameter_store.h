#pragma once

#include "runtime/parameter_store.h"
#include "runtime/runtime_context.h"

namespace chunktide {

// The tensors that this rank stores. Each use of a weight and each gradient is a trace event: the
// executor matches it with the plan, its buffer is fetched, and the tracer records it.
class LocalParameterStore final : public ParameterStore {
 public:
  explicit LocalParameterStore(RuntimeContext& context)
      : context_(context), chunks_(context.chunks), uses_(context.state.layout().groups().size()) {}

  absl::StatusOr<std::byte*> AcquireWeight(TensorId tensor, Access access, bool training) override;
  void ReleaseWeight(TensorId tensor, bool ends_write) override;
  // Fetches the group's current weights for a job that reads them. `submit` receives that job's
  // dependency. To the plan, the job is one use by the model.
  absl::StatusOr<JobHandle> SubmitWeightRead(ChunkGroupId group,
                                             ChunkManager::SubmitFunction submit);

  absl::Status AddGradient(TensorId tensor, Allocation gradient) override {
    return AddGradient(tensor, std::move(gradient), context_.config.precision);
  }
  // See GradientStore::AddGradient.
  absl::Status AddGradient(TensorId tensor, Allocation gradient, Precision dtype);
  bool HasGradient(TensorId id) const override { return context_.gradients.HasGradient(id); }
  void DropGradient(TensorId id) override { context_.gradients.DropGradient(id); }
  void DiscardGradients() override { context_.gradients.DiscardGradients(); }

  absl::StatusOr<double> ComputeSquaredNorm() override {
    return context_.gradients.ComputeSquaredNorm();
  }
  absl::StatusOr<double> BeginStep() override;
  absl::Status ScheduleUpdates(GetHyperparameters get_group, StepSettings settings) override;

  absl::Status ReadTensor(TensorId tensor, Part part, float* values) override;
  absl::Status WriteTensor(TensorId tensor, Part part, const float* values) override;
  absl::Status LoadWeight(TensorId tensor, const void* weights, Tier source) override;

  RankGroup& rank_group() override { return single_rank_; }

 private:
  // The outermost use of a chunk group is a trace event. Nested uses are only counted.
  struct GroupUse {
    int count = 0;
    std::optional<BufferGuard> guard;
    PlanExecutor::Position position;
    MemoryTracer::EventHandle event;
  };

  absl::Status AcquireGroup(ChunkGroupId group);
  void ReleaseGroup(ChunkGroupId group);

  RuntimeContext& context_;
  ChunkManager& chunks_;
  IdVector<ChunkGroupId, GroupUse> uses_;
  RankGroup single_rank_;
};

}  // namespace chunktide
