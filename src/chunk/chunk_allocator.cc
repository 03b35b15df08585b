#include "chunk/chunk_allocator.h"

#include <format>

#include "base/status.h"
#include "chunk/chunk_manager.h"

namespace chunktide {

absl::StatusOr<Allocation> ChunkAllocator::Allocate(Tier tier, Bytes size) {
  MemoryTier& memory = *chunks_.backend().tiers()[std::to_underlying(tier)];
  BudgetedAllocator& budget = *memory.budget();
  DeviceHeap* heap = tier == Tier::kDevice ? chunks_.backend().device_heap() : nullptr;
  absl::StatusOr<Allocation> allocation = memory.Allocate(size);
  for (; IsOutOfBudget(allocation.status()); allocation = memory.Allocate(size)) {
    if (heap != nullptr && budget.free_bytes() >= budget.GetFootprint(size)) {
      CT_ASSIGN_OR_RETURN(Allocation block, heap->Allocate(budget.GetFootprint(size), *this));
      return budget.Track(std::move(block));
    }
    CT_RETURN_IF_ERROR(ReclaimOnce(tier, size));
  }
  return allocation;
}

absl::StatusOr<Allocation> ChunkAllocator::AllocateScratch(Bytes size) {
  if (size == Bytes()) return Allocation();
  ProcessDeferredFrees(Tier::kDevice);
  CT_ASSIGN_OR_RETURN(Allocation allocation, Allocate(Tier::kDevice, size));
  return chunks_.budget(Tier::kDevice).ReclassifyAsActivation(std::move(allocation));
}

void ChunkAllocator::DeferFree(Tier tier, Allocation allocation, const JobHandle& last_use) {
  if (last_use.is_done()) return;
  deferred_bytes_[tier] += allocation.size();
  deferred_frees_[tier].push_back({std::move(allocation), last_use});
  // Gradients in flight to the host were not allocated here, but count against the limit too.
  while (tier == Tier::kDevice && !deferred_frees_[tier].empty() && ExceedsDeviceLimit(Bytes())) {
    if (!ReclaimOnce(tier, Bytes()).ok()) break;
  }
}

void ChunkAllocator::ProcessDeferredFrees(Tier tier) {
  for (auto& frees = deferred_frees_[tier]; !frees.empty() && frees.front().last_use.is_done();
       frees.pop_front()) {
    deferred_bytes_[tier] -= frees.front().allocation.size();
  }
}

void ChunkAllocator::ProcessDeferredFrees() {
  for (const Tier tier : kTiers) ProcessDeferredFrees(tier);
}

absl::Status ChunkAllocator::EnsureFreeBytes(Bytes size) {
  ProcessDeferredFrees();
  while (chunks_.budget(Tier::kDevice).free_bytes() < size) {
    CT_RETURN_IF_ERROR(ReclaimOnce(Tier::kDevice, size));
  }
  return absl::OkStatus();
}

Bytes ChunkAllocator::GetAvailableBytes(Tier tier) const {
  Bytes free_bytes = chunks_.budget(tier).free_bytes();
  if (tier == Tier::kDevice && device_limit_) {
    free_bytes = std::min(free_bytes, *device_limit_ - chunks_.budget(tier).usage().buffers);
  }
  return free_bytes + deferred_bytes_[tier];
}

bool ChunkAllocator::ExceedsDeviceLimit(Bytes requested_bytes) const {
  return device_limit_ &&
         chunks_.budget(Tier::kDevice).usage().buffers + requested_bytes > *device_limit_;
}

void ChunkAllocator::EnforceDeviceLimit(Bytes requested_bytes) {
  while (ExceedsDeviceLimit(requested_bytes)) {
    if (!ReclaimOnce(Tier::kDevice, requested_bytes).ok()) break;
  }
}

void ChunkAllocator::RecordUse(BufferId id, Deadline now) {
  const ManagedBuffer& buffer = chunks_.buffer(id);
  if (candidates_ && buffer.data(Tier::kDevice) != nullptr) {
    candidates_->RecordUse(id, buffer.size, now, buffer.next_use);
  }
}

void ChunkAllocator::RemoveCandidate(BufferId id) {
  if (candidates_) candidates_->Remove(id);
}

// Takes the cheapest available step towards more free memory in `tier`.
absl::Status ChunkAllocator::ReclaimOnce(Tier tier, Bytes requested_bytes) {
  if (!deferred_frees_[tier].empty()) {
    CT_RETURN_IF_ERROR(chunks_.jobs().Wait({deferred_frees_[tier].front().last_use}));
    ProcessDeferredFrees(tier);
    return absl::OkStatus();
  }
  if (tier == Tier::kDevice && reclaim_()) return absl::OkStatus();
  CT_ASSIGN_OR_RETURN(const bool has_evicted,
                      tier == Tier::kDevice ? EvictOneFromDevice() : EvictOneBelowDevice(tier));
  return has_evicted ? absl::OkStatus() : MakeOutOfBudgetError(tier, requested_bytes);
}

absl::StatusOr<bool> ChunkAllocator::EvictOneFromDevice() {
  const auto can_evict = [&](BufferId id) {
    return chunks_.buffer(id).use_count == 0 && chunks_.buffer(id).is_evictable;
  };
  if (candidates_) {
    CT_ASSIGN_OR_RETURN(const std::optional<BufferId> victim, candidates_->SelectVictim(can_evict));
    if (victim && chunks_.Evict(*victim, Tier::kDevice, kImmediately).ok()) return true;
  }
  Bytes min_rejected_size(std::numeric_limits<int64_t>::max());  // By the host.
  for (const ChunkManager::EvictionKey& key : chunks_.eviction_order_) {
    const BufferId id = std::get<BufferId>(key);
    const ManagedBuffer& buffer = chunks_.buffer(id);
    const bool needs_host = buffer.is_valid(Tier::kDevice) && buffer.data(Tier::kHost) == nullptr;
    if (!can_evict(id) || (needs_host && buffer.size >= min_rejected_size)) continue;
    absl::Status status = EvictUnplanned(id);
    if (status.ok()) return true;
    if (!IsOutOfBudget(status)) return status;
    min_rejected_size = buffer.size;
  }
  return false;
}

// The same memory pressure is likely to recur. So the buffer keeps its pinned host allocation, and
// is evicted first, until a plan decides otherwise.
absl::Status ChunkAllocator::EvictUnplanned(BufferId id) {
  CT_RETURN_IF_ERROR(chunks_.Evict(id, Tier::kDevice, kImmediately));
  chunks_.SetKeepHostAllocation(id, true);
  return absl::OkStatus();
}

// Prefers a replica that needs no copy, and among those one that the plan does not keep. Otherwise
// the buffer with the latest next use moves down, if there is a lower tier.
absl::StatusOr<bool> ChunkAllocator::EvictOneBelowDevice(Tier tier) {
  std::optional<std::tuple<bool, bool, Deadline, BufferId>> best;
  for (const BufferId id : chunks_.buffers_.ids()) {
    const ManagedBuffer& buffer = chunks_.buffer(id);
    if (buffer.data(tier) == nullptr || buffer.use_count > 0) continue;
    const bool needs_copy = buffer.is_valid(tier) && !buffer.FindValidTier(/*excluded=*/tier);
    if (needs_copy && !chunks_.HasLowerTier(tier)) continue;
    const std::tuple key(needs_copy, buffer.keeps_host_allocation,
                         needs_copy ? -buffer.next_use : 0, id);
    if (!best || key < *best) best = key;
  }
  if (best) CT_RETURN_IF_ERROR(chunks_.Evict(std::get<BufferId>(*best), tier, kImmediately));
  return best.has_value();
}

absl::Status ChunkAllocator::MakeOutOfBudgetError(Tier tier, Bytes requested_bytes) const {
  const BudgetedAllocator& lower = chunks_.budget(std::max(tier, Tier::kHost));
  const std::string lower_usage =
      std::format("{} of {}", ToString(lower.usage().total()), ToString(lower.capacity()));
  if (tier != Tier::kDevice) {
    return MakeError(ErrorKind::kOutOfBudget,
                     std::format("the {} budget is too small: {} more is needed, with {} in use. "
                                 "Raise host_budget or device_budget",
                                 tier == Tier::kHost ? "host" : "storage",
                                 ToString(requested_bytes), lower_usage));
  }
  const BudgetedAllocator::Usage usage = chunks_.budget(tier).usage();
  return MakeError(
      ErrorKind::kOutOfBudget,
      std::format("the device budget is too small: at least {} is needed and {} is available. "
                  "Activations take {}, chunks that cannot be evicted take {} (the host has {} in "
                  "use), and {} more was requested. Raise device_budget, or lower the micro-batch "
                  "size or the sequence length",
                  ToString(usage.total() + requested_bytes),
                  ToString(chunks_.budget(tier).capacity()), ToString(usage.activations),
                  ToString(usage.buffers), lower_usage, ToString(requested_bytes)));
}

}  // namespace chunktide
