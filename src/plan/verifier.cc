#include "plan/verifier.h"

#include <algorithm>
#include <format>

#include "base/status.h"

namespace chunktide {
namespace {

constexpr int kNone = -1;

absl::Status MakePlanError(ItemId item, std::string_view violation, int event_index) {
  return absl::InternalError(
      std::format("invalid plan: item {} {} at event {}", item.index(), violation, event_index));
}

absl::Status CheckPrefetch(const Trace& trace, const Plan::Prefetch& prefetch,
                           const IdVector<ItemId, int>& resident_since,
                           const IdVector<ItemId, int>& release_indices) {
  const auto [item, start, use] = prefetch;
  if (use < start || use >= trace.size() || trace.events[use].item != item) {
    return MakePlanError(item, "is fetched without a matching use", start);
  }
  if (resident_since[item] == kNone && release_indices[item] < start) return absl::OkStatus();
  return MakePlanError(item, "is fetched while present", start);
}

// Adds each item's resident intervals to `device`, and sets `offloaded` for the evicted items.
absl::Status ReplayTransfers(const PlannerInput& input, const LivenessAnalysis& liveness,
                             const Plan& plan, Occupancy& device,
                             IdVector<ItemId, bool>& offloaded) {
  const int event_count = input.trace.size();
  IdVector<ItemId, int> resident_since(liveness.items().size(), kNone);
  IdVector<ItemId, int> release_indices(liveness.items().size(), kNone);
  const auto end_residency = [&](ItemId item, int end) {
    device.Add({std::exchange(resident_since[item], kNone), end},
               input.RoundUpForDevice(liveness.items()[item].size));
  };
  for (const ChunkGroupId group : input.groups.ids()) {
    if (plan.starts_on_device[group]) resident_since[ToItemId(group)] = 0;
    offloaded[ToItemId(group)] = !plan.starts_on_device[group];
  }
  auto prefetch = plan.prefetches.begin();
  for (int t = 0; t < event_count; ++t) {
    for (; prefetch != plan.prefetches.end() && prefetch->start == t; ++prefetch) {
      CT_RETURN_IF_ERROR(CheckPrefetch(input.trace, *prefetch, resident_since, release_indices));
      resident_since[prefetch->item] = t;
    }
    const TraceEvent& event = input.trace.events[t];
    if (event.type == EventType::kGradient) continue;
    if (event.type == EventType::kSave) resident_since[event.item] = t;
    if (resident_since[event.item] == kNone) return MakePlanError(event.item, "is missing", t);
    release_indices[event.item] = event.release_index;
    if (plan.evict_after[t]) offloaded[event.item] = true;
    const bool freed = !liveness.IsChunkGroup(event.item) && liveness.GetNextUse(t) >= event_count;
    if (plan.evict_after[t] || freed) end_residency(event.item, event.release_index + 1);
  }
  if (prefetch != plan.prefetches.end()) {
    return MakePlanError(prefetch->item, "is fetched out of order", prefetch->start);
  }
  for (const ChunkGroupId group : input.groups.ids()) {
    const bool is_resident = resident_since[ToItemId(group)] != kNone;
    if (is_resident != plan.starts_on_device[group]) {
      return MakePlanError(ToItemId(group), "is not in its initial tier", event_count);
    }
    if (is_resident) end_residency(ToItemId(group), event_count);
  }
  return absl::OkStatus();
}

Bytes ComputeHostBytes(const PlannerInput& input, const LivenessAnalysis& liveness,
                       const Plan& plan, const IdVector<ItemId, bool>& offloaded) {
  Bytes total;
  for (const ItemId item : liveness.items().ids()) {
    const bool cpu_update = liveness.IsChunkGroup(item) &&
                            plan.offload_modes[ChunkGroupId(item.index())].updates_on_cpu();
    if (offloaded[item] || cpu_update) total += input.RoundUpForHost(liveness.items()[item].size);
  }
  for (const ChunkGroupId group : input.groups.ids()) {
    const StatePlacement mode = plan.offload_modes[group];
    if (mode.gradient_tier() != Tier::kHost) continue;
    total += input.RoundUpForHost(input.GetStateBytes(group, StateType::kGradient));
    if (mode.optimizer_tier() != Tier::kDevice) {
      total += input.GetOptimizerBytes(group, input.host_granularity);
    }
  }
  if (liveness.accumulates_gradients() &&
      std::ranges::contains(plan.offload_modes, Tier::kHost, &StatePlacement::gradient_tier)) {
    total += input.host_staging;
  }
  return total;
}

}  // namespace

absl::StatusOr<Footprint> VerifyPlan(const PlannerInput& input, const LivenessAnalysis& liveness,
                                     const Plan& plan) {
  const int event_count = input.trace.size();
  if (std::ssize(plan.evict_after) != event_count) {
    return absl::InternalError(std::format("invalid plan: it has {} events, and the trace has {}",
                                           plan.evict_after.size(), event_count));
  }
  Footprint footprint;
  footprint.offloaded.assign(liveness.items().size(), false);
  Occupancy device(event_count);
  CT_RETURN_IF_ERROR(ReplayTransfers(input, liveness, plan, device, footprint.offloaded));

  for (const ChunkGroupId group : input.groups.ids()) {
    const StatePlacement mode = plan.offload_modes[group];
    if ((mode == offload_mode::kFrozen) == input.groups[group].trainable) {
      return MakePlanError(ToItemId(group), "has an offload mode that contradicts `trainable`", 0);
    }
    if (mode.optimizer_tier() == Tier::kDevice) {
      device.Add({0, event_count}, input.GetOptimizerBytes(group, input.device_granularity));
    }
    if (mode == offload_mode::kResident) {
      device.Add(liveness.GetGradientLiveRange(group),
                 liveness.GetExpectedGradientBytes(input, group));
    }
  }
  const Bytes staging = std::ranges::any_of(plan.offload_modes, &StatePlacement::NeedsStaging)
                            ? input.device_staging
                            : Bytes();

  footprint.device = device.ComputeTotals();
  for (int t = 0; t < event_count; ++t) {
    Bytes& total = footprint.device[t];
    total += input.GetActivationBytes(t) + staging;
    // The staging ring is evicted at an event where it does not fit.
    const Bytes limit = std::max(input.device_capacity, liveness.required_bytes()[t] + staging);
    footprint.device_excess = std::max(footprint.device_excess, total - limit);
    footprint.device_peak = std::max(footprint.device_peak, std::min(total, input.device_capacity));
  }
  footprint.host = ComputeHostBytes(input, liveness, plan, footprint.offloaded);
  footprint.host_excess = std::max(footprint.host - input.host_capacity, Bytes());
  return footprint;
}

}  // namespace chunktide
