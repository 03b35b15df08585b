#include "plan/placement.h"

#include <algorithm>
#include <span>

#include "plan/free_memory_tree.h"

namespace chunktide {
namespace {

using offload_mode::kCpuUpdate, offload_mode::kFrozen, offload_mode::kGradientOffload,
    offload_mode::kOptimizerOffload, offload_mode::kResident, offload_mode::kTwoPhaseCpuUpdate;

constexpr double kMinStagedUseProbability = 0.9;

// An interval in which an item is not in use, and so may be evicted.
struct IdleInterval {
  ItemId item;
  int previous_use = -1;  // -1 for a chunk group that is never used.
  EventInterval events;
  bool cached = false;  // Whether the item stays on the device throughout.
};

class PlanBuilder {
 public:
  PlanBuilder(const PlannerInput& input, const LivenessAnalysis& liveness,
              const SearchParameters& parameters)
      : input_(input), liveness_(liveness), parameters_(parameters) {
    plan_.offload_modes.assign(input.groups.size(), kFrozen);
    plan_.starts_on_device.assign(input.groups.size(), true);
    plan_.evict_after.assign(input.trace.size(), false);
    plan_.min_prefetch_probability = parameters.min_prefetch_probability;
  }

  Plan Build() && {
    FindIdleIntervals();
    const size_t weight_interval_count = first_intervals_[input_.groups.size()];
    if (!input_.offload_weights) {
      for (IdleInterval& idle : std::span(intervals_).first(weight_interval_count)) CacheItem(idle);
    }
    PlaceOptimizerState();
    AssignStagedUpdates();
    AssignTwoPhaseUpdates();
    if (!input_.offload_optimizer) PlaceGradients();
    if (parameters_.weights_last) {
      CacheShortestIntervals(std::span(intervals_).subspan(weight_interval_count));
      PlaceGradients();
    }
    if (parameters_.resident_weights_first) {
      // In spread order, so that the interconnect never idles long while prefetch memory is full.
      for (const ChunkGroupId group : liveness_.spread_order()) TryMakeResident(group, Bytes());
    }
    CacheShortestIntervals(intervals_);
    PlaceGradients();
    SchedulePrefetches();
    return std::move(plan_);
  }

 private:
  Bytes GetSize(ItemId item) const { return input_.RoundUpForDevice(liveness_.items()[item].size); }
  bool WrapsAround(const IdleInterval& idle) const {
    return liveness_.IsChunkGroup(idle.item) && idle.events.end >= all_events_.end;
  }
  bool FitsDevice(EventInterval events, Bytes size) const {
    return free_memory_.GetMin(events) >= size + parameters_.slack;
  }
  // Whether `group` is still assigned to the CPU's update, and may take another offload mode.
  bool IsReassignable(ChunkGroupId group) const {
    return plan_.offload_modes[group] == kCpuUpdate && !input_.groups[group].cpu_embedding;
  }

  void FindIdleIntervals() {
    for (const ItemId item : liveness_.items().ids()) {
      first_intervals_.push_back(intervals_.size());
      const std::vector<int>& uses = liveness_.items()[item].uses;
      const bool is_group = liveness_.IsChunkGroup(item);
      if (is_group && uses.empty()) intervals_.push_back({item, -1, all_events_});
      for (const int use : uses) {
        if (!is_group && use == uses.back()) break;
        const int begin = input_.trace.events[use].release_index + 1;
        intervals_.push_back({item, use, {begin, liveness_.GetNextUse(use)}});
      }
    }
    first_intervals_.push_back(intervals_.size());
  }

  // A CPU update overwrites the weights on the device, so caching them until then saves no copy,
  // and takes memory when gradients need it most.
  bool BenefitsFromCaching(const IdleInterval& idle) const {
    if (!WrapsAround(idle)) return true;
    const ChunkGroupId group(idle.item.index());
    const bool only_rows_are_read = input_.groups[group].cpu_embedding && idle.previous_use < 0;
    if (only_rows_are_read) return false;
    return !plan_.offload_modes[group].updates_on_cpu() || input_.micro_batch_count != 1;
  }

  void CacheItem(IdleInterval& idle) {
    if (!std::exchange(idle.cached, true)) free_memory_.Add(idle.events, -GetSize(idle.item));
  }

  // Reserves device memory for the weights of `group` and `extra_bytes` at every event, if it fits.
  bool TryMakeResident(ChunkGroupId group, Bytes extra_bytes) {
    const std::span intervals(intervals_.data() + first_intervals_[group.index()],
                              intervals_.data() + first_intervals_[group.index() + 1]);
    const auto fits = [&](const IdleInterval& idle) {
      return idle.cached || FitsDevice(idle.events, GetSize(idle.item) + extra_bytes);
    };
    if (!FitsDevice(all_events_, extra_bytes)) return false;
    if (!std::ranges::all_of(intervals, fits)) return false;
    free_memory_.Add(all_events_, -extra_bytes);
    for (IdleInterval& idle : intervals) {
      if (BenefitsFromCaching(idle)) CacheItem(idle);
    }
    return true;
  }

  void PlaceOptimizerState() {
    Bytes remaining_bytes = parameters_.device_state;
    remaining_bytes = std::min(remaining_bytes, input_.max_device_state.value_or(remaining_bytes));
    for (const ChunkGroupId group :
         parameters_.spread_state ? liveness_.spread_order() : liveness_.first_use_order()) {
      if (!input_.groups[group].trainable) continue;
      plan_.offload_modes[group] = kCpuUpdate;
      if (input_.groups[group].cpu_embedding) continue;
      const Bytes size = input_.GetOptimizerBytes(group, input_.device_granularity);
      if (!input_.offload_optimizer) free_memory_.Add(all_events_, -size);
      if (!input_.offload_optimizer || (size <= remaining_bytes && TryMakeResident(group, size))) {
        remaining_bytes -= size;
        plan_.offload_modes[group] = kGradientOffload;
      }
    }
  }

