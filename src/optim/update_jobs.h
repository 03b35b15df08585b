#pragma once

#include "absl/container/inlined_vector.h"
#include "optim/state_placement.h"

namespace chunktide {

struct UpdateTraits {
  StateDtypes dtypes;
  bool uses_trust_ratio = false;
  bool allows_two_phase = true;
};

// Whether the moments can be computed again after the master has been overwritten.
constexpr bool AllowsTwoPhase(const UpdateScalars& scalars) { return scalars.l2 == 0; }

// One traversal of a chunk group. Sizes are per element.
struct UpdateJob {
  // kDirectionNorm stands for all three phases that compute the trust ratio.
  UpdatePhase phase = UpdatePhase::kUpdate;
  Bytes kernel_bytes;
  // Staged operands are copied to the device, and back if the phase writes them.
  Bytes h2d_bytes;
  Bytes d2h_bytes;
};
using UpdateJobs = absl::InlinedVector<UpdateJob, 3>;

// Returns the jobs of one update, in order. HybridOptimizer submits them, and CostModel times them.
inline UpdateJobs BuildUpdateJobs(const StatePlacement& placement, const UpdateTraits& traits) {
  UpdateJobs jobs;
  const auto add_job = [&](UpdatePhase phase) -> UpdateJob& {
    UpdateJob& job = jobs.emplace_back(phase, GetUpdateTraffic(traits.dtypes, phase));
    for (const StateType type : kStateTypes) {
      if (!placement.IsStaged(type)) continue;
      job.h2d_bytes += GetElementSize(traits.dtypes, type);
      if (GetAccesses(phase)[type] == Access::kWrite) {
        job.d2h_bytes += GetElementSize(traits.dtypes, type);
      }
    }
    return job;
  };
  if (traits.uses_trust_ratio) {
    add_job(UpdatePhase::kDirectionNorm).kernel_bytes +=
        GetUpdateTraffic(traits.dtypes, UpdatePhase::kWeightNorm);
  }
  const bool is_two_phase = placement.is_two_phase && traits.allows_two_phase;
  add_job(is_two_phase ? UpdatePhase::kMaster : UpdatePhase::kUpdate);
  if (is_two_phase) add_job(UpdatePhase::kMoments);
  return jobs;
}

}  // namespace chunktide
