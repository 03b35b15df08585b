#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "chunktide/engine.h"
#include "models/model_config.h"

namespace chunktide::models {

inline constexpr int64_t kIgnoreIndex = -100;

using Activation = at::Tensor (*)(const at::Tensor&);

// All tensors are on the model's device.
struct Batch {
  // Each position's target is the next token.
  static Batch MakeCausal(const at::Tensor& tokens);

  at::Tensor tokens;   // [samples, length].
  at::Tensor targets;  // One per position, or per masked position. May be kIgnoreIndex.
  double divisor = 1;  // Divides the summed loss. The target count gives the mean.

  // For masked language models.
  at::Tensor masked_positions;  // [samples, predictions].
  at::Tensor attention_mask;    // [samples, length]: false for padding. Undefined if there is none.
};

// A language model with the weight names and the arithmetic of its counterpart in transformers. It
// is built from placeholders, so it allocates no memory until an engine manages it.
class Model {
 public:
  // A normal distribution, or a constant if `stddev` is 0.
  struct Init {
    double mean = 0;
    double stddev = 0;
    int64_t zero_row = -1;  // An embedding's padding row. Negative for none.
  };
  struct Weight {
    std::string name;
    at::Tensor tensor;
    Init init;
    bool is_embedding = false;
  };

  // Throws Error for a model that is not supported.
  static std::unique_ptr<Model> Create(const ModelConfig& config, at::ScalarType dtype);
  virtual ~Model() = default;

  // `training` enables dropout. The model must outlive the backward pass.
  virtual at::Tensor ComputeLoss(const Batch& batch, bool training) const = 0;
  // True for a bidirectional masked language model, false for a causal one.
  virtual bool is_masked_lm() const { return false; }
  // Whether the stored tensor `name` is a constant, or belongs to a head that the CLI does not
  // train.
  virtual bool IsIgnoredTensor(const std::string& name) const;

  // Whether `name` belongs to such a head. An export copies these tensors unchanged.
  virtual bool IsUntrainedHead(const std::string& /*name*/) const { return false; }
  // The settings that affect the model's output, apart from the shapes of the weights.
  const Json::Value& architecture() const { return architecture_; }

  // The prefix that weight names lack in files of the base model, which has no head.
  virtual std::string base_prefix() const = 0;
  virtual int64_t max_length() const { return std::numeric_limits<int64_t>::max(); }
  // The sample length if neither --max_seq_length nor the data sets one.
  int64_t GetDefaultLength() const { return std::min<int64_t>(128, max_length()); }
  int64_t vocabulary_size() const { return weights_.front().tensor.size(0); }

  // The token embedding is first. A tied one appears once.
  const std::vector<Weight>& weights() const { return weights_; }
  ModelTensors GetTensors() const;
  void InitializeWeights() const;

 protected:
  static constexpr Init kZeros{0, 0, -1};
  static constexpr Init kOnes{1, 0, -1};

  explicit Model(at::ScalarType dtype) : dtype_(dtype) {}
  struct Affine {
    at::Tensor weight;
    at::Tensor bias;
  };

  Affine AddLayerNorm(const std::string& name, int64_t size) {
    return {AddWeight(name + ".weight", {size}, kOnes), AddWeight(name + ".bias", {size}, kZeros)};
  }
  at::Tensor AddWeight(const std::string& name, at::IntArrayRef shape, Init init);
  at::Tensor AddEmbedding(const std::string& name, at::IntArrayRef shape, Init init);
  void RecordSetting(const char* key, Json::Value value) { architecture_[key] = std::move(value); }
  // Reads the function that `key` names, and records it.
  Activation ReadActivation(const ModelConfig& config, const char* key,
                            const std::string& fallback);

 private:
  const at::ScalarType dtype_;
  std::vector<Weight> weights_;
  Json::Value architecture_;
};

std::unique_ptr<Model> MakeBert(const ModelConfig& config, at::ScalarType dtype);
std::unique_ptr<Model> MakeGpt2(const ModelConfig& config, at::ScalarType dtype);
std::unique_ptr<Model> MakeLlama(const ModelConfig& config, at::ScalarType dtype);

// Functions common to all model families.

// From [batch, length, heads * size] to [batch, heads, length, size], and back.
at::Tensor SplitHeads(const at::Tensor& states, int64_t head_count);
at::Tensor MergeHeads(const at::Tensor& states);
at::Tensor ComputeCrossEntropy(at::Tensor logits, const Batch& batch);

}  // namespace chunktide::models
