#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "checkpoint/manifest.h"

// Read-only access to a directory of checkpoints. An I/O error is never reported as an absent or
// corrupt checkpoint. checkpoint_transaction.h modifies the directory.
namespace chunktide {

// The prefix of the old checkpoint's name between the two renames that replace it.
inline constexpr std::string_view kReplacedPrefix = ".replaced-";

struct CheckpointEntry {
  std::string name;
  std::filesystem::path path;
  std::filesystem::file_time_type modification_time;
  std::optional<int64_t> sequence_number;  // Unset for a corrupt or newer-version manifest.
  bool is_symbolic_link = false;
};

// Also returns true for a corrupt checkpoint.
absl::StatusOr<bool> IsCheckpoint(const std::filesystem::path& path);

// Returns the checkpoints, newest first, or none if `directory` does not exist.
absl::StatusOr<std::vector<CheckpointEntry>> ScanCheckpoints(
    const std::filesystem::path& directory);

absl::StatusOr<Manifest> ReadManifest(const std::filesystem::path& checkpoint);

// If `name` is empty, returns `directory` if that is a checkpoint, or else the newest one in it.
absl::StatusOr<std::filesystem::path> FindCheckpoint(const std::filesystem::path& directory,
                                                     const std::string& name);

}  // namespace chunktide
