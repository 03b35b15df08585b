#include "distributed/gradient_reducer.h"

namespace chunktide {

GradientReducer::GradientReducer(RuntimeContext& context, Communicator& communicator,
                                 LocalParameterStore& local, Bytes max_in_flight_bytes)
    : context_(context),
      communicator_(communicator),
      local_(local),
      comm_dtype_(context.config.distribution.precision.value_or(
          sharding_.defers_reduction() ? state_.dtypes().gradient : state_.dtypes().weight)),
      result_dtype_(comm_dtype_ == Precision::kFp32 ? state_.dtypes().gradient
                                                    : state_.dtypes().weight),
      max_in_flight_bytes_(max_in_flight_bytes) {}

absl::Status GradientReducer::AccumulateLocally(TensorId tensor, Allocation gradient) {
  return context_.gradients.AddGradient(sharding_.GetUnshardedId(tensor), std::move(gradient),
                                        state_.dtypes().weight, context_.executor.now());
}

absl::Status GradientReducer::ReduceGradient(TensorId tensor, Allocation gradient) {
  CT_RETURN_IF_ERROR(
      WaitForReductions(std::max(max_in_flight_bytes_ - GetGradientSize(tensor), Bytes())));
  const TensorId unsharded = sharding_.GetUnshardedId(tensor);
  const int64_t element_count = sharding_.GetElementCount(tensor);
  const bool accumulated = context_.gradients.HasGradient(unsharded) && element_count > 0;
  if (accumulated && gradient) {
    CT_RETURN_IF_ERROR(AccumulateLocally(tensor, std::exchange(gradient, {})));
  }

  Reduction reduction{tensor, std::move(gradient)};
  const auto submit = [&](const JobHandle& dependency) -> absl::StatusOr<JobHandle> {
    const std::byte* source = accumulated
                                  ? state_.data(unsharded, StateType::kGradient, Tier::kDevice)
                                  : reduction.gradient.data();
    const Precision dtype = accumulated ? state_.dtypes().gradient : state_.dtypes().weight;
    CT_RETURN_IF_ERROR(AllocateBuffers(reduction, source == nullptr || dtype != comm_dtype_));
    return element_count > 0 ? SubmitReduction(reduction, source, dtype, dependency) : JobHandle();
  };
  const BufferAccess access{
      state_.buffer(sharding_.GetChunkGroup(unsharded), StateType::kGradient)};
  CT_ASSIGN_OR_RETURN(reduction.job, accumulated
                                         ? chunks_.Submit({access}, context_.executor.now(), submit)
                                         : submit({}));
  in_flight_bytes_ += GetGradientSize(tensor);
  in_flight_.push_back(std::move(reduction));
  context_.gradients.DropGradient(unsharded);
  context_.gradients.FreeIfEmpty(sharding_.GetChunkGroup(unsharded));
  return absl::OkStatus();
}

absl::Status GradientReducer::AllocateBuffers(Reduction& reduction, bool needs_send_buffer) {
  const TensorId tensor = reduction.tensor;
  const int world_size = communicator_.world_size();
  const int64_t shard_length = sharding_.GetShard(tensor, sharding_.rank_info().rank).element_count;
  const auto allocate = [&](Precision dtype, int64_t element_count) {
    return chunks_.allocator().AllocateScratch(GetByteSize(dtype) * element_count);
  };
  const int64_t send_length = needs_send_buffer ? sharding_.GetElementCount(tensor) : 0;
  const int64_t result_length =
      sharding_.is_sharded() ? shard_length : sharding_.GetShardStride(tensor) * world_size;
  CT_ASSIGN_OR_RETURN(reduction.send_buffer, allocate(comm_dtype_, send_length));
  CT_ASSIGN_OR_RETURN(reduction.receive_buffer, allocate(comm_dtype_, shard_length * world_size));
  CT_ASSIGN_OR_RETURN(reduction.result, allocate(result_dtype_, result_length));
  return absl::OkStatus();
}

JobHandle GradientReducer::SubmitReduction(const Reduction& reduction, const std::byte* source,
                                           Precision dtype, const JobHandle& dependency) {
  const TensorId tensor = reduction.tensor;
  const int rank = sharding_.rank_info().rank;
  const int world_size = communicator_.world_size();
  std::vector<Bytes> sizes(world_size);
  for (int peer = 0; peer < world_size; ++peer) {
    sizes[peer] = GetByteSize(comm_dtype_) * sharding_.GetShard(tensor, peer).element_count;
  }
  // At stage 0, the ranks then all-gather the reduced shards.
  const Bytes gather_size = sharding_.is_sharded()
                                ? Bytes()
                                : GetByteSize(result_dtype_) * sharding_.GetShardStride(tensor);
  const SumArgs convert{dtype, comm_dtype_, sharding_.GetElementCount(tensor), source,
                        reduction.send_buffer.data()};
  const int64_t shard_length = sharding_.GetShard(tensor, rank).element_count;
  std::byte* received = reduction.receive_buffer.data();
  std::byte* result = reduction.result.data();
  const SumArgs sum{comm_dtype_, result_dtype_, shard_length, received, result + gather_size * rank,
                    world_size};
  const Bytes size = GetByteSize(comm_dtype_) * convert.element_count;

  return communicator_.SubmitOnDevice(
      "reduce",
      {size - sizes[rank] + gather_size * (world_size - 1),
       state_.buffer(sharding_.GetChunkGroup(tensor), StateType::kGradient)},
      {dependency}, [=, &backend = chunks_.backend()](Collectives& collectives) {
        if (convert.sum != nullptr) {
          CT_RETURN_IF_ERROR(source == nullptr
                                 ? backend.Launch(Stream::kCollective, ZeroArgs{convert.sum, size})
                                 : backend.Launch(Stream::kCollective, convert));
        }
        CT_RETURN_IF_ERROR(collectives.AllToAll(
            CommDevice::kDevice, received, convert.sum != nullptr ? convert.sum : source, sizes));
        CT_RETURN_IF_ERROR(backend.Launch(Stream::kCollective, sum));
        if (gather_size == Bytes()) return absl::OkStatus();
        return collectives.AllGather(CommDevice::kDevice, result, sum.sum, gather_size);
      });
}

absl::Status GradientReducer::ReduceAccumulated() {
  if (sharding_.accumulates_locally()) {
    std::vector<uint8_t> accumulated;
    for (const TensorId id : sharding_.tensor_ids()) {
      accumulated.push_back(context_.gradients.HasGradient(sharding_.GetUnshardedId(id)) ? 1 : 0);
    }
    CT_RETURN_IF_ERROR(communicator_.AllReduceOr(accumulated));
    for (size_t i = accumulated.size(); i-- > 0;) {
      if (accumulated[i] != 0) CT_RETURN_IF_ERROR(ReduceGradient(TensorId(i), Allocation()));
    }
  }
  return WaitForReductions();
}

absl::Status GradientReducer::WaitForReductions(Bytes remaining_bytes) {
  while (!in_flight_.empty() &&
         (in_flight_bytes_ > remaining_bytes || remaining_bytes == Bytes())) {
    // Even after a failure, the job has ended and its buffers can be freed.
    const absl::Status status = chunks_.jobs().Wait({in_flight_.front().job});
    const TensorId tensor = in_flight_.front().tensor;
    Allocation result = std::move(in_flight_.front().result);
    in_flight_.pop_front();
    in_flight_bytes_ -= GetGradientSize(tensor);
    CT_RETURN_IF_ERROR(status);
    CT_RETURN_IF_ERROR(local_.AddGradient(tensor, std::move(result), result_dtype_));
  }
  return absl::OkStatus();
}

}  // namespace chunktide
