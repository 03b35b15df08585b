#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "base/directory.h"
#include "command/options.h"

namespace chunktide::command {

// Chooses a run's output directory, creates it and locks it against other runs. The destructor
// deletes the directories that it created if they are still empty. Errors are thrown.
class OutputLock {
 public:
  explicit OutputLock(const TrainOptions& options);
  OutputLock(const OutputLock&) = delete;
  OutputLock& operator=(const OutputLock&) = delete;
  ~OutputLock();

  const std::filesystem::path& path() const { return path_; }

 private:
  void CreateMissingDirectories(const std::filesystem::path& path);
  std::filesystem::path CreateNumberedDirectory();

  std::vector<std::filesystem::path> created_directories_;  // Innermost first.
  std::filesystem::path path_;
  std::optional<LockFile> lock_;
};

}  // namespace chunktide::command
