#include "backend/block_cache.h"

#include <random>

#include "support/status.h"

namespace chunktide {
namespace {

TEST(BlockCache, ReusesBlocksWithoutExceedingPeakUsage) {
  std::map<void*, Bytes> allocated;
  Bytes allocated_bytes;
  int allocation_count = 0;
  BlockCache cache(
      [&](Bytes size) {
        ++allocation_count;
        allocated_bytes += size;
        return allocated.emplace(new char, size).first->first;
      },
      [&](void* block, Bytes /*size*/) {
        allocated_bytes -= allocated.extract(block).mapped();
        delete static_cast<char*>(block);
      });

  std::mt19937 random(1);
  std::vector<void*> in_use;
  Bytes in_use_bytes;
  Bytes peak;
  for (int iteration = 0; iteration < 5000; ++iteration) {
    if (in_use.size() < random() % 20) {
      const Bytes size = KiB(16 << (random() % 6));
      in_use.push_back(cache.Allocate(size));
      ASSERT_EQ(allocated.at(in_use.back()), size);
      peak = std::max(peak, in_use_bytes += size);
    } else if (!in_use.empty()) {
      std::swap(in_use.back(), in_use[random() % in_use.size()]);
      in_use_bytes -= allocated.at(in_use.back());
      cache.Free(in_use.back(), allocated.at(in_use.back()));
      in_use.pop_back();
    }
    ASSERT_LE(allocated_bytes, peak);
  }

  cache.Free(cache.Allocate(MiB(1)), MiB(1));
  const int previous_count = allocation_count;
  cache.Free(cache.Allocate(MiB(1)), MiB(1));
  EXPECT_EQ(allocation_count, previous_count);

  cache.Close();
  for (void* block : in_use) cache.Free(block, allocated.at(block));
  EXPECT_EQ(allocated_bytes, Bytes());
}

}  // namespace
}  // namespace chunktide
