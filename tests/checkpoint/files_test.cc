#include <cstring>
#include <random>

#include "base/checksum.h"
#include "base/throw.h"
#include "checkpoint/manifest.h"
#include "support/status.h"

namespace chunktide {
namespace {

TEST(Checksum, MatchesCrc32cCheckValue) { EXPECT_EQ(ComputeCrc32c("123456789"), 0xe3069283); }

TEST(ChecksummedFile, RangesRoundTripAndCorruptionFailsOnlyItsBlock) {
  const TempDirectory directory;
  std::mt19937 random(1);
  std::map<std::string, std::string> contents;
  std::vector<TensorSource> sources;
  for (const TensorInfo& info :
       {TensorInfo{"odd", "BF16", {3'000'001}}, TensorInfo{"bytes", "U8", {7}},
        TensorInfo{"empty", "F32", {0}}, TensorInfo{"wide", "F32", {3, 500'001}}}) {
    std::string& bytes = contents[info.name];
    bytes.resize(info.GetByteSize().size());
    std::ranges::generate(bytes, [&] { return static_cast<char>(random()); });
    sources.push_back({info, [&bytes, element_size = info.GetElementSize().count()](
                                 ElementRange part, void* destination) {
                         std::memcpy(destination, &bytes[part.begin * element_size],
                                     part.count() * element_size);
                         return absl::OkStatus();
                       }});
  }
  const ChecksummedFile file = OrThrow(ChecksummedFile::Open(
      directory / "x", OrThrow(WriteChecksummedFile(directory / "x", sources))));
  const auto read = [&](const std::string& name, ElementRange range) {
    const int64_t element_size = file.tensors().FindTensor(name)->GetElementSize().count();
    std::string bytes(range.count() * element_size, '\0');
    OrThrow(file.Read({{name, range, [&](ElementRange part, const void* source) {
                          std::memcpy(&bytes[(part.begin - range.begin) * element_size], source,
                                      part.count() * element_size);
                          return absl::OkStatus();
                        }}}));
    return bytes == contents[name].substr(range.begin * element_size, bytes.size());
  };
  EXPECT_TRUE(read("odd", {5, 3'000'001}) && read("wide", {0, 1'500'003}) &&
              read("bytes", {2, 7}) && read("empty", {}));

  ASSERT_OK(
      OrThrow(File::Open(directory / "x", File::kReadWrite)).Write(MiB(9), "wrong", Bytes(5)));
  EXPECT_TRUE(read("wide", {0, 1'500'003}));
  EXPECT_THROW(read("odd", {5, 3'000'001}), DamagedCheckpoint);
}

Manifest MakeSample() {
  Manifest manifest{
      .precision = Precision::kFp16,
      .progress = {9, 7, {0.1, 2, 3}, 4},
      .groups = {std::nullopt, Hyperparameters{.lr = 0.1 + 0.2, .decoupled_decay = false}},
      .weights = {{"a \"b\"", {{2, 3}, {1, 0}, true, 7}}}};
  for (const Section section : kSections) {
    manifest.files[GetSectionFileName(section, 0)] = {Bytes(5), {0xffffffff}};
  }
  return manifest;
}

TEST(Manifest, RoundTripsExactlyAndRejectsAnyModifiedByte) {
  const std::string text = MakeSample().Serialize();
  EXPECT_EQ(OrThrow(Manifest::Parse(text)).Serialize(), text);
  EXPECT_EQ(OrThrow(Manifest::Parse(text)).groups, MakeSample().groups);
  for (size_t offset = 0; offset < text.size(); ++offset) {
    std::string modified = text;
    modified[offset] ^= 1;
    ASSERT_FALSE(Manifest::Parse(modified).ok()) << offset;
    ASSERT_FALSE(Manifest::Parse(text.substr(0, offset)).ok()) << offset;
  }
}

}  // namespace
}  // namespace chunktide
