// Llama and its variants: Mistral's sliding window, Qwen2's biases and Qwen3's head norms.

#include <ATen/TensorOperators.h>
#include <ATen/ops/addcmul.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/rms_norm.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/tensor.h>

#include <ranges>

#include "absl/strings/str_cat.h"
#include "base/json_field_reader.h"
#include "chunktide/recompute.h"
#include "models/model.h"
#include "models/rope.h"

namespace chunktide::models {
namespace {

// Where the key is absent, and not merely null, each family has its own default.
int64_t ReadKeyValueHeadCount(const ModelConfig& config, const std::string& family,
                              int64_t head_count) {
  if (family == "llama" || config.HasKey("num_key_value_heads")) {
    return config.GetInteger("num_key_value_heads", head_count);
  }
  return family.starts_with("qwen") ? 32 : 8;
}

double GetDefaultMaxPositions(const std::string& family) {
  if (family == "llama") return 2048;
  return family.starts_with("qwen") ? 32768 : 131072;
}

struct Shape {
  explicit Shape(const ModelConfig& config)
      : family(config.GetString("model_type", "")),
        hidden_size(config.GetInteger("hidden_size", 4096)),
        head_count(config.GetInteger("num_attention_heads", 32)),
        key_value_head_count(ReadKeyValueHeadCount(config, family, head_count)),
        head_size(
            config.GetInteger("head_dim", family == "qwen3" ? 128 : hidden_size / head_count)) {
    if (head_count % key_value_head_count != 0) {
      config.ThrowError(absl::StrCat("num_attention_heads, ", head_count,
                                     ", must be a multiple of num_key_value_heads, ",
                                     key_value_head_count));
    }
    if (head_size == 0) config.ThrowError("hidden_size must be at least num_attention_heads");
    // Their defaults differ between the families, and every real file has them.
    for (const char* key : {"vocab_size", "intermediate_size", "num_hidden_layers"}) {
      if (!config.HasValue(key)) config.ThrowError(absl::StrCat(key, " is missing"));
    }
  }

  std::string family;
  int64_t hidden_size;
  int64_t head_count;
  int64_t key_value_head_count;
  int64_t head_size;
};

// Returns the size of the layer's attention window, or 0 for full attention.
int64_t ReadSlidingWindow(const ModelConfig& config, const std::string& family, int layer) {
  if (family == "llama") return 0;
  const bool is_qwen = family.starts_with("qwen");
  if (is_qwen && !config.GetBool("use_sliding_window", false)) return 0;
  const int64_t window =
      config.GetInteger("sliding_window", config.HasKey("sliding_window") ? 0 : 4096);
  if (!config.HasValue("layer_types")) {
    return is_qwen && layer < config.GetInteger("max_window_layers", 28, 0) ? 0 : window;
  }
  const Json::Value& types = config.json()["layer_types"];
  if (!types.isArray() ||
      (types[layer] != "sliding_attention" && types[layer] != "full_attention")) {
    config.ThrowError("layer_types must list sliding_attention or full_attention for each layer");
  }
  return types[layer] == "sliding_attention" ? window : 0;
}

class Llama final : public Model {
 public:
  Llama(const ModelConfig& config, at::ScalarType type)
      : Model(type),
        shape_(config),
        rope_(config, shape_.head_size, GetDefaultMaxPositions(shape_.family)),
        eps_(config.GetNumber("rms_norm_eps", 1e-6)),
        dropout_(config.GetProbability("attention_dropout", 0)),
        activation_(ReadActivation(config, "hidden_act", "silu")),
        normal_{.stddev = config.GetNumber("initializer_range", 0.02)} {
    const int64_t vocabulary_size = config.GetInteger("vocab_size", 0);
    if (config.HasValue("pad_token_id")) {
      pad_token_id_ = (config.GetInteger("pad_token_id", 0, -vocabulary_size) + vocabulary_size) %
                      vocabulary_size;
    }
    token_embedding_ =
        AddEmbedding("model.embed_tokens.weight", {vocabulary_size, shape_.hidden_size},
                     {.stddev = normal_.stddev, .zero_row = pad_token_id_});
    for (int i = 0; i < config.GetInteger("num_hidden_layers", 0); ++i) {
      layers_.push_back(AddLayer(config, i));
    }
    norm_ = AddWeight("model.norm.weight", {shape_.hidden_size}, kOnes);
    head_ = config.GetBool("tie_word_embeddings", false)
                ? token_embedding_
                : AddWeight("lm_head.weight", token_embedding_.sizes(), normal_);

    RecordSetting("num_attention_heads", shape_.head_count);
    RecordSetting("rms_norm_eps", eps_);
    RecordSetting("rope_parameters", rope_.DescribeRotations());
    RecordSetting("sliding_window", ToJsonArray(std::views::transform(layers_, &Layer::window)));
  }

  std::string base_prefix() const override { return "model."; }

  at::Tensor ComputeLoss(const Batch& batch, bool training) const override {
    const double dropout = training ? dropout_ : 0;
    at::Tensor hidden = at::embedding(token_embedding_, batch.tokens, pad_token_id_);
    const Rotation rotation = ComputeRotation(hidden);
    for (const Layer& layer : layers_) {
      hidden = Recompute(
          [this, &layer, rotation, dropout](const at::Tensor& input) {
            return ForwardLayer(layer, rotation, dropout, input);
          },
          hidden);
    }
    return ComputeCrossEntropy(at::linear(Normalize(norm_, hidden), head_), batch);
  }

