#pragma once

#include <json/value.h>

#include <filesystem>
#include <optional>
#include <vector>

#include "base/file.h"
#include "command/console.h"
#include "command/options.h"
#include "command/output_lock.h"
#include "command/startup_group.h"
#include "report/tensorboard.h"

namespace chunktide::command {

// Returns the `checkpoints` subdirectory if `directory` is a run's output directory. Otherwise
// returns `directory`, which contains checkpoints or is one.
std::filesystem::path FindCheckpointDirectory(const std::filesystem::path& directory);

// A run's output directory. Rank 0 locks it before any rank inspects it. Its contents do not change
// until there is a result, and then only rank 0 changes them. Errors are thrown.
class OutputDirectory {
 public:
  // All ranks must call this.
  OutputDirectory(const TrainOptions& options, StartupGroup& group);

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path checkpoint_directory() const { return path_ / "checkpoints"; }
  bool ContainsCheckpoint(const std::filesystem::path& checkpoint) const;

  // For a new run. Throws if it would overwrite another run's output, unless --overwrite_output_dir
  // is set. With --resume, an earlier attempt with the same `description` counts as the same run.
  void CheckNoDataLoss(Json::Value description) const;

  // Call this before the first write. `source` is the loaded checkpoint, or empty, and `step` is
  // the initial step. If `source` is in this directory, the results up to it are kept. Unless
  // `is_resuming`, the run supersedes all other results.
  void Open(const Json::Value& description, bool is_resuming, const std::filesystem::path& source,
            int64_t step);
  bool is_open() const { return metrics_.has_value(); }

  void AppendMetrics(const StepRecord& record, int64_t token_count);
  // Call this before saving, so that a crash cannot leave a checkpoint without its metrics.
  void SyncMetrics() const;

  // Returns the number of checkpoints that DeleteSuperseded would delete.
  int CountSuperseded(const std::string& except_name) const;
  // Call this once a result of this run is durable. Until then, the earlier run can be resumed.
  void DeleteSuperseded(const std::string& except_name = "");

 private:
  std::optional<OutputLock> lock_;
  const std::filesystem::path path_;
  const bool overwrite_;
  const bool may_resume_;
  std::optional<File> metrics_;
  std::optional<EventFile> events_;
  std::vector<std::string> superseded_checkpoints_;
  std::vector<std::filesystem::path> superseded_files_;
};

}  // namespace chunktide::command
