#pragma once

#include <CLI/CLI.hpp>

#include "command/options.h"

namespace chunktide::command {

// Adds a flag whose value overrides the config key `key`.
CLI::Option* AddOverrideFlag(CLI::App& app, Config::Values& overrides, const std::string& flag,
                             const std::string& key, const std::string& help);

void AddWorkloadFlags(CLI::App& app, WorkloadOptions& options);
void AddTrainFlags(CLI::App& app, TrainOptions& options);

}  // namespace chunktide::command
