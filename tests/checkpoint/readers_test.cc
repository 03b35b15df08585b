#include <random>

#include "base/throw.h"
#include "support/reader_properties.h"
#include "support/status.h"

namespace chunktide {
namespace {

// Modifies up to two of the first `header_size` bytes, and truncates the file in every tenth trial.
void ExpectHandlesCorruption(const std::string& fixture, bool (*check)(std::string_view),
                             size_t header_size, int trial_count) {
  const std::string original =
      OrThrow(ReadFile(CHUNKTIDE_TESTS_DIRECTORY "/fixtures/" + fixture, MiB(1)));
  ASSERT_TRUE(check(original));
  std::mt19937 random(1);
  int accepted_count = 0;
  for (int trial = 0; trial < trial_count; ++trial) {
    std::string corrupt = original;
    for (uint64_t edit_count = 1 + random() % 2; edit_count > 0; --edit_count) {
      corrupt[random() % std::min(header_size, original.size())] =
          "0123456789-\"[]{},e.\xff"[random() % 20];
    }
    if (trial % 10 == 0) corrupt.resize(random() % original.size());
    accepted_count += check(corrupt) ? 1 : 0;
  }
  EXPECT_GT(accepted_count, 0);
  EXPECT_LT(accepted_count, trial_count);
}

TEST(ReaderProperty, HandlesCorruptSafetensors) {
  ExpectHandlesCorruption("checkpoint-v1/weights-0.safetensors", CheckAnySafetensors, 1200, 1500);
}
TEST(ReaderProperty, HandlesCorruptNpy) {
  ExpectHandlesCorruption("tokens.npy", CheckAnyNpy, 200, 3000);
}
TEST(ReaderProperty, HandlesCorruptManifest) {
  ExpectHandlesCorruption("checkpoint-v1/manifest.json", CheckAnyManifest, 1 << 20, 1500);
}
TEST(ReaderProperty, HandlesCorruptTrace) {
  ExpectHandlesCorruption("trace-v1.json", CheckAnyTrace, 1 << 20, 300);
}

}  // namespace
}  // namespace chunktide
