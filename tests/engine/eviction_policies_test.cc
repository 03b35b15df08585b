#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>

#include <set>

#include "../../docs/example/largest_first.h"
#include "base/throw.h"
#include "simulation/replay.h"
#include "support/parity.h"
#include "support/status.h"

namespace chunktide {
namespace {

// Blocks of different sizes. Those with an even index are checkpointed, and block 1 runs three
// times.
void BuildNonUniformNet(Net& net) {
  std::vector<torch::nn::Sequential> blocks;
  for (const int64_t hidden_size : {64, 256, 128, 512, 64, 320, 192, 128}) {
    blocks.push_back(net.AddLayer(
        torch::nn::Sequential(torch::nn::Linear(Net::kWidth, hidden_size), torch::nn::Tanh(),
                              torch::nn::Linear(hidden_size, Net::kWidth))));
  }
  net.forward = [=](at::Tensor x) {
    for (const int i : {0, 1, 2, 3, 1, 4, 5, 6, 1, 7}) {
      const auto block = [block = blocks[i]](const at::Tensor& input) {
        return torch::nn::Sequential(block)->forward(input);
      };
      x = x + (i % 2 == 0 ? Recompute(block, x) : block(x));
    }
    return x;
  };
}

TEST(EvictionPolicyTest, EveryPolicyGivesIdenticalWeightsAndMatchesReplayedTransfers) {
  RegisterEvictionPolicy("largest", [] { return std::make_unique<LargestFirst>(); });
  EXPECT_ERROR(RegisterEvictionPolicy("lru", {}), "already");
  at::Tensor expected;
  std::set<int64_t> distinct_h2d_bytes;
  for (const std::string& policy : EvictionPolicies()) {
    for (const int micro_batch_count : {1, 2}) {
      const TempDirectory directory;
      Config config = MakeTestConfig();
      config.eviction_policy = policy;
      config.gradient_accumulation_steps = micro_batch_count;
      config.reports = {.profile = directory.path(), .profile_steps = 6};
      const std::shared_ptr<Net> net = BuildNet(BuildNonUniformNet);
      const FaultOptions options = MakeFaultOptions(KiB(400));
      Engine engine = MakeEngine(TensorsOf(*net), config, options);
      std::vector<StepReport> measured_steps;
      for (int micro_batch = 0; micro_batch < 6 * micro_batch_count; ++micro_batch) {
        engine.Backward(ComputeLoss(net->forward(MakeBatch(micro_batch).to(engine.device()))));
        if (const StepReport report = engine.Step(); report.boundary) {
          measured_steps.push_back(report);
        }
      }

      const ReplayResult replayed =
          OrThrow(ReplayTrace(OrThrow(RecordedTrace::Read(directory / "trace.json"))));
      ASSERT_EQ(replayed.steps.size(), measured_steps.size());
      // The transfers of steps 0 and 1 depend on the weights' initial memory tier.
      for (size_t step = 2; step < measured_steps.size(); ++step) {
        EXPECT_EQ(replayed.steps[step].bytes_to_device, measured_steps[step].bytes_to_device)
            << policy << ", step " << step;
        EXPECT_EQ(replayed.steps[step].bytes_to_host, measured_steps[step].bytes_to_host)
            << policy << ", step " << step;
        EXPECT_EQ(replayed.steps[step].misses, measured_steps[step].misses)
            << policy << ", step " << step;
      }
      if (micro_batch_count > 1) continue;
      EXPECT_EQ(TraceFile(directory / "trace.json").Simulate().bytes_to_device,
                measured_steps.back().bytes_to_device);
      distinct_h2d_bytes.insert(measured_steps.back().bytes_to_device);
      const at::Tensor actual = engine.Read(net->parameters()[0], Part::kMaster);
      if (!expected.defined()) expected = actual;
      EXPECT_TRUE(actual.equal(expected)) << policy;
    }
  }
  EXPECT_GE(distinct_h2d_bytes.size(), 5)
      << "too few distinct values of bytes_to_device to distinguish the policies";
}

TEST(EvictionPolicyTest, ThrowsOnUnknownPolicyNameOrInvalidVictim) {
  struct InvalidVictimPolicy : LargestFirst {
    int64_t Victim() override { return -7; }
  };
  Config config = MakeTestConfig();
  config.eviction_policy = "invalid";
  const std::shared_ptr<Net> net = BuildNet(BuildNonUniformNet);
  EXPECT_ERROR(Engine(net, config), "There are ours, belady");

  RegisterEvictionPolicy("invalid", [] { return std::make_unique<InvalidVictimPolicy>(); });
  const FaultOptions options = MakeFaultOptions(KiB(400));
  Engine engine = MakeEngine(TensorsOf(*net), config, options);
  engine.Backward(ComputeLoss(net->forward(MakeBatch(0).to(engine.device()))));
  engine.Step();
  EXPECT_ERROR(net->forward(MakeBatch(1).to(engine.device())), "chose -7");
}

}  // namespace
}  // namespace chunktide
