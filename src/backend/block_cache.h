#pragma once

#include <functional>
#include <map>

#include "base/bytes.h"
#include "base/mutex.h"

namespace chunktide {

// Caches large freed blocks of RAM, as a GPU's allocator does. malloc would have the kernel zero
// them in every micro-batch, or else fragment its heap to several times the budget. The cached and
// allocated bytes together never exceed the peak of the allocated bytes. Thread-safe.
class BlockCache {
 public:
  BlockCache(std::function<void*(Bytes)> allocate, std::function<void(void*, Bytes)> free)
      : allocate_(std::move(allocate)), free_(std::move(free)) {}
  BlockCache(const BlockCache&) = delete;
  BlockCache& operator=(const BlockCache&) = delete;
  ~BlockCache() { Close(); }

  // Propagates what `allocate` throws.
  void* Allocate(Bytes size);
  void Free(void* block, Bytes size);
  // Frees the cached blocks, and disables caching.
  void Close();

 private:
  const std::function<void*(Bytes)> allocate_;
  const std::function<void(void*, Bytes)> free_;
  Mutex mutex_;
  std::multimap<Bytes, void*> free_blocks_ ABSL_GUARDED_BY(mutex_);
  // The peak, minus the allocated and cached bytes.
  Bytes headroom_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace chunktide
