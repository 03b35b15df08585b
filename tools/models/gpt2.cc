#include <ATen/TensorOperators.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include <cmath>

#include "absl/strings/str_cat.h"
#include "chunktide/recompute.h"
#include "models/model.h"

namespace chunktide::models {
namespace {

// transformers accepts the other families' name for a size too, and prefers it.
int64_t ReadSize(const ModelConfig& config, const char* key, const char* alias, int64_t fallback) {
  return config.GetInteger(alias, config.GetInteger(key, fallback));
}

class Gpt2 final : public Model {
 public:
  Gpt2(const ModelConfig& config, at::ScalarType type)
      : Model(type),
        hidden_size_(ReadSize(config, "n_embd", "hidden_size", 768)),
        head_count_(ReadSize(config, "n_head", "num_attention_heads", 12)),
        eps_(config.GetNumber("layer_norm_epsilon", 1e-5)),
        embedding_dropout_(config.GetProbability("embd_pdrop", 0.1)),
        attention_dropout_(config.GetProbability("attn_pdrop", 0.1)),
        residual_dropout_(config.GetProbability("resid_pdrop", 0.1)),
        activation_(ReadActivation(config, "activation_function", "gelu_new")) {
    if (hidden_size_ % head_count_ != 0) config.ThrowError("n_embd must be a multiple of n_head");
    if (config.GetBool("add_cross_attention", false)) {
      config.ThrowError("add_cross_attention is not supported");
    }
    const int64_t layer_count = ReadSize(config, "n_layer", "num_hidden_layers", 12);
    const int64_t intermediate = config.GetInteger("n_inner", 4 * hidden_size_);
    const Init normal{.stddev = config.GetNumber("initializer_range", 0.02)};
    const Init residual{.stddev = normal.stddev / std::sqrt(2 * layer_count)};
    const double scale =
        config.GetBool("scale_attn_weights", true) ? 1 / std::sqrt(hidden_size_ / head_count_) : 1;

    token_embedding_ = AddEmbedding("transformer.wte.weight",
                                    {config.GetInteger("vocab_size", 50257), hidden_size_}, normal);
    position_embedding_ = AddEmbedding(
        "transformer.wpe.weight",
        {ReadSize(config, "n_positions", "max_position_embeddings", 1024), hidden_size_}, normal);
    for (int64_t i = 0; i < layer_count; ++i) {
      const std::string prefix = absl::StrCat("transformer.h.", i, ".");
      layers_.push_back({
          .attention_norm = AddLayerNorm(prefix + "ln_1", hidden_size_),
          .qkv = AddProjection(prefix + "attn.c_attn", hidden_size_, 3 * hidden_size_, normal),
          .out = AddProjection(prefix + "attn.c_proj", hidden_size_, hidden_size_, residual),
          .mlp_norm = AddLayerNorm(prefix + "ln_2", hidden_size_),
          .up = AddProjection(prefix + "mlp.c_fc", hidden_size_, intermediate, normal),
          .down = AddProjection(prefix + "mlp.c_proj", intermediate, hidden_size_, residual),
          .scale = config.GetBool("scale_attn_by_inverse_layer_idx", false)
                       ? scale / static_cast<double>(i + 1)
                       : scale,
      });
    }
    norm_ = AddLayerNorm("transformer.ln_f", hidden_size_);
    head_ = config.GetBool("tie_word_embeddings", true)
                ? token_embedding_
                : AddWeight("lm_head.weight", token_embedding_.sizes(), normal);

    RecordSetting("n_head", head_count_);
    RecordSetting("layer_norm_epsilon", eps_);
    RecordSetting("scale_attn_weights", layers_.back().scale);
  }

  std::string base_prefix() const override { return "transformer."; }
  int64_t max_length() const override { return position_embedding_.size(0); }

  at::Tensor ComputeLoss(const Batch& batch, bool training) const override {
    const at::Tensor& tokens = batch.tokens;
    at::Tensor hidden = at::embedding(token_embedding_, tokens);
    hidden = at::dropout(
        hidden + at::embedding(position_embedding_, at::arange(tokens.size(1), tokens.options())),
        embedding_dropout_, training);
    for (const Layer& layer : layers_) {
      hidden =
          Recompute([this, &layer, training](
                        const at::Tensor& input) { return ForwardLayer(layer, input, training); },
                    hidden);
    }
    return ComputeCrossEntropy(at::linear(Normalize(norm_, hidden), head_), batch);
  }

 private:
  struct Layer {
    Affine attention_norm, qkv, out, mlp_norm, up, down;
    double scale;
  };

  // GPT-2 stores its matrices as [in_features, out_features].
  Affine AddProjection(const std::string& name, int64_t in_features, int64_t out_features,
                       Init init) {
    return {AddWeight(name + ".weight", {in_features, out_features}, init),
            AddWeight(name + ".bias", {out_features}, kZeros)};
  }

  at::Tensor Normalize(const Affine& norm, const at::Tensor& x) const {
    return at::layer_norm(x, {hidden_size_}, norm.weight, norm.bias, eps_);
  }
  static at::Tensor Project(const Affine& projection, const at::Tensor& x) {
    return at::addmm(projection.bias, x.flatten(0, 1), projection.weight)
        .unflatten(0, {x.size(0), x.size(1)});
  }

  at::Tensor ForwardLayer(const Layer& layer, at::Tensor hidden, bool training) const {
    const std::vector<at::Tensor> qkv =
        Project(layer.qkv, Normalize(layer.attention_norm, hidden)).split(hidden_size_, -1);
    const at::Tensor attended = at::scaled_dot_product_attention(
        SplitHeads(qkv[0], head_count_), SplitHeads(qkv[1], head_count_),
        SplitHeads(qkv[2], head_count_), {}, training ? attention_dropout_ : 0, /*is_causal=*/true,
        layer.scale);
    hidden =
        hidden + at::dropout(Project(layer.out, MergeHeads(attended)), residual_dropout_, training);
    const at::Tensor intermediate =
        activation_(Project(layer.up, Normalize(layer.mlp_norm, hidden)));
    return hidden + at::dropout(Project(layer.down, intermediate), residual_dropout_, training);
  }

  const int64_t hidden_size_;
  const int64_t head_count_;
  const double eps_;
  const double embedding_dropout_;
  const double attention_dropout_;
  const double residual_dropout_;
  const Activation activation_;
  at::Tensor token_embedding_;
  at::Tensor position_embedding_;
  std::vector<Layer> layers_;
  Affine norm_;
  at::Tensor head_;
};

}  // namespace

std::unique_ptr<Model> MakeGpt2(const ModelConfig& config, at::ScalarType type) {
  return std::make_unique<Gpt2>(config, type);
}

}  // namespace chunktide::models
