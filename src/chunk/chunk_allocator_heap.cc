// ChunkAllocator as the client of a fragmented device heap.

#include <algorithm>
#include <ranges>

#include "base/status.h"
#include "chunk/chunk_manager.h"
#include "chunk/compaction.h"

namespace chunktide {

absl::StatusOr<Allocation> ChunkAllocator::ClearRange(Bytes size, HeapPlacement placement) {
  BufferIdsByAddress movable_ids(chunks_.eviction_order_.size());
  const auto candidates = std::views::elements<2>(chunks_.eviction_order_);
  const auto is_unused = [&](BufferId id) { return chunks_.buffer(id).use_count == 0; };
  const auto free_blocks = [&](const CompactionPlan& plan) -> absl::Status {
    for (const std::byte* address : plan.deferred_frees) {
      CT_RETURN_IF_ERROR(CompleteDeferredFree(address));
    }
    if (!plan.deferred_frees.empty()) return absl::OkStatus();
    ++fragmentation_event_count_;
    for (const std::byte* address : plan.evictions) {
      CT_RETURN_IF_ERROR(EvictUnplanned(movable_ids.extract(address).mapped()));
    }
    return absl::OkStatus();
  };
  const auto relocate_blocks = [&](const CompactionPlan& plan) -> absl::StatusOr<Allocation> {
    for (const auto& [source, destination] : plan.relocations) {
      CT_ASSIGN_OR_RETURN(const bool is_moved, Relocate(movable_ids.at(source), destination));
      if (!is_moved) return Allocation();
    }
    return chunks_.backend().device_heap()->AllocateAt(plan.address, size);
  };

  // A relocation fails if the heap has changed, as when another thread allocates.
  for (int remaining_attempts = 4; remaining_attempts > 0;) {
    ProcessDeferredFrees(Tier::kDevice);
    movable_ids.clear();
    for (const BufferId id : std::views::filter(candidates, is_unused)) {
      movable_ids[chunks_.buffer(id).data(Tier::kDevice)] = id;
    }
    const std::optional<CompactionPlan> plan =
        PlanCompaction(DescribeHeap(movable_ids), size, placement);
    if (!plan) break;
    if (plan->deferred_frees.empty() && plan->evictions.empty()) {
      absl::StatusOr<Allocation> range = relocate_blocks(*plan);
      if (!range.ok() || *range) return range;
      --remaining_attempts;
      continue;
    }
    // Freeing a buffer merges blocks, so the plan is then made again.
    const absl::Status status = free_blocks(*plan);
    if (IsOutOfBudget(status)) break;
    CT_RETURN_IF_ERROR(status);
  }
  return Allocation();
}

std::vector<CompactionBlock> ChunkAllocator::DescribeHeap(
    const BufferIdsByAddress& movable_ids) const {
  absl::flat_hash_map<const std::byte*, bool> is_deferred_busy;
  for (const auto& [allocation, last_use] : deferred_frees_[Tier::kDevice]) {
    is_deferred_busy[allocation.data()] = !last_use.is_done();
  }
  std::vector<CompactionBlock> blocks;
  for (const HeapBlock& heap_block : chunks_.backend().device_heap()->GetBlocks()) {
    CompactionBlock& block = blocks.emplace_back(heap_block);
    if (const auto entry = movable_ids.find(block.address); entry != movable_ids.end()) {
      block.can_relocate = true;
      block.can_evict = chunks_.buffer(entry->second).is_evictable;
      block.is_busy = !chunks_.buffer(entry->second).replicas[Tier::kDevice].last_access.is_done();
    } else if (is_deferred_busy.contains(block.address)) {
      block.is_deferred_free = true;
      block.is_busy = is_deferred_busy.at(block.address);
    }
  }
  return blocks;
}

absl::Status ChunkAllocator::CompleteDeferredFree(const std::byte* address) {
  auto& frees = deferred_frees_[Tier::kDevice];
  const auto entry = std::ranges::find(frees, address, [](auto& f) { return f.allocation.data(); });
  CT_RETURN_IF_ERROR(chunks_.jobs().Wait({entry->last_use}));
  deferred_bytes_[Tier::kDevice] -= entry->allocation.size();
  frees.erase(entry);
  return absl::OkStatus();
}

absl::StatusOr<bool> ChunkAllocator::Relocate(BufferId id, const std::byte* address) {
  ManagedBuffer::Replica& replica = chunks_.buffers_[id].replicas[Tier::kDevice];
  Allocation destination =
      chunks_.backend().device_heap()->AllocateAt(address, replica.allocation.size());
  if (!destination) return false;
  const CopyArgs copy{destination.data(), replica.allocation.data(), chunks_.buffer(id).size};
  CT_RETURN_IF_ERROR(chunks_.jobs().LaunchInline({replica.last_access}, copy));
  replica.allocation = Allocation();
  replica.allocation = chunks_.budget(Tier::kDevice).Track(std::move(destination));
  return true;
}

absl::Status ChunkAllocator::EvictForHeap(Bytes eviction_size, Bytes request_size) {
  ++fragmentation_event_count_;
  const Bytes free_bytes = chunks_.budget(Tier::kDevice).free_bytes();
  absl::Status status = EnsureFreeBytes(free_bytes + eviction_size);
  if (!IsOutOfBudget(status)) return status;
  if (chunks_.budget(Tier::kDevice).free_bytes() > free_bytes) return absl::OkStatus();
  return MakeOutOfBudgetError(Tier::kDevice, request_size);
}

}  // namespace chunktide
