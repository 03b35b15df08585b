#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "plan/liveness_analysis.h"
#include "plan/plan.h"

namespace chunktide {

// The memory usage of a plan.
struct Footprint {
  std::vector<Bytes> device;  // For each event, including activations.
  Bytes device_peak;
  Bytes host;
  IdVector<ItemId, bool> offloaded;  // Whether the item is ever evicted from the device.

  // The bytes above each budget. Only memory that the plan controls counts.
  Bytes device_excess;
  Bytes host_excess;
  Bytes excess() const { return device_excess + host_excess; }
};

// Replays `plan`, independently of the code that built it. Returns an Internal error if an item is
// missing at a use, is fetched twice, or does not end the micro-batch in its initial tier.
absl::StatusOr<Footprint> VerifyPlan(const PlannerInput& input, const LivenessAnalysis& liveness,
                                     const Plan& plan);

}  // namespace chunktide
