#include "plan/activation_selection.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>
#include <span>

#include "base/status.h"

namespace chunktide {
namespace {

// Limits (searches x trace events), since each candidate region count costs a full plan search.
constexpr int kMaxSearchedEvents = 150'000;

struct Region {
  int save_index = 0;
  EventInterval recomputation;
  Bytes size;
  double seconds = 0;
};

// Returns the regions whose activations may be retained, in backward order.
std::vector<Region> FindRegions(const Trace& trace, const LivenessAnalysis& liveness) {
  std::vector<Region> regions;
  for (int t = 0; t < trace.size(); ++t) {
    const TraceEvent& event = trace.events[t];
    if (event.type == EventType::kUse && !liveness.IsChunkGroup(event.item)) {
      const int save_index = liveness.items()[event.item].uses.front();
      regions.push_back({save_index, {t, t}, trace.events[save_index].retainable_bytes});
    }
    if (regions.empty() || event.recompute_seconds == 0) continue;
    regions.back().recomputation.end = t + 1;
    regions.back().seconds += event.recompute_seconds;
  }
  std::erase_if(regions,
                [](const Region& region) { return region.size == Bytes() || region.seconds == 0; });
  return regions;
}

// Sorts by recomputation time saved per byte. Timings are noisy, so only a factor of 2 counts. Ties
// favor the later region, whose activations have the shorter live range.
void SortByBenefit(std::vector<Region>& regions) {
  const auto score = [](const Region& region) {
    return std::log2(region.seconds / region.size.ToDouble());
  };
  double mean = 0;
  for (const Region& region : regions) mean += score(region) / static_cast<double>(regions.size());
  std::ranges::stable_sort(regions, std::greater(),
                           [&](const Region& region) { return std::trunc(score(region) - mean); });
}

// Returns nullopt if the activations of `regions` do not fit beside the items in use.
std::optional<PlannerInput> RetainRegions(PlannerInput input, const LivenessAnalysis& liveness,
                                          std::span<const Region> regions) {
  const std::span<TraceEvent> events = input.trace.events;
  Occupancy retained(input.trace.size());
  for (const auto& [save_index, recomputation, size, seconds] : regions) {
    events[save_index].retained = true;
    retained.Add({save_index, recomputation.begin}, size);
    // The activations that recomputation would allocate gradually exist from its first event.
    const auto recompute_events = events.subspan(recomputation.begin, recomputation.length());
    const Bytes peak = std::ranges::max(recompute_events, {}, &TraceEvent::activations).activations;
    for (TraceEvent& event : recompute_events) {
      event.activations = peak;
      event.seconds -= std::exchange(event.recompute_seconds, 0);
    }
  }
  const std::vector<Bytes> retained_bytes = retained.ComputeTotals();
  const Bytes capacity = input.device_capacity - input.device_staging;
  for (size_t t = 0; t < events.size(); ++t) {
    if (retained_bytes[t] == Bytes()) continue;
    if (liveness.required_bytes()[t] + retained_bytes[t] > capacity) return std::nullopt;
    events[t].activations += retained_bytes[t];
  }
  return input;
}

}  // namespace

absl::StatusOr<ActivePlan> PlanWithRetainedActivations(
    const PlannerInput& input, absl::FunctionRef<absl::StatusOr<ActivePlan>(PlannerInput)> solve) {
  CT_ASSIGN_OR_RETURN(ActivePlan best, solve(input));
  const LivenessAnalysis liveness = best.liveness;
  std::vector<Region> regions = FindRegions(best.input.trace, liveness);
  SortByBenefit(regions);

  const auto max_count = std::ssize(regions);
  int64_t best_count = 0;
  std::set<int64_t> tried_counts = {0};
  int remaining_searches = std::max(kMaxSearchedEvents / input.trace.size(), 2);
  const auto try_count = [&](int64_t count) {
    if (count < 0 || count > max_count || !tried_counts.insert(count).second) return false;
    auto variant = RetainRegions(input, liveness, std::span(regions).first(count));
    if (!variant || remaining_searches-- <= 0) return false;
    absl::StatusOr<ActivePlan> candidate = solve(*std::move(variant));
    if (!candidate.ok() || candidate->verified.cost >= best.verified.cost) return false;
    best = *std::move(candidate);
    best_count = count;
    return true;
  };
  // Each retained region lowers the cost, until offloading the state that it displaces costs more.
  for (auto step = static_cast<int64_t>(std::bit_ceil(regions.size())); step > 0; step /= 2) {
    if (best_count == max_count && best.resident) break;
    if (!try_count(std::min(best_count + step, max_count))) try_count(best_count - step);
  }
  return best;
}

}  // namespace chunktide
