#include "cuda/engine/caching_heap.h"

#include <c10/core/AllocatorConfig.h>

#include <algorithm>

#include "base/status.h"
#include "cuda/engine/allocator_statistics.h"

namespace chunktide {
namespace {

// Left unreserved by the main pool, so that the secondary pools can still grow.
constexpr Bytes kSecondaryPoolSlack = MiB(8);

bool UsesExpandableSegments() {
  return c10::CachingAllocator::AcceleratorAllocatorConfig::use_expandable_segments();
}

Bytes RoundUpToPage(Bytes size) {
  const Bytes small_page_size = ToBytes(c10::CachingAllocator::kSmallBuffer);
  return RoundUp(size, IsLargeBlock(size) ? GetLargePageSize() : small_page_size);
}

}  // namespace

CachingHeap::CachingHeap(c10::cuda::CUDAStream stream)
    : stream_(stream),
      total_bytes_(ToBytes(GetNativeAllocator().getMemoryInfo(stream.device_index()).second)),
      free_list_(stream) {}

absl::StatusOr<Allocation> CachingHeap::TryAllocate(Bytes size) try {
  std::byte* data = nullptr;
  const auto allocate = [&] { data = AllocateInternal(size, stream_); };
  if (is_loading_ && UsesExpandableSegments()) {
    const MutexLock lock(mutex_);
    free_list_.HideAll(/*include_expandable=*/false);
  }
  if (is_full_ && IsLargeBlock(size)) {
    // Skips the visible blocks, which the next activations will reuse.
    {
      const MutexLock lock(mutex_);
      data = free_list_.TakeHidden(size);
    }
    if (data == nullptr) TryGrow(size, stream_, allocate);
  } else {
    TryAllocate(size, stream_, allocate);
  }
  if (data != nullptr) return WrapBlock(data, size);
  return MakeError(ErrorKind::kOutOfBudget, "the CUDA heap has no free block of " + ToString(size));
} catch (const c10::Error& error) {
  return absl::InternalError(error.what_without_backtrace());
}

absl::StatusOr<Allocation> CachingHeap::Allocate(Bytes size, HeapClient& client) try {
  std::byte* data = nullptr;
  const auto allocate = [&] { data = AllocateInternal(size, stream_); };
  const auto try_allocate = [&] { return TryAllocate(size, stream_, allocate); };
  if (IsLargeBlock(size)) {
    absl::StatusOr<Allocation> range = ClearRange(size, HeapPlacement::kLowestCost, client);
    if (!range.ok() || *range) return range;
    CT_RETURN_IF_ERROR(ReleaseAndRetry(size, try_allocate, client));
  } else {
    CT_RETURN_IF_ERROR(AllocateInSecondaryPool(size, try_allocate, client));
  }
  return WrapBlock(data, size);
} catch (const c10::Error& error) {
  return absl::InternalError(error.what_without_backtrace());
}

bool CachingHeap::TryAllocate(Bytes size, cudaStream_t stream, AllocateFunction allocate) {
  return AllocateFromCache(allocate) || TryGrow(size, stream, allocate);
}

absl::Status CachingHeap::Allocate(Bytes size, cudaStream_t stream, AllocateFunction allocate,
                                   HeapClient& client) {
  const auto try_allocate = [&] { return TryAllocate(size, stream, allocate); };
  if (try_allocate()) return absl::OkStatus();
  if (!IsMainPool(size, stream)) return AllocateInSecondaryPool(size, try_allocate, client);

  const Bytes block_size = RoundUp(size, ToBytes(c10::CachingAllocator::kMinBlockSize));
  CT_ASSIGN_OR_RETURN(Allocation range,
                      ClearRange(block_size, HeapPlacement::kLowestAddress, client));
  if (const std::byte* address = range.data()) {
    range = Allocation();
    const MutexLock lock(mutex_);
    // Also reveals the free blocks above the range, which the next activations will use.
    free_list_.Reveal(address, total_bytes_);
    if (AllocateFromCache(allocate)) return absl::OkStatus();
  }
  return ReleaseAndRetry(size, try_allocate, client);
}

absl::StatusOr<Allocation> CachingHeap::ClearRange(Bytes size, HeapPlacement placement,
                                                   HeapClient& client) {
  if (!UsesExpandableSegments()) return Allocation();
  is_full_ = true;
  for (const bool has_released : {false, true}) {
    // Maps the rest of the budget. The allocator maps only on a cache miss, hence HideAll.
    const Bytes extension = GetLargePageSize() * (GetMainPoolHeadroom() / GetLargePageSize());
    if (extension > Bytes()) {
      const MutexLock lock(mutex_);
      free_list_.HideAll();
      std::byte* data = nullptr;
      const auto extend = [&] { data = AllocateInternal(extension, stream_); };
      if (AllocateFromDriver(stream_.device_index(), extend)) free_list_.AddHidden(data, extension);
    }
    absl::StatusOr<Allocation> range = client.ClearRange(size, placement);
    if (!range.ok() || *range || has_released) return range;
    // The secondary pools may still cache the missing bytes from earlier requests.
    secondary_pool_target_ = Bytes();
    ReleaseSecondaryPools(nullptr, Bytes());
  }
  std::unreachable();
}

// Reclaims pages at the main pool's highest addresses, so that it stays contiguous.
absl::Status CachingHeap::AllocateInSecondaryPool(Bytes size, TryFunction try_allocate,
                                                  HeapClient& client) {
  const Bytes secondary_pool_bytes = GetSecondaryPoolBytes();
  secondary_pool_target_ = (secondary_pool_bytes + RoundUpToPage(size)).ScaleBy(1.25);
  const Bytes growth = secondary_pool_target_.load() - secondary_pool_bytes + kSecondaryPoolSlack;
  // Up to a page of the range is shared with adjacent blocks.
  const Bytes range_size = GetLargePageSize() + RoundUp(growth, GetLargePageSize());
  is_full_ = UsesExpandableSegments();
  CT_ASSIGN_OR_RETURN(Allocation range,
                      client.ClearRange(range_size, HeapPlacement::kHighestAddress));
  if (const std::byte* address = range.data()) {
    range = Allocation();
    ReleaseSecondaryPools(address, range_size);
    if (try_allocate()) return absl::OkStatus();
  }
  return ReleaseAndRetry(size, try_allocate, client);
}

absl::Status CachingHeap::ReleaseAndRetry(Bytes size, TryFunction try_allocate,
                                          HeapClient& client) {
  // Partly used pages cannot be unmapped, so more bytes must be free than the request needs.
  for (Bytes eviction_size = MiB(32);; eviction_size = eviction_size * 2) {
    RevealFreeBlocks();
    ReleaseCache();
    if (try_allocate()) return absl::OkStatus();
    CT_RETURN_IF_ERROR(client.EvictForHeap(eviction_size, size));
  }
}

// Unmaps the secondary pools' free pages, and the main pool's in [address, address + size).
void CachingHeap::ReleaseSecondaryPools(const std::byte* address, Bytes size) {
  const MutexLock lock(mutex_);
  free_list_.HideAll();
  free_list_.Reveal(address, size);
  ReleaseCache();
}

void CachingHeap::ReleaseCache() {
  AllocatorStatistics::GetInstance(stream_.device_index()).RecordRetry();
  GetNativeAllocator().emptyCache();
}

bool CachingHeap::TryGrow(Bytes size, cudaStream_t stream, AllocateFunction allocate) {
  const Bytes headroom = IsMainPool(size, stream) ? GetMainPoolHeadroom() : GetUnreservedBytes();
  return RoundUpToPage(size) <= headroom && AllocateFromDriver(stream_.device_index(), allocate);
}

Bytes CachingHeap::GetUnreservedBytes() const {
  const double fraction = GetNativeAllocator().getMemoryFraction(stream_.device_index());
  return total_bytes_.ScaleBy(fraction) - GetReservedBytes(stream_.device_index());
}

Bytes CachingHeap::GetMainPoolHeadroom() const {
  Bytes headroom = GetUnreservedBytes() - kSecondaryPoolSlack;
  if (headroom < GetLargePageSize()) return {};
  if (const Bytes target = secondary_pool_target_; target > Bytes()) {
    headroom -= std::max(target - GetSecondaryPoolBytes(), Bytes());
  }
  const Bytes free_bytes =
      ToBytes(GetNativeAllocator().getMemoryInfo(stream_.device_index()).first);
  return std::max(std::min(headroom, free_bytes - kSecondaryPoolSlack), Bytes());
}

Allocation CachingHeap::WrapBlock(std::byte* data, Bytes size) {
  AllocatorStatistics& statistics = AllocatorStatistics::GetInstance(stream_.device_index());
  statistics.RecordUse(size);
  return {data, size, [this, size, &statistics](std::byte* block) {
            statistics.RecordUse(-size);
            if (!is_full_ || !IsLargeBlock(size)) return FreeInternal(block);
            const MutexLock lock(mutex_);
            free_list_.AddHidden(block, size);
          }};
}

std::vector<HeapBlock> CachingHeap::GetBlocks() {
  const MutexLock lock(mutex_);
  return free_list_.Refresh();
}

Allocation CachingHeap::AllocateAt(const std::byte* address, Bytes size) {
  const MutexLock lock(mutex_);
  std::byte* const data = free_list_.TakeAt(address, size);
  return data != nullptr ? WrapBlock(data, size) : Allocation();
}

void CachingHeap::RevealFreeBlocks() {
  const MutexLock lock(mutex_);
  free_list_.RevealAll();
}

void CachingHeap::HideFreeBlocks() {
  const MutexLock lock(mutex_);
  if (is_full_) free_list_.HideAll();
}

bool CachingHeap::IsMainPool(Bytes size, cudaStream_t stream) const {
  return IsLargeBlock(size) && stream == stream_.stream();
}

Bytes CachingHeap::GetSecondaryPoolBytes() const {
  Bytes total;
  for (const caching::SegmentInfo& segment : GetSegments(stream_.device_index())) {
    if (!segment.is_large || !IsDefaultSegment(segment, stream_)) {
      total += ToBytes(segment.total_size);
    }
  }
  return total;
}

Bytes CachingHeap::GetStrandedBytes() const {
  Bytes total;
  for (const caching::SegmentInfo& segment : GetSegments(stream_.device_index())) {
    if (!IsDefaultSegment(segment, stream_)) {
      total += ToBytes(segment.total_size - segment.allocated_size);
    }
  }
  return total;
}

}  // namespace chunktide
