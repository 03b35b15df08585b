#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace chunktide::command {

// An empty list selects the value that the trace recorded.
struct SweepOptions {
  std::string trace;
  std::vector<std::string> policies;
  std::vector<std::string> device_budgets;
  std::vector<int64_t> chunk_sizes;
  std::string host_budget;
  std::string plot;
  bool json = false;
};

// Prints a row for each combination. Throws if none fits.
void RunSimulateCommand(const SweepOptions& options);

}  // namespace chunktide::command
