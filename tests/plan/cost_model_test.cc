#include "plan/cost_model.h"

#include "backend/job_simulator.h"
#include "base/throw.h"
#include "plan/placement.h"
#include "support/planner_inputs.h"
#include "support/recorded_traces.h"
#include "support/status.h"

namespace chunktide {
namespace {

TEST(JobSimulator, QueuesShareInterconnectAndHostMemoryBandwidth) {
  JobSimulator simulator({.h2d = 2, .d2h = 2, .duplex = 2, .cpu_update = 2, .host_memory = 2});
  // Sharing host memory halves all three rates, and duplex transfer halves the copies' again.
  simulator.Submit(QueueId::kD2h, Bytes(1), 0, {});
  simulator.Submit(QueueId::kCpu, Bytes(2), 0, {});
  simulator.WaitFor(simulator.Submit(QueueId::kH2d, Bytes(5), 0, {}));
  EXPECT_DOUBLE_EQ(simulator.now(), 2 + 4.0 / 2);
}

// One layer of one element with two uses, on a machine that transfers 1 byte per second.
CostEstimate EstimateOneLayer(StatePlacement mode, double seconds = 100) {
  PlannerInput input = MakeChainInput(1, 1, seconds);
  input.machine = {.h2d = 1,
                   .d2h = 1,
                   .duplex = 2,
                   .cpu_update = 1,
                   .host_memory = 3,
                   .device_update = 26,
                   .cpu_master_phase = 0.5};
  input.forced_mode = mode;
  const LivenessAnalysis liveness(input);
  const Plan plan =
      BuildPlan(input, liveness,
                {.device_state = mode.optimizer_tier() == Tier::kDevice ? GiB(1) : Bytes(),
                 .cpu_fraction = mode.updates_on_cpu() ? 1.0 : 0.0});
  return EstimateCost(input, liveness, plan, OrThrow(VerifyPlan(input, liveness, plan)));
}

TEST(CostModel, ChargesEachOffloadModeForItsTraffic) {
  EXPECT_DOUBLE_EQ(EstimateOneLayer(offload_mode::kResident).seconds, 200 + 1);
  // The gradient is copied d2h and then h2d.
  EXPECT_DOUBLE_EQ(EstimateOneLayer(offload_mode::kGradientOffload).seconds, 200 + 2 + 2 + 1);
  // So are 10 bytes of optimizer state, whose d2h copy overlaps compute.
  EXPECT_DOUBLE_EQ(EstimateOneLayer(offload_mode::kOptimizerOffload).seconds, 200 + 2 + 12 + 1);
  EXPECT_EQ(EstimateOneLayer(offload_mode::kOptimizerOffload).h2d_bytes, Bytes(12));
  EXPECT_EQ(EstimateOneLayer(offload_mode::kOptimizerOffload).d2h_bytes, Bytes(12));
  // The gradient is copied d2h, the CPU accesses 26 bytes, and the weight is copied h2d.
  EXPECT_DOUBLE_EQ(EstimateOneLayer(offload_mode::kCpuUpdate).seconds, 200 + 2 + 26 + 2);
  // The master phase accesses 18 bytes at half the rate. The event phase's 18 overlap compute.
  EXPECT_DOUBLE_EQ(EstimateOneLayer(offload_mode::kTwoPhaseCpuUpdate).seconds,
                   200 + 2 + 18 / 0.5 + 2);
}

TEST(CostModel, GradientWaitsForMomentPhase) {
  // Compute and the weight's h2d copy overlap only 6 seconds of the event phase.
  EXPECT_DOUBLE_EQ(EstimateOneLayer(offload_mode::kTwoPhaseCpuUpdate, 2).seconds,
                   2 + 18 / 0.5 + 18);
}

// Llama in bf16 on an H100, with a manual plan: kCpuUpdate for the last `cpu_count` layers,
// kGradientOffload for the `offload_count` before them and the head, and kResident for the rest.
// `compute_seconds` is the measured time of forward and backward alone. A quarter of it is forward,
// since backward recomputes the forward and then does twice its work.
double EstimateManualPlan(const MachineBandwidths& machine, int layer_count, int64_t hidden_size,
                          int64_t intermediate_size, int cpu_count, int offload_count,
                          double compute_seconds) {
  PlannerInput input =
      MakeChainInput(layer_count + 2, hidden_size * (4 * hidden_size + 3 * intermediate_size), 0);
  input.machine = machine;
  Plan plan;
  for (const ChunkGroupId group : input.groups.ids()) {
    const int later_layer_count = layer_count - static_cast<int>(group.index());
    if (later_layer_count == layer_count || later_layer_count < 0) {
      input.groups[group].element_count = 32000 * hidden_size;
    }
    plan.offload_modes.Add(later_layer_count >= 0 && later_layer_count < cpu_count
                               ? offload_mode::kCpuUpdate
                               : offload_mode::kGradientOffload);
    if (later_layer_count >= cpu_count + offload_count) {
      plan.offload_modes.back() = offload_mode::kResident;
    }
  }
  // The embedding lookup takes negligible time.
  const auto get_work = [&](size_t group) {
    return group == 0 ? 0 : static_cast<double>(input.groups[ChunkGroupId(group)].element_count);
  };
  for (int t = 0; t < input.trace.size(); ++t) {
    TraceEvent& event = input.trace.events[t];
    if (event.type == EventType::kGradient) {
      event.size = input.groups[ChunkGroupId(event.item.index())].element_count;
    } else {
      event.seconds = compute_seconds * (t < input.trace.backward_begin ? 0.25 : 0.75) *
                      get_work(event.item.index()) /
                      (layer_count * get_work(1) + get_work(layer_count + 1));
    }
  }
  plan.starts_on_device.assign(input.groups.size(), true);
  plan.evict_after.assign(input.trace.size(), false);
  const LivenessAnalysis liveness(input);
  return EstimateCost(input, liveness, plan, OrThrow(VerifyPlan(input, liveness, plan))).seconds;
}

// The bandwidths were measured on two H100 machines, and the step times on several.
TEST(CostModel, SlowAndFastMachineEstimatesBoundMeasuredStepTimes) {
  const MachineBandwidths fast{49e9, 54e9, 62e9, 26 * 5.5e9, 153e9, 26 * 115e9};
  const auto expect_within_estimates = [&](double measured_seconds, auto... placement) {
    constexpr double kRounding = 0.005;  // The rounding error of `measured_seconds`.
    EXPECT_LE(EstimateManualPlan(fast, placement...), measured_seconds + kRounding);
    EXPECT_GE(EstimateManualPlan(kH100Bandwidths, placement...), measured_seconds - kRounding);
  };
  expect_within_estimates(0.64, 32, 4096, 11008, 4, 18, 0.48);
  expect_within_estimates(1.00, 32, 4096, 11008, 4, 18, 0.94);
  expect_within_estimates(1.92, 32, 4096, 11008, 6, 18, 1.87);
  expect_within_estimates(3.38, 40, 5120, 13824, 26, 14, 1.68);
}

}  // namespace
}  // namespace chunktide
