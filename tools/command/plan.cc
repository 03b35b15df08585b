#include "command/plan.h"

#include <functional>
#include <iostream>

#include "absl/strings/str_format.h"
#include "base/json.h"
#include "base/throw.h"
#include "command/console.h"
#include "dry_run/dry_run.h"
#include "models/model_directory.h"

namespace chunktide::command {
namespace {

Json::Value BuildJsonReport(const ReplayResult& result, int64_t token_count) {
  const StepReport& step = result.steps.back();
  Json::Value json;
  for (const auto& [key, count] : std::map<std::string, int64_t>{{"resident", result.plan.resident},
                                                                 {"parked", result.plan.parked},
                                                                 {"streamed", result.plan.streamed},
                                                                 {"cpu", result.plan.cpu},
                                                                 {"split", result.plan.split},
                                                                 {"cached", result.plan.cached}}) {
    json["parameters"][key] = count;
  }
  json["kept_regions"] = result.plan.kept_regions;
  json["device_budget"] = result.plan.device_budget;
  json["host_budget"] = result.plan.host_budget;
  json["activation_bytes"] = result.plan.activation_bytes;
  json["device_peak_bytes"] = step.device_peak_bytes;
  json["host_peak_bytes"] = step.host_peak_bytes;
  json["bytes_to_device"] = result.last_step.bytes_to_device;
  json["bytes_to_host"] = result.last_step.bytes_to_host;
  json["bytes_to_ranks"] = result.last_step.bytes_to_ranks;
  json["step_s"] = result.last_step.step_seconds;
  json["stall_s"] = result.last_step.stall_seconds;
  json["tokens_per_s"] = static_cast<double>(token_count) / result.last_step.step_seconds;
  return json;
}

void PrintReport(const ReplayResult& result, const Json::Value& json, const Diagnosis& diagnosis) {
  PlanReport plan = result.plan;
  plan.predicted_step_seconds = 0;  // The replay's estimate is more accurate.
  const auto format_size = [&](const char* key) { return ToString(Bytes(json[key].asInt64())); };
  absl::PrintF("The job fits.\n%sPeak memory: %s on the device, %s on the host.\n", plan.ToString(),
               format_size("device_peak_bytes"), format_size("host_peak_bytes"));
  absl::PrintF(
      "Predicted step: %.3f s, of which %.3f s stalled (%.0f tokens/s).\nThe step is limited by "
      "%s.\n",
      json["step_s"].asDouble(), json["stall_s"].asDouble(), json["tokens_per_s"].asDouble(),
      diagnosis.bottleneck);
  for (const std::string& advice : diagnosis.advice) absl::PrintF("  %s\n", advice);
}

}  // namespace

bool RunPlanCommand(const PlanOptions& options) {
  const WorkloadOptions& workload = options.workload;
  const Config config = workload.ReadConfig(1);
  for (const std::string& warning : config.warnings) PrintWarning(warning);
  const models::ModelDirectory model_directory(workload.model, /*read_weights=*/false);
  const dry_run::MachineDescription machine = dry_run::FindMachine(options.machine, config);
  for (const std::string& warning : machine.warnings) PrintWarning(warning);
  const dry_run::DryRun dry_run(std::bind_front(&models::Model::Create, model_directory.config()),
                                config, machine, workload.max_seq_length,
                                workload.max_predictions.value_or(data::kDefaultMaxPredictions));
  const int64_t batch_size = config.GetTrainBatchSize();
  if (!options.json) {
    absl::PrintF("Dry run of %s, %d x %d tokens per step in micro-batches of %d, on %s machine\n",
                 workload.model, batch_size, dry_run.length(), config.micro_batch_size,
                 options.machine == "this" ? "this" : "a described");
  }

  const absl::StatusOr<ReplayResult> result = dry_run.Simulate();
  if (!IsOutOfBudget(result.status())) OrThrow(result.status());
  Json::Value json;
  if (result.ok() && result->profile) {
    const Diagnosis diagnosis = DiagnoseProfile(*result->profile);
    json = BuildJsonReport(*result, batch_size * dry_run.length());
    json["limit"] = diagnosis.bottleneck;
    if (!options.json) PrintReport(*result, json, diagnosis);
    if (!options.profile_directory.empty()) {
      OrThrow(WriteProfile(*result->profile, options.profile_directory));
    }
  } else {
    json["reason"] = std::string(result.status().message());
    if (!options.json) absl::PrintF("The job does not fit: %s.\n", json["reason"].asString());
  }
  std::fflush(stdout);

  json["fits"] = result.ok();
  const int64_t max_micro_batch_size = dry_run.FindMaxMicroBatchSize(result.ok());
  json["largest_micro_batch"] = max_micro_batch_size;
  if (options.json) {
    std::cout << ToJson(json, /*indent=*/true) << '\n';
  } else {
    std::cout << (max_micro_batch_size == 0
                      ? "No micro-batch size fits.\n"
                      : absl::StrFormat("The largest micro-batch size that fits is %d.\n",
                                        max_micro_batch_size));
  }
  return result.ok();
}

}  // namespace chunktide::command
