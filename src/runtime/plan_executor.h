#pragma once

#include <memory>
#include <optional>

#include "chunk/model_state.h"
#include "optim/hybrid_optimizer.h"
#include "plan/activation_selection.h"
#include "runtime/checkpoint_input_store.h"
#include "runtime/plan_cursor.h"

namespace chunktide {

// Executes the plan: prefetches, evicts, launches updates early, and tells the ChunkManager each
// buffer's next use. These are only optimizations, so no method fails: what is skipped here is done
// on demand. Without a plan, the least recently used weights are evicted first. Thread-compatible.
class PlanExecutor {
 public:
  struct Position {
    int64_t plan_version = 0;
    std::optional<int> event_index;  // Set if the event matched one in that plan's trace.
  };

  PlanExecutor(ModelState& state, HybridOptimizer& optimizer, CheckpointInputStore& inputs)
      : state_(state), chunks_(state.chunks()), optimizer_(optimizer), inputs_(inputs) {}

  // Call between micro-batches. Moves all state to its new tier, as far as free memory allows.
  void InstallPlan(std::unique_ptr<const ActivePlan> active_plan);
  const ActivePlan* active_plan() const { return active_.get(); }
  int64_t plan_version() const { return plan_version_; }

  // For each trace event, call MatchEvent, fetch the buffer, then call IssuePrefetches. Call
  // OnRelease when its use count reaches 0.
  Position MatchEvent(EventType type, ItemId item);
  void IssuePrefetches();
  void OnRelease(Position position, BufferId buffer);

  void BeginMicroBatch();
  void BeginBackward();
  void EndMicroBatch();
  void BeginUpdates();

  // The deadline of the current event.
  Deadline now() const { return cursor_ ? GetDeadline(cursor_->event_index()) : 0; }

  // Returns the event that saves the next checkpoint input, if the plan retains its region's
  // activations, and otherwise null.
  const TraceEvent* FindRetainedSaveEvent() const;

 private:
  const Plan& plan() const { return active_->verified.plan; }
  const std::vector<TraceEvent>& events() const { return active_->input.trace.events; }
  Deadline GetDeadline(int event_index) const { return cursor_->deadline_base() + event_index; }
  std::optional<BufferId> FindBuffer(ItemId item) const;
  Bytes GetExpectedGrowth() const;
  void SubmitDueJobs();
  bool TryPrefetch(const Plan::Prefetch& prefetch);
  void CompleteUse(int event_index, BufferId buffer);
  void SetPreferredTiers();
  void AssignUpdates();
  void ResetNextUses();
  bool MoveToPreferredTier(ChunkGroupId group, StateType type);

  ModelState& state_;
  ChunkManager& chunks_;
  HybridOptimizer& optimizer_;
  CheckpointInputStore& inputs_;
  std::unique_ptr<const ActivePlan> active_;
  std::unique_ptr<PlanCursor> cursor_;
  int64_t plan_version_ = 0;
  int64_t release_count_ = 0;
};

}  // namespace chunktide
