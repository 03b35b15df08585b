#include "dry_run/dry_run.h"

#include <ATen/ATen.h>

#include <numeric>

#include "base/throw.h"
#include "dry_run/meta_device_context.h"
#include "engine/engine_factory.h"
#include "engine/managed_model.h"
#include "engine/weight_layout.h"
#include "report/runtime_reports.h"

namespace chunktide::dry_run {
namespace {

// Step 1 builds the plan, step 2 allocates optimizer state, and step 3 is the first to follow a
// collective schedule.
constexpr int kStepCount = 4;
// All micro-batches after a step's second cost the same, so longer steps are extrapolated.
constexpr int kMaxMicroBatchCount = 8;

RecordedTrace RepeatMicroBatch(const RecordedTrace& micro_batch, int step_count,
                               int micro_batch_count) {
  RecordedTrace result = micro_batch;
  result.calls.clear();
  result.config.gradient_accumulation_steps = micro_batch_count;
  const auto save_count =
      std::ranges::count(micro_batch.calls, RecordedCall::Type::kSaveInput, &RecordedCall::type);
  for (int64_t i = 0; i < int64_t{step_count} * micro_batch_count; ++i) {
    for (RecordedCall call : micro_batch.calls) {
      if (!call.HasTensorId()) call.id += i * save_count;
      result.calls.push_back(call);
    }
    const Bytes live_bytes = micro_batch.calls.back().activations;
    if ((i + 1) % micro_batch_count == 0) {
      result.calls.push_back({.type = RecordedCall::Type::kStep,
                              .activations = live_bytes,
                              .peak_activations = live_bytes});
    }
  }
  return result;
}

}  // namespace

DryRun::DryRun(ModelFactory model_factory, Config config, MachineDescription machine,
               std::optional<int64_t> length, int64_t max_predictions)
    : model_factory_(std::move(model_factory)),
      config_(std::move(config)),
      machine_(std::move(machine)),
      max_predictions_(max_predictions) {
  const std::unique_ptr<models::Model> model = model_factory_(at::kFloat);
  length_ = length.value_or(model->GetDefaultLength());
  if (length_ > model->max_length()) {
    throw Error(c10::str("--max_seq_length is ", length_, ", but the model has only ",
                         model->max_length(), " positions"));
  }
}

RecordedTrace DryRun::TraceMicroBatch(int64_t sample_count) const {
  std::unique_ptr<models::Model> model = model_factory_(ToScalarType(config_.precision));
  Config tracing_config;
  tracing_config.precision = config_.precision;
  const EngineOptions options{.machine = machine_.bandwidths,
                              .device_context = MakeMetaDeviceContext(machine_)};
  Engine engine = MakeEngine(model->GetTensors(), tracing_config, options);
  const std::shared_ptr<ManagedModel> managed_model =
      ManagedModel::FromTensor(model->weights().front().tensor);
  StartProfile(managed_model->runtime());
  // The engine skips restoring parameters that have no other owner, so this is destroyed first.
  const std::unique_ptr<models::Model> owner = std::move(model);

  const auto make_indices = [&](int64_t column_count) {
    return at::empty({sample_count, column_count}, at::TensorOptions(at::kLong).device(at::kMeta));
  };
  const int64_t prediction_count =
      owner->is_masked_lm()
          ? data::Masker{.max_predictions = max_predictions_}.GetMaxPredictionCount(length_)
          : length_;
  engine.Backward(owner->ComputeLoss(
      {.tokens = make_indices(length_),
       .targets = make_indices(prediction_count),
       .masked_positions = owner->is_masked_lm() ? make_indices(prediction_count) : at::Tensor()},
      /*training=*/true));

  RecordedTrace micro_batch = OrThrow(TakeProfile(managed_model->runtime())).recorded_trace;
  micro_batch.config = config_;
  micro_batch.config.gradient_precision = config_.GradientPrecision();
  micro_batch.device_capacity = machine_.device_capacity;
  micro_batch.host_capacity = machine_.host_capacity;
  return micro_batch;
}

SimulationOptions DryRun::GetSimulationOptions() const {
  return {.ranks = config_.distribution.ranks};
}

absl::StatusOr<ReplayResult> DryRun::Simulate(const RecordedTrace& micro_batch) const {
  const int micro_batch_count = config_.gradient_accumulation_steps;
  CT_ASSIGN_OR_RETURN(
      ReplayResult result,
      ReplayTrace(RepeatMicroBatch(micro_batch, kStepCount,
                                   std::min(micro_batch_count, kMaxMicroBatchCount)),
                  GetSimulationOptions(), /*record_profile=*/true));
  if (micro_batch_count <= kMaxMicroBatchCount) return result;
  CT_ASSIGN_OR_RETURN(
      const ReplayResult shorter,
      ReplayTrace(RepeatMicroBatch(micro_batch, kStepCount, kMaxMicroBatchCount - 1),
                  GetSimulationOptions()));
  const auto extrapolate = [&](auto Simulation::* field) {
    result.last_step.*field += (result.last_step.*field - shorter.last_step.*field) *
                               (micro_batch_count - kMaxMicroBatchCount);
  };
  for (const auto field :
       {&Simulation::bytes_to_device, &Simulation::bytes_to_host, &Simulation::bytes_to_ranks}) {
    extrapolate(field);
  }
  for (const auto field : {&Simulation::step_seconds, &Simulation::stall_seconds}) {
    extrapolate(field);
  }
  return result;
}

bool DryRun::FitsBudgets(RecordedTrace micro_batch) const {
  micro_batch.config.keep_regions = false;  // Retained activations never affect the fit.
  const absl::Status status =
      ReplayTrace(
          RepeatMicroBatch(micro_batch, 2, std::min(config_.gradient_accumulation_steps, 2)),
          GetSimulationOptions())
          .status();
  if (!IsOutOfBudget(status)) OrThrow(status);
  return status.ok();
}

int64_t DryRun::FindMaxMicroBatchSize(bool fits) const {
  int64_t low = fits ? config_.micro_batch_size : 0;
  int64_t high = config_.micro_batch_size;  // The smallest size known not to fit.
  const auto get_peak_bytes = [](const RecordedTrace& micro_batch) {
    return std::ranges::max(micro_batch.calls, {}, &RecordedCall::peak_activations)
        .peak_activations;
  };
  if (fits) {
    // The activation peak alone gives an upper bound.
    for (high *= 2; get_peak_bytes(TraceMicroBatch(high)) <= machine_.device_capacity;) high *= 4;
  }
  while (high - low > 1) {
    const int64_t middle = std::midpoint(low, high);
    const RecordedTrace micro_batch = TraceMicroBatch(middle);
    if (get_peak_bytes(micro_batch) <= machine_.device_capacity && FitsBudgets(micro_batch)) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

}  // namespace chunktide::dry_run
