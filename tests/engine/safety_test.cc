// The engine warns about or rejects usage that would silently train or save incorrect weights.

#include <limits>

#include "base/throw.h"
#include "checkpoint/safetensors.h"
#include "optim/loss_scaler.h"
#include "support/parity.h"

namespace chunktide {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

// Collects this thread's LibTorch warnings while it exists.
class WarningRecorder : public c10::WarningHandler {
 public:
  void process(const c10::Warning& warning) override { messages_.push_back(warning.msg()); }
  const std::vector<std::string>& messages() const { return messages_; }

 private:
  std::vector<std::string> messages_;
  c10::WarningUtils::WarningHandlerGuard guard_{this};
};

StepReport RunStep(Engine& engine, const at::Tensor& weight, double loss_factor = 1) {
  engine.Backward(weight.mul(at::ones_like(weight)).sum() * loss_factor);
  return engine.Step();
}

TEST(Safety, ReportsEachConfigWarningOnce) {
  const WarningRecorder warnings;
  const auto net = BuildNet(MakeMlpFactory());
  Engine engine(net, Config::FromJson(R"({"gradient_cliping": 1})"));
  RunStep(engine, net->parameters()[0]);
  EXPECT_THAT(warnings.messages(), ElementsAre(HasSubstr("gradient_cliping")));
}

TEST(Safety, ReportsSkippedStepsAndThrowsIfMostAreSkipped) {
  const WarningRecorder warnings;
  const auto net = BuildNet(MakeMlpFactory());
  Engine engine(net, MakeTestConfig());
  const at::Tensor weight = net->parameters()[0];
  const auto run_steps = [&] {
    for (int step = 0; step < LossScaler::kSkipWindowSize; ++step) {
      RunStep(engine, weight, step % 4 == 0 ? 1 : std::numeric_limits<double>::infinity());
    }
  };
  EXPECT_ERROR(run_steps(), "not finite in 100 of the last 199 steps");
  ASSERT_EQ(warnings.messages().size(), 99);
  EXPECT_THAT(warnings.messages()[0], HasSubstr("step 2 was skipped"));
  EXPECT_FALSE(RunStep(engine, weight).skipped);
}

TEST(Safety, StepThrowsAfterAWeightIsAdded) {
  const auto net = BuildNet(MakeMlpFactory());
  Engine engine(net, MakeTestConfig());
  const at::Tensor weight = net->parameters()[0];
  net->register_parameter("added", at::ones({2}));
  EXPECT_ERROR(RunStep(engine, weight), "the weight added was added or replaced");
}

TEST(Safety, StepThrowsAfterAChildOfAStackModelIsReplaced) {
  Net net;
  net.AddLinears(2);
  Engine engine(net, MakeTestConfig());
  const at::Tensor weight = net.parameters()[0];
  EXPECT_FALSE(RunStep(engine, weight).skipped);
  net.replace_module("layer1", torch::nn::Linear(2, 2));
  EXPECT_ERROR(RunStep(engine, weight), "layer1.* was replaced or removed");
}

TEST(Safety, PlaceholderFilledWithFp32IsExportedInFp32) {
  const TempDirectory directory;
  const at::Tensor weight = Placeholder({4, 32}, at::kBFloat16);
  Engine engine(ModelTensors{.weights = {{"weight", weight}}}, MakeTestConfig(Precision::kBf16));
  const at::Tensor expected = MakeBatch(1).cpu();
  engine.Write(weight, Part::kMaster, expected);
  Export(engine.Save(directory.path()), directory / "export");

  SafetensorsReader reader;
  ASSERT_OK(reader.AddFile(directory / "export" / "model.safetensors"));
  ASSERT_EQ(reader.FindTensor("weight")->dtype, "F32");
  const at::Tensor actual = at::empty_like(expected);
  ASSERT_OK(reader.Read("weight", actual.mutable_data_ptr()));
  EXPECT_TRUE(actual.equal(expected));
}

TEST(Safety, SaveUpdatesAnExistingLatestFileUnlessSaveLatestIsFalse) {
  const TempDirectory directory;
  const auto net = BuildNet(MakeMlpFactory());
  Engine engine(net, MakeTestConfig());
  engine.Save(directory.path(), {.name = "first", .create_latest_file = true});
  engine.Save(directory.path(), {.name = "second"});
  engine.Save(directory.path(), {.name = "snapshot", .keep = 1, .save_latest = false});
  EXPECT_EQ(OrThrow(ReadFile(directory / "latest", KiB(1))), "second");
  EXPECT_EQ(engine.Load(directory.path()).path, directory / "second");
  EXPECT_ERROR(engine.Save(directory.path(), {.excluded_weights = {"layer0.bias"}}),
               "layer0.bias, which is not frozen");
}

}  // namespace
}  // namespace chunktide
