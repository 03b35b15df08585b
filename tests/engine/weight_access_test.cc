// Every read of a managed weight returns its current value or throws.

#include <torch/csrc/autograd/custom_function.h>
#include <torch/serialize.h>

#include <sstream>

#include "engine/weight_layout.h"
#include "support/parity.h"

namespace chunktide {
namespace {

// A bf16 model with an update pending on the CPU, and its weights evicted.
class WeightAccessTest : public ::testing::Test {
 protected:
  void SetUp() override {
    TrainStep();
    TrainStep();
  }
  void RunMicroBatch() {
    engine_->Backward(ComputeLoss(net_->forward(MakeBatch(1).to(at::kBFloat16))));
  }
  void TrainStep() {
    RunMicroBatch();
    engine_->Step();
  }

  std::shared_ptr<Net> net_ = BuildNet(MakeMlpFactory());
  std::unique_ptr<Engine> engine_ = std::make_unique<Engine>(
      MakeEngine(TensorsOf(*net_), MakeTestConfig(Precision::kBf16),
                 MakeFaultOptions(std::nullopt, offload_mode::kCpuUpdate)));
  const at::Tensor weight_ = net_->parameters()[4];
};

TEST_F(WeightAccessTest, OperatorsAndViewsObservePendingUpdate) {
  const at::Tensor view = weight_.detach().t()[3];
  const at::Tensor previous = view.cpu().clone();
  TrainStep();
  const at::Tensor updated = view.to(at::kCPU, at::kFloat);
  EXPECT_FALSE(updated.equal(previous.to(at::kFloat)));
  EXPECT_TRUE(updated.equal(engine_->Read(weight_, Part::kValue).t()[3]));
  EXPECT_TRUE(updated.allclose(engine_->Read(weight_, Part::kMaster).t()[3], 1.0 / 256, 0));
  std::ostringstream output_stream;
  output_stream << weight_;
  EXPECT_THAT(output_stream.str(), ::testing::HasSubstr("{32,32}"));
}

TEST_F(WeightAccessTest, DataPointerAccessThrowsOutsideHeldWeights) {
  EXPECT_ERROR(weight_.data_ptr(), "chunktide manages the weight layer2.weight");
  EXPECT_ERROR(weight_.storage().data(), "HeldWeights");
  const at::Tensor expected = engine_->Read(weight_, Part::kValue);
  std::stringstream archive;
  {
    const HeldWeights guard(*net_);
    EXPECT_NE(weight_.data_ptr(), nullptr);
    torch::save(weight_, archive);
  }
  at::Tensor loaded;
  torch::load(loaded, archive);
  EXPECT_TRUE(loaded.to(at::kCPU, at::kFloat).equal(expected));
}

TEST_F(WeightAccessTest, WeightWritesUpdateMasterWeight) {
  engine_->group().lr = 0;
  const std::vector<at::Tensor> weights = net_->parameters();
  const at::Tensor values = MakeBatch(5, Net::kWidth).to(at::kBFloat16);
  {
    const torch::NoGradGuard no_grad;
    weights[0].copy_(values);
    at::_foreach_copy_({weights[2]}, {values});
    at::mul_out(const_cast<at::Tensor&>(weights[4]), values, at::ones_like(values));
    weights[6].set_data(values.clone());
    engine_->Write(weights[8], Part::kValue, values);
    const HeldWeights guard({weights[10]}, HeldWeights::Mode::kWrite);
    at::from_blob(weights[10].data_ptr(), values.sizes(), values.options()).copy_(values);
  }
  TrainStep();
  for (size_t i = 0; i < weights.size(); i += 2) {
    EXPECT_TRUE(engine_->Read(weights[i], Part::kMaster).equal(values.to(at::kCPU, at::kFloat)))
        << i;
  }
}

TEST_F(WeightAccessTest, UpdateUsesEditedState) {
  RunMicroBatch();
  for (const at::Tensor& weight : net_->parameters()) {
    engine_->Edit(weight, Part::kGradient, [](at::Tensor& values) { values.zero_(); });
  }
  engine_->Edit(weight_, Part::kGradient, [](at::Tensor& values) { values[0][0] = 0.125; });
  engine_->Edit(weight_, Part::kMaster, [](at::Tensor& values) { values.fill_(1.0001); });
  engine_->Edit(weight_, Part::kMoment1, [](at::Tensor& values) { values.fill_(2); });
  engine_->Edit(weight_, Part::kMoment2, [](at::Tensor& values) { values.fill_(4); });
  engine_->group() = {.lr = 0.5, .beta1 = 0.5, .beta2 = 0.25, .eps = 0, .bias_correction = false};
  EXPECT_EQ(engine_->Step().grad_norm, 0.125);
  EXPECT_FLOAT_EQ(engine_->Read(weight_, Part::kMoment1)[0][0].item<float>(), 1.0625);
  EXPECT_FLOAT_EQ(engine_->Read(weight_, Part::kMaster)[1][1].item<float>(), 0.5001);
}

TEST_F(WeightAccessTest, InvalidAccessThrowsDescriptiveError) {
  EXPECT_ERROR(engine_->Read(at::ones({1}), Part::kMaster), "not a weight of this engine");
  EXPECT_ERROR(engine_->Read(weight_[0], Part::kMaster), "a view of layer2.weight");
  EXPECT_ERROR(engine_->Write(weight_, Part::kMaster, at::ones({3})),
               "needs floating-point values of shape [32, 32]");
  RunMicroBatch();
  {
    const HeldWeights guard({weight_});
    EXPECT_ERROR(engine_->Step(), "while weights are in use");
  }
  net_->to(at::kFloat);
  EXPECT_ERROR(engine_->Step(), "changed its shape, type, device or ties");
}

TEST_F(WeightAccessTest, DestructorRestoresParametersWithOriginalDtypeAndDevice) {
  const at::Tensor view = weight_.detach();
  const at::Tensor other_weight = net_->parameters()[0];
  const at::Tensor previous = engine_->Read(other_weight, Part::kMaster);
  const at::Tensor expected = engine_->Read(weight_, Part::kMaster);
  engine_.reset();
  EXPECT_TRUE(weight_.equal(expected));
  EXPECT_TRUE(other_weight.equal(previous));
  EXPECT_NE(weight_.data_ptr(), nullptr);
  EXPECT_ERROR(view.sum(), "outlives the engine");
  ComputeLoss(net_->forward(MakeBatch(1).cpu())).backward();
  EXPECT_GT(weight_.grad().norm().item<float>(), 0);
}

// Computes x * weight, and reads the weight through its data pointer, bypassing the dispatcher.
struct RawPointerMultiply : torch::autograd::Function<RawPointerMultiply> {
  static at::Tensor WrapDataPointer(const at::Tensor& weight) {
    return at::from_blob(weight.data_ptr(), weight.sizes(), weight.options());
  }
  // NOLINTNEXTLINE(readability-identifier-naming): LibTorch's name.
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& x,
                            const at::Tensor& weight) {
    context->save_for_backward({x, weight});
    return x * WrapDataPointer(weight);
  }
  // NOLINTNEXTLINE(readability-identifier-naming): LibTorch's name.
  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* context,
                                          const std::vector<at::Tensor>& gradients) {
    const std::vector<at::Tensor> saved = context->get_saved_variables();
    return {gradients[0] * WrapDataPointer(saved[1]), (gradients[0] * saved[0]).sum(0)};
  }
};

