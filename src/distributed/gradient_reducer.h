#pragma once

#include <deque>

#include "distributed/communicator.h"
#include "runtime/local_parameter_store.h"

namespace chunktide {

// Sums gradients over the ranks. Each rank receives its shard from every rank, and adds them in
// rank order: a ring's order would depend on an element's offset in a buffer. Thread-compatible.
class GradientReducer {
 public:
  // The model waits once the gradients of in-flight reductions exceed `max_in_flight_bytes`.
  GradientReducer(RuntimeContext& context, Communicator& communicator, LocalParameterStore& local,
                  Bytes max_in_flight_bytes);

  // Adds `gradient` to the tensor's unsharded buffer, for a later reduction.
  absl::Status AccumulateLocally(TensorId tensor, Allocation gradient);

  // A collective. This rank contributes `gradient`, which may be empty, and what it accumulated.
  absl::Status ReduceGradient(TensorId tensor, Allocation gradient);
  // A collective: reduces what any rank has accumulated, and waits.
  absl::Status ReduceAccumulated();

  // Waits for reductions and adds their results, until at most `remaining_bytes` are in flight.
  absl::Status WaitForReductions(Bytes remaining_bytes = Bytes());

 private:
  struct Reduction {
    TensorId tensor;
    Allocation gradient;
    Allocation send_buffer;  // In `comm_dtype_`, if this rank's contribution is not.
    Allocation receive_buffer;
    Allocation result;
    JobHandle job;
  };

  absl::Status AllocateBuffers(Reduction& reduction, bool needs_send_buffer);
  // A null `source` stands for zeros.
  JobHandle SubmitReduction(const Reduction& reduction, const std::byte* source, Precision dtype,
                            const JobHandle& dependency);
  Bytes GetGradientSize(TensorId tensor) const {
    return state_.GetByteSize(StateType::kWeight, sharding_.GetElementCount(tensor));
  }

  RuntimeContext& context_;
  ModelState& state_ = context_.state;
  ChunkManager& chunks_ = context_.chunks;
  const Sharding& sharding_ = context_.sharding;
  Communicator& communicator_;
  LocalParameterStore& local_;
  const Precision comm_dtype_;
  const Precision result_dtype_;
  const Bytes max_in_flight_bytes_;
  std::deque<Reduction> in_flight_;
  Bytes in_flight_bytes_;
};

}  // namespace chunktide
