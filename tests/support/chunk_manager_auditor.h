#pragma once

#include "base/status.h"
#include "chunk/chunk_manager.h"

namespace chunktide {

class ChunkManagerAuditor {
 public:
  struct Result {
    PerTier<Bytes> allocated_bytes;
    int use_count = 0;
  };

  // Aborts if an invariant is violated. Returns totals that are summed from the buffers and the
  // deferred frees, for comparison with the budgets' running totals.
  static Result AuditInvariants(const ChunkManager& chunks) {
    Result result;
    for (const Tier tier : kTiers) {
      for (const auto& entry : chunks.allocator_.deferred_frees_[tier]) {
        result.allocated_bytes[tier] += entry.allocation.size();
      }
    }
    CT_CHECK(result.allocated_bytes == chunks.allocator_.deferred_bytes_);

    size_t device_replica_count = 0;
    for (const BufferId id : chunks.buffers_.ids()) {
      const ManagedBuffer& buffer = chunks.buffer(id);
      result.use_count += buffer.use_count;
      for (const Tier tier : kTiers) {
        CT_CHECK(buffer.data(tier) != nullptr || !buffer.is_valid(tier));
        result.allocated_bytes[tier] += buffer.replicas[tier].allocation.size();
      }
      if (buffer.data(Tier::kDevice) == nullptr) continue;
      CT_CHECK(chunks.eviction_order_.contains(chunks.GetEvictionKey(id)));
      ++device_replica_count;
    }
    CT_CHECK(device_replica_count == chunks.eviction_order_.size());
    return result;
  }
};

}  // namespace chunktide
