#pragma once

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "chunktide/report.h"
#include "chunktide/simulate.h"
#include "report/profile.h"

namespace chunktide {

struct ReplayResult {
  std::vector<StepReport> steps;
  std::vector<double> step_seconds;
  Simulation last_step;
  PlanReport plan;
  std::optional<Profile> profile;  // Set if `record_profile`.
};

// Makes the trace's calls to a Runtime on a SimulatedBackend.
absl::StatusOr<ReplayResult> ReplayTrace(const RecordedTrace& trace,
                                         const SimulationOptions& options = {},
                                         bool record_profile = false);

}  // namespace chunktide
