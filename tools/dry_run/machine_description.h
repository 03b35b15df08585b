#pragma once

#include <string>
#include <vector>

#include "backend/machine_bandwidths.h"
#include "base/bytes.h"
#include "chunktide/config.h"

namespace chunktide::dry_run {

// The resources of one rank.
struct MachineDescription {
  MachineBandwidths bandwidths;
  double flops = 1;  // FLOP/s of large matrix multiplications, in the compute dtype.
  bool gpu = false;
  // The memory available to plans, under the config's budgets.
  Bytes device_capacity;
  Bytes host_capacity;
  // One for each budget that exceeds the machine's memory. The capacities follow the budgets.
  std::vector<std::string> warnings;
};

// "this" measures the machine, for about a second. Any other name is a preset or a file. Errors are
// thrown.
MachineDescription FindMachine(const std::string& name, const Config& config);

}  // namespace chunktide::dry_run
