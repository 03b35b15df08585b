#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "base/file.h"

// Directory operations that distinguish a path that does not exist from an inaccessible one.
namespace chunktide {

// Follows symbolic links.
absl::StatusOr<bool> PathExists(const std::filesystem::path& path);

// Returns the sorted entries, or none if `directory` does not exist. A dangling symbolic link in
// its path is an error, since that usually indicates an unmounted file system.
absl::StatusOr<std::vector<std::filesystem::path>> ListDirectory(
    const std::filesystem::path& directory);

// Both succeed if `path` does not exist.
absl::Status RemoveFile(const std::filesystem::path& path);
absl::Status RemoveRecursively(const std::filesystem::path& path);

// An exclusive lock between processes, on a lock file that is deleted on release. The kernel
// releases it if the process dies. It has no effect on a file system without locks.
class LockFile {
 public:
  // Unless `wait` is true, fails with kAlreadyExists if another process owns the lock.
  static absl::StatusOr<LockFile> Acquire(const std::filesystem::path& path, bool wait);

  LockFile(LockFile&&) = default;
  LockFile& operator=(LockFile&&) = delete;
  ~LockFile();

 private:
  explicit LockFile(File file) : file_(std::make_unique<File>(std::move(file))) {}

  std::unique_ptr<File> file_;
};

}  // namespace chunktide
