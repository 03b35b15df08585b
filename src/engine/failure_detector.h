#pragma once

#include <optional>
#include <string>

#include "base/mutex.h"
#include "engine/rendezvous.h"

namespace chunktide {

// Identifies the unresponsive ranks, which a failed collective does not report. Thread-safe.
class FailureDetector {
 public:
  FailureDetector(Rendezvous rendezvous, const RankInfo& rank_info)
      : rendezvous_(std::move(rendezvous)), rank_info_(rank_info) {}

  // Responds if a peer has started a probe. A rank calls this while it waits in a collective.
  void RespondToProbe();
  // Returns a clause such as "rank 2 does not answer". The first call blocks for up to 5 seconds.
  std::string GetDiagnosis();

 private:
  std::string ProbeRanks() const;

  const Rendezvous rendezvous_;
  const RankInfo rank_info_;
  Mutex mutex_;
  std::optional<std::string> diagnosis_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace chunktide
