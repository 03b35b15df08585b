#include "distributed/one_bit.h"

#include <cmath>
#include <cstring>

namespace chunktide {
namespace {

// The unsharded moment buffers store the compression errors of the two collectives.
constexpr StateType kWorkerError = StateType::kMoment1;
constexpr StateType kServerError = StateType::kMoment2;

// A message is a magnitude, and then a sign bit for each element of a shard.
Bytes GetMessageSize(int64_t stride) { return Bytes(int64_t{sizeof(float)} + stride / 8); }

// Adds `values` to `errors`, encodes the sums in one message for each `stride` elements, and leaves
// the compression error in `errors`.
void CompressValues(std::span<const float> values, std::span<float> errors, int64_t stride,
                    std::span<std::byte> messages) {
  double squared_norm = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    errors[i] += values[i];
    squared_norm += double{errors[i]} * errors[i];
  }
  const auto magnitude = static_cast<float>(
      std::sqrt(squared_norm / std::max(static_cast<double>(values.size()), 1.0)));
  std::ranges::fill(messages, std::byte{0});
  for (int64_t begin = 0; !messages.empty(); begin += stride) {
    std::memcpy(messages.data(), &magnitude, sizeof magnitude);
    for (int64_t i = 0; i < std::min(stride, std::ssize(values) - begin); ++i) {
      const bool negative = errors[begin + i] < 0;
      messages[sizeof magnitude + i / 8] |=
          static_cast<std::byte>(static_cast<int>(negative) << i % 8);
      errors[begin + i] -= negative ? -magnitude : magnitude;
    }
    messages = messages.subspan(GetMessageSize(stride).size());
  }
}

void AddMessage(const std::byte* message, float factor, std::span<float> values) {
  float magnitude = 0;
  std::memcpy(&magnitude, message, sizeof magnitude);
  magnitude *= factor;
  for (size_t i = 0; i < values.size(); ++i) {
    const bool negative = (static_cast<int>(message[sizeof magnitude + i / 8]) >> i % 8 & 1) != 0;
    values[i] += negative ? -magnitude : magnitude;
  }
}

}  // namespace

absl::Status AllReduceCompressedMomentum(RuntimeContext& context, Communicator& communicator,
                                         TensorId tensor, double beta1, double gradient_scale) {
  ModelState& state = context.state;
  const Sharding& sharding = context.sharding;
  const int world_size = communicator.world_size();
  const TensorSlice full = state.layout().GetFullSlice(tensor);
  const int64_t stride = sharding.GetShardStride(tensor);
  const Bytes size = GetMessageSize(stride);
  std::vector<std::byte> sent((size * world_size).size());
  std::vector<std::byte> received(sent.size());
  std::vector<float> scratch(full.element_count);  // The gradient, and then each error.
  const auto compress = [&](TensorSlice slice, StateType error_type, std::span<const float> values,
                            int message_count) {
    slice.tensor = sharding.GetUnshardedId(tensor);
    CT_RETURN_IF_ERROR(state.Read(slice, error_type, scratch.data()));
    CompressValues(values, scratch, stride, std::span(sent).first((size * message_count).size()));
    return state.Write(slice, error_type, scratch.data());
  };

  std::vector<float> momentum(full.element_count);
  CT_RETURN_IF_ERROR(state.Read(full, StateType::kMoment1, momentum.data()));
  if (context.gradients.HasGradient(tensor)) {
    CT_RETURN_IF_ERROR(state.Read(full, StateType::kGradient, scratch.data()));
  }
  const auto decay = static_cast<float>(beta1);
  const auto gain = static_cast<float>((1 - beta1) * gradient_scale);
  for (size_t i = 0; i < momentum.size(); ++i) {
    momentum[i] = decay * momentum[i] + gain * scratch[i];
  }

  CT_RETURN_IF_ERROR(compress(full, kWorkerError, momentum, world_size));
  CT_RETURN_IF_ERROR(
      communicator.RunOnHost("momentum", size * (world_size - 1), [&](Collectives& collectives) {
        return collectives.AllToAll(CommDevice::kHost, received.data(), sent.data(),
                                    std::vector(world_size, size));
      }));

  const TensorSlice local_shard = sharding.GetShard(tensor, sharding.rank_info().rank);
  std::vector<float> mean(local_shard.element_count);
  for (int rank = 0; rank < world_size; ++rank) {
    AddMessage(received.data() + size * rank, 1 / static_cast<float>(world_size), mean);
  }
  CT_RETURN_IF_ERROR(compress(local_shard, kServerError, mean, 1));
  CT_ASSIGN_OR_RETURN(
      received, communicator.AllGather(absl::MakeConstSpan(sent).first(size.size()), "momentum"));

  std::ranges::fill(momentum, 0);
  for (int rank = 0; rank < world_size; ++rank) {
    const TensorSlice shard = sharding.GetShard(tensor, rank);
    AddMessage(received.data() + size * rank, 1,
               std::span(momentum).subspan(shard.begin, shard.element_count));
  }
  return context.gradients.ReplaceGradient(tensor, momentum.data());
}

}  // namespace chunktide
