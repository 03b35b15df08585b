#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "base/directory.h"
#include "checkpoint/manifest.h"

// Modifies a directory of checkpoints. Only a rename adds or removes a checkpoint, so a crash never
// leaves an incomplete one. Each operation acquires the directory's lock before it inspects the
// directory, which serializes concurrent processes.
namespace chunktide {

// Owns the lock and the temporary directory in which a checkpoint is written. The destructor
// deletes that directory unless it was committed.
class CheckpointTransaction {
 public:
  // Also cleans up after a save that was interrupted.
  static absl::StatusOr<std::unique_ptr<CheckpointTransaction>> Begin(
      const std::filesystem::path& directory, const std::string& name);

  ~CheckpointTransaction();

  // The path is unique, so that no NFS client resolves it to a cached, earlier directory.
  const std::filesystem::path& path() const { return path_; }

  // Renames path() to become the newest checkpoint. Once that is durable, deletes all but the
  // newest `keep_count` checkpoints, unless `keep_count` is 0.
  absl::Status Commit(Manifest manifest, int keep_count);

 private:
  CheckpointTransaction(LockFile lock, const std::filesystem::path& directory, std::string name);

  const LockFile lock_;
  const std::filesystem::path directory_;
  const std::string name_;
  const std::filesystem::path path_;
};

// Succeeds if there is no such checkpoint.
absl::Status DeleteCheckpoint(const std::filesystem::path& directory, const std::string& name);

}  // namespace chunktide
