#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "chunktide/config.h"
#include "config/config_reader.h"

namespace chunktide {

// The result of reading a config, which may be invalid.
struct ConfigAnalysis {
  bool is_patrickstar = false;
  std::map<std::string, KeyStatus> key_statuses;  // By dotted key, as written in the file.
  Config config;
  absl::Status status;  // The first rejected key or invalid value.
  // Required keys that are "auto" and have no value in `overrides` or `defaults`.
  std::vector<std::string> unresolved_keys;
};

// Fails only if `json` is malformed or exceeds a limit, or a launcher variable is invalid.
absl::StatusOr<ConfigAnalysis> AnalyzeConfig(std::string_view json, const Config::Values& overrides,
                                             const Config::Values& defaults);

// Returns the settings, keyed by the names of Config's fields.
Json::Value ToJsonValue(const Config& config);

}  // namespace chunktide
