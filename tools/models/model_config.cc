#include "models/model_config.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "base/json.h"
#include "chunktide/error.h"

namespace chunktide::models {
namespace {

// Far above any real model's sizes, and low enough that products of sizes cannot overflow.
constexpr int64_t kMaxInteger = 1 << 24;

}  // namespace

void ModelConfig::ThrowError(const std::string& problem) const {
  throw Error(absl::StrCat(source_, ": ", problem));
}

void ModelConfig::CheckValue(const char* key, bool valid, const std::string& expected) const {
  if (!valid) {
    ThrowError(
        absl::StrCat(key, " must be ", expected, ", but is ", ToJson(json_[key]).substr(0, 80)));
  }
}

int64_t ModelConfig::GetInteger(const char* key, int64_t fallback, int64_t min_value) const {
  if (!HasValue(key)) return fallback;
  const Json::Value& value = json_[key];
  CheckValue(key, value.isInt64() && value.asInt64() >= min_value && value.asInt64() <= kMaxInteger,
             absl::StrCat("an integer from ", min_value, " to ", kMaxInteger));
  return value.asInt64();
}

std::vector<int64_t> ModelConfig::GetTokenIds(const char* key) const {
  if (!HasValue(key)) return {};
  if (!json_[key].isArray()) return {GetInteger(key, 0, -kMaxInteger)};
  std::vector<int64_t> ids;
  for (const Json::Value& id : json_[key]) {
    CheckValue(key, id.isInt64(), "a token id or a list of them");
    ids.push_back(id.asInt64());
  }
  return ids;
}

double ModelConfig::GetNumber(const char* key) const {
  CheckValue(
      key,
      json_[key].isNumeric() && json_[key].asDouble() >= 0 && std::isfinite(json_[key].asDouble()),
      "a non-negative number");
  return json_[key].asDouble();
}

double ModelConfig::GetNumber(const char* key, double fallback) const {
  return HasValue(key) ? GetNumber(key) : fallback;
}

double ModelConfig::GetProbability(const char* key, double fallback) const {
  CheckValue(key, GetNumber(key, fallback) <= 1, "at most 1");
  return GetNumber(key, fallback);
}

bool ModelConfig::GetBool(const char* key, bool fallback) const {
  CheckValue(key, !HasValue(key) || json_[key].isBool(), "true or false");
  return HasValue(key) ? json_[key].asBool() : fallback;
}

std::string ModelConfig::GetString(const char* key, const std::string& fallback) const {
  CheckValue(key, !HasValue(key) || json_[key].isString(), "a string");
  return HasValue(key) ? json_[key].asString() : fallback;
}

ModelConfig ModelConfig::GetSection(const char* key) const {
  CheckValue(key, !HasValue(key) || json_[key].isObject(), "an object");
  return {json_[key], absl::StrCat(source_, ": ", key)};
}

}  // namespace chunktide::models
