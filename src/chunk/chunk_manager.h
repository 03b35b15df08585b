#pragma once

#include <functional>
#include <optional>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "chunk/chunk_allocator.h"
#include "chunk/managed_buffer.h"
#include "kernel/sizes.h"
#include "transfer/async_mover.h"

namespace chunktide {

struct BufferAccess {
  BufferId id;
  Tier tier = Tier::kDevice;
  Access access = Access::kRead;
};
using BufferAccesses = absl::Span<const BufferAccess>;

// Tracks where each managed buffer is, and orders all accesses to it.
//
// A replica's state changes when a job is submitted, not when it runs, so no decision depends on
// timing. Dependencies keep the jobs in that order. A call that fails to allocate loses no data.
// Thread-compatible.
class ChunkManager {
 public:
  explicit ChunkManager(Backend& backend)
      : backend_(backend), jobs_(JobQueue::Create(backend)), mover_(backend, *jobs_) {}

  BufferId CreateBuffer(Bytes size, bool is_evictable = true);
  void DestroyBuffer(BufferId id);
  // Changes the size of a discarded buffer. Its host allocation is kept if it is large enough.
  void ResizeBuffer(BufferId id, Bytes size);
  const ManagedBuffer& buffer(BufferId id) const { return buffers_[id]; }

  // Buffers that keep a host allocation are evicted first, since they are expected to move, and
  // among those the one with the latest next use.
  void SetNextUse(BufferId id, Deadline next_use);
  void SetKeepHostAllocation(BufferId id, bool keep);

  // Allocates the replica in `tier`, evicting other buffers if necessary.
  absl::Status Allocate(BufferId id, Tier tier);
  // Submits the copies that make the replica in `tier` valid.
  absl::Status Fetch(BufferId id, Tier tier, Deadline deadline);
  // Frees the replica in `tier`. If no other is valid, the data first moves one tier down, or up
  // from the lowest tier.
  absl::Status Evict(BufferId id, Tier tier, Deadline deadline);
  // Drops the buffer's data.
  void Discard(BufferId id);

  // The only way to access a buffer's data. Acquires and fetches the replicas in `accesses`, and
  // calls `submit`, in which their addresses are stable. `submit` starts the work after
  // `dependency`, and returns its last job, or a default handle for work on the compute stream or
  // the calling thread. Later accesses wait for that job, and a write makes other replicas stale.
  using SubmitFunction = absl::FunctionRef<absl::StatusOr<JobHandle>(const JobHandle& dependency)>;
  absl::StatusOr<JobHandle> Submit(BufferAccesses accesses, Deadline deadline,
                                   SubmitFunction submit);
  // Submit for a `function` that runs on the calling thread, and whose failure is fatal.
  absl::Status RunInline(BufferAccesses accesses, absl::FunctionRef<absl::Status()> function);

  Backend& backend() const { return backend_; }
  BudgetedAllocator& budget(Tier tier) const { return backend_.budget(tier); }
  JobQueue& jobs() const { return *jobs_; }
  AsyncMover& mover() { return mover_; }
  ChunkAllocator& allocator() { return allocator_; }

  struct AllocationEvent {
    double time = 0;
    BufferId buffer;
    Tier tier = Tier::kDevice;
    Bytes size;  // Negative for a free.
  };
  // The log begins with an event for each existing replica.
  void StartLog();
  std::vector<AllocationEvent> StopLog() { return std::exchange(log_, {}).value_or({}); }

 private:
  friend class BufferGuard;
  friend class ChunkAllocator;
  friend class ChunkManagerAuditor;
  friend class StagingRing;

  using EvictionKey = std::tuple<bool, Deadline, BufferId>;
  EvictionKey GetEvictionKey(BufferId id) const {
    return {buffers_[id].keeps_host_allocation, buffers_[id].next_use, id};
  }
  void UpdateEvictionOrder(const EvictionKey& old_key);
  bool HasLowerTier(Tier tier) const {
    return std::to_underlying(tier) + 1U < backend_.tiers().size();
  }
  void RecordAccess(const BufferAccess& access, const JobHandle& job);
  void Free(BufferId id, Tier tier);
  void LogAllocation(BufferId id, Tier tier, Bytes size);

  Backend& backend_;
  IdVector<BufferId, ManagedBuffer> buffers_;
  std::vector<BufferId> unused_ids_;
  std::set<EvictionKey, std::greater<>> eviction_order_;  // The buffers that are on the device.
  std::optional<std::vector<AllocationEvent>> log_;
  ChunkAllocator allocator_{*this};
  // After all allocations, so that the jobs end before those are freed.
  const std::unique_ptr<JobQueue> jobs_;
  AsyncMover mover_;
};

// Keeps a buffer in use, so that its replicas keep their addresses.
class BufferGuard {
 public:
  BufferGuard(ChunkManager& chunks, BufferId id) : chunks_(&chunks), id_(id) {
    ++chunks.buffers_[id].use_count;
  }
  BufferGuard(BufferGuard&& other) noexcept
      : chunks_(std::exchange(other.chunks_, nullptr)), id_(other.id_) {}
  BufferGuard& operator=(BufferGuard&&) = delete;
  ~BufferGuard() {
    if (chunks_ != nullptr) --chunks_->buffers_[id_].use_count;
  }

 private:
  ChunkManager* chunks_;
  BufferId id_;
};

}  // namespace chunktide
