#include "support/parity.h"

#include <ATen/CPUGeneratorImpl.h>
#include <torch/optim/adamw.h>
#include <torch/utils.h>

#include "engine/weight_layout.h"
#include "support/offload_modes.h"

namespace chunktide {
namespace {

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

bool is_recompute_disabled = false;

class ReferenceTrainer final : public TrainerUnderTest {
 public:
  ReferenceTrainer(const ParityCase& test_case, const Config& config)
      : TrainerUnderTest(test_case.net_factory, config),
        loss_scale_(config.precision == Precision::kFp16 ? config.loss_scaling.fixed : 1) {
    is_recompute_disabled = true;
    std::vector<ParameterGroup> groups = test_case.make_groups(*net_);
    if (groups.empty()) groups.push_back({net_->parameters(), config.optimizer});
    for (const at::Tensor& buffer : net_->buffers()) buffer.set_data(buffer.to(GetTestDevice()));
    for (const at::Tensor& weight : net_->parameters()) {
      if (masters_.contains(weight.unsafeGetTensorImpl())) continue;
      const at::Tensor master =
          weight.detach().to(GetTestDevice(), at::kFloat, false, /*copy=*/true);
      weight.set_data(master.to(ToScalarType(config.precision), false, /*copy=*/true));
      masters_[weight.unsafeGetTensorImpl()] = {
          weight, weight.requires_grad() ? master : weight.detach().to(at::kFloat, false, true)};
    }
    std::vector<torch::optim::OptimizerParamGroup> optimizer_groups;
    for (const auto& [weights, hyperparameters] : groups) {
      std::vector<at::Tensor> masters;
      for (const at::Tensor& weight : weights) {
        const at::Tensor& master = GetMaster(weight);
        if (std::ranges::none_of(masters,
                                 [&](const at::Tensor& other) { return other.is_same(master); })) {
          masters.push_back(master);
        }
      }
      optimizer_groups.emplace_back(masters,
                                    std::make_unique<torch::optim::AdamWOptions>(
                                        torch::optim::AdamWOptions(hyperparameters.lr)
                                            .betas({hyperparameters.beta1, hyperparameters.beta2})
                                            .eps(hyperparameters.eps)
                                            .weight_decay(hyperparameters.weight_decay)));
    }
    optimizer_ = std::make_unique<torch::optim::AdamW>(optimizer_groups);
  }
  ~ReferenceTrainer() override { is_recompute_disabled = false; }

  void Backward(const at::Tensor& loss) override {
    try {
      (loss.to(at::kFloat) * (loss_scale_ / config_.gradient_accumulation_steps)).backward();
    } catch (...) {
      ZeroGrad();
      throw;
    }
  }
  void ZeroGrad() override { net_->zero_grad(); }
  void SetLr(size_t group_index, double lr) override {
    optimizer_->param_groups()[group_index].options().set_lr(lr);
  }

  void UpdateWeights() override {
    const torch::NoGradGuard no_grad;
    double squared_norm = 0;
    for (auto& [key, pair] : masters_) {
      auto& [weight, master] = pair;
      // Elements that the training loop modified in the weight overwrite the master weight.
      master.copy_(at::where(master.to(weight.dtype()) == weight, master, weight.to(at::kFloat)));
      master.mutable_grad() = weight.grad().defined()
                                  ? weight.grad().to_dense().to(at::kFloat) / loss_scale_
                                  : at::Tensor();
      if (master.grad().defined()) {
        squared_norm += master.grad().to(at::kDouble).square().sum().item<double>();
      }
    }
    const double norm = std::sqrt(squared_norm);
    norms_.push_back(std::isfinite(norm) ? norm : 0);
    if (std::isfinite(norm)) {
      for (auto& [key, pair] : masters_) {
        if (pair.second.grad().defined()) {
          pair.second.grad().mul_(std::min(1.0, config_.gradient_clipping / (norm + 1e-6)));
        }
      }
      optimizer_->step();
      for (auto& [key, pair] : masters_) pair.first.copy_(pair.second);
    }
    ZeroGrad();
  }

  NamedTensors GetResults() override {
    NamedTensors results = observations_;
    results.emplace_back("norms", torch::tensor(norms_));
    for (const auto& weight : net_->named_parameters()) {
      const at::Tensor& master = GetMaster(*weight);
      const auto state = optimizer_->state().find(master.unsafeGetTensorImpl());
      const auto* adam = state == optimizer_->state().end()
                             ? nullptr
                             : static_cast<torch::optim::AdamWParamState*>(state->second.get());
      results.emplace_back(weight.key(), master.cpu());
      results.emplace_back(weight.key() + " moment 1",
                           (adam != nullptr ? adam->exp_avg() : at::zeros_like(master)).cpu());
      results.emplace_back(weight.key() + " moment 2",
                           (adam != nullptr ? adam->exp_avg_sq() : at::zeros_like(master)).cpu());
    }
    return results;
  }

