#include "models/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/json.h"
#include "base/json_field_reader.h"

namespace chunktide::models {
namespace {

constexpr double kTwoPi = 2 * std::numbers::pi;

}  // namespace

Rope::Rope(const ModelConfig& config, int64_t head_size, double default_max_positions)
    : head_size_(static_cast<double>(head_size)),
      max_positions_(config.GetNumber("max_position_embeddings", default_max_positions)),
      multipliers_(head_size / 2, 1) {
  // transformers 5 renamed the section, and moved the base into it.
  const ModelConfig scaling =
      config.GetSection(config.json()["rope_scaling"].empty() ? "rope_parameters" : "rope_scaling");
  if (scaling.HasValue("full_attention") || scaling.HasValue("sliding_attention")) {
    scaling.ThrowError("parameters for each layer type are not supported");
  }
  base_ = scaling.GetNumber("rope_theta", config.GetNumber("rope_theta", 10000));
  if (head_size % 2 != 0) config.ThrowError("the size of an attention head must be even");
  if (scaling.GetNumber("partial_rotary_factor", config.GetNumber("partial_rotary_factor", 1)) !=
      1) {
    config.ThrowError("partial_rotary_factor is not supported");
  }

  const char* context_key = "original_max_position_embeddings";
  const double context_length =
      config.GetNumber(context_key, scaling.GetNumber(context_key, max_positions_));
  const std::string type = scaling.GetString("rope_type", scaling.GetString("type", "default"));
  if (type == "linear") {
    std::ranges::fill(multipliers_, 1 / scaling.GetNumber("factor"));
  } else if (type == "dynamic") {
    dynamic_factor_ = scaling.GetNumber("factor");
  } else if (type == "llama3") {
    ScaleAsLlama3(scaling, context_length);
  } else if (type == "yarn") {
    ScaleAsYarn(scaling, context_length);
  } else if (type != "default") {
    scaling.ThrowError("rope_type " + ToJson(type) + " is not supported");
  }
}

double Rope::ComputeFrequency(double base, size_t pair) const {
  return std::pow(base, -2 * static_cast<double>(pair) / head_size_);
}

// Divides by `factor` the frequency of pairs that complete few rotations within `context_length`.
// High frequencies are unchanged.
void Rope::ScaleAsLlama3(const ModelConfig& scaling, double context_length) {
  const double low_freq_factor = scaling.GetNumber("low_freq_factor");
  const double high_freq_factor = scaling.GetNumber("high_freq_factor");
  for (size_t pair = 0; pair < multipliers_.size(); ++pair) {
    const double rotation_count = context_length * ComputeFrequency(base_, pair) / kTwoPi;
    multipliers_[pair] = std::lerp(
        1 / scaling.GetNumber("factor"), 1.0,
        std::clamp((rotation_count - low_freq_factor) / (high_freq_factor - low_freq_factor), 0.0,
                   1.0));
  }
}

// As ScaleAsLlama3, but interpolates over the pair index instead of the rotation count.
void Rope::ScaleAsYarn(const ModelConfig& scaling, double context_length) {
  const double factor = scaling.GetNumber("factor", max_positions_ / context_length);
  const auto find_pair_index = [&](double rotation_count) {
    return head_size_ / 2 * std::log(context_length / (rotation_count * kTwoPi)) / std::log(base_);
  };
  double first = find_pair_index(scaling.GetNumber("beta_fast", 32));
  double last = find_pair_index(scaling.GetNumber("beta_slow", 1));
  if (scaling.GetBool("truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, head_size_ - 1);
  for (size_t pair = 0; pair < multipliers_.size(); ++pair) {
    const double ramp = (static_cast<double>(pair) - first) / (last == first ? 1e-3 : last - first);
    multipliers_[pair] = std::lerp(1.0, 1 / factor, std::clamp(ramp, 0.0, 1.0));
  }

  const auto compute_mscale = [&](double coefficient) {
    return 1 + 0.1 * coefficient * std::log(std::max(factor, 1.0));
  };
  const double mscale = scaling.GetNumber("mscale", 0);
  const double mscale_all_dim = scaling.GetNumber("mscale_all_dim", 0);
  attention_factor_ = scaling.GetNumber(
      "attention_factor", mscale > 0 && mscale_all_dim > 0
                              ? compute_mscale(mscale) / compute_mscale(mscale_all_dim)
                              : compute_mscale(1));
}

Json::Value Rope::DescribeRotations() const {
  Json::Value description = ToJsonArray(multipliers_);
  for (const double value :
       {base_, attention_factor_, dynamic_factor_, dynamic_factor_ * max_positions_}) {
    description.append(value);
  }
  return description;
}

std::vector<float> Rope::ComputeFrequencies(int64_t length) const {
  const double excess_fraction = std::max(static_cast<double>(length) / max_positions_ - 1, 0.0);
  const double base =
      base_ * std::pow(1 + dynamic_factor_ * excess_fraction, head_size_ / (head_size_ - 2));
  std::vector<float> frequencies(multipliers_.size());
  for (size_t pair = 0; pair < frequencies.size(); ++pair) {
    frequencies[pair] = static_cast<float>(ComputeFrequency(base, pair) * multipliers_[pair]);
  }
  return frequencies;
}

}  // namespace chunktide::models
