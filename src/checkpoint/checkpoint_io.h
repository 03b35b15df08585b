#pragma once

#include <filesystem>
#include <map>

#include "checkpoint/checkpoint_reader.h"
#include "runtime/runtime.h"

// Saves and loads a runtime's state. All ranks must call these functions, and get the same status.
namespace chunktide {

struct NamedWeight {
  std::string name;
  Manifest::Weight manifest_entry;  // SaveCheckpoint sets its update_count.
};
// The weights to save or load, which may be a subset of the runtime's.
using NamedWeights = std::map<TensorId, NamedWeight>;

// Waits for all ranks, and returns the error of the lowest rank that has one.
absl::Status AllReduceStatus(Runtime& runtime, const absl::Status& local_status);

// `groups` are as in the manifest, and `state` is this rank's state section.
absl::StatusOr<std::filesystem::path> SaveCheckpoint(
    Runtime& runtime, const NamedWeights& weights,
    std::vector<std::optional<Hyperparameters>> groups, const Blobs& state,
    const std::filesystem::path& directory, const SaveOptions& options);

struct LoadedCheckpoint {
  Checkpoint summary;
  Manifest manifest;
  Blobs state;
};

// Sets the weights, moments and update counts. With options.strict, `buffers` must be in the
// checkpoint. If it is corrupt or another model's, no state changes.
absl::StatusOr<LoadedCheckpoint> LoadCheckpoint(Runtime& runtime, const NamedWeights& weights,
                                                const std::vector<TensorInfo>& buffers,
                                                const std::filesystem::path& directory,
                                                const LoadOptions& options);

}  // namespace chunktide
