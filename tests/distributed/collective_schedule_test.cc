#include "distributed/collective_schedule.h"

#include <gmock/gmock.h>

#include <random>

namespace chunktide {
namespace {

using enum CollectiveSchedule::EntryType;

CollectiveSchedule MakeSchedule(size_t group_count, int64_t prefetch_bytes = 1) {
  return {IdVector<ChunkGroupId, Bytes>(group_count, Bytes(1)), Bytes(prefetch_bytes), false};
}

// Returns the entries that a micro-batch with these uses of chunk groups requires.
EventKeys RecordUses(CollectiveSchedule& schedule, const std::vector<int>& groups) {
  for (const int group : groups) schedule.RecordAccess(kGather, group);
  return schedule.TakeRequiredEntries();
}

// "+3" gathers chunk group 3, and "-3" reshards it.
std::string FormatEntries(const EventKeys& entries) {
  std::string text;
  for (const EventKey& entry : entries) {
    text += (entry.type == kGather ? "+" : "-") + std::to_string(entry.id);
  }
  return text;
}

TEST(CollectiveSchedule, GathersRecomputedLayerOnceAndRepeatedModelTwice) {
  CollectiveSchedule schedule = MakeSchedule(4);
  EXPECT_EQ(FormatEntries(RecordUses(schedule, {0, 1, 1, 0, 2, 3, 3, 2})), "+0+1-1-0+2+3-3-2");
  EXPECT_EQ(FormatEntries(RecordUses(schedule, {0, 1, 2, 3, 0, 1, 2, 3})),
            "+0-0+1-1+2-2+3-3+0-0+1-1+2-2+3-3");
}

TEST(CollectiveSchedule, OrdersExpertsByIdAndRemovesUnusedOnes) {
  CollectiveSchedule schedule = MakeSchedule(6);
  schedule.MergeEntries({RecordUses(schedule, {0, 3, 5}), RecordUses(schedule, {0, 1, 5}),
                         RecordUses(schedule, {0, 4, 5}), RecordUses(schedule, {0, 2, 5})});
  EXPECT_EQ(FormatEntries(schedule.entries()), "+0-0+1-1+2-2+3-3+4-4+5-5");
  for (int i = 0; i < 16; ++i) schedule.MergeEntries({RecordUses(schedule, {0, 2, 5})});
  EXPECT_EQ(FormatEntries(schedule.entries()), "+0-0+2-2+5-5");
}

TEST(CollectiveSchedule, PrefetchStopsAtByteLimitAndAtLiveGroup) {
  CollectiveSchedule limited = MakeSchedule(4, 2);
  limited.MergeEntries({RecordUses(limited, {0, 1, 2, 3})});
  EXPECT_EQ(limited.GetPrefetchEnd(0), limited.FindEntry(kGather, 3, 0));

  CollectiveSchedule unlimited = MakeSchedule(4, 100);
  unlimited.MergeEntries({RecordUses(unlimited, {0, 1, 2, 3, 0})});
  EXPECT_EQ(unlimited.GetPrefetchEnd(0), unlimited.FindEntry(kGather, 0, 1));
}

TEST(CollectiveSchedule, ContainsLatestRequiredEntriesInOrder) {
  std::mt19937 random(1);
  CollectiveSchedule schedule = MakeSchedule(9);
  for (int micro_batch = 0; micro_batch < 500; ++micro_batch) {
    std::vector<int> groups(random() % 20);
    for (int& group : groups) group = static_cast<int>(random() % 9);
    const EventKeys required = RecordUses(schedule, groups);
    schedule.MergeEntries({required});
    const EventKeys& entries = schedule.entries();
    size_t next_index = 0;
    for (const EventKey& entry : required) {
      ASSERT_EQ(std::ranges::count(entries, entry), 1);
      const size_t index = std::ranges::find(entries, entry) - entries.begin();
      ASSERT_GE(index, next_index);
      if (entry.type == kGather) next_index = index + 1;
    }
  }
}

}  // namespace
}  // namespace chunktide
