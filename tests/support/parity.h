#pragma once

// Trains a model with plain LibTorch (the reference) and with an engine, and compares the results.

#include <torch/nn/modules/linear.h>

#include <functional>
#include <memory>
#include <vector>

#include "chunktide/chunktide.h"
#include "engine/engine_factory.h"
#include "support/fault_injecting_backend.h"
#include "support/status.h"

namespace chunktide {

// Returns GPU 0 if CUDA is available, and otherwise the CPU.
at::Device GetTestDevice();

struct Net : torch::nn::Module {
  using Module::register_buffer;
  using Module::register_parameter;

  template <typename Layer>
  Layer AddLayer(Layer layer) {
    register_module("layer" + std::to_string(children().size()), layer);
    return layer;
  }
  std::vector<torch::nn::Linear> AddLinears(int layer_count, int64_t width = kWidth);

  static constexpr int64_t kWidth = 32;
  // Maps a batch of shape [row_count, kWidth] to outputs.
  std::function<at::Tensor(at::Tensor)> forward;
};
using NetFactory = std::function<void(Net&)>;

// Each layer computes tanh(linear(x)).
NetFactory MakeMlpFactory(int layer_count = 6, int64_t width = Net::kWidth);
std::shared_ptr<Net> BuildNet(const NetFactory& factory);
// Deterministic in `seed`. Does not use the global generator.
at::Tensor MakeBatch(uint64_t seed, int64_t row_count = 4, int64_t width = Net::kWidth);
at::Tensor ComputeLoss(const at::Tensor& outputs);

// The interface through which a training loop drives either the reference or an engine.
class TrainerUnderTest {
 public:
  virtual ~TrainerUnderTest() = default;

  Net& net() const { return *net_; }
  // Null for plain LibTorch.
  virtual Engine* engine() { return nullptr; }
  // Calls `region` through Recompute, or directly for plain LibTorch.
  static at::Tensor RunRegion(const std::function<at::Tensor(const at::Tensor&)>& region,
                              const at::Tensor& input);

  at::Tensor ComputeBatchLoss(const at::Tensor& batch) const;
  virtual void Backward(const at::Tensor& loss) = 0;
  virtual void UpdateWeights() = 0;
  virtual void ZeroGrad() = 0;
  virtual void SetLr(size_t group_index, double lr) = 0;
  // Adds `value` to the results that are compared.
  void RecordObservation(const at::Tensor& value);
  // Runs complete optimizer steps. Each micro-batch uses the next seed.
  void TrainSteps(int step_count, int64_t row_count = 4);

  // Named master weights, Adam moments, gradient norms and observations.
  virtual std::vector<std::pair<std::string, at::Tensor>> GetResults() = 0;

 protected:
  TrainerUnderTest(const NetFactory& factory, Config config);

  const Config config_;
  std::shared_ptr<Net> net_;
  std::vector<std::pair<std::string, at::Tensor>> observations_;
  uint64_t batch_count_ = 0;
};

// Adam magnifies rounding noise where a gradient is truly zero, so eps is large.
Config MakeTestConfig(Precision precision = Precision::kFp32);
// Options for an engine whose backend injects `faults`.
struct FaultOptions : EngineOptions {
  explicit FaultOptions(const EngineOptions& options = {}) : EngineOptions(options) {
    decorate_backend = [injector = faults](Backend& backend) {
      return std::make_unique<FaultInjectingBackend>(backend, injector);
    };
  }
  std::shared_ptr<FaultInjector> faults = std::make_shared<FaultInjector>();
};
// Injects job delays that are seeded by `seed`, and fills unused memory with NaN.
FaultOptions MakeFaultOptions(std::optional<Bytes> device_capacity = std::nullopt,
                              std::optional<StatePlacement> offload_mode = std::nullopt,
                              uint64_t seed = 1);

struct ParityCase {
  NetFactory net_factory = MakeMlpFactory();
  std::function<void(TrainerUnderTest&)> training_loop = [](TrainerUnderTest& trainer) {
    trainer.TrainSteps(5);
  };
  std::function<std::vector<ParameterGroup>(Net&)> make_groups = [](Net&) {
    return std::vector<ParameterGroup>();
  };
  int micro_batch_count = 1;
  std::vector<Precision> precisions = {Precision::kFp32, Precision::kBf16, Precision::kFp16};
  // Sets engine options that do not affect the reference.
  std::function<void(Config&)> configure = [](Config&) {};
};

// Runs `test_case` with all state resident, with the minimum sufficient device capacity, and in
// each offload mode. All results must be bitwise identical, and must match plain LibTorch with fp32
// master weights: in fp32 within a relative L2 error of 1e-5 per tensor, and in 16 bits within
// twice the reference's L2 distance from its fp32 result.
void ExpectParity(const ParityCase& test_case);

// Skips a test that requires the emulated device.
#define SKIP_ON_GPU() \
  if (GetTestDevice().is_cuda()) GTEST_SKIP() << "requires the host backend"

}  // namespace chunktide
