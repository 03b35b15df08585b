#include <sys/resource.h>
#include <torch/nn/modules/batchnorm.h>

#include <csignal>

#include "base/throw.h"
#include "checkpoint/safetensors.h"
#include "engine/weight_layout.h"
#include "support/allocation_tracker.h"
#include "support/parity.h"
#include "support/status.h"

namespace chunktide {
namespace {

namespace fs = std::filesystem;

// The model has dropout, buffers, a frozen weight, a tied weight and a non-contiguous weight.
struct Trainer {
  explicit Trainer(int seed, const Config& config = MakeTestConfig(),
                   const EngineOptions& options = {}, int64_t hidden_size = 48) {
    torch::manual_seed(seed);
    const auto layers = net->AddLinears(3);
    const auto norm = net->AddLayer(
        torch::nn::BatchNorm1d(torch::nn::BatchNorm1dOptions(Net::kWidth).affine(false)));
    const at::Tensor transposed =
        net->register_parameter("transposed", torch::randn({hidden_size, Net::kWidth}).t() / 8);
    net->register_parameter("tied", layers[2]->weight);
    layers[0]->weight.set_requires_grad(false);
    net->forward = [=](at::Tensor x) {
      for (torch::nn::Linear layer : layers) x = torch::dropout(layer(x).tanh(), 0.2, true);
      return torch::nn::BatchNorm1d(norm)(x.to(at::kFloat)).to(x.dtype()).matmul(transposed);
    };
    engine = std::make_unique<Engine>(MakeEngine(TensorsOf(*net), config, options));
    dtype = ToScalarType(config.precision);
  }

  void TrainSteps(int step_count) const {
    for (int i = 0; i < step_count; ++i) {
      engine->Backward(ComputeLoss(
          net->forward(MakeBatch(engine->progress().steps).to(engine->device(), dtype))));
      engine->Step();
    }
  }

  at::Tensor FlattenState() const {
    const Progress progress = engine->progress();
    std::vector<at::Tensor> parts = {torch::tensor(
        {engine->group().lr, progress.loss_scale.scale, static_cast<double>(progress.updates)})};
    for (const at::Tensor& weight : net->parameters()) {
      for (const Part part : {Part::kValue, Part::kMaster, Part::kMoment1, Part::kMoment2}) {
        parts.push_back(engine->Read(weight, part).flatten());
      }
      parts.push_back(torch::tensor({engine->UpdateCount(weight)}));
    }
    for (const at::Tensor& buffer : net->buffers()) parts.push_back(buffer.cpu().flatten());
    return torch::cat(parts);
  }

