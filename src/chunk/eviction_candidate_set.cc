#include "chunk/eviction_candidate_set.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_set.h"
#include "base/status.h"

namespace chunktide {

void EvictionCandidateSet::RecordUse(BufferId id, Bytes size, int64_t now, int64_t next_use) {
  clock_ = std::max(clock_ + 1, now);
  const auto key = static_cast<int64_t>(id.index());
  const auto [entry, is_new] =
      candidates_.try_emplace(key, EvictionPolicy::Candidate{key, size.count(), clock_});
  EvictionPolicy::Candidate& candidate = entry->second;
  if (!is_new) policy_->Remove(candidate);
  candidate.last_use = clock_;
  candidate.next_use = next_use;
  ++candidate.uses;
  policy_->Add(candidate);
}

void EvictionCandidateSet::Remove(BufferId id) {
  if (const auto entry = candidates_.extract(static_cast<int64_t>(id.index()))) {
    policy_->Remove(entry.mapped());
  }
}

absl::StatusOr<std::optional<BufferId>> EvictionCandidateSet::SelectVictim(
    absl::FunctionRef<bool(BufferId)> can_evict) {
  absl::flat_hash_set<int64_t> skipped;
  std::vector<EvictionPolicy::Candidate> withdrawn;
  const absl::Cleanup restore_withdrawn = [&] {
    for (const EvictionPolicy::Candidate& candidate : withdrawn) policy_->Add(candidate);
  };
  while (withdrawn.size() < candidates_.size()) {
    const int64_t id = policy_->Victim();
    if (!candidates_.contains(id) || !skipped.insert(id).second) {
      return MakeInputError("the eviction policy chose ", id,
                            ", which is not one of its candidates");
    }
    if (can_evict(BufferId(id))) return BufferId(id);
    policy_->Remove(withdrawn.emplace_back(candidates_.at(id)));
  }
  return std::nullopt;
}

}  // namespace chunktide
