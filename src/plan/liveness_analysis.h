#pragma once

#include <algorithm>
#include <vector>

#include "plan/planner_input.h"

namespace chunktide {

// The trace events [begin, end). An `end` above the trace's size wraps into the next micro-batch.
struct EventInterval {
  int begin = 0;
  int end = 0;

  int length() const { return end - begin; }

  // Calls `visit(begin, end)` for the one or two subranges that lie within [0, event_count).
  void ForEachSubrange(int event_count, auto visit) const {
    if (length() <= 0) return;
    if (begin < event_count) visit(begin, std::min(end, event_count));
    if (end > event_count) visit(std::max(begin - event_count, 0), end - event_count);
  }
};

// Indexes a trace by item: when each item and each gradient is needed. It depends only on the
// PlannerInput, so all candidate plans share it.
class LivenessAnalysis {
 public:
  struct Item {
    Bytes size;
    std::vector<int> uses;  // Ascending event indices. A checkpoint input's first is its kSave.
  };

  explicit LivenessAnalysis(const PlannerInput& input);

  const IdVector<ItemId, Item>& items() const { return items_; }
  bool IsChunkGroup(ItemId item) const { return item.index() < groups_.size(); }

  // The first event that reads `group`, or its unsharded group. The trace's size if there is none.
  int GetFirstUse(ChunkGroupId group) const { return groups_[group].first_use; }
  // The next use of that event's item. An index past the trace is in the next micro-batch.
  int GetNextUse(int event_index) const { return next_uses_[event_index]; }
  const std::vector<ChunkGroupId>& first_use_order() const { return first_use_order_; }
  // Golden-ratio order: every prefix is distributed evenly over the trace.
  const std::vector<ChunkGroupId>& spread_order() const { return spread_order_; }

  // The trace's size if `group` receives no gradient.
  int GetFirstGradient(ChunkGroupId group) const { return groups_[group].first_gradient; }
  // From the first gradient of `group` to its update.
  EventInterval GetGradientLiveRange(ChunkGroupId group) const { return groups_[group].live_range; }
  // The probability that a step uses `group`. It is 1 for a group that the trace never uses.
  double GetUseProbability(ChunkGroupId group) const { return groups_[group].use_probability; }
  // The gradient's mean size on the device. ChunkManager evicts in a step that needs more.
  Bytes GetExpectedGradientBytes(const PlannerInput& input, ChunkGroupId group) const {
    return input.RoundUpForDevice(
        input.GetStateBytes(group, StateType::kGradient).ScaleBy(GetUseProbability(group)));
  }
  // Whether any gradient is added to an earlier one, or converted to a wider dtype.
  bool accumulates_gradients() const { return accumulates_gradients_; }
  // For each event: its activations plus the items in use.
  const std::vector<Bytes>& required_bytes() const { return required_bytes_; }

 private:
  struct Group {
    int first_use;
    int first_gradient;
    EventInterval live_range;  // Of the gradient.
    double use_probability;
  };

  void AnalyzeItems(const PlannerInput& input);
  void AnalyzeGroups(const PlannerInput& input);

  IdVector<ItemId, Item> items_;
  IdVector<ChunkGroupId, Group> groups_;
  std::vector<int> next_uses_;
  std::vector<ChunkGroupId> first_use_order_;
  std::vector<ChunkGroupId> spread_order_;
  bool accumulates_gradients_;
  std::vector<Bytes> required_bytes_;
};

// Sums byte counts over event intervals, in a difference array.
class Occupancy {
 public:
  explicit Occupancy(int event_count) : deltas_(event_count + 1) {}
  void Add(EventInterval interval, Bytes amount);
  std::vector<Bytes> ComputeTotals() const;

 private:
  std::vector<Bytes> deltas_;
};

}  // namespace chunktide