  std::shared_ptr<Net> net = std::make_shared<Net>();
  std::unique_ptr<Engine> engine;
  at::ScalarType dtype = at::kFloat;
};

TEST(Checkpoint, ResumeWithDifferentSeedAndPlacementIsBitwiseIdentical) {
  for (const Precision precision : {Precision::kFp32, Precision::kBf16, Precision::kFp16}) {
    Config config = MakeTestConfig(precision);
    config.schedule = Schedule{.warmup_steps = 15};
    config.loss_scaling = {.initial_power = 20, .window = 3};
    const TempDirectory directory;
    const Trainer uninterrupted(1, config,
                                MakeFaultOptions(std::nullopt, offload_mode::kTwoPhaseCpuUpdate));
    uninterrupted.TrainSteps(10);
    EXPECT_EQ(uninterrupted.engine->Save(directory.path(),
                                         {.state = {{"position", std::string("1\0000", 3)}}}),
              directory / "step-10");
    uninterrupted.TrainSteps(10);

    config.chunk_size = 320;
    const Trainer resumed(2, config,
                          MakeFaultOptions(std::nullopt, offload_mode::kOptimizerOffload));
    // The second Load overwrites existing optimizer state.
    for (int load_index = 0; load_index < 2; ++load_index) {
      EXPECT_EQ(resumed.engine->Load(directory.path()).state.at("position"),
                std::string("1\0000", 3));
      resumed.TrainSteps(10);
      EXPECT_TRUE(resumed.FlattenState().equal(uninterrupted.FlattenState()));
    }
  }
}

TEST(Checkpoint, LoadRestoresHyperparametersAndSkipsOptimizerStateIfWeightsOnly) {
  const TempDirectory directory;
  const Trainer source(1);
  source.TrainSteps(3);
  source.engine->group().lr = 0.125;
  source.engine->Save(directory.path());

  const Trainer fully_loaded(2);
  fully_loaded.engine->Load(directory / "step-3");
  EXPECT_EQ(fully_loaded.engine->group().lr, 0.125);

  const Trainer weights_only(2);
  weights_only.engine->Load(directory.path(), {.weights_only = true});
  const at::Tensor transposed = weights_only.net->named_parameters()["transposed"];
  EXPECT_TRUE(transposed.equal(source.net->named_parameters()["transposed"]));
  EXPECT_EQ(weights_only.engine->progress().steps + weights_only.engine->UpdateCount(transposed),
            0);
  EXPECT_FALSE(weights_only.engine->Read(transposed, Part::kMoment2).any().item<bool>());
}

TEST(Checkpoint, LoadRejectsCorruptOrIncompatibleCheckpointWithoutModifyingState) {
  const TempDirectory directory;
  const Trainer source(1, MakeTestConfig(Precision::kBf16));
  source.TrainSteps(2);
  const fs::path checkpoint_path = source.engine->Save(directory.path());

  for (const int step_count : {0, 2}) {
    const Trainer target(2, MakeTestConfig(Precision::kBf16));
    target.TrainSteps(step_count);
    const at::Tensor expected = target.FlattenState();
    for (const fs::path& file :
         std::vector<fs::path>(fs::directory_iterator(checkpoint_path), {})) {
      const std::string contents = OrThrow(ReadFile(file, MiB(1)));
      std::vector<std::string> corruptions = {contents.substr(0, contents.size() - 1),
                                              contents + " ", "", contents, contents};
      corruptions[3][20] ^= 1;
      corruptions[4][contents.size() - 3] ^= 1;
      for (const std::string& corrupted : corruptions) {
        ASSERT_OK(OrThrow(File::Open(file, File::kTruncate)).Append(corrupted));
        EXPECT_THROW(target.engine->Load(directory.path()), DamagedCheckpoint) << file;
      }
      fs::remove(file);
      EXPECT_ERROR(target.engine->Load(directory.path()), file.filename().string());
      ASSERT_OK(OrThrow(File::Open(file, File::kTruncate)).Append(contents));
    }
    EXPECT_TRUE(target.FlattenState().equal(expected));
  }

  const Trainer mismatched(2, MakeTestConfig(), {}, 40);
  const at::Tensor expected = mismatched.FlattenState();
  EXPECT_ERROR(mismatched.engine->Load(directory.path()),
               "its transposed has the shape [32, 48], and this model's has [32, 40]");
  EXPECT_ERROR(mismatched.engine->Load(directory.path(), {.name = "step-9"}),
               "Its newest is step-2");
  ASSERT_OK(WriteFile(checkpoint_path / "manifest.json",
                      R"({"format": "chunktide checkpoint", "version": 2})"));
  EXPECT_ERROR(mismatched.engine->Load(directory.path()), "format version 2");
  EXPECT_TRUE(mismatched.FlattenState().equal(expected));
}

TEST(Checkpoint, LoadRollsBackIfCorruptionIsNearEndOfFile) {
  const TempDirectory directory;
  const auto make_weight_and_engine = [] {
    ModelTensors model{{{"large", Placeholder({3 << 20}).requires_grad_()}}};
    return std::pair(model.weights[0].second, Engine(model, MakeTestConfig()));
  };
  auto [weight, engine] = make_weight_and_engine();
  for (const Part part : {Part::kMaster, Part::kMoment1, Part::kMoment2}) {
    engine.Write(weight, part, torch::ones({3 << 20}));
  }
  ASSERT_OK(
      OrThrow(File::Open(engine.Save(directory.path()) / "moment2-0.safetensors", File::kReadWrite))
          .Write(MiB(11), "x", Bytes(1)));

  for (const bool is_uninitialized : {true, false}) {
    auto [target_weight, target] = make_weight_and_engine();
    if (!is_uninitialized) target.Write(target_weight, Part::kMaster, torch::full({3 << 20}, 2.0));
    EXPECT_THROW(target.Load(directory.path()), DamagedCheckpoint);
    EXPECT_TRUE(
        target.Read(target_weight, Part::kMaster).eq(is_uninitialized ? 0 : 2).all().item<bool>());
    EXPECT_FALSE(target.Read(target_weight, Part::kMoment1).any().item<bool>());
  }
}

TEST(Checkpoint, SavePreservesPreviousCheckpointIfDiskIsFullOrStepIsIncomplete) {
  const TempDirectory directory;
  const Trainer trainer(1);
  trainer.TrainSteps(1);
  trainer.engine->Save(directory.path(), {.name = "only"});
  const at::Tensor expected = trainer.FlattenState();
  trainer.TrainSteps(1);

  rlimit original_limit{};
  getrlimit(RLIMIT_FSIZE, &original_limit);
  const rlimit lowered_limit{8192, original_limit.rlim_max};
  std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &lowered_limit);
  EXPECT_ERROR(trainer.engine->Save(directory.path(), {.name = "only", .keep = 1}), "cannot write");
  setrlimit(RLIMIT_FSIZE, &original_limit);
  EXPECT_EQ(std::distance(fs::directory_iterator(directory.path()), {}), 1);

