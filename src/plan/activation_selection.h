#pragma once

#include "absl/functional/function_ref.h"
#include "plan/planner.h"

namespace chunktide {

// A verified plan, with the input that it was built from.
struct ActivePlan {
  PlannerInput input;  // Its trace includes retained activations, and omits their recomputation.
  LivenessAnalysis liveness;
  VerifiedPlan verified;
  bool resident = false;  // Whether PlanResident returned `verified`.
  Trace original_trace;   // With every region recomputed.
};

// Selects the checkpointed regions that retain their activations, by the cost that `solve` returns
// for each candidate input. Fails only if `solve` fails with every region recomputed.
absl::StatusOr<ActivePlan> PlanWithRetainedActivations(
    const PlannerInput& input, absl::FunctionRef<absl::StatusOr<ActivePlan>(PlannerInput)> solve);

}  // namespace chunktide
