#include "data/file_format.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <format>

#include "absl/strings/ascii.h"
#include "base/status.h"

namespace chunktide::data {
namespace {

using namespace std::string_view_literals;

constexpr Bytes kSampleSize = MiB(1);
// Exceeds every real vocabulary size.
constexpr uint64_t kMaxTokenId = (1 << 20) - 1;
// Smaller files are too short for format detection, and are read as 16-bit ids.
constexpr size_t kMinEvidenceSize = 64;

// Each signature has at least four bytes, so that token ids are unlikely to match it.
constexpr std::array kContainerSignatures =
    std::to_array<std::pair<std::string_view, const char*>>({
        {"PK\x03\x04", "a zip archive, as torch.save and numpy.savez write"},
        {"\x1f\x8b\x08\x00"sv, "gzip data"},
        {"\x1f\x8b\x08\x08", "gzip data"},
        {"\x28\xb5\x2f\xfd", "zstd data"},
        {"\xfd\x37zXZ", "xz data"},
        {"BZh91AY", "bzip2 data"},
        {"PAR1", "a Parquet file"},
        {"ARROW1", "an Arrow file"},
        {"\xff\xff\xff\xff", "an Arrow stream"},
        {"LITPKDS", "a packed dataset of lit-gpt"},
        {"MMIDIDX", "the index of a Megatron dataset"},
        {"%PDF-", "a PDF document"},
        {"version https://git-lfs", "a Git LFS pointer"},
    });

template <typename T>
std::vector<T> ReinterpretAs(std::string_view bytes) {
  std::vector<T> values(bytes.size() / sizeof(T));
  bytes.copy(reinterpret_cast<char*>(values.data()), values.size() * sizeof(T));
  return values;
}

// The 16-bit words of a wider id differ in range: the low one takes any value, and the others are
// zero or nearly so. In a file of 16-bit ids, all positions have the same range.
template <typename Integer>
bool HasIdsOfType(std::string_view sample, bool big_endian) {
  uint64_t max_id = 0;
  for (const Integer stored : ReinterpretAs<Integer>(sample)) {
    const Integer id = big_endian ? std::byteswap(stored) : stored;
    // -1 and -100 are common markers, which CheckVocabulary reports later.
    if (id < 0 && id >= -100) continue;
    if (id < 0 || std::cmp_greater(id, kMaxTokenId)) return false;
    max_id = std::max<uint64_t>(max_id, id & 0xffff);
  }
  const bool high_words_are_zero = std::ranges::all_of(
      ReinterpretAs<Integer>(sample),
      [&](Integer stored) { return (big_endian ? std::byteswap(stored) : stored) <= 0xffff; });
  return max_id > (high_words_are_zero ? 0U : 255U);
}

template <typename Float>
bool HasIdsAsFloats(std::string_view sample) {
  const std::vector<Float> values = ReinterpretAs<Float>(sample);
  const auto is_id = [](Float value) {
    return value >= 0 && value <= kMaxTokenId && value == std::floor(value);
  };
  return std::ranges::all_of(values, is_id) && std::ranges::max(values) > 0;
}

bool IsControlByte(unsigned char byte) { return byte < ' ' && !absl::ascii_isspace(byte); }

// Reads evenly spaced blocks of the file, each aligned for any element size.
absl::StatusOr<std::string> ReadSample(const File& file) {
  if (file.size() <= kSampleSize) return file.ReadString(Bytes(), file.size());
  constexpr int64_t kBlockCount = 64;
  const Bytes block_size = kSampleSize / kBlockCount;
  std::string sample;
  for (int64_t i = 0; i < kBlockCount; ++i) {
    CT_ASSIGN_OR_RETURN(const std::string block,
                        file.ReadString(file.size() / kBlockCount / 8 * 8 * i, block_size));
    sample += block;
  }
  return sample;
}

// llm.c and modded-nanogpt write 256 int32 values first: a magic number, a version and a count.
std::optional<ArrayLayout> ParseLlmcHeader(std::string_view sample) {
  const std::vector<int32_t> header = ReinterpretAs<int32_t>(sample.substr(0, 1024));
  if (header.size() < 256 || (header[0] != 20240520 && header[0] != 20240801)) return std::nullopt;
  return ArrayLayout{
      .offset = KiB(1), .width = header[0] == 20240520 ? 2 : 4, .shape = {header[2]}};
}

absl::StatusOr<ArrayLayout> DetectRawLayout(const File& file, std::string_view sample) {
  if (const std::optional<ArrayLayout> layout = ParseLlmcHeader(sample)) {
    if (layout->offset + Bytes(layout->width) * layout->element_count() == file.size()) {
      return *layout;
    }
    return file.MakeInvalidError(
        std::format("its header declares {} tokens, but the file has {} bytes",
                    layout->element_count(), file.size().count()));
  }
  ArrayLayout layout{.width = 2};
  if (sample.size() >= kMinEvidenceSize) {
    if (HasIdsAsFloats<float>(sample) || HasIdsAsFloats<double>(sample)) {
      return file.MakeInvalidError(
          "token ids must be integers, but this file contains floating-point numbers");
    }
    if (std::ranges::none_of(sample, IsControlByte)) {
      return file.MakeInvalidError(
          "this is text or 8-bit ids. Use the extension .txt for text, or save the ids as .npy");
    }
    for (const bool big_endian : {true, false}) {
      if (!HasIdsOfType<int32_t>(sample, big_endian)) continue;
      layout = {.width = HasIdsOfType<int64_t>(sample, big_endian) ? 8 : 4,
                .is_signed = true,
                .big_endian = big_endian};
    }
  }
  if (file.size().count() % layout.width != 0) {
    return file.MakeInvalidError(
        std::format("the file is truncated: it contains {}-bit ids, but has {} bytes",
                    8 * layout.width, file.size().count()));
  }
  layout.shape = {file.size().count() / layout.width};
  return layout;
}

}  // namespace

absl::StatusOr<FileFormat> DetectFileFormat(const File& file) {
  const std::string extension = absl::AsciiStrToLower(file.path().extension().string());
  CT_ASSIGN_OR_RETURN(const std::string sample, ReadSample(file));
  if (extension == ".npy" || (extension == ".bin" && sample.starts_with(kNpyMagic))) {
    CT_ASSIGN_OR_RETURN(ArrayLayout layout, ReadNpyHeader(file));
    return FileFormat{.layout = std::move(layout)};
  }
  for (const auto& [signature, description] : kContainerSignatures) {
    if (!sample.starts_with(signature)) continue;
    return file.MakeInvalidError(
        std::format("this is {}. Extract the text, or save the token ids as .npy", description));
  }
  if (extension == ".bin") {
    CT_ASSIGN_OR_RETURN(ArrayLayout layout, DetectRawLayout(file, sample));
    return FileFormat{.layout = std::move(layout)};
  }
  if (sample.contains('\0') || sample.starts_with("\xff\xfe") || sample.starts_with("\xfe\xff")) {
    return file.MakeInvalidError(
        "this is not UTF-8 text. Token ids must be in a file named .npy or .bin");
  }
  return FileFormat{.layout = {.shape = {file.size().count()}}, .is_text = true};
}

}  // namespace chunktide::data
