#include "chunk/layout.h"

#include <algorithm>
#include <bit>
#include <map>

namespace chunktide {
namespace {

// In elements. Beyond the upper bound a copy is no faster, and below the lower one bookkeeping
// costs more than padding does.
constexpr int64_t kMaxChunkSize = 1 << 22;
constexpr int64_t kMinChunkSize = 256;
// The planner needs enough groups to choose between.
constexpr int64_t kMinChunkCount = 64;

// Padding takes memory and traffic, and down to this size halving adds negligible bookkeeping.
double GetMaxPaddingFraction(int64_t chunk_size) { return chunk_size > 1 << 16 ? 0.002 : 0.02; }

int64_t SumAlignedSizes(const TensorSpecs& tensors) {
  int64_t total = 1;
  for (const auto& tensor : tensors) total += RoundUp(tensor.element_count, Layout::kAlignment);
  return total;
}

}  // namespace

Layout::Layout(const TensorSpecs& tensors, int64_t chunk_size, int shard_count)
    : chunk_size_(
          RoundUp(std::min(chunk_size, SumAlignedSizes(tensors)), kAlignment * shard_count)) {
  // The unused range of the latest group, by (trainable, is_cpu_embedding).
  std::map<std::pair<bool, bool>, std::optional<TensorLocation>> tails;
  for (const TensorId id : tensors.ids()) {
    const TensorSpec& tensor = tensors[id];
    const int64_t reserved_size = GetShardCapacity(tensor.element_count, shard_count) * shard_count;
    std::optional<TensorLocation>& tail = tails[{tensor.trainable, tensor.is_cpu_embedding}];
    if (!tail || tail->element_count < reserved_size) {
      const int64_t element_count = RoundUp(std::max<int64_t>(reserved_size, 1), chunk_size_);
      tail = TensorLocation{groups_.Add({.element_count = element_count,
                                         .trainable = tensor.trainable,
                                         .is_cpu_embedding = tensor.is_cpu_embedding}),
                            0, element_count};
      element_count_ += element_count;
    }
    locations_.Add({tail->group, tail->offset, tensor.element_count});
    groups_[tail->group].tensors.push_back(id);
    groups_[tail->group].parameter_count += tensor.element_count;
    parameter_count_ += tensor.element_count;
    tail->offset += reserved_size;
    tail->element_count -= reserved_size;
  }
}

Layout Layout::SearchChunkSize(const TensorSpecs& tensors, int shard_count) {
  const int64_t max_size =
      std::clamp(SumAlignedSizes(tensors) / kMinChunkCount, kMinChunkSize, kMaxChunkSize);

  auto size = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(max_size)));
  Layout best(tensors, size, shard_count);
  for (; size > kMinChunkSize && best.padding_fraction() >= GetMaxPaddingFraction(size);
       size /= 2) {
    Layout layout(tensors, size / 2, shard_count);
    if (layout.padding_fraction() < best.padding_fraction()) best = std::move(layout);
  }
  return best;
}

Layout Layout::GetShard(int index, int shard_count) const {
  Layout shard = *this;
  shard.chunk_size_ /= shard_count;
  shard.element_count_ /= shard_count;
  shard.parameter_count_ = 0;
  for (ChunkGroup& group : shard.groups_) {
    group.element_count /= shard_count;
    group.parameter_count = 0;
  }
  for (TensorLocation& location : shard.locations_) {
    const int64_t reserved_size = GetShardCapacity(location.element_count, shard_count);
    location.offset /= shard_count;
    location.element_count =
        std::clamp<int64_t>(location.element_count - reserved_size * index, 0, reserved_size);
    shard.groups_[location.group].parameter_count += location.element_count;
    shard.parameter_count_ += location.element_count;
  }
  return shard;
}

void Layout::AddUnshardedGroups(const Layout& unsharded) {
  for (const ChunkGroupId group : unsharded.groups_.ids()) {
    groups_.Add({.element_count = unsharded.groups_[group].element_count,
                 .parameter_count = unsharded.groups_[group].parameter_count,
                 .trainable = false,
                 .unsharded_of = group});
  }
  for (TensorLocation location : unsharded.locations_) {
    location.group = ChunkGroupId(unsharded.groups_.size() + location.group.index());
    groups_[location.group].tensors.push_back(locations_.Add(location));
  }
}

int64_t Layout::GetMaxTrainableGroupSize() const {
  int64_t max_size = chunk_size_;
  for (const ChunkGroup& group : groups_) {
    if (group.trainable) max_size = std::max(max_size, group.element_count);
  }
  return max_size;
}

double Layout::padding_fraction() const {
  if (element_count_ == 0) return 0;
  return 1 - static_cast<double>(parameter_count_) / static_cast<double>(element_count_);
}

}  // namespace chunktide
