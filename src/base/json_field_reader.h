#pragma once

#include <json/value.h>

#include <algorithm>
#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace chunktide {

// Typed reads from a file that chunktide wrote and that may be corrupt. An invalid value reads as
// `min`, false or empty, and status() reports the first one by its `name` or `key`.
class JsonFieldReader {
 public:
  static constexpr int64_t kMaxInteger = int64_t{1} << 53;

  // Returns null if `object` is not a JSON object or does not contain `key`.
  static const Json::Value& GetMember(const Json::Value& object, const char* key) {
    return object.isObject() ? object[key] : Json::Value::nullSingleton();
  }

  int64_t ToInteger(const Json::Value& value, const char* name, int64_t min = 0,
                    int64_t max = kMaxInteger);
  int64_t ReadInteger(const Json::Value& object, const char* key, int64_t min = 0,
                      int64_t max = kMaxInteger) {
    return ToInteger(GetMember(object, key), key, min, max);
  }
  // Returns the enumerator at the index of `value` in `names`.
  template <typename Enum>
  Enum ToEnum(const Json::Value& value, const char* name, const auto& names) {
    const auto found = std::ranges::find_if(names, [&](const char* text) { return value == text; });
    return static_cast<Enum>(Require(found != names.end(), name) ? found - names.begin() : 0);
  }
  double ReadNumber(const Json::Value& object, const char* key, double min = 0,
                    double max = std::numeric_limits<double>::max());
  bool ReadBool(const Json::Value& object, const char* key) {
    return ReadValue(object, key, Json::booleanValue).asBool();
  }
  std::string ReadString(const Json::Value& object, const char* key) {
    return ReadValue(object, key, Json::stringValue).asString();
  }
  std::vector<int64_t> ReadIntegers(const Json::Value& object, const char* key,
                                    int64_t max = kMaxInteger);
  // Returns null and records an error unless the member is of `type`.
  const Json::Value& ReadValue(const Json::Value& object, const char* key, Json::ValueType type);

  // Records an error for `name` unless `valid` is true. Returns `valid`.
  bool Require(bool valid, const char* name);
  const absl::Status& status() const { return status_; }

 private:
  absl::Status status_;
};

template <typename Range>
Json::Value ToJsonArray(const Range& values) {
  Json::Value array = Json::arrayValue;
  for (const auto& value : values) array.append(value);
  return array;
}

}  // namespace chunktide
