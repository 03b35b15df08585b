#pragma once

#include <json/value.h>

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/manifest.h"
#include "chunktide/engine.h"
#include "command/output_directory.h"
#include "models/model.h"

namespace chunktide::command {

// Selects the checkpoint that a run starts from, if any: the newest valid one in its output
// directory, or the one that --load_cp names. Errors are thrown.
class ResumePoint {
 public:
  // Returns the trainer state to store in a checkpoint. `identity` identifies the run.
  static CallerState SerializeTrainerState(int64_t position, const Json::Value& identity);

  // Writes nothing. Throws if the checkpoint is incompatible with this run.
  ResumePoint(const CheckpointOptions& options, const OutputDirectory& output, Json::Value identity,
              const models::Model& model);

  bool has_checkpoint() const { return !candidate_names_.empty(); }
  bool is_resuming() const { return is_resuming_; }
  // The update count at which the lr schedule starts.
  int64_t schedule_start() const;
  // Whether the weight was frozen in the run that saved the checkpoint.
  bool IsFrozen(const std::string& weight_name) const;

  // Returns the position in the data, in samples.
  int64_t LoadCheckpoint(Engine& engine, int64_t batch_size);
  const std::filesystem::path& checkpoint_path() const { return checkpoint_.path; }

 private:
  void FindIntactCheckpoint();
  void SkipCorruptCheckpoint(const std::exception& error);
  void CheckSameRun() const;
  void CheckSameArchitecture() const;
  void CheckOneParameterGroup() const;
  int64_t GetDataPosition(int64_t batch_size) const;

  const Json::Value identity_;
  const Json::Value architecture_;
  bool is_resuming_ = false;
  std::filesystem::path checkpoint_directory_;
  std::vector<std::string> candidate_names_;  // Remaining, in order of preference.
  LoadOptions load_options_;
  Checkpoint checkpoint_;
  Manifest manifest_;
  Json::Value trainer_state_;  // Null if Python or C++ wrote the checkpoint.
};

}  // namespace chunktide::command
