#include "backend/block_cache.h"

#include <algorithm>

namespace chunktide {

void* BlockCache::Allocate(Bytes size) {
  {
    const MutexLock lock(mutex_);
    if (const auto cached = free_blocks_.extract(size)) return cached.mapped();
    while (headroom_ < size && !free_blocks_.empty()) {
      const auto sufficient = free_blocks_.lower_bound(size - headroom_);
      const auto cached = free_blocks_.extract(
          sufficient != free_blocks_.end() ? sufficient : std::prev(sufficient));
      free_(cached.mapped(), cached.key());
      headroom_ += cached.key();
    }
    headroom_ = std::max(headroom_ - size, Bytes());
  }
  return allocate_(size);
}

void BlockCache::Free(void* block, Bytes size) {
  constexpr Bytes kMinCachedSize = KiB(64);  // malloc reuses smaller blocks well.
  const MutexLock lock(mutex_);
  if (size >= kMinCachedSize && !closed_) {
    free_blocks_.emplace(size, block);
  } else {
    free_(block, size);
    headroom_ += size;
  }
}

void BlockCache::Close() {
  const MutexLock lock(mutex_);
  closed_ = true;
  for (const auto& [size, block] : std::exchange(free_blocks_, {})) free_(block, size);
}

}  // namespace chunktide
