#pragma once

#include <string_view>

#include "base/json.h"
#include "base/status.h"
#include "config/config_analysis.h"
#include "config/validate.h"

namespace chunktide {

// For any `text`, parsing terminates, and an accepted config is valid and serializes to JSON.
inline void CheckAnyConfig(std::string_view text) {
  const absl::StatusOr<ConfigAnalysis> analysis = AnalyzeConfig(text, {}, {});
  if (!analysis.ok() || !analysis->status.ok()) return;
  CT_CHECK(ValidateSettings(analysis->config).ok());
  CT_CHECK(ParseJsonObject(ToJson(ToJsonValue(analysis->config))).ok());
  for (const auto& [key, status] : analysis->key_statuses) CT_CHECK(status != KeyStatus::kRejected);
}

}  // namespace chunktide
