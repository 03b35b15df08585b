#include "base/json.h"

#include <algorithm>
#include <memory>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "base/file.h"
#include "base/status.h"
#include "json/reader.h"
#include "json/writer.h"

namespace chunktide {
namespace {

constexpr int kMaxJsonDepth = 64;

std::string_view StripByteOrderMark(std::string_view text) {
  return text.substr(text.starts_with("\xEF\xBB\xBF") ? 3 : 0);
}

}  // namespace

absl::StatusOr<Json::Value> ParseJsonObject(std::string_view text) {
  text = StripByteOrderMark(text);
  if (text.contains('\0')) return MakeInputError("this is not UTF-8 text. Save it as UTF-8");
  Json::CharReaderBuilder builder;
  builder["collectComments"] = false;
  builder["rejectDupKeys"] = true;
  builder["failIfExtra"] = true;
  builder["allowSpecialFloats"] = true;  // Python's json module writes NaN and Infinity.
  builder["stackLimit"] = kMaxJsonDepth + 1;
  Json::Value root;
  std::string errors;
  try {
    if (!std::unique_ptr<Json::CharReader>(builder.newCharReader())
             ->parse(text.data(), text.data() + text.size(), &root, &errors)) {
      // Report only the first error, since it causes the others.
      errors = absl::StrReplaceAll(
          errors.substr(0, errors.find("\n*")),
          {{"* Line", "line"}, {"Column", "column"}, {"\n  ", ": "}, {"\n", " "}});
      return absl::InvalidArgumentError(absl::StripAsciiWhitespace(errors));
    }
  } catch (const Json::Exception&) {
    return MakeInputError("values are nested more than ", kMaxJsonDepth, " deep");
  }
  if (!root.isObject()) return MakeInputError("line 1: expected a JSON object, in { }");
  return root;
}

absl::StatusOr<Json::Value> ReadJsonObject(const std::filesystem::path& path, Bytes limit) {
  CT_ASSIGN_OR_RETURN(const std::string text, ReadFile(path, limit));
  absl::StatusOr<Json::Value> root = ParseJsonObject(text);
  if (!root.ok()) return MakeInputError(path.string(), ": ", root.status().message());
  return root;
}

int GetLineNumber(const Json::Value& value, std::string_view text) {
  const std::string_view prefix = StripByteOrderMark(text).substr(0, value.getOffsetStart());
  return 1 + static_cast<int>(
                 std::max(std::ranges::count(prefix, '\n'), std::ranges::count(prefix, '\r')));
}

std::string ToJson(const Json::Value& value, bool indent, bool exact) {
  Json::StreamWriterBuilder builder;
  builder["indentation"] = indent ? "  " : "";
  builder["enableYAMLCompatibility"] = indent;
  builder["precision"] = exact ? 17 : 16;
  builder["commentStyle"] = "None";  // This also puts short arrays on one line.
  return Json::writeString(builder, value);
}

}  // namespace chunktide
