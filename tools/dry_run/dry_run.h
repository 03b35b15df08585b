#pragma once

#include <functional>
#include <optional>

#include "data/masker.h"
#include "dry_run/machine_description.h"
#include "models/model.h"
#include "simulation/replay.h"

namespace chunktide::dry_run {

// Traces the model's code once on meta tensors. The production runtime then replays that trace for
// a few steps on a simulated machine.
class DryRun {
 public:
  using ModelFactory = std::function<std::unique_ptr<models::Model>(at::ScalarType)>;

  DryRun(ModelFactory model_factory, Config config, MachineDescription machine,
         std::optional<int64_t> length, int64_t max_predictions = data::kDefaultMaxPredictions);

  int64_t length() const { return length_; }

  // Records the forward and backward of `sample_count` samples, without an optimizer step.
  RecordedTrace TraceMicroBatch(int64_t sample_count) const;

  // The result includes a profile. Returns a kOutOfBudget error if the job does not fit.
  absl::StatusOr<ReplayResult> Simulate() const {
    return Simulate(TraceMicroBatch(config_.micro_batch_size));
  }
  absl::StatusOr<ReplayResult> Simulate(const RecordedTrace& micro_batch) const;

  // Returns 0 if no size fits. `fits` is whether the config's micro_batch_size fits.
  int64_t FindMaxMicroBatchSize(bool fits) const;

 private:
  bool FitsBudgets(RecordedTrace micro_batch) const;
  SimulationOptions GetSimulationOptions() const;

  const ModelFactory model_factory_;
  const Config config_;
  const MachineDescription machine_;
  int64_t length_ = 0;
  const int64_t max_predictions_;
};

}  // namespace chunktide::dry_run
