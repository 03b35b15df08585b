#include "chunk/layout.h"

#include <random>

#include "support/status.h"

namespace chunktide {
namespace {

TEST(Layout, LargeTensorsStartGroupsAndSmallOnesFillTails) {
  const Layout layout(
      {{"large", 600}, {"small", 100}, {"frozen", 10, false}, {"next", 65}, {"empty", 0}}, 256);
  ASSERT_EQ(layout.groups().size(), 3);
  EXPECT_EQ(layout.groups()[ChunkGroupId(0)].element_count, 768);
  EXPECT_EQ(layout.locations()[TensorId(1)].group, ChunkGroupId(0));
  EXPECT_EQ(layout.locations()[TensorId(1)].offset, 640);
  EXPECT_FALSE(layout.groups()[layout.locations()[TensorId(2)].group].trainable);
  EXPECT_EQ(layout.locations()[TensorId(3)].group, ChunkGroupId(2));
  EXPECT_EQ(layout.chunk_count(), 5);
}

TEST(Layout, TensorsAreAlignedDisjointAndWithinTheirGroups) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    TensorSpecs tensors;
    while (random() % 20 != 0) {
      tensors.Add(
          {"", static_cast<int64_t>(random() % (1U << (random() % 14))), random() % 3 != 0});
    }
    const Layout layout(tensors, 1 + static_cast<int64_t>(random() % 3000));
    for (const Layout::ChunkGroup& group : layout.groups()) {
      int64_t end = 0;
      for (const TensorId tensor : group.tensors) {
        const Layout::TensorLocation& location = layout.locations()[tensor];
        EXPECT_GE(location.offset, end);
        EXPECT_EQ(location.offset % Layout::kAlignment, 0);
        end = location.offset + location.element_count;
      }
      EXPECT_LE(end, group.element_count);
      EXPECT_EQ(group.element_count % layout.chunk_size(), 0);
    }
  }
}

TEST(Layout, ChunkSizeSearchMinimizesPaddingOfRealShapes) {
  for (const auto& [width, inner] :
       {std::pair<int64_t, int64_t>{4096, 11008}, {3200, 8640}, {768, 3072}, {576, 1536}}) {
    TensorSpecs tensors = {{"embedding", 50257 * width}};
    for (int layer = 0; layer < 12; ++layer) {
      for (const int64_t columns :
           {int64_t{1}, width, width / 4, width / 4, width, int64_t{1}, inner, inner, inner}) {
        tensors.Add({"", width * columns});
      }
    }
    EXPECT_LT(Layout::SearchChunkSize(tensors).padding_fraction(), width > 1000 ? 0.005 : 0.02)
        << width;
  }
}

}  // namespace
}  // namespace chunktide
