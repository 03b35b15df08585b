#include "runtime/plan_executor.h"

#include <algorithm>

#include "base/log.h"

namespace chunktide {

void PlanExecutor::InstallPlan(std::unique_ptr<const ActivePlan> active_plan) {
  // Deadlines keep increasing across plans, as the job queue and eviction policies require.
  cursor_ =
      std::make_unique<PlanCursor>(active_plan->input.trace, active_plan->verified.plan, now());
  const bool changed = active_ == nullptr || plan() != active_plan->verified.plan;
  if (changed) {
    ++plan_version_;
    inputs_.FreeUnusedBuffers();
  }
  active_ = std::move(active_plan);
  SetPreferredTiers();
  ResetNextUses();
  AssignUpdates();

  if (plan().on_demand && !changed) return;  // The eviction policy's buffers stay on the device.
  // With both tiers nearly full, each move frees memory for one in the other direction.
  for (bool moved = true; std::exchange(moved, false);) {
    for (const ChunkGroupId group : plan().offload_modes.ids()) {
      for (const StateType type : state_.state_types()) moved |= MoveToPreferredTier(group, type);
    }
  }
}

void PlanExecutor::AssignUpdates() {
  const LivenessAnalysis& liveness = active_->liveness;
  std::vector<HybridOptimizer::Assignment> assignments;
  int first_use = 0;
  for (const ChunkGroupId group : plan().offload_modes.ids()) {
    // A group that is not in the trace, such as an expert, is likely to follow the previous one.
    if (liveness.GetFirstUse(group) < std::ssize(events())) first_use = liveness.GetFirstUse(group);
    const StatePlacement mode = plan().offload_modes[group];
    // A CPU embedding's rows are read before any trace event.
    assignments.push_back({group, mode.updates_on_cpu(),
                           active_->input.groups[group].cpu_embedding ? 0 : first_use,
                           mode.is_two_phase ? liveness.GetFirstGradient(group) - first_use : 0});
  }
  std::ranges::stable_sort(assignments, {}, &HybridOptimizer::Assignment::first_use);
  optimizer_.SetAssignments(std::move(assignments));
  if (std::ranges::none_of(plan().offload_modes, &StatePlacement::NeedsStaging)) {
    LogIfError(chunks_.Evict(optimizer_.staging().buffer(), Tier::kDevice, now()),
               "freeing the staging ring");
  }
}

void PlanExecutor::SetPreferredTiers() {
  for (const ChunkGroupId group : plan().offload_modes.ids()) {
    const StatePlacement mode = plan().offload_modes[group];
    for (const StateType type : state_.state_types()) {
      std::optional<Tier> tier = mode.tiers[type];
      bool keeps_host_allocation = tier == Tier::kHost;
      if (type == StateType::kWeight) {
        tier = plan().starts_on_device[group] ? Tier::kDevice : Tier::kHost;
        keeps_host_allocation |=
            plan().on_demand || active_->verified.footprint.offloaded[ToItemId(group)];
      } else if (state_.layout().groups()[group].unsharded_of) {
        continue;  // See UnplannedMemory.
      }
      state_.SetPreferredTier(group, type, tier);
      chunks_.SetKeepHostAllocation(state_.buffer(group, type), keeps_host_allocation);
    }
  }
}

void PlanExecutor::ResetNextUses() {
  for (const ChunkGroupId group : active_->input.groups.ids()) {
    chunks_.SetNextUse(state_.buffer(group, StateType::kWeight),
                       GetDeadline(active_->liveness.GetFirstUse(group)));
  }
}

// Returns whether it freed a replica.
bool PlanExecutor::MoveToPreferredTier(ChunkGroupId group, StateType type) {
  const BufferId id = state_.buffer(group, type);
  const std::optional<Tier> tier = state_.preferred_tier(group, type);
  const ManagedBuffer& buffer = chunks_.buffer(id);
  if (!tier || buffer.data(GetOtherTier(*tier)) == nullptr) return false;
  if (tier == Tier::kDevice) {
    if (buffer.exists() && !buffer.is_valid(Tier::kDevice) &&
        (chunks_.allocator().GetAvailableBytes(Tier::kDevice) < buffer.size ||
         !chunks_.Fetch(id, Tier::kDevice, now()).ok())) {
      return false;
    }
    if (buffer.keeps_host_allocation) return false;
  }
  return chunks_.Evict(id, GetOtherTier(*tier), now()).ok();
}

std::optional<BufferId> PlanExecutor::FindBuffer(ItemId item) const {
  if (!active_->liveness.IsChunkGroup(item)) return inputs_.FindBuffer(item);
  return state_.buffer(ChunkGroupId(item.index()), StateType::kWeight);
}

PlanExecutor::Position PlanExecutor::MatchEvent(EventType type, ItemId item) {
  if (!cursor_) return {plan_version_};
  const int expected_index = cursor_->next_index();
  const std::optional<int> matched_index = cursor_->MatchEvent(type, item);
  // The weights of skipped events would otherwise stay on the device, with a past next use.
  for (int index = expected_index; index < matched_index.value_or(0); ++index) {
    const TraceEvent& skipped = events()[index];
    if (skipped.type == EventType::kUse && skipped.item != item &&
        active_->liveness.IsChunkGroup(skipped.item)) {
      CompleteUse(index, state_.buffer(ChunkGroupId(skipped.item.index()), StateType::kWeight));
    }
  }
  return {plan_version_, matched_index};
}

// Returns how much activations grow before the next event, if this micro-batch follows the trace.
Bytes PlanExecutor::GetExpectedGrowth() const {
  const Bytes expected = events()[cursor_->event_index()].activations;
  return std::max(expected - chunks_.budget(Tier::kDevice).usage().activations, Bytes());
}

const TraceEvent* PlanExecutor::FindRetainedSaveEvent() const {
  const ItemId item = inputs_.next_item();
  if (active_ == nullptr || item.index() >= active_->liveness.items().size()) return nullptr;
  const std::vector<int>& uses = active_->liveness.items()[item].uses;
  return !uses.empty() && events()[uses.front()].retained ? &events()[uses.front()] : nullptr;
}

void PlanExecutor::IssuePrefetches() {
  if (!cursor_) return;
  SubmitDueJobs();
  LogIfError(chunks_.allocator().EnsureFreeBytes(GetExpectedGrowth()),
             "evicting for expected activations");
}

void PlanExecutor::SubmitDueJobs() {
  cursor_->DrainPrefetches(std::bind_front(&PlanExecutor::TryPrefetch, this));
  optimizer_.ContinueUpdates(cursor_->deadline_base());
}

// Returns false if the prefetch must wait for free memory.
bool PlanExecutor::TryPrefetch(const Plan::Prefetch& prefetch) {
  const std::optional<BufferId> id = FindBuffer(prefetch.item);
  if (!id || !chunks_.buffer(*id).exists() || prefetch.use < cursor_->event_index()) return true;
  if (chunks_.buffer(*id).data(Tier::kDevice) == nullptr) {
    if (events()[prefetch.use].probability < plan().min_prefetch_probability) return true;
    // A prefetch is speculative, so it never evicts.
    const Bytes required_bytes = chunks_.buffer(*id).size + GetExpectedGrowth();
    if (chunks_.allocator().GetAvailableBytes(Tier::kDevice) < required_bytes) return false;
  }
  chunks_.SetNextUse(*id, GetDeadline(prefetch.use));
  LogIfError(chunks_.Fetch(*id, Tier::kDevice, GetDeadline(prefetch.use)), "prefetching");
  return true;
}

void PlanExecutor::OnRelease(Position position, BufferId buffer) {
  if (!cursor_) return chunks_.SetNextUse(buffer, -++release_count_);
  const auto index = position.plan_version == plan_version_ ? position.event_index : std::nullopt;
  index ? CompleteUse(*index, buffer) : chunks_.SetNextUse(buffer, ManagedBuffer::kNever);
  if (plan().on_demand) chunks_.allocator().RecordUse(buffer, now());
}

void PlanExecutor::CompleteUse(int event_index, BufferId buffer) {
  chunks_.SetNextUse(buffer, GetDeadline(active_->liveness.GetNextUse(event_index)));
  if (!plan().evict_after[event_index]) return;
  LogIfError(chunks_.Evict(buffer, Tier::kDevice, now()), "a planned eviction");
}

void PlanExecutor::BeginMicroBatch() {
  inputs_.BeginMicroBatch();
  if (cursor_) cursor_->Rewind();
}

void PlanExecutor::BeginBackward() {
  if (cursor_) cursor_->BeginBackward();
}

void PlanExecutor::EndMicroBatch() {
  if (!cursor_) return;
  const bool diverged = !cursor_->on_trace();
  cursor_->Rewind();
  if (!diverged || plan().on_demand) return;
  // Prefetched weights that were not used would otherwise keep a past next use.
  ResetNextUses();
  for (const ChunkGroupId group : active_->input.groups.ids()) {
    if (!plan().starts_on_device[group]) MoveToPreferredTier(group, StateType::kWeight);
  }
}

void PlanExecutor::BeginUpdates() {
  if (!cursor_) return;
  cursor_->Rewind();
  optimizer_.BeginUpdates(cursor_->deadline_base());
  SubmitDueJobs();
}

}  // namespace chunktide
