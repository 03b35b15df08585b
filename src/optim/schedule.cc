#include "chunktide/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "absl/strings/str_cat.h"
#include "chunktide/error.h"

namespace chunktide {
namespace {

using Kind = Schedule::Kind;

// OneCycle replaces the optimizer's.
constexpr double kCycleBeta2 = 0.99;

// A schedule's lists, for one group.
struct Bounds {
  double initial_lr;
  double min_lr;
  double max_lr;
  double min_momentum;
  double max_momentum;
};

double ToDouble(int64_t value) { return static_cast<double>(value); }
double Interpolate(double from, double to, double fraction) {
  return from + (to - from) * fraction;
}

// In all of these, `iteration` counts as DeepSpeed's does: it is -1 for the first update, 0 for the
// second, and so on.
double ComputeWarmupLr(const Schedule& s, const Bounds& bounds, double iteration) {
  const bool cosine = s.kind == Kind::kWarmupCosineLr;
  if (iteration < 0) return cosine ? 0 : bounds.min_lr;
  const double warmup = std::max(ToDouble(s.warmup_steps), 2.0);
  const double decay = std::max(ToDouble(s.total_steps) - warmup, 1.0);
  if (iteration < warmup) {
    const double fraction =
        s.logarithmic_warmup ? std::log(iteration + 1) / std::log(warmup) : iteration / warmup;
    return cosine ? bounds.initial_lr * Interpolate(s.warmup_min_ratio, 1, fraction)
                  : Interpolate(bounds.min_lr, bounds.max_lr, fraction);
  }
  if (cosine) {
    const double cosine_factor =
        (1 + std::cos(std::numbers::pi * std::min((iteration - warmup + 1) / decay, 1.0))) / 2;
    return bounds.initial_lr * std::max(Interpolate(s.cos_min_ratio, 1, cosine_factor), 0.0);
  }
  return Interpolate(
      bounds.min_lr, bounds.max_lr,
      s.kind == Kind::kWarmupLr ? 1 : std::max((ToDouble(s.total_steps) - iteration) / decay, 0.0));
}

// From 0 at either end of the cycle to 1 at its top.
double ComputeCycleHeight(const Schedule& s, double iteration) {
  const double length = s.first_step_size + s.second_step_size;
  const double position = std::fmod(iteration + 1, length);
  const bool rising = position <= s.first_step_size;
  const double distance = rising ? position : length - position;
  const double slope = rising ? s.first_step_size : s.second_step_size;
  const double stair_count = rising ? s.first_stair_count : s.second_stair_count;
  return stair_count > 0 ? std::floor(distance * stair_count / slope) / stair_count
                         : distance / slope;
}

void ApplyCycle(const Schedule& s, const Bounds& bounds, double iteration, Hyperparameters& group) {
  const double past_end = iteration + 1 - (s.first_step_size + s.second_step_size);
  double momentum = bounds.min_momentum;
  if (past_end < 1) {
    const double height = ComputeCycleHeight(s, iteration);
    group.lr = Interpolate(bounds.min_lr, bounds.max_lr, height);
    if (iteration >= 0) momentum = Interpolate(bounds.max_momentum, bounds.min_momentum, height);
  } else {
    const double intervals = s.decay_step_size == 0 ? 0 : past_end / s.decay_step_size;
    group.lr = bounds.min_lr / (1 + s.decay_lr_rate * intervals);
    momentum = bounds.max_momentum * (1 + s.decay_momentum_rate * intervals);
  }
  if (!s.cycle_momentum) return;
  group.beta1 = momentum;
  group.beta2 = kCycleBeta2;
}

}  // namespace

void Schedule::Apply(int64_t updates, const std::vector<double>& initial_lrs,
                     std::vector<Hyperparameters>& groups) const {
  for (size_t i = 0; i < groups.size(); ++i) {
    const auto get_group_value = [&](const PerGroup& values) {
      if (values.size() == 1 || values.size() == groups.size()) {
        return values[values.size() == 1 ? 0 : i];
      }
      throw Error(absl::StrCat("the scheduler has a list of ", values.size(),
                               " values, but there are ", groups.size(), " parameter groups"));
    };
    const Bounds bounds{initial_lrs.at(i), get_group_value(min_lr),
                        get_group_value(max_lr.empty() ? initial_lrs : max_lr),
                        get_group_value(min_momentum), get_group_value(max_momentum)};
    const double iteration = ToDouble(last_batch_iteration + updates);
    // A schedule that starts midway uses the optimizer's lr for the first update.
    if (updates == 0 && last_batch_iteration != -1) continue;
    if (kind == Kind::kOneCycle) {
      ApplyCycle(*this, bounds, iteration, groups[i]);
    } else if (kind == Kind::kLrRangeTest) {
      const double intervals = (iteration + 1) / ToDouble(range_step_size);
      groups[i].lr =
          bounds.min_lr * (1 + range_step_rate * (staircase ? std::floor(intervals) : intervals));
    } else {
      groups[i].lr = ComputeWarmupLr(*this, bounds, iteration);
    }
  }
}

}  // namespace chunktide
