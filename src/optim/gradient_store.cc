#include "optim/gradient_store.h"

#include <algorithm>

#include "base/status.h"
#include "kernel/cpu.h"

namespace chunktide {
namespace {

// Slices are long enough to copy at full bandwidth, if that takes little of the host budget.
int64_t ChooseSliceSize(const ModelState& state) {
  constexpr int64_t kMaxSize = 1 << 24;
  const int64_t size = std::min(
      state.chunks().budget(Tier::kHost).capacity() / state.GetByteSize(StateType::kGradient, 256),
      state.layout().GetMaxTrainableGroupSize());
  return RoundUp(std::clamp<int64_t>(size, 1, kMaxSize), kNormBlockSize);
}

}  // namespace

GradientStore::GradientStore(ModelState& state)
    : state_(state),
      chunks_(state.chunks()),
      slice_size_(ChooseSliceSize(state)),
      staging_(chunks_, Tier::kHost, state.GetByteSize(StateType::kGradient, slice_size_)),
      is_touched_(state.layout().groups().size(), false) {
  int64_t block_count = 0;
  for (const Layout::TensorLocation& location : state.layout().locations()) {
    tensors_.Add({.first_block = block_count});
    block_count += CeilDiv(location.element_count, kNormBlockSize);
  }
  for (const Tier tier : {Tier::kDevice, Tier::kHost}) block_norms_[tier].resize(block_count + 1);
}

absl::Status GradientStore::AllocateScratch() {
  const Bytes size = GetByteSize(block_norms_[Tier::kDevice]);
  CT_ASSIGN_OR_RETURN(device_norms_, chunks_.allocator().Allocate(Tier::kDevice, size));
  return absl::OkStatus();
}

float* GradientStore::GetBlockNorms(TensorId tensor, Tier tier) {
  float* norms = tier == Tier::kDevice ? reinterpret_cast<float*>(device_norms_.data())
                                       : block_norms_[tier].data();
  return norms + tensors_[tensor].first_block;
}

// A new buffer is not zeroed, because each tensor's first gradient overwrites its range.
absl::Status GradientStore::AddGradient(TensorId tensor, Allocation gradient, Precision dtype,
                                        Deadline now) {
  const Layout::TensorLocation& location = state_.layout().locations()[tensor];
  if (location.element_count == 0) return ReplaceGradient(tensor, nullptr);
  const BufferId buffer = state_.buffer(location.group, StateType::kGradient);
  const BufferGuard guard(chunks_, buffer);
  CT_ASSIGN_OR_RETURN(const Tier tier, EnsureAllocated(location.group));

  const bool is_plain_copy = !HasGradient(tensor) && state_.dtypes().gradient == dtype;
  const Tier norm_tier = is_plain_copy ? Tier::kDevice : tier;
  const AccumulateArgs args{.dtypes = {dtype, state_.dtypes().gradient},
                            .element_count = location.element_count,
                            .source = gradient.data(),
                            .sum = state_.data(tensor, StateType::kGradient, tier),
                            .overwrite = !HasGradient(tensor),
                            .block_norms = GetBlockNorms(tensor, norm_tier)};
  if (tier == Tier::kDevice) {
    CT_RETURN_IF_ERROR(chunks_.RunInline({{buffer, tier, Access::kOverwrite}}, [&] {
      return chunks_.backend().Launch(Stream::kCompute, args);
    }));
  } else {
    gradient = chunks_.budget(Tier::kDevice).ReclassifyAsBuffer(std::move(gradient));
    CT_ASSIGN_OR_RETURN(const JobHandle last_read, is_plain_copy ? CopyToHost(buffer, args, now)
                                                                 : AddOnHost(buffer, args, now));
    chunks_.allocator().DeferFree(Tier::kDevice, std::move(gradient), last_read);
  }
  tensors_[tensor].norm_tier = norm_tier;
  return absl::OkStatus();
}

// The device computes only the norm, and autograd's tensor is copied directly into the buffer.
absl::StatusOr<JobHandle> GradientStore::CopyToHost(BufferId id, AccumulateArgs args,
                                                    Deadline now) {
  const CopyArgs copy{std::exchange(args.sum, nullptr), args.source,
                      state_.GetByteSize(StateType::kGradient, args.element_count)};
  CT_RETURN_IF_ERROR(chunks_.jobs().LaunchInline({}, args));
  const auto submit = [&](const JobHandle& dependency) {
    return chunks_.mover().SubmitCopies(Tier::kDevice, Tier::kHost, {copy}, now, {dependency}, id);
  };
  return chunks_.Submit({{id, Tier::kHost, Access::kOverwrite}}, now, submit);
}

absl::StatusOr<JobHandle> GradientStore::AddOnHost(BufferId buffer, const AccumulateArgs& args,
                                                   Deadline now) {
  CT_ASSIGN_OR_RETURN(const BufferGuard staging_guard, staging_.Acquire());
  JobHandle last_copy;
  const auto submit_slices = [&](const JobHandle& dependency) {
    for (int64_t begin = 0; begin < args.element_count; begin += slice_size_) {
      staging_.Submit([&](std::byte* slot, const JobHandle& slot_last_use) {
        AccumulateArgs slice = args;
        slice.element_count = std::min(slice_size_, args.element_count - begin);
        slice.source = slot;
        slice.sum = static_cast<std::byte*>(args.sum) + GetByteSize(args.dtypes.gradient) * begin;
        slice.block_norms += begin / kNormBlockSize;
        const Bytes element_size = GetByteSize(args.dtypes.weight);
        const CopyArgs copy{slot, static_cast<const std::byte*>(args.source) + element_size * begin,
                            element_size * slice.element_count};
        last_copy = chunks_.mover().SubmitCopies(Tier::kDevice, Tier::kHost, {copy}, now,
                                                 {slot_last_use, last_copy}, buffer);
        // Earlier additions write the same norms, even if the buffer has been discarded since.
        last_host_addition_ =
            chunks_.jobs().SubmitToCpu(now, {last_copy, dependency, last_host_addition_}, {slice},
                                       {GetTraffic(slice), buffer});
        return last_host_addition_;
      });
    }
    return last_host_addition_;
  };
  CT_RETURN_IF_ERROR(
      chunks_.Submit({{buffer, Tier::kHost, Access::kOverwrite}}, now, submit_slices).status());
  return last_copy;
}

absl::Status GradientStore::AddRows(TensorId tensor, const RowSelection& rows,
                                    const std::byte* values) {
  const ChunkGroupId group = state_.layout().locations()[tensor].group;
  is_touched_[group] = true;
  CT_RETURN_IF_ERROR(chunks_.jobs().Wait({last_host_addition_}));
  const BufferAccess access{state_.buffer(group, StateType::kGradient), Tier::kHost,
                            Access::kWrite};
  return chunks_.RunInline({access}, [&] {
    ScatterAddRows(tensor, rows, values);
    return absl::OkStatus();
  });
}

// The norm covers the entire tensor, so the rows are scattered into dense, cache-sized slices.
void GradientStore::ScatterAddRows(TensorId tensor, const RowSelection& rows,
                                   const std::byte* values) {
  constexpr int64_t kSliceSize = 64 * kNormBlockSize;
  const int64_t element_count = state_.layout().locations()[tensor].element_count;
  const Bytes element_size = GetByteSize(state_.dtypes().weight);
  std::byte* sum = state_.data(tensor, StateType::kGradient, Tier::kHost);
  std::vector<std::byte> dense;
  for (int64_t begin = 0; begin < element_count; begin += kSliceSize) {
    const int64_t end = std::min(begin + kSliceSize, element_count);
    dense.assign((element_size * (end - begin)).size(), std::byte{0});
    for (const int64_t* row = std::ranges::lower_bound(rows.indices, begin / rows.width);
         row != rows.indices.end() && *row * rows.width < end; ++row) {
      const int64_t first = std::max(*row * rows.width, begin);
      const int64_t last = std::min((*row + 1) * rows.width, end);
      std::copy_n(
          values + element_size * ((row - rows.indices.begin() - *row) * rows.width + first),
          (element_size * (last - first)).count(), dense.data() + element_size * (first - begin));
    }
    RunOnCpu(
        chunks_.backend().thread_pool(),
        AccumulateArgs{state_.dtypes(), end - begin, dense.data(),
                       sum + state_.GetByteSize(StateType::kGradient, begin), !HasGradient(tensor),
                       GetBlockNorms(tensor, Tier::kHost) + begin / kNormBlockSize});
  }
  chunks_.mover().RecordTraffic(Tier::kHost, element_size * std::ssize(rows.indices) * rows.width);
  tensors_[tensor].norm_tier = Tier::kHost;
}

absl::Status GradientStore::ReplaceGradient(TensorId tensor, const void* values) {
  const Layout::TensorLocation& location = state_.layout().locations()[tensor];
  is_touched_[location.group] = true;
  if (location.element_count > 0) CT_RETURN_IF_ERROR(chunks_.jobs().Wait({last_host_addition_}));
  CT_RETURN_IF_ERROR(
      state_.Write(state_.layout().GetFullSlice(tensor), StateType::kGradient, values));
  const Precision dtype = state_.dtypes().gradient;
  RunOnCpu(chunks_.backend().thread_pool(),
           AccumulateArgs{.dtypes = {dtype, dtype},
                          .element_count = location.element_count,
                          .source = values,
                          .block_norms = GetBlockNorms(tensor, Tier::kHost)});
  tensors_[tensor].norm_tier = Tier::kHost;
  return absl::OkStatus();
}

void GradientStore::FreeIfEmpty(ChunkGroupId group) {
  const auto has_gradient = [this](TensorId tensor) { return HasGradient(tensor); };
  if (std::ranges::any_of(state_.layout().groups()[group].tensors, has_gradient)) return;
  is_touched_[group] = false;
  chunks_.Discard(state_.buffer(group, StateType::kGradient));
}

absl::StatusOr<double> GradientStore::ComputeSquaredNorm() {
  std::vector<float>& device_values = block_norms_[Tier::kDevice];
  const CopyArgs copy{device_values.data(), device_norms_.data(), GetByteSize(device_values)};
  CT_RETURN_IF_ERROR(chunks_.jobs().CopyAndWait({last_host_addition_}, copy));
  double squared_norm = 0;
  for (const TensorId tensor : tensors_.ids()) {
    const auto [first_block, tier] = tensors_[tensor];
    if (!tier) continue;
    const int64_t block_count =
        CeilDiv(state_.layout().locations()[tensor].element_count, kNormBlockSize);
    for (int64_t i = 0; i < block_count; ++i) squared_norm += block_norms_[*tier][first_block + i];
  }
  return squared_norm;
}

std::vector<TensorId> GradientStore::ConsumeGradients() {
  std::vector<TensorId> tensors;
  for (const ChunkGroupId group : is_touched_.ids()) {
    if (!is_touched_[group]) continue;
    FreeIfEmpty(group);
    is_touched_[group] = false;
    for (const TensorId tensor : state_.layout().groups()[group].tensors) {
      if (HasGradient(tensor)) tensors.push_back(tensor);
      DropGradient(tensor);
    }
  }
  return tensors;
}

void GradientStore::DiscardGradients() {
  for (const TensorId tensor : tensors_.ids()) DropGradient(tensor);
  ConsumeGradients();
}

}  // namespace chunktide
