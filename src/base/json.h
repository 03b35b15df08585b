#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "base/bytes.h"
#include "json/value.h"

namespace chunktide {

// Parses one JSON object. Accepts comments, trailing commas and a byte-order mark, and rejects
// duplicate keys. Error messages include the line number.
absl::StatusOr<Json::Value> ParseJsonObject(std::string_view text);
absl::StatusOr<Json::Value> ReadJsonObject(const std::filesystem::path& path, Bytes limit);

// Returns the 1-based line on which `value` begins. `value` must have been parsed from `text`.
int GetLineNumber(const Json::Value& value, std::string_view text);

// Serializes to one line unless `indent` is true. With `exact`, numbers have 17 significant digits
// and round-trip exactly, but 0.1 is written as 0.10000000000000001.
std::string ToJson(const Json::Value& value, bool indent = false, bool exact = false);

}  // namespace chunktide
