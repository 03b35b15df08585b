#pragma once

#include <optional>

#include "command/options.h"
#include "data/masker.h"
#include "data/padding.h"
#include "data/sampler.h"
#include "models/model_directory.h"

namespace chunktide::command {

// Reads samples from token files and builds the model's batches. Errors are thrown.
class Dataset {
 public:
  static Dataset CreateForTraining(const TrainOptions& options,
                                   const models::ModelDirectory& model_directory,
                                   const models::Model& model, int64_t batch_size);
  // The sample order and masks are fixed. Returns nullopt if no validation data is configured.
  static std::optional<Dataset> CreateForValidation(const TrainOptions& options,
                                                    const models::ModelDirectory& model_directory,
                                                    const models::Model& model, int64_t length);

  int64_t length() const { return tokens_.length(); }
  int64_t samples_per_epoch() const { return tokens_.samples_per_epoch(); }
  // The settings that determine the sample at each position. Checkpoints store them.
  const Json::Value& identity() const { return identity_; }
  // The checksums of the token file and the label file, keyed by flag.
  const Json::Value& checksums() const { return checksums_; }
  // The number of tokens truncated from the end of each row.
  int64_t truncated_length() const { return tokens_.truncated_length(); }

  // Returns CPU tensors. The batch's `divisor` is its target count, which may be zero.
  models::Batch ReadBatch(int64_t position, int64_t sample_count);

 private:
  Dataset(const TrainOptions& options, const models::ModelDirectory& model_directory,
          const models::Model& model, data::TokenFile tokens, const std::string& labels,
          std::optional<int64_t> length, std::optional<uint64_t> seed);
  void OpenLabels(const std::string& path, const models::Model& model,
                  std::optional<uint64_t> seed);
  void SelectRange(int64_t first_index, int64_t count);
  int64_t CountValidationSamples(double fraction) const;

  Json::Value identity_;
  Json::Value checksums_;
  data::Sampler tokens_;
  std::optional<data::Sampler> labels_;
  std::optional<data::Masker> masker_;
  data::Padding padding_;
};

models::Batch ToDevice(models::Batch batch, at::Device device);

}  // namespace chunktide::command
