#pragma once

#include "absl/status/status.h"
#include "chunktide/config.h"

namespace chunktide {

// Checks values that a caller set in code. ConfigReader checks the values from a file.
absl::Status ValidateSettings(const Hyperparameters& group, UpdateRule rule);
absl::Status ValidateSettings(const Config& config);

// Checks that Config::GetTrainBatchSize does not overflow.
absl::Status ValidateTrainBatchSize(const Config& config);

}  // namespace chunktide
