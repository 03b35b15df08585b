// Steps of large models on described machines. Every figure is simulated: the model is traced on
// meta tensors, and the production runtime and planner replay the trace.

#include <functional>
#include <iostream>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "adapted_decoder.h"
#include "base/throw.h"
#include "dry_run/dry_run.h"
#include "models/presets.h"

namespace chunktide::bench {
namespace {

using dry_run::DryRun;

// The h100 preset is the slower of two machines that were measured. This is the faster.
constexpr MachineBandwidths kFastHost{49e9, 54e9, 62e9, 143e9, 153e9, 2990e9, 133e9};
// The same GPU with 8 cores, of which 6 run updates, and an older interconnect. These bandwidths
// are assumed.
constexpr MachineBandwidths kPcie4{24e9, 24e9, 40e9, 45e9, 60e9, 2990e9, 42e9};
constexpr MachineBandwidths kPcie3{12e9, 12e9, 20e9, 35e9, 45e9, 2990e9, 33e9};

struct Workload {
  std::string name;
  DryRun::ModelFactory model;
  int64_t batch_size = 4;
  Config config = {.precision = Precision::kBf16};
  std::optional<MachineBandwidths> bandwidths;
  int64_t length = 2048;
};

DryRun::ModelFactory MakeLlamaFactory(const char* preset,
                                      const std::map<std::string, int>& changes = {}) {
  Json::Value json =
      models::FindPreset(preset).value().json();  // NOLINT(bugprone-unchecked-optional-access)
  for (const auto& [key, value] : changes) json[key] = value;
  return std::bind_front(&models::Model::Create, models::ModelConfig(json, preset));
}

DryRun::ModelFactory MakeAdaptedFactory(AdaptedDecoder::Shape shape) {
  return [shape](at::ScalarType type) { return std::make_unique<AdaptedDecoder>(shape, type); };
}

Config MakeBudgetConfig(int64_t gib) {
  return {.precision = Precision::kBf16, .device_budget = GiB(gib).count()};
}

std::vector<Workload> MakeWorkloads() {
  std::vector<Workload> workloads = {
      {"6.7B, 4k tokens", MakeLlamaFactory("llama-7b"), 2},
      {"6.7B", MakeLlamaFactory("llama-7b")},
      {"6.7B, 16k tokens", MakeLlamaFactory("llama-7b"), 8},
      {"3.4B in 8 GiB", MakeLlamaFactory("llama-3b"), 4, MakeBudgetConfig(8)},
      {"13B", MakeLlamaFactory("llama-13b")}};
  const std::vector<Workload> base_workloads = workloads;
  for (const auto& [name, bandwidths] :
       {std::pair("fast host", kFastHost), std::pair("PCIe 4", kPcie4),
        std::pair("PCIe 3", kPcie3)}) {
    for (const size_t i : {1, 3, 4}) {
      Workload& workload = workloads.emplace_back(base_workloads[i]);
      workload.name += absl::StrFormat(", %s", name);
      workload.bandwidths = bandwidths;
    }
  }
  const auto qwen = MakeLlamaFactory("llama-7b", {{"vocab_size", 152064},
                                                  {"hidden_size", 3584},
                                                  {"intermediate_size", 18944},
                                                  {"num_hidden_layers", 28},
                                                  {"num_attention_heads", 28},
                                                  {"num_key_value_heads", 4}});
  const auto lora = MakeAdaptedFactory(
      {.hidden_size = 5120, .intermediate_size = 13824, .layer_count = 40, .adapter_rank = 16});
  workloads.insert(
      workloads.end(),
      {{"3.4B", MakeLlamaFactory("llama-3b")},
       {"6.7B, fp16", MakeLlamaFactory("llama-7b"), 4, {.precision = Precision::kFp16}},
       {"6.7B, accumulating 8",
        MakeLlamaFactory("llama-7b"),
        4,
        {.precision = Precision::kBf16, .gradient_accumulation_steps = 8}},
       {"6.7B in 24 GiB", MakeLlamaFactory("llama-7b"), 4, MakeBudgetConfig(24)},
       {"13B LoRA", lora},
       {"13B LoRA in 16 GiB", lora, 4, MakeBudgetConfig(16)},
       {"7.2B, 2 of 8 experts",
        MakeAdaptedFactory(
            {.hidden_size = 2048, .intermediate_size = 5632, .layer_count = 24, .expert_count = 8}),
        8},
       {"7.6B Qwen2 shape, 3 x 3072",
        qwen,
        3,
        {.precision = Precision::kBf16},
        std::nullopt,
        3072}});
  return workloads;
}

class WorkloadSimulator {
 public:
  explicit WorkloadSimulator(const Workload& workload)
      : dry_run_(CreateDryRun(workload)),
        micro_batch_(dry_run_.TraceMicroBatch(workload.batch_size)) {
    for (const RecordedCall& call : micro_batch_.calls) {
      floor_seconds_ += static_cast<double>(call.nanoseconds) / 1e9;
    }
    floor_seconds_ *= workload.config.gradient_accumulation_steps;
  }

