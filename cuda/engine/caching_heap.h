#pragma once

#include <atomic>

#include "base/mutex.h"
#include "cuda/engine/free_list.h"

namespace chunktide {

// Manages the native allocator's memory for one compute stream. Large blocks on that stream form
// the main pool. Small blocks and other streams use secondary pools.
//
// At its memory fraction the native allocator synchronizes the device, unmaps its cache and
// retries. This class intercepts such a request, and calls HeapClient to relocate chunks instead.
// Activations cannot move, and would fragment the main pool if they filled the gaps between chunks.
// So once the pool is full, freed chunks stay hidden from the native allocator, activations get the
// lowest addresses, and chunks the highest. Thread-safe.
class CachingHeap final : public DeviceHeap {
 public:
  // Makes one request to the native allocator.
  using AllocateFunction = absl::FunctionRef<void()>;
  using TryFunction = absl::FunctionRef<bool()>;

  explicit CachingHeap(c10::cuda::CUDAStream stream);
  ~CachingHeap() override { RevealFreeBlocks(); }

  // For chunks. TryAllocate relocates nothing, and returns kOutOfBudget if no free block fits.
  absl::StatusOr<Allocation> TryAllocate(Bytes size);
  absl::StatusOr<Allocation> Allocate(Bytes size, HeapClient& client) override;

  // The same for activations. `allocate` requests `size` bytes for `stream`.
  bool TryAllocate(Bytes size, cudaStream_t stream, AllocateFunction allocate);
  absl::Status Allocate(Bytes size, cudaStream_t stream, AllocateFunction allocate,
                        HeapClient& client);

  // Calls `try_allocate` after unmapping all free pages, and evicts until it returns true.
  absl::Status ReleaseAndRetry(Bytes size, TryFunction try_allocate, HeapClient& client);

  std::vector<HeapBlock> GetBlocks() override;
  Allocation AllocateAt(const std::byte* address, Bytes size) override;
  Bytes GetStrandedBytes() const override;

  // Lets the native allocator reuse or unmap every free block.
  void RevealFreeBlocks();
  // Call between micro-batches, so that the next activations start from the lowest address.
  void HideFreeBlocks();
  // While weights are copied into chunks, no chunk may reuse the weights' original segments.
  void SetLoading(bool is_loading) { is_loading_ = is_loading; }

  cudaStream_t stream() const { return stream_; }

 private:
  bool IsMainPool(Bytes size, cudaStream_t stream) const;
  Allocation WrapBlock(std::byte* data, Bytes size);
  Bytes GetUnreservedBytes() const;
  Bytes GetMainPoolHeadroom() const;
  Bytes GetSecondaryPoolBytes() const;
  bool TryGrow(Bytes size, cudaStream_t stream, AllocateFunction allocate);
  absl::Status AllocateInSecondaryPool(Bytes size, TryFunction try_allocate, HeapClient& client);
  absl::StatusOr<Allocation> ClearRange(Bytes size, HeapPlacement placement, HeapClient& client);
  void ReleaseSecondaryPools(const std::byte* address, Bytes size);
  void ReleaseCache();

  const c10::cuda::CUDAStream stream_;
  const Bytes total_bytes_;
  Mutex mutex_;
  FreeList free_list_ ABSL_GUARDED_BY(mutex_);
  std::atomic<bool> is_loading_ = false;
  std::atomic<bool> is_full_ = false;
  // The bytes within the memory fraction that the main pool leaves for the secondary pools.
  std::atomic<Bytes> secondary_pool_target_ = Bytes();
};

}  // namespace chunktide
