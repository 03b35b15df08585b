#include "base/json_field_reader.h"

#include "base/status.h"

namespace chunktide {

bool JsonFieldReader::Require(bool valid, const char* name) {
  if (!valid) status_.Update(MakeInputError("\"", name, "\" is missing or invalid"));
  return valid;
}

int64_t JsonFieldReader::ToInteger(const Json::Value& value, const char* name, int64_t min,
                                   int64_t max) {
  const bool valid = value.isInt64() && value.asInt64() >= min && value.asInt64() <= max;
  return Require(valid, name) ? value.asInt64() : min;
}

double JsonFieldReader::ReadNumber(const Json::Value& object, const char* key, double min,
                                   double max) {
  const Json::Value& value = GetMember(object, key);
  const bool valid = value.isNumeric() && value.asDouble() >= min && value.asDouble() <= max;
  return Require(valid, key) ? value.asDouble() : min;
}

std::vector<int64_t> JsonFieldReader::ReadIntegers(const Json::Value& object, const char* key,
                                                   int64_t max) {
  std::vector<int64_t> values;
  for (const Json::Value& value : ReadValue(object, key, Json::arrayValue)) {
    values.push_back(ToInteger(value, key, 0, max));
  }
  return values;
}

const Json::Value& JsonFieldReader::ReadValue(const Json::Value& object, const char* key,
                                              Json::ValueType type) {
  const Json::Value& value = GetMember(object, key);
  return Require(value.type() == type, key) ? value : Json::Value::nullSingleton();
}

}  // namespace chunktide
