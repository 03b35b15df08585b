#pragma once

#include <limits>
#include <optional>

#include "transfer/job_queue.h"

namespace chunktide {

// One state type of one chunk group, a checkpoint input, or a staging ring. It has up to one
// replica in each tier, valid or stale, and reads as zeros if none is valid.
struct ManagedBuffer {
  static constexpr Deadline kNever = std::numeric_limits<Deadline>::max();

  struct Replica {
    Allocation allocation;
    bool is_valid = false;
    JobHandle last_write;
    JobHandle last_access;  // The last write, and every read since.
  };

  std::byte* data(Tier tier) const { return replicas[tier].allocation.data(); }
  bool is_valid(Tier tier) const { return replicas[tier].is_valid; }
  bool exists() const { return FindValidTier().has_value(); }
  // Returns the fastest tier with a valid replica, other than `excluded`.
  std::optional<Tier> FindValidTier(std::optional<Tier> excluded = std::nullopt) const {
    for (const Tier tier : kTiers) {
      if (is_valid(tier) && tier != excluded) return tier;
    }
    return std::nullopt;
  }

  Bytes size;
  bool is_evictable = true;            // From the device.
  bool keeps_host_allocation = false;  // When it is stale, which saves pinning it again.
  int use_count = 0;                   // While positive, no replica is moved or freed.
  Deadline next_use = kNever;
  PerTier<Replica> replicas;
};

}  // namespace chunktide
