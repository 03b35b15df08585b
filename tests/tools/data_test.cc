#include <numeric>

#include "data/masker.h"
#include "data/sampler.h"
#include "support/npy.h"
#include "support/status.h"

namespace chunktide::data {
namespace {

using ::testing::ElementsAre;

class Data : public ::testing::Test {
 protected:
  TokenFile OpenFile(const std::string& name, const std::string& contents) {
    OrThrow(OrThrow(File::Open(directory_ / name, File::kTruncate)).Append(contents));
    return OrThrow(TokenFile::Open(directory_ / name));
  }
  static std::vector<int64_t> ReadTokens(TokenFile file, int64_t length, size_t tokens,
                                         std::optional<uint64_t> seed = std::nullopt) {
    std::vector<int64_t> batch(tokens);
    OrThrow(OrThrow(Sampler::Create(std::move(file), length, seed)).Read(0, absl::MakeSpan(batch)));
    return batch;
  }

  const TempDirectory directory_;
};

TEST_F(Data, ReadsFlatFileAsWindowsInOrderAndWrapsAround) {
  EXPECT_THAT(ReadTokens(OpenFile("a.txt", "abcde"), 2, 6),
              ElementsAre('a', 'b', 'c', 'd', 'a', 'b'));
  EXPECT_THAT(ReadTokens(OpenFile("a.BIN", "\x01\x02\x03\xff"), 2, 2), ElementsAre(0x0201, 0xff03));
  EXPECT_THAT(ReadTokens(OpenFile("a.npy", MakeNpy(">i2", "(2,)", "\x01\x02\xff\xfe")), 2, 2),
              ElementsAre(0x0102, -2));
}

TEST_F(Data, TruncatesOnlyRowsLongerThanMaxLength) {
  const std::string rows = MakeNpy("|u1", "(2, 3)", "\1\2\3\4\5\6");
  EXPECT_THAT(ReadTokens(OpenFile("a.npy", rows), 2, 4), ElementsAre(1, 2, 4, 5));
  EXPECT_THAT(ReadTokens(OpenFile("a.npy", rows), 9, 6), ElementsAre(1, 2, 3, 4, 5, 6));
}

TEST_F(Data, ShufflesEachEpochDifferently) {
  std::string text(80, 0);
  std::ranges::iota(text, 1);
  const std::vector<int64_t> tokens = ReadTokens(OpenFile("a", text), 2, 160, 7);
  const std::vector first(tokens.begin(), tokens.begin() + 80);
  const std::vector second(tokens.begin() + 80, tokens.end());
  EXPECT_THAT(first, ::testing::UnorderedElementsAreArray(text));
  EXPECT_THAT(second, ::testing::UnorderedElementsAreArray(text));
  EXPECT_NE(first, second);
  EXPECT_EQ(tokens, ReadTokens(OpenFile("a", text), 2, 160, 7));
  EXPECT_NE(tokens, ReadTokens(OpenFile("a", text), 2, 160, 8));
}

TEST_F(Data, RejectsInvalidFileWithItsPath) {
  const std::string complete = MakeNpy("|u1", "(2, 3)", "123456");
  for (size_t size = 0; size < complete.size(); ++size) {
    EXPECT_ERROR(OpenFile("a.npy", complete.substr(0, size)), "a.npy: the file is truncated");
  }
  EXPECT_ERROR(OpenFile("a.npy", MakeNpy("<f4", "(1,)", "1234")), "must be integers");
  EXPECT_ERROR(OpenFile("a.npy", MakeNpy("|u1", "(1, 1, 1)", "1")), "3 dimensions");
  EXPECT_ERROR(OpenFile("a.npz", complete), "not UTF-8 text");
  EXPECT_ERROR(ReadTokens(OpenFile("a", "abc"), 4, 4), "fewer than one sample");
  EXPECT_ERROR(OrThrow(OpenFile("a", "ab~").CheckVocabulary(100)), "position 2 is 126");
}

TEST(Masker, SelectsFifteenPercentAndMasksEightyPercentOfThose) {
  const Masker masker{.vocabulary_size = 1000, .mask_id = 999, .special_ids = {0}};
  std::array<int, 3> outcome_counts{};  // Masked, unchanged and replaced.
  for (int position = 0; position < 1000; ++position) {
    std::vector<int64_t> tokens(100, 7);
    tokens.resize(128);
    std::vector<int64_t> labels(128, -1);
    masker.MaskTokens(position, absl::MakeSpan(tokens), absl::MakeSpan(labels));
    ASSERT_EQ(std::ranges::count(labels, 7), 15);
    ASSERT_EQ(std::ranges::count(labels, -1), 113);
    for (size_t i = 0; i < 100; ++i) {
      if (labels[i] == -1) {
        ASSERT_EQ(tokens[i], 7);
      } else {
        ++outcome_counts[tokens[i] == 999 ? 0 : 1 + static_cast<int>(tokens[i] != 7)];
      }
    }
  }
  EXPECT_NEAR(outcome_counts[0], 12000, 200);
  EXPECT_NEAR(outcome_counts[1], 1500, 150);
  EXPECT_NEAR(outcome_counts[2], 1500, 150);
}

}  // namespace
}  // namespace chunktide::data
