#pragma once

#include <array>

#include "base/status.h"
#include "chunk/chunk_manager.h"

namespace chunktide {

// A few slots in one tier, through which data is streamed in slices. It has no live data between
// jobs, so it can be freed under memory pressure.
class StagingRing {
 public:
  // One slot each for the copy in, the kernel and the copy out.
  static constexpr int kSlotCount = 3;

  StagingRing(ChunkManager& chunks, Tier tier, Bytes slot_size)
      : chunks_(chunks), tier_(tier), id_(chunks.CreateBuffer(slot_size * kSlotCount)) {
    chunks.SetKeepHostAllocation(id_, tier == Tier::kHost);
    chunks.SetNextUse(id_, 0);
  }

  BufferId buffer() const { return id_; }
  Bytes size() const { return chunks_.buffer(id_).size; }

  // Allocates the ring. Submit may be called until the result is destroyed.
  absl::StatusOr<BufferGuard> Acquire() {
    CT_RETURN_IF_ERROR(chunks_.Allocate(id_, tier_));
    return BufferGuard(chunks_, id_);
  }

  // Calls `submit` with the next slot and the last job that used it. `submit` returns its last job.
  void Submit(absl::FunctionRef<JobHandle(std::byte* slot, const JobHandle& last_use)> submit) {
    std::byte* slot = chunks_.buffer(id_).data(tier_) + size() / kSlotCount * next_index_;
    last_uses_[next_index_] = submit(slot, last_uses_[next_index_]);
    chunks_.RecordAccess({id_, tier_, Access::kRead}, last_uses_[next_index_]);
    next_index_ = (next_index_ + 1) % kSlotCount;
  }

 private:
  ChunkManager& chunks_;
  const Tier tier_;
  const BufferId id_;
  std::array<JobHandle, kSlotCount> last_uses_;
  int next_index_ = 0;
};

}  // namespace chunktide
