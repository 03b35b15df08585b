#pragma once

#include <memory>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/bytes.h"
#include "base/ids.h"
#include "chunktide/eviction.h"

namespace chunktide {

// Reports the device's buffers to an EvictionPolicy, and validates its choices.
class EvictionCandidateSet {
 public:
  explicit EvictionCandidateSet(std::unique_ptr<EvictionPolicy> policy)
      : policy_(std::move(policy)) {}

  void RecordUse(BufferId id, Bytes size, int64_t now, int64_t next_use);
  void Remove(BufferId id);

  // Returns nullopt if `can_evict` is false for every candidate.
  absl::StatusOr<std::optional<BufferId>> SelectVictim(absl::FunctionRef<bool(BufferId)> can_evict);

 private:
  const std::unique_ptr<EvictionPolicy> policy_;
  absl::flat_hash_map<int64_t, EvictionPolicy::Candidate> candidates_;
  int64_t clock_ = 0;
};

}  // namespace chunktide
