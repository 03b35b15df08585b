#pragma once

#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "engine/c10d_collectives.h"

namespace chunktide::command {

// Connects the ranks before they have an engine.
class StartupGroup {
 public:
  explicit StartupGroup(const Distribution& distribution)
      : collectives_(C10dCollectives::Create(distribution)) {}

  // All ranks must call this. Only rank 0 runs `function`, and all get its result or its error.
  std::string RunOnRankZero(absl::FunctionRef<std::string()> function);

 private:
  const std::unique_ptr<C10dCollectives> collectives_;  // Null if world_size is 1.
};

}  // namespace chunktide::command
