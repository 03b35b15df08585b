#pragma once

#include <chunktide/chunktide.h>

#include <set>
#include <utility>

// Evicts the buffer with the largest product of size and reuse distance.
class LargestFirst : public chunktide::EvictionPolicy {
 public:
  void Add(const Candidate& candidate) override { priorities_.insert(GetPriority(candidate)); }
  void Remove(const Candidate& candidate) override { priorities_.erase(GetPriority(candidate)); }
  int64_t Victim() override { return priorities_.rbegin()->second; }

 private:
  using Priority = std::pair<double, int64_t>;

  static Priority GetPriority(const Candidate& candidate) {
    const auto reuse_distance = static_cast<double>(candidate.next_use - candidate.last_use);
    return {reuse_distance * static_cast<double>(candidate.bytes), candidate.id};
  }

  std::set<Priority> priorities_;
};
