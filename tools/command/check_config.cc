#include "command/check_config.h"

#include <array>
#include <iostream>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "base/file.h"
#include "base/json.h"
#include "base/throw.h"
#include "command/console.h"
#include "config/config_analysis.h"

namespace chunktide::command {
namespace {

Json::Value BuildReport(const ConfigAnalysis& analysis) {
  constexpr std::array kKeyStatusNames = {"unknown", "applied", "planned", "refused"};
  Json::Value report;
  report["format"] = analysis.is_patrickstar ? "patrickstar" : "deepspeed";
  report["keys"] = Json::objectValue;
  for (const auto& [key, key_status] : analysis.key_statuses) {
    report["keys"][key] = kKeyStatusNames[static_cast<size_t>(key_status)];
  }
  report["resolved"] = analysis.status.ok() ? ToJsonValue(analysis.config) : Json::objectValue;
  return report;
}

void PrintSettings(const Json::Value& settings, const std::string& prefix) {
  for (const std::string& name : settings.getMemberNames()) {
    const Json::Value& value = settings[name];
    if (value.isObject()) {
      PrintSettings(value, prefix + name + ".");
    } else if (!value.isNull()) {
      std::cout << absl::StrFormat("  %-36s %s\n", prefix + name,
                                   value.isString() ? value.asString() : ToJson(value));
    }
  }
}

void PrintReport(const Json::Value& report) {
  std::cout << "Format: " << report["format"].asString() << "\nKeys:\n";
  for (const std::string& key : report["keys"].getMemberNames()) {
    std::cout << "  " << report["keys"][key].asString() << "  " << absl::Utf8SafeCEscape(key)
              << '\n';
  }
  if (!report["resolved"].empty()) std::cout << "Resolved:\n";
  PrintSettings(report["resolved"], "");
}

}  // namespace

void CheckConfig(const std::string& path, const Config::Values& overrides, bool as_json) {
  const absl::StatusOr<ConfigAnalysis> analysis =
      AnalyzeConfig(OrThrow(ReadFile(path, ConfigReader::kMaxSize)), overrides, {});
  absl::Status status = analysis.status();
  if (analysis.ok()) {
    as_json ? void(std::cout << ToJson(BuildReport(*analysis), /*indent=*/true) << '\n')
            : PrintReport(BuildReport(*analysis));
    for (const std::string& warning : analysis->config.warnings) PrintWarning(warning);
    for (const std::string& key : analysis->unresolved_keys) {
      PrintWarning(key + " is \"auto\", so the trainer must supply its value");
    }
    status = analysis->status;
  }
  if (!status.ok()) throw Error(path + ": " + std::string(status.message()));
}

}  // namespace chunktide::command
