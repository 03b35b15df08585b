#include "plan/planner.h"

#include <algorithm>
#include <format>
#include <tuple>

#include "base/status.h"
#include "plan/free_memory_tree.h"
#include "plan/placement.h"

namespace chunktide {
namespace {

constexpr Bytes kUnlimited(int64_t{1} << 60);
// The fraction of the step time that host memory equal in size to the model's state must save.
constexpr double kHostMemoryPenalty = 0.02;
// With little slack, or with gradients that wait for moment phases, a delayed job causes a stall.
// The cost model's constant bandwidths never show that.
constexpr double kStallRiskPenalty = 0.01;
// On a longer trace, a second search would take a second or more to gain 1 to 2%.
constexpr int kMaxEventsForSecondSearch = 20'000;
// The fraction of the step time that a new plan must save to replace the incumbent.
constexpr double kMinReplanGain = 0.03;

// The device size of the master weights and moments of the trainable groups that `filter` accepts.
Bytes SumOptimizerBytes(const PlannerInput& input, auto filter) {
  Bytes total;
  for (const ChunkGroupId group : input.groups.ids()) {
    if (!input.groups[group].trainable || !filter(group)) continue;
    total += input.GetOptimizerBytes(group, input.device_granularity);
  }
  return total;
}
constexpr auto kAllGroups = [](ChunkGroupId) { return true; };

absl::StatusOr<VerifiedPlan> EvaluatePlan(const PlannerInput& input,
                                          const LivenessAnalysis& liveness, Plan plan) {
  CT_ASSIGN_OR_RETURN(Footprint footprint, VerifyPlan(input, liveness, plan));
  const CostEstimate estimate = EstimateCost(input, liveness, plan, footprint);
  Bytes state_bytes = SumOptimizerBytes(input, kAllGroups);
  for (const ChunkGroupId group : input.groups.ids()) {
    state_bytes += input.GetStateBytes(group, StateType::kWeight);
  }
  const double penalty = kHostMemoryPenalty * footprint.host.ToDouble() / state_bytes.ToDouble();
  const double cost = estimate.seconds * (1 + penalty);
  return VerifiedPlan{std::move(plan), std::move(footprint), estimate, cost};
}

std::string DescribeExcess(const PlannerInput& input, const Footprint& footprint) {
  const std::string activations = ToString(input.trace.GetPeak(&TraceEvent::activations));
  if (footprint.device_excess > Bytes()) {
    return std::format(
        "the device budget is too small: {} is needed, {} of it for activations, and {} is "
        "available. Raise device_budget, or allow offload_optimizer and offload_param",
        ToString(input.device_capacity + footprint.device_excess), activations,
        ToString(input.device_capacity));
  }
  return std::format(
      "the budgets are too small: with {} of activations on the device, {} of host memory is "
      "needed, and {} is available. Raise host_budget or device_budget, or lower the micro-batch "
      "size",
      activations, ToString(footprint.host), ToString(input.host_capacity));
}

bool FitsBudgets(const VerifiedPlan& verified) { return verified.footprint.excess() == Bytes(); }
std::tuple<Bytes, double> GetScore(const VerifiedPlan& verified, double penalty = 0) {
  return {verified.footprint.excess(), verified.cost * (1 + penalty)};
}

// Coordinate descent over SearchParameters. A plan that exceeds a budget is ranked by its excess,
// which directs the search towards feasible plans.
class PlanSearch {
 public:
  PlanSearch(const PlannerInput& input, const LivenessAnalysis& liveness)
      : input_(input), liveness_(liveness) {
    for (const auto& item : liveness.items()) max_item_size_ = std::max(max_item_size_, item.size);
  }

  // Starts from `start` with its best `device_state`, and a slack of `slack_items` largest items.
  absl::StatusOr<VerifiedPlan> FindBestPlan(SearchParameters start, double slack_items) && {
    start.slack = max_item_size_.ScaleBy(slack_items);
    const Bytes max_state = std::min(
        optimizer_bytes_, input_.device_capacity - std::ranges::max(liveness_.required_bytes()));
    for (int eighths = 0; eighths <= 8; ++eighths) {
      start.device_state = max_state * eighths / 8;
      TryParameters(start);
    }
    // Unlike kCpuUpdate, kOptimizerOffload needs no host replica of the weights.
    if (!FitsBudgets(best_)) TryParameters({.device_state = kUnlimited});
    for (int64_t divisor = 1; divisor <= 8; divisor *= 2) {
      VaryAllFields(max_state / (16 * divisor), 0.25 / static_cast<double>(divisor));
    }
    CT_RETURN_IF_ERROR(status_);
    return std::move(best_);
  }