 private:
  const at::Tensor& GetMaster(const at::Tensor& weight) const {
    return masters_.at(weight.unsafeGetTensorImpl()).second;
  }

  const double loss_scale_;
  std::map<const c10::TensorImpl*, std::pair<at::Tensor, at::Tensor>> masters_;
  std::unique_ptr<torch::optim::AdamW> optimizer_;
  std::vector<double> norms_;
};

class EngineTrainer final : public TrainerUnderTest {
 public:
  EngineTrainer(const ParityCase& test_case, const Config& config, const EngineOptions& options)
      : TrainerUnderTest(test_case.net_factory, config),
        engine_(MakeEngine(TensorsOf(*net_), config, options, test_case.make_groups(*net_))) {}

  Engine* engine() override { return &engine_; }
  void Backward(const at::Tensor& loss) override { engine_.Backward(loss); }
  void ZeroGrad() override { engine_.ZeroGrad(); }
  void SetLr(size_t group_index, double lr) override { engine_.group(group_index).lr = lr; }

  void UpdateWeights() override {
    const StepReport report = engine_.Step(Boundary::kNow);
    EXPECT_EQ(report.skipped, !std::isfinite(report.grad_norm));
    norms_.push_back(report.skipped ? 0 : report.grad_norm);
    h2d_bytes_ += report.bytes_to_device;
    peak_bytes_ = std::max(peak_bytes_, report.device_peak_bytes);
  }

  NamedTensors GetResults() override {
    NamedTensors results = observations_;
    results.emplace_back("norms", torch::tensor(norms_));
    for (const auto& weight : net_->named_parameters()) {
      for (const Part part : {Part::kMaster, Part::kMoment1, Part::kMoment2}) {
        results.emplace_back(weight.key(), engine_.Read(*weight, part));
      }
    }
    return results;
  }

  int64_t h2d_bytes() const { return h2d_bytes_; }
  Bytes peak_bytes() const { return Bytes(peak_bytes_); }

