// Compares the update rules that LibTorch lacks with fp64 reference implementations.

#include "engine/weight_layout.h"
#include "support/parity.h"

namespace chunktide {
namespace {

constexpr int kStepCount = 6;

// Tensors larger and smaller than one norm block, and a zero tensor, whose trust ratio is 1.
std::vector<at::Tensor> MakeInitialWeights() {
  return {MakeBatch(1, 300, 100).cpu(), MakeBatch(2, 1, 77).cpu() * 1e-3, at::zeros({5}),
          MakeBatch(3, 90, 100).cpu() * 100};
}
at::Tensor MakeGradient(const at::Tensor& weight, int step) {
  return MakeBatch(10 + step, 1, weight.numel())
      .cpu()
      .view(weight.sizes())
      .to(at::kBFloat16)
      .to(at::kHalf);
}

std::vector<at::Tensor> TrainAndReadMasters(const Config& config, const EngineOptions& options) {
  ModelTensors model;
  for (const at::Tensor& weight : MakeInitialWeights()) {
    model.weights.emplace_back("", weight.requires_grad_());
  }
  Engine engine = MakeEngine(model, config, options);
  for (int step = 0; step < kStepCount; ++step) {
    at::Tensor loss = at::zeros({}, engine.device());
    for (const auto& [name, weight] : model.weights) {
      loss = loss + (weight * MakeGradient(weight, step).to(weight.options())).sum(at::kFloat);
    }
    engine.Backward(loss);
    engine.Step();
  }
  std::vector<at::Tensor> masters;
  masters.reserve(model.weights.size());
  for (const auto& [name, weight] : model.weights) {
    masters.push_back(engine.Read(weight, Part::kMaster));
  }
  return masters;
}

// Takes the weight, the updated first and second moments, and the 1-based step number. Returns the
// updated weight.
using ReferenceUpdate =
    std::function<at::Tensor(const at::Tensor&, const at::Tensor&, const at::Tensor&, int)>;

void ExpectMatchesUpdateRule(
    Config config,
    const std::function<at::Tensor(const at::Tensor&, const at::Tensor&)>& transform_gradient,
    const ReferenceUpdate& rule) {
  const Hyperparameters& hyperparameters = config.optimizer;
  for (const Precision precision : {Precision::kFp32, Precision::kBf16, Precision::kFp16}) {
    config.precision = precision;
    config.chunk_size = std::nullopt;
    const std::vector<at::Tensor> resident = TrainAndReadMasters(config, {});
    for (size_t i = 0; const at::Tensor& initial : MakeInitialWeights()) {
      at::Tensor weight = initial.to(at::kDouble);
      at::Tensor exp_avg = at::zeros_like(weight);
      at::Tensor exp_avg_sq = at::zeros_like(weight);
      for (int step = 0; step < kStepCount; ++step) {
        const at::Tensor gradient =
            transform_gradient(MakeGradient(weight, step).to(at::kDouble), weight);
        exp_avg = hyperparameters.beta1 * exp_avg + (1 - hyperparameters.beta1) * gradient;
        exp_avg_sq =
            hyperparameters.beta2 * exp_avg_sq + (1 - hyperparameters.beta2) * gradient * gradient;
        weight = rule(weight, exp_avg, exp_avg_sq, step + 1);
      }
      EXPECT_LT(((resident[i++] - weight).norm() / (weight - initial).norm()).item<double>(), 1e-4)
          << i;
    }
    for (const StatePlacement offload_mode :
         {offload_mode::kGradientOffload, offload_mode::kOptimizerOffload, offload_mode::kCpuUpdate,
          offload_mode::kTwoPhaseCpuUpdate}) {
      config.chunk_size = config.chunk_size.value_or(0) + 7000;
      const std::vector<at::Tensor> offloaded = TrainAndReadMasters(
          config, MakeFaultOptions(GetTestDevice().is_cuda() ? MiB(128) : MiB(2), offload_mode));
      for (size_t i = 0; i < offloaded.size(); ++i) {
        EXPECT_TRUE(offloaded[i].equal(resident[i])) << i;
      }
    }
  }
}

TEST(Optimizers, LambMatchesDeepSpeedInEveryOffloadMode) {
  const Config config = Config::FromJson(
      R"({"gradient_clipping": 0, "fp16": {"loss_scale": 4}, "optimizer": {"type": "Lamb",
      "params": {"lr": 0.5, "weight_decay": 0.01, "eps": 1e-6, "min_coeff": 0.05, "max_coeff": 3}}})");
  const Hyperparameters& hyperparameters = config.optimizer;
  ExpectMatchesUpdateRule(
      config, [](const at::Tensor& gradient, const at::Tensor&) { return gradient; },
      [&](const at::Tensor& weight, const at::Tensor& exp_avg, const at::Tensor& exp_avg_sq,
          int step) {
        const at::Tensor direction = exp_avg / (exp_avg_sq.sqrt() + hyperparameters.eps) +
                                     hyperparameters.weight_decay * weight;
        const auto norm = weight.norm().item<double>();
        const double trust_ratio =
            norm == 0 ? 1 : std::clamp(norm / direction.norm().item<double>(), 0.05, 3.0);
        return weight - hyperparameters.lr * std::sqrt(1 - std::pow(hyperparameters.beta2, step)) /
                            (1 - std::pow(hyperparameters.beta1, step)) * trust_ratio * direction;
      });
}

TEST(Optimizers, PatrickStarAdamClampsGradientElementsAndAddsWeightDecay) {
  const Config config = Config::FromJson(
      R"({"use_fake_dist": false, "gradient_clipping": 0.5, "fp16": {"loss_scale": 4},
      "optimizer": {"type": "Adam", "params": {"lr": 0.5, "weight_decay": 0.01}}})");
  const Hyperparameters& hyperparameters = config.optimizer;
  ExpectMatchesUpdateRule(
      config,
      [](const at::Tensor& gradient, const at::Tensor& weight) {
        return gradient.clamp(-0.5, 0.5) + 0.01 * weight;
      },
      [&](const at::Tensor& weight, const at::Tensor& exp_avg, const at::Tensor& exp_avg_sq,
          int step) {
        return weight - hyperparameters.lr * exp_avg / (1 - std::pow(hyperparameters.beta1, step)) /
                            ((exp_avg_sq / (1 - std::pow(hyperparameters.beta2, step))).sqrt() +
                             hyperparameters.eps);
      });
}

TEST(Optimizers, LrScheduleAdvancesOnlyIfUpdateIsNotSkipped) {
  const auto net = BuildNet(MakeMlpFactory(1));
  Engine engine(
      net,
      Config::FromJson(
          R"({"scheduler": {"type": "LRRangeTest", "params": {"lr_range_test_min_lr": 0.25, "lr_range_test_step_size": 1}}})"));
  std::vector<double> learning_rates;
  for (const double loss_factor : {1.0, 1.0, std::nan(""), 1.0, 1.0}) {
    engine.Backward(ComputeLoss(net->forward(MakeBatch(1))) * loss_factor);
    learning_rates.push_back(engine.Step().lr);
  }
  EXPECT_THAT(learning_rates, ::testing::ElementsAre(0.25, 0.5, 0.75, 0.75, 1));
}

}  // namespace
}  // namespace chunktide
