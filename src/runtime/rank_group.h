#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/bytes.h"

namespace chunktide {

struct RankInfo {
  int rank = 0;
  int world_size = 1;
  // Among the ranks on this machine.
  int local_rank = 0;
  int local_world_size = 1;
};

struct CommStats {
  int64_t call_count = 0;
  Bytes sent_bytes;
  double seconds = 0;  // Includes the wait for peer ranks.

  void operator+=(const CommStats& other) {
    *this = {call_count + other.call_count, sent_bytes + other.sent_bytes, seconds + other.seconds};
  }
};
using CommStatsMap = std::map<std::string, CommStats>;  // By the collectives' purpose.

// Host collectives for the runtime's callers, ordered with those of training. This base class is a
// group of one rank. Thread-safe.
class RankGroup {
 public:
  virtual ~RankGroup() = default;

  // Returns every rank's `local`, indexed by rank.
  virtual absl::StatusOr<std::vector<std::string>> AllGatherStrings(const std::string& local) {
    return std::vector{local};
  }
  // Sets `data` to rank 0's.
  virtual absl::Status BroadcastIfDifferent(void* /*data*/, Bytes /*size*/) { return {}; }
  // If `wait`, takes part in the peer ranks' collectives until they leave too. Only local state can
  // be read afterwards.
  virtual void LeaveGroup(bool /*wait*/) {}
  virtual bool HasLeftGroup() const { return false; }
  // Covers the steps that ended since the previous call.
  virtual CommStatsMap TakeCommStats() { return {}; }
};

}  // namespace chunktide
