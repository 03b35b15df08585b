#include "support/parity.h"

namespace chunktide {
namespace {

class FaultInjectionTest : public ::testing::TestWithParam<StatePlacement> {
 protected:
  struct Trainer {
    explicit Trainer(StatePlacement offload_mode)
        : options(MakeFaultOptions(std::nullopt, offload_mode)),
          engine(MakeEngine(TensorsOf(*net), MakeTestConfig(), options)) {}
    void TrainStep(int step) {
      engine.Backward(ComputeLoss(Recompute(net->forward, MakeBatch(step).requires_grad_())));
      engine.Step();
    }
    at::Tensor ReadMasterWeight() { return engine.Read(net->parameters()[0], Part::kMaster); }

    std::shared_ptr<Net> net = BuildNet(MakeMlpFactory());
    FaultOptions options;
    Engine engine;
  };

  static at::Tensor TrainWithoutFailures(int step_count) {
    Trainer trainer(offload_mode::kResident);
    for (int step = 0; step < step_count; ++step) trainer.TrainStep(step);
    return trainer.ReadMasterWeight();
  }
};

TEST_P(FaultInjectionTest, StepCanBeRetriedAfterAllocationFailure) {
  Trainer trainer(GetParam());
  trainer.options.faults->SetOptions({.seed = 3, .allocation_failure_rate = 0.1, .poison = true});
  int failure_count = 0;
  for (int step = 0; step < 12;) {
    try {
      trainer.TrainStep(step);
      ++step;
    } catch (const Error& error) {
      ASSERT_STREQ(error.what(), "injected allocation failure");
      ++failure_count;
    }
  }
  trainer.options.faults->SetOptions({});
  EXPECT_GT(failure_count, 0);
  EXPECT_TRUE(trainer.ReadMasterWeight().equal(TrainWithoutFailures(12)));
}

TEST_P(FaultInjectionTest, EveryCallThrowsAfterJobFailure) {
  Trainer trainer(GetParam());
  trainer.TrainStep(0);
  trainer.engine.Synchronize();
  trainer.options.faults->SetOptions({.job_failure_rate = 1});
  const std::string expected_message =
      "no longer usable, because a copy or an update failed: injected job failure";
  EXPECT_ERROR((trainer.TrainStep(1), trainer.TrainStep(2)), expected_message);
  trainer.options.faults->SetOptions({});
  EXPECT_ERROR(trainer.TrainStep(3), expected_message);
  EXPECT_ERROR(trainer.ReadMasterWeight(), expected_message);
  EXPECT_ERROR(trainer.net->parameters()[0].sum(), expected_message);
}

TEST_P(FaultInjectionTest, TrainingContinuesAndPlanReportsPinningFailure) {
  Trainer trainer(GetParam());
  trainer.options.faults->SetOptions({.report_pinning_failure = true});
  for (int step = 0; step < 4; ++step) trainer.TrainStep(step);
  EXPECT_THAT(trainer.engine.plan().ToString(), ::testing::HasSubstr("could not be pinned"));
  EXPECT_TRUE(trainer.ReadMasterWeight().equal(TrainWithoutFailures(4)));
}

INSTANTIATE_TEST_SUITE_P(, FaultInjectionTest,
                         ::testing::Values(offload_mode::kGradientOffload,
                                           offload_mode::kOptimizerOffload,
                                           offload_mode::kCpuUpdate,
                                           offload_mode::kTwoPhaseCpuUpdate));

}  // namespace
}  // namespace chunktide
