#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/bytes.h"
#include "base/status.h"
#include "chunktide/config.h"
#include "json/value.h"

namespace chunktide {

enum class KeyStatus : uint8_t {
  kUnknown,   // No reader recognizes the key, which causes a warning.
  kApplied,   // The key has its documented effect.
  kPlanned,   // The key is a memory or performance hint, and the planner decides instead.
  kRejected,  // The key is unsupported, and ignoring it would change the result.
};

// The values of a config file, by dotted lower-case key. Reading a key sets it to kApplied, so a
// key that is never read stays kUnknown. status() reports the first error.
class ConfigReader {
 public:
  static constexpr Bytes kMaxSize = MiB(1);

  struct Entry {
    std::string original_key;
    Json::Value value;
    bool in_file = true;
    bool overridden = false;
    KeyStatus status = KeyStatus::kUnknown;
  };
  // [min, max], or [min, max) if `exclusive_max` is true.
  struct Range {
    double min = 0;
    double max = 1e300;
    bool exclusive_max = false;
  };

  static absl::StatusOr<ConfigReader> Parse(std::string_view text, const Config::Values& overrides,
                                            const Config::Values& defaults);

  // Each returns nullopt if `key` is absent, null or "auto", and adds an error if it is invalid.
  std::optional<double> ReadNumber(const std::string& key, Range range);
  std::optional<int> ReadInteger(const std::string& key, int min, int max = 1 << 30);
  std::optional<bool> ReadBool(const std::string& key);
  std::optional<Bytes> ReadSize(const std::string& key);
  std::optional<std::string> ReadString(const std::string& key);
  // Accepts one number or a list.
  std::optional<std::vector<double>> ReadNumbers(const std::string& key, Range range);
  // Returns an index into `choices`, which must be lower case.
  std::optional<size_t> ReadChoice(const std::string& key, const std::vector<std::string>& choices);

  bool HasValue(const std::string& key) const;  // Also true for a non-empty section.
  bool HasKey(const std::string& key) const;    // Also true for a null value.
  bool IsAuto(const std::string& key) const;
  bool IsOverridden(const std::string& key) const;
  // Whether `key`, or any value in that section, is other than null, false, zero or empty. The
  // section's "enabled" key takes precedence, followed by those of its subsections.
  bool IsEnabled(const std::string& key) const;

  // Applies to `key` and all keys below it. Unless `force` is true, changes only kUnknown keys.
  void SetStatus(const std::string& key, KeyStatus status, bool force = false);

  // The message is the line number and name of `key`, followed by `parts`.
  void AddError(const std::string& key, const auto&... parts) {
    if (status_.ok()) status_ = MakeInputError(FormatLocation(key), " ", parts...);
  }
  void AddWarning(const std::string& key, const auto&... parts) {
    warnings_.push_back(absl::StrCat(FormatLocation(key), " ", parts...));
  }
  // Sets `key` to kRejected, and adds an error that ends with `reason`.
  void RejectKey(const std::string& key, const std::string& reason);
  // Call after all keys have been read.
  void WarnAboutUnknownKeys();

  const absl::Status& status() const { return status_; }
  const std::vector<std::string>& warnings() const { return warnings_; }
  const std::map<std::string, Entry>& entries() const { return entries_; }

 private:
  using Iterator = std::map<std::string, Entry>::const_iterator;

  void FlattenObject(const Json::Value& object, const std::string& prefix);
  void ExpandZeroFlag();
  std::vector<Iterator> FindEntries(const std::string& key) const;
  const Json::Value* ConsumeValue(const std::string& key);
  std::optional<double> ToNumber(const std::string& key, const Json::Value& value, Range range);
  std::string FormatLocation(const std::string& key) const;

  std::string text_;
  std::map<std::string, Entry> entries_;  // The leaves of the JSON tree.
  std::vector<std::string> known_keys_;
  absl::Status status_;
  std::vector<std::string> warnings_;
};

}  // namespace chunktide
