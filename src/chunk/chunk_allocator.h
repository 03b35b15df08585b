#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "chunk/eviction_candidate_set.h"
#include "transfer/job_queue.h"

namespace chunktide {

class ChunkManager;
struct CompactionBlock;

// Keeps every tier within its budget, by reclaiming memory from a ChunkManager's buffers. Any
// device allocation may evict or relocate a buffer that is not in use. Thread-compatible.
class ChunkAllocator final : public HeapClient {
 public:
  explicit ChunkAllocator(ChunkManager& chunks) : chunks_(chunks) {}

  absl::StatusOr<Allocation> Allocate(Tier tier, Bytes size);
  // Allocates device memory that counts as an activation, so that plans leave it free.
  absl::StatusOr<Allocation> AllocateScratch(Bytes size);
  // Frees `allocation` once `last_use` is done and ProcessDeferredFrees is called.
  void DeferFree(Tier tier, Allocation allocation, const JobHandle& last_use);
  void ProcessDeferredFrees(Tier tier);
  void ProcessDeferredFrees();

  // Evicts until `size` bytes are free on the device.
  absl::Status EnsureFreeBytes(Bytes size);
  // The free bytes of `tier`, counting those of deferred frees.
  Bytes GetAvailableBytes(Tier tier) const;

  // `reclaim` is called before any buffer is evicted, and returns whether it freed device memory.
  void SetReclaimCallback(std::function<bool()> reclaim) { reclaim_ = std::move(reclaim); }
  // Device buffers exceed `limit` only if nothing can be evicted.
  void SetDeviceLimit(std::optional<Bytes> limit) { device_limit_ = limit; }
  void EnforceDeviceLimit(Bytes requested_bytes);

  // `policy` then chooses the first victim, among the device buffers passed to RecordUse.
  void SetPolicy(std::unique_ptr<EvictionPolicy> policy) { candidates_.emplace(std::move(policy)); }
  void RecordUse(BufferId id, Deadline now);
  void RemoveCandidate(BufferId id);

  absl::StatusOr<Allocation> ClearRange(Bytes size, HeapPlacement placement) override;
  absl::Status EvictForHeap(Bytes eviction_size, Bytes request_size) override;
  // Returns how often fragmentation has forced an eviction since the previous call.
  int64_t ResetFragmentationEventCount() { return std::exchange(fragmentation_event_count_, 0); }

 private:
  friend class ChunkManagerAuditor;

  struct DeferredFree {
    Allocation allocation;
    JobHandle last_use;
  };
  using BufferIdsByAddress = absl::flat_hash_map<const std::byte*, BufferId>;

  bool ExceedsDeviceLimit(Bytes requested_bytes) const;
  absl::Status ReclaimOnce(Tier tier, Bytes requested_bytes);
  // These return whether they made progress.
  absl::StatusOr<bool> EvictOneFromDevice();
  absl::StatusOr<bool> EvictOneBelowDevice(Tier tier);
  absl::Status EvictUnplanned(BufferId id);
  absl::Status MakeOutOfBudgetError(Tier tier, Bytes requested_bytes) const;

  std::vector<CompactionBlock> DescribeHeap(const BufferIdsByAddress& movable_ids) const;
  absl::Status CompleteDeferredFree(const std::byte* address);
  absl::StatusOr<bool> Relocate(BufferId id, const std::byte* address);

  ChunkManager& chunks_;
  PerTier<std::deque<DeferredFree>> deferred_frees_;
  PerTier<Bytes> deferred_bytes_;
  std::optional<Bytes> device_limit_;
  int64_t fragmentation_event_count_ = 0;
  std::function<bool()> reclaim_ = [] { return false; };
  std::optional<EvictionCandidateSet> candidates_;
};

}  // namespace chunktide
