#pragma once

#include <cstdint>
#include <vector>

#include "models/model_config.h"

namespace chunktide::models {

// Rotary position embeddings, with the scalings that transformers calls linear, dynamic, llama3 and
// yarn.
class Rope {
 public:
  Rope(const ModelConfig& config, int64_t head_size, double default_max_positions);

  // Radians per position, for each pair of a head's dimensions.
  std::vector<float> ComputeFrequencies(int64_t length) const;
  // The factor on the sines and cosines.
  double attention_factor() const { return attention_factor_; }
  // Equal for configs that give the same rotations.
  Json::Value DescribeRotations() const;

 private:
  void ScaleAsLlama3(const ModelConfig& scaling, double context_length);
  void ScaleAsYarn(const ModelConfig& scaling, double context_length);
  double ComputeFrequency(double base, size_t pair) const;

  double head_size_;
  double max_positions_;
  double base_;
  std::vector<double> multipliers_;
  double dynamic_factor_ = 0;
  double attention_factor_ = 1;
};

}  // namespace chunktide::models