  trainer.engine->Backward(ComputeLoss(trainer.net->forward(MakeBatch(0).to(GetTestDevice()))));
  EXPECT_ERROR(trainer.engine->Save(directory.path()), "in the middle of a step");
  trainer.engine->Load(directory.path());
  EXPECT_TRUE(trainer.FlattenState().equal(expected));
}

TEST(Checkpoint, ExportWritesRowMajorWeightsInRequestedPrecision) {
  const TempDirectory directory;
  const Trainer trainer(1, MakeTestConfig(Precision::kBf16),
                        MakeFaultOptions(std::nullopt, offload_mode::kCpuUpdate));
  trainer.TrainSteps(3);
  const fs::path checkpoint_path = trainer.engine->Save(directory.path());
  for (const auto& [precision, part] :
       {std::pair(Precision::kBf16, Part::kValue), std::pair(Precision::kFp16, Part::kMaster),
        std::pair(Precision::kFp32, Part::kMaster)}) {
    Export(checkpoint_path, directory / "out", {.precision = precision, .overwrite = true});
    SafetensorsReader reader;
    ASSERT_OK(reader.AddFile(directory / "out" / "model.safetensors"));
    EXPECT_NE(reader.FindTensor("layer3.running_mean"), nullptr);
    for (const char* name : {"transposed", "layer0.weight", "layer1.bias"}) {
      const at::Tensor values =
          torch::empty(reader.FindTensor(name)->shape, ToScalarType(precision));
      ASSERT_OK(reader.Read(name, values.mutable_data_ptr()));
      EXPECT_TRUE(values.equal(
          trainer.engine->Read(trainer.net->named_parameters()[name], part).to(values.dtype())))
          << name;
    }
  }
  EXPECT_ERROR(Export(checkpoint_path, directory / "out"), "already contains model.safetensors");
}

TEST(Checkpoint, SaveAndLoadStayWithinMinimalHostBudget) {
  SKIP_ON_GPU();
  const TempDirectory directory;
  Config config = MakeTestConfig(Precision::kBf16);
  config.device_budget = MiB(4).count();
  for (const bool is_resuming : {false, true}) {
    const AllocationTracker tracker;
    const std::shared_ptr<Net> net = BuildNet(MakeMlpFactory(24, 256));
    Engine engine(net, config);
    if (is_resuming) engine.Load(directory.path());
    StepReport report;
    for (int step = 0; step < 3; ++step) {
      engine.Backward(ComputeLoss(net->forward(MakeBatch(step, 4, 256).to(at::kBFloat16))));
      report = engine.Step();
    }
    engine.Synchronize();
    config.host_budget = config.host_budget.value_or(report.host_peak_bytes + KiB(512).count());
    engine.Save(directory.path());
    EXPECT_LE(tracker.GetPeakHostBytes().count(),
              is_resuming ? config.host_budget : GiB(1).count());
  }
}

}  // namespace
}  // namespace chunktide
