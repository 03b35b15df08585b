#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "checkpoint/checkpoint_reader.h"

namespace chunktide {

// The files and tensor names with which a library loads a checkpoint's model.
struct ExportLayout {
  enum class Library : uint8_t { kTransformers, kDiffusers, kPeft };

  // One safetensors file. Both maps are keyed by the exported name.
  struct Output {
    std::string subdirectory;                    // Empty for the output directory itself.
    std::string adapter_config;                  // The text of adapter_config.json, for kPeft.
    std::map<std::string, std::string> weights;  // The names in the manifest.
    Blobs tensors;                               // Buffers, and tensors derived from weights.
  };

  Library library = Library::kTransformers;
  std::vector<Output> outputs;
};

// Returns the layout that the Python package recorded in `state` under caller/export. Without one,
// each weight and buffer keeps its name, except in a PEFT model.
absl::StatusOr<ExportLayout> ReadExportLayout(const Manifest& manifest, const Blobs& state);

}  // namespace chunktide
