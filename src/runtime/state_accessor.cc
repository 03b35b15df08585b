#include "runtime/state_accessor.h"

#include <algorithm>
#include <cstring>
#include <span>

#include "base/status.h"
#include "kernel/cpu.h"

namespace chunktide {
namespace {

using enum StateType;

bool IsExact(Precision dtype, const void* weights, const float* values, int64_t count) {
  std::vector<float> converted(count);
  ToFloat(dtype, weights, count, converted.data());
  return std::ranges::equal(converted, std::span(values, count));
}

}  // namespace

bool StateAccessor::HasMaster(TensorId tensor) const {
  return frozen_masters_.contains(tensor) ||
         state_.GetBuffer(GetChunkGroup(tensor), kMaster).exists();
}

bool StateAccessor::UsesFrozenStore(TensorId tensor) const {
  return frozen_masters_.contains(tensor) ||
         !(state_.layout().groups()[GetChunkGroup(tensor)].trainable || HasMaster(tensor));
}

auto StateAccessor::ReadBytes(TensorSlice slice, StateType type) -> absl::StatusOr<ByteArray> {
  ByteArray bytes = MakeZeros(slice, type);
  CT_RETURN_IF_ERROR(state_.Read(slice, type, bytes.data()));
  return bytes;
}

absl::Status StateAccessor::Read(TensorSlice slice, Part part, double loss_scale, float* values) {
  const int64_t count = slice.element_count;
  if (part == Part::kMoment2 && state_.dtypes().moment_count < 2) std::fill_n(values, count, 0.0F);
  if (IsMoment(part)) return state_.Read(slice, GetMomentType(part), values);
  if (part == Part::kGradient) {
    CT_ASSIGN_OR_RETURN(const ByteArray gradient, gradients_.HasGradient(slice.tensor)
                                                      ? ReadBytes(slice, kGradient)
                                                      : MakeZeros(slice, kGradient));
    ToFloat(state_.dtypes().gradient, gradient.data(), count, values);
    for (float& value : std::span(values, count)) value /= static_cast<float>(loss_scale);
    return absl::OkStatus();
  }
  if (weight_dtype_ == Precision::kFp32) return state_.Read(slice, kWeight, values);
  CT_ASSIGN_OR_RETURN(const ByteArray weights, ReadBytes(slice, kWeight));
  if (part == Part::kValue || !HasMaster(slice.tensor)) {
    ToFloat(weight_dtype_, weights.data(), count, values);
  } else {
    CT_ASSIGN_OR_RETURN(const ByteArray masters, ReadMasterBytes(slice, weights));
    JoinMasters(weight_dtype_, weights.data(), masters.data(), count, values);
  }
  return absl::OkStatus();
}

absl::Status StateAccessor::Write(TensorId tensor, Part part, double loss_scale,
                                  const float* values) {
  const TensorSlice slice = GetSlice(tensor);
  if (part == Part::kMoment2 && state_.dtypes().moment_count < 2) {
    return MakeInputError("cannot write moment2, because the optimizer has only one moment");
  }
  if (IsMoment(part)) return state_.Write(slice, GetMomentType(part), values);
  if (part == Part::kGradient) {
    std::vector<float> scaled(values, values + slice.element_count);
    for (float& value : scaled) value *= static_cast<float>(loss_scale);
    ByteArray gradient = MakeZeros(slice, kGradient);
    FromFloat(state_.dtypes().gradient, scaled.data(), slice.element_count, gradient.data());
    return gradients_.ReplaceGradient(tensor, gradient.data());
  }
  if (part == Part::kMaster || weight_dtype_ == Precision::kFp32) return WriteMaster(slice, values);
  ByteArray weights = MakeZeros(slice, kWeight);
  FromFloat(weight_dtype_, values, slice.element_count, weights.data());
  CT_RETURN_IF_ERROR(BeginWeightWrite(tensor));
  absl::Status status = state_.Write(slice, kWeight, weights.data());
  status.Update(EndWeightWrite(tensor));
  return status;
}

absl::StatusOr<StateAccessor::ByteArray> StateAccessor::ReadMasterBytes(TensorSlice slice,
                                                                        const ByteArray& weights) {
  ByteArray masters = MakeZeros(slice, kMaster);
  const size_t offset = state_.GetByteSize(kMaster, slice.begin).size();
  if (const auto frozen = frozen_masters_.find(slice.tensor); frozen != frozen_masters_.end()) {
    std::ranges::copy(std::span(frozen->second).subspan(offset, masters.size()), masters.begin());
  } else {
    CT_RETURN_IF_ERROR(state_.Read(slice, kMaster, masters.data()));
  }
  const auto original = original_weights_.find(slice.tensor);
  if (original == original_weights_.end()) return masters;
  // A bf16 weight and its remainder have the same size, and so the same offset.
  for (size_t index = 0; index < weights.size(); index += sizeof(Bf16)) {
    if (std::memcmp(&weights[index], &original->second[offset + index], sizeof(Bf16)) != 0) {
      std::memset(&masters[index], 0, sizeof(Bf16));
    }
  }
  return masters;
}

absl::Status StateAccessor::WriteMasterBytes(TensorSlice slice, const ByteArray& masters) {
  if (!UsesFrozenStore(slice.tensor)) return state_.Write(slice, kMaster, masters.data());
  ByteArray& stored = frozen_masters_[slice.tensor];
  stored.resize(state_.GetByteSize(kMaster, GetSlice(slice.tensor).element_count).size());
  std::ranges::copy(masters, stored.begin() + state_.GetByteSize(kMaster, slice.begin).count());
  return absl::OkStatus();
}

absl::Status StateAccessor::WriteMaster(TensorSlice slice, const float* values) {
  if (weight_dtype_ == Precision::kFp32) return state_.Write(slice, kWeight, values);
  CT_RETURN_IF_ERROR(CommitWeightWrites(slice.tensor));
  ByteArray weights = MakeZeros(slice, kWeight);
  ByteArray masters = MakeZeros(slice, kMaster);
  SplitMasters(weight_dtype_, values, slice.element_count, weights.data(), masters.data());

  // Once the weight is allocated, only the first of the two writes can fail to allocate.
  const ChunkGroupId group = GetChunkGroup(slice.tensor);
  const BufferGuard guard(state_.chunks(), state_.buffer(group, kWeight));
  CT_RETURN_IF_ERROR(state_.Materialize(group, kWeight, 0).status());
  if (HasMaster(slice.tensor) || !UsesFrozenStore(slice.tensor) ||
      !IsExact(weight_dtype_, weights.data(), values, slice.element_count)) {
    CT_RETURN_IF_ERROR(WriteMasterBytes(slice, masters));
  }
  return state_.Write(slice, kWeight, weights.data());
}

absl::Status StateAccessor::WriteRoundedWeight(TensorId tensor, const float* values) {
  const TensorSlice slice = GetSlice(tensor);
  if (weight_dtype_ == Precision::kFp32) return state_.Write(slice, kWeight, values);
  ByteArray weights = MakeZeros(slice, kWeight);
  SplitMasters(weight_dtype_, values, slice.element_count, weights.data(),
               MakeZeros(slice, kMaster).data());
  return state_.Write(slice, kWeight, weights.data());
}

absl::Status StateAccessor::LoadWeight(TensorId tensor, const void* weights, Tier source) {
  const TensorSlice slice = GetSlice(tensor);
  CT_RETURN_IF_ERROR(state_.Write(slice, kWeight, weights, source));
  DiscardMaster(tensor);
  if (!HasMaster(tensor)) return absl::OkStatus();
  return state_.Write(slice, kMaster, MakeZeros(slice, kMaster).data());
}

// An fp16 master needs none of this: the update rule detects that it does not round to its weight.
absl::Status StateAccessor::BeginWeightWrite(TensorId tensor) {
  if (weight_dtype_ != Precision::kBf16 || !HasMaster(tensor) ||
      original_weights_.contains(tensor)) {
    return absl::OkStatus();
  }
  CT_ASSIGN_OR_RETURN(ByteArray weights, ReadBytes(GetSlice(tensor), kWeight));
  CT_ASSIGN_OR_RETURN(const ByteArray remainders, ReadMasterBytes(GetSlice(tensor), weights));
  const auto is_nonzero = [](std::byte byte) { return byte != std::byte{0}; };
  if (std::ranges::any_of(remainders, is_nonzero)) original_weights_[tensor] = std::move(weights);
  return absl::OkStatus();
}

absl::Status StateAccessor::EndWeightWrite(TensorId tensor) {
  const auto original = original_weights_.find(tensor);
  if (original == original_weights_.end()) return absl::OkStatus();
  CT_ASSIGN_OR_RETURN(const ByteArray weights, ReadBytes(GetSlice(tensor), kWeight));
  if (weights == original->second) original_weights_.erase(original);
  return absl::OkStatus();
}

absl::Status StateAccessor::CommitWeightWrites(TensorId tensor) {
  if (!original_weights_.contains(tensor)) return absl::OkStatus();
  CT_ASSIGN_OR_RETURN(const ByteArray weights, ReadBytes(GetSlice(tensor), kWeight));
  CT_ASSIGN_OR_RETURN(const ByteArray remainders, ReadMasterBytes(GetSlice(tensor), weights));
  CT_RETURN_IF_ERROR(WriteMasterBytes(GetSlice(tensor), remainders));
  original_weights_.erase(tensor);
  return absl::OkStatus();
}

absl::Status StateAccessor::PrepareUpdates() {
  while (!original_weights_.empty()) {
    CT_RETURN_IF_ERROR(CommitWeightWrites(original_weights_.begin()->first));
  }
  for (auto entry = frozen_masters_.begin(); entry != frozen_masters_.end();) {
    const auto& [tensor, masters] = *entry;
    const bool unfrozen = gradients_.HasGradient(tensor);
    if (unfrozen) CT_RETURN_IF_ERROR(state_.Write(GetSlice(tensor), kMaster, masters.data()));
    entry = unfrozen ? frozen_masters_.erase(entry) : std::next(entry);
  }
  return absl::OkStatus();
}

void StateAccessor::DiscardMaster(TensorId tensor) {
  original_weights_.erase(tensor);
  frozen_masters_.erase(tensor);
}

}  // namespace chunktide