TEST(CustomKernels, HeldWeightsAllowsPointerAccessInForwardAndBackward) {
  ExpectParity({[](Net& net) {
    net.forward = [layers = net.AddLinears(6)](at::Tensor x) {
      for (size_t i = 0; i < layers.size(); ++i) {
        const auto run_block = [layer = layers[i].ptr()](const at::Tensor& input) {
          const HeldWeights guard(*layer);
          return RawPointerMultiply::apply(at::linear(input, layer->weight), layer->bias).tanh() +
                 input;
        };
        x = i % 2 == 0 ? run_block(x) : TrainerUnderTest::RunRegion(run_block, x);
      }
      return x;
    };
  }});
}

TEST(Recompute, ComputesGradientsOfMultipleTensorsWithoutEngine) {
  const at::Tensor weight = at::full({3}, 2.0).requires_grad_();
  const at::Tensor float_input = at::full({3}, 3.0).requires_grad_();
  const Region region = [=](const std::vector<at::Tensor>& input) {
    return std::vector{input[0] * weight * input[1], input[1] + 1, input[0] * 7};
  };
  Recompute(region, {float_input, at::full({3}, 5, at::kLong)})[0].sum().backward();
  EXPECT_TRUE(float_input.grad().equal(at::full({3}, 10.0)));
  EXPECT_TRUE(weight.grad().equal(at::full({3}, 15.0)));
  EXPECT_ERROR(Recompute([](const at::Tensor& x) { return x.relu_(); }, float_input * 2),
               "changed its input in place");
}

}  // namespace
}  // namespace chunktide
