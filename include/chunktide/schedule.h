#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "chunktide/hyperparameters.h"

namespace chunktide {

// One of DeepSpeed's learning-rate schedules, with its value at every step. The fields are its
// parameters, and those of the other schedule types are ignored.
struct Schedule {
  enum class Kind : uint8_t { kWarmupLr, kWarmupDecayLr, kWarmupCosineLr, kOneCycle, kLrRangeTest };
  // One value for all parameter groups, or one for each.
  using PerGroup = std::vector<double>;

  // Sets each group's lr, and for OneCycle its betas, after `updates` scheduled updates.
  // `initial_lrs` are the groups' base rates. Throws Error unless each list has one value, or one
  // for each group.
  void Apply(int64_t updates, const std::vector<double>& initial_lrs,
             std::vector<Hyperparameters>& groups) const;

  Kind kind = Kind::kWarmupLr;
  int64_t last_batch_iteration = -1;
  PerGroup min_lr = {0};
  PerGroup max_lr;  // If empty, `initial_lrs`.

  int64_t warmup_steps = 1000;
  bool logarithmic_warmup = true;
  int64_t total_steps = 0;
  double warmup_min_ratio = 0;
  double cos_min_ratio = 1e-4;

  double first_step_size = 2000;
  double second_step_size = 2000;
  int first_stair_count = 0;
  int second_stair_count = 0;
  double decay_step_size = 0;
  double decay_lr_rate = 0;
  bool cycle_momentum = true;
  PerGroup min_momentum = {0.8};
  PerGroup max_momentum = {0.9};
  double decay_momentum_rate = 0;

  int64_t range_step_size = 2000;
  double range_step_rate = 1;
  bool staircase = false;
};

}  // namespace chunktide
