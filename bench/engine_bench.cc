// Measures the engine's overhead, on models whose operators have negligible cost.

#include <ATen/TensorOperators.h>
#include <ATen/ops/ones.h>
#include <benchmark/benchmark.h>

#include "base/system.h"
#include "engine/engine_factory.h"
#include "timing.h"

namespace chunktide::bench {
namespace {

constexpr int64_t kElementCount = 1024;

// Each tensor is a separate chunk group, which maximizes the engine's overhead.
class ChainModel {
 public:
  explicit ChainModel(int64_t tensor_count) {
    for (int64_t i = 0; i < tensor_count; ++i) {
      model_.weights.emplace_back(std::to_string(i), at::ones({kElementCount}).requires_grad_());
    }
  }

  // The state is 16 bytes per element.
  Engine CreateEngine(bool offloaded) const {
    const int64_t budget =
        std::ssize(model_.weights) * kElementCount * (offloaded ? 3 : 20) + (64 << 10);
    // Fixed bandwidths, so that every size gets a comparable plan.
    return MakeEngine(model_,
                      {.device_budget = budget, .use_cuda = false, .chunk_size = kElementCount},
                      {.machine = MachineBandwidths{20e9, 20e9, 35e9, 40e9, 50e9, 800e9}});
  }

  at::Tensor ComputeLoss() const {
    at::Tensor x = at::ones({kElementCount});
    for (const auto& [name, weight] : model_.weights) x = x + weight;
    return x.square().mean();
  }
  void RunBaseline() const {
    ComputeLoss().backward();
    for (const auto& [name, weight] : model_.weights) weight.mutable_grad().reset();
  }
  double TimeStep(Engine& engine) const {
    return MeasureSeconds([&] {
      engine.Backward(ComputeLoss());
      engine.Step();
    });
  }

 private:
  ModelTensors model_;
};

struct Costs {
  double baseline;    // LibTorch's forward and backward alone.
  double first_step;  // The first step, including planning, minus `baseline`.
  double overhead;    // A later step, minus `baseline`.
};

Costs MeasureCosts(int64_t tensor_count, bool offloaded) {
  const ChainModel chain(tensor_count);
  std::vector<double> baseline(7);
  for (double& seconds : baseline) seconds = MeasureSeconds([&] { chain.RunBaseline(); });
  Engine engine = chain.CreateEngine(offloaded);
  std::vector<double> step_seconds(9);
  for (double& seconds : step_seconds) seconds = chain.TimeStep(engine);
  return {ComputeMedian(baseline), step_seconds[0] - ComputeMedian(baseline),
          ComputeMedian(step_seconds) - ComputeMedian(baseline)};
}

Costs MeasureMedianCosts(int64_t tensor_count, bool offloaded) {
  const std::array costs = {MeasureCosts(tensor_count, offloaded),
                            MeasureCosts(tensor_count, offloaded),
                            MeasureCosts(tensor_count, offloaded)};
  const auto compute_median = [&](double Costs::* field) {
    return ComputeMedian({costs[0].*field, costs[1].*field, costs[2].*field});
  };
  return {compute_median(&Costs::baseline), compute_median(&Costs::first_step),
          compute_median(&Costs::overhead)};
}

void MeasureTensorScaling(benchmark::State& state) {
  for ([[maybe_unused]] auto iteration : state) {
    const Costs small = MeasureMedianCosts(2'000, state.range(0) != 0);
    const Costs large = MeasureMedianCosts(20'000, state.range(0) != 0);
    state.counters["baseline_growth"] = large.baseline / small.baseline;
    state.counters["first_step_s"] = large.first_step;
    state.counters["first_step_growth"] = large.first_step / small.first_step;
    state.counters["overhead_us_per_tensor"] = large.overhead / 20'000 * 1e6;
    state.counters["overhead_growth"] = large.overhead / small.overhead;
  }
}
BENCHMARK(MeasureTensorScaling)
    ->ArgName("offloaded")
    ->Arg(0)
    ->Arg(1)
    ->Iterations(1)
    ->Unit(benchmark::kSecond);

void MeasureLongRunGrowth(benchmark::State& state) {
  for ([[maybe_unused]] auto iteration : state) {
    const ChainModel chain(200);
    Engine engine = chain.CreateEngine(/*offloaded=*/true);
    std::vector<double> step_seconds(2000);
    Bytes resident;
    for (size_t step = 0; step < step_seconds.size(); ++step) {
      step_seconds[step] = chain.TimeStep(engine);
      if (step == 100) resident = GetResidentMemory();
    }
    state.counters["last_to_first_500"] =
        ComputeMedian({step_seconds.end() - 500, step_seconds.end()}) /
        ComputeMedian({step_seconds.begin(), step_seconds.begin() + 500});
    state.counters["resident_growth_KiB"] = (GetResidentMemory() - resident).ToDouble() / 1024;
  }
}
BENCHMARK(MeasureLongRunGrowth)->Iterations(1)->Unit(benchmark::kSecond);

}  // namespace
}  // namespace chunktide::bench
