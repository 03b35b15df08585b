#include <torch/optim/sgd.h>

#include "support/parity.h"

namespace chunktide {
namespace {

constexpr int kStepCount = 6;

void ExpectMatchesLibTorch(const Config& config, const torch::optim::SGDOptions& options) {
  const std::shared_ptr<Net> reference = BuildNet(MakeMlpFactory());
  reference->to(GetTestDevice());
  torch::optim::SGD optimizer(reference->parameters(), options);
  for (int step = 0; step < kStepCount; ++step) {
    optimizer.zero_grad();
    ComputeLoss(reference->forward(MakeBatch(step))).backward();
    optimizer.step();
  }

  const std::shared_ptr<Net> net = BuildNet(MakeMlpFactory());
  Engine engine(net, config);
  for (int step = 0; step < kStepCount; ++step) {
    engine.Backward(ComputeLoss(net->forward(MakeBatch(step))));
    engine.Step();
  }
  for (const auto& weight : net->named_parameters()) {
    const at::Tensor expected = reference->named_parameters()[weight.key()].detach().cpu();
    EXPECT_TRUE(at::allclose(engine.Read(*weight, Part::kMaster), expected, 1e-5, 1e-6))
        << weight.key();
    EXPECT_FALSE(engine.Read(*weight, Part::kMoment2).any().item<bool>());
  }
}

TEST(Sgd, ConfigStructMatchesLibTorch) {
  ExpectMatchesLibTorch(
      {.rule = UpdateRule::kSgd,
       .optimizer = {.lr = 0.1, .options = {{"momentum", 0.9}, {"dampening", 0.25}}},
       .gradient_clipping = 0},
      torch::optim::SGDOptions(0.1).momentum(0.9).dampening(0.25));
}

TEST(Sgd, JsonConfigMatchesLibTorch) {
  ExpectMatchesLibTorch(
      Config::FromJson(R"({"gradient_clipping": 0, "optimizer": {"type": "SGD", "params":
          {"lr": 0.1, "momentum": 0.8, "nesterov": true, "weight_decay": 0.01}}})"),
      torch::optim::SGDOptions(0.1).momentum(0.8).nesterov(true).weight_decay(0.01));
}

TEST(Sgd, RejectsInvalidOptions) {
  EXPECT_ERROR(Config::FromJson(R"({"optimizer": {"type": "SGD", "params": {"nesterov": true}}})"),
               "nesterov requires momentum > 0");
  const std::shared_ptr<Net> net = BuildNet(MakeMlpFactory(1));
  EXPECT_ERROR(Engine(net, Config{.optimizer = {.options = {{"momentum", 0.9}}}}),
               "adam has no option \"momentum\"");
}

}  // namespace
}  // namespace chunktide
