#include "optim/loss_scaler.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"

namespace chunktide {

LossScaler::LossScaler(Precision precision, const LossScaling& options)
    : options_(options),
      dynamic_(precision == Precision::kFp16 && options.fixed == 0),
      state_{.hysteresis = options.hysteresis} {
  if (precision == Precision::kFp16) {
    state_.scale = dynamic_ ? std::ldexp(1.0, options.initial_power) : options.fixed;
  }
}

absl::Status LossScaler::Update(bool overflow) {
  recent_skips_ <<= 1;
  recent_skips_[0] = overflow;
  if (!overflow) {
    consecutive_skip_count_ = 0;
    const bool grow =
        dynamic_ && state_.clean_steps > 0 && state_.clean_steps % options_.window == 0;
    ++state_.clean_steps;
    if (grow || options_.consecutive_hysteresis) state_.hysteresis = options_.hysteresis;
    if (grow) state_.scale *= 2;
    return absl::OkStatus();
  }

  state_.clean_steps = 0;
  if (++consecutive_skip_count_ >= kMaxConsecutiveSkips) {
    return absl::OutOfRangeError(
        absl::StrCat("the gradient has not been finite for ", consecutive_skip_count_,
                     " steps in a row, so no weight is updated. Look for inf or NaN in the data "
                     "and the model, or lower lr"));
  }
  if (recent_skips_.count() >= kMaxConsecutiveSkips) {
    return absl::OutOfRangeError(
        absl::StrCat("most steps are skipped: the gradient was not finite in ",
                     recent_skips_.count(), " of the last ", kSkipWindowSize,
                     " steps. Look for inf or NaN in the data and the model, or lower lr"));
  }
  if (!dynamic_) return absl::OkStatus();
  if (state_.hysteresis > 1) {
    --state_.hysteresis;
  } else if (state_.scale == options_.minimum) {
    return absl::OutOfRangeError(
        absl::StrCat("the gradient is not finite even at the lowest loss scale, ", state_.scale,
                     ". Look for inf or NaN in the data and the model, or use bf16"));
  } else {
    state_.scale = std::max(state_.scale / 2, options_.minimum);
  }
  return absl::OkStatus();
}

}  // namespace chunktide
