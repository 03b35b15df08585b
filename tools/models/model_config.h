#pragma once

#include <string>
#include <vector>

#include "json/value.h"

namespace chunktide::models {

// A Hugging Face config.json, or an object within one. An absent or null key gives the fallback,
// which should be transformers' default. A value of the wrong type throws an Error that names the
// key.
class ModelConfig {
 public:
  ModelConfig(Json::Value json, std::string source)
      : json_(std::move(json)), source_(std::move(source)) {}

  bool HasValue(const char* key) const { return !json_[key].isNull(); }
  // Unlike HasValue, true for a null value too.
  bool HasKey(const char* key) const { return json_.isMember(key); }
  int64_t GetInteger(const char* key, int64_t fallback, int64_t min_value = 1) const;
  // A single id or a list, as in eos_token_id. Empty if absent or null.
  std::vector<int64_t> GetTokenIds(const char* key) const;
  double GetNumber(const char* key, double fallback) const;
  double GetNumber(const char* key) const;
  double GetProbability(const char* key, double fallback) const;
  bool GetBool(const char* key, bool fallback) const;
  std::string GetString(const char* key, const std::string& fallback) const;
  ModelConfig GetSection(const char* key) const;

  [[noreturn]] void ThrowError(const std::string& problem) const;
  const Json::Value& json() const { return json_; }

 private:
  void CheckValue(const char* key, bool valid, const std::string& expected) const;

  Json::Value json_;
  std::string source_;
};

}  // namespace chunktide::models
