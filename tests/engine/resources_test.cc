// Checks budgets against memory usage that is measured independently of the engine's counters.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>

#include <filesystem>
#include <fstream>
#include <random>

#include "base/system.h"
#include "support/allocation_tracker.h"
#include "support/parity.h"

namespace chunktide {
namespace {

// The CUDA allocator maps pages of 20 MiB, so the models are larger on a GPU.
int64_t GetSizeMultiplier() { return GetTestDevice().is_cuda() ? 16 : 1; }
int64_t GetWidth() { return 256 * GetSizeMultiplier(); }
Bytes LayersToBytes(double layer_count) {
  return Bytes(4 * GetWidth() * GetWidth()).ScaleBy(layer_count);
}

// Trains checkpointed layers whose weights are placeholders until the engine is constructed.
struct MlpTrainer {
  MlpTrainer(int layer_count, const Config& config, const EngineOptions& options = {})
      : net(BuildNet([&](Net& new_net) {
          for (int i = 0; i < layer_count; ++i) {
            layers.push_back(new_net.AddLayer(torch::nn::Linear(GetWidth(), GetWidth())));
            DropWeights(*layers.back());
          }
        })),
        engine(MakeEngine(TensorsOf(*net), config, options)) {
    for (torch::nn::Linear& layer : layers) layer->reset_parameters();
  }
  ~MlpTrainer() {
    layers.clear();
    net.reset();
  }

  at::Tensor RunForward(int64_t row_count) {
    // Expanded from one row, so that the input's size is negligible.
    at::Tensor x =
        MakeBatch(row_count, 1, GetWidth()).expand({row_count * GetSizeMultiplier(), -1});
    for (const torch::nn::Linear& layer : layers) {
      x = Recompute(
          [&layer](const at::Tensor& input) { return layer.ptr()->forward(input).tanh(); }, x);
    }
    return x;
  }
  StepReport TrainStep(int64_t row_count = 8) {
    engine.Backward(ComputeLoss(RunForward(row_count)));
    return engine.Step();
  }

