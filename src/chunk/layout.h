#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/bytes.h"
#include "base/ids.h"
#include "kernel/sizes.h"

namespace chunktide {

struct TensorSpec {
  std::string name;
  int64_t element_count = 0;
  bool trainable = true;
  bool is_cpu_embedding = false;  // An embedding that stays on the host, and is read by rows.
};
using TensorSpecs = IdVector<TensorId, TensorSpec>;

// Elements [begin, begin + element_count) of a tensor.
struct TensorSlice {
  TensorId tensor;
  int64_t begin = 0;
  int64_t element_count = 0;
};

// Assigns tensors to fixed-size chunks. A chunk group is a sequence of consecutive chunks that is
// allocated and transferred as a unit, so that each tensor is contiguous. A tensor goes to the
// unused tail of the latest group if it fits, and otherwise starts a new group. Frozen tensors,
// trainable ones and CPU embeddings never share a group.
class Layout {
 public:
  // In elements. Operators may take other code paths on other alignments, which would make results
  // depend on the chunk size.
  static constexpr int64_t kAlignment = 64;

  struct TensorLocation {
    ChunkGroupId group;
    int64_t offset = 0;
    int64_t element_count = 0;
  };
  struct ChunkGroup {
    int64_t element_count = 0;    // A multiple of the chunk size.
    int64_t parameter_count = 0;  // Without padding.
    bool trainable = true;
    bool is_cpu_embedding = false;
    std::vector<TensorId> tensors;
    std::optional<ChunkGroupId> unsharded_of;  // See AddUnshardedGroups.
  };

  // `chunk_size` is rounded up to the alignment, and down to the total size of the tensors.
  // Each tensor's range can be split into `shard_count` equal, aligned shards.
  Layout(const TensorSpecs& tensors, int64_t chunk_size, int shard_count = 1);

  // The largest chunk size that pads by under 0.2%, or 2% once chunks are small, or else the one
  // that pads least.
  static Layout SearchChunkSize(const TensorSpecs& tensors, int shard_count = 1);

  // The elements reserved for each shard of a tensor. The last may have fewer, or none.
  static int64_t GetShardCapacity(int64_t elements, int shard_count) {
    return RoundUp(CeilDiv(elements, shard_count), kAlignment);
  }
  // The same groups, with only shard `index` of each tensor.
  Layout GetShard(int index, int shard_count) const;
  // Appends as frozen the groups and tensors of `unsharded`, of which this is a shard or a copy.
  void AddUnshardedGroups(const Layout& unsharded);

  TensorSlice GetFullSlice(TensorId tensor) const {
    return {tensor, 0, locations_[tensor].element_count};
  }

  int64_t chunk_size() const { return chunk_size_; }
  int64_t chunk_count() const { return element_count_ / chunk_size_; }
  double padding_fraction() const;
  // In elements. If nothing is trainable, the chunk size.
  int64_t GetMaxTrainableGroupSize() const;
  const IdVector<TensorId, TensorLocation>& locations() const { return locations_; }
  const IdVector<ChunkGroupId, ChunkGroup>& groups() const { return groups_; }

 private:
  int64_t chunk_size_;
  int64_t element_count_ = 0;
  int64_t parameter_count_ = 0;
  IdVector<TensorId, TensorLocation> locations_;
  IdVector<ChunkGroupId, ChunkGroup> groups_;
};

}  // namespace chunktide
