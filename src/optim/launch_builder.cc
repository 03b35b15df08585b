#include "optim/launch_builder.h"

#include <algorithm>
#include <numeric>

#include "base/status.h"

namespace chunktide {

LaunchBuilder::LaunchBuilder(const ModelState& state, bool uses_trust_ratio, bool is_sharded)
    : state_(state), is_sharded_(is_sharded) {
  if (!uses_trust_ratio) return;
  norm_tiers_.resize(state.layout().locations().size(), Tier::kHost);
  int64_t size = 0;
  for (const Layout::TensorLocation& location : state.layout().locations()) {
    scratch_offsets_.Add(size);
    size += 1 + 2 * CeilDiv(location.element_count, kNormBlockSize);
  }
  host_scratch_.resize(size);
}

absl::Status LaunchBuilder::AllocateScratch() {
  if (!uses_trust_ratio()) return absl::OkStatus();
  const Bytes size = GetByteSize(host_scratch_);
  CT_ASSIGN_OR_RETURN(device_scratch_, state_.chunks().allocator().Allocate(Tier::kDevice, size));
  return absl::OkStatus();
}

absl::StatusOr<SquaredNorms> LaunchBuilder::ReadSquaredNorms() {
  std::vector<float> device_values(host_scratch_.size());
  const CopyArgs copy{device_values.data(), device_scratch_.data(), GetByteSize(device_values)};
  CT_RETURN_IF_ERROR(state_.chunks().jobs().CopyAndWait({}, copy));
  SquaredNorms norms;
  for (const TensorId tensor : scratch_offsets_.ids()) {
    const int64_t block_count =
        CeilDiv(state_.layout().locations()[tensor].element_count, kNormBlockSize);
    const std::vector<float>& scratch =
        norm_tiers_[tensor] == Tier::kDevice ? device_values : host_scratch_;
    const auto sum_blocks = [&](int64_t offset) {
      const auto first = scratch.begin() + scratch_offsets_[tensor] + 1 + offset;
      return static_cast<float>(std::accumulate(first, first + block_count, 0.0));
    };
    norms.Add({sum_blocks(0), sum_blocks(block_count)});
  }
  return norms;
}

int64_t LaunchBuilder::GetMinSliceSize() const {
  if (!uses_trust_ratio()) return 1;
  const auto& groups = state_.layout().groups();
  return std::min(kNormBlockSize,
                  std::ranges::max(groups, {}, &Layout::ChunkGroup::element_count).element_count);
}

int64_t LaunchBuilder::FindSliceEnd(std::span<const PendingUpdate> updates, int64_t max_end) const {
  const auto update = std::ranges::upper_bound(updates, max_end, {}, &PendingUpdate::end);
  if (update == updates.end()) return updates.back().end;
  const bool splits_norm = uses_trust_ratio() && update->begin < max_end;
  return splits_norm ? max_end - (max_end - update->begin) % kNormBlockSize : max_end;
}

std::vector<StreamOperation> LaunchBuilder::BuildLaunches(std::span<const PendingUpdate> updates,
                                                          UpdatePhase phase, const Slice& slice,
                                                          Tier tier) {
  float* scratch = tier == Tier::kDevice ? reinterpret_cast<float*>(device_scratch_.data())
                                         : host_scratch_.data();
  std::vector<StreamOperation> launches;
  for (const PendingUpdate& update : updates) {
    const int64_t begin = std::max(update.begin, slice.begin);
    const int64_t element_count = std::min(update.end, slice.end) - begin;
    if (element_count <= 0) continue;
    const auto get_data = [&](StateType type) -> void* {
      return slice.data[type] + state_.GetByteSize(type, begin - slice.begin);
    };
    UpdateArgs args{
        .dtypes = state_.dtypes(),
        .scalars = update.scalars,
        .element_count = element_count,
        .gradient = get_data(StateType::kGradient),
        .weight = get_data(StateType::kWeight),
        .master = get_data(StateType::kMaster),
        .moment1 = static_cast<float*>(get_data(StateType::kMoment1)),
        .moment2 = static_cast<float*>(get_data(StateType::kMoment2)),
        .phase = phase,
        .trust_ratio = uses_trust_ratio() ? scratch + scratch_offsets_[update.tensor] : nullptr};
    if (phase != UpdatePhase::kDirectionNorm) {
      if (is_sharded_) args.trust_ratio = nullptr;
      launches.emplace_back(args);
      continue;
    }
    const auto add_norm_launch = [&](UpdatePhase norm_phase, int64_t first_block) {
      args.phase = norm_phase;
      args.block_norms = args.trust_ratio + 1 + first_block;
      launches.emplace_back(args);
    };
    norm_tiers_[update.tensor] = tier;
    const int64_t block = (begin - update.begin) / kNormBlockSize;
    add_norm_launch(UpdatePhase::kWeightNorm, block);
    add_norm_launch(UpdatePhase::kDirectionNorm,
                    CeilDiv(update.end - update.begin, kNormBlockSize) + block);
    args.element_count = update.end - update.begin;
    if (update.end <= slice.end && !is_sharded_) add_norm_launch(UpdatePhase::kTrustRatio, 0);
  }
  return launches;
}

}  // namespace chunktide
