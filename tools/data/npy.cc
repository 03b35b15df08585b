#include "data/npy.h"

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/json.h"
#include "base/status.h"

namespace chunktide::data {
namespace {

constexpr Bytes kMaxHeaderSize = KiB(64);

// The header is a Python literal, which a few substitutions convert to JSON.
absl::StatusOr<Json::Value> ParseLiteral(const std::string& text) {
  return ParseJsonObject(absl::StrReplaceAll(
      text, {{"'", "\""}, {"(", "["}, {")", "]"}, {"False", "false"}, {"True", "true"}}));
}

}  // namespace

absl::StatusOr<ArrayLayout> ReadNpyHeader(const File& file) {
  CT_ASSIGN_OR_RETURN(const std::string start, file.ReadString(Bytes(), Bytes(8)));
  if (!start.starts_with(kNpyMagic)) return file.MakeInvalidError("this is not a NumPy .npy file");
  const Bytes length_size(start[kNpyMagic.size()] == 1 ? 2 : 4);
  uint32_t length = 0;
  CT_RETURN_IF_ERROR(file.Read(Bytes(8), length_size, &length));
  if (Bytes(length) > kMaxHeaderSize) return file.MakeInvalidError("the header is corrupt");
  CT_ASSIGN_OR_RETURN(const std::string text,
                      file.ReadString(Bytes(8) + length_size, Bytes(length)));
  const absl::StatusOr<Json::Value> header = ParseLiteral(text);
  if (!header.ok() || !(*header)["shape"].isArray()) {
    return file.MakeInvalidError("the header is corrupt");
  }

  const std::string type =
      (*header)["descr"].isString() ? (*header)["descr"].asString() : "a record";
  if (type.size() != 3 || (type[1] != 'i' && type[1] != 'u') ||
      !std::string_view("1248").contains(type[2])) {
    return file.MakeInvalidError(
        absl::StrCat("token ids must be integers, but their type is ", absl::CEscape(type)));
  }
  ArrayLayout layout{Bytes(8) + length_size + Bytes(length), type[2] - '0', type[1] == 'i',
                     type[0] == '>'};
  double size = layout.width;
  for (const Json::Value& extent : (*header)["shape"]) {
    if (!extent.isInt64() || extent.asInt64() < 0) {
      return file.MakeInvalidError("the header is corrupt");
    }
    layout.shape.push_back(extent.asInt64());
    size *= extent.asDouble();
  }
  if (layout.shape.empty() || layout.shape.size() > 2) {
    return file.MakeInvalidError(
        absl::StrCat("token ids must have one dimension, or one row per sample, but these have ",
                     layout.shape.size(), " dimensions"));
  }
  if (layout.shape.size() == 2 && (*header)["fortran_order"] == true) {
    return file.MakeInvalidError(
        "the array is in column-major order. Save numpy.ascontiguousarray of it");
  }
  if (size > (file.size() - layout.offset).ToDouble()) {
    return file.MakeInvalidError(absl::StrCat("the file is truncated: it has ", file.size().count(),
                                              " bytes, too few for its shape, ",
                                              ToJson((*header)["shape"])));
  }
  if (size < (file.size() - layout.offset).ToDouble()) {
    return file.MakeInvalidError(
        absl::StrCat("the file continues after its array of shape ", ToJson((*header)["shape"]),
                     ". If it contains several arrays, save numpy.concatenate of them"));
  }
  return layout;
}

}  // namespace chunktide::data
