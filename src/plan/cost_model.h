#pragma once

#include "plan/verifier.h"

namespace chunktide {

// The cost of one steady-state step, including the previous step's deferred update.
struct CostEstimate {
  double seconds = 0;
  Bytes h2d_bytes;
  Bytes d2h_bytes;
};

// `footprint` must be the result of VerifyPlan for `plan`.
CostEstimate EstimateCost(const PlannerInput& input, const LivenessAnalysis& liveness,
                          const Plan& plan, const Footprint& footprint);

}  // namespace chunktide
