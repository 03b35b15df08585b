#pragma once

#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/bytes.h"
#include "base/ids.h"
#include "trace/event_key.h"

namespace chunktide {

// The order of collectives in a forward or a backward. It depends only on what the ranks' models
// accessed, so it is the same on every rank and under every budget.
class CollectiveSchedule {
 public:
  // An entry's id is a chunk group, or for kReduce a tensor.
  enum EntryType : uint8_t { kGather, kReshard, kReduce };

  // `sizes` are those of the unsharded groups. All-gathers are issued up to `prefetch_bytes` ahead
  // of their entries. If `backward`, higher ids tend to come first.
  CollectiveSchedule(IdVector<ChunkGroupId, Bytes> sizes, Bytes prefetch_bytes, bool backward)
      : sizes_(std::move(sizes)), prefetch_bytes_(prefetch_bytes), backward_(backward) {}

  // Records an access by this rank's model: kGather for a use, kReduce for a gradient.
  void RecordAccess(EntryType type, size_t id);
  // Converts the recorded accesses to entries, in which nearby uses of a group share an all-gather.
  EventKeys TakeRequiredEntries();

  // Merges each rank's required entries, and removes those that no rank has required recently.
  void MergeEntries(const std::vector<EventKeys>& required_by_rank);

  const EventKeys& entries() const { return entries_; }
  std::optional<size_t> FindEntry(EntryType type, size_t id, size_t begin_index) const;
  // At the entry `index`, the all-gathers before the returned index have been issued.
  size_t GetPrefetchEnd(size_t index) const { return prefetch_ends_[index]; }

 private:
  bool ContainsInOrder(const EventKeys& required) const;
  void RebuildIndex();

  const IdVector<ChunkGroupId, Bytes> sizes_;
  const Bytes prefetch_bytes_;
  const bool backward_;
  EventKeys accesses_;
  EventKeys entries_;
  absl::flat_hash_map<EventKey, size_t> indices_;
  absl::flat_hash_map<EventKey, int64_t> last_required_;  // In micro-batches.
  std::vector<size_t> prefetch_ends_;
  int64_t micro_batch_count_ = 0;
};

}  // namespace chunktide
