// Training loops that trigger known bugs in other offloading systems.

#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/sgd.h>

#include "optim/loss_scaler.h"
#include "support/parity.h"

namespace chunktide {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

double ComputeRelativeError(const at::Tensor& actual, const at::Tensor& expected) {
  return ((actual.to(at::kDouble) - expected.to(at::kCPU, at::kDouble)).norm() /
          expected.norm().cpu())
      .item<double>();
}

TEST(TrainingLoops, AccumulatedMicroBatchesMatchSingleBatch) {
  ExpectParity({.training_loop =
                    [](TrainerUnderTest& trainer) {
                      for (int step = 0; step < 4; ++step) {
                        const at::Tensor batch = MakeBatch(step, 8);
                        if (trainer.engine() == nullptr) {
                          trainer.Backward(4 * trainer.ComputeBatchLoss(batch));
                        }
                        for (int i = 0; i < 4 && trainer.engine() != nullptr; ++i) {
                          trainer.Backward(
                              trainer.ComputeBatchLoss(batch.slice(0, 2 * i, 2 * i + 2)));
                        }
                        trainer.UpdateWeights();
                      }
                    },
                .micro_batch_count = 4});
}

TEST(TrainingLoops, MatchesReferenceWithExplicitAccumulationBoundaries) {
  for (const int accumulation_steps : {1, 2}) {
    ExpectParity(
        {.training_loop =
             [](TrainerUnderTest& trainer) {
               for (const int micro_batch_count : {1, 3, 2, 2, 2, 2, 1}) {
                 for (int micro_batch = 0; micro_batch < micro_batch_count; ++micro_batch) {
                   trainer.Backward(
                       trainer.ComputeBatchLoss(MakeBatch(10 * micro_batch_count + micro_batch)));
                 }
                 trainer.UpdateWeights();
               }
             },
         .micro_batch_count = accumulation_steps});
  }
}

TEST(TrainingLoops, StepUpdatesOnlyAtAccumulationBoundary) {
  const auto net = BuildNet(MakeMlpFactory());
  Engine engine(net, {.gradient_accumulation_steps = 3});
  EXPECT_ERROR(engine.Step(Boundary::kNow), "no Engine::Backward has finished");
  std::string boundaries;
  for (int micro_batch = 0; micro_batch < 7; ++micro_batch) {
    engine.Backward(ComputeLoss(net->forward(MakeBatch(micro_batch))));
    boundaries += engine.Step(micro_batch == 5 ? Boundary::kLater : Boundary::kConfigured).boundary
                      ? 'x'
                      : '.';
  }
  EXPECT_EQ(boundaries, "..x...x");
}

TEST(TrainingLoops, AccumulatedBf16GradientsMatchFp64Sum) {
  for (const StatePlacement offload_mode : {offload_mode::kResident, offload_mode::kCpuUpdate}) {
    const auto net = BuildNet(MakeMlpFactory(1));
    const FaultOptions options = MakeFaultOptions(std::nullopt, offload_mode);
    Engine engine =
        MakeEngine(TensorsOf(*net),
                   {.precision = Precision::kBf16, .gradient_accumulation_steps = 256}, options);
    const at::Tensor weight = net->parameters()[0];
    at::Tensor sum = at::zeros(weight.sizes(), at::kDouble);
    weight.register_hook([&](const at::Tensor& gradient) { sum += gradient.cpu(); });
    for (int micro_batch = 0; micro_batch < 256; ++micro_batch) {
      engine.Backward(ComputeLoss(net->forward(MakeBatch(micro_batch % 3).to(at::kBFloat16))));
    }
    EXPECT_LT(ComputeRelativeError(engine.Read(weight, Part::kGradient), sum), 1e-6);
  }
}

TEST(TrainingLoops, MatchesReferenceWithInterleavedEvaluation) {
  ExpectParity({.training_loop =
                    [](TrainerUnderTest& trainer) {
                      std::vector<float> losses;
                      const auto evaluate_loss = [&] {
                        const torch::NoGradGuard no_grad;
                        losses.push_back(trainer.ComputeBatchLoss(MakeBatch(99, 6)).item<float>());
                      };
                      for (int micro_batch = 0; micro_batch < 8; ++micro_batch) {
                        evaluate_loss();
                        const at::Tensor loss = trainer.ComputeBatchLoss(MakeBatch(micro_batch));
                        if (micro_batch == 4) evaluate_loss();
                        trainer.Backward(loss);
                        evaluate_loss();
                        if (micro_batch % 2 == 1) trainer.UpdateWeights();
                      }
                      const c10::InferenceMode inference_mode;
                      evaluate_loss();
                      trainer.RecordObservation(torch::tensor(losses));
                    },
                .micro_batch_count = 2});
}

TEST(TrainingLoops, SkipsUpdateIfGradientIsInfinite) {
  ExpectParity({.training_loop = [](TrainerUnderTest& trainer) {
    trainer.TrainSteps(2);
    // Backward computes the first layer's gradient last.
    const at::Tensor weight = trainer.net().parameters()[0];
    const unsigned hook_id = weight.register_hook([](const at::Tensor& gradient) {
      at::Tensor overflowed = gradient.clone();
      overflowed[-1][-1] = kInfinity;
      return overflowed;
    });
    trainer.TrainSteps(1);
    weight.remove_hook(hook_id);
    trainer.TrainSteps(2);
  }});
}

TEST(TrainingLoops, ThrowsWithoutModifyingWeightsAfterMaxConsecutiveSkips) {
  const auto net = BuildNet(MakeMlpFactory());
  Engine engine(net, MakeTestConfig(Precision::kBf16));
  const at::Tensor expected = engine.Read(net->parameters()[0], Part::kMaster);
  const auto train_step = [&](double loss_factor) {
    engine.Backward(ComputeLoss(net->forward(MakeBatch(1).to(at::kBFloat16))) * loss_factor);
    return engine.Step();
  };
  for (int skip_count = 1; skip_count < LossScaler::kMaxConsecutiveSkips; ++skip_count) {
    ASSERT_TRUE(train_step(kInfinity).skipped);
  }
  EXPECT_ERROR(train_step(kInfinity), "100 steps in a row");
  EXPECT_TRUE(engine.Read(net->parameters()[0], Part::kMaster).equal(expected));
  EXPECT_FALSE(train_step(1).skipped);
}

TEST(TrainingLoops, DynamicLossScaleDecreasesOnOverflowAndIncreasesAfterWindow) {
  const auto reference = BuildNet(MakeMlpFactory());
  reference->to(GetTestDevice());
  ComputeLoss(reference->forward(MakeBatch(1))).backward();
  const double expected_norm = torch::nn::utils::clip_grad_norm_(reference->parameters(), 1e9);

  const auto net = BuildNet(MakeMlpFactory());
  Engine engine(net, {.optimizer = {.lr = 0},
                      .precision = Precision::kFp16,
                      .loss_scaling = {.initial_power = 24, .window = 2}});
  std::vector<StepReport> reports;
  for (int step = 0; step < 16; ++step) {
    engine.Backward(ComputeLoss(net->forward(MakeBatch(1).to(at::kHalf))));
    reports.push_back(engine.Step());
  }
  const auto first_update = std::ranges::find(reports, false, &StepReport::skipped);
  ASSERT_THAT(first_update - reports.begin(),
              ::testing::AllOf(::testing::Gt(2), ::testing::Lt(12)));
  EXPECT_EQ(first_update->loss_scale,
            std::ldexp(1, 25 - static_cast<int>(first_update - reports.begin())));
  EXPECT_EQ(first_update[3].loss_scale, 2 * first_update->loss_scale);
  EXPECT_NEAR(first_update->grad_norm, expected_norm, 0.01 * expected_norm);
}

TEST(TrainingLoops, EngineRemainsUsableAfterExceptionInForwardOrBackward) {
  // Decremented by each layer in forward and then in backward. The layer that reaches 0 throws.
  auto countdown = std::make_shared<int>();
  ExpectParity(
      {[=](Net& net) {
         net.forward = [=, layers = net.AddLinears(6)](at::Tensor x) {
           for (const torch::nn::Linear& layer : layers) {
             // The shape mismatch throws inside an operator that has acquired the weight.
             x = TrainerUnderTest::RunRegion(
                 [=](const at::Tensor& input) { return layer.ptr()->forward(input).tanh(); },
                 --*countdown == 0 ? x.slice(1, 1) : x);
             x.register_hook([=](const at::Tensor& /*gradient*/) {
               TORCH_CHECK(--*countdown != 0, "injected error in backward");
             });
           }
           return x;
         };
       },
       [=](TrainerUnderTest& trainer) {
         for (const int initial_count : {3, 9, 6, 12, 1}) {
           *countdown = initial_count;
           try {
             trainer.TrainSteps(1);
             ADD_FAILURE() << "expected an exception with initial_count " << initial_count;
           } catch (const c10::Error&) {
             EXPECT_EQ(*countdown, 0);
           }
           trainer.TrainSteps(1);
         }
       }});
}

class TorchIdiomsTest : public ::testing::Test {
 protected:
  void RunMicroBatch() { engine_.Backward(ComputeLoss(net_->forward(MakeBatch(1)))); }

