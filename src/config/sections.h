#pragma once

#include "chunktide/config.h"
#include "config/config_reader.h"

// One function for each config section. Each sets the status of its keys, and adds errors to
// `reader`. Call them in the order of declaration, since they use the fields that earlier ones set.
namespace chunktide {

// Returns whether the file has PatrickStar's format, which adds keys to DeepSpeed's and changes the
// meaning of some. Adds an error if the format is ambiguous.
bool DetectPatrickStar(ConfigReader& reader, const Config::Values& defaults);
// Classifies the keys that have no effect, and rejects those of unsupported features.
void ClassifyOtherKeys(ConfigReader& reader);
void ReadOptimizer(ConfigReader& reader, Config& config, bool is_patrickstar);
// Returns the required keys that are "auto".
std::vector<std::string> ReadScheduler(ConfigReader& reader, Config& config);
void ReadPrecision(ConfigReader& reader, Config& config, bool is_patrickstar);
void ReadDistribution(ConfigReader& reader, Config& config, bool is_patrickstar);
void ReadBatch(ConfigReader& reader, Config& config);
void ReadMemory(ConfigReader& reader, Config& config);
void ReadReports(ConfigReader& reader, Reports& reports);

inline constexpr ConfigReader::Range kBetaRange{.max = 1, .exclusive_max = true};

template <typename T, typename Value>
void SetIfPresent(T& field, const std::optional<Value>& value) {
  if (!value) return;
  const Value& unwrapped = *value;
  field = unwrapped;
}

}  // namespace chunktide
