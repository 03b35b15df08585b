#pragma once

#include <span>

#include "runtime/rank_group.h"

namespace chunktide {

// Selects a process group: the one for device memory, or the one for host memory.
enum class CommDevice : uint8_t { kDevice, kHost };

// Copies bytes between ranks. It has no reduction: chunktide does the sums, to fix their order.
//
// On each CommDevice, all ranks must make the same calls in the same order. Host calls come from
// the model's thread, and block. Device calls come from the collective work queue, and are ordered
// in its stream. An error is fatal, and names the failed rank if possible.
class Collectives {
 public:
  virtual ~Collectives() = default;

  virtual const RankInfo& rank_info() const = 0;

  // `destination` receives `size` from each rank, in order. `source` may be this rank's part of it.
  virtual absl::Status AllGather(CommDevice device, void* destination, const void* source,
                                 Bytes size) = 0;
  // `source` has sizes[k] for each rank k. `destination` receives this rank's size from each rank.
  virtual absl::Status AllToAll(CommDevice device, void* destination, const void* source,
                                std::span<const Bytes> sizes) = 0;
  // On the host, from rank 0.
  virtual absl::Status Broadcast(void* data, Bytes size) = 0;
};

}  // namespace chunktide