 private:
  Engine engine_;
  std::vector<double> norms_;
  int64_t h2d_bytes_ = 0;
  int64_t peak_bytes_ = 0;
};

NamedTensors TrainReference(const ParityCase& test_case, const Config& config) {
  ReferenceTrainer trainer(test_case, config);
  test_case.training_loop(trainer);
  return trainer.GetResults();
}

double ComputeDistance(const at::Tensor& a, const at::Tensor& b) {
  return (a.to(at::kDouble) - b.to(at::kDouble)).norm().item<double>();
}

void ExpectClose(const NamedTensors& actual, const NamedTensors& reference,
                 const NamedTensors& reference_fp32) {
  ASSERT_EQ(actual.size(), reference.size());
  for (size_t i = 0; i < reference.size(); ++i) {
    const at::Tensor& expected = reference[i].second;
    const double tolerance = std::max(1e-5 * expected.norm().item<double>(),
                                      2 * ComputeDistance(expected, reference_fp32[i].second));
    EXPECT_LE(ComputeDistance(actual[i].second, expected), tolerance) << reference[i].first;
  }
}

// Returns the total host-to-device bytes.
int64_t ExpectBitwiseEqual(const ParityCase& test_case, const Config& config,
                           const EngineOptions& options, const NamedTensors& expected) {
  EngineTrainer trainer(test_case, config, options);
  test_case.training_loop(trainer);
  const NamedTensors actual = trainer.GetResults();
  for (size_t i = 0; i < expected.size(); ++i) {
    EXPECT_TRUE(actual.at(i).second.equal(expected[i].second)) << expected[i].first;
  }
  return trainer.h2d_bytes();
}

void ExpectParity(const ParityCase& test_case, Config config, const NamedTensors& reference_fp32) {
  NamedTensors resident;
  Bytes peak_bytes;
  Bytes capacity;
  {
    EngineTrainer trainer(test_case, config, MakeFaultOptions());
    test_case.training_loop(trainer);
    resident = trainer.GetResults();
    peak_bytes = trainer.peak_bytes();
    capacity = Bytes(trainer.engine()->plan().activation_bytes);
  }
  ExpectClose(resident, TrainReference(test_case, config), reference_fp32);

  config.chunk_size = 64;
  for (const Bytes increment = (peak_bytes - capacity) / 24;; capacity += increment) {
    ASSERT_LT(capacity, peak_bytes) << "every capacity below the resident peak throws OutOfBudget";
    try {
      EXPECT_GT(ExpectBitwiseEqual(test_case, config, MakeFaultOptions(capacity), resident), 0);
      break;
    } catch (const OutOfBudget&) {
      continue;
    }
  }
  for (int index = 1; index < std::ssize(kTrainableOffloadModes); ++index) {
    const StatePlacement offload_mode = kTrainableOffloadModes[index];
    SCOPED_TRACE("offload mode " + std::to_string(index));
    config.chunk_size = 256 * index;
    config.cpu_threads = index;
    EXPECT_GT(ExpectBitwiseEqual(test_case, config, MakeFaultOptions(peak_bytes * 2, offload_mode),
                                 resident),
              0);
  }
}

}  // namespace

at::Device GetTestDevice() {
  EXPECT_TRUE(at::hasCUDA() || GetEnvironmentInteger("CHUNKTIDE_REQUIRE_GPU", 0) == 0)
      << "CHUNKTIDE_REQUIRE_GPU is set, but CUDA is unavailable";
  return at::hasCUDA() ? at::Device(at::kCUDA, 0) : at::Device(at::kCPU);
}

std::vector<torch::nn::Linear> Net::AddLinears(int layer_count, int64_t width) {
  std::vector<torch::nn::Linear> layers;
  layers.reserve(layer_count);
  for (int i = 0; i < layer_count; ++i) layers.push_back(AddLayer(torch::nn::Linear(width, width)));
  return layers;
}

NetFactory MakeMlpFactory(int layer_count, int64_t width) {
  return [=](Net& net) {
    net.forward = [layers = net.AddLinears(layer_count, width)](at::Tensor x) mutable {
      for (torch::nn::Linear& layer : layers) x = layer(x).tanh();
      return x;
    };
  };
}

std::shared_ptr<Net> BuildNet(const NetFactory& factory) {
  at::globalContext().setAllowTF32CuDNN(false);
  at::globalContext().setDeterministicCuDNN(true);
  torch::manual_seed(1);
  auto net = std::make_shared<Net>();
  factory(*net);
  return net;
}

at::Tensor MakeBatch(uint64_t seed, int64_t row_count, int64_t width) {
  return at::randn({row_count, width}, at::detail::createCPUGenerator(seed)).to(GetTestDevice());
}
at::Tensor ComputeLoss(const at::Tensor& outputs) {
  return (outputs.to(at::kFloat) - 0.5).square().mean();
}

TrainerUnderTest::TrainerUnderTest(const NetFactory& factory, Config config)
    : config_(std::move(config)), net_(BuildNet(factory)) {}

at::Tensor TrainerUnderTest::RunRegion(const std::function<at::Tensor(const at::Tensor&)>& region,
                                       const at::Tensor& input) {
  return is_recompute_disabled ? region(input) : Recompute(region, input);
}

at::Tensor TrainerUnderTest::ComputeBatchLoss(const at::Tensor& batch) const {
  return ComputeLoss(net_->forward(batch.to(ToScalarType(config_.precision))));
}

void TrainerUnderTest::RecordObservation(const at::Tensor& value) {
  observations_.emplace_back("observation " + std::to_string(observations_.size()),
                             value.detach().to(at::kCPU, at::kFloat, false, /*copy=*/true));
}

void TrainerUnderTest::TrainSteps(int step_count, int64_t row_count) {
  for (int step = 0; step < step_count; ++step) {
    for (int micro_batch = 0; micro_batch < config_.gradient_accumulation_steps; ++micro_batch) {
      Backward(ComputeBatchLoss(MakeBatch(++batch_count_, row_count)));
    }
    UpdateWeights();
  }
}

Config MakeTestConfig(Precision precision) {
  return {.optimizer = {.lr = 3e-3, .eps = 1e-4, .weight_decay = 0.1},
          .gradient_clipping = 0.2,
          .precision = precision,
          .loss_scaling = {.fixed = 128}};
}

FaultOptions MakeFaultOptions(std::optional<Bytes> device_capacity,
                              std::optional<StatePlacement> offload_mode, uint64_t seed) {
  FaultOptions options({.offload_mode = offload_mode, .device_capacity = device_capacity});
  options.faults->SetOptions(
      {.seed = seed, .max_delay = std::chrono::microseconds(200), .poison = true});
  return options;
}

void ExpectParity(const ParityCase& test_case) {
  const auto make_config = [&](Precision precision) {
    Config result = MakeTestConfig(precision);
    result.gradient_accumulation_steps = test_case.micro_batch_count;
    test_case.configure(result);
    return result;
  };
  const NamedTensors reference_fp32 = TrainReference(test_case, make_config(Precision::kFp32));
  for (const Precision precision : test_case.precisions) {
    SCOPED_TRACE(c10::toString(ToScalarType(precision)));
    ExpectParity(test_case, make_config(precision), reference_fp32);
  }
}

}  // namespace chunktide
