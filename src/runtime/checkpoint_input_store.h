#pragma once

#include <map>
#include <optional>
#include <vector>

#include "chunk/chunk_manager.h"
#include "trace/trace.h"

namespace chunktide {

// The managed buffers of checkpoint inputs, and their item ids in the trace. The input with the
// same index in a later micro-batch reuses the buffer, so its host memory is pinned again only if
// that input is larger than ever before. Thread-compatible.
class CheckpointInputStore {
 public:
  struct Handle {
    BufferId buffer;
    ItemId item;
  };

  // Items from `first_item_index` on are checkpoint inputs.
  CheckpointInputStore(ChunkManager& chunks, size_t first_item_index)
      : chunks_(chunks), first_item_index_(first_item_index) {}

  // The buffer has no valid replica.
  Handle Add(Bytes size) {
    const auto unused = unused_buffers_.extract(next_item());
    const Handle handle{unused ? unused.mapped() : chunks_.CreateBuffer(size), next_item()};
    chunks_.ResizeBuffer(handle.buffer, size);
    chunks_.SetKeepHostAllocation(handle.buffer, true);
    buffers_.emplace_back(handle.buffer);
    return handle;
  }
  void Remove(const Handle& handle) {
    const auto [buffer, item] = handle;
    if (FindBuffer(item) == buffer) buffers_[item.index() - first_item_index_].reset();
    chunks_.Discard(buffer);
    unused_buffers_.emplace(item, buffer);
  }
  ItemId next_item() const { return ItemId(first_item_index_ + buffers_.size()); }
  // Returns nullopt if `item` has not been saved in this micro-batch, or has been removed.
  std::optional<BufferId> FindBuffer(ItemId item) const {
    const size_t index = item.index() - first_item_index_;
    return index < buffers_.size() ? buffers_[index] : std::nullopt;
  }

  // Restarts the numbering of items.
  void BeginMicroBatch() { buffers_.clear(); }
  // For a new plan, which may need none of their host memory.
  void FreeUnusedBuffers() {
    for (const auto& [item, id] : std::exchange(unused_buffers_, {})) chunks_.DestroyBuffer(id);
  }

 private:
  ChunkManager& chunks_;
  const size_t first_item_index_;
  std::vector<std::optional<BufferId>> buffers_;
  std::multimap<ItemId, BufferId> unused_buffers_;  // By the item that they last stored.
};

}  // namespace chunktide
