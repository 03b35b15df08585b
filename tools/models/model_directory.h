#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "checkpoint/safetensors.h"
#include "chunktide/engine.h"
#include "models/model.h"

namespace chunktide::models {

// A Hugging Face model directory, or a preset. Weights are read and written one tensor at a time.
// Errors are thrown.
class ModelDirectory {
 public:
  // Reads the config and the headers of the weights.
  explicit ModelDirectory(const std::string& path_or_preset, bool read_weights = true);

  const ModelConfig& config() const { return config_; }
  bool has_weights() const { return weights_.has_value(); }
  bool has_tokenizer() const;
  // The id of a token such as "[MASK]", if the directory has a WordPiece vocabulary with it.
  std::optional<int64_t> FindTokenId(const std::string& token) const;
  // The id of the tokenizer's pad token, if it has one.
  std::optional<int64_t> FindPadTokenId() const;
  // config.json and the tokenizer's files, as a checkpoint stores them for export.
  CallerState ReadModelFiles() const;

  // Throws unless the weight files contain exactly the model's weights. Without weight files,
  // throws if any file other than `data_files` appears to contain weights.
  void CheckWeights(const Model& model,
                    const std::vector<std::filesystem::path>& data_files = {}) const;
  // Reads all of the model's weights. The result is independent of how the files are sharded.
  uint32_t ComputeChecksum(const Model& model) const;
  // Before the engine casts them, gives the placeholders the dtypes that ExportModel writes, so
  // that a checkpoint records those for its export.
  void AssignExportDtypes(const Model& model) const;
  // Without weight files, initializes the weights randomly.
  void LoadWeights(const Model& model, Engine& engine) const;

  // Writes a model directory with the engine's weights. Each weight keeps its stored dtype, unless
  // it was trained in fp32. Each file is replaced atomically.
  void ExportModel(const std::filesystem::path& output_directory, const Model& model,
                   Engine& engine) const;

 private:
  const TensorInfo* FindTensor(const Model& model, const std::string& name) const;
  Precision GetExportPrecision(const Model& model, const Model::Weight& weight) const;
  at::Tensor ReadTensor(const TensorInfo& info) const;

  std::filesystem::path path_;  // Empty for a preset.
  ModelConfig config_;
  std::optional<SafetensorsReader> weights_;
};

}  // namespace chunktide::models
