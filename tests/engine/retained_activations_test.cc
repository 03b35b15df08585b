// Checkpointed regions whose activations the plan retains instead of recomputing.

#include <torch/nn/modules/batchnorm.h>

#include "simulation/replay.h"
#include "support/parity.h"

namespace chunktide {
namespace {

constexpr int kLayerCount = 8;
constexpr int64_t kRowCount = 512;
// The size of one activation tensor. A region retains about six.
constexpr Bytes kActivationBytes(4 * kRowCount * Net::kWidth);

// Each region counts its calls and uses its input twice, so that the gradient depends on the order
// of accumulation.
struct Trainer {
  using Block = std::function<at::Tensor(const at::Tensor&)>;

  explicit Trainer(const Config& config, std::optional<Bytes> capacity = std::nullopt)
      : net(BuildNet([&](Net& new_net) {
          layers = new_net.AddLinears(kLayerCount + 1);
          norm = new_net.AddLayer(torch::nn::BatchNorm1d(Net::kWidth));
        })),
        engine(MakeEngine(TensorsOf(*net), config, MakeFaultOptions(capacity))) {}

  // Returns the number of regions that were recomputed.
  int TrainStep(int64_t row_count = kRowCount) {
    region_call_count = 0;
    at::Tensor x = layers.back()(MakeBatch(++batch_count, 1)).expand({row_count, -1}).contiguous();
    for (int i = 0; i < kLayerCount; ++i) {
      const Block block = [this, i](const at::Tensor& input) {
        ++region_call_count;
        return inner_hook(input + at::dropout(layers[i](input).sin().sin().sin(), 0.2, true))
            .tanh();
      };
      x = x + output_hook(Recompute(block, x));
    }
    engine.Backward(ComputeLoss(x));
    report = engine.Step();
    return region_call_count - kLayerCount;
  }
  // Runs two steps, which the planner measures, and returns TrainStep's result for the third.
  int TrainUntilPlanned() {
    TrainStep();
    TrainStep();
    return TrainStep();
  }
  at::Tensor ReadMasterWeight() { return engine.Read(layers.back()->weight, Part::kMaster); }