 private:
  void VaryAllFields(Bytes state_step, double fraction_step) {
    for (const int step_count : {-3, -2, -1, 1, 3}) {
      const double fraction = parameters_.cpu_fraction + step_count * fraction_step;
      TryValue(&SearchParameters::cpu_fraction, std::clamp(fraction, 0.0, 1.0));
    }
    if (parameters_.moment_phase_fraction > 0) {
      TryValue(&SearchParameters::spread_state, !parameters_.spread_state);
      for (const int step_count : {1, -1, -1}) {
        const double fraction = parameters_.moment_phase_fraction + step_count * fraction_step;
        TryValue(&SearchParameters::moment_phase_fraction, std::max(fraction, 0.0));
      }
    }
    for (const int quarters : {0, 1, 2, 4, 8, 16, 32}) {
      TryValue(&SearchParameters::slack, max_item_size_ * quarters / 4);
    }
    TryValue(&SearchParameters::resident_weights_first, !parameters_.resident_weights_first);
    TryValue(&SearchParameters::weights_last, !parameters_.weights_last);
    if (std::ranges::min(input_.trace.events, {}, &TraceEvent::probability).probability < 1) {
      for (const double probability : {0.0, 0.6, 1.0}) {
        TryValue(&SearchParameters::min_prefetch_probability, probability);
      }
    }
    if (best_.plan.offload_modes.empty()) return;  // No plan is valid, and `status_` says why.
    const auto on_device = [&](auto id) {
      return best_.plan.offload_modes[id].optimizer_tier() == Tier::kDevice;
    };
    const Bytes state = std::min(parameters_.device_state, SumOptimizerBytes(input_, on_device));
    for (const int step_count : {-1, 1}) {
      TryValue(&SearchParameters::device_state, std::max(state + state_step * step_count, Bytes()));
    }
  }

  template <typename T>
  void TryValue(T SearchParameters::* field, T value) {
    SearchParameters parameters = parameters_;
    if (std::exchange(parameters.*field, value) != value) TryParameters(parameters);
  }

  void TryParameters(SearchParameters parameters) {
    if (const std::optional<StatePlacement> mode = input_.forced_mode) {
      parameters.device_state = mode->optimizer_tier() == Tier::kDevice ? kUnlimited : Bytes();
      parameters.cpu_fraction = mode->updates_on_cpu() ? 1 : 0;
    }
    parameters.reserve_staging = optimizer_bytes_ > Bytes() && input_.offload_optimizer &&
                                 (parameters.cpu_fraction < 1 || parameters.device_state > Bytes());
    auto candidate = EvaluatePlan(input_, liveness_, BuildPlan(input_, liveness_, parameters));
    status_.Update(candidate.status());
    if (!candidate.ok() || GetScore(*candidate) >= GetScore(best_)) return;
    best_ = *std::move(candidate);
    parameters_ = parameters;
  }

  const PlannerInput& input_;
  const LivenessAnalysis& liveness_;
  const Bytes optimizer_bytes_ = SumOptimizerBytes(input_, kAllGroups);
  Bytes max_item_size_;