  std::vector<torch::nn::Linear> layers;
  std::shared_ptr<Net> net;
  Engine engine;
};

Config MakeBudgetConfig(Bytes device_budget, std::optional<Bytes> host_budget = std::nullopt) {
  return {.device_budget = device_budget.count(),
          .host_budget = host_budget ? std::optional(host_budget->count()) : std::nullopt};
}

// Memory that AllocationTracker counts but device_budget does not cover: the input batch, and a
// copy of the CPU generator's state.
Bytes GetUnbudgetedBytes() {
  return Bytes(4 * GetWidth() + at::detail::getDefaultCPUGenerator().get_state().numel());
}

TEST(Resources, StaysWithinBothBudgetsIfModelExceedsDeviceBudget) {
  const AllocationTracker tracker;
  MlpTrainer trainer(32, MakeBudgetConfig(LayersToBytes(12), LayersToBytes(128)));
  for (int step = 0; step < 4; ++step) {
    EXPECT_GT(trainer.TrainStep().bytes_to_device, LayersToBytes(20).count());
  }
  EXPECT_LE(tracker.GetPeakDeviceBytes(), LayersToBytes(12) + GetUnbudgetedBytes());
  EXPECT_LE(tracker.GetPeakHostBytes(), LayersToBytes(128));
  EXPECT_GT(tracker.GetPeakHostBytes(), LayersToBytes(100));
}

TEST(Resources, HostMemoryIsWithinFivePercentOfPlan) {
  for (const StatePlacement offload_mode :
       {offload_mode::kGradientOffload, offload_mode::kOptimizerOffload,
        offload_mode::kCpuUpdate}) {
    const AllocationTracker tracker;
    MlpTrainer trainer(23, MakeBudgetConfig(LayersToBytes(40)), {.offload_mode = offload_mode});
    for (int step = 0; step < 4; ++step) trainer.TrainStep();
    // Synchronize launches updates ahead of the plan, which must not evict state from the device.
    trainer.engine.Synchronize();
    EXPECT_NEAR(tracker.GetCurrentHostBytes().ToDouble() /
                    static_cast<double>(trainer.engine.plan().host_bytes),
                1, 0.05);
  }
}

TEST(Resources, ReplansAndStaysWithinBudgetIfInputsGrow) {
  const Bytes budget = LayersToBytes(80);
  const AllocationTracker tracker;
  MlpTrainer trainer(16, MakeBudgetConfig(budget));
  trainer.TrainStep(128);
  EXPECT_EQ(trainer.engine.plan().host_bytes, 0);
  for (int step = 0; step < 5; ++step) trainer.TrainStep(2048);
  const PlanReport plan = trainer.engine.plan();
  EXPECT_EQ(plan.version, 2);
  EXPECT_GT(plan.offloaded_input_bytes, 0);

  std::mt19937 generator(1);
  for (int step = 0; step < 10; ++step) {
    EXPECT_FALSE(trainer.TrainStep(1 + static_cast<int64_t>(generator() % 2048)).skipped);
    const torch::NoGradGuard no_grad;
    EXPECT_TRUE(
        std::isfinite(ComputeLoss(trainer.RunForward(1 + static_cast<int64_t>(generator() % 2048)))
                          .item<float>()));
  }
  EXPECT_LE(tracker.GetPeakDeviceBytes(), budget + GetUnbudgetedBytes());
}

TEST(Resources, ThrowsWithByteCountsIfBudgetIsTooSmall) {
  EXPECT_ERROR(MlpTrainer(4, MakeBudgetConfig(LayersToBytes(1))), "the largest chunk group takes");
  EXPECT_ERROR(MlpTrainer(16, MakeBudgetConfig(LayersToBytes(12), LayersToBytes(12))),
               "the model's state takes");
  Config no_offload_config = MakeBudgetConfig(LayersToBytes(12));
  no_offload_config.offload_optimizer = false;
  EXPECT_ERROR(MlpTrainer(16, no_offload_config), "may not be offloaded");

  MlpTrainer trainer(4, MakeBudgetConfig(LayersToBytes(12)));
  EXPECT_ERROR(trainer.TrainStep(4096), ToString(Bytes(trainer.engine.plan().device_budget)) +
                                            " is available. Activations take");
  EXPECT_FALSE(trainer.TrainStep(8).skipped);
}

TEST(Resources, MovingAverageOfEvictedWeightsStaysWithinBudget) {
  const at::Tensor average = at::zeros({GetWidth(), GetWidth()});
  const AllocationTracker tracker;
  MlpTrainer trainer(16, MakeBudgetConfig(LayersToBytes(12)));
  for (int step = 0; step < 3; ++step) {
    trainer.TrainStep();
    const torch::NoGradGuard no_grad;
    for (const torch::nn::Linear& layer : trainer.layers) {
      ASSERT_EQ(layer->weight.sizes(), average.sizes());
      average.lerp_(layer->weight.cpu(), 0.1);
    }
  }
  EXPECT_GT(average.norm().item<float>(), 0);
  EXPECT_LE(tracker.GetPeakDeviceBytes(), LayersToBytes(12) + GetUnbudgetedBytes());
}

TEST(Resources, FrozenWeightsHaveNoOptimizerStateOrWriteBack) {
  constexpr int kFrozenLayerCount = 99;
  const Bytes state_bytes = Bytes(4 * (GetWidth() + 1) * GetWidth()) * (kFrozenLayerCount + 4);
  for (const double budget : {20, 60, 300}) {
    const AllocationTracker tracker;
    const auto net = BuildNet(MakeMlpFactory(kFrozenLayerCount + 1, GetWidth()));
    for (const auto& weight : net->named_parameters()) {
      weight->set_requires_grad(weight.key().starts_with("layer0."));
    }
    // The trainable layer's optimizer state stays resident, so any device-to-host bytes beyond its
    // weights would belong to frozen weights.
    Config config = MakeBudgetConfig(LayersToBytes(budget));
    config.offload_optimizer = false;
    Engine engine(net, config);
    StepReport report;
    for (int step = 0; step < 6; ++step) {
      engine.Backward(ComputeLoss(net->forward(MakeBatch(step, 1, GetWidth()))));
      report = engine.Step();
      EXPECT_LE(report.bytes_to_host,
                budget < kFrozenLayerCount
                    ? (state_bytes / (kFrozenLayerCount + 4)).ScaleBy(1.02).count()
                    : 0)
          << "bytes_to_host exceeds the size of the trainable weights";
    }
    EXPECT_EQ(engine.plan().frozen, kFrozenLayerCount * (GetWidth() + 1) * GetWidth());
    EXPECT_EQ(report.bytes_to_device > 0, budget < kFrozenLayerCount);
    EXPECT_LE(tracker.GetCurrentDeviceBytes() + tracker.GetCurrentHostBytes(),
              state_bytes.ScaleBy(1.1))
        << budget;
    EXPECT_LE(Bytes(report.device_peak_bytes + report.host_peak_bytes), state_bytes.ScaleBy(1.1))
        << budget;
  }
}

// The rest of the resident size is LibTorch's code. The kernel maps megabytes of it at once, when a
// timing-dependent path first runs or after it has reclaimed those pages.
Bytes GetAnonymousResidentBytes() {
  int64_t total_pages = 0;
  int64_t resident_pages = 0;
  int64_t file_pages = 0;
  std::ifstream("/proc/self/statm") >> total_pages >> resident_pages >> file_pages;
  return GetPageSize() * (resident_pages - file_pages);
}

TEST(Resources, MemoryDoesNotGrowOverTwoThousandSteps) {
  const auto net = BuildNet(MakeMlpFactory());
  const EngineOptions options{.offload_mode = offload_mode::kOptimizerOffload};
  Engine engine = MakeEngine(TensorsOf(*net), MakeTestConfig(), options);
  const auto train_steps = [&](int step_count) {
    for (int step = 0; step < step_count; ++step) {
      engine.Backward(ComputeLoss(Recompute(net->forward, MakeBatch(step).requires_grad_())));
      engine.Step();
    }
    engine.Synchronize();
  };
  train_steps(200);
  const AllocationTracker tracker;
  const Bytes initial_resident_bytes = GetAnonymousResidentBytes();
  train_steps(2000);
  EXPECT_EQ(tracker.GetCurrentDeviceBytes(), Bytes());
  EXPECT_EQ(tracker.GetCurrentHostBytes(), Bytes());
  EXPECT_LT(GetAnonymousResidentBytes() - initial_resident_bytes, MiB(1));
}

int64_t CountThreads() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
}

TEST(Resources, DestroyedEnginesReleaseMemoryAndThreads) {
  MlpTrainer(8, MakeBudgetConfig(LayersToBytes(12))).TrainStep();
  const AllocationTracker tracker;
  const int64_t initial_thread_count = CountThreads();
  for (int iteration = 0; iteration < 10; ++iteration) {
    MlpTrainer trainer(8, MakeBudgetConfig(LayersToBytes(12)));
    trainer.TrainStep();
    trainer.TrainStep();
  }
  EXPECT_EQ(tracker.GetCurrentDeviceBytes(), Bytes());
  EXPECT_EQ(tracker.GetCurrentHostBytes(), Bytes());
  EXPECT_LE(CountThreads(), initial_thread_count + 1);  // /proc may list a just-joined thread.
}

TEST(Resources, InterleavedEnginesMatchSingleEngineWithinTotalBudget) {
  const auto read_master_weight = [](MlpTrainer& trainer) {
    return trainer.engine.Read(trainer.layers[0]->weight, Part::kMaster);
  };
  at::Tensor expected;
  {
    MlpTrainer trainer(8, MakeBudgetConfig(LayersToBytes(12)));
    for (int step = 0; step < 3; ++step) trainer.TrainStep();
    expected = read_master_weight(trainer);
  }
  const AllocationTracker tracker;
  MlpTrainer first(8, MakeBudgetConfig(LayersToBytes(12)));
  MlpTrainer second(8, MakeBudgetConfig(LayersToBytes(14)));
  for (int step = 0; step < 3; ++step) {
    const at::Tensor loss = ComputeLoss(first.RunForward(8));
    second.TrainStep();
    first.engine.Backward(loss);
    first.engine.Step();
  }
  EXPECT_LE(tracker.GetPeakDeviceBytes(), LayersToBytes(26) + GetUnbudgetedBytes() * 2);
  EXPECT_TRUE(read_master_weight(first).equal(expected));
  EXPECT_TRUE(read_master_weight(second).equal(expected));
}

TEST(Resources, UpdateThreadCountIsIndependentOfOpenMpThreadCount) {
  const auto count_threads_with_engine = [](std::optional<int> cpu_threads) {
    const MlpTrainer trainer(1, {.cpu_threads = cpu_threads});
    return CountThreads();
  };
  const int original_thread_count = at::get_num_threads();
  at::set_num_threads(1);  // Equivalent to OMP_NUM_THREADS=1.
  const int64_t default_thread_count = count_threads_with_engine(std::nullopt);
  at::set_num_threads(original_thread_count);
  const int expected = GetTestDevice().is_cuda() ? std::max(GetAvailableCoreCount() - 2, 1)
                                                 : GetAvailableCoreCount();
  EXPECT_EQ(default_thread_count, count_threads_with_engine(expected));
  EXPECT_EQ(default_thread_count + 1, count_threads_with_engine(expected + 1));
}

}  // namespace
}  // namespace chunktide
