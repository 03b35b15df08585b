#include "chunktide/config.h"
#include "support/status.h"

namespace chunktide {
namespace {

void ExpectValues(const std::string& scheduler, const std::vector<double>& lrs,
                  const std::vector<double>& momenta = {}) {
  const Schedule schedule =
      Config::FromJson(R"({"scheduler": )" + scheduler + "}").schedule.value_or(Schedule());
  for (size_t step = 0; step < lrs.size(); ++step) {
    std::vector<Hyperparameters> groups(1);
    schedule.Apply(static_cast<int64_t>(step), {0.5}, groups);
    EXPECT_NEAR(groups[0].lr, lrs[step], 1e-9 * lrs[step]) << scheduler << " at " << step;
    EXPECT_NEAR(groups[0].beta1, momenta.empty() ? 0.9 : momenta[step], 1e-9)
        << scheduler << " at " << step;
    EXPECT_EQ(groups[0].beta2, momenta.empty() ? 0.999 : 0.99);
  }
}

// The values are DeepSpeed 0.20.4's, for an optimizer whose lr is 0.5.
TEST(Schedule, MatchesDeepSpeedValues) {
  ExpectValues(R"({"type": "WarmupLR", "params": {"warmup_num_steps": 4}})",
               {0, 0, 0.25, 0.39624062518, 0.5, 0.5, 0.5, 0.5, 0.5});
  ExpectValues(
      R"({"type": "WarmupDecayLR", "params": {"total_num_steps": 6, "warmup_num_steps": 2, "warmup_type": "linear", "warmup_min_lr": 0.0001}})",
      {0.0001, 0.0001, 0.00055, 0.001, 0.000775, 0.00055, 0.000325, 0.0001, 0.0001});
  ExpectValues(
      R"({"type": "WarmupCosineLR", "params": {"total_num_steps": 6, "warmup_num_steps": 3, "warmup_min_ratio": 0.5}})",
      {0, 0.25, 0.407732438393, 0.5, 0.3750125, 0.1250375, 5e-05, 5e-05, 5e-05});
  ExpectValues(
      R"({"type": "OneCycle", "params": {"cycle_min_lr": 1, "cycle_max_lr": 3, "cycle_first_step_size": 2, "cycle_second_step_size": 4, "decay_step_size": 2, "decay_lr_rate": 1, "decay_mom_rate": 0.02}})",
      {1, 2, 3, 2.5, 2, 1.5, 1, 0.666666666667, 0.5},
      {0.8, 0.85, 0.8, 0.825, 0.85, 0.875, 0.9, 0.909, 0.918});
  ExpectValues(
      R"({"type": "LRRangeTest", "params": {"lr_range_test_step_size": 3, "lr_range_test_staircase": true}})",
      {0.001, 0.001, 0.001, 0.002, 0.002, 0.002, 0.003, 0.003, 0.003});
}

TEST(Schedule, AcceptsOneValuePerGroup) {
  const Schedule schedule{.min_lr = {1, 2}};
  std::vector<Hyperparameters> groups(2);
  schedule.Apply(0, {5, 6}, groups);
  EXPECT_EQ(groups[1].lr, 2);
  schedule.Apply(2000, {5, 6}, groups);
  EXPECT_EQ(groups[1].lr, 6);
  groups.resize(3);
  EXPECT_ERROR(schedule.Apply(0, {5, 6, 7}, groups),
               "a list of 2 values, but there are 3 parameter groups");
}

}  // namespace
}  // namespace chunktide