  absl::Status status_;
  VerifiedPlan best_{.footprint = {.device_excess = kUnlimited}};
  SearchParameters parameters_;  // Those that built `best_`.
};

}  // namespace

std::optional<VerifiedPlan> PlanResident(const PlannerInput& input,
                                         const LivenessAnalysis& liveness) {
  if (input.forced_mode && input.forced_mode != offload_mode::kResident) return std::nullopt;
  Plan plan = BuildPlan(input, liveness, {.device_state = kUnlimited, .reserve_staging = false});
  absl::StatusOr<Footprint> footprint = VerifyPlan(input, liveness, plan);
  if (!footprint.ok() || footprint->excess() > Bytes() || !plan.prefetches.empty()) {
    return std::nullopt;
  }
  double seconds = input.trace.GetTotalSeconds() * input.micro_batch_count;
  for (const ChunkGroupId group : input.groups.ids()) {
    const StatePlacement mode = plan.offload_modes[group];
    const bool is_offloaded = mode.gradient_tier() == Tier::kHost || !plan.starts_on_device[group];
    if (is_offloaded && !input.groups[group].cpu_embedding) return std::nullopt;
    if (mode != offload_mode::kResident) continue;
    for (const UpdateJob& job : BuildUpdateJobs(mode, input.update)) {
      seconds += (job.kernel_bytes * input.groups[group].element_count).ToDouble() *
                 liveness.GetUseProbability(group) / input.machine.device_update;
    }
  }
  return VerifiedPlan{std::move(plan), *std::move(footprint), {.seconds = seconds}, seconds};
}

absl::StatusOr<VerifiedPlan> PlanOffloaded(const PlannerInput& input,
                                           const LivenessAnalysis& liveness,
                                           const Plan* incumbent) {
  // Each start leads to another local minimum. The first divides the updates between the CPU and
  // the interconnect, with slack for transfers. The second fills the device and leaves the rest to
  // the CPU. The third makes as many updates two-phase as possible.
  CT_ASSIGN_OR_RETURN(VerifiedPlan best,
                      PlanSearch(input, liveness).FindBestPlan({.cpu_fraction = 0.75}, 2));
  const auto search_from = [&](const SearchParameters& start, double slack_items) {
    CT_ASSIGN_OR_RETURN(auto other, PlanSearch(input, liveness).FindBestPlan(start, slack_items));
    if (GetScore(other, kStallRiskPenalty) < GetScore(best)) best = std::move(other);
    return absl::OkStatus();
  };
  if (!FitsBudgets(best) || input.trace.size() < kMaxEventsForSecondSearch) {
    CT_RETURN_IF_ERROR(search_from({.cpu_fraction = 1, .weights_last = true}, 0.125));
  }
  if (!FitsBudgets(best)) {
    return MakeError(ErrorKind::kOutOfBudget, DescribeExcess(input, best.footprint));
  }
  if (input.machine.cpu_master_phase > 0) {
    CT_RETURN_IF_ERROR(
        search_from({.cpu_fraction = 1, .weights_last = true, .moment_phase_fraction = 0.9}, 2));
  }
  if (incumbent == nullptr) return best;
  absl::StatusOr<VerifiedPlan> current = EvaluatePlan(input, liveness, *incumbent);
  const bool reuse = current.ok() && FitsBudgets(*current) &&
                     current->estimate.seconds <= best.estimate.seconds * (1 + kMinReplanGain);
  return reuse ? *std::move(current) : std::move(best);
}

absl::StatusOr<VerifiedPlan> PlanOnDemand(const PlannerInput& input,
                                          const LivenessAnalysis& liveness) {
  Bytes margin = input.device_capacity - input.trace.GetPeak(&TraceEvent::activations);
  for (const auto& item : liveness.items()) margin -= input.RoundUpForDevice(item.size);
  margin -= input.device_staging;
  const SearchParameters parameters{.device_state = std::max(margin, Bytes()),
                                    .cpu_fraction = 1,
                                    .reserve_staging = margin > Bytes()};
  auto verified = EvaluatePlan(input, liveness, BuildPlan(input, liveness, parameters));
  if (!verified.ok() || !FitsBudgets(*verified)) verified = PlanOffloaded(input, liveness);
  CT_RETURN_IF_ERROR(verified.status());

  Plan& plan = verified->plan;
  plan = {.offload_modes = plan.offload_modes, .on_demand = true};
  plan.starts_on_device.assign(input.groups.size(), !input.offload_weights);
  plan.evict_after.assign(input.trace.size(), false);
  verified->estimate = {};
  return verified;
}

Bytes ComputeMinWeightTraffic(const PlannerInput& input, const LivenessAnalysis& liveness) {
  // First bound: what does not fit at the peak event is fetched again before the next peak.
  const auto peak = std::ranges::max_element(liveness.required_bytes());
  const auto peak_index = peak - liveness.required_bytes().begin();
  const auto spans_peak = [&](int use) {
    return use <= peak_index && peak_index <= input.trace.events[use].release_index;
  };
  Bytes evicted_at_peak = *peak - input.device_capacity;
  for (const ChunkGroupId group : input.groups.ids()) {
    const auto& [size, uses] = liveness.items()[ToItemId(group)];
    if (!uses.empty() && std::ranges::none_of(uses, spans_peak)) evicted_at_peak += size;
  }

  // Second bound: within one micro-batch, it is optimal to cache as many bytes as fit for the idle
  // interval that ends first, as in Belady's algorithm.
  FreeMemoryTree free_memory(input.device_capacity, liveness.required_bytes());
  IdVector<ItemId, int> idle_since(input.groups.size(), 0);
  Bytes traffic;
  for (int t = 0; t < input.trace.size(); ++t) {
    const TraceEvent& event = input.trace.events[t];
    if (event.type != EventType::kUse || !liveness.IsChunkGroup(event.item)) continue;
    const EventInterval idle{std::exchange(idle_since[event.item], event.release_index + 1), t};
    const Bytes size = liveness.items()[event.item].size;
    const Bytes cached_bytes = std::min(size, free_memory.GetMin(idle));
    free_memory.Add(idle, -cached_bytes);
    traffic += size - cached_bytes;
  }
  return std::max(traffic, evicted_at_peak);
}

}  // namespace chunktide