 private:
  struct Linear {
    at::Tensor weight;
    at::Tensor bias;
    at::Tensor operator()(const at::Tensor& x) const { return at::linear(x, weight, bias); }
  };
  struct Layer {
    at::Tensor attention_norm;
    Linear q, k, v;
    at::Tensor q_norm, k_norm;
    Linear out;
    at::Tensor mlp_norm;
    Linear gate, up, down;
    int64_t window;
  };
  // [length, head size]. The sines of the first half are negated.
  struct Rotation {
    at::Tensor cos;
    at::Tensor sin;
    at::Tensor operator()(const at::Tensor& x) const {
      return at::addcmul(x * cos, x.roll(x.size(-1) / 2, -1), sin);
    }
  };

  // Adds weights in order of use, so that those in one chunk group are needed together.
  Layer AddLayer(const ModelConfig& config, int index) {
    const auto& [family, hidden_size, head_count, key_value_head_count, head_size] = shape_;
    const std::string prefix = absl::StrCat("model.layers.", index, ".");
    const auto add_norm = [&](const char* name, int64_t size) {
      return AddWeight(prefix + name + ".weight", {size}, kOnes);
    };
    const auto add_linear = [&](const char* name, int64_t out_features, int64_t in_features,
                                bool has_bias) {
      return Linear{
          AddWeight(prefix + name + ".weight", {out_features, in_features}, normal_),
          has_bias ? AddWeight(prefix + name + ".bias", {out_features}, kZeros) : at::Tensor()};
    };
    const bool out_bias =
        (family == "llama" || family == "qwen3") && config.GetBool("attention_bias", false);
    const bool in_bias = out_bias || family == "qwen2";
    const bool mlp_bias = family == "llama" && config.GetBool("mlp_bias", false);
    const int64_t intermediate_size = config.GetInteger("intermediate_size", 0);
    return {
        .attention_norm = add_norm("input_layernorm", hidden_size),
        .q = add_linear("self_attn.q_proj", head_count * head_size, hidden_size, in_bias),
        .k = add_linear("self_attn.k_proj", key_value_head_count * head_size, hidden_size, in_bias),
        .v = add_linear("self_attn.v_proj", key_value_head_count * head_size, hidden_size, in_bias),
        .q_norm = family == "qwen3" ? add_norm("self_attn.q_norm", head_size) : at::Tensor(),
        .k_norm = family == "qwen3" ? add_norm("self_attn.k_norm", head_size) : at::Tensor(),
        .out = add_linear("self_attn.o_proj", hidden_size, head_count * head_size, out_bias),
        .mlp_norm = add_norm("post_attention_layernorm", hidden_size),
        .gate = add_linear("mlp.gate_proj", intermediate_size, hidden_size, mlp_bias),
        .up = add_linear("mlp.up_proj", intermediate_size, hidden_size, mlp_bias),
        .down = add_linear("mlp.down_proj", hidden_size, intermediate_size, mlp_bias),
        .window = ReadSlidingWindow(config, family, index),
    };
  }

  Rotation ComputeRotation(const at::Tensor& hidden) const {
    const at::TensorOptions fp32 = hidden.options().dtype(at::kFloat);
    const at::Tensor angles =
        at::arange(hidden.size(1), fp32)
            .outer(at::tensor(rope_.ComputeFrequencies(hidden.size(1)), fp32));
    const at::Tensor cos = (angles.cos() * rope_.attention_factor()).to(hidden.dtype());
    const at::Tensor sin = (angles.sin() * rope_.attention_factor()).to(hidden.dtype());
    return {at::cat({cos, cos}, -1), at::cat({-sin, sin}, -1)};
  }

  at::Tensor Normalize(const at::Tensor& weight, const at::Tensor& x) const {
    return weight.defined() ? at::rms_norm(x, {x.size(-1)}, weight, eps_) : x;
  }

  at::Tensor ForwardAttention(const Layer& layer, const Rotation& rotate, double dropout,
                              const at::Tensor& x) const {
    const at::Tensor q = rotate(Normalize(layer.q_norm, SplitHeads(layer.q(x), shape_.head_count)));
    const at::Tensor k =
        rotate(Normalize(layer.k_norm, SplitHeads(layer.k(x), shape_.key_value_head_count)));
    const at::Tensor v = SplitHeads(layer.v(x), shape_.key_value_head_count);
    std::optional<at::Tensor> mask;
    if (const int64_t length = x.size(1); layer.window > 0 && layer.window < length) {
      mask =
          at::ones({length, length}, x.options().dtype(at::kBool)).tril_().triu_(1 - layer.window);
    }
    return layer.out(MergeHeads(at::scaled_dot_product_attention(
        q, k, v, mask, dropout, /*is_causal=*/!mask, /*scale=*/std::nullopt,
        /*enable_gqa=*/shape_.head_count != shape_.key_value_head_count)));
  }

  at::Tensor ForwardLayer(const Layer& layer, const Rotation& rotation, double dropout,
                          at::Tensor hidden) const {
    hidden = hidden +
             ForwardAttention(layer, rotation, dropout, Normalize(layer.attention_norm, hidden));
    const at::Tensor x = Normalize(layer.mlp_norm, hidden);
    const at::Tensor gate = activation_(layer.gate(x));
    return hidden + layer.down(gate * layer.up(x));
  }

  const Shape shape_;
  const Rope rope_;
  const double eps_;
  const double dropout_;
  const Activation activation_;
  const Init normal_;
  int64_t pad_token_id_ = -1;  // The embedding's padding_idx. Negative for none.
  at::Tensor token_embedding_;
  std::vector<Layer> layers_;
  at::Tensor norm_;
  at::Tensor head_;
};

}  // namespace

std::unique_ptr<Model> MakeLlama(const ModelConfig& config, at::ScalarType type) {
  return std::make_unique<Llama>(config, type);
}

}  // namespace chunktide::models
