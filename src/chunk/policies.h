#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "chunktide/eviction.h"

namespace chunktide {

inline constexpr const char* kPlannerPolicy = "ours";

// Returns null for kPlannerPolicy and for an empty `name`.
absl::StatusOr<std::unique_ptr<EvictionPolicy>> MakeEvictionPolicy(const std::string& name);

}  // namespace chunktide
