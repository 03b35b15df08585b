#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/rms_norm.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/silu.h>

#include "chunktide/recompute.h"
#include "models/model.h"

namespace chunktide::bench {

// The shapes of a Llama with low-rank adapters or with experts, for dry runs. Meta tensors have no
// values for a router, so each expert gets an equal fraction of the tokens.
class AdaptedDecoder final : public models::Model {
 public:
  struct Shape {
    int64_t hidden_size = 0;
    int64_t intermediate_size = 0;
    int layer_count = 0;
    int64_t adapter_rank = 0;  // If not zero, only the adapters are trained.
    int expert_count = 1;      // If above 1, each token is sent to two experts.
  };

  AdaptedDecoder(Shape shape, at::ScalarType type)
      : Model(type),
        shape_(shape),
        token_embedding_(AddBaseWeight({kVocabularySize, shape.hidden_size})) {
    const int64_t hidden_size = shape.hidden_size;
    for (int i = 0; i < shape.layer_count; ++i) {
      Layer& layer = layers_.emplace_back(AddBaseWeight({hidden_size}));
      for (Linear& projection : layer.attention) projection = AddLinear(hidden_size, hidden_size);
      layer.mlp_norm = AddBaseWeight({hidden_size});
      for (int expert = 0; expert < shape.expert_count; ++expert) {
        layer.experts.push_back({AddLinear(shape.intermediate_size, hidden_size),
                                 AddLinear(shape.intermediate_size, hidden_size),
                                 AddLinear(hidden_size, shape.intermediate_size)});
      }
    }
    head_ = AddBaseWeight({kVocabularySize, hidden_size});
  }

  std::string base_prefix() const override { return ""; }

  at::Tensor ComputeLoss(const models::Batch& batch, bool /*training*/) const override {
    // As peft requires for activation checkpointing with a frozen embedding.
    at::Tensor hidden = at::embedding(token_embedding_, batch.tokens).requires_grad_();
    for (const Layer& layer : layers_) {
      hidden =
          Recompute([this, &layer](const at::Tensor& x) { return ForwardLayer(layer, x); }, hidden);
    }
    return models::ComputeCrossEntropy(at::linear(hidden, head_), batch);
  }

 private:
  static constexpr int64_t kVocabularySize = 32000;
  static constexpr int64_t kHeadSize = 128;

  struct Linear {
    at::Tensor weight, lora_a, lora_b;
    at::Tensor operator()(const at::Tensor& x) const {
      const at::Tensor y = at::linear(x, weight);
      return lora_a.defined() ? y + at::linear(at::linear(x, lora_a), lora_b) : y;
    }
  };
  struct Layer {
    at::Tensor attention_norm;
    std::array<Linear, 4> attention;
    at::Tensor mlp_norm;
    std::vector<std::array<Linear, 3>> experts;
  };

  at::Tensor AddTrainableWeight(at::IntArrayRef sizes) {
    return AddWeight(std::to_string(weights().size()), sizes, kZeros);
  }
  at::Tensor AddBaseWeight(at::IntArrayRef sizes) {
    return AddTrainableWeight(sizes).requires_grad_(shape_.adapter_rank == 0);
  }
  Linear AddLinear(int64_t out_features, int64_t in_features) {
    const int64_t rank = shape_.adapter_rank;
    if (rank == 0) return {AddBaseWeight({out_features, in_features})};
    return {AddBaseWeight({out_features, in_features}), AddTrainableWeight({rank, in_features}),
            AddTrainableWeight({out_features, rank})};
  }

  at::Tensor ForwardLayer(const Layer& layer, at::Tensor hidden) const {
    at::Tensor x = at::rms_norm(hidden, {shape_.hidden_size}, layer.attention_norm);
    const auto project_heads = [&](size_t i) {
      return models::SplitHeads(layer.attention[i](x), shape_.hidden_size / kHeadSize);
    };
    const at::Tensor q = project_heads(0);
    const at::Tensor k = project_heads(1);
    hidden = hidden + layer.attention[3](models::MergeHeads(at::scaled_dot_product_attention(
                          q, k, project_heads(2), {}, 0, /*is_causal=*/true)));

    x = at::rms_norm(hidden, {shape_.hidden_size}, layer.mlp_norm);
    const bool is_moe = shape_.expert_count > 1;
    std::vector<at::Tensor> expert_states =
        (is_moe ? at::cat({x, x}, 1) : x).chunk(shape_.expert_count, 1);
    for (size_t i = 0; i < expert_states.size(); ++i) {
      const auto& [gate, up, down] = layer.experts[i];
      const at::Tensor gated = at::silu(gate(expert_states[i]));
      expert_states[i] = down(gated * up(expert_states[i]));
    }
    return hidden +
           (is_moe ? at::cat(expert_states, 1).unflatten(1, {2, -1}).sum(1) : expert_states[0]);
  }

  const Shape shape_;
  at::Tensor token_embedding_;
  std::vector<Layer> layers_;
  at::Tensor head_;
};

}  // namespace chunktide::bench
