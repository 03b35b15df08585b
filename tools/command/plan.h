#pragma once

#include <string>

#include "command/options.h"

namespace chunktide::command {

struct PlanOptions {
  WorkloadOptions workload;
  std::string machine = "this";
  std::string profile_directory;
  bool json = false;
};

// Prints the result of a dry run. Returns whether the job fits in its budgets.
bool RunPlanCommand(const PlanOptions& options);

}  // namespace chunktide::command
