#include "optim/loss_scaler.h"

#include "support/status.h"

namespace chunktide {
namespace {

// The scale after each step, of which those marked x overflow.
std::vector<double> ComputeScales(const LossScaling& options, std::string_view steps) {
  LossScaler scaler(Precision::kFp16, options);
  std::vector<double> scales;
  for (const char step : steps) {
    OrThrow(scaler.Update(step == 'x'));
    scales.push_back(scaler.scale());
  }
  return scales;
}

// The expected values are from DeepSpeed 0.20.4's DynamicLossScaler.
TEST(LossScaler, MatchesDeepSpeedSequence) {
  EXPECT_THAT(ComputeScales({.initial_power = 4, .window = 2}, "x.x.....xxx"),
              ::testing::ElementsAre(16, 16, 8, 8, 8, 16, 16, 32, 32, 16, 8));
  EXPECT_THAT(
      ComputeScales({.initial_power = 4, .window = 2, .consecutive_hysteresis = true}, "x.x.xx..."),
      ::testing::ElementsAre(16, 16, 16, 16, 16, 8, 8, 8, 16));
}

TEST(LossScaler, FixedScaleDoesNotChange) {
  EXPECT_THAT(ComputeScales({.fixed = 128, .window = 1}, "xxx...."), ::testing::Each(128));
  EXPECT_EQ(LossScaler(Precision::kBf16, {.fixed = 128}).scale(), 1);
}

TEST(LossScaler, PersistentOverflowIsAnError) {
  EXPECT_ERROR(ComputeScales({.initial_power = 1, .hysteresis = 1}, "xx"),
               "even at the lowest loss scale");
  EXPECT_ERROR(ComputeScales({.fixed = 1}, std::string(LossScaler::kMaxConsecutiveSkips, 'x')),
               "100 steps in a row");
}

}  // namespace
}  // namespace chunktide
