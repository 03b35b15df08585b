#include "checkpoint/safetensors.h"

#include <bit>
#include <numeric>
#include <ranges>

#include "absl/strings/escaping.h"
#include "base/json.h"
#include "base/json_field_reader.h"

namespace chunktide {
namespace {

static_assert(std::endian::native == std::endian::little, "the format is little-endian");

constexpr Bytes kLengthSize(8);
constexpr Bytes kMaxHeaderSize(100'000'000);  // The reference implementation's limit.

// Returns the tensor, and its offset from `data_begin`.
absl::StatusOr<std::pair<TensorInfo, Bytes>> ParseEntry(const File& file, const std::string& name,
                                                        const Json::Value& json, Bytes data_begin) {
  JsonFieldReader fields;
  const TensorInfo info{name, fields.ReadString(json, "dtype"), fields.ReadIntegers(json, "shape")};
  const std::vector<int64_t> offsets = fields.ReadIntegers(json, "data_offsets");
  const std::string escaped_name = absl::Utf8SafeCEscape(name);
  if (!info.dtype.empty() && info.GetElementSize() == Bytes()) {
    return file.MakeInvalidError(escaped_name, " has the unsupported dtype ",
                                 absl::Utf8SafeCEscape(info.dtype));
  }
  if (!fields.status().ok() || offsets.size() != 2 || !info.HasByteSize(offsets[1] - offsets[0])) {
    return file.MakeInvalidError("the header's entry for ", escaped_name, " is corrupt");
  }
  if (data_begin + Bytes(offsets[1]) <= file.size()) return std::pair(info, Bytes(offsets[0]));
  return file.MakeInvalidError("the file is truncated: it has ", file.size().count(),
                               " bytes, and ", escaped_name, " extends past its end");
}

// The format requires that the tensors' byte ranges cover the data exactly once.
absl::Status CheckContiguous(const File& file, std::vector<std::pair<Bytes, Bytes>> ranges,
                             Bytes data_size) {
  std::ranges::sort(ranges);
  ranges.emplace_back(data_size, data_size);
  Bytes previous_end;
  for (const auto& [begin, end] : ranges) {
    if (begin != previous_end) {
      return file.MakeInvalidError("the data from offset ", std::min(begin, previous_end).count(),
                                   " belongs to ",
                                   begin < previous_end ? "two tensors" : "no tensor");
    }
    previous_end = end;
  }
  return absl::OkStatus();
}

}  // namespace

Bytes TensorInfo::GetElementSize() const {
  static const std::map<std::string, int64_t> kSizes = {
      {"BOOL", 1}, {"U8", 1},      {"I8", 1},          {"F8_E4M3", 1},    {"F8_E5M2", 1},
      {"I16", 2},  {"U16", 2},     {"F16", 2},         {"BF16", 2},       {"I32", 4},
      {"U32", 4},  {"F32", 4},     {"I64", 8},         {"U64", 8},        {"F64", 8},
      {"C64", 8},  {"F8_E8M0", 1}, {"F8_E4M3FNUZ", 1}, {"F8_E5M2FNUZ", 1}};
  const auto found = kSizes.find(dtype);
  return Bytes(found == kSizes.end() ? 0 : found->second);
}

int64_t TensorInfo::GetElementCount() const {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

bool TensorInfo::HasByteSize(int64_t byte_count) const {
  int64_t size = GetElementSize().count();
  for (const int64_t extent : shape) {
    if (__builtin_mul_overflow(size, extent, &size)) return false;
  }
  return GetElementSize() > Bytes() && size == byte_count;
}

std::string ToDtype(Precision precision) {
  return kPrecisionDtypes[static_cast<size_t>(precision)];
}

std::optional<Precision> ParseDtype(const std::string& dtype) {
  const auto* found = std::ranges::find(kPrecisionDtypes, dtype);
  if (found == kPrecisionDtypes.end()) return std::nullopt;
  return static_cast<Precision>(found - kPrecisionDtypes.begin());
}

absl::Status SafetensorsReader::AddFile(const std::filesystem::path& path) {
  CT_ASSIGN_OR_RETURN(File opened, File::Open(path));
  const auto file = std::make_shared<const File>(std::move(opened));
  uint64_t length = 0;
  CT_RETURN_IF_ERROR(file->Read(Bytes(), kLengthSize, &length));
  if (length > kMaxHeaderSize.size()) {
    return file->MakeInvalidError(
        "this is not a safetensors file. If it is a Git LFS pointer, run `git lfs pull`");
  }
  const Bytes data_begin = kLengthSize + Bytes(static_cast<int64_t>(length));
  if (data_begin > file->size()) {
    return file->MakeInvalidError("the file is truncated within its header");
  }
  CT_ASSIGN_OR_RETURN(const std::string text,
                      file->ReadString(kLengthSize, data_begin - kLengthSize));
  const absl::StatusOr<Json::Value> header = ParseJsonObject(text);
  if (!header.ok()) {
    return file->MakeInvalidError("the header is corrupt: ", header.status().message());
  }

  std::vector<std::pair<Bytes, Bytes>> ranges;
  for (const std::string& name : header->getMemberNames()) {
    if (name == "__metadata__") continue;
    CT_ASSIGN_OR_RETURN(auto entry, ParseEntry(*file, name, (*header)[name], data_begin));
    const auto& [info, begin] = entry;
    ranges.emplace_back(begin, begin + info.GetByteSize());
    if (!entries_.emplace(name, Entry{info, file, data_begin + begin}).second) {
      return file->MakeInvalidError(absl::Utf8SafeCEscape(name), " is also in another file");
    }
  }
  return CheckContiguous(*file, std::move(ranges), file->size() - data_begin);
}

const TensorInfo* SafetensorsReader::FindTensor(const std::string& name) const {
  const auto found = entries_.find(name);
  return found == entries_.end() ? nullptr : &found->second.info;
}

std::vector<std::string> SafetensorsReader::GetNames() const {
  return std::ranges::to<std::vector>(std::views::keys(entries_));
}

absl::Status SafetensorsReader::Read(const std::string& name, void* destination) const {
  const Entry& entry = entries_.at(name);
  return entry.file->Read(entry.offset, entry.info.GetByteSize(), destination);
}

SafetensorsLayout::SafetensorsLayout(const std::vector<TensorInfo>& tensors)
    : offsets(tensors.size()) {
  std::vector<size_t> order(tensors.size());
  std::ranges::iota(order, 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](size_t i) { return tensors[i].GetElementSize(); });

  Json::Value json;
  json["__metadata__"]["format"] = "pt";
  for (const size_t i : order) {
    offsets[i] = std::exchange(size, size + tensors[i].GetByteSize());
    Json::Value& entry = json[tensors[i].name];
    entry["dtype"] = tensors[i].dtype;
    entry["shape"] = ToJsonArray(tensors[i].shape);
    entry["data_offsets"] = ToJsonArray(std::array{offsets[i].count(), size.count()});
  }
  header = ToJson(json);
  header.resize(RoundUp(std::ssize(header), kLengthSize.count()), ' ');
  const uint64_t length = header.size();
  header.insert(0, reinterpret_cast<const char*>(&length), sizeof length);

  size += Bytes(std::ssize(header));
  for (Bytes& offset : offsets) offset += Bytes(std::ssize(header));
}

absl::StatusOr<SafetensorsWriter> SafetensorsWriter::Create(
    const std::filesystem::path& path, const std::vector<TensorInfo>& tensors) {
  SafetensorsLayout layout(tensors);
  CT_ASSIGN_OR_RETURN(File file, File::Open(path, File::kTruncate));
  CT_RETURN_IF_ERROR(file.Append(layout.header));
  return SafetensorsWriter(std::move(file), std::move(layout.offsets));
}

}  // namespace chunktide
