#include "models/model.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/pad.h>
#include <ATen/ops/silu.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <array>

#include "base/json.h"

namespace chunktide::models {

std::unique_ptr<Model> Model::Create(const ModelConfig& config, at::ScalarType dtype) {
  if (config.HasValue("quantization_config")) {
    config.ThrowError("quantized models are not supported");
  }
  const std::string family = config.GetString("model_type", "");
  if (!config.json()["per_layer_config"].empty()) {
    config.ThrowError("per_layer_config is not supported");
  }
  if (family == "bert") return MakeBert(config, dtype);
  if (!config.GetBool("is_causal", true)) {
    config.ThrowError(
        "is_causal is false, but the CLI trains this model_type with causal attention");
  }
  if (family == "gpt2") return MakeGpt2(config, dtype);
  if (family == "llama" || family == "mistral" || family == "ministral" || family == "qwen2" ||
      family == "qwen3") {
    return MakeLlama(config, dtype);
  }
  config.ThrowError("model_type " + ToJson(config.json()["model_type"]) +
                    " is not supported. The CLI trains bert, gpt2, llama, mistral, ministral, "
                    "qwen2 and qwen3; the library accepts any model");
}

at::Tensor Model::AddWeight(const std::string& name, at::IntArrayRef shape, Init init) {
  return weights_.emplace_back(name, Placeholder(shape, dtype_).requires_grad_(), init).tensor;
}

at::Tensor Model::AddEmbedding(const std::string& name, at::IntArrayRef shape, Init init) {
  at::Tensor weight = AddWeight(name, shape, init);
  weights_.back().is_embedding = true;
  return weight;
}

ModelTensors Model::GetTensors() const {
  ModelTensors tensors;
  for (const Weight& weight : weights_) {
    tensors.weights.emplace_back(weight.name, weight.tensor);
    if (weight.is_embedding) tensors.embeddings.push_back(weight.tensor);
  }
  return tensors;
}

bool Model::IsIgnoredTensor(const std::string& name) const {
  // Older versions of transformers stored these.
  return std::ranges::any_of(std::array{".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq"},
                             [&](const char* suffix) { return name.ends_with(suffix); });
}

void Model::InitializeWeights() const {
  const c10::NoGradGuard no_grad;
  for (const auto& [name, tensor, init, embedding] : weights_) {
    init.stddev == 0 ? tensor.fill_(init.mean) : tensor.normal_(init.mean, init.stddev);
    if (init.zero_row >= 0) tensor.select(0, init.zero_row).zero_();
  }
}

Activation Model::ReadActivation(const ModelConfig& config, const char* key,
                                 const std::string& fallback) {
  const std::string name = config.GetString(key, fallback);
  RecordSetting(key, name);
  if (name == "gelu") return [](const at::Tensor& x) { return at::gelu(x); };
  if (name == "gelu_new" || name == "gelu_pytorch_tanh" || name == "gelu_fast") {
    return [](const at::Tensor& x) { return at::gelu(x, "tanh"); };
  }
  if (name == "silu" || name == "swish") return [](const at::Tensor& x) { return at::silu(x); };
  if (name == "relu") return [](const at::Tensor& x) { return x.relu(); };
  config.ThrowError(std::string(key) + " " + ToJson(name) + " is not supported");
}

at::Tensor SplitHeads(const at::Tensor& states, int64_t head_count) {
  return states.unflatten(-1, {head_count, -1}).transpose(1, 2);
}
at::Tensor MergeHeads(const at::Tensor& states) { return states.transpose(1, 2).flatten(2); }

// The last position is ignored instead of sliced off, which keeps the matrix dimensions aligned.
Batch Batch::MakeCausal(const at::Tensor& tokens) {
  return {tokens, at::pad(tokens.slice(1, 1), {0, 1}, "constant", kIgnoreIndex),
          static_cast<double>(tokens.size(0) * (tokens.size(1) - 1))};
}

at::Tensor ComputeCrossEntropy(at::Tensor logits, const Batch& batch) {
  logits = logits.flatten(0, 1).to(at::kFloat);  // Frees the 16-bit logits.
  return at::cross_entropy_loss(logits, batch.targets.flatten(), {}, at::Reduction::Sum,
                                kIgnoreIndex) /
         batch.divisor;
}

}  // namespace chunktide::models
