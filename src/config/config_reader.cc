#include "config/config_reader.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "base/json.h"
#include "config/key_suggestion.h"

namespace chunktide {
namespace {

constexpr size_t kMaxKeyLength = 256;
constexpr size_t kMaxUnknownWarnings = 100;

std::string NormalizeText(const std::string& text) {
  return absl::AsciiStrToLower(absl::StripAsciiWhitespace(text));
}
std::string GetKeyword(const Json::Value& value) {
  return value.isString() ? NormalizeText(value.asString()) : "";
}
std::string FormatValue(const Json::Value& value) { return ToJson(value).substr(0, 80); }

std::optional<bool> ToBool(const Json::Value& value) {
  const std::string keyword = value.isString() ? GetKeyword(value) : ToJson(value);
  if (keyword == "true" || keyword == "1") return true;
  if (keyword == "false" || keyword == "0") return false;
  return std::nullopt;
}

bool IsDisabled(const Json::Value& value) {
  const std::string keyword = GetKeyword(value);
  return value.empty() || ToBool(value) == false || (value.isNumeric() && value.asDouble() == 0) ||
         (value.isString() && (keyword.empty() || keyword == "none" || keyword == "auto"));
}

// Overrides and defaults are strings. A string that contains a JSON list is parsed as one.
Json::Value ParseCallerValue(const std::string& text) {
  if (!text.starts_with('[')) return text;
  const absl::StatusOr<Json::Value> wrapped = ParseJsonObject("{\"list\":" + text + "}");
  return wrapped.ok() ? (*wrapped)["list"] : Json::Value(text);
}

}  // namespace

absl::StatusOr<ConfigReader> ConfigReader::Parse(std::string_view text,
                                                 const Config::Values& overrides,
                                                 const Config::Values& defaults) {
  if (text.size() > kMaxSize.size()) {
    return MakeInputError("a config may have at most ", ToString(kMaxSize));
  }
  CT_ASSIGN_OR_RETURN(const Json::Value root, ParseJsonObject(text));
  ConfigReader reader;
  reader.text_ = text;
  reader.FlattenObject(root, "");
  CT_RETURN_IF_ERROR(reader.status_);
  const auto set_value = [&](const std::string& key, const std::string& value) -> Entry& {
    Entry& entry = reader.entries_.try_emplace(key, Entry{.original_key = key, .in_file = false})
                       .first->second;
    const ptrdiff_t offset = entry.value.getOffsetStart();
    (entry.value = ParseCallerValue(value)).setOffsetStart(offset);
    return entry;
  };
  for (const auto& [original_key, value] : defaults) {
    const std::string key = NormalizeText(original_key);
    // An absent scheduler parameter means DeepSpeed's default, so `defaults` must not set it.
    if (reader.IsAuto(key) || (!reader.HasValue(key) && !key.starts_with("scheduler."))) {
      set_value(key, value);
    }
  }
  for (const auto& [original_key, value] : overrides) {
    set_value(NormalizeText(original_key), value).overridden = true;
  }
  reader.ExpandZeroFlag();
  return reader;
}

void ConfigReader::FlattenObject(const Json::Value& object, const std::string& prefix) {
  for (auto member = object.begin(); member != object.end() && status_.ok(); ++member) {
    if (member.name().starts_with('_')) continue;
    const std::string original_key = prefix + member.name();
    const std::string key = NormalizeText(original_key);
    if (original_key.size() > kMaxKeyLength) {
      status_ = MakeInputError("line ", GetLineNumber(*member, text_), ": a key is longer than ",
                               kMaxKeyLength, " characters");
    } else if (member->isObject() && !member->empty()) {
      FlattenObject(*member, original_key + ".");
    } else if (!entries_.emplace(key, Entry{original_key, *member}).second) {
      AddError(key, "is defined again on line ", GetLineNumber(*member, text_));
    }
  }
}

std::vector<ConfigReader::Iterator> ConfigReader::FindEntries(const std::string& key) const {
  std::vector<Iterator> section;
  if (const auto exact = entries_.find(key); exact != entries_.end()) section.push_back(exact);
  const std::string prefix = key + ".";
  for (auto entry = entries_.lower_bound(prefix);
       entry != entries_.end() && entry->first.starts_with(prefix); ++entry) {
    section.push_back(entry);
  }
  return section;
}

const Json::Value* ConfigReader::ConsumeValue(const std::string& key) {
  known_keys_.push_back(key);
  for (size_t dot = key.find('.'); dot != std::string::npos; dot = key.find('.', dot + 1)) {
    const auto section = entries_.find(key.substr(0, dot));
    if (section == entries_.end()) continue;
    section->second.status = KeyStatus::kApplied;
    if (!IsDisabled(section->second.value)) {
      AddError(section->first, "must be an object, in { }, but is ",
               FormatValue(section->second.value));
    }
  }
  const auto entry = entries_.find(key);
  if (entry == entries_.end()) {
    if (HasValue(key)) AddError(key, "must be a single value, but is an object");
    return nullptr;
  }
  entry->second.status = KeyStatus::kApplied;
  return entry->second.value.isNull() || IsAuto(key) ? nullptr : &entry->second.value;
}

std::optional<double> ConfigReader::ToNumber(const std::string& key, const Json::Value& value,
                                             Range range) {
  double number = value.isNumeric() ? value.asDouble() : 0;
  if (!value.isNumeric() && !absl::SimpleAtod(GetKeyword(value), &number)) {
    AddError(key, "must be a number, but is ", FormatValue(value));
  } else if (number >= range.min &&
             (range.exclusive_max ? number < range.max : number <= range.max)) {
    return number;
  } else {
    const std::string upper_bound =
        absl::StrCat(range.exclusive_max ? " and below " : " and at most ", range.max);
    AddError(key, "must be at least ", range.min, range.max < Range().max ? upper_bound : "",
             ", but is ", number);
  }
  return std::nullopt;
}

std::optional<double> ConfigReader::ReadNumber(const std::string& key, Range range) {
  const Json::Value* value = ConsumeValue(key);
  return value == nullptr ? std::nullopt : ToNumber(key, *value, range);
}

std::optional<int> ConfigReader::ReadInteger(const std::string& key, int min, int max) {
  const std::optional<double> number =
      ReadNumber(key, {static_cast<double>(min), static_cast<double>(max)});
  if (!number) return std::nullopt;
  if (*number != std::floor(*number)) AddError(key, "must be an integer, but is ", *number);
  return static_cast<int>(*number);
}

std::optional<bool> ConfigReader::ReadBool(const std::string& key) {
  const Json::Value* value = ConsumeValue(key);
  if (value == nullptr) return std::nullopt;
  const std::optional<bool> flag = ToBool(*value);
  if (!flag) AddError(key, "must be true or false, but is ", FormatValue(*value));
  return flag;
}

std::optional<Bytes> ConfigReader::ReadSize(const std::string& key) {
  const Json::Value* value = ConsumeValue(key);
  if (value == nullptr) return std::nullopt;
  const absl::StatusOr<Bytes> size =
      ParseBytes(value->isString() ? value->asString() : FormatValue(*value));
  if (size.ok()) return *size;
  AddError(key, "is invalid: ", size.status().message());
  return std::nullopt;
}

std::optional<std::string> ConfigReader::ReadString(const std::string& key) {
  const Json::Value* value = ConsumeValue(key);
  if (value == nullptr) return std::nullopt;
  if (value->isString()) return value->asString();
  AddError(key, "must be a string, but is ", FormatValue(*value));
  return std::nullopt;
}

std::optional<std::vector<double>> ConfigReader::ReadNumbers(const std::string& key, Range range) {
  const Json::Value* value = ConsumeValue(key);
  if (value == nullptr) return std::nullopt;
  if (!value->isArray() || value->empty()) {
    return std::vector{ToNumber(key, *value, range).value_or(0)};
  }
  std::vector<double> numbers;
  for (const Json::Value& item : *value) numbers.push_back(ToNumber(key, item, range).value_or(0));
  return numbers;
}

std::optional<size_t> ConfigReader::ReadChoice(const std::string& key,
                                               const std::vector<std::string>& choices) {
  const Json::Value* value = ConsumeValue(key);
  if (value == nullptr) return std::nullopt;
  const auto found = std::ranges::find(choices, GetKeyword(*value));
  if (found != choices.end()) return found - choices.begin();
  entries_[key].status = KeyStatus::kRejected;
  AddError(key, "is ", FormatValue(*value),
           ", but only these are supported: ", absl::StrJoin(choices, ", "));
  return std::nullopt;
}

bool ConfigReader::HasValue(const std::string& key) const {
  return std::ranges::any_of(FindEntries(key),
                             [](Iterator entry) { return !entry->second.value.empty(); });
}

bool ConfigReader::HasKey(const std::string& key) const { return !FindEntries(key).empty(); }

bool ConfigReader::IsAuto(const std::string& key) const {
  return entries_.contains(key) && GetKeyword(entries_.at(key).value) == "auto";
}
bool ConfigReader::IsOverridden(const std::string& key) const {
  return entries_.contains(key) && entries_.at(key).overridden;
}

bool ConfigReader::IsEnabled(const std::string& key) const {
  if (const auto enabled = entries_.find(key + ".enabled"); enabled != entries_.end()) {
    return !IsDisabled(enabled->second.value);
  }
  std::vector<Iterator> section = FindEntries(key);
  const auto is_flag = [](Iterator entry) { return entry->first.ends_with(".enabled"); };
  if (std::ranges::any_of(section, is_flag)) std::erase_if(section, std::not_fn(is_flag));
  return std::ranges::any_of(section,
                             [](Iterator entry) { return !IsDisabled(entry->second.value); });
}

// Rewrites `"zero_optimization": true` as stage 1.
void ConfigReader::ExpandZeroFlag() {
  const std::string key = "zero_optimization.stage";
  const auto flag = entries_.find("zero_optimization");
  // A number is ambiguous, since it could be the stage.
  if (flag == entries_.end() || flag->second.value.isNumeric() ||
      ToBool(flag->second.value) != true) {
    return;
  }
  Entry entry = std::move(entries_.extract(flag).mapped());
  Json::Value one(1);
  entry.value.swapPayload(one);
  if (!IsOverridden(key)) entries_[key] = std::move(entry);
}

void ConfigReader::SetStatus(const std::string& key, KeyStatus status, bool force) {
  known_keys_.push_back(key);
  for (const auto entry : FindEntries(key)) {
    if (force || entry->second.status == KeyStatus::kUnknown) {
      entries_[entry->first].status = status;
    }
  }
}

void ConfigReader::RejectKey(const std::string& key, const std::string& reason) {
  SetStatus(key, KeyStatus::kRejected, /*force=*/true);
  AddError(key, "is refused, because ignoring it would change the result: ", reason);
}

std::string ConfigReader::FormatLocation(const std::string& key) const {
  const std::vector<Iterator> section = FindEntries(key);
  if (section.empty()) return key;
  const auto get_offset = [](Iterator entry) { return entry->second.value.getOffsetStart(); };
  const Entry& first = std::ranges::min(section, {}, get_offset)->second;
  std::string name = absl::Utf8SafeCEscape(first.original_key.substr(0, key.size()));
  if (first.overridden || !first.in_file) return name;
  return absl::StrCat("line ", GetLineNumber(first.value, text_), ": ", name);
}

void ConfigReader::WarnAboutUnknownKeys() {
  size_t count = 0;
  for (const auto& [key, entry] : entries_) {
    const bool is_default = !entry.in_file && !entry.overridden;
    if (entry.status != KeyStatus::kUnknown || is_default || ++count > kMaxUnknownWarnings) {
      continue;
    }
    const std::string suggestion = SuggestKey(key, known_keys_);
    AddWarning(key, "is unknown, and has no effect",
               suggestion.empty() ? "" : ". Did you mean " + suggestion + "?");
  }
  if (count > kMaxUnknownWarnings) {
    warnings_.push_back(absl::StrCat(count - kMaxUnknownWarnings, " more keys are unknown"));
  }
}

}  // namespace chunktide
