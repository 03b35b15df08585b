#pragma once

#include <bitset>
#include <cstdint>

#include "absl/status/status.h"
#include "chunktide/config.h"
#include "chunktide/report.h"

namespace chunktide {

// The factor on the loss, which follows DeepSpeed's sequence, and the limit on skipped steps.
class LossScaler {
 public:
  // Training fails at this many skipped steps, either consecutive or as the majority of a window.
  static constexpr int kMaxConsecutiveSkips = 100;
  static constexpr int kSkipWindowSize = 2 * kMaxConsecutiveSkips - 1;

  LossScaler(Precision precision, const LossScaling& options);

  double scale() const { return state_.scale; }
  const LossScaleState& state() const { return state_; }
  // A scale that is not dynamic stays as it is configured.
  void Restore(const LossScaleState& state) {
    if (dynamic_) state_ = state;
  }

  // Called once a step. An error means that skipping more steps will not help.
  absl::Status Update(bool overflow);

 private:
  const LossScaling options_;
  const bool dynamic_;
  LossScaleState state_;
  int consecutive_skip_count_ = 0;
  std::bitset<kSkipWindowSize> recent_skips_;  // Bit 0 is the latest step.
};

}  // namespace chunktide
