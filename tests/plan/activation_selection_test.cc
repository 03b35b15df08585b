#include "plan/activation_selection.h"

#include "base/status.h"
#include "support/planner_inputs.h"
#include "support/recorded_traces.h"
#include "support/status.h"

namespace chunktide {
namespace {

using ::testing::ElementsAre;

absl::StatusOr<ActivePlan> FindPlan(PlannerInput input) {
  LivenessAnalysis liveness(input);
  std::optional<VerifiedPlan> verified = PlanResident(input, liveness);
  const bool resident = verified.has_value();
  if (!verified) {
    CT_ASSIGN_OR_RETURN(verified, PlanOffloaded(input, liveness));
  }
  return ActivePlan{std::move(input), std::move(liveness), *std::move(verified), resident};
}

std::vector<size_t> GetRetainedLayers(const ActivePlan& active_plan) {
  std::vector<size_t> layers;
  for (const TraceEvent& event : active_plan.input.trace.events) {
    if (event.retained) layers.push_back(event.item.index() - active_plan.input.groups.size());
  }
  return layers;
}

// Eight layers of one element, where each use takes 1 s. The device fits `region_count` regions.
PlannerInput MakeInputFitting(int region_count) {
  PlannerInput input = AddCheckpointedRegions(MakeChainInput(8, 1, 1), Bytes(1), KiB(1));
  input.machine = kH100Bandwidths;
  input.device_capacity = KiB(region_count) + Bytes(500);
  return input;
}

TEST(ActivationSelection, RetainsLastRegionsInFreeMemory) {
  const ActivePlan partial = OrThrow(PlanWithRetainedActivations(MakeInputFitting(3), FindPlan));
  EXPECT_THAT(GetRetainedLayers(partial), ElementsAre(5, 6, 7));
  EXPECT_NEAR(partial.verified.estimate.seconds, 24 - 3, 1e-6);
  EXPECT_EQ(partial.input.trace.GetPeak(&TraceEvent::activations), KiB(3));
  EXPECT_NEAR(
      OrThrow(PlanWithRetainedActivations(MakeInputFitting(8), FindPlan)).verified.estimate.seconds,
      16, 1e-6);
}

TEST(ActivationSelection, PrefersSlowRegionsAndSkipsNonRetainableOnes) {
  PlannerInput input = MakeInputFitting(3);
  for (TraceEvent& event : input.trace.events) {
    if (event.item == ItemId(2)) {
      event.seconds += 9 * std::exchange(event.recompute_seconds, 10 * event.recompute_seconds);
    }
    if (event.item == ItemId(8 + 7)) event.retainable_bytes = Bytes();
  }
  // The last layer needs free memory for its own activations.
  EXPECT_THAT(GetRetainedLayers(OrThrow(PlanWithRetainedActivations(input, FindPlan))),
              ElementsAre(2, 6));
}

TEST(ActivationSelection, OffloadsStateForActivationsOnlyIfUpdateOverlaps) {
  const auto count_retained_layers = [](double seconds) {
    PlannerInput input =
        AddCheckpointedRegions(MakeChainInput(32, 200'000'000, seconds), MiB(1), GiB(1));
    input.machine = kH100Bandwidths;
    input.device_capacity = GiB(76);
    const ActivePlan active_plan = OrThrow(PlanWithRetainedActivations(input, FindPlan));
    EXPECT_LE(active_plan.verified.cost, OrThrow(FindPlan(input)).verified.cost);
    return GetRetainedLayers(active_plan).size();
  };
  EXPECT_EQ(count_retained_layers(0.2), 32);
  EXPECT_LE(count_retained_layers(0.002), 8);
}

}  // namespace
}  // namespace chunktide
