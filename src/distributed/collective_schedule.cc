#include "distributed/collective_schedule.h"

#include <algorithm>
#include <numeric>
#include <ranges>

namespace chunktide {
namespace {

// An entry that no rank requires wastes its traffic. A missing one costs a micro-batch's overlap.
constexpr int64_t kMaxUnusedMicroBatches = 16;
constexpr size_t kMaxAccessCount = 1 << 21;

}  // namespace

void CollectiveSchedule::RecordAccess(EntryType type, size_t id) {
  if (accesses_.size() < kMaxAccessCount) accesses_.push_back({type, static_cast<uint32_t>(id)});
}

EventKeys CollectiveSchedule::TakeRequiredEntries() {
  // A group stays unsharded between two uses unless half the model is gathered meanwhile. So a
  // recomputed layer is gathered once, and a model that is called twice is not unsharded entirely.
  const Bytes max_reuse_distance_bytes = std::accumulate(sizes_.begin(), sizes_.end(), Bytes()) / 2;
  struct LiveRange {
    uint32_t count = 0;
    size_t last_use = 0;
    Bytes gathered_at_last_use;
  };
  absl::flat_hash_map<EventKey, LiveRange> live_ranges;
  std::vector<EventKeys> entries_by_access(accesses_.size());
  const auto end_live_range = [&](EventKey key, const LiveRange& range) {
    if (key.type != kGather || range.count == 0) return;
    entries_by_access[range.last_use].push_back({kReshard, key.id, range.count - 1});
  };

  Bytes gathered_bytes;
  for (size_t i = 0; i < accesses_.size(); ++i) {
    const EventKey key = accesses_[i];
    LiveRange& range = live_ranges[key];
    if (key.type == kReduce || range.count == 0 ||
        gathered_bytes - range.gathered_at_last_use > max_reuse_distance_bytes) {
      end_live_range(key, range);
      entries_by_access[i].push_back({key.type, key.id, range.count++});
      if (key.type == kGather) gathered_bytes += sizes_[ChunkGroupId(key.id)];
    }
    range.last_use = i;
    range.gathered_at_last_use = gathered_bytes;
  }
  for (const auto& [key, range] : live_ranges) end_live_range(key, range);
  accesses_.clear();
  return std::ranges::to<EventKeys>(std::views::join(entries_by_access));
}

void CollectiveSchedule::MergeEntries(const std::vector<EventKeys>& required_by_rank) {
  ++micro_batch_count_;
  for (size_t rank = 0; rank < required_by_rank.size(); ++rank) {
    const EventKeys& required = required_by_rank[rank];
    if (rank > 0 && required == required_by_rank[rank - 1]) continue;
    for (const EventKey& key : required) last_required_[key] = micro_batch_count_;
    if (ContainsInOrder(required)) continue;
    entries_ = MergeEventKeys(entries_, required, backward_, kReshard);
    RebuildIndex();
  }
  const auto is_unused = [&](const EventKey& key) {
    return last_required_[key] + kMaxUnusedMicroBatches <= micro_batch_count_;
  };
  if (std::erase_if(entries_, is_unused) > 0) RebuildIndex();
}

// A kReshard entry may be later than in `required`.
bool CollectiveSchedule::ContainsInOrder(const EventKeys& required) const {
  size_t next_index = 0;
  return std::ranges::all_of(required, [&](const EventKey& key) {
    const auto entry = indices_.find(key);
    if (entry == indices_.end() || entry->second < next_index) return false;
    if (key.type != kReshard) next_index = entry->second + 1;
    return true;
  });
}

void CollectiveSchedule::RebuildIndex() {
  indices_.clear();
  prefetch_ends_.clear();
  const auto get_size = [&](size_t i) {
    return entries_[i].type == kGather ? sizes_[ChunkGroupId(entries_[i].id)] : Bytes();
  };
  size_t end = 0;
  Bytes prefetched_bytes;  // Of the entries in (i, end).
  for (size_t i = 0; i < entries_.size(); ++i) {
    indices_[entries_[i]] = i;
    if (end > i) prefetched_bytes -= get_size(i);
    for (end = std::max(end, i + 1); end < entries_.size(); ++end) {
      // A group has one unsharded buffer, so its next all-gather waits until it is resharded.
      const EventKey& key = entries_[end];
      const bool is_live = key.type == kGather && key.occurrence > 0 &&
                           !indices_.contains({kReshard, key.id, key.occurrence - 1});
      if (is_live || prefetched_bytes + get_size(end) > prefetch_bytes_) break;
      prefetched_bytes += get_size(end);
    }
    prefetch_ends_.push_back(end);
  }
}

std::optional<size_t> CollectiveSchedule::FindEntry(EntryType type, size_t id,
                                                    size_t begin_index) const {
  for (EventKey key{type, static_cast<uint32_t>(id)};; ++key.occurrence) {
    const auto entry = indices_.find(key);
    if (entry == indices_.end()) return std::nullopt;
    if (entry->second >= begin_index) return entry->second;
  }
}

}  // namespace chunktide
