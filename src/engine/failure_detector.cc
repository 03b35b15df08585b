#include "engine/failure_detector.h"

#include <format>
#include <numeric>
#include <thread>

#include "absl/strings/str_join.h"

namespace chunktide {
namespace {

using namespace std::chrono_literals;

constexpr const char* kProbeKey = "probe";
// A waiting rank polls kProbeKey every second. A computing rank responds at its next collective.
constexpr std::chrono::milliseconds kProbeTimeout = 5s;

}  // namespace

void FailureDetector::RespondToProbe() try {
  if (rendezvous_.store->check({kProbeKey})) GetDiagnosis();
} catch (const c10::Error&) {
  GetDiagnosis();
}

std::string FailureDetector::GetDiagnosis() {
  const MutexLock lock(mutex_);
  if (!diagnosis_) diagnosis_ = ProbeRanks();
  return *diagnosis_;
}

std::string FailureDetector::ProbeRanks() const {
  std::vector<int> missing_ranks(rank_info_.world_size);
  std::ranges::iota(missing_ranks, 0);
  std::erase(missing_ranks, rank_info_.rank);
  try {
    rendezvous_.store->set(kProbeKey, "");
    rendezvous_.store->set(std::to_string(rank_info_.rank), "");
    const auto deadline = std::chrono::steady_clock::now() + kProbeTimeout;
    for (; !missing_ranks.empty() && std::chrono::steady_clock::now() < deadline;
         std::this_thread::sleep_for(100ms)) {
      std::erase_if(missing_ranks,
                    [&](int rank) { return rendezvous_.store->check({std::to_string(rank)}); });
    }
  } catch (const c10::Error&) {
    // If rank 0 had responded, the store is gone only because rank 0 finished its probe and exited.
    if (!missing_ranks.empty() && missing_ranks.front() == 0) {
      return "rank 0, or the launcher that hosts the store, does not answer";
    }
  }
  if (missing_ranks.empty()) return "every rank is waiting";
  if (missing_ranks.size() == 1) return std::format("rank {} does not answer", missing_ranks[0]);
  return std::format("ranks {} do not answer", absl::StrJoin(missing_ranks, ", "));
}

}  // namespace chunktide
