#pragma once

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "base/file.h"

namespace chunktide {

// Writes scalars to a new TensorBoard event file.
class EventFile {
 public:
  // TensorBoard discards the values from `first_step` on in the directory's earlier event files.
  static absl::StatusOr<EventFile> Create(const std::filesystem::path& output_directory,
                                          int64_t first_step);
  static bool IsEventFile(const std::filesystem::path& path);

  // Skips NaN and infinite values.
  absl::Status AddScalars(int64_t step, const std::vector<std::pair<std::string, double>>& scalars);

 private:
  explicit EventFile(File file) : file_(std::move(file)) {}

  File file_;
};

}  // namespace chunktide