  const std::shared_ptr<Net> net_ = BuildNet(MakeMlpFactory(2));
  Engine engine_{net_, MakeTestConfig()};
  const at::Tensor weight_ = net_->parameters()[0];
};

TEST_F(TorchIdiomsTest, ReadingClippingOrApplyingGradThrows) {
  RunMicroBatch();
  EXPECT_ERROR(weight_.grad().norm(), "chunktide has taken the gradient of layer0.weight");
  EXPECT_ERROR(torch::nn::utils::clip_grad_norm_(net_->parameters(), 1), "gradient_clipping");
  EXPECT_ERROR(torch::optim::SGD(net_->parameters(), 0.1).step(), "step no other optimizer");
  EXPECT_ERROR(net_->zero_grad(/*set_to_none=*/false), "chunktide has taken");
  EXPECT_GT(engine_.Step().grad_norm, 0);
  EXPECT_FALSE(weight_.grad().defined());
}

TEST_F(TorchIdiomsTest, ZeroGradAndGradAssignmentUpdateAccumulatedGradients) {
  RunMicroBatch();
  const at::Tensor expected = engine_.Read(weight_, Part::kGradient);
  net_->zero_grad();
  RunMicroBatch();
  EXPECT_TRUE(engine_.Read(weight_, Part::kGradient).equal(expected));

  torch::optim::SGD(net_->parameters(), 0.1).zero_grad();
  weight_.mutable_grad() = at::full(weight_.sizes(), 2, weight_.options());
  EXPECT_DOUBLE_EQ(engine_.Step().grad_norm, 2 * Net::kWidth);
}

TEST_F(TorchIdiomsTest, TensorBackwardThrowsOutsideEngineBackward) {
  EXPECT_ERROR(ComputeLoss(net_->forward(MakeBatch(1))).backward(), "Call Engine::Backward");
  RunMicroBatch();
  EXPECT_FALSE(engine_.Step().skipped);
}

TEST_F(TorchIdiomsTest, BackwardThrowsIfGraphPrecedesUpdate) {
  const at::Tensor stale_loss = ComputeLoss(net_->forward(MakeBatch(1)));
  const at::Tensor recomputed_loss = ComputeLoss(Recompute(net_->forward, MakeBatch(1)));
  RunMicroBatch();
  engine_.Step();
  EXPECT_ERROR(engine_.Backward(stale_loss), "modified by an inplace operation");
  EXPECT_ERROR(engine_.Backward(recomputed_loss), "updated between its forward and its backward");
}

TEST_F(TorchIdiomsTest, StepRejectsNegativeLrAndPreservesGradients) {
  RunMicroBatch();
  engine_.group().lr = -1;
  EXPECT_ERROR(engine_.Step(), "lr is -1");
  engine_.group().lr = 1e-3;
  EXPECT_GT(engine_.Step().grad_norm, 0);
}

}  // namespace
}  // namespace chunktide
