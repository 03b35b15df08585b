#pragma once

#include "plan/liveness_analysis.h"
#include "plan/plan.h"

namespace chunktide {

// The variables of the planner's search.
struct SearchParameters {
  // Device memory for master weights and moments. It goes to the chunk groups that are used first,
  // whose gradients arrive last and whose updates have the earliest deadlines.
  Bytes device_state;
  // The fraction of the other trainable elements that the CPU updates. The rest: kOptimizerOffload.
  double cpu_fraction = 0;
  // Device memory left unassigned: half for prefetches, half for d2h copies in flight.
  Bytes slack;
  // Whether to make some groups' weights permanently resident, which saves their host replicas,
  // before caching others. If false, the shortest idle intervals are cached (Belady's algorithm).
  bool resident_weights_first = true;
  // Whether checkpoint inputs and gradients get device memory before weights. They reuse the same
  // bytes, need no host memory, and leave the interconnect to the updates during forward.
  bool weights_last = false;
  double min_prefetch_probability = 0;  // See Plan.
  bool reserve_staging = true;          // Whether to reserve device memory for the staging ring.
  // The fraction of CPU time during backward that the moment phases of two-phase updates may take.
  double moment_phase_fraction = 0;
  // Whether to assign `device_state` in spread_order() instead. Offloaded gradients then arrive
  // throughout backward, so all of backward can overlap moment phases.
  bool spread_state = false;
};

// Fills the device greedily. The plan respects the device budget as far as `input` allows
// offloading. It may exceed the host budget.
Plan BuildPlan(const PlannerInput& input, const LivenessAnalysis& liveness,
               const SearchParameters& parameters);

}  // namespace chunktide
