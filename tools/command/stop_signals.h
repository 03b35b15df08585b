#pragma once

#include <vector>

// The signals on which training finishes its step, saves a checkpoint and exits.
namespace chunktide::command {

void InstallStopSignalHandlers();

// Returns one flag for each stop signal: 1 if this process has received it, else 0. The caller sums
// them over the ranks.
std::vector<double> GetStopSignalFlags();

// Returns the signal that determines the exit status, or 0 if every flag is 0.
int SelectStopSignal(const std::vector<double>& flags);

}  // namespace chunktide::command
