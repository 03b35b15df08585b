#include "runtime/plan_cursor.h"

#include "support/planner_inputs.h"
#include "support/status.h"

namespace chunktide {
namespace {

int CountDrainedPrefetches(PlanCursor& cursor) {
  int count = 0;
  cursor.DrainPrefetches([&](const Plan::Prefetch&) {
    ++count;
    return true;
  });
  return count;
}

TEST(PlanCursor, RetriesRejectedPrefetchBeforeLaterOnes) {
  const Trace trace = MakeChainInput(4, 1, 1).trace;
  const Plan plan{.prefetches = {{ItemId(2), 0, 2}, {ItemId(3), 0, 3}}};
  PlanCursor cursor(trace, plan);
  cursor.DrainPrefetches([](const Plan::Prefetch& prefetch) { return prefetch.item != ItemId(2); });
  EXPECT_EQ(CountDrainedPrefetches(cursor), 2);
  EXPECT_EQ(CountDrainedPrefetches(cursor), 0);
}

TEST(PlanCursor, ResumesAtMatchingEventAfterSkipsAndRepeats) {
  const Trace trace = MakeChainInput(4, 1, 1).trace;
  const Plan plan{.prefetches = {{ItemId(2), 0, 2}, {ItemId(3), 1, 3}, {ItemId(0), 5, 10}}};
  PlanCursor cursor(trace, plan);
  EXPECT_EQ(cursor.MatchEvent(EventType::kUse, ItemId(0)), 0);
  EXPECT_EQ(CountDrainedPrefetches(cursor), 1);
  EXPECT_TRUE(cursor.on_trace());
  EXPECT_EQ(cursor.MatchEvent(EventType::kUse, ItemId(3)), 3);
  EXPECT_FALSE(cursor.on_trace());
  EXPECT_EQ(cursor.MatchEvent(EventType::kUse, ItemId(9)), std::nullopt);

  // A second forward rewinds the cursor, and does not match events of the backward.
  EXPECT_EQ(cursor.MatchEvent(EventType::kUse, ItemId(0)), 0);
  EXPECT_EQ(cursor.deadline_base(), trace.size());
  EXPECT_EQ(CountDrainedPrefetches(cursor), 1);
  cursor.BeginBackward();
  EXPECT_EQ(cursor.MatchEvent(EventType::kUse, ItemId(2)), 6);
  EXPECT_EQ(CountDrainedPrefetches(cursor), 2);
}

}  // namespace
}  // namespace chunktide
