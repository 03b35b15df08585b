#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "chunktide/hyperparameters.h"
#include "chunktide/precision.h"
#include "chunktide/report.h"

// Each checkpoint is a subdirectory of a checkpoint directory. See docs/checkpoints.md.
namespace chunktide {

// The caller's own state, such as its position in the data: any bytes, by name. An entry named
// "model/FILE", such as "model/config.json", becomes a file of that name in an export.
using CallerState = std::map<std::string, std::string>;

struct SaveOptions {
  std::string name;  // By default "step-N". A checkpoint of the same name is replaced.
  int keep = 0;      // After the save, only the newest `keep` checkpoints remain. 0 keeps all.
  CallerState state;
  // If false, the checkpoint loads only by name, and saving it deletes no other.
  bool save_latest = true;
  // Creates DeepSpeed's `latest` file, which names the default checkpoint. Once the file exists,
  // every save with `save_latest` updates it.
  bool create_latest_file = false;
  // Names of frozen weights to omit. Loading leaves these weights unchanged.
  std::vector<std::string> excluded_weights;
};

struct LoadOptions {
  std::string name;               // By default the latest.
  bool weights_only = false;      // Loads weights and buffers, and no other state.
  bool restart_schedule = false;  // The lr schedule restarts at the next update.
  // If false, ignores the weights and buffers that only one of model and checkpoint has.
  bool strict = true;
};

struct Checkpoint {
  std::filesystem::path path;
  Progress progress;
  CallerState state;
  // By parameter group. Empty for a group whose hyperparameters were as configured.
  std::vector<std::optional<Hyperparameters>> groups;
};

// Returns the checkpoints' names, newest first, or none if `directory` does not exist.
std::vector<std::string> ListCheckpoints(const std::filesystem::path& directory);

// Reads no tensors. As in Engine::Load, `directory` may also be the path of one checkpoint.
Checkpoint ReadCheckpoint(const std::filesystem::path& directory, const std::string& name = "");

struct ExportOptions {
  // By default each weight's original dtype, or fp32 if training was in fp32.
  std::optional<Precision> precision;
  bool trainable_only = false;
  bool overwrite = false;  // Whether an existing model in `output_directory` may be replaced.
};

// Writes a Hugging Face model directory, with a few megabytes in memory at a time.
void Export(const std::filesystem::path& checkpoint, const std::filesystem::path& output_directory,
            const ExportOptions& options = {});

}  // namespace chunktide
