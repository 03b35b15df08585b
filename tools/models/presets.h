#pragma once

#include <optional>
#include <string>

#include "models/model_config.h"

namespace chunktide::models {

// A preset is a built-in model config. It has no files, so its weights are initialized randomly.
std::optional<ModelConfig> FindPreset(const std::string& name);
std::string JoinPresetNames();

}  // namespace chunktide::models
