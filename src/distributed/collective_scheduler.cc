#include "distributed/collective_scheduler.h"

namespace chunktide {

using enum CollectiveSchedule::EntryType;

void CollectiveScheduler::StartSchedule(const CollectiveSchedule& schedule, bool reduce_gradients) {
  SetUnscheduledGroup(std::nullopt);
  schedule_ = &schedule;
  reduce_gradients_ = reduce_gradients;
  next_index_ = next_gather_index_ = 0;
}

absl::Status CollectiveScheduler::FinishSchedule() {
  if (schedule_ != nullptr && !schedule_->entries().empty()) {
    CT_RETURN_IF_ERROR(AdvanceThrough(schedule_->entries().size() - 1));
  }
  schedule_ = nullptr;
  return absl::OkStatus();
}

absl::StatusOr<bool> CollectiveScheduler::TryUnshard(ChunkGroupId group) {
  if (reached_[group]) return true;
  const std::optional<size_t> index = FindEntry(kGather, group.index());
  if (index) CT_RETURN_IF_ERROR(AdvanceThrough(*index));
  return index && gatherer_.IsUnsharded(group);
}

absl::StatusOr<bool> CollectiveScheduler::TryReduce(TensorId tensor, Allocation& gradient) {
  const std::optional<size_t> index = FindEntry(kReduce, tensor.index());
  if (index) CT_RETURN_IF_ERROR(AdvanceThrough(*index, std::move(gradient)));
  return index.has_value();
}

void CollectiveScheduler::SetUnscheduledGroup(std::optional<ChunkGroupId> group) {
  if (unscheduled_group_ && unscheduled_group_ != group) {
    reached_[*unscheduled_group_] = false;
    gatherer_.Reshard(*unscheduled_group_);
  }
  unscheduled_group_ = group;
  if (group) reached_[*group] = true;
}

absl::Status CollectiveScheduler::AdvanceThrough(size_t last_index, Allocation gradient) {
  const EventKeys& entries = schedule_->entries();
  for (; next_index_ <= last_index; ++next_index_) {
    const auto [type, id, occurrence] = entries[next_index_];
    const ChunkGroupId group(id);
    if (type == kReshard) gatherer_.Reshard(group);
    if (type == kReduce && reduce_gradients_) {
      CT_RETURN_IF_ERROR(reducer_.ReduceGradient(
          TensorId(id), next_index_ == last_index ? std::exchange(gradient, {}) : Allocation()));
    }
    for (; next_gather_index_ < schedule_->GetPrefetchEnd(next_index_); ++next_gather_index_) {
      const EventKey& entry = entries[next_gather_index_];
      if (entry.type != kGather) continue;
      CT_RETURN_IF_ERROR(gatherer_.Unshard(ChunkGroupId(entry.id), /*retain=*/true));
    }
    if (type != kReduce) reached_[group] = type == kGather && gatherer_.IsUnsharded(group);
  }
  return absl::OkStatus();
}

}  // namespace chunktide