  std::vector<torch::nn::Linear> layers;
  torch::nn::BatchNorm1d norm = nullptr;
  std::shared_ptr<Net> net;
  Engine engine;
  Block inner_hook = std::identity();
  Block output_hook = std::identity();
  StepReport report;
  int region_call_count = 0;
  uint64_t batch_count = 0;
};

Config MakeAlwaysRecomputeConfig() {
  Config config = MakeTestConfig();
  config.keep_regions = false;
  return config;
}

// The weights after `train` must be identical with keep_regions true and false.
void ExpectBitwiseEqualToRecomputation(std::optional<Bytes> capacity,
                                       const std::function<void(Trainer&)>& train) {
  const auto train_and_read_weight = [&](const Config& config) {
    Trainer trainer(config, capacity);
    train(trainer);
    return trainer.ReadMasterWeight();
  };
  EXPECT_TRUE(train_and_read_weight(MakeTestConfig())
                  .equal(train_and_read_weight(MakeAlwaysRecomputeConfig())));
}

// Skipped on a GPU, where the CUDA libraries' workspaces alone exceed these budgets.
class RetainedActivationsHostTest : public ::testing::Test {
 protected:
  void SetUp() override { SKIP_ON_GPU(); }
};

TEST(RetainedActivations, SkipsRecomputationWithIdenticalWeightsIfAllFit) {
  EXPECT_EQ(Trainer(MakeTestConfig()).TrainUntilPlanned(), 0);
  EXPECT_EQ(Trainer(MakeAlwaysRecomputeConfig()).TrainUntilPlanned(), kLayerCount);
  ExpectBitwiseEqualToRecomputation(std::nullopt,
                                    [](Trainer& trainer) { trainer.TrainUntilPlanned(); });
}

TEST_F(RetainedActivationsHostTest, RetainsPlannedRegionCountInEveryStep) {
  Trainer trainer(MakeTestConfig(), kActivationBytes * 36);
  trainer.TrainUntilPlanned();
  const PlanReport plan = trainer.engine.plan();
  EXPECT_EQ(plan.regions, kLayerCount);
  EXPECT_THAT(plan.kept_regions, ::testing::AllOf(::testing::Gt(1), ::testing::Lt(kLayerCount)));
  for (int step = 0; step < 10; ++step) {
    EXPECT_EQ(trainer.TrainStep(), kLayerCount - plan.kept_regions);
    EXPECT_EQ(trainer.report.misses, 0);
  }
}

TEST_F(RetainedActivationsHostTest, EvictsActivationsIfBatchExceedsPlan) {
  ExpectBitwiseEqualToRecomputation(kActivationBytes * 80, [](Trainer& trainer) {
    trainer.TrainUntilPlanned();
    EXPECT_GE(trainer.TrainStep(6 * kRowCount), kLayerCount - 1);
    trainer.TrainUntilPlanned();
  });
}

TEST_F(RetainedActivationsHostTest, RetainsActivationsOfSmallerBatches) {
  Trainer trainer(MakeTestConfig());
  trainer.TrainUntilPlanned();
  for (int step = 0; step < 20; ++step) {
    EXPECT_EQ(trainer.TrainStep(kRowCount - 50 * (step % 5)), 0);
  }
}

TEST(RetainedActivations, RecomputesRegionIfOutputIsModifiedInPlace) {
  ExpectBitwiseEqualToRecomputation(std::nullopt, [](Trainer& trainer) {
    trainer.output_hook = [](const at::Tensor& x) { return x.mul_(0.5); };
    EXPECT_EQ(trainer.TrainUntilPlanned(), kLayerCount);
  });
}

TEST(RetainedActivations, RecomputesRegionThatMutatesStateOrContainsNestedRegion) {
  const auto count_retainable_regions =
      [](const std::function<at::Tensor(Trainer&, const at::Tensor&)>& inner_hook) {
        Trainer trainer(MakeTestConfig());
        trainer.inner_hook = std::bind_front(inner_hook, std::ref(trainer));
        EXPECT_EQ(trainer.TrainUntilPlanned(), kLayerCount);
        return trainer.engine.plan().regions;
      };
  EXPECT_EQ(count_retainable_regions(
                [](Trainer& trainer, const at::Tensor& x) { return trainer.norm(x); }),
            0);
  EXPECT_EQ(count_retainable_regions([](Trainer& trainer, const at::Tensor& x) {
              trainer.norm->bias.detach().add_(1);
              return x;
            }),
            0);
  EXPECT_EQ(count_retainable_regions([](Trainer& trainer, const at::Tensor& x) {
              return Recompute(
                  [&](const at::Tensor& input) { return input * trainer.norm->weight; }, x);
            }),
            0);
}

TEST_F(RetainedActivationsHostTest, EscapedTensorRetainsNoActivationsAndThrowsInBackward) {
  // An escaped tensor retains only its region's inputs and their gradients.
  Trainer trainer(MakeAlwaysRecomputeConfig(), kActivationBytes * 40);
  std::vector<at::Tensor> escaped;
  trainer.inner_hook = [&](const at::Tensor& x) {
    escaped.push_back(x.mean());
    return x;
  };
  trainer.TrainStep();
  escaped.clear();
  trainer.output_hook = [&](const at::Tensor& x) { return x + escaped.back(); };
  EXPECT_ERROR(trainer.TrainStep(), "not one of its outputs");
}

TEST_F(RetainedActivationsHostTest, ReplaysTraceWithRetainedActivationsUnderDifferentBudgets) {
  const TempDirectory directory;
  Config config = MakeTestConfig();
  config.reports = {.profile = directory.path(), .profile_steps = 4};
  Trainer trainer(config);
  trainer.TrainUntilPlanned();
  ASSERT_EQ(trainer.TrainStep(), 0);
  const RecordedTrace trace = OrThrow(RecordedTrace::Read(directory / "trace.json"));

  const ReplayResult unconstrained = OrThrow(ReplayTrace(trace));
  EXPECT_EQ(unconstrained.plan.kept_regions, kLayerCount);
  EXPECT_NEAR(unconstrained.steps.back().device_peak_bytes, trainer.report.device_peak_bytes,
              kActivationBytes.count());
  const ReplayResult constrained =
      OrThrow(ReplayTrace(trace, {.device_budget = (kActivationBytes * 18).count()}));
  EXPECT_LE(constrained.plan.kept_regions, 2);
  EXPECT_GT(constrained.last_step.least_step_seconds, unconstrained.last_step.least_step_seconds);
}

}  // namespace
}  // namespace chunktide
