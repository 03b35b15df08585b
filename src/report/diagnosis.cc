#include <algorithm>
#include <format>

#include "report/profile.h"

namespace chunktide {
namespace {

// Stalls below this percentage of the step time do not justify a change.
constexpr double kNegligibleStallPercent = 5;

// Names the work queue that is busiest during the stalls of `step`.
Diagnosis FindBottleneck(const Profile::StepWindow& step, const PlanReport& plan) {
  const auto& busy_seconds = step.busy_seconds;
  const auto is_saturated = [&](QueueId queue) {
    return busy_seconds[static_cast<size_t>(queue)] > 0.9 * step.stall_seconds;
  };
  if (is_saturated(QueueId::kH2d) && is_saturated(QueueId::kCpu)) {
    return {"host-to-device copies and CPU updates together",
            {"Both are busy throughout the stalls, and they share the host's memory bandwidth. A "
             "larger device budget would reduce both."}};
  }
  const auto index = std::ranges::max_element(busy_seconds) - busy_seconds.begin();
  if (static_cast<QueueId>(index) == QueueId::kCpu) {
    return {"CPU updates",
            {"More cores or memory bandwidth would speed up the CPU updates. A larger device "
             "budget would leave the CPU fewer parameters to update."}};
  }
  if (static_cast<QueueId>(index) == QueueId::kCollective) {
    return {"the network",
            {plan.stage == 3 ? "Stage 2 sends a third less, if the weights fit on each device."
                             : "With accumulation, stages 0 and 1 send gradients once per step."}};
  }
  return {
      std::array{"host-to-device copies", "device-to-host copies", "device updates"}[index],
      {plan.cached > 0
           ? "Weights cross the interconnect in every micro-batch. A larger device budget would "
             "keep them resident, and a larger micro-batch would overlap their copies."
           : "A larger device budget would leave less state to cross the interconnect."}};
}

}  // namespace

Diagnosis DiagnoseProfile(const Profile& profile) {
  const Profile::StepWindow step = profile.GetLastStep();
  const PlanReport& plan = profile.plan;
  const Config& config = profile.recorded_trace.config;
  const double stall_percent = 100 * step.stall_seconds / step.seconds();
  const bool is_stalled = stall_percent > kNegligibleStallPercent;
  Diagnosis diagnosis = is_stalled ? FindBottleneck(step, plan) : Diagnosis{"the model's compute"};
  const auto advise_if = [&](bool condition, std::string advice) {
    if (condition) diagnosis.advice.push_back(std::move(advice));
  };

  if (!is_stalled) {
    diagnosis.advice.push_back(std::format(
        "Stalls take under {}% of the step, so no plan is much faster.", kNegligibleStallPercent));
  } else {
    diagnosis.advice.push_back(std::format(
        "Stalls take {:.0f}% of the step. The update costs the same for any batch size, so more "
        "tokens per step would overlap more of it with compute.",
        stall_percent));
    const Bytes activations(plan.activation_bytes);
    advise_if(
        plan.activation_bytes > plan.device_budget / 3,
        std::format("Activations take {:.0f}% of the device budget. Checkpointing more regions "
                    "would leave more memory for model state.",
                    100 * activations.ToDouble() / static_cast<double>(plan.device_budget)));
    advise_if(config.precision == Precision::kFp32,
              "bf16 would halve the size of the weights and gradients that are transferred.");
    advise_if(!config.eviction_policy.empty() && config.eviction_policy != "ours",
              "An eviction policy fetches only on demand. Without one, the planner prefetches.");
    advise_if(!config.placement.async_move, "with_async_move is false, so every copy blocks.");
  }
  advise_if(plan.pageable,
            "Host memory could not be pinned, so copies are slower. Check `ulimit -l`.");
  advise_if(plan.padding > 0.1,
            std::format("{:.0f}% of chunk memory is padding. Let the engine choose the chunk size.",
                        100 * plan.padding));
  advise_if(step.step < 3,
            "The first two steps trace and plan. Profile more to see the steady state.");
  return diagnosis;
}

}  // namespace chunktide