  // Interleaves kCpuUpdate with kOptimizerOffload, so that the CPU and the interconnect overlap.
  void AssignStagedUpdates() {
    double cpu_quota = 0;  // In elements.
    for (const ChunkGroupId group : liveness_.first_use_order()) {
      // A staged update waits for its weights, which may never be fetched, and blocks later ones.
      const bool is_unlikely = liveness_.GetUseProbability(group) < kMinStagedUseProbability;
      if (!IsReassignable(group) || (is_unlikely && !input_.forced_mode)) continue;
      const auto element_count = static_cast<double>(input_.groups[group].element_count);
      cpu_quota += parameters_.cpu_fraction * element_count;
      if (cpu_quota >= element_count / 2) {
        cpu_quota -= element_count;
      } else {
        plan_.offload_modes[group] = kOptimizerOffload;
      }
    }
  }

  // A gradient's d2h copy waits until the moment phase has read the previous gradient. So an update
  // becomes two-phase only if the CPU can finish that phase before the gradient arrives.
  void AssignTwoPhaseUpdates() {
    const Bytes element_traffic = GetUpdateTraffic(input_.update.dtypes, UpdatePhase::kMoments);
    double cpu_quota = 0;  // In bytes of memory traffic.
    for (int t = input_.trace.backward_begin; t < input_.trace.size(); ++t) {
      const TraceEvent& event = input_.trace.events[t];
      const ChunkGroupId group(event.item.index());
      if (event.type == EventType::kGradient && IsReassignable(group) &&
          liveness_.GetFirstGradient(group) == t) {
        const Bytes size = element_traffic * input_.groups[group].element_count;
        const double traffic = size.ToDouble() * liveness_.GetUseProbability(group);
        if (traffic < cpu_quota || input_.forced_mode == kTwoPhaseCpuUpdate) {
          cpu_quota -= traffic;
          plan_.offload_modes[group] = kTwoPhaseCpuUpdate;
        }
      }
      cpu_quota += event.seconds * parameters_.moment_phase_fraction * input_.machine.cpu_update;
    }
  }

  void CacheShortestIntervals(std::span<IdleInterval> intervals) {
    std::vector<IdleInterval*> candidates;
    for (IdleInterval& idle : intervals) {
      if (!idle.cached && BenefitsFromCaching(idle)) candidates.push_back(&idle);
    }
    std::ranges::stable_sort(candidates, {}, [](auto* idle) { return idle->events.length(); });
    for (IdleInterval* idle : candidates) {
      if (FitsDevice(idle->events, GetSize(idle->item))) CacheItem(*idle);
    }
  }

  void PlaceGradients() {
    if (input_.forced_mode == kGradientOffload) return;
    for (const ChunkGroupId group : liveness_.first_use_order()) {
      if (plan_.offload_modes[group] != kGradientOffload) continue;
      const Bytes size = liveness_.GetExpectedGradientBytes(input_, group);
      const EventInterval live_range = liveness_.GetGradientLiveRange(group);
      if (input_.offload_optimizer && !FitsDevice(live_range, size)) continue;
      free_memory_.Add(live_range, -size);
      plan_.offload_modes[group] = kResident;
    }
  }

  // Assigns the remaining memory to prefetches, earliest deadline first.
  void SchedulePrefetches() {
    std::vector<std::pair<int, const IdleInterval*>> deadlines;
    for (const IdleInterval& idle : intervals_) {
      if (idle.cached) continue;
      if (WrapsAround(idle)) plan_.starts_on_device[ChunkGroupId(idle.item.index())] = false;
      if (idle.previous_use >= 0) deadlines.emplace_back(idle.events.end % all_events_.end, &idle);
    }
    std::ranges::sort(deadlines);
    for (const auto& [use, idle] : deadlines) {
      const Bytes size = GetSize(idle->item);
      const int min_start = WrapsAround(*idle) ? 0 : idle->events.begin;
      const int start =
          std::max(min_start, free_memory_.FindEarliestStart(size + parameters_.slack / 2, use));
      free_memory_.Add({start, use}, -size);
      if (!WrapsAround(*idle) && start == min_start) continue;  // It needs no eviction.
      plan_.evict_after[idle->previous_use] = true;
      plan_.prefetches.push_back({idle->item, start, use});
    }
    std::ranges::stable_sort(plan_.prefetches, {}, &Plan::Prefetch::start);
  }

  const PlannerInput& input_;
  const LivenessAnalysis& liveness_;
  const SearchParameters& parameters_;
  const EventInterval all_events_{0, input_.trace.size()};
  FreeMemoryTree free_memory_{
      input_.device_capacity - (parameters_.reserve_staging ? input_.device_staging : Bytes()),
      liveness_.required_bytes()};
  std::vector<IdleInterval> intervals_;  // Sorted by item.
  std::vector<size_t> first_intervals_;  // Each item's offset in `intervals_`, then its size.
  Plan plan_;
};

}  // namespace

Plan BuildPlan(const PlannerInput& input, const LivenessAnalysis& liveness,
               const SearchParameters& parameters) {
  return PlanBuilder(input, liveness, parameters).Build();
}

}  // namespace chunktide
