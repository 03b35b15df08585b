// Measures each eviction policy's decision time, and its traffic on traces that are recorded from
// real models at startup. Also measures the overhead of profiling.
#include <ATen/ATen.h>
#include <benchmark/benchmark.h>

#include <random>

#include "base/throw.h"
#include "chunk/policies.h"
#include "engine/engine_factory.h"
#include "engine/managed_model.h"
#include "models/model_directory.h"
#include "report/runtime_reports.h"
#include "simulation/replay.h"
#include "support/recorded_traces.h"
#include "timing.h"

namespace chunktide::bench {
namespace {

constexpr std::array kFamilies = {"dense", "shared", "experts"};
constexpr int64_t kHiddenSize = 512;
constexpr int kMatrixCount = 40;

// Each iteration evicts one candidate, inserts one, and accesses one resident candidate.
void MeasureDecisions(benchmark::State& state, const std::string& name) {
  const std::unique_ptr<EvictionPolicy> policy = OrThrow(MakeEvictionPolicy(name));
  std::mt19937_64 random(1);
  std::vector<EvictionPolicy::Candidate> candidates(state.range());
  int64_t now = 0;
  const auto access_candidate = [&](int64_t id, bool is_inserted) {
    EvictionPolicy::Candidate& candidate = candidates[id];
    if (now++ >= state.range()) policy->Remove(candidate);
    candidate = {id,
                 1,
                 is_inserted ? now : candidate.arrived,
                 now,
                 now + static_cast<int64_t>(random() % candidates.size()),
                 is_inserted ? 1 : candidate.uses + 1};
    policy->Add(candidate);
  };
  for (int64_t id = 0; id < state.range(); ++id) access_candidate(id, true);
  for ([[maybe_unused]] const auto iteration : state) {
    access_candidate(policy->Victim(), true);
    access_candidate(static_cast<int64_t>(random() % candidates.size()), false);
  }
  state.SetComplexityN(state.range());
}

RecordedTrace RecordTrace(ModelFamily family) {
  ModelTensors model;
  for (int i = 0; i < kMatrixCount; ++i) {
    model.weights.emplace_back(std::to_string(i),
                               (at::randn({kHiddenSize, kHiddenSize}) / 32).requires_grad_());
  }
  Engine engine(model, Config());
  Runtime& runtime = ManagedModel::FromTensor(model.weights[0].second)->runtime();
  StartProfile(runtime);
  for (int step = 0; step < 24; ++step) {
    at::Tensor x = at::randn({16, kHiddenSize}, engine.device());
    const auto apply_layer = [&](int64_t i) { x = x + x.matmul(model.weights[i].second).tanh(); };
    for (int64_t block = 0; block < kMatrixCount; block += 10) {
      for (int i = 0; i < std::array{10, 30, 2}[static_cast<size_t>(family)]; ++i) {
        apply_layer(block + i % 10);
      }
      if (family != ModelFamily::kExperts) continue;
      const at::Tensor selected_experts =
          std::get<0>(std::get<1>(x[0].slice(0, 0, 8).topk(3)).sort());
      for (int i = 0; i < 3; ++i) apply_layer(block + 2 + selected_experts[i].item<int64_t>());
    }
    engine.Backward(x.square().mean());
    engine.Step();
  }
  return OrThrow(TakeProfile(runtime)).recorded_trace;
}

// The reported time is the replay's wall time. The counters are simulated, with device capacity for
// a third of the weights.
void MeasureTraffic(benchmark::State& state, ModelFamily family, const std::string& policy) {
  static std::map<ModelFamily, RecordedTrace> traces;
  if (!traces.contains(family)) traces[family] = RecordTrace(family);
  ReplayResult result;
  for ([[maybe_unused]] const auto iteration : state) {
    result = OrThrow(ReplayTrace(
        traces[family], {policy, 4 * kHiddenSize * kHiddenSize * (kMatrixCount / 3 + 12)}));
  }
  const auto compute_mean = [&](int64_t StepReport::* field) {
    std::vector<double> values;
    values.reserve(result.steps.size());
    for (const StepReport& step : result.steps) values.push_back(static_cast<double>(step.*field));
    return ComputeSteadyStateMean(values);
  };
  state.counters["to_device"] = compute_mean(&StepReport::bytes_to_device);
  state.counters["to_host"] = compute_mean(&StepReport::bytes_to_host);
  state.counters["misses"] = compute_mean(&StepReport::misses);
  state.counters["step_s"] = ComputeSteadyStateMean(result.step_seconds);
}

// The planner's step time divided by that of the best other policy, on synthetic traces with an
// H100's bandwidths. No test uses these seeds.
void ComparePlannerWithPolicies(benchmark::State& state) {
  std::vector<double> ratios;
  for (uint64_t seed = 1000; state.KeepRunning(); ++seed) {
    const RecordedTrace trace = MakeRandomTrace(static_cast<ModelFamily>(state.range()), seed);
    std::vector<double> steps;
    for (const std::string& policy : EvictionPolicies()) {
      steps.push_back(ComputeSteadyStateMean(
          OrThrow(ReplayTrace(trace, {policy, ChooseDeviceBudget(trace, seed)})).step_seconds));
    }
    ratios.push_back(steps[0] / *std::min_element(steps.begin() + 1, steps.end()));
  }
  state.SetLabel(kFamilies[state.range()]);
  state.counters["median"] = ComputeMedian(ratios);
  state.counters["worst"] = std::ranges::max(ratios);
}
BENCHMARK(ComparePlannerWithPolicies)
    ->DenseRange(0, 2)
    ->Iterations(100)
    ->Unit(benchmark::kMillisecond);

// Alternates between a profiled and an unprofiled engine, on llama-tiny with a budget of half its
// state.
void MeasureProfilingOverhead(benchmark::State& state) {
  std::array<std::unique_ptr<models::Model>, 2> models;
  std::vector<Engine> engines;
  for (const bool profile : {false, true}) {
    auto& model = models[engines.size()] =
        models::Model::Create(models::ModelDirectory("llama-tiny").config(), at::kFloat);
    engines.push_back(MakeEngine(model->GetTensors(),
                                 {.device_budget = MiB(26).count(), .use_cuda = false},
                                 {.machine = kH100Bandwidths}));
    if (profile) StartProfile(ManagedModel::FromTensor(model->weights().front().tensor)->runtime());
    model->InitializeWeights();
  }
  const auto batch = models::Batch::MakeCausal(at::randint(256, {4, state.range()}, at::kLong));
  std::vector<double> ratios;
  for ([[maybe_unused]] const auto iteration : state) {
    std::array<double, 2> seconds{};
    for (const size_t i : {ratios.size() % 2, 1 - ratios.size() % 2}) {
      seconds[i] = MeasureSeconds([&] {
        engines[i].Backward(models[i]->ComputeLoss(batch, /*training=*/true));
        engines[i].Step();
        engines[i].Synchronize();
      });
    }
    ratios.push_back(seconds[1] / seconds[0]);
  }
  state.counters["profiled/plain"] = ComputeMedian(ratios);
}
BENCHMARK(MeasureProfilingOverhead)
    ->Arg(8)
    ->Arg(128)
    ->Iterations(100)
    ->Unit(benchmark::kMillisecond);

void RegisterPolicies() {
  for (const std::string& policy : EvictionPolicies()) {
    // The planner makes no online decisions. parts_bench measures ChunkManager's default eviction
    // order.
    if (policy != kPlannerPolicy) {
      benchmark::RegisterBenchmark(("MeasureDecisions/" + policy).c_str(), MeasureDecisions, policy)
          ->RangeMultiplier(10)
          ->Range(100, 100'000)
          ->Complexity();
    }
    for (size_t family = 0; family < kFamilies.size(); ++family) {
      benchmark::RegisterBenchmark(
          c10::str("MeasureTraffic/", kFamilies[family], "/", policy).c_str(), MeasureTraffic,
          static_cast<ModelFamily>(family), policy)
          ->Unit(benchmark::kMillisecond);
    }
  }
}

}  // namespace
}  // namespace chunktide::bench

int main(int argc, char** argv) {
  chunktide::bench::RegisterPolicies();
  benchmark::Initialize(&argc, argv);
  benchmark::RunSpecifiedBenchmarks();
}
