#pragma once

#include <optional>
#include <vector>

#include "trace/trace.h"

namespace chunktide {

// Decides when micro-batches have diverged from the planned trace for long enough to replan.
//
// A new plan may move gigabytes, so one outlier is not enough, and each replan doubles the
// threshold. Traces that differ from each other, as in a mixture of experts, are merged.
class DriftDetector {
 public:
  // Activations may exceed the planned ones by `tolerance`. `first_differs` means that the planned
  // trace is known to be unrepresentative, so the first observed trace replaces it.
  explicit DriftDetector(Bytes tolerance, bool first_differs = false)
      : tolerance_(tolerance), first_differs_(first_differs) {}

  // Whether the next micro-batch's trace might become the input of a replan.
  bool NeedsTiming() const {
    return is_first_ || (score_ > 0 && score_ + kMinThreshold >= replan_threshold_);
  }

  // Returns the trace to replan for, or nullopt to keep the plan. `untraced_change` reports a
  // difference that traces do not show.
  std::optional<Trace> ObserveTrace(const Trace& planned, Trace observed, bool untraced_change);

 private:
  // What each trace adds to `score_`. A trace that only needs less memory costs little.
  static constexpr int kLargerOrReordered = 8;
  static constexpr int kSmaller = 1;
  static constexpr int kSame = -2;
  static constexpr int kMinThreshold = 3 * kLargerOrReordered;
  static constexpr int kMaxThreshold = 256 * kLargerOrReordered;

  int ScoreTrace(const Trace& planned, const Trace& observed) const;

  const Bytes tolerance_;
  const bool first_differs_;
  bool is_first_ = true;
  int score_ = 0;
  int replan_threshold_ = kMinThreshold;
  std::vector<Trace> diverged_;  // The latest diverging traces since `score_` was 0.
};

}  // namespace chunktide
