#pragma once

#include "command/options.h"

namespace chunktide::command {

// Returns the exit status, and throws on any error. Writes nothing until all inputs are validated
// and one step has completed.
int RunTrainCommand(TrainOptions options);

}  // namespace chunktide::command
