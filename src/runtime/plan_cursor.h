#pragma once

#include <array>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "plan/plan.h"

namespace chunktide {

// The model's position in the planned trace. If execution diverges from the trace, the cursor
// resumes at the next matching event, so evaluation and skipped branches still get prefetches.
class PlanCursor {
 public:
  // `trace` and `plan` must outlive the cursor.
  PlanCursor(const Trace& trace, const Plan& plan, int64_t deadline_base = 0);

  // Moves to the matching event and returns its index. Returns nullopt without moving if the
  // current phase, forward or backward, has no such event.
  std::optional<int> MatchEvent(EventType type, ItemId item);
  // Passes each prefetch whose start has been reached to `try_prefetch`, in order. If that returns
  // false, the next call resumes at the same prefetch, unless the cursor has been rewound.
  void DrainPrefetches(absl::FunctionRef<bool(const Plan::Prefetch&)> try_prefetch);

  void Rewind();
  void BeginBackward() { in_backward_ = true; }

  // The latest matched event, or 0 if there is none.
  int event_index() const { return std::max(next_index_ - 1, 0); }
  int next_index() const { return next_index_; }
  // The deadline of this micro-batch's first event. It grows with every rewind.
  int64_t deadline_base() const { return deadline_base_; }
  // Whether every event since the rewind was the expected one.
  bool on_trace() const { return on_trace_; }

 private:
  void RewindTo(int index);

  const Trace& trace_;
  const Plan& plan_;
  std::array<IdVector<ItemId, std::vector<int>>, 3> occurrences_;  // By EventType.
  int next_index_ = 0;
  size_t next_prefetch_ = 0;
  int64_t deadline_base_;
  bool in_backward_ = false;
  bool on_trace_ = true;
};

}  // namespace chunktide