  // Forward and backward alone, with every layer recomputed.
  double floor_seconds() const { return floor_seconds_; }

  absl::StatusOr<ReplayResult> Simulate(bool keep_regions, const char* policy = "") {
    micro_batch_.config.keep_regions = keep_regions;
    micro_batch_.config.eviction_policy = policy;
    return dry_run_.Simulate(micro_batch_);
  }

 private:
  static DryRun CreateDryRun(const Workload& workload) {
    dry_run::MachineDescription machine = dry_run::FindMachine("h100", workload.config);
    machine.bandwidths = workload.bandwidths.value_or(machine.bandwidths);
    return {workload.model, workload.config, machine, workload.length};
  }

  const DryRun dry_run_;
  RecordedTrace micro_batch_;
  double floor_seconds_ = 0;
};

double CountTrainableParameters(const PlanReport& plan) {
  return static_cast<double>(plan.resident + plan.parked + plan.streamed + plan.cpu);
}

void PrintRow(const Workload& workload) {
  WorkloadSimulator simulator(workload);
  const ReplayResult recomputing = OrThrow(simulator.Simulate(/*keep_regions=*/false));
  const ReplayResult retaining = OrThrow(simulator.Simulate(/*keep_regions=*/true));
  const absl::StatusOr<ReplayResult> on_demand =
      simulator.Simulate(/*keep_regions=*/false, "belady");
  const double step = recomputing.last_step.step_seconds;
  absl::PrintF(
      "%-28s %6.2f %6.2f %7.0f%% %8.1f %+8.1f%% %8.0f%% %10s %9.2f %3d/%d %8.1f\n", workload.name,
      simulator.floor_seconds(), step, 100 * simulator.floor_seconds() / step,
      Bytes(recomputing.steps.back().host_peak_bytes).ToDouble() / GiB(1).ToDouble(),
      100 * (recomputing.plan.predicted_step_seconds / step - 1),
      100 * static_cast<double>(recomputing.plan.split) /
          CountTrainableParameters(recomputing.plan),
      on_demand.ok() ? absl::StrFormat("%.2f", on_demand->last_step.step_seconds) : "no fit",
      retaining.last_step.step_seconds, retaining.plan.kept_regions, retaining.plan.regions,
      Bytes(retaining.steps.back().host_peak_bytes).ToDouble() / GiB(1).ToDouble());
}

void PrintLargestModel(std::optional<int64_t> host_budget) {
  std::string largest = "none";
  for (int layer_count = 40;; ++layer_count) {
    WorkloadSimulator simulator(
        {.model = MakeLlamaFactory("llama-13b", {{"num_hidden_layers", layer_count}}),
         .config = {.precision = Precision::kBf16, .host_budget = host_budget}});
    const absl::StatusOr<ReplayResult> result = simulator.Simulate(/*keep_regions=*/false);
    if (!result.ok() || result->last_step.step_seconds > 3 * simulator.floor_seconds()) break;
    const PlanReport& plan = result->plan;
    largest =
        absl::StrFormat("%.2fB with a host budget of %s, in %.2f s over a floor of %.2f s",
                        CountTrainableParameters(plan) / 1e9, ToString(Bytes(plan.host_budget)),
                        result->last_step.step_seconds, simulator.floor_seconds());
  }
  absl::PrintF("The largest model with 13B's hidden_size, within three times its floor: %s\n",
               largest);
}

void RunBenchmark(const std::string& name_filter) {
  absl::PrintF("%-28s %6s %6s %8s %8s %9s %9s %10s %9s %6s %8s\n", "Simulated, in seconds", "floor",
               "step", "of floor", "host GiB", "predicted", "two-phase", "on demand", "retaining",
               "layers", "host GiB");
  for (const Workload& workload : MakeWorkloads()) {
    if (absl::StrContains(workload.name, name_filter)) PrintRow(workload);
  }
  if (!absl::StrContains("largest", name_filter)) return;
  PrintLargestModel(std::nullopt);
  PrintLargestModel(GiB(120).count());
}

}  // namespace
}  // namespace chunktide::bench

// The optional argument selects the rows whose names contain it.
int main(int argc, char** argv) try {
  chunktide::bench::RunBenchmark(argc > 1 ? argv[1] : "");
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
