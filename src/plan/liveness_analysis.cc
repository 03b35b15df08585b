#include "plan/liveness_analysis.h"

#include <cmath>
#include <numbers>
#include <numeric>

namespace chunktide {

LivenessAnalysis::LivenessAnalysis(const PlannerInput& input)
    : next_uses_(input.trace.size()),
      accumulates_gradients_(input.micro_batch_count > 1 ||
                             input.update.dtypes.gradient != input.update.dtypes.weight) {
  AnalyzeItems(input);
  AnalyzeGroups(input);
  std::ranges::stable_sort(first_use_order_, {}, [&](ChunkGroupId id) { return GetFirstUse(id); });
  IdVector<ChunkGroupId, double> positions(groups_.size(), 1);
  for (double index = 0; const ChunkGroupId group : first_use_order_) {
    if (GetFirstUse(group) == input.trace.size()) break;
    positions[group] = std::fmod(std::numbers::phi * index++, 1);
  }
  spread_order_ = first_use_order_;
  std::ranges::stable_sort(spread_order_, {}, [&](ChunkGroupId id) { return positions[id]; });
}

void LivenessAnalysis::AnalyzeItems(const PlannerInput& input) {
  for (const ChunkGroupId group : input.groups.ids()) {
    items_.Add({.size = input.GetStateBytes(group, StateType::kWeight)});
  }
  Occupancy required(input.trace.size());
  for (int t = 0; t < input.trace.size(); ++t) {
    const TraceEvent& event = input.trace.events[t];
    required.Add({t, t + 1}, input.GetActivationBytes(t));
    if (event.type == EventType::kGradient) continue;
    if (event.item.index() >= items_.size()) items_.resize(event.item.index() + 1);
    Item& item = items_[event.item];
    if (event.type == EventType::kSave) item.size = Bytes(event.size);
    if (!item.uses.empty()) next_uses_[item.uses.back()] = t;
    item.uses.push_back(t);
    next_uses_[t] = item.uses.front() + input.trace.size();
    required.Add({t, event.release_index + 1}, input.RoundUpForDevice(item.size));
  }
  required_bytes_ = required.ComputeTotals();
}

void LivenessAnalysis::AnalyzeGroups(const PlannerInput& input) {
  const int event_count = input.trace.size();
  for (const ChunkGroupId id : input.groups.ids()) {
    const auto& uses = items_[ToItemId(input.groups[id].unsharded_group.value_or(id))].uses;
    const double probability = uses.empty() ? 1 : input.trace.events[uses.front()].probability;
    first_use_order_.push_back(
        groups_.Add({.first_use = uses.empty() ? event_count : uses.front(),
                     .first_gradient = event_count,
                     .live_range = {0, event_count},
                     .use_probability = 1 - std::pow(1 - probability, input.micro_batch_count)}));
  }
  IdVector<ChunkGroupId, int64_t> received_elements(groups_.size());
  for (int t = 0; t < event_count; ++t) {
    const TraceEvent& event = input.trace.events[t];
    if (event.type != EventType::kGradient) continue;
    const ChunkGroupId id(event.item.index());
    Group& group = groups_[id];
    group.first_gradient = std::min(group.first_gradient, t);
    if (received_elements[id] == 0 && input.micro_batch_count == 1 && group.first_use <= t) {
      group.live_range = {t, event_count + group.first_use};
    }
    received_elements[id] += event.size;
    accumulates_gradients_ |= received_elements[id] > input.groups[id].element_count;
  }
}

void Occupancy::Add(EventInterval interval, Bytes amount) {
  interval.ForEachSubrange(static_cast<int>(deltas_.size()) - 1, [&](int begin, int end) {
    deltas_[begin] += amount;
    deltas_[end] -= amount;
  });
}

std::vector<Bytes> Occupancy::ComputeTotals() const {
  std::vector<Bytes> totals(deltas_.size() - 1);
  std::partial_sum(deltas_.begin(), deltas_.end() - 1, totals.begin());
  return totals;
}

}  // namespace chunktide
