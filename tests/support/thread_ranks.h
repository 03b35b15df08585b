#pragma once

#include <functional>
#include <string>
#include <vector>

#include "distributed/collectives.h"

namespace chunktide {

// Runs `body` for each rank, on its own thread, and returns each rank's exception message, or "".
// A collective fails if the ranks call different ones, or if a rank does not call it.
std::vector<std::string> RunRanks(int world_size, const std::function<void(Collectives&)>& body);

}  // namespace chunktide
