#pragma once

#include <optional>
#include <span>
#include <vector>

#include "backend/device_heap.h"

namespace chunktide {

// A heap block, and how its contents can be removed from it.
struct CompactionBlock : HeapBlock {
  bool can_relocate = false;      // To a free range elsewhere on the device.
  bool can_evict = false;         // To the host.
  bool is_deferred_free = false;  // It is freed when its job ends.
  bool is_busy = false;           // A job still accesses it.
};

// Blocks are identified by their address.
struct CompactionPlan {
  struct Relocation {
    const std::byte* source;
    const std::byte* destination;
  };

  const std::byte* address = nullptr;   // Of the range that is free afterwards.
  std::vector<Relocation> relocations;  // In the order of execution.
  std::vector<const std::byte*> evictions;
  std::vector<const std::byte*> deferred_frees;
};

// Plans how to clear `size` contiguous bytes. It prefers a range that needs no eviction, and then
// follows `placement`. Relocated blocks go to the highest address at which they fit.
//
// Returns nothing if no range can be cleared, or if the free bytes add up to less than `size`.
std::optional<CompactionPlan> PlanCompaction(std::span<const CompactionBlock> blocks, Bytes size,
                                             HeapPlacement placement);

}  // namespace chunktide
