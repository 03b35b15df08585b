#pragma once

#include "distributed/collective_schedule.h"
#include "distributed/gradient_reducer.h"
#include "distributed/weight_gatherer.h"

namespace chunktide {

// Issues a schedule's collectives as the model reaches their entries, including those that it
// skips, so every rank issues the same collectives in the same order. Thread-compatible.
class CollectiveScheduler {
 public:
  CollectiveScheduler(WeightGatherer& gatherer, GradientReducer& reducer)
      : gatherer_(gatherer), reducer_(reducer), reached_(gatherer.sizes().size(), false) {}

  // The previous schedule must be finished. Without `reduce_gradients`, kReduce entries do nothing.
  void StartSchedule(const CollectiveSchedule& schedule, bool reduce_gradients);
  // Issues the remaining entries, which reshards the groups that are not in use.
  absl::Status FinishSchedule();

  // Each returns false, and does nothing, if the rest of the schedule has no such entry.
  absl::StatusOr<bool> TryUnshard(ChunkGroupId group);
  absl::StatusOr<bool> TryReduce(TensorId tensor, Allocation& gradient);

  // Records a group that was unsharded outside the schedule, and reshards the previous one.
  void SetUnscheduledGroup(std::optional<ChunkGroupId> group);

 private:
  std::optional<size_t> FindEntry(CollectiveSchedule::EntryType type, size_t id) const {
    return schedule_ != nullptr ? schedule_->FindEntry(type, id, next_index_) : std::nullopt;
  }
  absl::Status AdvanceThrough(size_t last_index, Allocation gradient = {});

  WeightGatherer& gatherer_;
  GradientReducer& reducer_;
  const CollectiveSchedule* schedule_ = nullptr;
  bool reduce_gradients_ = false;
  size_t next_index_ = 0;
  size_t next_gather_index_ = 0;
  IdVector<ChunkGroupId, bool> reached_;  // Unsharded for the current use, and not by a prefetch.
  std::optional<ChunkGroupId> unscheduled_group_;
};

}  // namespace chunktide
