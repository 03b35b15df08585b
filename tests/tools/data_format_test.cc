#include <bit>
#include <random>

#include "data/padding.h"
#include "data/sampler.h"
#include "support/npy.h"
#include "support/status.h"

namespace chunktide::data {
namespace {

using ::testing::ElementsAre;
using Tokens = std::vector<int64_t>;

Tokens MakeRandomTokens(int64_t vocabulary_size, size_t count = 1000) {
  std::mt19937 random(1);
  Tokens tokens(count);
  for (int64_t& token : tokens) token = static_cast<int64_t>(random() % vocabulary_size);
  return tokens;
}

template <typename Element>
std::string Encode(const Tokens& tokens, bool big_endian = false) {
  std::string bytes;
  for (const int64_t token : tokens) {
    auto element = std::bit_cast<std::array<char, sizeof(Element)>>(static_cast<Element>(token));
    if (big_endian) std::ranges::reverse(element);
    bytes.append(element.data(), element.size());
  }
  return bytes;
}

class DataFormat : public ::testing::Test {
 protected:
  TokenFile OpenFile(const std::string& name, const std::string& contents) {
    OrThrow(OrThrow(File::Open(directory_ / name, File::kTruncate)).Append(contents));
    return OrThrow(TokenFile::Open(directory_ / name));
  }
  Tokens ReadBin(const std::string& contents) {
    const TokenFile file = OpenFile("tokens.bin", contents);
    Tokens tokens(file.size());
    OrThrow(file.Read(0, absl::MakeSpan(tokens)));
    return tokens;
  }

