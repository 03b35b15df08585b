#include "chunk/model_state.h"

#include <algorithm>
#include <cstring>

#include "base/log.h"
#include "base/status.h"

namespace chunktide {

ModelState::ModelState(ChunkManager& chunks, const Layout& layout, const Options& options)
    : chunks_(chunks),
      layout_(layout),
      dtypes_(options.dtypes),
      buffers_(layout.groups().size()),
      preferred_tiers_(layout.groups().size()) {
  for (const StateType type : kStateTypes) {
    if (GetElementSize(dtypes_, type) > Bytes()) state_types_.push_back(type);
  }
  for (const ChunkGroupId group : layout.groups().ids()) {
    for (const StateType type : kStateTypes) {
      buffers_[group][type] = chunks.CreateBuffer(
          GetByteSize(type, layout.groups()[group].element_count),
          type == StateType::kWeight ? options.offload_weights : options.offload_optimizer);
    }
  }
}

std::byte* ModelState::data(TensorId tensor, StateType type, Tier tier) const {
  const Layout::TensorLocation& location = layout_.locations()[tensor];
  return GetBuffer(location.group, type).data(tier) + GetByteSize(type, location.offset);
}

absl::StatusOr<Tier> ModelState::EnsureAllocated(ChunkGroupId group, StateType type) {
  const BufferId id = buffer(group, type);
  const ManagedBuffer& state = chunks_.buffer(id);
  if (state.is_valid(Tier::kDevice)) return Tier::kDevice;
  if (state.exists()) {
    CT_RETURN_IF_ERROR(chunks_.Fetch(id, Tier::kHost, kImmediately));
    return Tier::kHost;
  }
  const bool fits_device = chunks_.allocator().GetAvailableBytes(Tier::kDevice) - state.size >=
                           chunks_.budget(Tier::kDevice).capacity() / 4;
  Tier tier = preferred_tier(group, type).value_or(fits_device ? Tier::kDevice : Tier::kHost);
  if (!state.is_evictable) tier = Tier::kDevice;
  absl::Status status = chunks_.Allocate(id, tier);
  if (status.ok()) return tier;
  if (!IsOutOfBudget(status) || !state.is_evictable) return status;

  LogIfError(status, "allocating in the preferred tier");
  const Tier other_tier = GetOtherTier(tier);
  const absl::Status fallback_status = chunks_.Allocate(id, other_tier);
  if (fallback_status.ok()) return other_tier;
  return IsOutOfBudget(fallback_status) ? status : fallback_status;
}

absl::StatusOr<Tier> ModelState::Materialize(ChunkGroupId group, StateType type,
                                             Deadline deadline) {
  CT_ASSIGN_OR_RETURN(const Tier tier, EnsureAllocated(group, type));
  CT_RETURN_IF_ERROR(chunks_.Fetch(buffer(group, type), tier, deadline));
  return tier;
}

absl::Status ModelState::Read(TensorSlice slice, StateType type, void* destination) {
  const BufferId id = buffer(layout_.locations()[slice.tensor].group, type);
  const Bytes size = GetByteSize(type, slice.element_count);
  if (size == Bytes()) return absl::OkStatus();
  if (!chunks_.buffer(id).exists()) {
    std::memset(destination, 0, size.size());
    return absl::OkStatus();
  }
  // The host's replica is preferred, because reading it does not synchronize the device.
  const Tier tier = chunks_.buffer(id).FindValidTier(Tier::kDevice) ? Tier::kHost : Tier::kDevice;
  return chunks_.RunInline({{id, tier, Access::kRead}}, [&] {
    const std::byte* source = data(slice.tensor, type, tier) + GetByteSize(type, slice.begin);
    return Copy({destination, source, size}, tier == Tier::kHost);
  });
}

absl::Status ModelState::Write(TensorSlice slice, StateType type, const void* source,
                               Tier source_tier) {
  const ChunkGroupId group = layout_.locations()[slice.tensor].group;
  const Bytes size = GetByteSize(type, slice.element_count);
  const auto* bytes = static_cast<const std::byte*>(source);
  // A master of zeros means that the weight is exact, so it need not be allocated yet.
  const bool is_implied =
      type == StateType::kMaster && !GetBuffer(group, type).exists() &&
      std::all_of(bytes, bytes + size, [](std::byte byte) { return byte == std::byte{0}; });
  if (size == Bytes() || is_implied) return absl::OkStatus();
  CT_ASSIGN_OR_RETURN(const Tier tier, EnsureAllocated(group, type));
  return chunks_.RunInline({{buffer(group, type), tier, Access::kWrite}}, [&] {
    return Copy({data(slice.tensor, type, tier) + GetByteSize(type, slice.begin), source, size},
                tier == Tier::kHost && source_tier == Tier::kHost);
  });
}

absl::Status ModelState::ReadRows(TensorId tensor, const RowSelection& rows,
                                  std::byte* destination) {
  const BufferId id = buffer(layout_.locations()[tensor].group, StateType::kWeight);
  const Bytes row_size = GetByteSize(StateType::kWeight, rows.width);
  return chunks_.RunInline({{id, Tier::kHost, Access::kRead}}, [&] {
    const std::byte* weights = data(tensor, StateType::kWeight, Tier::kHost);
    for (const int64_t row : rows.indices) {
      destination = std::copy_n(weights + row_size * row, row_size.count(), destination);
    }
    chunks_.mover().RecordTraffic(Tier::kDevice, row_size * std::ssize(rows.indices));
    return absl::OkStatus();
  });
}

absl::Status ModelState::Copy(const CopyArgs& args, bool is_within_host) {
  if (!is_within_host) return chunks_.jobs().CopyAndWait({}, args);
  RunOnCpu(chunks_.backend().thread_pool(), args);
  return absl::OkStatus();
}

}  // namespace chunktide
