#pragma once

#include <map>
#include <set>
#include <vector>

#include "backend/device_heap.h"
#include "cuda/engine/native_allocator.h"

namespace chunktide {

// The free blocks of the native allocator's large pool for one stream.
//
// A free block is either visible, or hidden: the native allocator counts it as allocated, and so
// does not reuse it. Hiding the other candidates is the only way to choose an address there. Every
// buffer is an ordinary native block, so a stale entry can only make a call fail.
// Thread-compatible.
class FreeList {
 public:
  explicit FreeList(c10::cuda::CUDAStream stream) : stream_(stream) {}

  // Reads the visible blocks from the native allocator, and returns all the blocks of expandable
  // segments. Other segments cannot merge, so compaction ignores them.
  std::vector<HeapBlock> Refresh();

  // Takes ownership of an allocated native block.
  void AddHidden(const std::byte* address, Bytes size);
  // Each returns an allocated native block, or null. TakeHidden selects the highest hidden block of
  // exactly `size`. TakeAt's block may start up to 1 MiB below `address`.
  std::byte* TakeHidden(Bytes size);
  std::byte* TakeAt(const std::byte* address, Bytes size);

  // Makes the contiguous blocks that start at `address` visible, until they cover `size` bytes.
  void Reveal(const std::byte* address, Bytes size);
  void RevealAll();
  void HideAll(bool include_expandable = true);

 private:
  struct Block {
    Bytes size;
    bool is_hidden = false;
    bool is_expandable = true;
  };
  using Blocks = std::map<const std::byte*, Block>;

  std::byte* AllocateExactly(const std::byte* address, Bytes size) const;
  void Hide(Blocks::iterator block);
  void Reveal(Blocks::iterator block);
  void SetHidden(Blocks::iterator block, bool is_hidden);

  const c10::cuda::CUDAStream stream_;
  Blocks blocks_;
  std::set<std::pair<Bytes, const std::byte*>, std::greater<>> hidden_by_size_;
};

// Whether the segment belongs to `stream`, and to no private pool.
inline bool IsDefaultSegment(const caching::SegmentInfo& segment, cudaStream_t stream) {
  return segment.stream == stream && segment.owner_private_pool_id == c10::MempoolId_t(0, 0);
}

}  // namespace chunktide