  const TempDirectory directory_;
};

TEST_F(DataFormat, ReadsSameTokensFromBinOfAnyWidth) {
  for (const int64_t vocabulary_size : {2, 4, 16, 256, 50257, 65536, 70000, 262144}) {
    SCOPED_TRACE(vocabulary_size);
    const Tokens tokens = MakeRandomTokens(vocabulary_size);
    if (vocabulary_size <= 65536) {
      EXPECT_EQ(ReadBin(Encode<uint16_t>(tokens)), tokens);
    }
    for (const bool big_endian : {false, true}) {
      EXPECT_EQ(ReadBin(Encode<uint32_t>(tokens, big_endian)), tokens);
      EXPECT_EQ(ReadBin(Encode<int64_t>(tokens, big_endian)), tokens);
    }
  }
  const Tokens large = MakeRandomTokens(150000, 400'001);
  EXPECT_EQ(ReadBin(Encode<int32_t>(large)), large);
}

TEST_F(DataFormat, BinHeaderIsNotReadAsTokens) {
  const Tokens tokens = MakeRandomTokens(50257);
  EXPECT_EQ(ReadBin(MakeNpy("<u2", "(1000,)", Encode<uint16_t>(tokens))), tokens);
  Tokens header = {20240520, 1, 1000};
  header.resize(256);
  EXPECT_EQ(ReadBin(Encode<int32_t>(header) + Encode<uint16_t>(tokens)), tokens);
  header[0] = 20240801;
  EXPECT_EQ(ReadBin(Encode<int32_t>(header) + Encode<uint32_t>(tokens)), tokens);
  EXPECT_ERROR(ReadBin(Encode<int32_t>(header) + "ab"), "declares 1000 tokens");
}

TEST_F(DataFormat, RejectsContentsThatAreNotTokenIds) {
  const Tokens tokens = MakeRandomTokens(50257);
  EXPECT_ERROR(ReadBin(Encode<float>(tokens)), "floating-point");
  EXPECT_ERROR(ReadBin(Encode<double>(tokens)), "floating-point");
  EXPECT_ERROR(ReadBin(Encode<uint32_t>(tokens) + "ab"), "contains 32-bit ids");
  EXPECT_ERROR(ReadBin(std::string(GetBuiltInText())), "this is text");
  EXPECT_ERROR(ReadBin("PK\3\4" + Encode<uint16_t>(tokens)), "zip archive");
  EXPECT_ERROR(OpenFile("a.txt", "version https://git-lfs.github.com/spec/v1\n"), "Git LFS");
  EXPECT_ERROR(OpenFile("a.txt", "\xff\xfe\x2d\x4e"), "not UTF-8");
  const std::string array = MakeNpy("|u1", "(2,)", "ab");
  EXPECT_ERROR(OpenFile("a.npy", array + array), "several arrays");
}

TEST_F(DataFormat, ChecksumCoversEveryTokenButNotTheirWidth) {
  Tokens tokens = MakeRandomTokens(256, 200'000);
  const auto compute_checksum = [&](const std::string& contents) {
    return OrThrow(OpenFile("a.bin", contents).CheckVocabulary(1 << 16));
  };
  const uint32_t checksum = compute_checksum(Encode<uint16_t>(tokens));
  EXPECT_EQ(compute_checksum(Encode<uint32_t>(tokens)), checksum);
  tokens[2000] ^= 1;
  EXPECT_NE(compute_checksum(Encode<uint16_t>(tokens)), checksum);
}

TEST_F(DataFormat, RejectsLabelsThatAreAllIgnored) {
  const TokenFile file = OpenFile("a.npy", MakeNpy("|i1", "(2,)", Encode<int8_t>({-100, -100})));
  EXPECT_ERROR(OrThrow(file.CheckVocabulary(10, kIgnoredLabel)), "nothing to predict");
}

TEST_F(DataFormat, SingleLongRowIsSplitIntoWindows) {
  TokenFile file = OpenFile("a.npy", MakeNpy("|u1", "(1, 6)", "abcdef"));
  EXPECT_EQ(OrThrow(Sampler::Create(std::move(file), 2, {})).sample_count(), 3);
}

TEST_F(DataFormat, RejectsRowsPaddedWithUndeclaredId) {
  const TokenFile file = OpenFile("a.npy", MakeNpy("|u1", "(3, 6)", "ab0000abcdef0000ab"));
  EXPECT_ERROR(OrThrow(Padding().CheckDeclared(file)), "padded with the id 48");
  EXPECT_OK(Padding{.pad_ids = {'0'}}.CheckDeclared(file));
}

Tokens ComputeLabels(const Padding& padding, Tokens tokens, bool is_row = true) {
  Tokens labels = tokens;
  padding.IgnoreLabels(tokens, absl::MakeSpan(labels), is_row);
  if (is_row) padding.MoveToEnd(absl::MakeSpan(tokens), absl::MakeSpan(labels));
  return labels;
}

TEST(Padding, IgnoresPadTokenOnEitherSide) {
  const Padding padding{.pad_ids = {0}, .eos_ids = {2}};
  EXPECT_THAT(ComputeLabels(padding, {5, 6, 2, 0, 0}), ElementsAre(5, 6, 2, -100, -100));
  EXPECT_THAT(ComputeLabels(padding, {0, 0, 5, 6, 2}), ElementsAre(5, 6, 2, -100, -100));
  EXPECT_THAT(ComputeLabels(padding, {5, 0, 6}, /*is_row=*/false), ElementsAre(5, -100, 6));
}

TEST(Padding, IgnoresEosRepeatsButNotFirstEos) {
  for (const Padding& padding :
       {Padding{.eos_ids = {2}}, Padding{.pad_ids = {2}, .eos_ids = {2}}}) {
    EXPECT_THAT(ComputeLabels(padding, {5, 2, 6, 2, 2}), ElementsAre(5, 2, 6, 2, -100));
    EXPECT_THAT(ComputeLabels(padding, {2, 2, 5, 6, 2}), ElementsAre(5, 6, 2, -100, -100));
    EXPECT_THAT(ComputeLabels(padding, {2, 5, 6}), ElementsAre(2, 5, 6));
    EXPECT_THAT(ComputeLabels(padding, {2, 2, 2, 2, 5}, /*is_row=*/false),
                ElementsAre(2, -100, -100, -100, 5));
  }
}

}  // namespace
}  // namespace chunktide::data
