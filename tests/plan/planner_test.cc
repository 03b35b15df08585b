#include "plan/planner.h"

#include <random>

#include "plan/free_memory_tree.h"
#include "plan/placement.h"
#include "support/planner_inputs.h"
#include "support/status.h"

namespace chunktide {
namespace {

using ::testing::Each;
using ::testing::Ne;

constexpr int64_t kElementCount = 100'000'000;
constexpr Bytes kWeightBytes(2 * kElementCount);

// 6.4 billion parameters, and a forward of 0.25 s, with the bandwidths of an H100 server.
PlannerInput MakeLargeInput(Bytes device_capacity) {
  PlannerInput input = MakeChainInput(64, kElementCount, 0.004, MiB(64));
  input.machine = {.h2d = 39e9,
                   .d2h = 41e9,
                   .duplex = 46e9,
                   .cpu_update = 86e9,
                   .host_memory = 100e9,
                   .device_update = 3000e9};
  input.device_capacity = device_capacity;
  input.device_staging = MiB(256);
  return input;
}

VerifiedPlan FindPlan(const PlannerInput& input) {
  return OrThrow(PlanOffloaded(input, LivenessAnalysis(input)));
}

TEST(FreeMemoryTree, MatchesReferenceArray) {
  std::mt19937 random(1);
  const auto random_below = [&](int bound) { return static_cast<int>(random() % bound); };
  for (int size = 1; size < 40; ++size) {
    std::vector<Bytes> expected(size, Bytes(50));
    FreeMemoryTree tree(Bytes(50), std::vector<Bytes>(size));
    for (int iteration = 0; iteration < 100; ++iteration) {
      const int begin = random_below(size);
      const EventInterval interval{begin, begin + 1 + random_below(size)};
      const Bytes amount(random_below(11) - 5);
      Bytes expected_min = GiB(1);
      for (int t = interval.begin; t < interval.end; ++t) {
        expected_min = std::min(expected_min, expected[t % size] += amount);
      }
      tree.Add(interval, amount);
      ASSERT_EQ(tree.GetMin(interval), expected_min);
      int expected_start = begin;
      while (expected_start > 0 && expected[expected_start - 1] >= Bytes(50)) --expected_start;
      ASSERT_EQ(tree.FindEarliestStart(Bytes(50), begin), expected_start);
    }
  }
}

TEST(Planner, PlansResidentOnlyIfAllStateFits) {
  // Gradients reuse the activations' memory, so this is less than the sum of the two peaks.
  PlannerInput input = MakeLargeInput(kWeightBytes * 7 * 64 + MiB(64));
  const std::optional<VerifiedPlan> verified = PlanResident(input, LivenessAnalysis(input));
  EXPECT_THAT(verified.value_or(VerifiedPlan()).plan.offload_modes,
              ::testing::AllOf(::testing::SizeIs(64), Each(offload_mode::kResident)));
  input.device_capacity -= Bytes(1);
  EXPECT_FALSE(PlanResident(input, LivenessAnalysis(input)));
}

TEST(Planner, OffloadsLastLayersAndOverlapsTheirUpdates) {
  const PlannerInput input = MakeLargeInput(GiB(76));
  const VerifiedPlan verified = FindPlan(input);
  EXPECT_EQ(verified.plan.offload_modes.front(), offload_mode::kResident);
  EXPECT_TRUE(verified.plan.offload_modes.back().gradient_tier() == Tier::kHost);
  EXPECT_LT(verified.estimate.seconds, 1.15 * input.trace.GetTotalSeconds());
}

TEST(Planner, IsNoSlowerThanAnyForcedOffloadMode) {
  for (const Bytes device_capacity : {GiB(8), GiB(24), GiB(60)}) {
    PlannerInput input = MakeLargeInput(device_capacity);
    const double best_seconds = FindPlan(input).estimate.seconds;
    for (const StatePlacement mode : {offload_mode::kResident, offload_mode::kGradientOffload,
                                      offload_mode::kOptimizerOffload, offload_mode::kCpuUpdate}) {
      input.forced_mode = mode;
      EXPECT_LE(best_seconds, 1.02 * FindPlan(input).estimate.seconds)
          << device_capacity << " " << ::testing::PrintToString(mode);
    }
  }
}

TEST(Planner, UsesTwoPhaseUpdatesOnlyIfStepIsFaster) {
  PlannerInput input = MakeLargeInput(GiB(24));
  for (int t = input.trace.backward_begin; t < input.trace.size(); ++t) {
    input.trace.events[t].seconds *= 3;
  }
  const VerifiedPlan single_phase = FindPlan(input);
  EXPECT_THAT(single_phase.plan.offload_modes, Each(Ne(offload_mode::kTwoPhaseCpuUpdate)));
  input.machine.cpu_master_phase = 80e9;
  EXPECT_LT(FindPlan(input).estimate.seconds, 0.95 * single_phase.estimate.seconds);

  // At this bandwidth the slower master phase costs more than its lower traffic saves.
  input.machine.cpu_master_phase = input.machine.cpu_update / 8;
  EXPECT_THAT(FindPlan(input).plan.offload_modes, Each(Ne(offload_mode::kTwoPhaseCpuUpdate)));
}

TEST(Planner, FitsStateThatNearlyFillsBothTiers) {
  PlannerInput input = MakeLargeInput(GiB(40));
  input.host_capacity = kWeightBytes * 7 * 64 - GiB(35);
  const VerifiedPlan verified = FindPlan(input);
  EXPECT_LE(verified.footprint.host, input.host_capacity);
  input.host_capacity -= GiB(6);
  EXPECT_ERROR(FindPlan(input), "Raise host_budget");
}

TEST(Planner, ReusesCheckpointInputMemoryForGradientsIfHostIsFull) {
  PlannerInput input = AddCheckpointedRegions(MakeLargeInput(GiB(40)), MiB(64), Bytes());
  input.host_capacity = kWeightBytes * 7 * 64 - GiB(39);
  const VerifiedPlan verified = FindPlan(input);
  EXPECT_LE(verified.footprint.host, input.host_capacity);
}

TEST(Planner, KeepsStateResidentIfOffloadIsDisabled) {
  PlannerInput input = MakeLargeInput(GiB(78));
  input.offload_optimizer = false;
  EXPECT_THAT(FindPlan(input).plan.offload_modes, Each(offload_mode::kResident));
  input.offload_weights = false;
  EXPECT_ERROR(FindPlan(input), "allow offload_optimizer");
}

TEST(Planner, RandomSearchParametersGiveValidPlansWithinDeviceBudget) {
  std::mt19937 random(1);
  const auto random_below = [&](int bound) { return static_cast<int>(random() % bound); };
  for (int trial = 0; trial < 2000; ++trial) {
    PlannerInput input = MakeChainInput(1 + random_below(8), 10, 1, Bytes(random_below(20)));
    for (PlannerInput::ChunkGroup& group : input.groups) {
      group = {10 + random_below(50), random_below(4) != 0};
    }
    for (TraceEvent& event : input.trace.events) {
      event.item = ItemId(random_below(3) == 0 ? random_below(static_cast<int>(input.groups.size()))
                                               : event.item.index());
    }
    input.micro_batch_count = 1 + random_below(2);
    input.device_capacity = Bytes(random_below(3000));
    input.device_staging = Bytes(random_below(50));
    const LivenessAnalysis liveness(input);
    const Plan plan = BuildPlan(input, liveness,
                                {.device_state = Bytes(random_below(3000)),
                                 .cpu_fraction = random_below(5) / 4.0,
                                 .slack = Bytes(random_below(200)),
                                 .resident_weights_first = random_below(2) == 0,
                                 .moment_phase_fraction = 500.0 * random_below(3),
                                 .spread_state = random_below(2) == 0});
    const Footprint footprint = OrThrow(VerifyPlan(input, liveness, plan));
    ASSERT_EQ(footprint.device_excess, Bytes()) << trial;
    ASSERT_GE(EstimateCost(input, liveness, plan, footprint).seconds,
              input.trace.GetTotalSeconds() * input.micro_batch_count - 1e-6)
        << trial;
  }
}

TEST(Verifier, RejectsInvalidPlans) {
  const PlannerInput input = MakeLargeInput(GiB(8));
  const LivenessAnalysis liveness(input);
  const Plan valid_plan = FindPlan(input).plan;
  Plan plan = valid_plan;
  plan.prefetches.pop_back();
  EXPECT_ERROR(OrThrow(VerifyPlan(input, liveness, plan)), "is missing");
  plan = valid_plan;
  plan.evict_after.assign(plan.evict_after.size(), false);
  EXPECT_ERROR(OrThrow(VerifyPlan(input, liveness, plan)), "fetched while present");
  plan = valid_plan;
  plan.offload_modes.assign(plan.offload_modes.size(), offload_mode::kResident);
  EXPECT_GT(OrThrow(VerifyPlan(input, liveness, plan)).device_excess, GiB(50));
}

}  // namespace
}  // namespace chunktide
