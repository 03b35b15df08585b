#include <ATen/ATen.h>

#include "absl/strings/str_cat.h"
#include "chunktide/recompute.h"
#include "models/model.h"

// BERT with its masked-language-model head, and every token in the first segment.
namespace chunktide::models {
namespace {

class Bert final : public Model {
 public:
  Bert(const ModelConfig& config, at::ScalarType type)
      : Model(type),
        hidden_size_(config.GetInteger("hidden_size", 768)),
        head_count_(config.GetInteger("num_attention_heads", 12)),
        pad_token_id_(config.GetInteger("pad_token_id", config.HasKey("pad_token_id") ? -1 : 0, 0)),
        eps_(config.GetNumber("layer_norm_eps", 1e-12)),
        dropout_(config.GetProbability("hidden_dropout_prob", 0.1)),
        attention_dropout_(config.GetProbability("attention_probs_dropout_prob", 0.1)),
        activation_(ReadActivation(config, "hidden_act", "gelu")),
        normal_{.stddev = config.GetNumber("initializer_range", 0.02)} {
    if (hidden_size_ % head_count_ != 0) {
      config.ThrowError("hidden_size must be a multiple of num_attention_heads");
    }
    if (config.GetBool("is_decoder", false) || !config.GetBool("tie_word_embeddings", true) ||
        config.GetString("position_embedding_type", "absolute") != "absolute") {
      config.ThrowError("only an encoder with absolute positions and tied embeddings is supported");
    }
    const auto add_embedding = [&](const char* name, const char* key, int64_t default_row_count,
                                   int64_t zero_row = -1) {
      return AddEmbedding(absl::StrCat("bert.embeddings.", name, "_embeddings.weight"),
                          {config.GetInteger(key, default_row_count), hidden_size_},
                          {.stddev = normal_.stddev, .zero_row = zero_row});
    };
    token_embedding_ = add_embedding("word", "vocab_size", 30522, pad_token_id_);
    if (pad_token_id_ >= vocabulary_size()) {
      config.ThrowError("pad_token_id must be below vocab_size");
    }
    position_embedding_ = add_embedding("position", "max_position_embeddings", 512);
    token_type_embedding_ = add_embedding("token_type", "type_vocab_size", 2);
    embedding_norm_ = AddLayerNorm("bert.embeddings.LayerNorm", hidden_size_);

    const int64_t intermediate = config.GetInteger("intermediate_size", 3072);
    for (int64_t i = 0; i < config.GetInteger("num_hidden_layers", 12); ++i) {
      const std::string prefix = absl::StrCat("bert.encoder.layer.", i, ".");
      layers_.push_back({
          .q = AddLinear(prefix + "attention.self.query", hidden_size_, hidden_size_),
          .k = AddLinear(prefix + "attention.self.key", hidden_size_, hidden_size_),
          .v = AddLinear(prefix + "attention.self.value", hidden_size_, hidden_size_),
          .out = AddLinear(prefix + "attention.output.dense", hidden_size_, hidden_size_),
          .attention_norm = AddLayerNorm(prefix + "attention.output.LayerNorm", hidden_size_),
          .up = AddLinear(prefix + "intermediate.dense", hidden_size_, intermediate),
          .down = AddLinear(prefix + "output.dense", intermediate, hidden_size_),
          .mlp_norm = AddLayerNorm(prefix + "output.LayerNorm", hidden_size_),
      });
    }
    transform_ = AddLinear("cls.predictions.transform.dense", hidden_size_, hidden_size_);
    head_norm_ = AddLayerNorm("cls.predictions.transform.LayerNorm", hidden_size_);
    head_bias_ = AddWeight("cls.predictions.bias", {vocabulary_size()}, kZeros);

    RecordSetting("num_attention_heads", head_count_);
    RecordSetting("layer_norm_eps", eps_);
  }

