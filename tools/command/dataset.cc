#include "command/dataset.h"

#include <ATen/ATen.h>

#include <cmath>

#include "absl/strings/match.h"
#include "base/throw.h"

namespace chunktide::command {
namespace {

using data::Sampler;
using data::TokenFile;
using models::kIgnoreIndex;

static_assert(kIgnoreIndex == data::kIgnoredLabel);

TokenFile OpenTokenFile(const std::string& path) {
  return path.empty() ? TokenFile::OpenBuiltIn() : OrThrow(TokenFile::Open(path));
}

Sampler CreateSampler(TokenFile tokens, const models::Model& model, std::optional<int64_t> length,
                      std::optional<uint64_t> seed) {
  const int64_t requested_length =
      length.value_or(tokens.row_length().value_or(model.GetDefaultLength()));
  Sampler sampler = OrThrow(Sampler::Create(std::move(tokens), requested_length, seed));
  if (sampler.length() <= model.max_length()) return sampler;
  throw Error(c10::str("samples have ", sampler.length(), " tokens, but the model has only ",
                       model.max_length(), " positions. Lower --max_seq_length"));
}

data::Padding ReadPadding(const models::ModelDirectory& model_directory,
                          const models::Model& model) {
  const models::ModelConfig& config = model_directory.config();
  data::Padding padding{.pad_ids = config.GetTokenIds("pad_token_id")};
  if (const auto id = model_directory.FindPadTokenId()) padding.pad_ids.push_back(*id);
  if (!model.is_masked_lm()) {
    padding.eos_ids = config.GetTokenIds("eos_token_id");
    padding.bos_ids = config.GetTokenIds("bos_token_id");
  } else if (!config.HasKey("pad_token_id")) {
    padding.pad_ids.push_back(0);
  }
  return padding;
}

// Without a tokenizer, the last id of the vocabulary is the mask token.
data::Masker CreateMasker(const TrainOptions& options,
                          const models::ModelDirectory& model_directory, const models::Model& model,
                          std::vector<int64_t> special_ids) {
  const std::optional<int64_t> mask_id = model_directory.FindTokenId("[MASK]");
  if (model_directory.has_tokenizer() &&
      (!mask_id || *mask_id < 0 || *mask_id >= model.vocabulary_size())) {
    throw Error(options.workload.model +
                ": the tokenizer has no [MASK] token within the model's vocabulary");
  }
  for (const char* token : {"[CLS]", "[SEP]"}) {
    special_ids.push_back(model_directory.FindTokenId(token).value_or(-1));
  }
  return {
      .vocabulary_size = model.vocabulary_size(),
      .mask_id = mask_id.value_or(model.vocabulary_size() - 1),
      .special_ids = std::move(special_ids),
      .max_predictions = options.workload.max_predictions.value_or(data::kDefaultMaxPredictions),
      .seed = options.data.seed};
}

absl::Span<int64_t> AsSpan(const at::Tensor& tensor) {
  return {tensor.mutable_data_ptr<int64_t>(), static_cast<size_t>(tensor.numel())};
}

}  // namespace

Dataset::Dataset(const TrainOptions& options, const models::ModelDirectory& model_directory,
                 const models::Model& model, TokenFile tokens, const std::string& labels,
                 std::optional<int64_t> length, std::optional<uint64_t> seed)
    : tokens_(CreateSampler(std::move(tokens), model, length, seed)) {
  const TokenFile& file = tokens_.file();
  if (file.is_text() && model_directory.has_tokenizer()) {
    OrThrow(file.MakeInvalidError(
        "text is read as bytes, but " + options.workload.model +
        " has a tokenizer. Set --data to the output of tools/tokenize_text.py"));
  }
  checksums_["--data"] = OrThrow(file.CheckVocabulary(model.vocabulary_size()));
  identity_["--data"] = OrThrow(file.ComputeFingerprint());
  identity_["tokens"] = file.size();
  identity_["--max_seq_length"] = tokens_.length();
  identity_["--seed"] = options.data.seed;
  identity_["--no_shuffle"] = options.data.no_shuffle;
  identity_["--val_fraction"] = options.data.validation_fraction;
  if (model.is_masked_lm() || !file.is_text()) padding_ = ReadPadding(model_directory, model);
  if (model.is_masked_lm()) {
    masker_ = CreateMasker(options, model_directory, model, padding_.pad_ids);
  }
  labels.empty() ? OrThrow(padding_.CheckDeclared(file)) : OpenLabels(labels, model, seed);
}

void Dataset::OpenLabels(const std::string& path, const models::Model& model,
                         std::optional<uint64_t> seed) {
  // Only a .npy file declares whether its integers are signed, which the label -100 requires.
  if (!absl::EndsWithIgnoreCase(path, ".npy")) throw Error(path + ": labels must be a .npy file");
  TokenFile file = OpenTokenFile(path);
  checksums_["--labels"] = OrThrow(file.CheckVocabulary(model.vocabulary_size(), kIgnoreIndex));
  identity_["--labels"] = OrThrow(file.ComputeFingerprint());
  const bool same_size = file.size() == tokens_.file().size();
  labels_.emplace(CreateSampler(std::move(file), model, tokens_.length(), seed));
  if (!same_size || labels_->sample_count() != tokens_.sample_count() ||
      labels_->length() != tokens_.length()) {
    throw Error(path + " must have the same shape as the token file");
  }
}

Dataset Dataset::CreateForTraining(const TrainOptions& options,
                                   const models::ModelDirectory& model_directory,
                                   const models::Model& model, int64_t batch_size) {
  const DataOptions& data = options.data;
  Dataset dataset(options, model_directory, model, OpenTokenFile(data.data), data.labels,
                  options.workload.max_seq_length,
                  data.no_shuffle ? std::nullopt : std::optional(data.seed));
  dataset.SelectRange(
      0, dataset.tokens_.sample_count() - dataset.CountValidationSamples(data.validation_fraction));
  if (const std::optional<int64_t> max_steps = data.max_steps_per_epoch) {
    dataset.tokens_.LimitEpoch(*max_steps * batch_size);
    if (dataset.labels_) dataset.labels_->LimitEpoch(*max_steps * batch_size);
    dataset.identity_["--max_steps_per_epoch"] = dataset.samples_per_epoch();
  }
  return dataset;
}

std::optional<Dataset> Dataset::CreateForValidation(const TrainOptions& options,
                                                    const models::ModelDirectory& model_directory,
                                                    const models::Model& model, int64_t length) {
  const DataOptions& data = options.data;
  const bool has_validation_file = !data.validation_data.empty();
  if (!has_validation_file && data.validation_fraction == 0) return std::nullopt;
  Dataset dataset(options, model_directory, model,
                  OpenTokenFile(has_validation_file ? data.validation_data : data.data),
                  has_validation_file ? data.validation_labels : data.labels, length, std::nullopt);
  const int64_t total_count = dataset.tokens_.sample_count();
  const int64_t validation_count =
      has_validation_file ? total_count : dataset.CountValidationSamples(data.validation_fraction);
  dataset.SelectRange(total_count - validation_count,
                      std::min(validation_count, data.validation_samples.value_or(
                                                     DataOptions::kDefaultValidationSamples)));
  return dataset;
}

int64_t Dataset::CountValidationSamples(double fraction) const {
  const auto count =
      static_cast<int64_t>(std::ceil(fraction * static_cast<double>(tokens_.sample_count())));
  if (count < tokens_.sample_count()) return count;
  throw Error(c10::str("--val_fraction leaves none of the ", tokens_.sample_count(),
                       " samples for training"));
}

void Dataset::SelectRange(int64_t first_index, int64_t count) {
  tokens_.SelectRange(first_index, count);
  if (labels_) labels_->SelectRange(first_index, count);
}

models::Batch Dataset::ReadBatch(int64_t position, int64_t sample_count) {
  const at::Tensor tokens = at::empty({sample_count, length()}, at::kLong);
  OrThrow(tokens_.Read(position, AsSpan(tokens)));
  const at::Tensor labels =
      labels_ || masker_ ? at::full_like(tokens, kIgnoreIndex) : tokens.clone();
  if (labels_) OrThrow(labels_->Read(position, AsSpan(labels)));
  for (int64_t i = 0; i < sample_count && !masker_; ++i) {
    const absl::Span<int64_t> row_tokens = AsSpan(tokens[i]);
    const absl::Span<int64_t> row_labels = AsSpan(labels[i]);
    if (!labels_) padding_.IgnoreLabels(row_tokens, row_labels, tokens_.has_rows());
    if (tokens_.has_rows()) padding_.MoveToEnd(row_tokens, row_labels);
  }

  models::Batch batch = models::Batch::MakeCausal(labels);
  batch.tokens = tokens;
  if (masker_) {
    const at::Tensor is_padding = at::isin(tokens, at::tensor(padding_.pad_ids, at::kLong));
    if (is_padding.any().item<bool>()) batch.attention_mask = is_padding.logical_not();
    for (int64_t i = 0; i < sample_count && !labels_; ++i) {
      masker_->MaskTokens(position + i, AsSpan(tokens[i]), AsSpan(labels[i]));
    }
    // Pads to the maximum prediction count, so that shapes are constant across steps.
    const at::Tensor ignored = labels == kIgnoreIndex;
    const int64_t prediction_count = std::max(masker_->GetMaxPredictionCount(length()),
                                              length() - ignored.sum(1).min().item<int64_t>());
    batch.masked_positions = ignored.to(at::kByte)
                                 .argsort(/*stable=*/true, 1)
                                 .slice(1, 0, prediction_count)
                                 .contiguous();
    batch.targets = labels.gather(1, batch.masked_positions);
  }
  batch.divisor = (batch.targets != kIgnoreIndex).sum().item<double>();
  return batch;
}

models::Batch ToDevice(models::Batch batch, at::Device device) {
  for (at::Tensor* tensor :
       {&batch.tokens, &batch.targets, &batch.masked_positions, &batch.attention_mask}) {
    if (tensor->defined()) *tensor = tensor->to(device);
  }
  return batch;
}

}  // namespace chunktide::command
