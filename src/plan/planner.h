#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "plan/cost_model.h"
#include "plan/verifier.h"

namespace chunktide {

struct VerifiedPlan {
  Plan plan;
  Footprint footprint;
  CostEstimate estimate;
  double cost = 0;  // Ranks plans: the step time, with a small penalty for host memory.
};

// Returns the plan that transfers only the rows of CPU embeddings, if it fits the budgets. It reads
// only `device_update` from `input.machine`.
std::optional<VerifiedPlan> PlanResident(const PlannerInput& input,
                                         const LivenessAnalysis& liveness);

// Searches for the shortest estimated step. Returns kOutOfBudget if no candidate fits the budgets.
// The trace must not be empty. Returns `incumbent` if it is still valid and nearly as fast, since
// changing the plan moves state.
absl::StatusOr<VerifiedPlan> PlanOffloaded(const PlannerInput& input,
                                           const LivenessAnalysis& liveness,
                                           const Plan* incumbent = nullptr);

// Plans for an eviction policy. As in PatrickStar, optimizer state gets the device memory that the
// activations and all weights leave free, and the CPU updates the rest. The result depends on no
// timing, unless that placement exceeds the host budget.
absl::StatusOr<VerifiedPlan> PlanOnDemand(const PlannerInput& input,
                                          const LivenessAnalysis& liveness);

// Returns a lower bound on the mean h2d weight traffic per micro-batch. It holds for any eviction
// policy, even one that could cache part of a chunk group.
Bytes ComputeMinWeightTraffic(const PlannerInput& input, const LivenessAnalysis& liveness);

}  // namespace chunktide
