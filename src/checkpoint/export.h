#pragma once

#include <filesystem>

#include "absl/status/status.h"
#include "chunktide/checkpoint.h"

namespace chunktide {

inline constexpr const char* kModelWeightsFile = "model.safetensors";
inline constexpr std::string_view kModelFilePrefix = "model/";

// Writes each "model/FILE" entry of `state` as a file, and sets config.json's dtype to `precision`.
absl::Status WriteModelFiles(const std::filesystem::path& directory, const CallerState& state,
                             Precision precision);

}  // namespace chunktide
