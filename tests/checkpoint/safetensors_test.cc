#include "checkpoint/safetensors.h"

#include <random>

#include "absl/strings/str_replace.h"
#include "support/status.h"

namespace chunktide {
namespace {

// Built by hand from the format's specification.
std::string MakeSample() {
  const std::string header =
      R"({"b":{"dtype":"BF16","shape":[2,1],"data_offsets":[4,8]},"__metadata__":{"k":"v"},"a":{"dtype":"U8","shape":[4],"data_offsets":[0,4]}})";
  std::string file(8, '\0');
  file[0] = static_cast<char>(header.size());
  return file + header + "aaaabbbb";
}

absl::StatusOr<SafetensorsReader> Open(const TempDirectory& directory,
                                       const std::string& contents) {
  CT_RETURN_IF_ERROR(
      OrThrow(File::Open(directory / "x.safetensors", File::kTruncate)).Append(contents));
  SafetensorsReader reader;
  CT_RETURN_IF_ERROR(reader.AddFile(directory / "x.safetensors"));
  return reader;
}

std::string ReadTensor(const SafetensorsReader& reader, const std::string& name) {
  std::string bytes(reader.FindTensor(name)->GetByteSize().size(), '\0');
  EXPECT_OK(reader.Read(name, bytes.data()));
  return bytes;
}

TEST(Safetensors, ReadsLayoutFromSpecification) {
  const TempDirectory directory;
  const SafetensorsReader reader = OrThrow(Open(directory, MakeSample()));
  EXPECT_THAT(reader.GetNames(), ::testing::ElementsAre("a", "b"));
  EXPECT_THAT(reader.FindTensor("b")->shape, ::testing::ElementsAre(2, 1));
  EXPECT_EQ(ParseDtype(reader.FindTensor("b")->dtype), Precision::kBf16);
  EXPECT_EQ(ReadTensor(reader, "b"), "bbbb");
}

TEST(Safetensors, RoundTripsOutOfOrderWrites) {
  const TempDirectory directory;
  const SafetensorsWriter writer = OrThrow(SafetensorsWriter::Create(
      directory / "y", {{"z \"quoted\"", "F32", {}}, {"empty", "F16", {0, 3}}, {"a", "F16", {3}}}));
  ASSERT_OK(writer.Write(2, Bytes(2), "cdef", Bytes(4)));
  ASSERT_OK(writer.Write(0, Bytes(), "1234", Bytes(4)));
  ASSERT_OK(writer.Write(2, Bytes(), "ab", Bytes(2)));
  ASSERT_OK(writer.Finish());
  SafetensorsReader reader;
  ASSERT_OK(reader.AddFile(directory / "y"));
  EXPECT_EQ(ReadTensor(reader, "z \"quoted\""), "1234");
  EXPECT_EQ(ReadTensor(reader, "empty"), "");
  EXPECT_EQ(ReadTensor(reader, "a"), "abcdef");
}

TEST(Safetensors, RejectsEveryTruncation) {
  const TempDirectory directory;
  for (size_t size = 0; size < MakeSample().size(); ++size) {
    EXPECT_ERROR(OrThrow(Open(directory, MakeSample().substr(0, size))), "truncated");
  }
}

TEST(Safetensors, RejectsOverlapsGapsAndTrailingBytes) {
  const TempDirectory directory;
  const auto open_with = [&](const char* old_text, const char* new_text, const char* suffix) {
    OrThrow(Open(directory, absl::StrReplaceAll(MakeSample(), {{old_text, new_text}}) + suffix));
  };
  EXPECT_ERROR(open_with("[4,8]", "[3,7]", ""), "offset 3 belongs to two tensors");
  EXPECT_ERROR(open_with("[4,8]", "[5,9]", "b"), "offset 4 belongs to no tensor");
  EXPECT_ERROR(open_with("[4,8]", "[4,8]", "b"), "offset 8 belongs to no tensor");
  EXPECT_ERROR(open_with("U8", "F4", ""), "a has the unsupported dtype F4");
  for (const char* dtype : {"F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"}) {
    EXPECT_EQ(TensorInfo{.dtype = dtype}.GetElementSize(), Bytes(1));
  }
}

TEST(Safetensors, CorruptFileIsRejectedOrReadInBounds) {
  const TempDirectory directory;
  std::mt19937 random(1);
  for (int trial = 0; trial < 2000; ++trial) {
    std::string corrupt = MakeSample();
    corrupt[random() % corrupt.size()] = "0189-\"[]{},e\xff"[random() % 13];
    const absl::StatusOr<SafetensorsReader> reader = Open(directory, corrupt);
    for (const std::string& name : reader.ok() ? reader->GetNames() : std::vector<std::string>()) {
      EXPECT_LE(ReadTensor(*reader, name).size(), 8);
    }
  }
}

}  // namespace
}  // namespace chunktide
