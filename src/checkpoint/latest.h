#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "absl/status/statusor.h"

// Selects the checkpoint that is loaded by default. As in DeepSpeed, an optional file named
// `latest` contains its name.
namespace chunktide {

// Returns the checkpoint that the `latest` file names. If there is no such file, or that checkpoint
// has been deleted, returns the newest that was saved with save_latest, or else nullopt. Returns ""
// if `directory` is itself a checkpoint.
absl::StatusOr<std::optional<std::string>> FindLatestName(const std::filesystem::path& directory);

// Writes `name` to the `latest` file, if that exists or `create` is true.
absl::Status UpdateLatestFile(const std::filesystem::path& directory, const std::string& name,
                              bool create);

// Removes the `latest` file if a checkpoint called `name` needs its path.
absl::Status RemoveConflictingLatestFile(const std::filesystem::path& directory,
                                         const std::string& name);

}  // namespace chunktide
