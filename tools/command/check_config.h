#pragma once

#include <string>

#include "chunktide/config.h"

namespace chunktide::command {

// Prints each key's status and the resolved settings, then throws if the config is invalid.
void CheckConfig(const std::string& path, const Config::Values& overrides, bool as_json);

}  // namespace chunktide::command
