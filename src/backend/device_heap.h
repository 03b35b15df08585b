#pragma once

#include <cstdint>
#include <vector>

#include "backend/budgeted_allocator.h"

namespace chunktide {

struct HeapBlock {
  const std::byte* address = nullptr;
  Bytes size;
  bool is_free = false;
};

// Which range of the heap to clear for an allocation.
enum class HeapPlacement : uint8_t { kLowestAddress, kLowestCost, kHighestAddress };

// The owner of the blocks that can be moved or evicted.
class HeapClient {
 public:
  virtual ~HeapClient() = default;

  // Moves buffers out of a range of `size` bytes, and returns that range as allocated by the heap.
  // Returns an empty allocation if no range can be cleared.
  virtual absl::StatusOr<Allocation> ClearRange(Bytes size, HeapPlacement placement) = 0;

  // Evicts up to `eviction_size` bytes. If nothing can be evicted, returns the error for a request
  // of `request_size` bytes.
  virtual absl::Status EvictForHeap(Bytes eviction_size, Bytes request_size) = 0;
};

// A device allocator that can fragment: it may reject a request although the budget has enough free
// bytes, because no free block is large enough. Its memory is ordered by the compute stream, and no
// budget accounts for the allocations that it returns.
class DeviceHeap {
 public:
  virtual ~DeviceHeap() = default;

  // For a request that the budget's source has rejected. Calls `client` to make the block.
  virtual absl::StatusOr<Allocation> Allocate(Bytes size, HeapClient& client) = 0;

  // Sorted by address. Unmapped ranges are gaps between blocks.
  virtual std::vector<HeapBlock> GetBlocks() = 0;
  // Allocates a range that GetBlocks has shown as free, or that has been freed since. Returns
  // an empty allocation if another thread has changed that part of the heap.
  virtual Allocation AllocateAt(const std::byte* address, Bytes size) = 0;

  // Free bytes that the allocator reserves for other streams, and that chunks cannot use.
  virtual Bytes GetStrandedBytes() const = 0;
};

}  // namespace chunktide
