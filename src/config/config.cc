#include "chunktide/config.h"

#include "absl/strings/str_join.h"
#include "base/file.h"
#include "base/launcher_environment.h"
#include "base/throw.h"
#include "config/config_analysis.h"
#include "config/sections.h"
#include "config/validate.h"

namespace chunktide {
namespace {

absl::StatusOr<Config> ParseConfig(std::string_view json, const Config::Values& overrides,
                                   const Config::Values& defaults) {
  CT_ASSIGN_OR_RETURN(ConfigAnalysis analysis, AnalyzeConfig(json, overrides, defaults));
  CT_RETURN_IF_ERROR(analysis.status);
  if (analysis.unresolved_keys.empty()) return std::move(analysis.config);
  return MakeInputError(
      "these keys are \"auto\", have no default, and got no value from the caller: ",
      absl::StrJoin(analysis.unresolved_keys, ", "));
}

}  // namespace

absl::StatusOr<ConfigAnalysis> AnalyzeConfig(std::string_view json, const Config::Values& overrides,
                                             const Config::Values& defaults) {
  CT_ASSIGN_OR_RETURN(const LauncherEnvironment launcher, LauncherEnvironment::Read());
  Config::Values all_defaults = defaults;
  if (launcher.world_size > 1) {
    all_defaults.try_emplace("chunktide.ranks", std::to_string(launcher.world_size));
  }
  CT_ASSIGN_OR_RETURN(ConfigReader reader, ConfigReader::Parse(json, overrides, all_defaults));
  ConfigAnalysis analysis{.is_patrickstar = DetectPatrickStar(reader, defaults)};
  // This runs first, so that the error names an unsupported feature and not its consequences.
  ClassifyOtherKeys(reader);
  ReadOptimizer(reader, analysis.config, analysis.is_patrickstar);
  analysis.unresolved_keys = ReadScheduler(reader, analysis.config);
  ReadPrecision(reader, analysis.config, analysis.is_patrickstar);
  ReadDistribution(reader, analysis.config, analysis.is_patrickstar);
  ReadBatch(reader, analysis.config);
  ReadMemory(reader, analysis.config);
  ReadReports(reader, analysis.config.reports);
  reader.WarnAboutUnknownKeys();
  for (const auto& [key, entry] : reader.entries()) {
    if (entry.in_file) analysis.key_statuses[entry.original_key] = entry.status;
  }
  analysis.config.warnings = reader.warnings();
  analysis.status = reader.status();
  analysis.status.Update(ValidateTrainBatchSize(analysis.config));
  return analysis;
}

Config Config::FromJson(std::string_view json, const Values& overrides, const Values& defaults) {
  return OrThrow(ParseConfig(json, overrides, defaults));
}

Config Config::FromFile(const std::filesystem::path& path, const Values& overrides,
                        const Values& defaults) {
  absl::StatusOr<Config> config =
      ParseConfig(OrThrow(ReadFile(path, ConfigReader::kMaxSize)), overrides, defaults);
  if (!config.ok()) throw Error(path.string() + ": " + std::string(config.status().message()));
  for (std::string& warning : config->warnings) warning.insert(0, path.string() + ": ");
  return *std::move(config);
}

int64_t Config::GetTrainBatchSize() const {
  return micro_batch_size * gradient_accumulation_steps * distribution.ranks.value_or(1);
}

}  // namespace chunktide