  bool is_masked_lm() const override { return true; }
  std::string base_prefix() const override { return "bert."; }
  int64_t max_length() const override { return position_embedding_.size(0); }
  bool IsIgnoredTensor(const std::string& name) const override {
    return IsUntrainedHead(name) || name.ends_with("position_ids");
  }
  bool IsUntrainedHead(const std::string& name) const override {
    return name.contains("pooler.") || name.starts_with("cls.seq_relationship.");
  }

  at::Tensor ComputeLoss(const Batch& batch, bool training) const override {
    const at::TensorOptions indices = batch.tokens.options();
    at::Tensor hidden = at::embedding(token_embedding_, batch.tokens, pad_token_id_) +
                        at::embedding(token_type_embedding_, at::zeros({1}, indices));
    hidden = hidden + at::embedding(position_embedding_, at::arange(batch.tokens.size(1), indices));
    hidden = at::dropout(Normalize(embedding_norm_, hidden), dropout_, training);

    std::optional<at::Tensor> mask;
    if (batch.attention_mask.defined()) mask = batch.attention_mask.unsqueeze(1).unsqueeze(1);
    for (const Layer& layer : layers_) {
      hidden = Recompute(
          [this, &layer, mask, training](const at::Tensor& input) {
            return ForwardLayer(layer, mask, training, input);
          },
          hidden);
    }
    // The head's output has vocabulary_size columns, so it is computed only at the masked
    // positions.
    hidden = hidden.gather(1, batch.masked_positions.unsqueeze(2).expand({-1, -1, hidden_size_}));
    hidden = Normalize(head_norm_, activation_(Project(transform_, hidden)));
    return ComputeCrossEntropy(at::linear(hidden, token_embedding_, head_bias_), batch);
  }

 private:
  struct Layer {
    Affine q, k, v, out, attention_norm, up, down, mlp_norm;
  };

  Affine AddLinear(const std::string& name, int64_t in_features, int64_t out_features) {
    return {AddWeight(name + ".weight", {out_features, in_features}, normal_),
            AddWeight(name + ".bias", {out_features}, kZeros)};
  }

  static at::Tensor Project(const Affine& linear, const at::Tensor& x) {
    return at::linear(x, linear.weight, linear.bias);
  }
  at::Tensor Normalize(const Affine& norm, const at::Tensor& x) const {
    return at::layer_norm(x, {hidden_size_}, norm.weight, norm.bias, eps_);
  }

  at::Tensor ForwardLayer(const Layer& layer, const std::optional<at::Tensor>& mask, bool training,
                          at::Tensor hidden) const {
    const at::Tensor q = SplitHeads(Project(layer.q, hidden), head_count_);
    const at::Tensor k = SplitHeads(Project(layer.k, hidden), head_count_);
    const at::Tensor v = SplitHeads(Project(layer.v, hidden), head_count_);
    const at::Tensor attended = MergeHeads(
        at::scaled_dot_product_attention(q, k, v, mask, training ? attention_dropout_ : 0));
    hidden = Normalize(layer.attention_norm,
                       hidden + at::dropout(Project(layer.out, attended), dropout_, training));
    const at::Tensor intermediate = activation_(Project(layer.up, hidden));
    return Normalize(layer.mlp_norm,
                     hidden + at::dropout(Project(layer.down, intermediate), dropout_, training));
  }

  const int64_t hidden_size_;
  const int64_t head_count_;
  const int64_t pad_token_id_;  // The embedding's padding_idx. Negative for none.
  const double eps_;
  const double dropout_;
  const double attention_dropout_;
  const Activation activation_;
  const Init normal_;
  at::Tensor token_embedding_, position_embedding_, token_type_embedding_;
  Affine embedding_norm_;
  std::vector<Layer> layers_;
  Affine transform_, head_norm_;
  at::Tensor head_bias_;
};

}  // namespace

std::unique_ptr<Model> MakeBert(const ModelConfig& config, at::ScalarType type) {
  return std::make_unique<Bert>(config, type);
}

}  // namespace chunktide::models
