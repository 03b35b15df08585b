// The effect of each of PatrickStar's memory ratios and boolean options.

#include <torch/nn/modules/embedding.h>

#include "base/system.h"
#include "support/parity.h"

namespace chunktide {
namespace {

constexpr int kLayerCount = 16;
constexpr int64_t kWidth = 256;
constexpr int64_t kParameterCount = kLayerCount * (kWidth + 1) * kWidth;

Config MakeMemTracerConfig(const std::string& json_entries) {
  return Config::FromJson(R"({"client": {"mem_tracer": {)" + json_entries + "}}}");
}

struct TrainingResult {
  std::vector<StepReport> steps;
  PlanReport plan;
};

// The default device capacity is twice the model state, which is 16 bytes per parameter.
TrainingResult TrainModel(const Config& config,
                          const EngineOptions& options = {
                              .device_capacity = Bytes(32 * kParameterCount)}) {
  const auto net = BuildNet(MakeMlpFactory(kLayerCount, kWidth));
  Engine engine = MakeEngine(TensorsOf(*net), config, options);
  TrainingResult result;
  for (int step = 0; step < 3; ++step) {
    engine.Backward(ComputeLoss(net->forward(MakeBatch(step, 1, kWidth).to(at::kHalf))));
    result.steps.push_back(engine.Step());
  }
  result.plan = engine.plan();
  return result;
}

// Skipped on a GPU, where the CUDA libraries' workspaces are larger than these models.
class PatrickStarOptionsTest : public ::testing::Test {
 protected:
  void SetUp() override { SKIP_ON_GPU(); }
};

TEST_F(PatrickStarOptionsTest, StateThatFitsIsResidentByDefault) {
  const TrainingResult result = TrainModel(MakeMemTracerConfig(""));
  EXPECT_EQ(result.plan.resident, kParameterCount);
  EXPECT_EQ(result.steps[0].bytes_to_host, 0);
  EXPECT_EQ(result.steps[1].bytes_to_device, 0);
}

TEST_F(PatrickStarOptionsTest, DefaultChunkSizeCountsElements) {
  EXPECT_EQ(TrainModel(Config::FromJson(R"({"default_chunk_size": 131072})")).plan.chunk_size,
            131072);
}

TEST_F(PatrickStarOptionsTest, UpdatesOnCpuIfHybridAdamIsDisabled) {
  const TrainingResult result = TrainModel(
      Config::FromJson(R"({"client": {}, "optimizer": {"params": {"use_hybrid_adam": false}}})"));
  EXPECT_EQ(result.plan.cpu, kParameterCount);
  EXPECT_EQ(result.steps[2].bytes_to_host, 2 * kParameterCount);
}

TEST_F(PatrickStarOptionsTest, OverallMemRatiosSetBudgets) {
  const PlanReport plan =
      TrainModel(
          MakeMemTracerConfig(R"("overall_gpu_mem_ratio": 0.01, "overall_cpu_mem_ratio": 0.02)"),
          {})
          .plan;
  EXPECT_EQ(plan.device_budget, (GetTotalMemory() / 2).ScaleBy(0.01).count());
  EXPECT_EQ(plan.host_budget, (GetTotalMemory() / 2).ScaleBy(0.02).count());
}

TEST_F(PatrickStarOptionsTest, WarmupRatioAppliesAfterWarmupOnlyWithStaticPartition) {
  const auto chunk_limit_bytes = static_cast<int64_t>(0.03 * 32 * kParameterCount);
  const std::string ratio_entry = R"("warmup_gpu_chunk_mem_ratio": 0.03)";
  const TrainingResult static_partition =
      TrainModel(MakeMemTracerConfig(ratio_entry + R"(, "with_static_partition": true)"));
  for (const StepReport& step : static_partition.steps) {
    EXPECT_LE(step.device_peak_bytes, chunk_limit_bytes + static_partition.plan.activation_bytes);
  }

  // Without with_static_partition, chunks are evicted only during the warm-up step.
  const TrainingResult dynamic_partition = TrainModel(MakeMemTracerConfig(ratio_entry));
  EXPECT_GE(dynamic_partition.steps[0].bytes_to_host, 2 * kParameterCount);
  EXPECT_EQ(dynamic_partition.plan.resident, kParameterCount);
  EXPECT_EQ(dynamic_partition.steps[2].bytes_to_device, 0);
}

TEST_F(PatrickStarOptionsTest, MarginUseRatioLimitsOptimizerStateOnDevice) {
  // Weights use 2 of the 32 bytes per parameter. margin_use_ratio allows 0.2 * 30 = 6 bytes, which
  // is half of the 12 bytes of optimizer state.
  const PlanReport plan = TrainModel(MakeMemTracerConfig(R"("margin_use_ratio": 0.2)"),
                                     {.machine = MachineBandwidths{1e8, 1e8, 2e8, 1e8, 3e8, 1e12},
                                      .device_capacity = Bytes(32 * kParameterCount)})
                              .plan;
  EXPECT_THAT(plan.resident + plan.parked, ::testing::AllOf(::testing::Gt(0.4 * kParameterCount),
                                                            ::testing::Le(0.5 * kParameterCount)));
}

TEST_F(PatrickStarOptionsTest, AsyncMemMonitorRecordsPeaksBetweenTraceEvents) {
  const auto net = BuildNet(MakeMlpFactory(1));
  Engine engine(net, MakeMemTracerConfig(R"("use_async_mem_monitor": true)"));
  const at::Tensor loss = ComputeLoss(net->forward(MakeBatch(1).to(at::kHalf)));
  at::empty({1 << 20}, at::kByte);
  engine.Backward(loss);
  EXPECT_GT(engine.plan().activation_bytes, 1 << 20);
}

TEST_F(PatrickStarOptionsTest, CopiesAreSynchronousIfAsyncMoveIsDisabled) {
  // The call that submits a failing copy throws only if it waits for the copy.
  const auto net = BuildNet(MakeMlpFactory(1));
  const FaultOptions options = MakeFaultOptions(std::nullopt, offload_mode::kGradientOffload);
  Engine engine =
      MakeEngine(TensorsOf(*net),
                 Config::FromJson(R"({"client": {"opts": {"with_async_move": false}}})"), options);
  engine.Backward(ComputeLoss(net->forward(MakeBatch(1).to(at::kHalf))));
  options.faults->SetOptions({.job_failure_rate = 1});
  engine.Step();
  EXPECT_ERROR(engine.GradientNorm(), "injected job failure");
}

constexpr int64_t kEmbeddingRowCount = 5000;

NetFactory MakeEmbeddingNetFactory(bool is_tied, int64_t row_count) {
  return [=](Net& net) {
    auto embedding = net.AddLayer(
        torch::nn::Embedding(torch::nn::EmbeddingOptions(row_count, Net::kWidth).padding_idx(6)));
    MakeMlpFactory(4)(net);
    net.forward = [=, mlp = net.forward](const at::Tensor& x) mutable {
      // Some indices repeat, and one is padding_idx.
      const at::Tensor hidden = mlp(embedding(x.slice(1, 0, 5).argmax(1) * (row_count / 4 - 1)) +
                                    embedding(at::full({1}, 6, x.options().dtype(at::kLong))));
      return is_tied ? at::linear(hidden, embedding->weight) : hidden;
    };
  };
}

TEST_F(PatrickStarOptionsTest, CpuEmbeddingTransfersOnlyAccessedRows) {
  const auto net = BuildNet(MakeEmbeddingNetFactory(false, kEmbeddingRowCount));
  Engine engine(net, Config::FromJson(R"({"use_cpu_embedding": true})"));
  for (int step = 0; step < 3; ++step) {
    engine.Backward(ComputeLoss(net->forward(MakeBatch(step).to(at::kHalf))));
    const StepReport report = engine.Step();
    for (const int64_t transferred_bytes : {report.bytes_to_device, report.bytes_to_host}) {
      EXPECT_THAT(transferred_bytes,
                  ::testing::AllOf(::testing::Gt(0), ::testing::Le(5 * 2 * Net::kWidth)));
    }
    EXPECT_LT(report.device_peak_bytes, 2 * kEmbeddingRowCount * Net::kWidth);
  }
  EXPECT_EQ(engine.plan().cpu, kEmbeddingRowCount * Net::kWidth);
  EXPECT_ERROR(at::embedding(net->parameters()[0], at::full({1}, kEmbeddingRowCount, at::kLong)),
               "the index 5000 is outside layer0.weight");
}

TEST(CpuEmbeddings, TiedAndUntiedWeightsMatchReference) {
  for (const auto& [is_tied, row_count] : {std::pair(false, 20'000), std::pair(true, 32)}) {
    ExpectParity({.net_factory = MakeEmbeddingNetFactory(is_tied, row_count),
                  .micro_batch_count = is_tied ? 1 : 2,
                  .configure = [](Config& config) { config.placement.cpu_embeddings = true; }});
  }
}

}  // namespace
}  // namespace chunktide
