#include "chunk/compaction.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <map>
#include <random>
#include <sstream>

namespace chunktide {
namespace {

using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::IsEmpty;

// The planner never dereferences an address.
const std::byte* GetAddress(int64_t mebibytes) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<const std::byte*>((GiB(1) + MiB(mebibytes)).count());
}

// Each word is a type and a size in MiB: `_` free, `a` activation, `c` chunk, `b` busy chunk, `p`
// chunk that cannot be evicted, `r` retired, `u` unmapped.
std::vector<CompactionBlock> ParseHeap(const std::string& description) {
  std::istringstream words(description);
  std::vector<CompactionBlock> blocks;
  char type = 0;
  for (int64_t offset = 0, size = 0; words >> type >> size; offset += size) {
    if (type == 'u') continue;
    const bool can_evict = type == 'c' || type == 'b';
    blocks.push_back({{GetAddress(offset), MiB(size), type == '_'},
                      can_evict || type == 'p',
                      can_evict,
                      type == 'r',
                      type == 'b'});
  }
  return blocks;
}

CompactionPlan Plan(const std::string& heap, int64_t size, HeapPlacement placement) {
  return PlanCompaction(ParseHeap(heap), MiB(size), placement).value_or(CompactionPlan());
}

TEST(Compaction, MovesChunksFromTheLowestRangeToTheHighestFreeBytes) {
  const CompactionPlan plan = Plan("a4 c4 _4 c8 _20", 8, HeapPlacement::kLowestAddress);
  EXPECT_EQ(plan.address, GetAddress(4));
  EXPECT_THAT(plan.relocations, ElementsAre(FieldsAre(GetAddress(4), GetAddress(36))));
}

TEST(Compaction, LowestCostAvoidsBusyChunks) {
  const CompactionPlan plan = Plan("_6 c4 a2 _6 b2 a2 _4", 8, HeapPlacement::kLowestCost);
  EXPECT_THAT(plan.relocations, ElementsAre(FieldsAre(GetAddress(6), GetAddress(22))));
}

TEST(Compaction, ClearsADestinationForAChunkThatFitsNowhere) {
  const CompactionPlan plan = Plan("_8 c8 a2 _4 c4 a2 _4", 16, HeapPlacement::kLowestAddress);
  EXPECT_THAT(plan.relocations, ElementsAre(FieldsAre(GetAddress(22), GetAddress(28)),
                                            FieldsAre(GetAddress(8), GetAddress(18))));
  EXPECT_THAT(plan.evictions, IsEmpty());
}

TEST(Compaction, EvictsOnlyIfNoRangeCanBeClearedOtherwise) {
  EXPECT_THAT(Plan("_8 c8 a2 _4 a2 _4", 16, HeapPlacement::kLowestAddress).evictions,
              ElementsAre(GetAddress(8)));
  EXPECT_EQ(Plan("_6 c10 a2 _8 r8", 16, HeapPlacement::kLowestAddress).evictions.size(), 0);
}

TEST(Compaction, FailsWithoutAClearableRangeOrEnoughFreeBytes) {
  for (const char* heap : {"_8 a2 _8", "_8 u20 _8", "_8 p8 a2 _4 a2 _4", "c16 _8"}) {
    EXPECT_EQ(PlanCompaction(ParseHeap(heap), MiB(16), HeapPlacement::kLowestCost), std::nullopt)
        << heap;
  }
}

TEST(Compaction, RandomPlansNeverOverwriteLiveBytes) {
  int relocation_count = 0;
  for (int seed = 0; seed < 2000; ++seed) {
    std::mt19937 random(seed);
    std::string heap;
    for (int index = 0; index < 40; ++index) {
      heap += "_____ccccccbbprau"[random() % 17] +
              std::to_string(1 + random() % (2 << random() % 5)) + " ";
    }
    const Bytes size = MiB(2 + static_cast<int64_t>(random() % 40));
    const std::vector<CompactionBlock> blocks = ParseHeap(heap);
    const auto plan = PlanCompaction(blocks, size, static_cast<HeapPlacement>(seed % 3));
    if (!plan) continue;
    SCOPED_TRACE(heap);

    constexpr Bytes kUnit = KiB(512);
    std::map<const std::byte*, bool> is_free;  // For each unit.
    const auto set_free = [&](const std::byte* address, Bytes range_size, bool value) {
      const Bytes misalignment((address - GetAddress(0)) % kUnit.count());
      for (Bytes offset = -misalignment; offset < range_size - misalignment; offset += kUnit) {
        ASSERT_TRUE(value || is_free[address + offset]);
        is_free[address + offset] = value;
      }
    };
    const auto get_block = [&](const std::byte* address) {
      return *std::ranges::find(blocks, address, &HeapBlock::address);
    };
    for (const CompactionBlock& block : blocks) {
      if (block.is_free) set_free(block.address, block.size, true);
    }
    for (const std::byte* address : plan->deferred_frees) {
      ASSERT_TRUE(get_block(address).is_deferred_free);
      set_free(address, get_block(address).size, true);
    }
    for (const std::byte* address : plan->evictions) {
      ASSERT_TRUE(get_block(address).can_evict);
      set_free(address, get_block(address).size, true);
    }
    for (const auto& [source, destination] : plan->relocations) {
      ASSERT_TRUE(get_block(source).can_relocate);
      set_free(destination, get_block(source).size, false);
      set_free(source, get_block(source).size, true);
      ++relocation_count;
    }
    set_free(plan->address, size, false);
  }
  EXPECT_GT(relocation_count, 1000);
}

}  // namespace
}  // namespace chunktide
