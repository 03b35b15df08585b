#include "trace/drift_detector.h"

#include <utility>

namespace chunktide {
namespace {

// The first micro-batch includes loading kernels and libraries. If the second takes less than this
// fraction of its time, the first plan overestimated the compute that overlaps transfers.
constexpr double kRetimeFraction = 0.95;
constexpr size_t kMaxMergedTraces = 16;

bool MatchEvents(const TraceEvent& a, const TraceEvent& b) {
  return a.type == b.type && a.item == b.item;
}

}  // namespace

int DriftDetector::ScoreTrace(const Trace& planned, const Trace& observed) const {
  auto next = observed.events.begin();
  for (const TraceEvent& event : planned.events) {
    if (next != observed.events.end() && MatchEvents(event, *next)) {
      if (next->size > event.size || next->activations > event.activations + tolerance_) {
        return kLargerOrReordered;
      }
      ++next;
    } else if (event.probability == 1) {
      return kLargerOrReordered;
    }
  }
  if (next != observed.events.end()) return kLargerOrReordered;
  const Bytes peak = observed.GetPeak(&TraceEvent::activations);
  return peak * 2 + tolerance_ < planned.GetPeak(&TraceEvent::activations) ? kSmaller : kSame;
}

std::optional<Trace> DriftDetector::ObserveTrace(const Trace& planned, Trace observed,
                                                 bool untraced_change) {
  const int change = untraced_change ? kLargerOrReordered : ScoreTrace(planned, observed);
  const bool is_faster =
      change == kSame && observed.GetTotalSeconds() < kRetimeFraction * planned.GetTotalSeconds();
  if (std::exchange(is_first_, false) && (first_differs_ || is_faster)) return observed;

  score_ = std::max(0, score_ + change);
  if (score_ == 0) {
    diverged_.clear();
    replan_threshold_ = std::max(kMinThreshold, replan_threshold_ - 1);
  } else if (change != kSame) {
    if (diverged_.size() == kMaxMergedTraces) diverged_.erase(diverged_.begin());
    diverged_.push_back(std::move(observed));
  }
  if (score_ < replan_threshold_ || std::ranges::none_of(diverged_, &Trace::timed)) return {};
  score_ = 0;
  replan_threshold_ = std::min(kMaxThreshold, 2 * replan_threshold_);
  const auto matches_first = [&](const Trace& trace) {
    return std::ranges::equal(trace.events, diverged_.front().events, MatchEvents);
  };
  if (!std::ranges::all_of(diverged_, matches_first)) diverged_.push_back(planned);
  return MergeTraces(std::exchange(diverged_, {}));
}

}  // namespace chunktide
